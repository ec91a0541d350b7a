//! Keeps one cache equal to the cluster: it lists, watches, and lists again after any failure.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{
    api::Failure,
    backoff::Backoff,
    budget::{Room, Share},
    list::list,
    registry::{Informer, Upstream},
    retry::{Retries, is_unserved},
    watch::{Watch, WatchEvent},
};
use crate::{
    cache::{Checkpoint, StopReason, Store, Verdict},
    error::{Error, Reason},
    model::{Digest, Object, ResourceVersion, RestMapper},
};

/// A list that takes this long is reported to subscribers, though it goes on.
const SLOW_LIST: Duration = Duration::from_secs(20);
const OPEN_TIMEOUT: Duration = Duration::from_secs(15);
/// A slower reconnect may have been held by a load balancer while the cluster was restored.
const REOPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the watch gets to deliver the changes that a check found.
const LAG_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const BUDGET_INTERVAL: Duration = Duration::from_secs(5);

enum State {
    Listing,
    /// With the result of opening the first watch after a list.
    Watching(Result<Watch, Failure>),
    /// With what discovery said at the time, if it was asked and answered.
    Failed(Failure, Option<Arc<RestMapper>>),
    Stopped(StopReason),
}

pub(super) struct Reflector<'a> {
    upstream: &'a Upstream,
    informer: &'a Informer,
    share: Share,
    retries: Retries,
}

impl<'a> Reflector<'a> {
    pub fn new(upstream: &'a Upstream, informer: &'a Informer) -> Self {
        Self { upstream, informer, share: upstream.budget.share(), retries: Retries::default() }
    }

    /// Returns only when the kind is no longer served, or does not fit the cache.
    pub async fn run(mut self) {
        let mut state = State::Listing;
        loop {
            state = match state {
                State::Listing => self.load().await,
                State::Watching(watch) => self.watch(watch).await,
                State::Failed(Failure::OverBudget, _) => self.too_large(),
                State::Failed(failure, mapper) => self.back_off(failure, mapper.as_deref()).await,
                State::Stopped(reason) => return self.informer.cache.lock().close(reason),
            };
            self.share.list(0);
        }
    }

    /// Lists into a store of its own, so that an interrupted list leaves no trace.
    async fn load(&self) -> State {
        let Informer { cache, scope, .. } = self.informer;
        let (check, mut staged) = (cache.lock().begin_check(), Store::default());
        let (listed, discovered) =
            tokio::join!(self.list_into(&mut staged), self.upstream.discovery.fresh());
        let mapper = discovered.mapper().cloned();
        if mapper.as_ref().is_some_and(|m| is_unserved(&scope.resource, listed.as_ref().err(), m)) {
            return self.unserved();
        }
        let version = match listed {
            Ok(version) => version,
            Err(failure) => return State::Failed(failure, mapper),
        };
        // Permission to list is not permission to watch, so nothing is served before both are known.
        let listed_at = Instant::now();
        let watch = match self.open(&version, OPEN_TIMEOUT).await {
            Err(failure) if failure.code() == Some(403) => return State::Failed(failure, mapper),
            watch => watch,
        };
        tracing::info!(objects = staged.len(), %version, "listed");
        cache.lock().replace(staged, version, &check);
        if listed_at.elapsed() > REOPEN_TIMEOUT {
            self.informer.check_wanted.notify_one();
        }
        self.fit_budget().map_or_else(|e| State::Failed(e, None), |()| State::Watching(watch))
    }

    async fn list_into(&self, staged: &mut Store) -> Result<ResourceVersion, Failure> {
        let Informer { cache, scope, .. } = self.informer;
        let known = cache.lock().store().clone();
        let mut listing = std::pin::pin!(list(self.upstream, scope, |object| {
            // Keeping the old copy of what did not change spares a relist most of its memory.
            let same = known.get(object.key()).filter(|old| old.digest() == object.digest());
            staged.insert(same.cloned().unwrap_or_else(|| Arc::new(object)));
            self.share.list(staged.bytes()).then_some(()).ok_or(Failure::OverBudget)
        }));
        if let Ok(listed) = timeout(SLOW_LIST, &mut listing).await {
            return listed;
        }
        let message = format!("the list of {} is taking long", scope.resource);
        cache.lock().report(Error::new(Reason::UpstreamUnavailable, message));
        listing.await
    }

    async fn watch(&mut self, first: Result<Watch, Failure>) -> State {
        let started = Instant::now();
        let Err(failure) = tokio::select! {
            ended = self.follow(first) => ended,
            ended = self.check_on_request() => ended,
            ended = self.keep_within_budget() => ended,
        };
        self.retries.watched_for(started.elapsed());
        State::Failed(failure, None)
    }

    /// Resumes only a watch that reached its timeout and reopened at once. After anything else
    /// etcd may have been restored, which reuses versions and gives no sign of it.
    async fn follow(&self, mut first: Result<Watch, Failure>) -> Result<Infallible, Failure> {
        let Informer { cache, scope, answered_at, .. } = self.informer;
        // The apiserver's own cache of a new kind is often still warming up.
        if let Err(Failure::Status { code: 429, retry_after: Some(delay), .. }) = first
            && delay <= REOPEN_TIMEOUT
        {
            sleep(delay).await;
            first = self.reopen().await;
        }
        let mut watch = first?;
        loop {
            *answered_at.lock() = Some(Instant::now());
            let apply = |event| match event {
                WatchEvent::Applied(object) => cache.lock().apply(Arc::new(object)),
                WatchEvent::Deleted(object) => cache.lock().delete(Arc::new(object)),
                WatchEvent::Bookmark(version) => cache.lock().bookmark(version),
            };
            if !watch.read(&self.upstream.api, &scope.resource, apply).await? {
                watch = self.reopen().await?;
            }
            self.fit_budget()?;
        }
    }

