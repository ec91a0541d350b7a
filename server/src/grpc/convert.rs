//! Between protobuf messages and the service's own types. Objects are written by [`super::wire`].

use std::time::Duration;

use watchgate_proto::v1::{self as pb, track_event::Event as Case};

use crate::{
    cache::{Condition, DeletionCause},
    error::{Error, Reason},
    model::ResourceVersion,
    query::RawQuery,
    service::{
        Ack, Cause, Detail, Items, KindVersion, Mode, NamedWatch, Observer, ReadRequest,
        ReferenceKey, RegistrarRequest, TrackEvent, TrackRequest, WatchRequest,
    },
    upstream::PrinterColumn,
};

/// Moves each field of a query into the other type, whose shard alone has another form.
macro_rules! convert_query {
    ($query:ident, $shard:expr) => {
        convert_query!($query, $shard;
            api_version kind resource namespace name label_selector field_selector filter view fields
            namespace_selector owner_uid encoding)
    };
    ($query:ident, $shard:expr; $($field:ident)*) => {
        Self { shard: $query.shard.map($shard), $($field: $query.$field),* }
    };
}

impl From<pb::Query> for RawQuery {
    fn from(query: pb::Query) -> Self {
        convert_query!(query, |shard| (shard.index, shard.count))
    }
}

impl From<RawQuery> for pb::Query {
    fn from(query: RawQuery) -> Self {
        convert_query!(query, |(index, count)| pb::Shard { index, count })
    }
}

impl From<pb::WatchRequest> for WatchRequest {
    fn from(request: pb::WatchRequest) -> Self {
        let pb::WatchRequest { query, cursor, resource_version, wait_for_kind, held } = request;
        Self { query: query.map(Into::into), cursor, resource_version, wait_for_kind, held }
    }
}

