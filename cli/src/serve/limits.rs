//! The flags for how much callers may ask for.

use clap::Args;

use crate::units;

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// The size of one request message
    #[arg(long, env = "WATCHGATE_MAX_REQUEST_BYTES", default_value = "4Mi", value_parser = units::positive_size, value_name = "SIZE")]
    max_request_bytes: usize,
    /// The size of one query
    #[arg(long, env = "WATCHGATE_MAX_QUERY_BYTES", default_value = "64Ki", value_parser = units::positive_size, value_name = "SIZE")]
    max_query_bytes: usize,
    /// The length of a label or field selector
    #[arg(long, env = "WATCHGATE_MAX_SELECTOR_BYTES", default_value = "32Ki", value_parser = units::positive_size, value_name = "SIZE")]
    max_selector_bytes: usize,
    /// The terms of a label or field selector
    #[arg(long, env = "WATCHGATE_MAX_SELECTOR_TERMS", default_value = "100", value_parser = units::count, value_name = "N")]
    max_selector_terms: usize,
    /// The length of a CEL filter
    #[arg(long, env = "WATCHGATE_MAX_FILTER_BYTES", default_value = "4Ki", value_parser = units::positive_size, value_name = "SIZE")]
    max_filter_bytes: usize,
    /// The work of one filter on one object, in operations
    #[arg(long, env = "WATCHGATE_MAX_FILTER_COST", default_value = "200000", value_parser = units::count, value_name = "N")]
    max_filter_cost: usize,
    /// Open connections
    #[arg(long, env = "WATCHGATE_MAX_CONNECTIONS", default_value = "20000", value_parser = units::count, value_name = "N")]
    max_connections: usize,
    /// Open calls on one connection
    #[arg(long, env = "WATCHGATE_MAX_STREAMS_PER_CONNECTION", default_value = "10000", value_parser = units::count, value_name = "N")]
    max_streams_per_connection: usize,
    /// Open calls of one user, or with --auth none from one IP address
    #[arg(long, env = "WATCHGATE_MAX_STREAMS_PER_CALLER", default_value = "20000", value_parser = units::count, value_name = "N")]
    max_streams_per_caller: usize,
    /// About the memory that one caller's queries and references take
    #[arg(long, env = "WATCHGATE_MAX_BYTES_PER_CALLER", default_value = "512Mi", value_parser = units::positive_size, value_name = "SIZE")]
    max_bytes_per_caller: usize,
    /// Entries on one ReplaceWatches stream
    #[arg(long, env = "WATCHGATE_MAX_ENTRIES_PER_REGISTRAR", default_value = "10000", value_parser = units::count, value_name = "N")]
    max_entries_per_registrar: usize,
    /// References on one Track stream
    #[arg(long, env = "WATCHGATE_MAX_REFERENCES_PER_STREAM", default_value = "250000", value_parser = units::count, value_name = "N")]
    max_references_per_stream: usize,
    /// Running informers
    #[arg(long, env = "WATCHGATE_MAX_INFORMERS", default_value = "1000", value_parser = units::count, value_name = "N")]
    max_informers: usize,
    /// The objects and histories of all informers together
    #[arg(long, env = "WATCHGATE_MAX_CACHE_BYTES", default_value = "4Gi", value_parser = units::positive_size, value_name = "SIZE")]
    max_cache_bytes: usize,
    /// Bad tokens that are sent to the apiserver for review
    #[arg(long, env = "WATCHGATE_MAX_BAD_TOKENS_PER_SECOND", default_value = "20", value_parser = units::count, value_name = "N")]
    max_bad_tokens_per_second: usize,
}

impl Limits {
    pub fn config(&self) -> watchgate_server::Limits {
        let mut limits = watchgate_server::Limits::default();
        limits.request_bytes = self.max_request_bytes;
        limits.query_bytes = self.max_query_bytes;
        limits.selector_bytes = self.max_selector_bytes;
        limits.selector_terms = self.max_selector_terms;
        limits.filter_bytes = self.max_filter_bytes;
        limits.filter_cost = self.max_filter_cost;
        limits.connections = self.max_connections;
        limits.streams_per_connection = self.max_streams_per_connection;
        limits.streams_per_caller = self.max_streams_per_caller;
        limits.bytes_per_caller = self.max_bytes_per_caller;
        limits.entries_per_registrar = self.max_entries_per_registrar;
        limits.references_per_stream = self.max_references_per_stream;
        limits.informers = self.max_informers;
        limits.cache_bytes = self.max_cache_bytes;
        limits.bad_tokens_per_second = self.max_bad_tokens_per_second;
        limits
    }
}
