//! Observers, and a tracker's events.

use std::fmt;

use kube::{Resource, ResourceExt};
use watchgate_proto::v1 as pb;

use crate::{Condition, Error, Query};

/// A key that comes back whenever something it refers to changes: usually the object to reconcile.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Observer {
    /// The default namespace of its references. May be empty.
    pub namespace: String,
    /// Required.
    pub name: String,
    /// Free text that keeps apart observers of the same name. May be empty.
    pub kind: String,
}

impl Observer {
    /// An observer without a kind.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into(), kind: String::new() }
    }

    /// The observer for a typed object, with its kind.
    pub fn of<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        Self::new(object.namespace().unwrap_or_default(), object.name_any()).with_kind(K::kind(&()))
    }

    /// Sets the kind.
    #[must_use]
    pub fn with_kind(self, kind: impl Into<String>) -> Self {
        Self { kind: kind.into(), ..self }
    }

    pub(crate) fn to_wire(&self) -> pb::Observer {
        let Self { namespace, name, kind } = self.clone();
        pb::Observer { namespace, name, kind }
    }

    pub(super) fn from_wire(observer: Option<pb::Observer>) -> Self {
        let pb::Observer { namespace, name, kind } = observer.unwrap_or_default();
        Self { namespace, name, kind }
    }
}

impl fmt::Display for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}{}",
            self.namespace,
            if self.namespace.is_empty() { "" } else { "/" },
            self.name
        )
    }
}

/// Something that an observer refers to has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trigger {
    /// Who to reconcile.
    pub observer: Observer,
    /// What happened.
    pub cause: TriggerCause,
    /// The object's `apiVersion`.
    pub api_version: String,
    /// The object's kind.
    pub kind: String,
    /// The object's namespace; for a catch-up, the reference's.
    pub namespace: String,
    /// The object's name; for a catch-up, the reference's.
    pub name: String,
    /// A read of that kind with this as its minimum version is at least as new as the trigger.
    pub resource_version: String,
    /// The observer's references that matched.
    pub references: Vec<Query>,
}

/// Why a trigger fired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TriggerCause {
    /// Anything may have changed unseen: the reference is new, or was registered again.
    CatchUp,
    /// An object was created, or began to match.
    Added,
    /// A matching object changed.
    Modified,
    /// An object was deleted, or stopped matching.
    Deleted,
}

impl Trigger {
    pub(super) fn from_wire(trigger: pb::Trigger) -> Self {
        let cause = match trigger.cause() {
            pb::TriggerCause::Added => TriggerCause::Added,
            pb::TriggerCause::Modified => TriggerCause::Modified,
            pb::TriggerCause::Deleted => TriggerCause::Deleted,
            pb::TriggerCause::CatchUp | pb::TriggerCause::Unspecified => TriggerCause::CatchUp,
        };
        let pb::ObjectRef { api_version, kind, namespace, name } =
            trigger.object.unwrap_or_default();
        Self {
            observer: Observer::from_wire(trigger.observer),
            cause,
            api_version,
            kind,
            namespace,
            name,
            resource_version: trigger.resource_version,
            references: trigger.references.into_iter().map(Query::from).collect(),
        }
    }
}

/// One step of a tracker.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TrackEvent {
    /// An observer should be reconciled.
    Trigger(Trigger),
    /// A reference was not renewed within its lease, and is gone.
    Expired(Observer, Query),
    /// A reference's kind is pending or stale, or live again. So is a refused reference that the
    /// tracker [retries](crate::Client::retry_refusals).
    Condition(Observer, Query, Condition),
    /// A reference failed after it had been accepted, and is gone.
    Failed(Observer, Query, Error),
    /// The tracker disconnected (stale), or reconnected (live). Each reference then fires a catch-up.
    Connection(Condition),
    /// The whole tracker has failed. This is its last event.
    Error(Error),
}

impl TrackEvent {
    pub(super) fn subject(&self) -> Option<(&Observer, Option<&Query>)> {
        match self {
            Self::Trigger(trigger) => Some((&trigger.observer, trigger.references.first())),
            Self::Expired(observer, reference)
            | Self::Condition(observer, reference, _)
            | Self::Failed(observer, reference, _) => Some((observer, Some(reference))),
            Self::Connection(_) | Self::Error(_) => None,
        }
    }
}
