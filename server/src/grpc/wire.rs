//! Writes batches as protobuf, straight from the cache's bytes: an object's JSON is copied once,
//! into the message. The tests decode the result with the generated types.

use std::sync::Arc;

use bytes::BufMut;
use prost::{
    Message as _,
    encoding::{WireType, encode_key, encode_varint, encoded_len_varint},
};
use watchgate_proto::v1 as pb;

use super::framed::Message;
use crate::{
    cache::{Batch, Cursor, Event, Object},
    convert,
    error::{Error, Reason},
    session::Found,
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

/// One message, or several if the batch's one object needs fragments. They are made on demand.
pub(super) fn messages(batch: Batch, envelope: Envelope) -> impl Iterator<Item = Message> + Send {
    let (mut fragmented, mut done) = (0, false);
    std::iter::from_fn(move || {
        if done {
            return None;
        }
        let lone = batch.events.first().and_then(Event::object).filter(|_| batch.events.len() == 1);
        let oversized = lone.filter(|object| is_oversized(object));
        if let Some(rest) =
            oversized.map(|o| &o.json()[fragmented..]).filter(|rest| !rest.is_empty())
        {
            let piece = &rest[..rest.floor_char_boundary(FRAGMENT_BYTES)];
            fragmented += piece.len();
            return Some(envelope.message(&[EventField::Fragment(piece)], &batch.cursor_before));
        }
        done = true;
        let events: Vec<_> =
            batch.events.iter().map(|e| EventField::new(e, oversized.is_none())).collect();
        Some(envelope.message(&events, &batch.cursor))
    })
}

pub(super) fn get_response(Found { object, stale }: &Found) -> Result<Message, Error> {
    if let Some(object) = object.as_ref().filter(|object| is_oversized(object)) {
        let bytes = object.json().len();
        let message =
            format!("the object is {bytes} bytes, too big for Get; use List with its name");
        return Err(Error::new(Reason::LimitExceeded, message));
    }
    let object = object.as_ref().map(|object| Nested(1, ObjectFields { object, with_json: true }));
    Ok(build(&(object, Varint(2, u64::from(*stale)))))
}

fn is_oversized(object: &Object) -> bool {
    // The slack covers the cursor and the rest of the envelope.
    object.size() + 4096 > MAX_MESSAGE_BYTES
}

impl Envelope {
    fn message(&self, events: &[EventField<'_>], cursor: &Cursor) -> Message {
        let text = cursor.encode();
        match self {
            Self::Watch => {
                let bookmark = if cursor.exact { cursor.mark.version.as_str() } else { "" };
                build(&(Repeated(1, events), (Text(2, &text), Text(3, bookmark))))
            }
            Self::Entry(id) => {
                build(&Nested(2, (Text(1, id), (Repeated(2, events), Text(3, &text)))))
            }
            Self::List => build(&(Repeated(1, events), Text(2, &text))),
        }
    }
}

fn build(fields: &impl Fields) -> Message {
    Message::build(fields.len(), |buffer| fields.write(buffer))
}

/// Zero or more protobuf fields. Field numbers are below 16, so a key is one byte.
trait Fields {
    fn len(&self) -> usize;
    fn write(&self, buffer: &mut Vec<u8>);
}

/// The `event` oneof of an `Event`.
enum EventField<'a> {
    Added(ObjectFields<'a>),
    Modified(ObjectFields<'a>),
    Deleted(ObjectFields<'a>, pb::DeletionCause),
    Fragment(&'a str),
    Small(pb::Event),
}

impl<'a> EventField<'a> {
    fn new(event: &'a Event, with_json: bool) -> Self {
        use pb::event::Event as Case;
        let small = |case| Self::Small(pb::Event { event: Some(case) });
        let fields = |object| ObjectFields { object, with_json };
        match event {
            Event::Added(object) => Self::Added(fields(object)),
            Event::Modified(object) => Self::Modified(fields(object)),
            Event::Deleted(object, cause) => {
                Self::Deleted(fields(object), convert::deletion_cause(*cause))
            }
            Event::Snapshot(reason) => small(Case::Snapshot(pb::Snapshot {
                reason: convert::snapshot_reason(*reason).into(),
            })),
            Event::Synced(version) => {
                small(Case::Synced(pb::Synced { resource_version: version.to_string() }))
            }
            Event::Condition(condition) => small(Case::Condition(convert::condition(condition))),
        }
    }

    fn visit<T>(&self, visit: impl FnOnce(&dyn Fields) -> T) -> T {
        match self {
            Self::Added(object) => visit(&Nested(3, *object)),
            Self::Modified(object) => visit(&Nested(4, *object)),
            Self::Deleted(object, cause) => {
                visit(&Nested(5, (Nested(1, *object), Varint(2, *cause as u64))))
            }
            Self::Fragment(piece) => visit(&Nested(7, Text(1, piece))),
            Self::Small(event) => visit(event),
        }
    }
}

impl Fields for &EventField<'_> {
    fn len(&self) -> usize {
        self.visit(|fields| fields.len())
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        self.visit(|fields| fields.write(buffer));
    }
}

impl Fields for pb::Event {
    fn len(&self) -> usize {
        self.encoded_len()
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        self.encode_raw(buffer);
    }
}

/// A `KubeObject`.
#[derive(Clone, Copy)]
struct ObjectFields<'a> {
    object: &'a Object,
    with_json: bool,
}

impl ObjectFields<'_> {
    fn texts(&self) -> [Text<'_>; 5] {
        let Self { object, with_json } = self;
        [
            Text(1, object.namespace()),
            Text(2, object.name()),
            Text(3, object.uid()),
            Text(4, object.version().as_str()),
            Text(5, if *with_json { object.json() } else { "" }),
        ]
    }
}

impl Fields for ObjectFields<'_> {
    fn len(&self) -> usize {
        self.texts().iter().map(Text::len).sum()
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        self.texts().iter().for_each(|text| text.write(buffer));
    }
}

struct Text<'a>(u32, &'a str);

