//! Writes the messages that carry objects straight from the cache's bytes. The generated types own
//! their strings, and that extra copy doubles the time to encode a 5 KB object, from 0.5 to 1.1 µs,
//! which is a tenth of all that the gateway spends on an object of a snapshot.
//!
//! The numbers here are the field numbers of the proto files. The tests decode the result with the
//! generated types.

use std::sync::Arc;

use prost::encoding::{WireType, encode_key, fixed64, int32, message, uint32};
use prost_types::Timestamp;
use watchgate_proto::v1 as pb;

use super::{convert, framed::Message};
use crate::{
    cache::{Batch, Cursor, Event},
    error::{Error, Reason},
    model::{Encoded, Object, protobuf},
    query::Etag,
    service::{Ack, Found, PastChanges, TrackEvent},
};

/// The limit of a default gRPC client.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
const FRAGMENT_BYTES: usize = 1 << 20;

/// The response that carries the events.
#[derive(Clone)]
pub(super) enum Envelope {
    Watch,
    List,
    /// One entry of ReplaceWatches, by its id.
    Entry(Arc<str>),
}

/// One message, or several if the batch's one object needs fragments. Each is made on demand.
pub(super) fn messages(batch: Batch, envelope: Envelope) -> impl Iterator<Item = Message> + Send {
    // How much of an oversized body has been sent. `None` after the last message.
    let mut sent = Some(0);
    std::iter::from_fn(move || {
        let start = sent.take()?;
        let oversized = batch.events.first().and_then(Event::object).filter(|o| is_oversized(o));
        let (field, piece) = oversized.map_or((0, &[][..]), |object| fragment(object, start));
        if !piece.is_empty() {
            sent = Some(start + piece.len());
            return Some(envelope.message(
                piece.len(),
                (&batch.cursor_before, None),
                |events, out| {
                    nested(events, out, |out| {
                        nested(7, out, |out| protobuf::write(field, piece, out))
                    });
                },
            ));
        }
        let size = if oversized.is_some() { 0 } else { batch.size() };
        Some(envelope.message(size, (&batch.cursor, batch.etag), |field, out| {
            for each in &batch.events {
                nested(field, out, |out| event(each, oversized.is_none(), out));
            }
        }))
    })
}

/// The piece of a body that begins at `start`, and its field of a `Fragment`.
fn fragment(object: &Object, start: usize) -> (u32, &[u8]) {
    let end = start + FRAGMENT_BYTES;
    match object.body().encoded() {
        Encoded::Json(text) => (1, &text.as_bytes()[start..text.floor_char_boundary(end)]),
        Encoded::Protobuf(bytes) => (2, &bytes[start..end.min(bytes.len())]),
    }
}

pub(super) fn get_response(
    Found { object, stale, etag, filter_failure }: &Found,
    any_size: bool,
) -> Result<Message, Error> {
    if let Some(object) = object.as_ref().filter(|object| !any_size && is_oversized(object)) {
        let bytes = object.body().encoded().bytes().len();
        let message = format!(
            "the object is {bytes} bytes, too big for Get without any_size; or use List with its name"
        );
        return Err(Error::new(Reason::LimitExceeded, message));
    }
    Ok(Message::build(object.as_deref().map_or(0, Object::size) + 64, |out| {
        object.iter().for_each(|object| kube_object(1, object, true, out));
        prost::encoding::bool::encode(2, stale, out);
        text(3, &etag.to_string(), out);
        filter_failure.iter().for_each(|message| text(4, message, out));
    }))
}

pub(super) fn changes_response(
    PastChanges { changes, start, stale, is_last }: &PastChanges,
) -> Message {
    let objects = changes.iter().flat_map(|it| it.event.object().into_iter().chain(&it.before));
    Message::build(objects.map(|object| object.size()).sum::<usize>() + 64, |out| {
        for change in changes {
            nested(1, out, |out| {
                message::encode(1, &Timestamp::from(change.at), out);
                change.before.iter().for_each(|before| kube_object(2, before, true, out));
                if let Event::Deleted(last, cause) = &change.event {
                    nested(2, out, |out| object_fields(last, true, out));
                    int32::encode(4, &convert::deletion_cause(*cause).into(), out);
                } else if let Some(after) = change.event.object() {
                    kube_object(3, after, true, out);
                }
            });
        }
        message::encode(2, &Timestamp::from(*start), out);
        prost::encoding::bool::encode(3, is_last, out);
        prost::encoding::bool::encode(4, stale, out);
    })
}

