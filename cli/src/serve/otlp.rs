//! Exports spans, as the standard `OTEL_*` variables say.

use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tokio::task::spawn_blocking;
use tracing::Metadata;
use tracing_subscriber::{Layer, Registry, filter::filter_fn};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// `None` unless the variables ask for it.
    pub async fn from_environment() -> Result<Option<Self>> {
        let variable = |name: &str| std::env::var(name).unwrap_or_default().trim().to_lowercase();
        if !is_enabled(variable) {
            return Ok(None);
        }
        #[allow(
            deprecated,
            reason = "for its lack of post-quantum key exchange; kube links ring anyway"
        )]
        rustls::crypto::ring::default_provider().install_default().ok();
        // The HTTP exporter blocks, also while it starts.
        let exporter = spawn_blocking(|| SpanExporter::builder().build())
            .await?
            .context("cannot export spans as the OTEL_* variables say")?;
        let is_named = !variable("OTEL_SERVICE_NAME").is_empty()
            || variable("OTEL_RESOURCE_ATTRIBUTES").contains("service.name=");
        let resource = if is_named {
            Resource::builder()
        } else {
            Resource::builder().with_service_name("watchgate")
        };
        opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
        Ok(Some(Self(
            SdkTracerProvider::builder()
                .with_resource(resource.build())
                .with_batch_exporter(exporter)
                .build(),
        )))
    }

    pub fn layer(&self) -> impl Layer<Registry> + use<> {
        // An informer's span lasts for days, and only gives context to log lines.
        let is_exported = |what: &Metadata<'_>| {
            what.is_span() && what.target().starts_with("watchgate") && what.name() != "informer"
        };
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer("watchgate"))
            .with_filter(filter_fn(is_exported))
    }

    pub async fn flush(self) {
        spawn_blocking(move || self.0.shutdown_with_timeout(FLUSH_TIMEOUT)).await.ok();
    }
}

fn is_enabled(variable: impl Fn(&str) -> String) -> bool {
    let has_endpoint = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        .iter()
        .any(|name| !variable(name).is_empty());
    variable("OTEL_SDK_DISABLED") != "true"
        && match variable("OTEL_TRACES_EXPORTER").as_str() {
            "" => has_endpoint,
            exporters => exporters.split(',').any(|exporter| exporter.trim() == "otlp"),
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn export_is_off_unless_asked_for() {
        let with = |set: &[(&str, &str)]| {
            is_enabled(|name| {
                set.iter().find(|pair| pair.0 == name).map_or("", |pair| pair.1).into()
            })
        };
        let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", "somewhere");
        assert!(with(&[endpoint]) && with(&[("OTEL_TRACES_EXPORTER", "otlp")]));
        assert!(
            !with(&[])
                && !with(&[endpoint, ("OTEL_TRACES_EXPORTER", "none")])
                && !with(&[endpoint, ("OTEL_SDK_DISABLED", "true")])
        );
    }
}
