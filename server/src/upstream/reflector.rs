//! Keeps one cache equal to the cluster. Like client-go's reflector, it lists once and then
//! watches, and resumes the watch after a failure. It lists again only when the apiserver has lost
//! the changes since its position, or when a check finds that the cache has diverged.

use std::{convert::Infallible, sync::Arc, time::Duration};

use prometheus_client::metrics::counter::Counter;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    api::Failure,
    budget::Share,
    check::{Checker, Schedule},
    continuity::{BRIEF_GAP, HARMLESS_GAP},
    events::WatchEvent,
    informer::Informer,
    list::Visit,
    registry::Upstream,
    retry::{self, Method, Next, Retries},
    watch::Watch,
};
use crate::{
    cache::{Listed, StopReason, Store},
    error::{Error, Reason},
    model::{Content, Object, ResourceVersion},
};

/// A list that takes this long is reported to subscribers, though it goes on.
const SLOW_LIST: Duration = Duration::from_secs(20);
/// The apiserver refuses an expired version in the watch's first event, just after its headers.
const FIRST_EVENT_WAIT: Duration = Duration::from_millis(250);
/// How often a cache is checked while its watch has no headers.
const OPENING_CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// A watch that ends sooner than this, and before its timeout, has failed.
const MIN_WATCH: Duration = Duration::from_secs(1);
const BUDGET_INTERVAL: Duration = Duration::from_secs(5);

enum State {
    Listing(Method),
    Watching(Box<Watch>),
    Failed(Failure, Next),
    Stopped(StopReason),
}

pub(super) struct Reflector<'a> {
    upstream: &'a Upstream,
    informer: &'a Informer,
    share: Share,
    relists: Counter,
    continuity_changed: Notify,
}

impl<'a> Reflector<'a> {
    pub fn new(upstream: &'a Upstream, informer: &'a Informer) -> Self {
        let resource = &informer.scope.resource;
        Self {
            upstream,
            informer,
            share: upstream.budget.share(),
            relists: upstream.metrics.relists(&resource.to_string()),
            continuity_changed: Notify::new(),
        }
    }

    /// Returns only when the kind is no longer served or does not fit the cache, or after a panic.
    pub async fn run(self) {
        let (mut retries, mut schedule) = (Retries::default(), Schedule::new());
        let mut state = State::Listing(Method::WatchList);
        loop {
            state = match state {
                State::Listing(method) => self.load(method, &mut retries).await,
                State::Watching(watch) => self.watch(*watch, &mut retries, &mut schedule).await,
                State::Failed(Failure::OverBudget, _) => self.too_large(),
                State::Failed(failure, next) => self.back_off(failure, next, &mut retries).await,
                State::Stopped(reason) => return self.informer.cache.lock().close(reason),
            };
            self.share.set_listed(0);
        }
    }

    /// Lists into a store of its own, so that an interrupted list leaves no trace.
    async fn load(&self, method: Method, retries: &mut Retries) -> State {
        let cache = &self.informer.cache;
        let (check, is_relist, known) = {
            let mut cache = cache.lock();
            // A list also serves those who wait for a check.
            (cache.begin_check(), cache.is_loaded(), cache.store().clone())
        };
        let mut staged = Store::default();
        let stage = |object: Object| {
            // Keeping the old copy of what did not change spares a relist most of its memory.
            let same = known.get(object.key()).filter(|old| old.digest() == object.digest());
            staged.insert(same.cloned().unwrap_or_else(|| Arc::new(object)));
            self.share.set_listed(staged.bytes()).then_some(()).ok_or(Failure::OverBudget)
        };
        let list = self.report_if_slow(self.list(method, stage));
        let (version, mut watch) = match tokio::try_join!(list, self.stop_if_replaced()) {
            Ok((listed, ())) => listed,
            Err(state) => return state,
        };
        // Permission to list is not permission to watch, so wait a moment for a 403 before serving.
        let listed_at = Instant::now();
        let failure = timeout(HARMLESS_GAP, watch.opened()).await.ok().and_then(Result::err);
        if let Some(forbidden) = failure.clone().filter(|failure| failure.code() == Some(403)) {
            *self.informer.answered_at.lock() = Some(listed_at);
            return State::Failed(forbidden, Next::List(Method::PagesIfWatchable));
        }
        tracing::info!(objects = staged.len(), %version, "listed");
        retries.listed();
        self.informer.continuity.lock().listed(listed_at);
        self.relists.inc_by(is_relist.into());
        let cache = cache.clone();
        // Comparing and freeing a large store takes long, and `known` keeps the old one alive until
        // the lock is released.
        let replace = move || {
            let listed = Listed::new(is_relist.then_some(&known), staged, version);
            cache.lock().replace(listed, &check);
        };
        let replaced = tokio::task::spawn_blocking(replace).await;
        match (replaced, self.fit_budget().err().or(failure)) {
            (Err(_), _) => State::Stopped(StopReason::Aborted),
            (Ok(()), Some(failure)) => State::Failed(failure, Next::Resume),
            (Ok(()), None) => State::Watching(watch.into()),
        }
    }

