//! Consistent lists, in pages or as the start of a watch, and the limits on how many run at once.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use http::{Request, header::ACCEPT};
use kube::client::Body;
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    Api,
    api::Failure,
    events::WatchEvent,
    page::{ListMeta, PageDecoder},
    scope::Scope,
    watch::Watch,
};
use crate::model::{Content, Encoded, Encoding, Object, ResourceVersion};

const PAGE_SIZE: &str = "500";
/// The apiserver gives up on a request after a minute.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// Shorter, because a page of a check holds up the checks of all other kinds.
const CHECK_HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// How often a list waits out a 429 rather than drop the pages that it already has.
const MAX_THROTTLED_PAGES: u32 = 10;
/// How long a list waits for other kinds' watch-lists before it goes in pages.
const STREAM_WAIT: Duration = Duration::from_secs(2);
const MAX_CHECK_PAUSE: Duration = Duration::from_secs(1);

/// Every list of every informer goes through here. Permits are fair and are taken for one page at
/// a time, so a huge kind starves no other.
pub(super) struct Lister {
    api: Arc<Api>,
    requests: Semaphore,
    /// A watch-list keeps its permit for the whole kind, so watch-lists never get the last one.
    streams: Option<Semaphore>,
    /// When the next page of a check may be requested. The lock is held during that request.
    next_check: Mutex<Instant>,
    /// The end of the last `Retry-After` that a probe got. It holds for all probes.
    next_probe: parking_lot::Mutex<Instant>,
}

pub(super) trait Visit: FnMut(Object) -> Result<(), Failure> + Send {}
impl<F: FnMut(Object) -> Result<(), Failure> + Send> Visit for F {}

impl Lister {
    pub fn new(api: Arc<Api>, max_concurrent: NonZeroUsize) -> Self {
        let max = max_concurrent.get().min(Semaphore::MAX_PERMITS);
        let streams = (max > 1).then(|| Semaphore::new(max - 1));
        let (next_check, next_probe) = (Instant::now().into(), Instant::now().into());
        Self { api, requests: Semaphore::new(max), streams, next_check, next_probe }
    }

    /// Visits every object and returns the list's version. After a failure, what was visited is
    /// no state of the cluster and must be thrown away.
    #[tracing::instrument(parent = None, skip_all, fields(resource = %scope.resource, namespace = %scope.namespace))]
    pub async fn list(
        &self,
        scope: &Scope,
        content: Content,
        mut visit: impl Visit,
    ) -> Result<ResourceVersion, Failure> {
        let (mut token, mut throttled) = (String::new(), 0);
        loop {
            match self.page(scope, content, &token, HEAD_TIMEOUT, &mut visit).await {
                Ok(page) if page.r#continue.is_empty() => return Ok(page.version()),
                Ok(page) => token = page.r#continue,
                Err(Failure::Status { code: 429, retry_after: Some(delay), .. })
                    if !token.is_empty() && throttled < MAX_THROTTLED_PAGES =>
                {
                    throttled += 1;
                    sleep(delay).await;
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Like [`Lister::list`], from the initial events of a watch-list, which the apiserver need
    /// not buffer. The watch goes on from the version returned. `None` if too many are under way.
    #[tracing::instrument(name = "list", parent = None, skip_all, fields(resource = %scope.resource, namespace = %scope.namespace))]
    pub async fn stream(
        &self,
        scope: &Scope,
        watch: &mut Watch,
        mut visit: impl Visit,
    ) -> Result<Option<ResourceVersion>, Failure> {
        let Some(streams) = &self.streams else { return Ok(None) };
        let Ok(_stream) = timeout(STREAM_WAIT, streams.acquire()).await else { return Ok(None) };
        let _request = self.requests.acquire().await;
        loop {
            match timeout(IDLE_TIMEOUT, watch.next()).await.map_err(|_| Failure::Timeout)?? {
                Some(WatchEvent::Added(object)) => visit(object)?,
                Some(WatchEvent::Bookmark(_)) => {}
                Some(WatchEvent::InitialEventsEnd(version)) => return Ok(Some(version)),
                Some(_) => return Err(Failure::Malformed("it ignores sendInitialEvents".into())),
                None => return Err(Failure::EndedEarly),
            }
        }
    }

    /// Like [`Lister::list`], for the metadata that a cache is checked against. Checks of all kinds
    /// together have one request open, for about half of the time at most, and pause for a 429.
    /// An aggregated server has no watch cache to answer from, so it gets as long as for any list.
    pub async fn list_for_check(
        &self,
        scope: &Scope,
        is_aggregated: bool,
        mut visit: impl Visit,
    ) -> Result<ResourceVersion, Failure> {
        let head_timeout = if is_aggregated { HEAD_TIMEOUT } else { CHECK_HEAD_TIMEOUT };
        let mut token = String::new();
        loop {
            let mut next_check = self.next_check.lock().await;
            sleep_until(*next_check).await;
            let started = Instant::now();
            let page = self.page(scope, Content::Metadata, &token, head_timeout, &mut visit).await;
            let retry_after = page.as_ref().err().and_then(Failure::retry_after);
            *next_check =
                Instant::now() + retry_after.unwrap_or(started.elapsed().min(MAX_CHECK_PAUSE));
            match page? {
                page if page.r#continue.is_empty() => return Ok(page.version()),
                page => token = page.r#continue,
            }
        }
    }

    /// See [`probe`].
    pub async fn probe(&self, scope: &Scope) -> Result<ResourceVersion, Failure> {
        let _request = loop {
            let request = self.requests.acquire().await;
            let not_before = *self.next_probe.lock();
            if not_before <= Instant::now() {
                break request;
            }
            drop(request);
            sleep_until(not_before).await;
        };
        probe(&self.api, scope).await.inspect_err(|failure| {
            let mut next = self.next_probe.lock();
            *next = next.max(Instant::now() + failure.retry_after().unwrap_or_default());
        })
    }

    async fn page(
        &self,
        scope: &Scope,
        content: Content,
        token: &str,
        head_timeout: Duration,
        visit: &mut impl Visit,
    ) -> Result<ListMeta, Failure> {
        let _request = self.requests.acquire().await;
        let url = scope.url(&[("limit", PAGE_SIZE), ("continue", token)]);
        let parse = |item: Encoded<'_>| visit(content.parse(item, &scope.resource)?);
        fetch(&self.api, &url, content.accept_for_list(scope.encoding), head_timeout, parse).await
    }
}

/// The cluster's current version, from a consistent list that reads one key of etcd.
pub(super) async fn probe(api: &Api, scope: &Scope) -> Result<ResourceVersion, Failure> {
    let (url, accept) = (scope.probe_url(), Content::Metadata.accept_for_list(Encoding::Json));
    Ok(fetch(api, &url, accept, CHECK_HEAD_TIMEOUT, |_| Ok(())).await?.version())
}

async fn fetch(
    api: &Api,
    url: &str,
    accept: String,
    head_timeout: Duration,
    mut visit: impl FnMut(Encoded<'_>) -> Result<(), Failure>,
) -> Result<ListMeta, Failure> {
    let request = Request::get(url).header(ACCEPT, accept).body(Body::empty());
    let (head, mut body) = api.open(request, head_timeout).await?.into_parts();
    let mut decoder = PageDecoder::new(Encoding::of_response(&head.headers));
    while let Some(bytes) = api.read(&mut body, Instant::now() + IDLE_TIMEOUT).await? {
        decoder.push(&bytes, &mut visit)?;
        tokio::task::yield_now().await;
    }
    decoder.finish(&mut visit)
}