impl From<PrinterColumn> for pb::PrinterColumn {
    fn from(PrinterColumn { name, r#type, json_path, priority }: PrinterColumn) -> Self {
        Self { name, r#type, json_path, priority }
    }
}

impl From<pb::GetRequest> for ReadRequest {
    fn from(pb::GetRequest { query, min_resource_version, written, .. }: pb::GetRequest) -> Self {
        pb::ListRequest { query, min_resource_version, written }.into()
    }
}

impl From<pb::ListRequest> for ReadRequest {
    fn from(pb::ListRequest { query, min_resource_version, written }: pb::ListRequest) -> Self {
        let written =
            written.into_iter().map(|pb::KindVersion { api_version, kind, resource_version }| {
                KindVersion { api_version, kind, resource_version }
            });
        Self { query: query.map(Into::into), min_resource_version, written: written.collect() }
    }
}

impl From<pb::NamedWatch> for NamedWatch {
    fn from(pb::NamedWatch { id, query, cursor, held }: pb::NamedWatch) -> Self {
        Self { id, query: query.map(Into::into), cursor, held }
    }
}

pub(super) fn registrar_request(
    (request, watches): (pb::ReplaceWatchesRequest, Items<NamedWatch>),
) -> Result<RegistrarRequest, Error> {
    Ok(RegistrarRequest {
        id: request.request_id,
        registrar: request.registrar,
        mode: mode(request.mode)?,
        watches,
    })
}

pub(super) fn track_request(
    (request, references): (pb::TrackRequest, Items<RawQuery>),
) -> Result<TrackRequest, Error> {
    Ok(TrackRequest {
        id: request.request_id,
        observer: request.observer.unwrap_or_default().into(),
        mode: mode(request.mode)?,
        references,
        // A negative lease becomes zero, which is just as invalid.
        lease: request.lease.map(|lease| Duration::try_from(lease).unwrap_or_default()),
        etag: request.etag,
        confined: request.confined,
        allow_whole_kind: request.allow_whole_kind,
    })
}

/// An unknown mode ends the stream, as no acknowledgement could say what became of the request.
fn mode(mode: i32) -> Result<Mode, Error> {
    match pb::Mode::try_from(mode) {
        Ok(pb::Mode::Unspecified | pb::Mode::Replace) => Ok(Mode::Replace),
        Ok(pb::Mode::Add) => Ok(Mode::Add),
        Ok(pb::Mode::Remove) => Ok(Mode::Remove),
        Err(_) => Err(Error::invalid("mode", format!("{mode} is unknown to this gateway"))),
    }
}

impl From<pb::Observer> for Observer {
    fn from(pb::Observer { namespace, name, kind }: pb::Observer) -> Self {
        Self { namespace: namespace.into(), name: name.into(), kind: kind.into() }
    }
}

pub(super) fn observer(key: &ReferenceKey) -> Option<pb::Observer> {
    let Observer { namespace, name, kind } = Observer::clone(&key.observer);
    Some(pb::Observer { namespace: namespace.into(), name: name.into(), kind: kind.into() })
}

pub(super) fn rejection(
    index: u32,
    reason: Reason,
    Detail { message, item }: Detail,
) -> pb::Rejection {
    let ((id, query), reason) =
        (item.map(|item| *item).unwrap_or_default(), reason.as_str().into());
    pb::Rejection { index, id, query: query.map(Into::into), reason, message }
}

/// An acknowledgement is returned as it is, because it would be many times larger as a message type.
impl TryFrom<TrackEvent> for pb::TrackEvent {
    type Error = Ack;

    fn try_from(event: TrackEvent) -> Result<Self, Ack> {
        let case = match event {
            TrackEvent::Ack(ack) => return Err(ack),
            TrackEvent::Trigger(keys, change, position) => Case::Trigger(pb::Trigger {
                observer: keys.first().and_then(observer),
                cause: trigger_cause(change.cause).into(),
                object: Some(pb::ObjectRef {
                    api_version: change.resource.api_version(),
                    kind: change.resource.kind.to_string(),
                    namespace: change.namespace,
                    name: change.name,
                }),
                resource_version: position.to_string(),
                references: keys.iter().map(|key| key.query().into()).collect(),
            }),
            TrackEvent::Expired(key) => Case::Expired(pb::Expiry {
                observer: observer(&key),
                reference: Some(key.query().into()),
            }),
            TrackEvent::Condition(key, now, at) => reference_condition(&key, condition(&now), &at),
            TrackEvent::Unchanged(key, at) => {
                let (reason, message) = ("UNCHANGED".into(), String::new());
                reference_condition(
                    &key,
                    pb::Condition { state: pb::State::Live.into(), reason, message },
                    &at,
                )
            }
        };
        Ok(Self { event: Some(case) })
    }
}

fn reference_condition(key: &ReferenceKey, condition: pb::Condition, at: &ResourceVersion) -> Case {
    Case::Condition(pb::ReferenceCondition {
        observer: observer(key),
        reference: Some(key.query().into()),
        condition: Some(condition),
        resource_version: at.to_string(),
    })
}

pub(super) fn trigger_cause(cause: Cause) -> pb::TriggerCause {
    match cause {
        Cause::CatchUp => pb::TriggerCause::CatchUp,
        Cause::Added => pb::TriggerCause::Added,
        Cause::Modified => pb::TriggerCause::Modified,
        Cause::Deleted => pb::TriggerCause::Deleted,
    }
}

pub(super) fn condition(condition: &Condition) -> pb::Condition {
    let (state, reason, message) = match condition {
        Condition::Pending(error) => (pb::State::Pending, error.reason.as_str(), &*error.message),
        Condition::Stale(error) => (pb::State::Stale, error.reason.as_str(), &*error.message),
        Condition::Failed(error) => (pb::State::Failed, error.reason.as_str(), &*error.message),
        Condition::Partial(error) => (pb::State::Live, error.reason.as_str(), &*error.message),
        Condition::FilterFailed(message) => (pb::State::Live, "FILTER_FAILED", message.as_str()),
        Condition::Loaded => (pb::State::Live, "LOADED", "following the cluster"),
        Condition::Relisted => {
            (pb::State::Live, "RELISTED", "listed again and sent the differences")
        }
    };
    pb::Condition { state: state.into(), reason: reason.into(), message: message.into() }
}

pub(super) fn deletion_cause(cause: DeletionCause) -> pb::DeletionCause {
    match cause {
        DeletionCause::Deleted => pb::DeletionCause::Deleted,
        DeletionCause::Unselected => pb::DeletionCause::Unselected,
        DeletionCause::Inferred => pb::DeletionCause::Inferred,
        DeletionCause::Unserved => pb::DeletionCause::Unserved,
    }
}