pub(super) fn track_response(events: Vec<TrackEvent>) -> Message {
    Message::build(events.iter().map(TrackEvent::size).sum(), |out| {
        for event in events {
            match pb::TrackEvent::try_from(event) {
                Ok(event) => message::encode(1, &event, out),
                Err(ack) => nested(1, out, |out| acknowledgement(1, &ack, out)),
            }
        }
    })
}

pub(super) fn registrar_ack(ack: &Ack) -> Message {
    Message::build(ack.size(), |out| acknowledgement(1, ack, out))
}

fn acknowledgement(field: u32, ack: &Ack, out: &mut Vec<u8>) {
    nested(field, out, |out| {
        uint32::encode(1, &ack.request_id, out);
        for &(index, reason) in &ack.rejections {
            let detail = ack.details.get(&index).cloned().unwrap_or_default();
            message::encode(2, &convert::rejection(index, reason, detail), out);
        }
    });
}

fn is_oversized(object: &Object) -> bool {
    // The slack covers the cursor and the rest of the envelope.
    object.size() + 4096 > MAX_MESSAGE_BYTES
}

impl Envelope {
    /// `events` writes about `size` bytes of events, under the field number that it is given.
    fn message(
        &self,
        size: usize,
        (cursor, etag): (&Cursor, Option<Etag>),
        events: impl FnOnce(u32, &mut Vec<u8>),
    ) -> Message {
        let encoded = cursor.encode();
        Message::build(size + 256, |out| match self {
            Self::Watch | Self::List => {
                events(1, out);
                text(2, &encoded, out);
                match (self, etag) {
                    (Self::Watch, _) if cursor.exact => {
                        text(3, cursor.checkpoint.version.as_str(), out)
                    }
                    (Self::List, Some(etag)) => text(3, &etag.to_string(), out),
                    _ => {}
                }
            }
            Self::Entry(id) => nested(2, out, |out| {
                text(1, id, out);
                events(2, out);
                text(3, &encoded, out);
            }),
        })
    }
}

fn event(event: &Event, with_body: bool, out: &mut Vec<u8>) {
    match event {
        Event::Snapshot(reason) => {
            message::encode(1, &pb::Snapshot { reason: <&str>::from(reason).into() }, out)
        }
        Event::Synced(version) => {
            message::encode(2, &pb::Synced { resource_version: version.to_string() }, out)
        }
        Event::Added(object) => kube_object(3, object, with_body, out),
        Event::Kept(kept) => nested(8, out, |out| fixed64::encode_packed(1, kept, out)),
        Event::Modified(object) => kube_object(4, object, with_body, out),
        Event::Deleted(object, cause) => nested(5, out, |out| {
            nested(1, out, |out| object_fields(object, with_body, out));
            int32::encode(2, &convert::deletion_cause(*cause).into(), out);
        }),
        Event::Condition(condition) => message::encode(6, &convert::condition(condition), out),
    }
}

fn kube_object(field: u32, object: &Object, with_body: bool, out: &mut Vec<u8>) {
    nested(field, out, |out| {
        object_fields(object, with_body, out);
        fixed64::encode(7, &object.fingerprint(), out);
    });
}

/// All but the fingerprint, which a deletion lacks.
fn object_fields(object: &Object, with_body: bool, out: &mut Vec<u8>) {
    text(1, object.namespace(), out);
    text(2, object.name(), out);
    text(3, object.uid(), out);
    text(4, object.version().as_str(), out);
    match object.body().encoded() {
        Encoded::Json(json) if with_body => text(5, json, out),
        Encoded::Protobuf(bytes) if with_body => protobuf::write(6, bytes, out),
        _ => {}
    }
}

fn text(field: u32, text: &str, out: &mut Vec<u8>) {
    if !text.is_empty() {
        protobuf::write(field, text.as_bytes(), out);
    }
}

/// Writes a nested message and then fills in its length. Protobuf allows a varint to be padded, so
/// the length always takes four bytes, which hold up to 256 MiB.
fn nested(field: u32, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    encode_key(field, WireType::LengthDelimited, out);
    out.extend([0; 4]);
    let start = out.len();
    write(out);
    let len = out.len() - start;
    let padded = [len | 0x80, len >> 7 | 0x80, len >> 14 | 0x80, len >> 21].map(|bits| bits as u8);
    out[start - 4..start].copy_from_slice(&padded);
}

#[cfg(test)]
mod tests {
    use pb::event::Event as Case;
    use prost::Message as _;

