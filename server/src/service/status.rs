//! What a gateway is doing, for operators. A stream whose client has stopped reading is not polled,
//! and so cannot answer questions. Each therefore publishes its state in its call's [`Activity`].
//!
//! These functions go through every stream, so call them on a blocking thread.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use slab::Slab;

use super::{Call, Gateway, Rpc, track::References};
use crate::{
    cache::{Condition, SharedCache, SlotId},
    model::{Resource, ResourceRef},
    query::Selection,
};

#[derive(Default)]
pub(super) struct Activity {
    pub registrar: Option<Box<str>>,
    pub watchers: Slab<WatcherStatus>,
    pub references: Weak<Mutex<References>>,
}

/// A watch, a read or a registrar's entry.
#[derive(Clone)]
pub(crate) struct WatcherStatus {
    pub entry: Option<Arc<str>>,
    pub(super) kind: ResourceRef,
    /// `None` while it waits for its kind or for a review.
    pub(super) position: Option<Position>,
}

#[derive(Clone)]
pub(super) struct Position {
    pub resource: Arc<Resource>,
    pub selection: Arc<Selection>,
    pub cache: SharedCache,
    pub slot: SlotId,
}

impl WatcherStatus {
    /// How many changes it is behind.
    pub fn lag(&self) -> u64 {
        self.position.as_ref().map_or(0, |position| position.cache.lock().lag(position.slot))
    }

    pub fn condition(&self) -> Option<Condition> {
        self.position.as_ref()?.cache.lock().condition()
    }

    /// Its query, for people.
    pub fn describe(&self) -> String {
        let Some(Position { resource, selection, .. }) = &self.position else {
            return self.kind.to_string();
        };
        let Selection { namespace, namespaces, name, labels, fields, extensions, .. } =
            &**selection;
        let several = namespaces.as_ref().map(ToString::to_string).unwrap_or_default();
        let parts = [("namespace", namespace.to_string()), ("namespaces", several)];
        let parts = parts.into_iter().chain([("name", name.to_string())]);
        let parts = parts.chain([("labels", labels.to_string())]);
        let parts = parts.chain(fields.iter().map(|term| ("field", term.to_string())));
        let words =
            parts.filter(|part| !part.1.is_empty()).map(|(part, text)| format!(" {part}[{text}]"));
        let words: String = words.chain(extensions.as_ref().map(ToString::to_string)).collect();
        format!("{resource}{words}")
    }
}

impl Call {
    /// The label of a ReplaceWatches stream.
    pub fn registrar(&self) -> Option<Box<str>> {
        self.activity.lock().registrar.clone()
    }

    pub fn watchers(&self) -> Vec<WatcherStatus> {
        self.activity.lock().watchers.iter().map(|(_, watcher)| watcher.clone()).collect()
    }

    pub fn reference_count(&self) -> usize {
        self.tracked().map_or(0, |references| references.lock().len())
    }

    pub(super) fn tracked(&self) -> Option<Arc<Mutex<References>>> {
        self.activity.lock().references.upgrade()
    }
}

/// Sums over all streams.
#[derive(Default)]
pub(crate) struct Totals {
    pub streams: HashMap<Rpc, usize>,
    pub subscribers: usize,
    pub subscribers_behind: usize,
    pub largest_lag: usize,
    pub references: usize,
    pub kinds_wanted: usize,
    pub kinds_running: usize,
}

impl Gateway {
    pub fn totals(&self) -> Totals {
        let (mut totals, mut awaited) = (Totals::default(), HashSet::new());
        for call in self.calls.all() {
            *totals.streams.entry(call.rpc).or_default() += 1;
            for watcher in call.watchers() {
                let lag = watcher.lag() as usize;
                totals.subscribers += 1;
                totals.subscribers_behind += usize::from(lag > 0);
                totals.largest_lag = totals.largest_lag.max(lag);
                awaited.extend(watcher.position.is_none().then_some(watcher.kind));
            }
            totals.references += call.reference_count();
            call.tracked().inspect(|references| awaited.extend(references.lock().awaited_kinds()));
        }
        let (mut wanted, mut running) = (HashSet::new(), HashSet::new());
        for informer in self.informers.status().into_iter().filter(|informer| informer.users > 0) {
            let is_loaded = |it: Condition| it.is_live() || matches!(it, Condition::Stale(_));
            if informer.cache.condition.is_some_and(is_loaded) {
                running.insert(informer.scope.resource.clone());
            }
            wanted.insert(informer.scope.resource);
        }
        let discovered = self.discovery.latest();
        awaited.retain(|kind| discovered.find(kind).map(|served| wanted.insert(served)).is_none());
        Totals {
            kinds_wanted: wanted.len() + awaited.len(),
            kinds_running: running.len(),
            ..totals
        }
    }
}
