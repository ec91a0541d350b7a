//! The metrics that are read off the gateway at each scrape.
//!
//! Callers choose namespaces and names, so informers are added up by kind, type of scope and body.

use std::{collections::BTreeMap, fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};
use strum::VariantArray;

use crate::{
    cache::Condition,
    metrics::resource_label,
    service::{Gateway, Rpc},
    upstream::{InformerStatus, Scope},
};

pub(super) struct Gauges(pub Arc<Gateway>);

type Labels = Vec<(&'static str, String)>;

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (informers, totals) = (self.0.informers.status(), self.0.totals());
        let mut gauge = |name: &str, help: &str, samples: BTreeMap<Labels, f64>| {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            samples.iter().try_for_each(|(labels, value)| {
                ConstGauge::new(*value).encode(family.encode_family(labels)?)
            })
        };
        let per_kind = |value: fn(&InformerStatus) -> f64, combine: fn(f64, f64) -> f64| {
            let mut samples = BTreeMap::new();
            // A merged informer's objects are its sources', and it hears nothing from the apiserver.
            for informer in informers.iter().filter(|informer| informer.scope.merged.is_none()) {
                let sample = samples.entry(labels(informer)).or_default();
                *sample = combine(*sample, value(informer));
            }
            samples
        };
        let sum = |value| per_kind(value, |a, b| a + b);
        gauge("informers", "Informers, by state", by_state(&informers))?;
        gauge("informer_objects", "Cached objects", sum(|i| i.cache.objects as f64))?;
        gauge("informer_bytes", "The size of the cached objects", sum(|i| i.cache.bytes as f64))?;
        let history = sum(|i| i.cache.history_bytes as f64);
        gauge("informer_history_bytes", "The size of the history", history)?;
        let pinned = sum(|i| i.cache.pinned_bytes as f64);
        gauge("informer_pinned_bytes", "Old objects that only snapshots hold", pinned)?;
        gauge("informer_relists", "Lists after the first", sum(|i| i.cache.relists.into()))?;
        let silence = per_kind(|i| i.since_answer.unwrap_or(i.age).as_secs_f64(), f64::max);
        gauge("informer_silence_seconds", "Time since the apiserver last answered", silence)?;
        let open = |rpc| totals.streams.get(rpc).map_or(0.0, |count| *count as f64);
        let streams =
            Rpc::VARIANTS.iter().map(|rpc| (vec![("rpc", rpc.as_str().into())], open(rpc)));
        gauge("streams", "Open calls", streams.collect())?;
        let tasks = tokio::runtime::Handle::try_current()
            .map_or(0, |runtime| runtime.metrics().num_alive_tasks());
        for (name, help, value) in [
            ("kinds_wanted", "Kinds that something asks for", totals.kinds_wanted),
            ("kinds_running", "Wanted kinds that are loaded", totals.kinds_running),
            ("subscribers", "Watches, reads and registrars' entries", totals.subscribers),
            ("subscribers_behind", "Subscribers with changes to read", totals.subscribers_behind),
            ("subscriber_lag_changes", "How far behind the slowest one is", totals.largest_lag),
            ("references", "Tracked references", totals.references),
            ("body_bytes", "Bodies that were fetched for reads", self.0.informers.body_bytes()),
            ("caller_bytes", "The memory that is charged to callers", self.0.quotas.used()),
            ("tasks", "Asynchronous tasks", tasks),
        ] {
            gauge(name, help, [(Labels::new(), value as f64)].into())?;
        }
        Ok(())
    }
}

fn labels(InformerStatus { scope, .. }: &InformerStatus) -> Labels {
    let extent = match scope {
        Scope { merged: Some(_), .. } => "merged",
        _ if scope.name().is_some() => "name",
        _ if scope.node_name().is_some() => "node",
        _ if scope.namespace.is_empty() => "cluster",
        _ => "namespace",
    };
    let resource = resource_label(&scope.resource.to_string());
    vec![resource, ("scope", extent.into()), ("body", scope.body().into())]
}

fn by_state(informers: &[InformerStatus]) -> BTreeMap<Labels, f64> {
    let mut samples = BTreeMap::new();
    for informer in informers {
        let current = match informer.cache.condition {
            Some(
                Condition::Loaded
                | Condition::Relisted
                | Condition::Partial(_)
                | Condition::FilterFailed(_),
            ) => "live",
            Some(Condition::Stale(_)) => "stale",
            Some(Condition::Failed(_)) => "failed",
            Some(Condition::Pending(_)) | None => "pending",
        };
        for state in ["pending", "live", "stale", "failed"] {
            let labels = [labels(informer), vec![("state", state.into())]].concat();
            *samples.entry(labels).or_default() += f64::from(state == current);
        }
    }
    samples
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gauges")
    }
}
