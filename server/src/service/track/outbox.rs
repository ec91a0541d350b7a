//! Track events that are ready to send. More are added only while the client is reading.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use super::{Observer, ReferenceKey as Key};
use crate::{
    cache::{Batch, Condition, Seq},
    metrics::Metrics,
    model::{Resource, ResourceVersion},
    service::Ack,
};

/// Keeps a trigger that matched many large references within one message.
const MAX_REFERENCES: usize = 16;

pub(crate) enum TrackEvent {
    Ack(Ack),
    /// For one observer: the references that matched, and the version that the cache had reached.
    Trigger(Vec<Key>, ObjectChange, ResourceVersion),
    Expired(Key),
    /// In place of a catch-up: the read that a new reference came with is current at this version.
    Unchanged(Key, ResourceVersion),
    Condition(Key, Condition, ResourceVersion),
}

/// What happened to which object.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct ObjectChange {
    pub cause: Cause,
    pub resource: Arc<Resource>,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Cause {
    /// Changes may have been missed, as the reference is new or its client slow.
    CatchUp,
    Added,
    Modified,
    Deleted,
}

impl TrackEvent {
    /// About what it takes in a message.
    pub fn size(&self) -> usize {
        128 + match self {
            Self::Ack(ack) => ack.size(),
            Self::Trigger(keys, change, _) => {
                keys.iter().map(Key::size).sum::<usize>() + change.name.len()
            }
            Self::Expired(key)
            | Self::Unchanged(key, _)
            | Self::Condition(key, Condition::Loaded | Condition::Relisted, _) => key.size(),
            Self::Condition(key, ..) => key.size() + 512,
        }
    }
}

pub(super) struct Outbox {
    metrics: Arc<Metrics>,
    events: VecDeque<TrackEvent>,
    bytes: usize,
    /// The index in `events` of each change's trigger, so that an observer gets one trigger for a
    /// change that matches several of its references.
    triggers: HashMap<(Arc<Observer>, ObjectChange, Seq), usize>,
}

impl Outbox {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { metrics, events: VecDeque::new(), bytes: 0, triggers: HashMap::new() }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= Batch::TARGET_BYTES
    }

    pub fn push(&mut self, event: TrackEvent) {
        self.bytes += event.size();
        self.events.push_back(event);
    }

    /// `seq` identifies the change in its informer's history, and `at` is the cache's version.
    pub fn trigger(
        &mut self,
        key: &Key,
        change: ObjectChange,
        seq: Option<Seq>,
        at: &ResourceVersion,
    ) {
        if let Some(seq) = seq {
            let trigger = (key.observer.clone(), change.clone(), seq);
            let index = *self.triggers.entry(trigger).or_insert(self.events.len());
            if let Some(TrackEvent::Trigger(references, ..)) = self.events.get_mut(index)
                && references.len() < MAX_REFERENCES
            {
                self.bytes += key.size();
                return references.push(key.clone());
            }
        }
        self.metrics.triggers.inc();
        self.push(TrackEvent::Trigger(vec![key.clone()], change, at.clone()));
    }

    /// One message's worth, if there is anything.
    pub fn take(&mut self) -> Option<Vec<TrackEvent>> {
        let mut bytes = 0;
        let fitting = self.events.iter().take_while(|event| {
            bytes += event.size();
            bytes <= 2 * Batch::TARGET_BYTES
        });
        let count = fitting.count().max(1).min(self.events.len());
        let events: Vec<_> = self.events.drain(..count).collect();
        self.triggers.clear();
        if self.events.is_empty() {
            *self = Self::new(self.metrics.clone());
        }
        (!events.is_empty()).then_some(events)
    }
}
