//! What the gateway counts. Every label value is a constant or one of the cluster's kinds, so no
//! caller can add a series.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use strum::VariantArray;

use crate::error::{PassReason, Reason};

type CounterVec<const N: usize> = Family<[(&'static str, &'static str); N], Counter>;

#[derive(Default)]
pub(crate) struct Metrics {
    calls: CounterVec<1>,
    snapshots: CounterVec<1>,
    refusals: CounterVec<1>,
    reviews: CounterVec<2>,
    kube_requests: CounterVec<2>,
    upstream_requests: CounterVec<1>,
    upstream_bytes: CounterVec<1>,
    relists: Family<[(&'static str, String); 1], Counter>,
    pub events: Counter,
    pub kept: Counter,
    pub triggers: Counter,
    pub expiries: Counter,
    pub filter_evaluations: Counter,
    pub filter_errors: Counter,
    pub projections: Counter,
}

/// Asking for a series creates it. Do that at start, or a rate would miss the first count.
impl Metrics {
    pub fn calls(&self, rpc: &'static str) -> Counter {
        self.calls.get_or_create_owned(&[("rpc", rpc)])
    }

    pub fn snapshots(&self, reason: &'static str) -> Counter {
        self.snapshots.get_or_create_owned(&[("reason", reason)])
    }

    pub fn refusals(&self, reason: Reason) -> Counter {
        self.refusals.get_or_create_owned(&[("reason", reason.as_str())])
    }

    pub fn reviews(&self, kind: &'static str, result: &'static str) -> Counter {
        self.reviews.get_or_create_owned(&[("kind", kind), ("result", result)])
    }

    /// The requests of Kubernetes' own API that were passed for this reason, or else the hits.
    pub fn kube_requests(&self, passed: Option<PassReason>) -> Counter {
        let (result, reason) = passed.map_or(("hit", ""), |reason| ("pass", reason.into()));
        self.kube_requests.get_or_create_owned(&[("result", result), ("reason", reason)])
    }

    /// The requests to the apiserver, and the bytes of their responses' bodies.
    pub fn upstream(&self, verb: &'static str) -> (Counter, Counter) {
        let of_verb = |counters: &CounterVec<1>| counters.get_or_create_owned(&[("verb", verb)]);
        (of_verb(&self.upstream_requests), of_verb(&self.upstream_bytes))
    }

    pub fn relists(&self, resource: &str) -> Counter {
        self.relists.get_or_create_owned(&[resource_label(resource)])
    }

    pub fn register(&self, registry: &mut Registry) {
        Reason::VARIANTS.iter().for_each(|reason| drop(self.refusals(*reason)));
        for result in ["accepted", "refused", "unanswered"] {
            ["token", "access"].into_iter().for_each(|kind| drop(self.reviews(kind, result)));
        }
        registry.register("relists", "Lists after an informer's first", self.relists.clone());
        self.kube_requests(None);
        PassReason::VARIANTS.iter().for_each(|reason| drop(self.kube_requests(Some(*reason))));
        registry.register("kube_requests", "Requests to --kube-listen", self.kube_requests.clone());
        registry.register("reviews", "Reviews sent to the apiserver", self.reviews.clone());
        for (name, help, counters) in [
            ("calls", "Calls started", &self.calls),
            ("snapshots", "Snapshots started", &self.snapshots),
            ("refusals", "Calls, entries and references that ended in an error", &self.refusals),
            ("upstream_requests", "Requests to the apiserver", &self.upstream_requests),
            ("upstream_bytes", "Body bytes received from the apiserver", &self.upstream_bytes),
        ] {
            registry.register(name, help, counters.clone());
        }
        for (name, help, counter) in [
            ("events", "Events sent", &self.events),
            ("kept", "Objects that a snapshot left out, as the client held them", &self.kept),
            ("triggers", "Triggers sent", &self.triggers),
            ("expiries", "References whose lease ran out", &self.expiries),
            ("filter_evaluations", "Filters run on an object", &self.filter_evaluations),
            ("filter_errors", "Objects on which a filter failed", &self.filter_errors),
            ("projections", "Objects cut down to fields or a view", &self.projections),
        ] {
            registry.register(name, help, counter.clone());
        }
    }
}

/// An aggregated server names its own resources, and the encoder does not escape.
pub(crate) fn resource_label(resource: &str) -> (&'static str, String) {
    ("resource", resource.replace(|c: char| !c.is_ascii_graphic() || "\"\\".contains(c), "_"))
}