    async fn reopen(&self) -> Result<Watch, Failure> {
        let position = self.informer.cache.lock().summary().position;
        self.open(&position, REOPEN_TIMEOUT).await
    }

    async fn open(&self, after: &ResourceVersion, timeout: Duration) -> Result<Watch, Failure> {
        let Upstream { api, watch_timeout, .. } = self.upstream;
        Watch::open(api, &self.informer.scope, after, *watch_timeout, timeout).await
    }

    /// A quiet kind's watch never advances, so only a list shows that it has a caller's version.
    async fn check_on_request(&self) -> Result<Infallible, Failure> {
        let Informer { cache, scope, check_wanted, .. } = self.informer;
        let mut backoff = Backoff::default();
        loop {
            check_wanted.notified().await;
            let (started, check) = (Instant::now(), cache.lock().begin_check());
            let mut digest = Digest::default();
            let add = |object: Object| {
                digest.add(object.digest());
                Ok(())
            };
            match list(self.upstream, scope, add).await {
                Ok(version) => {
                    backoff.reset();
                    let (listed, listed_at) = (Checkpoint { version, digest }, Instant::now());
                    let judge = || cache.lock().judge(&listed, &check);
                    while judge() == Verdict::Lagging && listed_at.elapsed() < LAG_TIMEOUT {
                        sleep(LAG_TIMEOUT / 40).await;
                    }
                    (judge() == Verdict::Agrees).then_some(()).ok_or(Failure::OutOfStep)?;
                }
                Err(failure) => {
                    tracing::warn!(error = %failure, "cannot check the cache against the apiserver");
                    sleep(backoff.next(failure.retry_after())).await;
                    check_wanted.notify_one();
                }
            }
            sleep(MIN_CHECK_INTERVAL.max(started.elapsed())).await;
        }
    }

    async fn back_off(&mut self, failure: Failure, mapper: Option<&RestMapper>) -> State {
        let Informer { cache, scope, .. } = self.informer;
        let retry = self.retries.after(failure, scope, mapper);
        match retry.error.reason {
            // This is routine for a gateway that may read only some namespaces.
            Reason::GatewayForbidden => tracing::info!(error = %retry.error, "forbidden"),
            _ => tracing::warn!(error = %retry.error, retry_in = ?retry.delay, "lost the upstream"),
        }
        if retry.is_persistent || cache.lock().is_loaded() {
            cache.lock().report(retry.error);
        }
        sleep(retry.delay).await;
        State::Listing
    }

    fn fit_budget(&self) -> Result<(), Failure> {
        let mut cache = self.informer.cache.lock();
        match self.share.hold(cache.store().bytes(), cache.history_bytes()) {
            Room::Enough => {}
            Room::Short(bytes) => {
                cache.shed_history(bytes);
                self.share.hold(cache.store().bytes(), cache.history_bytes());
            }
            Room::None => return Err(Failure::OverBudget),
        }
        Ok(())
    }

    /// A kind without events must also make room when the others grow.
    async fn keep_within_budget(&self) -> Result<Infallible, Failure> {
        loop {
            sleep(BUDGET_INTERVAL).await;
            self.fit_budget()?;
        }
    }

    fn unserved(&self) -> State {
        tracing::info!("the kind is no longer served");
        let message = format!("the cluster no longer serves {}", self.informer.scope.resource);
        State::Stopped(StopReason::Unserved(Error::new(Reason::UnknownKind, message).into()))
    }

    fn too_large(&self) -> State {
        let kind = self.informer.scope.resource.qualified_plural();
        let error = self.upstream.budget.limit.exceeded(&format!("with {kind}, the cache"));
        tracing::warn!(%error, "giving up");
        State::Stopped(StopReason::TooLarge(error.into()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::{net::TcpListener, sync::Notify};
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::{
        cache::{Dependency, Wake, testing},
        quota::Limits,
        upstream::{Api, Discovery, Informers, Settings},
    };

    /// Subscribers are woken on the informer's task, so this makes that task panic.
    #[derive(Default)]
    struct Bug(Notify);

    impl Wake for Bug {
        fn wake(&self, _token: u32) {
            self.0.notify_one();
            panic!("a bug in the informer");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_informer_that_panics_detaches_its_subscribers_and_is_replaced() {
        let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", silent.local_addr().unwrap());
        let api = Arc::new(
            Api::new(kube::Config::new(url.parse().unwrap()), Arc::default()).await.unwrap(),
        );
        let (discovery, discovering) = Discovery::new(api.clone());
        tokio::spawn(discovering);
        let settings =
            Settings { history_bytes: 0, linger: Duration::ZERO, watch_timeout: Duration::ZERO };
        let stop = CancellationToken::new();
        let informers = Informers::new(api, discovery, settings, &Limits::default(), stop);
        let acquire =
            || informers.acquire(&testing::config_maps().into(), &"".into(), false).unwrap();

        let (informer, bug) = (acquire(), Arc::new(Bug::default()));
        let cache = informer.cache();
        testing::relist(cache, &[], 1);
        let mut client = testing::Client::fresh(cache, "");
        assert_eq!(client.read(), "snapshot:Initial synced@1");
        let _trap = Dependency::new(cache.clone(), Arc::default(), bug.clone(), 0);

        timeout(Duration::from_secs(300), bug.0.notified()).await.unwrap();
        assert_eq!(client.read(), "Detach(Aborted)");
        assert!(!Arc::ptr_eq(acquire().cache(), cache));
    }
}
