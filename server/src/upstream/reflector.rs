//! Keeps one cache equal to the cluster: list, watch, and list again whenever in doubt.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{
    api::Failure,
    backoff::Backoff,
    budget::{Room, Share},
    list::list,
    registry::{Informer, Upstream},
    watch::{Watch, WatchEvent},
};
use crate::{
    cache::{Checkpoint, StopReason, Store, Verdict},
    error::{Error, Reason},
    model::{Digest, Object, ResourceVersion},
};

/// A first list this slow is reported as pending, though it goes on.
const SLOW_FIRST_LIST: Duration = Duration::from_secs(20);
/// A new CRD answers 404 or 429 for a moment, which is not worth telling anyone.
const QUIET_FIRST_FAILURES: u32 = 2;
const OPEN_PATIENCE: Duration = Duration::from_secs(15);
/// A slower reconnect may have been held by a load balancer while the cluster was restored.
const REOPEN_PATIENCE: Duration = Duration::from_secs(2);
/// A watch that lasted this long ends a run of failures.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// How long the watch gets to deliver what a check found, before it is given up.
const LAG_PATIENCE: Duration = Duration::from_secs(2);
const BUDGET_INTERVAL: Duration = Duration::from_secs(5);
const MIN_CHECK_GAP: Duration = Duration::from_secs(1);

pub(super) struct Reflector<'a> {
    upstream: &'a Upstream,
    informer: &'a Informer,
    backoff: Backoff,
    share: Share,
    /// The last attempt was refused, by an apiserver that was ready.
    was_refused: bool,
}

enum Interruption {
    Unserved,
    Failed(Failure),
    Refused,
}

impl<'a> Reflector<'a> {
    pub fn new(upstream: &'a Upstream, informer: &'a Informer) -> Self {
        Self {
            upstream,
            informer,
            share: upstream.budget.share(),
            backoff: Backoff::default(),
            was_refused: false,
        }
    }

    /// Returns only when the kind is no longer served, or does not fit the cache.
    pub async fn run(mut self) {
        let (cache, scope) = (&self.informer.cache, &self.informer.scope);
        loop {
            let Err(interruption) = self.list_and_watch().await;
            self.share.list(0);
            let (error, retry_after) = match interruption {
                Interruption::Unserved => {
                    let message = format!("the cluster no longer serves {}", scope.resource);
                    tracing::info!("the kind is no longer served");
                    let error = Error::new(Reason::UnknownKind, message);
                    return cache.lock().close(StopReason::Unserved(error.into()));
                }
                Interruption::Failed(Failure::OverBudget) => {
                    let subject = format!("with {}, the cache", scope.resource.qualified_plural());
                    let error = self.upstream.budget.limit.exceeded(&subject);
                    tracing::warn!(%error, "giving up");
                    return cache.lock().close(StopReason::TooLarge(error.into()));
                }
                Interruption::Refused => (scope.missing_rule(), None),
                Interruption::Failed(failure) if failure.code() == Some(410) => {
                    (Error::new(Reason::Expired, format!("listing again, as {failure}")), None)
                }
                Interruption::Failed(failure) => (failure.clone().into(), failure.retry_after()),
            };
            let delay = self.backoff.next(retry_after);
            match error.reason {
                // Those who asked are told, unless an informer for their namespace serves them.
                Reason::GatewayForbidden => {
                    tracing::info!(%error, "the apiserver refuses this informer")
                }
                _ => tracing::warn!(%error, retry_in = ?delay, "lost the upstream"),
            }
            let persistent = self.backoff.failures() > QUIET_FIRST_FAILURES;
            if persistent || error.reason == Reason::GatewayForbidden || cache.lock().is_loaded() {
                cache.lock().report(error);
            }
            sleep(delay).await;
        }
    }

    async fn list_and_watch(&mut self) -> Result<Infallible, Interruption> {
        let (watch, version) = self.load().await?;
        let started = Instant::now();
        let Err(failure) = tokio::select! {
                    ended = self.follow(watch, version) => ended,
                    ended = self.check_on_request() => ended,
        ended = self.yield_to_others() => ended,
                };
        if started.elapsed() >= STABLE_AFTER {
            self.backoff.reset();
        }
        Err(Interruption::Failed(failure))
    }

    /// Lists into a store of its own, so that an interrupted list leaves no trace.
    async fn load(&mut self) -> Result<(Result<Watch, Failure>, ResourceVersion), Interruption> {
        let (cache, resource) = (&self.informer.cache, &self.informer.scope.resource);
        let check = cache.lock().begin_check();
        let mut staged = Store::default();
        let (listed, discovered) =
            tokio::join!(self.list_into(&mut staged), self.upstream.discovery.fresh());
        let catalog = discovered.catalog();
        let missing = matches!(listed.as_ref().map_err(Failure::code), Err(Some(403 | 404)));
        if catalog.is_some_and(|c| c.has_replaced(resource) || (missing && c.rules_out(resource))) {
            return Err(Interruption::Unserved);
        }

        // The right to list is not the right to watch, so nothing is served before both are known.
        let listed_at = Instant::now();
        let opened = match listed {
            Ok(version) => match self.open(&version, OPEN_PATIENCE).await {
                Err(failure) if failure.code() == Some(403) => Err(failure),
                watch => Ok((watch, version)),
            },
            Err(failure) => Err(failure),
        };
        // A starting apiserver refuses everything, so it takes two refusals to be sure.
        let refused = opened.as_ref().is_err_and(|failure| failure.code() == Some(403))
            && catalog.is_some_and(|catalog| !catalog.provisional);
        if std::mem::replace(&mut self.was_refused, refused) && refused {
            return Err(Interruption::Refused);
        }
        let (watch, version) = opened.map_err(Interruption::Failed)?;
        tracing::info!(objects = staged.len(), %version, "listed");
        cache.lock().replace(staged, version.clone(), &check);
        self.fit_budget().map_err(Interruption::Failed)?;
        self.share.list(0);
        // The cluster may have been restored meanwhile. Listing again instead would never end on
        // an apiserver that is always this slow.
        if listed_at.elapsed() > REOPEN_PATIENCE {
            self.informer.check_wanted.notify_one();
        }
        Ok((watch, version))
    }

