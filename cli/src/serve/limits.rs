//! The flags for how much callers may ask for.

use clap::Args;

use crate::units::{self, Size};

fn defaults() -> watchgate_server::Limits {
    watchgate_server::Limits::default()
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// The size of one request message
    #[arg(long, env = "WATCHGATE_MAX_REQUEST_BYTES", default_value_t = Size(defaults().request_bytes), value_parser = Size::positive, value_name = "SIZE")]
    max_request_bytes: Size,
    /// The size of one query
    #[arg(long, env = "WATCHGATE_MAX_QUERY_BYTES", default_value_t = Size(defaults().query_bytes), value_parser = Size::positive, value_name = "SIZE")]
    max_query_bytes: Size,
    /// The length of a label or field selector
    #[arg(long, env = "WATCHGATE_MAX_SELECTOR_BYTES", default_value_t = Size(defaults().selector_bytes), value_parser = Size::positive, value_name = "SIZE")]
    max_selector_bytes: Size,
    /// The terms of a label or field selector
    #[arg(long, env = "WATCHGATE_MAX_SELECTOR_TERMS", default_value_t = defaults().selector_terms, value_parser = units::count, value_name = "N")]
    max_selector_terms: usize,
    /// The length of a CEL filter
    #[arg(long, env = "WATCHGATE_MAX_FILTER_BYTES", default_value_t = Size(defaults().filter_bytes), value_parser = Size::positive, value_name = "SIZE")]
    max_filter_bytes: Size,
    /// The work of one filter on one object, in operations
    #[arg(long, env = "WATCHGATE_MAX_FILTER_COST", default_value_t = defaults().filter_cost, value_parser = units::count, value_name = "N")]
    max_filter_cost: usize,
    /// Open connections; lowered to fit the limit on open files
    #[arg(long, env = "WATCHGATE_MAX_CONNECTIONS", default_value_t = defaults().connections, value_parser = units::count, value_name = "N")]
    max_connections: usize,
    /// Open calls on one connection
    #[arg(long, env = "WATCHGATE_MAX_STREAMS_PER_CONNECTION", default_value_t = defaults().streams_per_connection, value_parser = units::count, value_name = "N")]
    max_streams_per_connection: usize,
    /// Open calls of one user, or with --auth none from one IP address
    #[arg(long, env = "WATCHGATE_MAX_STREAMS_PER_CALLER", default_value_t = defaults().streams_per_caller, value_parser = units::count, value_name = "N")]
    max_streams_per_caller: usize,
    /// About the memory that one caller's calls, queries, references and messages take
    #[arg(long, env = "WATCHGATE_MAX_BYTES_PER_CALLER", default_value_t = Size(defaults().bytes_per_caller), value_parser = Size::positive, value_name = "SIZE")]
    max_bytes_per_caller: Size,
    /// The same for all callers; each gets at most three quarters of what the others leave
    #[arg(long, env = "WATCHGATE_MAX_TOTAL_CALLER_BYTES", default_value_t = Size(defaults().total_caller_bytes), value_parser = Size::positive, value_name = "SIZE")]
    max_total_caller_bytes: Size,
    /// Entries on one ReplaceWatches stream
    #[arg(long, env = "WATCHGATE_MAX_ENTRIES_PER_REGISTRAR", default_value_t = defaults().entries_per_registrar, value_parser = units::count, value_name = "N")]
    max_entries_per_registrar: usize,
    /// References on one Track stream
    #[arg(long, env = "WATCHGATE_MAX_REFERENCES_PER_STREAM", default_value_t = defaults().references_per_stream, value_parser = units::count, value_name = "N")]
    max_references_per_stream: usize,
    /// Running informers
    #[arg(long, env = "WATCHGATE_MAX_INFORMERS", default_value_t = defaults().informers, value_parser = units::count, value_name = "N")]
    max_informers: usize,
    /// The objects and histories of all informers together
    #[arg(long, env = "WATCHGATE_MAX_CACHE_BYTES", default_value_t = Size(defaults().cache_bytes), value_parser = Size::positive, value_name = "SIZE")]
    max_cache_bytes: Size,
    /// Bad tokens that are sent to the apiserver for review
    #[arg(long, env = "WATCHGATE_MAX_BAD_TOKENS_PER_SECOND", default_value_t = defaults().bad_tokens_per_second, value_parser = units::count, value_name = "N")]
    max_bad_tokens_per_second: usize,
}

impl Limits {
    pub fn config(&self) -> watchgate_server::Limits {
        let mut limits = defaults();
        limits.request_bytes = self.max_request_bytes.0;
        limits.query_bytes = self.max_query_bytes.0;
        limits.selector_bytes = self.max_selector_bytes.0;
        limits.selector_terms = self.max_selector_terms;
        limits.filter_bytes = self.max_filter_bytes.0;
        limits.filter_cost = self.max_filter_cost;
        limits.connections = self.max_connections;
        limits.streams_per_connection = self.max_streams_per_connection;
        limits.streams_per_caller = self.max_streams_per_caller;
        limits.bytes_per_caller = self.max_bytes_per_caller.0;
        limits.total_caller_bytes = self.max_total_caller_bytes.0;
        limits.entries_per_registrar = self.max_entries_per_registrar;
        limits.references_per_stream = self.max_references_per_stream;
        limits.informers = self.max_informers;
        limits.cache_bytes = self.max_cache_bytes.0;
        limits.bad_tokens_per_second = self.max_bad_tokens_per_second;
        limits
    }
}
