//! The small parts of responses as protobuf messages. Objects are written by `grpc::wire`.

use watchgate_proto::v1 as pb;

use crate::cache::{Condition, DeletionCause, SnapshotReason};

pub(crate) fn snapshot_reason(reason: SnapshotReason) -> &'static str {
    match reason {
        SnapshotReason::Initial => "INITIAL",
        SnapshotReason::CursorUnusable => "CURSOR_UNUSABLE",
        SnapshotReason::FellBehind => "FELL_BEHIND",
        SnapshotReason::KindReturned => "KIND_RETURNED",
    }
}

pub(crate) fn condition(condition: &Condition) -> pb::Condition {
    let (state, reason, message) = match condition {
        Condition::Pending(error) => (pb::State::Pending, error.reason.as_str(), &*error.message),
        Condition::Stale(error) => (pb::State::Stale, error.reason.as_str(), &*error.message),
        Condition::Failed(error) => (pb::State::Failed, error.reason.as_str(), &*error.message),
        Condition::Loaded => (pb::State::Live, "LOADED", "following the cluster"),
        Condition::Relisted => {
            (pb::State::Live, "RELISTED", "listed again and sent the differences")
        }
    };
    pb::Condition { state: state.into(), reason: reason.into(), message: message.into() }
}

pub(crate) fn deletion_cause(cause: DeletionCause) -> pb::DeletionCause {
    match cause {
        DeletionCause::Deleted => pb::DeletionCause::Deleted,
        DeletionCause::Unselected => pb::DeletionCause::Unselected,
        DeletionCause::Inferred => pb::DeletionCause::Inferred,
        DeletionCause::Unserved => pb::DeletionCause::Unserved,
    }
}
