//! Which objects a subscriber wants, and what a change means to it.

use std::{fmt, sync::Arc};

use smol_str::SmolStr;

use super::{Change, DeletionCause, Event, Object};
use crate::{
    narrowing::Narrowing,
    selector::{Field, FieldTerm, LabelSelector},
};

/// A query within one kind.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    /// Empty for all namespaces, and on a cluster-scoped kind.
    pub namespace: SmolStr,
    /// Empty for any name.
    pub name: SmolStr,
    pub labels: LabelSelector,
    pub fields: Box<[FieldTerm]>,
    pub narrowing: Option<Arc<Narrowing>>,
}

impl Selection {
    /// The one name that every match has, also if a field selector gives it. Empty if there is none.
    pub fn exact_name(&self) -> &SmolStr {
        let by_field = self.fields.iter().find(|term| term.equal && term.field == Field::Name);
        by_field.filter(|_| self.name.is_empty()).map_or(&self.name, |term| &term.value)
    }

    /// All that is cheap enough to ask under the cache's lock, which leaves out the filter.
    pub fn may_match(&self, object: &Object) -> bool {
        (self.namespace.is_empty() || self.namespace == object.namespace())
            && (self.name.is_empty() || self.name == object.name())
            && self.labels.matches(|key| object.label(key))
            && self.fields.iter().all(|t| (object.field(&t.field) == t.value) == t.equal)
            && self
                .narrowing
                .as_ref()
                .and_then(|narrowing| narrowing.shard)
                .is_none_or(|shard| shard.holds(object.uid()))
    }

    pub fn matches(&self, object: &Object) -> bool {
        self.may_match(object)
            && self.narrowing.as_ref().is_none_or(|narrowing| narrowing.passes_filter(object))
    }

    /// Whether a reader should take few objects at a time, and yield between.
    pub fn is_costly(&self) -> bool {
        self.narrowing.as_ref().is_some_and(|narrowing| narrowing.is_costly())
    }

    /// What is sent of an object that matches.
    pub fn part_of(&self, object: &Arc<Object>) -> Arc<Object> {
        self.narrowing
            .as_ref()
            .map_or_else(|| object.clone(), |narrowing| narrowing.part_of(object))
    }

    /// The event, if any, that a change is for this selection.
    pub fn translate(&self, change: &Change) -> Option<Event> {
        match change {
            Change::Added(new) => self.matches(new).then(|| Event::Added(self.part_of(new))),
            Change::Modified { old, new } => match (self.matches(old), self.matches(new)) {
                (true, true) => {
                    let part = self.part_of(new);
                    let is_unchanged = !Arc::ptr_eq(&part, new)
                        && part.differs_only_in_version(&self.part_of(old));
                    (!is_unchanged).then_some(Event::Modified(part))
                }
                (false, true) => Some(Event::Added(self.part_of(new))),
                (true, false) => {
                    let last = self.part_of(old).at_version(new.version());
                    Some(Event::Deleted(last.into(), DeletionCause::Unselected))
                }
                (false, false) => None,
            },
            Change::Deleted { old, last, cause } => {
                self.matches(old).then(|| Event::Deleted(self.part_of(last), *cause))
            }
        }
    }
}

/// The same text for equal selections. Cursors hold a hash of it, so it must not change.
impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} labels[{}]", self.namespace, self.name, self.labels)?;
        self.fields.iter().try_for_each(|term| write!(f, " field[{term}]"))?;
        self.narrowing.iter().try_for_each(|narrowing| write!(f, "{narrowing}"))
    }
}
