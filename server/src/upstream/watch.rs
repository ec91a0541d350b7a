//! One watch request: its parameters and its deadline.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use http::{Request, header::ACCEPT};
use kube::client::Body;
use tokio::time::Instant;

use super::{
    Api,
    api::Failure,
    events::{Decoder, WatchEvent},
    scope::Scope,
};
use crate::model::{Content, Encoding, ResourceVersion};

/// How long past its `timeoutSeconds` a watch may be silent before it counts as dead.
const GRACE: Duration = Duration::from_secs(5);
/// Without HTTP/2 pings, only a watch that fails to end shows that its connection is dead.
const SHORT_TIMEOUT: Duration = Duration::from_secs(20);
/// The range that client-go uses.
const LONG_TIMEOUT_SECONDS: std::ops::Range<u64> = 300..600;

/// Makes watches. Each sends its request when it is first awaited.
#[derive(Clone)]
pub(super) struct Watcher {
    pub api: Arc<Api>,
    /// [`Config::watch_timeout`](crate::Config::watch_timeout)
    pub timeout: Duration,
}

impl Watcher {
    /// A watch for the changes after a version.
    pub fn resume(&self, scope: &Scope, content: Content, after: &ResourceVersion) -> Watch {
        let seconds = timeout_seconds(self.timeout, self.api.uses_http2());
        self.watch(scope, content, seconds, &[("resourceVersion", after.as_str())])
    }

    /// A watch that starts with the current objects. `None` where watches are so short that their
    /// timeout could cut those off.
    pub fn watch_list(&self, scope: &Scope, content: Content) -> Option<Watch> {
        let seconds = timeout_seconds(self.timeout, self.api.uses_http2());
        let start = [("sendInitialEvents", "true"), ("resourceVersionMatch", "NotOlderThan")];
        (seconds >= LONG_TIMEOUT_SECONDS.start).then(|| self.watch(scope, content, seconds, &start))
    }

    fn watch(
        &self,
        scope: &Scope,
        content: Content,
        seconds: u64,
        start: &[(&str, &str)],
    ) -> Watch {
        let (api, timeout, text) =
            (self.api.clone(), Duration::from_secs(seconds), seconds.to_string());
        let common =
            [("watch", "true"), ("allowWatchBookmarks", "true"), ("timeoutSeconds", &text)];
        let url = scope.url(&[&common, start].concat());
        let (resource, accept) = (scope.resource.clone(), content.accept_for_watch(scope.encoding));
        let request = async move {
            let ends_after = Instant::now() + timeout;
            let request = Request::get(url).header(ACCEPT, accept);
            // Some proxies hold the headers until the first event, or until the watch ends.
            let response = api.open(request.body(Body::empty()), timeout + GRACE).await?;
            let decoder =
                Decoder::new(resource, content, Encoding::of_response(response.headers()));
            let (body, now) = (response.into_body(), Instant::now());
            // The apiserver counts from when the request reached it, which may be as late as now.
            // Without pings, waiting that much longer would delay noticing a dead connection.
            let ends_by = if api.uses_http2() { now + timeout } else { ends_after };
            Ok(Stream { api, body, decoder, opened_at: now, last_heard: now, ends_after, ends_by })
        };
        Watch { response: Response::Awaited(Box::pin(request)) }
    }
}

/// Random within a range, so that the watches of all kinds do not end together.
fn timeout_seconds(configured: Duration, has_pings: bool) -> u64 {
    let max = match configured.is_zero() {
        true if has_pings => return fastrand::u64(LONG_TIMEOUT_SECONDS),
        true => SHORT_TIMEOUT.as_secs(),
        false => configured.as_secs().clamp(1, u32::MAX.into()),
    };
    fastrand::u64(max - max / 4..=max)
}

/// Its methods are cancel-safe. Drop it after a failure.
pub(super) struct Watch {
    response: Response,
}

enum Response {
    Awaited(BoxFuture<'static, Result<Stream, Failure>>),
    Open(Stream),
}

struct Stream {
    api: Arc<Api>,
    body: Body,
    decoder: Decoder,
    opened_at: Instant,
    last_heard: Instant,
    /// The earliest and the latest that its timeout can end it.
    ends_after: Instant,
    ends_by: Instant,
}

impl Watch {
    /// Waits for the response's headers, and returns when they came.
    pub async fn opened(&mut self) -> Result<Instant, Failure> {
        Ok(self.response.stream().await?.opened_at)
    }

    /// `None` once the apiserver has ended the watch cleanly.
    pub async fn next(&mut self) -> Result<Option<WatchEvent>, Failure> {
        tokio::task::consume_budget().await;
        let stream = self.response.stream().await?;
        loop {
            if let Some(event) = stream.decoder.next() {
                return event.map(Some);
            }
            let deadline = stream.ends_by.max(stream.last_heard) + GRACE;
            let piece = stream.api.read(&mut stream.body, deadline).await?;
            stream.last_heard = Instant::now();
            match piece {
                // A process that was paused can find an old, clean end before its timer fires.
                _ if stream.last_heard > deadline => return Err(Failure::Timeout),
                Some(bytes) => stream.decoder.push(&bytes),
                None if stream.decoder.is_between_events() => return Ok(None),
                None => return Err(Failure::EndedEarly),
            }
        }
    }

    /// Whether it has lasted as long as it was asked to.
    pub fn reached_timeout(&self) -> bool {
        let soon = Instant::now() + Duration::from_millis(100);
        matches!(&self.response, Response::Open(stream) if soon >= stream.ends_after)
    }
}

impl Response {
    async fn stream(&mut self) -> Result<&mut Stream, Failure> {
        loop {
            match self {
                Self::Awaited(request) => *self = Self::Open(request.await?),
                Self::Open(stream) => return Ok(stream),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watches_are_long_only_where_pings_show_a_dead_connection_or_by_choice() {
        for (configured, has_pings, range) in [
            (0, true, 300..=600),
            (0, false, 15..=20),
            (20, true, 15..=20),
            (600, false, 450..=600),
        ] {
            assert!(range.contains(&timeout_seconds(Duration::from_secs(configured), has_pings)));
        }
    }
}