    /// The list's version and the watch that follows it, or else the state to go on in.
    async fn list(
        &self,
        method: Method,
        mut visit: impl Visit,
    ) -> Result<(ResourceVersion, Watch), State> {
        let (Upstream { lister, watcher, .. }, scope) = (self.upstream, &self.informer.scope);
        if method == Method::PagesIfWatchable {
            let mut trial = watcher.resume(scope, Content::Metadata, &ResourceVersion::new("0"));
            if let Ok(Err(failure)) = timeout(HARMLESS_GAP, trial.opened()).await {
                return Err(State::Failed(failure, Next::List(method)));
            }
        }
        let can_stream =
            method == Method::WatchList && self.informer.continuity.lock().honours_versions();
        if can_stream && let Some(mut watch) = watcher.watch_list(scope, scope.content) {
            match lister.stream(scope, &mut watch, &mut visit).await {
                Ok(Some(version)) => return Ok((version, watch)),
                // Too many other kinds are being streamed, so this one goes in pages.
                Ok(None) => {}
                Err(failure) => {
                    tracing::debug!(error = %failure, "the watch-list failed");
                    let is_first = !self.informer.cache.lock().is_loaded();
                    let next = retry::after_watch_list(
                        &failure,
                        is_first && !scope.resource.is_built_in(),
                    );
                    return Err(next.map_or(State::Listing(Method::Pages), |next| {
                        State::Failed(failure, next)
                    }));
                }
            }
        }
        match lister.list(scope, scope.content, visit).await {
            Ok(version) => Ok((version.clone(), watcher.resume(scope, scope.content, &version))),
            Err(failure) => Err(State::Failed(failure, Next::List(Method::WatchList))),
        }
    }

    async fn report_if_slow<T>(&self, list: impl Future<Output = T>) -> T {
        let mut list = std::pin::pin!(list);
        if let Ok(listed) = timeout(SLOW_LIST, &mut list).await {
            return listed;
        }
        let message = format!("the list of {} is taking long", self.informer.scope.resource);
        self.informer.cache.lock().report(Error::new(Reason::UpstreamUnavailable, message));
        list.await
    }

    /// A CRD that is created anew can serve another kind or scope at the same URL.
    async fn stop_if_replaced(&self) -> Result<(), State> {
        let (discovery, resource) = (&self.upstream.discovery, &self.informer.scope.resource);
        let is_replaced = !resource.is_built_in()
            && discovery.fresh().await.mapper().is_some_and(|mapper| mapper.has_replaced(resource));
        if is_replaced { Err(self.unserved()) } else { Ok(()) }
    }

    async fn watch(&self, first: Watch, retries: &mut Retries, schedule: &mut Schedule) -> State {
        let Self { upstream, informer, continuity_changed, .. } = self;
        let checker = Checker { lister: &upstream.lister, informer, continuity_changed };
        let Err(failure) = tokio::select! {
            ended = self.follow(first, retries) => ended,
            ended = checker.run(schedule) => ended,
            ended = self.keep_within_budget() => ended,
        };
        let mut continuity = informer.continuity.lock();
        continuity.interrupted();
        let was_too_early = failure.code() == Some(410) && continuity.retry_exactly();
        let failure = if was_too_early { Failure::EndedEarly } else { failure };
        let next = retry::after_watch(&failure);
        State::Failed(failure, next)
    }

    /// Runs one watch after another, until one fails.
    async fn follow(&self, mut watch: Watch, retries: &mut Retries) -> Result<Infallible, Failure> {
        loop {
            let opened_at = self.open(&mut watch).await?;
            let ended = self.receive(&mut watch).await;
            retries.watched(opened_at.elapsed(), ended.is_ok() && watch.reached_timeout());
            ended?;
            match watch.reached_timeout() {
                true => self.informer.continuity.lock().reached_timeout(Instant::now()),
                false if opened_at.elapsed() < MIN_WATCH => return Err(Failure::EndedEarly),
                false => self.informer.continuity.lock().interrupted(),
            }
            watch = self.resume();
        }
    }

    fn resume(&self) -> Watch {
        let position = self.informer.cache.lock().position();
        let after = self.informer.continuity.lock().resume_from(&position);
        let scope = &self.informer.scope;
        self.upstream.watcher.resume(scope, scope.content, &after)
    }

    /// Waits for a watch's headers. If they are long in coming, checks stand in for the watch.
    async fn open(&self, watch: &mut Watch) -> Result<Instant, Failure> {
        let mut wait = BRIEF_GAP;
        let opened_at = loop {
            match timeout(wait, watch.opened()).await {
                Ok(opened) => break opened?,
                Err(_) => self.informer.continuity.lock().still_opening(Instant::now()),
            }
            self.continuity_changed.notify_one();
            wait = OPENING_CHECK_INTERVAL;
        };
        *self.informer.answered_at.lock() = Some(opened_at);
        self.informer.continuity.lock().opened(opened_at);
        self.continuity_changed.notify_one();
        Ok(opened_at)
    }

