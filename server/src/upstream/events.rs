//! Splits a watch's bytes into events: lines of JSON, or protobuf frames that start with their length.

use std::{collections::VecDeque, sync::Arc};

use kube::core::{Status, watch::BookmarkMeta};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::api::{Failure, protobuf_status};
use crate::model::{
    Content, Encoded, Encoding, INITIAL_EVENTS_END, Object, Resource, ResourceVersion,
    protobuf::{self, METADATA, RESOURCE_VERSION, bytes_at, text_at},
};

/// Escapes make the largest legal object about 10 MB of JSON.
pub(super) const MAX_OBJECT_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(crate) enum WatchEvent {
    Added(Object),
    Modified(Object),
    Deleted(Object),
    Bookmark(ResourceVersion),
    /// The bookmark that follows the objects of a watch-list.
    InitialEventsEnd(ResourceVersion),
}

/// Take all events before pushing more bytes.
pub(crate) struct Decoder {
    resource: Arc<Resource>,
    content: Content,
    encoding: Encoding,
    /// The start of an event that is not whole yet.
    partial: Vec<u8>,
    events: VecDeque<Result<WatchEvent, Failure>>,
}

impl Decoder {
    pub fn new(resource: Arc<Resource>, content: Content, encoding: Encoding) -> Self {
        Self { resource, content, encoding, partial: Vec::new(), events: VecDeque::new() }
    }

    pub fn is_between_events(&self) -> bool {
        self.partial.is_empty()
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        while let Some((head, rest)) = self.missing(bytes).and_then(|it| bytes.split_at_checked(it))
        {
            let mut joined = std::mem::take(&mut self.partial);
            let event = if joined.is_empty() {
                head
            } else {
                joined.extend_from_slice(head);
                &joined
            };
            self.events.extend(match self.encoding {
                Encoding::Json if event.trim_ascii().is_empty() => None,
                Encoding::Json => Some(self.decode_json(event)),
                Encoding::Protobuf => event.get(4..).map(|frame| self.decode_protobuf(frame)),
            });
            bytes = rest;
        }
        self.partial.extend_from_slice(bytes);
        if self.partial.len() > MAX_OBJECT_BYTES {
            let problem = format!("an event is over {MAX_OBJECT_BYTES} bytes");
            self.events.push_back(Err(Failure::Malformed(problem)));
        }
    }

    /// How many more bytes make an event whole, if these next ones tell.
    fn missing(&self, next: &[u8]) -> Option<usize> {
        match self.encoding {
            Encoding::Json => memchr::memchr(b'\n', next).map(|end| end + 1),
            Encoding::Protobuf => {
                let mut head = self.partial.iter().chain(next).copied();
                let length = [head.next()?, head.next()?, head.next()?, head.next()?];
                (u32::from_be_bytes(length) as usize)
                    .checked_add(4)?
                    .checked_sub(self.partial.len())
            }
        }
    }

    fn decode_json(&self, line: &[u8]) -> Result<WatchEvent, Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "UPPERCASE")]
        enum Type {
            Added,
            Modified,
            Deleted,
            Bookmark,
            Error,
        }
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: Type,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        #[derive(Deserialize)]
        struct Bookmark {
            metadata: BookmarkMeta,
        }

        let Line { r#type, object } = serde_json::from_slice(line)?;
        let parse = || self.content.parse(Encoded::Json(object.get()), &self.resource);
        match r#type {
            Type::Added => parse().map(WatchEvent::Added),
            Type::Modified => parse().map(WatchEvent::Modified),
            Type::Deleted => parse().map(WatchEvent::Deleted),
            Type::Bookmark => {
                let Bookmark { metadata } = serde_json::from_str(object.get())?;
                let is_end = metadata.annotations.contains_key(INITIAL_EVENTS_END);
                Ok(bookmark(&metadata.resource_version, is_end))
            }
            Type::Error => Err(serde_json::from_str::<Status>(object.get())?.into()),
        }
    }

    /// The numbers are those of `WatchEvent`, `RawExtension` and `ObjectMeta`'s annotations.
    fn decode_protobuf(&self, frame: &[u8]) -> Result<WatchEvent, Failure> {
        let object = protobuf::unwrap(bytes_at(frame, &[2, 1]));
        let parse = || self.content.parse(Encoded::Protobuf(object), &self.resource);
        match bytes_at(frame, &[1]) {
            b"ADDED" => parse().map(WatchEvent::Added),
            b"MODIFIED" => parse().map(WatchEvent::Modified),
            b"DELETED" => parse().map(WatchEvent::Deleted),
            b"BOOKMARK" if !object.is_empty() => {
                let mut annotations = protobuf::repeated(bytes_at(object, &[METADATA]), 12);
                let is_end = annotations.any(|it| text_at(it, &[1]) == INITIAL_EVENTS_END);
                Ok(bookmark(&text_at(object, &RESOURCE_VERSION), is_end))
            }
            b"ERROR" => Err(protobuf_status(object).into()),
            _ => Err(Failure::Malformed("not a watch event".into())),
        }
    }
}

fn bookmark(version: &str, ends_initial_events: bool) -> WatchEvent {
    let version = ResourceVersion::new(version);
    match ends_initial_events {
        true => WatchEvent::InitialEventsEnd(version),
        false => WatchEvent::Bookmark(version),
    }
}

impl Iterator for Decoder {
    type Item = Result<WatchEvent, Failure>;

    fn next(&mut self) -> Option<Self::Item> {
        self.events.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{config_maps, message};

    const STREAM: &str = r#"{"type":"ADDED","object":{"metadata":{"name":"é","resourceVersion":"1"}}}
{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"2","annotations":{"k8s.io/initial-events-end":"true"}}}}

{"type":"DELETED","object":{"metadata":{"name":"é","resourceVersion":"3"}}}
{"type":"ERROR","object":{"code":410,"message":"too old"}}
"#;

    fn frame(event: &str, object: &[(u32, &[u8])], varints: &[u8]) -> Vec<u8> {
        let object = protobuf::wrap(&[&message(object), varints].concat(), &config_maps());
        let frame = message(&[(1, event.as_bytes()), (2, &message(&[(1, &object)]))]);
        [&(frame.len() as u32).to_be_bytes()[..], &frame].concat()
    }

    #[test]
    fn events_do_not_depend_on_the_encoding_or_on_how_the_bytes_are_cut() {
        let named = |version| message(&[(1, "é".as_bytes()), (6, version)]);
        let end = message(&[(6, b"2"), (12, &message(&[(1, INITIAL_EVENTS_END.as_bytes())]))]);
        let frames = [
            frame("ADDED", &[(1, &named(b"1"))], &[]),
            frame("BOOKMARK", &[(1, &end)], &[]),
            frame("DELETED", &[(1, &named(b"3"))], &[]),
            frame("ERROR", &[(3, b"too old")], &[6 << 3, 0x9a, 0x03]),
        ];
        for (encoding, stream) in
            [(Encoding::Json, STREAM.as_bytes()), (Encoding::Protobuf, &frames.concat())]
        {
            for size in 1..=stream.len() {
                let mut decoder = Decoder::new(config_maps().into(), Content::Full, encoding);
                stream.chunks(size).for_each(|chunk| decoder.push(chunk));
                assert!(decoder.is_between_events());
                let events: Vec<_> = decoder.map(|event| event.map_err(|e| e.code())).collect();
                let expected = r#"[Ok(Added(/é@1)), Ok(InitialEventsEnd(ResourceVersion("2"))), Ok(Deleted(/é@3)), Err(Some(410))]"#;
                assert_eq!(format!("{events:?}"), expected);
            }
        }
    }
}
