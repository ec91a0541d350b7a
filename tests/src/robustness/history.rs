//! Everything that was recorded in one round.

use std::{collections::HashMap, ops::Range, time::Duration};

use serde::Serialize;

use super::{
    QuerySpec, Trace,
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
    pub gateways: usize,
    pub duration: Duration,
    /// The kind's open watches at the end of the round, by the apiserver's count.
    pub watches: usize,
    /// The most that one gateway's memory grew.
    pub grown_bytes: usize,
    /// How often a gateway took on one of the greedy caller's loads.
    pub greedy_loads: usize,
}

/// What one gateway process asked of the apiserver.
#[derive(Debug, Default, Serialize)]
pub struct UpstreamLog {
    /// In order. It starts with the watches that were open when the round began.
    pub requests: Vec<RecordedRequest>,
    /// When a fault may have kept a response from reaching the gateway.
    pub link_faults: Vec<Duration>,
}

impl History {
    /// `traces` may grow afterwards, but not gain new specs.
    pub fn new(model: Model, traces: Vec<Trace>) -> Self {
        let mut timelines = HashMap::new();
        for Trace { spec, .. } in &traces {
            timelines.entry(spec.clone()).or_insert_with(|| Timeline::new(&model, spec));
        }
        Self { model, traces, timelines, ..Self::default() }
    }

    pub(super) fn timeline(&self, trace: &Trace) -> &Timeline {
        &self.timelines[&trace.spec]
    }
}
