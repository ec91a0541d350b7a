//! What the gateway counts. Every label comes from a fixed set or from the cluster's kinds, so no
//! caller can add series.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

use crate::{
    cache::{Event, SnapshotReason},
    convert,
    error::Reason,
    session::Rpc,
};

type By<const N: usize> = Family<[(&'static str, &'static str); N], Counter>;

#[derive(Default)]
pub(crate) struct Metrics {
    calls: By<1>,
    events: Counter,
    snapshots: By<1>,
    refusals: By<1>,
    reviews: By<2>,
    pub triggers: Counter,
    pub expiries: Counter,
}

impl Metrics {
    pub fn count_call(&self, rpc: &'static str) {
        self.calls.get_or_create(&[("rpc", rpc)]).inc();
    }

    pub fn count_events(&self, events: &[Event]) {
        self.events.inc_by(events.len() as u64);
        for event in events {
            if let Event::Snapshot(reason) = event {
                self.snapshots
                    .get_or_create(&[("reason", convert::snapshot_reason(*reason))])
                    .inc();
            }
        }
    }

    pub fn count_refusal(&self, reason: Reason) {
        self.refusals.get_or_create(&[("reason", reason.as_str())]).inc();
    }

    pub fn count_review(&self, kind: &'static str, result: &'static str) {
        self.reviews.get_or_create(&[("kind", kind), ("result", result)]).inc();
    }

    /// Each series starts at zero, or a rate would miss its first count.
    pub fn register(&self, registry: &mut Registry) {
        use SnapshotReason::{CursorUnusable, FellBehind, Initial, KindReturned};
        Rpc::ALL.iter().for_each(|rpc| drop(self.calls.get_or_create(&[("rpc", rpc.as_str())])));
        Reason::ALL
            .iter()
            .for_each(|reason| drop(self.refusals.get_or_create(&[("reason", reason.as_str())])));
        for reason in [Initial, CursorUnusable, FellBehind, KindReturned] {
            drop(self.snapshots.get_or_create(&[("reason", convert::snapshot_reason(reason))]));
        }
        for result in ["accepted", "refused", "unanswered"] {
            ["token", "access"].iter().for_each(|kind| {
                drop(self.reviews.get_or_create(&[("kind", kind), ("result", result)]))
            });
        }
        registry.register("calls", "Calls started", self.calls.clone());
        registry.register("events", "Events sent", self.events.clone());
        registry.register("snapshots", "Snapshots started", self.snapshots.clone());
        registry.register(
            "refusals",
            "Calls, entries and references that ended in an error",
            self.refusals.clone(),
        );
        registry.register("reviews", "Reviews sent to the apiserver", self.reviews.clone());
        registry.register("triggers", "Triggers sent", self.triggers.clone());
        registry.register("expiries", "References whose lease ran out", self.expiries.clone());
    }
}
