//! Everything that was recorded in one round.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    time::Duration,
};

use serde::Serialize;

use super::{
    Informer, QuerySpec, Scope, Trace,
    model::{Model, Timeline},
};
use crate::RecordedRequest;

#[derive(Default, Serialize)]
pub struct History {
    pub faults: Vec<(Duration, String)>,
    /// While etcd was being restored, if it was.
    pub restore: Option<Range<Duration>>,
    pub usage: Usage,
    pub upstream: Vec<UpstreamLog>,
    /// The narrowest informers for what callers with permission asked of any gateway, and since when.
    pub needs: Vec<(Duration, Informer)>,
    pub began_at: Duration,
    /// When callers with [`Access::Revoked`](super::Access::Revoked) lost their permission.
    pub revoked_at: Duration,
    /// When the stalled subscribers began to read again.
    pub released_at: Duration,
    pub ended_at: Duration,
    pub model: Model,
    pub traces: Vec<Trace>,
    #[serde(skip)]
    timelines: HashMap<QuerySpec, Timeline>,
}

/// What the gateways cost.
#[derive(Debug, Default, Serialize)]
pub struct Usage {
    /// Each gateway's `--widen-after`.
    pub widen_after: Vec<usize>,
    pub duration: Duration,
    /// The kind's open watches at the end of the round, by the apiserver's count.
    pub watches: usize,
    /// The same after the subscribers have left, less those that `--warm` keeps.
    pub unused_watches: usize,
    /// The most that one gateway's memory grew.
    pub grown_bytes: usize,
    /// How often a gateway took on one of the greedy caller's loads.
    pub greedy_loads: usize,
}

impl Usage {
    pub fn max_watches(&self) -> usize {
        self.widen_after.iter().copied().map(max_informers).sum()
    }
}

/// Of one kind: the narrow ones, and one for the cluster with bodies and one without.
pub fn max_informers(widen_after: usize) -> usize {
    widen_after + 2
}

/// What one gateway process asked of the apiserver.
#[derive(Debug, Default, Serialize)]
pub struct UpstreamLog {
    pub widen_after: usize,
    pub warm: Vec<Informer>,
    /// When an informer had been without users for `--linger`, by the gateway's own log.
    pub stops: Vec<(Duration, Informer)>,
    /// In order. It starts with the watches that were open when the round began.
    pub requests: Vec<RecordedRequest>,
    /// When a fault may have kept a response from reaching the gateway.
    pub link_faults: Vec<Duration>,
}

impl UpstreamLog {
    /// The informers that watched before this time.
    pub fn informers(&self, before: Duration) -> BTreeSet<Informer> {
        let watches = self.requests.iter().filter(|it| it.is_watch() && it.at < before);
        watches.filter_map(Informer::of).collect()
    }
}

impl History {
    /// `traces` may grow afterwards, but not gain new specs.
    pub fn new(model: Model, traces: Vec<Trace>) -> Self {
        let mut timelines = HashMap::new();
        for Trace { spec, .. } in &traces {
            for spec in spec.ordered_parts().iter().chain([spec]) {
                timelines.entry(spec.clone()).or_insert_with(|| Timeline::new(&model, spec));
            }
        }
        Self { model, traces, timelines, ..Self::default() }
    }

    pub(super) fn narrow_informers(&self) -> usize {
        let informers = self.upstream.iter().flat_map(|log| log.informers(Duration::MAX));
        informers.filter(|informer| informer.scope.is_narrow()).count()
    }

    /// How many informers for a whole kind came before any query for it.
    pub(super) fn widenings(&self) -> usize {
        let logs = self.upstream.iter().filter(|log| log.widen_after > 0);
        let whole_kinds = self.needs.iter().filter(|(_, need)| !need.scope.is_narrow());
        let mut first_asked = BTreeMap::new();
        for (at, need) in whole_kinds {
            first_asked.entry(&need.scope).or_insert(*at);
        }
        let in_log = |log: &UpstreamLog| -> usize {
            let early = |(scope, at): (&&Scope, &Duration)| {
                log.informers(*at).iter().filter(|informer| informer.scope == **scope).count()
            };
            first_asked.iter().map(early).sum()
        };
        logs.map(in_log).sum()
    }

    pub(super) fn timeline(&self, trace: &Trace) -> &Timeline {
        &self.timelines[&trace.spec]
    }
}