    use super::*;
    use crate::{
        cache::DeletionCause,
        model::{
            ResourceVersion,
            testing::{self, config_maps, object},
        },
    };

    fn decode(events: Vec<Event>) -> Vec<pb::WatchResponse> {
        let mut batch = Batch::new(Cursor::default());
        batch.events = events;
        batch.cursor.exact = true;
        batch.cursor.checkpoint.version = ResourceVersion::new("9");
        let messages =
            messages(batch, Envelope::Watch).inspect(|m| assert!(m.payload().len() <= 4 << 20));
        messages.map(|message| pb::WatchResponse::decode(message.payload()).unwrap()).collect()
    }

    #[test]
    fn an_ack_that_rejects_everything_fits_a_message() {
        let limit = crate::quota::Limit { max: usize::MAX, unit: "", field: "" };
        let mut ack = Ack::new(1, crate::quota::Quota::new(limit).request_permit());
        for index in 0..120_000 {
            ack.reject(index, "i".repeat(100), None, Error::new(Reason::GatewayForbidden, "no"));
        }
        let message = registrar_ack(&ack);
        assert!(message.payload().len() < MAX_MESSAGE_BYTES - (128 << 10));
        let response: pb::ReplaceWatchesResponse =
            prost::Message::decode(message.payload()).unwrap();
        let Some(pb::replace_watches_response::Response::Ack(ack)) = response.response else {
            unreachable!()
        };
        assert_eq!((ack.rejections.len(), &*ack.rejections[0].message), (120_000, "no"));
    }

    #[test]
    fn events_decode_with_the_generated_types() {
        let cached = object("n/a", 7, "");
        let sent = pb::KubeObject {
            namespace: "n".into(),
            name: "a".into(),
            uid: cached.uid().into(),
            resource_version: "7".into(),
            json: cached.body().json().into(),
            fingerprint: cached.fingerprint(),
            ..Default::default()
        };
        let responses = decode(vec![
            Event::Added(cached.clone()),
            Event::Kept(vec![1, u64::MAX]),
            Event::Modified(cached.clone()),
            Event::Deleted(cached, DeletionCause::Inferred),
            Event::Synced(ResourceVersion::new("9")),
        ]);
        let cause = pb::DeletionCause::Inferred.into();
        let expected = [
            Case::Added(sent.clone()),
            Case::Kept(pb::Kept { fingerprints: vec![1, u64::MAX] }),
            Case::Modified(sent.clone()),
            Case::Deleted(pb::Deletion {
                object: Some(pb::KubeObject { fingerprint: 0, ..sent }),
                cause,
            }),
            Case::Synced(pb::Synced { resource_version: "9".into() }),
        ];
        let [response] = &responses[..] else { panic!("{responses:?}") };
        assert_eq!(response.events, expected.map(|case| pb::Event { event: Some(case) }));
        assert_eq!(response.resource_version, "9");
    }

    #[test]
    fn fragments_keep_characters_whole_and_hold_the_cursor_back() {
        let text = format!(r#"{{"metadata":{{"name":"a"}},"data":"{}"}}"#, "€".repeat(2 << 20));
        let big = Arc::new(Object::parse(&text, &config_maps()).unwrap());
        let mut responses = decode(vec![Event::Added(big.clone())]);

        let last = responses.pop().unwrap();
        assert!(matches!(&last.events[0].event, Some(Case::Added(o)) if o.json.is_empty()));
        assert_eq!(last.resource_version, "9");
        let joined: String = (responses.iter())
            .map(|response| match &response.events[0].event {
                Some(Case::Fragment(piece)) if response.cursor == Cursor::default().encode() => {
                    &*piece.json
                }
                _ => panic!("not a fragment under the old cursor"),
            })
            .collect();
        assert!(joined == big.body().json());
    }

    #[test]
    fn a_protobuf_body_comes_in_fragments_too() {
        let fields = [(1, &*testing::message(&[(1, b"a")])), (2, &vec![0xff; 5 << 20])];
        let big = Object::parse_protobuf(&testing::message(&fields), &config_maps()).unwrap();
        let expected = big.body().encoded().bytes().to_vec();
        let events = decode(vec![Event::Added(big.into())]).into_iter().flat_map(|it| it.events);
        let pieces = events.flat_map(|event| match event.event {
            Some(Case::Fragment(piece)) => piece.protobuf,
            Some(Case::Added(object)) => object.protobuf,
            _ => unreachable!(),
        });
        assert!(pieces.eq(expected));
    }
}