    async fn list_into(&self, staged: &mut Store) -> Result<ResourceVersion, Failure> {
        let Informer { cache, scope, .. } = self.informer;
        let known = cache.lock().store().clone();
        let listing = list(self.upstream, scope, |object| {
            // Keeping the old copy of what did not change spares a relist most of its memory.
            let same = known.get(object.key()).filter(|old| old.digest() == object.digest());
            staged.insert(same.cloned().unwrap_or_else(|| Arc::new(object)));
            self.share.list(staged.bytes()).then_some(()).ok_or(Failure::OverBudget)
        });
        let mut listing = std::pin::pin!(listing);
        if let Ok(listed) = timeout(SLOW_FIRST_LIST, &mut listing).await {
            return listed;
        }
        let message = format!("the list of {} is taking long", scope.resource);
        cache.lock().report(Error::new(Reason::UpstreamUnavailable, message));
        listing.await
    }

    async fn open(&self, after: &ResourceVersion, patience: Duration) -> Result<Watch, Failure> {
        let Upstream { api, watch_timeout, .. } = self.upstream;
        Watch::open(api, &self.informer.scope, after, *watch_timeout, patience).await
    }

    /// Resumes only a watch that ran its time and reopened at once. After anything else etcd may
    /// have been restored, which reuses versions and gives no sign of it.
    async fn follow(
        &self,
        mut first: Result<Watch, Failure>,
        mut version: ResourceVersion,
    ) -> Result<Infallible, Failure> {
        // The apiserver's own cache of a new kind is often still warming up.
        if let Err(Failure::Status { code: 429, retry_after: Some(delay), .. }) = first
            && delay <= REOPEN_PATIENCE
        {
            sleep(delay).await;
            first = self.open(&version, REOPEN_PATIENCE).await;
        }
        let mut watch = first?;
        loop {
            *self.informer.answered_at.lock() = Some(Instant::now());
            let apply = |event| version = self.apply(event);
            if !watch.read(&self.upstream.api, &self.informer.scope.resource, apply).await? {
                watch = self.open(&version, REOPEN_PATIENCE).await?;
            }
            self.fit_budget()?;
        }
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

    /// A quiet kind must also give way when the others grow.
    async fn yield_to_others(&self) -> Result<Infallible, Failure> {
        loop {
            sleep(BUDGET_INTERVAL).await;
            self.fit_budget()?;
        }
    }

    fn apply(&self, event: WatchEvent) -> ResourceVersion {
        let version = match &event {
            WatchEvent::Applied(object) | WatchEvent::Deleted(object) => object.version(),
            WatchEvent::Bookmark(version) => version,
        };
        let version = version.clone();
        let mut cache = self.informer.cache.lock();
        match event {
            WatchEvent::Applied(object) => cache.apply(Arc::new(object)),
            WatchEvent::Deleted(object) => cache.delete(Arc::new(object)),
            WatchEvent::Bookmark(version) => cache.bookmark(version),
        }
        version
    }

    /// A quiet kind's watch never advances, so only a list can show that the cache is as new as a
    /// version that a caller brings. It runs beside the watch and keeps nothing but a digest.
    async fn check_on_request(&self) -> Result<Infallible, Failure> {
        let Informer { cache, scope, .. } = self.informer;
        let mut backoff = Backoff::default();
        loop {
            self.informer.check_wanted.notified().await;
            let (started, check) = (Instant::now(), cache.lock().begin_check());
            let mut digest = Digest::default();
            let add = |object: Object| {
                digest.add(object.digest());
                Ok(())
            };
            match list(self.upstream, scope, add).await {
                Ok(version) => {
                    backoff.reset();
                    let (listed, deadline) =
                        (Checkpoint { version, digest }, Instant::now() + LAG_PATIENCE);
                    loop {
                        let verdict = cache.lock().judge(&listed, &check);
                        match verdict {
                            Verdict::Agrees => break,
                            Verdict::Lagging if Instant::now() < deadline => {
                                sleep(LAG_PATIENCE / 40).await
                            }
                            Verdict::Lagging | Verdict::Diverged => return Err(Failure::OutOfStep),
                        }
                    }
                }
                Err(failure) => {
                    tracing::warn!(error = %failure, "cannot check the cache against the apiserver");
                    sleep(backoff.next(failure.retry_after())).await;
                    self.informer.check_wanted.notify_one();
                }
            }
            sleep(MIN_CHECK_GAP.max(started.elapsed())).await;
        }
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
        let api = Arc::new(Api::new(kube::Config::new(url.parse().unwrap())).unwrap());
        let (discovery, answering) = Discovery::new(api.clone());
        tokio::spawn(answering);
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
