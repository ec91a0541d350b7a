//! One watch request: its framing, its events and its deadline.

use std::time::Duration;

use kube::{client::Body, core::Status};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::{Api, api::Failure, registry::Scope};
use crate::model::{Object, Resource, ResourceVersion};

/// How long past its `timeoutSeconds` a watch may be silent before it counts as dead.
const GRACE: Duration = Duration::from_secs(5);
/// Escapes make the largest legal object about 10 MB of JSON.
const MAX_EVENT_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(crate) enum WatchEvent {
    Applied(Object),
    Deleted(Object),
    Bookmark(ResourceVersion),
}

pub(super) struct Watch {
    body: Body,
    decoder: Decoder,
    expires: Instant,
    last_heard: Instant,
}

impl Watch {
    /// The apiserver has no heartbeat, so a watch is asked to end within `lifetime`, and one that
    /// fails to is dead.
    pub async fn open(
        api: &Api,
        scope: &Scope,
        after: &ResourceVersion,
        lifetime: Duration,
        open_timeout: Duration,
    ) -> Result<Self, Failure> {
        let max = lifetime.as_secs().max(1);
        let seconds = fastrand::u64(max - max / 4..=max);
        let url = scope.url(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", after.as_str()),
            ("timeoutSeconds", &seconds.to_string()),
        ]);
        let expires = Instant::now() + Duration::from_secs(seconds);
        let body = api.open(Api::get(&url).body(Body::empty()), open_timeout).await?.into_body();
        Ok(Self { body, decoder: Decoder::default(), expires, last_heard: Instant::now() })
    }

    /// Hands over the events that arrive next. Returns false once the watch has reached its timeout.
    pub async fn read(
        &mut self,
        api: &Api,
        resource: &Resource,
        visit: impl FnMut(WatchEvent),
    ) -> Result<bool, Failure> {
        let deadline = self.expires.max(self.last_heard) + GRACE;
        let chunk = api.read(&mut self.body, deadline).await?;
        self.last_heard = Instant::now();
        match chunk {
            // A process that was paused can find an old, clean end waiting before its timer fires.
            _ if self.last_heard > deadline => Err(Failure::Timeout),
            Some(bytes) => self.decoder.push(&bytes, resource, visit).map(|()| true),
            // An apiserver that shuts down also ends its watches cleanly, and may come back restored.
            None if Instant::now() + Duration::from_millis(100) < self.expires => {
                Err(Failure::EndedEarly)
            }
            None if !self.decoder.partial.is_empty() => Err(Failure::EndedEarly),
            None => Ok(false),
        }
    }
}

/// Splits a watch's bytes into lines, one event each.
#[derive(Default)]
pub(crate) struct Decoder {
    partial: Vec<u8>,
}

impl Decoder {
    pub fn push(
        &mut self,
        mut bytes: &[u8],
        resource: &Resource,
        mut visit: impl FnMut(WatchEvent),
    ) -> Result<(), Failure> {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            let mut joined = std::mem::take(&mut self.partial);
            let line = if joined.is_empty() {
                &bytes[..end]
            } else {
                joined.extend_from_slice(&bytes[..end]);
                &joined
            };
            if !line.trim_ascii().is_empty() {
                visit(decode(line, resource)?);
            }
            bytes = &bytes[end + 1..];
        }
        if self.partial.len() + bytes.len() > MAX_EVENT_BYTES {
            return Err(Failure::Malformed(format!("an event is over {MAX_EVENT_BYTES} bytes")));
        }
        self.partial.extend_from_slice(bytes);
        Ok(())
    }
}

fn decode(line: &[u8], resource: &Resource) -> Result<WatchEvent, Failure> {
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
        metadata: kube::core::watch::BookmarkMeta,
    }

    let Line { r#type, object } = serde_json::from_slice(line)?;
    let parse = || Object::parse(object.get(), resource).map_err(Failure::Malformed);
    match r#type {
        Type::Added | Type::Modified => parse().map(WatchEvent::Applied),
        Type::Deleted => parse().map(WatchEvent::Deleted),
        Type::Bookmark => {
            let Bookmark { metadata } = serde_json::from_str(object.get())?;
            Ok(WatchEvent::Bookmark(ResourceVersion::new(&metadata.resource_version)))
        }
        Type::Error => Err(serde_json::from_str::<Status>(object.get())?.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::config_maps;

    const STREAM: &str = concat!(
        r#"{"type":"ADDED","object":{"metadata":{"name":"é","resourceVersion":"1"}}}"#,
        "\n",
        r#"{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"2"}}}"#,
        "\n\n",
        r#"{"type":"DELETED","object":{"metadata":{"name":"é","resourceVersion":"3"}}}"#,
        "\n",
        r#"{"type":"ERROR","object":{"code":410,"message":"too old"}}"#,
        "\n",
    );

    #[test]
    fn events_do_not_depend_on_how_the_bytes_are_cut() {
        for size in 1..=STREAM.len() {
            let (mut decoder, mut events) = (Decoder::default(), Vec::new());
            let end = STREAM.as_bytes().chunks(size).try_for_each(|chunk| {
                decoder.push(chunk, &config_maps(), |event| events.push(format!("{event:?}")))
            });
            assert_eq!(
                events,
                ["Applied(/é@1)", r#"Bookmark(ResourceVersion("2"))"#, "Deleted(/é@3)"]
            );
            assert_eq!(end.unwrap_err().code(), Some(410));
        }
    }
}
