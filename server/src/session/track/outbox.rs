//! Track events that are ready to send. It is filled only while the client is taking them.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use prost::Message;
use watchgate_proto::v1::{self as pb, track_event::Event as Case};

use super::table::Key;
use crate::{
    cache::{Batch, Condition, Event, Seq, Version},
    convert,
    kinds::Resource,
    metrics::Metrics,
};

/// Keeps a trigger that matched many large references within one message.
const MOST_REFERENCES: usize = 16;

pub(super) struct Outbox {
    metrics: Arc<Metrics>,
    events: VecDeque<Case>,
    bytes: usize,
    /// Where the trigger for a change is, so that an observer hears of it once.
    triggers: HashMap<(pb::Observer, pb::TriggerCause, pb::ObjectRef, Seq), usize>,
}

impl Outbox {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { metrics, events: VecDeque::new(), bytes: 0, triggers: HashMap::new() }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= Batch::TARGET_BYTES
    }

    pub fn push(&mut self, event: Case) {
        self.bytes += event.encoded_len();
        self.events.push_back(event);
    }

    pub fn expired(&mut self, key: &Key) {
        let (observer, reference) = key.parts();
        self.metrics.expiries.inc();
        self.push(Case::Expired(pb::Expiry {
            observer: Some(observer),
            reference: Some(reference),
        }));
    }

    pub fn condition(&mut self, key: &Key, condition: &Condition, position: &Version) {
        let (observer, reference) = key.parts();
        self.push(Case::Condition(pb::ReferenceCondition {
            observer: Some(observer),
            reference: Some(reference),
            condition: Some(convert::condition(condition)),
            resource_version: position.to_string(),
        }));
    }

    /// `seq` is the change's place in its informer's history.
    pub fn trigger(&mut self, key: &Key, subject: Subject, seq: Option<Seq>, position: &Version) {
        let ((observer, reference), Subject { cause, object }) = (key.parts(), subject);
        if let Some(seq) = seq {
            let at = self
                .triggers
                .entry((observer.clone(), cause, object.clone(), seq))
                .or_insert(self.events.len());
            if let Some(Case::Trigger(earlier)) = self.events.get_mut(*at)
                && earlier.references.len() < MOST_REFERENCES
            {
                self.bytes += reference.encoded_len();
                return earlier.references.push(reference);
            }
        }
        self.metrics.triggers.inc();
        self.push(Case::Trigger(pb::Trigger {
            observer: Some(observer),
            cause: cause.into(),
            object: Some(object),
            resource_version: position.to_string(),
            references: vec![reference],
        }));
    }

    /// One message's worth, if there is anything.
    pub fn take(&mut self) -> Option<pb::TrackResponse> {
        let mut bytes = 0;
        let fitting = self.events.iter().take_while(|event| {
            bytes += event.encoded_len();
            bytes <= 2 * Batch::TARGET_BYTES
        });
        let count = fitting.count().max(1).min(self.events.len());
        let events: Vec<_> =
            self.events.drain(..count).map(|case| pb::TrackEvent { event: Some(case) }).collect();
        self.triggers.clear();
        if self.events.is_empty() {
            *self = Self::new(self.metrics.clone());
        }
        (!events.is_empty()).then_some(pb::TrackResponse { events })
    }
}

/// What a trigger is about.
pub(super) struct Subject {
    pub cause: pb::TriggerCause,
    object: pb::ObjectRef,
}

impl Subject {
    pub fn new(cause: pb::TriggerCause, resource: &Resource, namespace: &str, name: &str) -> Self {
        let (api_version, kind) = (resource.api_version(), resource.kind.to_string());
        Self {
            cause,
            object: pb::ObjectRef {
                api_version,
                kind,
                namespace: namespace.into(),
                name: name.into(),
            },
        }
    }

    pub fn of_change(event: &Event, resource: &Resource) -> Option<Self> {
        let (cause, object) = match event {
            Event::Added(object) => (pb::TriggerCause::Added, object),
            Event::Modified(object) => (pb::TriggerCause::Modified, object),
            Event::Deleted(object, _) => (pb::TriggerCause::Deleted, object),
            Event::Snapshot(_) | Event::Synced(_) | Event::Condition(_) => return None,
        };
        Some(Self::new(cause, resource, object.namespace(), object.name()))
    }
}
