//! The server's log.

use std::io::{self, IsTerminal};

use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

use super::otlp::Exporter;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Args)]
#[command(next_help_heading = "Logging")]
pub struct Logging {
    /// How log lines are written to standard error
    #[arg(long, env = "WATCHGATE_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,

    /// One of error, warn, info, debug, trace and off
    #[arg(long, env = "WATCHGATE_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
}

impl Logging {
    pub fn start(&self, exporter: Option<&Exporter>) {
        let layer = fmt::layer().with_writer(io::stderr).with_target(false);
        let layer = match self.log_format {
            Format::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
            Format::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
        };
        // Libraries stay silent at every level, as some of them trace headers and bodies.
        let ours = Targets::new().with_target("watchgate", self.log_level);
        tracing_subscriber::registry()
            .with(exporter.map(Exporter::layer))
            .with(layer.with_filter(ours))
            .init();
    }
}
