//! The writing side of a cache that holds several namespaces of other caches, and shares their objects.
//!
//! The sources do not advance in step. So its position is the newest version of any of them, and a
//! change that comes late is recorded under that.

use std::sync::Arc;

use super::{
    Cache, Change, Check, Checkpoint, DeletionCause, Record, Store,
    state::{changes_between, differences},
};
use crate::{error::Error, model::ResourceVersion, query::Selection};

#[derive(Default)]
pub(super) struct Merged {
    /// The version that all of its sources have reached, that of the Namespaces included.
    pub complete_to: ResourceVersion,
    pub left_out: Option<Arc<Error>>,
}

/// Changes to some namespaces as a whole. Collect them without the cache's lock.
#[derive(Default)]
pub(crate) struct Merge {
    reselected: Vec<Change>,
    /// `None` unless a source has skipped changes.
    relisted: Option<Vec<Change>>,
}

impl Merge {
    /// `namespace` selects what the cache holds of one namespace, here and below.
    pub fn add(&mut self, source: &Store, namespace: &Selection) {
        self.reselected.extend(differences(&Store::default(), source, namespace));
    }

    pub fn remove(&mut self, merged: &Store, namespace: &Selection) {
        self.reselected.extend(merged.candidates(namespace, None).map(|old| Change::Deleted {
            old: old.clone(),
            last: old.clone(),
            cause: DeletionCause::Unselected,
        }));
    }

    pub fn relist(&mut self, merged: &Store, source: &Store, namespace: &Selection) {
        self.relisted.get_or_insert_default().extend(differences(merged, source, namespace));
    }

    pub fn is_empty(&self) -> bool {
        self.reselected.is_empty() && self.relisted.is_none()
    }
}

impl Cache {
    pub fn merging(history_bytes: usize) -> Self {
        Self { merged: Some(Merged::default()), ..Self::new(history_bytes) }
    }

    /// Takes a change that a source's watch delivered at this version.
    pub fn merge_watched(&mut self, change: &Change, version: &ResourceVersion) {
        let held = change.states().next().and_then(|it| self.store.get(it.key())).cloned();
        let changes = match change {
            Change::Added(new) | Change::Modified { new, .. } => {
                changes_between(held, new.clone()).collect()
            }
            Change::Deleted { last, cause, .. } => {
                Vec::from_iter(held.map(|old| Change::Deleted {
                    old,
                    last: last.clone(),
                    cause: *cause,
                }))
            }
        };
        let version = self.not_before_position(version);
        changes.into_iter().for_each(|change| self.take(change, Record::Watched, &version));
        self.advance(version);
    }

    /// Only a relist takes the position back, as after a restore.
    pub fn merge(&mut self, Merge { reselected, relisted }: Merge, version: &ResourceVersion) {
        let version =
            if relisted.is_some() { version.clone() } else { self.not_before_position(version) };
        reselected.into_iter().for_each(|change| self.take(change, Record::Reselected, &version));
        if let Some(changes) = relisted {
            let is_unchanged = changes.is_empty();
            changes.into_iter().for_each(|change| self.take(change, Record::Difference, &version));
            if let Some(before) = self.position.clone() {
                let unchanged_since = (is_unchanged && !version.lt(&before)).then_some(before);
                self.record(Record::Relisted { unchanged_since }, &version);
                self.lists = self.lists.saturating_add(1);
                self.slots.wake_all();
            }
        }
        self.advance(version);
    }

    /// It now has every change of every namespace up to `complete_to`. The first call loads it.
    pub fn merged_to(&mut self, position: &ResourceVersion, complete_to: ResourceVersion) {
        let version = self.not_before_position(position);
        if !self.is_loaded() {
            let digest = self.store.digest();
            self.history.start_at(Checkpoint { version: version.clone(), digest });
            self.lists = 1;
            self.slots.wake_all();
        }
        self.merged.get_or_insert_default().complete_to = complete_to;
        self.move_to(version);
    }

    pub fn leave_out(&mut self, error: Option<Error>) {
        let left_out = &mut self.merged.get_or_insert_default().left_out;
        if left_out.as_deref() != error.as_ref() {
            *left_out = error.map(Arc::new);
            self.slots.wake_all();
        }
    }

    /// What a check of the sources has to show: `Some(None)` for any version, and `None` if nobody
    /// waits for one.
    pub fn sought(&self) -> Option<Option<ResourceVersion>> {
        let complete_to = self.complete_to();
        let unmet = self.slots.sought().filter(|it| it.is_none() || !it.le(&complete_to));
        unmet.reduce(|a, b| if b < a { b } else { a }).map(|version| version.cloned())
    }

    /// Every source has passed a check that began after this one, and the kind is at `version`.
    pub fn sources_confirmed(&mut self, check: &Check, version: ResourceVersion) {
        self.probed(check, version);
        self.confirm(check, self.position());
    }

    fn take(&mut self, change: Change, record: fn(Change) -> Record, version: &ResourceVersion) {
        match &change {
            Change::Added(new) | Change::Modified { new, .. } => self.store.insert(new.clone()),
            Change::Deleted { old, .. } => self.store.remove(old.key()),
        };
        if self.is_loaded() {
            self.record(record(change), version);
        }
    }

    fn not_before_position(&self, version: &ResourceVersion) -> ResourceVersion {
        self.position.as_ref().filter(|position| version < position).unwrap_or(version).clone()
    }

    fn advance(&mut self, version: ResourceVersion) {
        if self.is_loaded() {
            self.move_to(version);
        }
    }
}