impl Fields for Text<'_> {
    fn len(&self) -> usize {
        if self.1.is_empty() { 0 } else { delimited_len(self.1.len()) }
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        if !self.1.is_empty() {
            write_delimiter(self.0, self.1.len(), buffer);
            buffer.put_slice(self.1.as_bytes());
        }
    }
}

struct Varint(u32, u64);

impl Fields for Varint {
    fn len(&self) -> usize {
        1 + encoded_len_varint(self.1)
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        encode_key(self.0, WireType::Varint, buffer);
        encode_varint(self.1, buffer);
    }
}

struct Nested<F>(u32, F);

impl<F: Fields> Fields for Nested<F> {
    fn len(&self) -> usize {
        delimited_len(self.1.len())
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        write_delimiter(self.0, self.1.len(), buffer);
        self.1.write(buffer);
    }
}

struct Repeated<'a>(u32, &'a [EventField<'a>]);

impl Fields for Repeated<'_> {
    fn len(&self) -> usize {
        self.1.iter().map(|event| Nested(self.0, event).len()).sum()
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        self.1.iter().for_each(|event| Nested(self.0, event).write(buffer));
    }
}

impl<A: Fields, B: Fields> Fields for (A, B) {
    fn len(&self) -> usize {
        self.0.len() + self.1.len()
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        self.0.write(buffer);
        self.1.write(buffer);
    }
}

impl<F: Fields> Fields for Option<F> {
    fn len(&self) -> usize {
        self.as_ref().map_or(0, F::len)
    }

    fn write(&self, buffer: &mut Vec<u8>) {
        self.iter().for_each(|fields| fields.write(buffer));
    }
}

fn delimited_len(len: usize) -> usize {
    1 + encoded_len_varint(len as u64) + len
}

fn write_delimiter(number: u32, len: usize, buffer: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, buffer);
    encode_varint(len as u64, buffer);
}

#[cfg(test)]
mod tests {
    use pb::event::Event as Case;

    use super::*;
    use crate::cache::{
        DeletionCause, Version,
        testing::{config_maps, object},
    };

    fn decode(events: Vec<Event>) -> Vec<pb::WatchResponse> {
        let mut batch = Batch::new(Cursor::default());
        batch.events = events;
        batch.cursor.exact = true;
        batch.cursor.mark.version = Version::new("9");
        let messages =
            messages(batch, Envelope::Watch).inspect(|m| assert!(m.payload().len() <= 4 << 20));
        messages.map(|message| pb::WatchResponse::decode(message.payload()).unwrap()).collect()
    }

    #[test]
    fn events_decode_with_the_generated_types() {
        let cached = object("n/a", 7, "");
        let sent = pb::KubeObject {
            namespace: "n".into(),
            name: "a".into(),
            uid: cached.uid().into(),
            resource_version: "7".into(),
            json: cached.json().into(),
        };
        let responses = decode(vec![
            Event::Added(cached.clone()),
            Event::Modified(cached.clone()),
            Event::Deleted(cached, DeletionCause::Inferred),
            Event::Synced(Version::new("9")),
        ]);
        let cause = pb::DeletionCause::Inferred.into();
        let expected = [
            Case::Added(sent.clone()),
            Case::Modified(sent.clone()),
            Case::Deleted(pb::Deletion { object: Some(sent), cause }),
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
        assert!(joined == big.json());
    }
}
