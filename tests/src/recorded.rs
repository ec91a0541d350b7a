//! What a [`Proxy`](crate::Proxy) records of each request.

use std::time::Duration;

use http::{Request, Response, header};
use memchr::memmem;
use serde::Serialize;

use crate::waiting::now;

/// These read the same in JSON and in protobuf.
const INITIAL_EVENTS_END: &[u8] = b"k8s.io/initial-events-end";
const VERSION_TOO_OLD: &[u8] = b"too old";
const CACHE_IS_STARTING: &[u8] = b"initializing";

#[derive(Clone, Debug, Default, Serialize)]
pub struct RecordedRequest {
    pub at: Duration,
    pub method: String,
    /// The path and the query.
    pub url: String,
    pub accept: String,
    /// 0 until the response starts.
    pub status: u16,
    pub retry_after: Option<Duration>,
    /// Of the response's body, so far.
    pub bytes: usize,
    /// When a list's latest bytes went out, or the last of a watch-list's initial events.
    pub listed_at: Option<Duration>,
    /// Whether the answer was a 410, as the status or as a watch's `ERROR` event.
    pub expired: bool,
    /// Whether a watch got a 429 because the apiserver was still starting the kind's watch cache.
    pub cache_is_starting: bool,
    pub is_open: bool,
    /// The end of the body so far, in case a text that matters is split between two frames.
    #[serde(skip)]
    pub(crate) tail: Vec<u8>,
}

impl RecordedRequest {
    pub(crate) fn new<B>(request: &Request<B>) -> Self {
        let accept = request.headers().get(header::ACCEPT).map(|value| value.to_str().unwrap());
        Self {
            at: now(),
            method: request.method().to_string(),
            url: request.uri().path_and_query().unwrap().to_string(),
            accept: accept.unwrap_or_default().into(),
            ..Self::default()
        }
    }

    pub(crate) fn record_head<B>(&mut self, response: &Response<B>) {
        let seconds = response.headers().get(header::RETRY_AFTER);
        let seconds = seconds.and_then(|value| value.to_str().ok()?.parse().ok());
        self.retry_after = seconds.map(Duration::from_secs);
        self.status = response.status().as_u16();
        self.expired = self.status == 410;
    }

    pub(crate) fn record_data(&mut self, data: &[u8]) {
        self.bytes += data.len();
        if !self.is_watch() {
            self.listed_at = (self.status == 200).then(now);
            return;
        }
        let text = [&self.tail, data].concat();
        self.expired |= memmem::find(&text, VERSION_TOO_OLD).is_some();
        self.cache_is_starting |=
            self.status == 429 && memmem::find(&text, CACHE_IS_STARTING).is_some();
        if self.listed_at.is_none() && memmem::find(&text, INITIAL_EVENTS_END).is_some() {
            self.listed_at = Some(now());
        }
        self.tail = text[text.len().saturating_sub(INITIAL_EVENTS_END.len())..].into();
    }

    pub fn path(&self) -> &str {
        self.url.split_once('?').map_or(&self.url, |(path, _)| path)
    }

    /// Empty if it is absent.
    pub fn parameter(&self, name: &str) -> String {
        let query = self.url.split_once('?').unwrap_or_default().1;
        let found = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name);
        found.map(|(_, value)| value.into()).unwrap_or_default()
    }

    /// The plural name of the kind, if this is a list or a watch.
    pub fn resource(&self) -> Option<&str> {
        let segments: Vec<_> = self.path().split('/').skip(1).collect();
        match segments[..] {
            _ if self.method != "GET" => None,
            ["api", _, plural] | ["api", _, "namespaces", _, plural] => Some(plural),
            ["apis", _, _, plural] | ["apis", _, _, "namespaces", _, plural] => Some(plural),
            _ => None,
        }
    }

    pub fn is_watch(&self) -> bool {
        self.parameter("watch") == "true"
    }

    /// A page of a list, or a watch that starts with the current objects.
    pub fn is_list(&self) -> bool {
        let is_watch_list = self.parameter("sendInitialEvents") == "true";
        self.resource().is_some() && (is_watch_list || !self.is_watch())
    }

    pub fn is_metadata_only(&self) -> bool {
        self.accept.contains("as=PartialObjectMetadata")
    }

    /// Whether it selects by name, which costs the apiserver no more than a get.
    pub fn is_for_one_object(&self) -> bool {
        self.parameter("fieldSelector").starts_with("metadata.name=")
    }

    /// A list of one name's metadata. The check of an informer for one name looks the same.
    pub fn is_probe(&self) -> bool {
        self.is_for_one_object() && self.is_metadata_only() && !self.is_watch()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_s_markers_are_found_however_its_bytes_are_cut() {
        let body = [b"{".as_slice(), INITIAL_EVENTS_END, b"}{", VERSION_TOO_OLD, b"}"].concat();
        for size in 1..body.len() {
            let request = Request::get("/api/v1/pods?watch=true").body(()).unwrap();
            let mut recorded = RecordedRequest::new(&request);
            body.chunks(size).for_each(|chunk| recorded.record_data(chunk));
            assert!(recorded.expired && recorded.listed_at.is_some());
            assert_eq!(recorded.bytes, body.len());
        }
    }
}
