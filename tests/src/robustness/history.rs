//! Everything that was recorded in one round.

use std::{collections::HashMap, time::Duration};

use serde::Serialize;

use super::{
    QuerySpec, Trace,
    model::{Model, Timeline},
};

#[derive(Default, Serialize)]
pub struct History {
    pub faults: Vec<(Duration, String)>,
    pub usage: Usage,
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
    /// By the apiserver's count: lists during the round, and watches open at its end.
    pub lists: usize,
    pub watches: usize,
    /// The most that one gateway's memory grew.
    pub grown_bytes: usize,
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
