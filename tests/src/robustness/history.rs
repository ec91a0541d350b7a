//! Everything that was recorded in one round.

use std::{collections::HashMap, time::Duration};

use serde::Serialize;

use super::{
    Interest, Trace,
    truth::{Timeline, Truth},
};

#[derive(Default, Serialize)]
pub struct History {
    pub faults: Vec<(Duration, String)>,
    pub usage: Usage,
    /// When callers with [`Access::Revoked`](super::Access::Revoked) lost their right.
    pub revoked_at: Duration,
    /// When the stalled subscribers began to read again.
    pub released_at: Duration,
    pub ended_at: Duration,
    pub truth: Truth,
    pub traces: Vec<Trace>,
    #[serde(skip)]
    timelines: HashMap<Interest, Timeline>,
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
    /// `traces` may grow afterwards, but not gain new interests.
    pub fn new(truth: Truth, traces: Vec<Trace>) -> Self {
        let mut timelines = HashMap::new();
        for Trace { interest, .. } in &traces {
            timelines.entry(interest.clone()).or_insert_with(|| Timeline::new(&truth, interest));
        }
        Self { truth, traces, timelines, ..Self::default() }
    }

    pub(super) fn timeline(&self, trace: &Trace) -> &Timeline {
        &self.timelines[&trace.interest]
    }
}
