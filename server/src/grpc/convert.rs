//! Between protobuf messages and the service's own types. Objects are written by [`super::wire`].

use std::time::Duration;

use watchgate_proto::v1::{self as pb, track_event::Event as Case};

use crate::{
    cache::{Condition, DeletionCause},
    error::Error,
    query::RawQuery,
    service::{
        Ack, Cause, Mode, NamedWatch, Observer, ReadRequest, ReferenceKey, RegistrarRequest,
        Rejection, TrackEvent, TrackRequest, WatchRequest,
    },
};

/// Moves each field of a query into the other type, whose shard alone has another form.
macro_rules! convert_query {
    ($query:ident, $shard:expr) => {
        convert_query!($query, $shard;
            api_version kind resource namespace name label_selector field_selector filter view fields)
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
        let pb::WatchRequest { query, cursor, resource_version, wait_for_kind } = request;
        Self { query: query.map(Into::into), cursor, resource_version, wait_for_kind }
    }
}

impl From<pb::GetRequest> for ReadRequest {
    fn from(pb::GetRequest { query, min_resource_version }: pb::GetRequest) -> Self {
        Self { query: query.map(Into::into), min_resource_version }
    }
}

impl From<pb::ListRequest> for ReadRequest {
    fn from(pb::ListRequest { query, min_resource_version }: pb::ListRequest) -> Self {
        Self { query: query.map(Into::into), min_resource_version }
    }
}

pub(super) fn registrar_request(
    request: pb::ReplaceWatchesRequest,
) -> Result<RegistrarRequest, Error> {
    let watch = |pb::NamedWatch { id, query, cursor }| NamedWatch {
        id,
        query: query.map(Into::into),
        cursor,
    };
    Ok(RegistrarRequest {
        id: request.request_id,
        registrar: request.registrar,
        mode: mode(request.mode)?,
        watches: request.watches.into_iter().map(watch).collect(),
    })
}

pub(super) fn track_request(request: pb::TrackRequest) -> Result<TrackRequest, Error> {
    Ok(TrackRequest {
        id: request.request_id,
        observer: request.observer.unwrap_or_default().into(),
        mode: mode(request.mode)?,
        references: request.references.into_iter().map(Into::into).collect(),
        // A negative lease becomes zero, which is just as invalid.
        lease: request.lease.map(|lease| Duration::try_from(lease).unwrap_or_default()),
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

impl From<Ack> for pb::Ack {
    fn from(ack: Ack) -> Self {
        let rejection = |Rejection { index, reason, message, item }| {
            let ((id, query), reason) = (*item.unwrap_or_default(), reason.as_str().into());
            pb::Rejection { index, id, query: query.map(Into::into), reason, message }
        };
        Self {
            request_id: ack.request_id,
            rejections: ack.rejections.into_iter().map(rejection).collect(),
        }
    }
}

impl From<TrackEvent> for pb::TrackEvent {
    fn from(event: TrackEvent) -> Self {
        let case = match event {
            TrackEvent::Ack(ack) => Case::Ack(ack.into()),
            TrackEvent::Trigger(keys, subject, position) => Case::Trigger(pb::Trigger {
                observer: keys.first().and_then(observer),
                cause: trigger_cause(subject.cause).into(),
                object: Some(pb::ObjectRef {
                    api_version: subject.resource.api_version(),
                    kind: subject.resource.kind.to_string(),
                    namespace: subject.namespace,
                    name: subject.name,
                }),
                resource_version: position.to_string(),
                references: keys.iter().map(|key| key.query().into()).collect(),
            }),
            TrackEvent::Expired(key) => Case::Expired(pb::Expiry {
                observer: observer(&key),
                reference: Some(key.query().into()),
            }),
            TrackEvent::Condition(key, now, position) => Case::Condition(pb::ReferenceCondition {
                observer: observer(&key),
                reference: Some(key.query().into()),
                condition: Some(condition(&now)),
                resource_version: position.to_string(),
            }),
        };
        Self { event: Some(case) }
    }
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

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::error::Reason;

    #[test]
    fn an_ack_that_rejects_everything_fits_a_message() {
        let mut ack = Ack::new(1);
        for index in 0..120_000 {
            ack.reject(index, "i".repeat(100), None, Error::new(Reason::GatewayForbidden, "no"));
        }
        let ack = pb::Ack::from(ack);
        assert!(ack.encoded_len() < (4 << 20) - (128 << 10));
        assert_eq!((ack.rejections.len(), &*ack.rejections[0].message), (120_000, "no"));
    }
}
