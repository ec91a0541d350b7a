//! Which objects a subscriber wants, and what a change means to it.

use std::fmt;

use smol_str::SmolStr;

use super::{Change, DeletionCause, Event, Object};
use crate::selector::{FieldTerm, LabelSelector};

/// A query within one kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Selection {
    /// Empty for all namespaces, and on a cluster-scoped kind.
    pub namespace: SmolStr,
    /// Empty for any name.
    pub name: SmolStr,
    pub labels: LabelSelector,
    pub fields: Box<[FieldTerm]>,
}

impl Selection {
    pub fn matches(&self, object: &Object) -> bool {
        (self.namespace.is_empty() || self.namespace == object.namespace())
            && (self.name.is_empty() || self.name == object.name())
            && self.labels.matches(|key| object.label(key))
            && self.fields.iter().all(|t| (object.field(&t.field) == t.value) == t.equal)
    }

    /// The event, if any, that a change is for this selection.
    pub fn translate(&self, change: &Change) -> Option<Event> {
        match change {
            Change::Added(new) => self.matches(new).then(|| Event::Added(new.clone())),
            Change::Modified { old, new } => match (self.matches(old), self.matches(new)) {
                (true, true) => Some(Event::Modified(new.clone())),
                (false, true) => Some(Event::Added(new.clone())),
                (true, false) => {
                    let last = old.at_version(new.version());
                    Some(Event::Deleted(last.into(), DeletionCause::Unselected))
                }
                (false, false) => None,
            },
            Change::Deleted { old, last, cause } => {
                self.matches(old).then(|| Event::Deleted(last.clone(), *cause))
            }
        }
    }
}

/// The same text for equal selections. Cursors hold a hash of it, so it must not change.
impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} labels[{}]", self.namespace, self.name, self.labels)?;
        self.fields.iter().try_for_each(|term| write!(f, " field[{term}]"))
    }
}