    /// Applies a watch's events until it ends, and makes a stale cache live once it is accepted.
    async fn receive(&self, watch: &mut Watch) -> Result<(), Failure> {
        if let Ok(ended) = timeout(FIRST_EVENT_WAIT, self.apply_events(watch)).await {
            return ended;
        }
        if self.informer.continuity.lock().is_trusted() {
            self.informer.cache.lock().recover();
        }
        self.apply_events(watch).await
    }

    async fn apply_events(&self, watch: &mut Watch) -> Result<(), Failure> {
        while let Some(event) = watch.next().await? {
            *self.informer.answered_at.lock() = Some(Instant::now());
            self.apply(event);
            self.fit_budget()?;
        }
        Ok(())
    }

    fn apply(&self, event: WatchEvent) {
        let (mut continuity, mut cache) =
            (self.informer.continuity.lock(), self.informer.cache.lock());
        let is_new = continuity.observe(&event, cache.store());
        if !continuity.is_trusted() {
            self.continuity_changed.notify_one();
        }
        match event {
            _ if !is_new => {}
            WatchEvent::Added(object) | WatchEvent::Modified(object) => cache.apply(object.into()),
            WatchEvent::Deleted(object) => cache.delete(object.into()),
            WatchEvent::Bookmark(at) | WatchEvent::InitialEventsEnd(at) => cache.bookmark(at),
        }
    }

    async fn back_off(&self, failure: Failure, next: Next, retries: &mut Retries) -> State {
        let Informer { cache, scope, .. } = self.informer;
        let discovered = match retry::may_be_unserved(&failure) {
            true => Some(self.upstream.discovery.fresh().await),
            false => None,
        };
        let mapper = discovered.as_ref().and_then(|discovered| discovered.mapper());
        if mapper.is_some_and(|mapper| mapper.rules_out(&scope.resource)) {
            return self.unserved();
        }
        let is_loaded = cache.lock().is_loaded();
        let retry = retries.after(failure, scope, mapper, is_loaded);
        match retry.error.reason {
            // This is routine for a gateway that may read only some namespaces.
            Reason::GatewayForbidden => tracing::info!(error = %retry.error, "forbidden"),
            _ => tracing::warn!(error = %retry.error, retry_in = ?retry.delay, "lost the upstream"),
        }
        if retry.is_reported {
            cache.lock().report(retry.error);
        }
        sleep(retry.delay).await;
        match next {
            Next::List(method) => State::Listing(method),
            Next::Resume => State::Watching(self.resume().into()),
        }
    }

    fn fit_budget(&self) -> Result<(), Failure> {
        self.share.fit(&mut self.informer.cache.lock()).then_some(()).ok_or(Failure::OverBudget)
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
        let mut error = self.upstream.budget.limit.exceeded(&format!("with {kind}, the cache"));
        error.message += "; ask for one namespace or name, for metadata, or again in 30 s if there is room by then";
        tracing::warn!(%error, "giving up");
        State::Stopped(StopReason::Failed(error.into()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::{net::TcpListener, sync::Notify};
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::{
        cache::{Dependency, Owner, Wake, testing},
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
        let (discovery, discovering) = Discovery::new(api.clone(), Duration::ZERO);
        tokio::spawn(discovering);
        let settings = Settings {
            history_bytes: 0,
            linger: Duration::ZERO,
            watch_timeout: Duration::ZERO,
            max_concurrent_lists: std::num::NonZeroUsize::MIN,
            widen_after: 0,
        };
        let stop = CancellationToken::new();
        let evaluator = crate::query::Evaluator::new(&Limits::default(), Arc::default());
        let informers = Informers::new(
            api,
            discovery,
            Arc::default(),
            evaluator,
            settings,
            &Limits::default(),
            stop,
        );
        let scope = crate::upstream::Scope::whole(testing::config_maps().into(), Content::Full);
        let demand = crate::upstream::Demand { scope, can_fetch: false, siblings: &[] };
        let acquire = || informers.acquire(&demand).unwrap();

        let (informer, bug) = (acquire(), Arc::new(Bug::default()));
        let cache = informer.cache();
        testing::relist(cache, &[], 1);
        let mut client = testing::Client::fresh(cache, "");
        assert_eq!(client.read(), "snapshot:Initial synced@1");
        let owner = Owner { caller: 0, waker: bug.clone(), token: 0 };
        let _trap = Dependency::new(cache.clone(), Arc::default(), owner);

        timeout(Duration::from_secs(300), bug.0.notified()).await.unwrap();
        assert_eq!(client.read(), "Detach(Aborted)");
        assert!(!Arc::ptr_eq(acquire().cache(), cache));
    }
}
