//! What happened in the cluster, and what a perfect stream would have made of it.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use super::{
    QuerySpec,
    trace::{Cause, Object, Objects, Step, key_of, version_of},
};

/// One event of a watch made directly on the apiserver.
#[derive(Clone, Debug, Serialize)]
pub struct Change {
    /// Just before the write was sent.
    pub at: Duration,
    pub deleted: bool,
    pub body: Value,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Model {
    /// What the apiserver listed before the changes, and after them.
    pub first: Vec<Value>,
    pub last: Vec<Value>,
    pub changes: Vec<Change>,
    /// If so, `changes` includes what the restore undid, and a version no longer names one state.
    pub restored: bool,
}

pub struct Expected {
    pub at: Duration,
    pub version: u64,
    pub step: Step,
}

/// The model as one query sees it. A position is a count of its events.
pub struct Timeline {
    pub spec: QuerySpec,
    pub events: Vec<Expected>,
    /// By position.
    pub states: Vec<Objects>,
    pub listed: Objects,
}

impl Timeline {
    pub fn new(model: &Model, spec: &QuerySpec) -> Self {
        let mut state = spec.select_all(&model.first);
        let (mut events, mut states) = (Vec::new(), vec![state.clone()]);
        for Change { at, deleted, body } in &model.changes {
            let (key, version) = (key_of(body), version_of(body));
            let new = spec.select(body).filter(|_| !deleted);
            let old = match &new {
                Some(new) => state.insert(key, new.clone()),
                None => state.remove(&key),
            };
            let step = match (old, new) {
                (None, None) => continue,
                (None, Some(new)) => Step::Added(new),
                (Some(old), Some(new)) if spec.same(&old, &new) => continue,
                (Some(_), Some(new)) => Step::Modified(new),
                (Some(old), None) => {
                    let cause = if *deleted { Cause::Deleted } else { Cause::Unselected };
                    Step::Deleted(Object { version, ..old }, cause)
                }
            };
            events.push(Expected { at: *at, version, step });
            states.push(state.clone());
        }
        Self { spec: spec.clone(), events, states, listed: spec.select_all(&model.last) }
    }

    pub fn position_at(&self, version: u64) -> usize {
        self.events.partition_point(|event| event.version <= version)
    }

    pub fn state_at(&self, version: u64) -> &Objects {
        &self.states[self.position_at(version)]
    }

    /// Every position at which a client would hold these. There are several when an object came and
    /// went, and none when the cluster was never in this state.
    pub fn positions_of(&self, objects: &Objects) -> Vec<usize> {
        let is_it = |position: &usize| self.spec.all_same(&self.states[*position], objects);
        (0..self.states.len()).filter(is_it).collect()
    }
}
