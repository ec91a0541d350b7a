//! What a watch yields.

use watchgate_proto::v1 as pb;

use crate::{Error, Reason};

/// One step of a watch: Kubernetes' own events, plus `Synced` and conditions.
///
/// For each object, `Added` comes only when it is absent, and `Modified` and `Deleted` only when it
/// is present, across reconnects too. A new UID under an old name is `Deleted`, then `Added`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<K> {
    /// An object exists, or began to match.
    Added(K),
    /// An object changed.
    Modified(K),
    /// An object left the watch. It comes with its last known state.
    Deleted(K, DeletionCause),
    /// The watch is idle, and has reached this resourceVersion.
    Bookmark(String),
    /// The watch goes on after [`Reason::Undecodable`], and ends after any other error. A transient
    /// error is a condition instead.
    Error(Error),
    /// Every object that existed has been `Added`. It comes once, and again only when a kind that
    /// went away has returned.
    Synced,
    /// The watch became pending, live or stale.
    Condition(Condition),
}

/// Why an object left a watch. Only `Deleted` and `Inferred` mean that it no longer exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeletionCause {
    /// It was deleted.
    Deleted,
    /// It no longer matches the query.
    Unselected,
    /// It was deleted while nobody was watching.
    Inferred,
    /// Its kind or version is no longer served. It may still exist.
    Unserved,
    /// A later snapshot lacked it: it was either deleted or unselected.
    Missing,
}

impl DeletionCause {
    pub(crate) fn from_wire(cause: pb::DeletionCause) -> Self {
        match cause {
            pb::DeletionCause::Deleted => Self::Deleted,
            pb::DeletionCause::Unselected => Self::Unselected,
            pb::DeletionCause::Inferred => Self::Inferred,
            pb::DeletionCause::Unserved => Self::Unserved,
            pb::DeletionCause::Unspecified => Self::Missing,
        }
    }
}

/// The health of a watch's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Nothing is loaded, which is not the same as empty.
    Pending,
    /// The data follows the cluster.
    Live,
    /// The data may be old. The watch heals by itself.
    Stale,
}

/// A change of [`State`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Condition {
    /// The new state.
    pub state: State,
    /// The name of a [`Reason`]. When live: `LOADED`, or `RELISTED` or `RESYNCED` if the events
    /// before were net differences, so that versions between may be missing. See also
    /// [`Condition::leaves_out_namespaces`] and [`Condition::is_filter_failure`].
    pub reason: String,
    /// The cause, for people.
    pub message: String,
}

impl Condition {
    /// Makes a condition, as for a [fake](crate::fake).
    pub fn new(state: State, reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { state, reason: reason.into(), message: message.into() }
    }

    /// The data is live, but lacks the namespaces of a namespace selector that the caller or the
    /// gateway may not read. The message names them.
    pub fn leaves_out_namespaces(&self) -> bool {
        self.state == State::Live
            && matches!(Reason::parse(&self.reason), Reason::Forbidden | Reason::GatewayForbidden)
    }

    /// The data is live, but lacks the objects on which the query's filter fails, as for a missing
    /// field. The message names the first of them, and the cause.
    pub fn is_filter_failure(&self) -> bool {
        self.state == State::Live && self.reason == "FILTER_FAILED"
    }

    pub(crate) fn from_error(state: State, error: &Error) -> Self {
        Self::new(state, error.reason().as_str(), error.to_string())
    }

    pub(crate) fn to_error(&self) -> Error {
        Error::named(&self.reason, self.message.clone())
    }

    /// `None` for a state that this version does not know.
    pub(crate) fn from_wire(condition: pb::Condition) -> Option<Self> {
        let state = match condition.state() {
            pb::State::Pending => State::Pending,
            pb::State::Live => State::Live,
            pb::State::Stale => State::Stale,
            pb::State::Unspecified | pb::State::Failed => return None,
        };
        Some(Self::new(state, condition.reason, condition.message))
    }
}
