//! Chooses the informer for a query. It starts one for its first user, and stops it some time after
//! its last.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    Api, Demand, Discovery, InformerHandle, InformerStatus, MergedInformer, Scope, Singleflight,
    budget::Budget, informer::Informer, list::Lister, reflector::Reflector, watch::Watcher,
};
use crate::{
    cache::{Cache, Dispatcher, StopReason, Wake},
    error::{Error, Reason},
    metrics::Metrics,
    model::{Encoding, Object, Resource, ResourceVersion},
    query::Evaluator,
    quota::{Limit, Limits, limit},
};

/// A refused informer holds nothing. It stays just long enough to absorb a burst of callers.
const REFUSED_LINGER: Duration = Duration::from_secs(2);
/// A kind that did not fit is refused for this long, so that callers cannot have it listed over and over.
const TOO_LARGE_FOR: Duration = Duration::from_secs(30);
/// How long queries that can do with less are not widened to a scope that was refused or too large.
const NOT_WIDENED_FOR: Duration = Duration::from_secs(600);
/// A snapshot whose reader takes nothing for `SNAPSHOT_IDLE_SWEEPS` of these is given up.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const SNAPSHOT_IDLE_SWEEPS: u32 = 12;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub history_bytes: usize,
    pub linger: Duration,
    pub watch_timeout: Duration,
    pub max_concurrent_lists: NonZeroUsize,
    pub widen_after: usize,
}

/// What all informers share.
pub(super) struct Upstream {
    pub lister: Lister,
    pub watcher: Watcher,
    pub discovery: Discovery,
    pub metrics: Arc<Metrics>,
    pub budget: Arc<Budget>,
}

#[derive(Clone)]
struct Probed {
    sent_at: Instant,
    version: Option<ResourceVersion>,
}

type Running = HashMap<Scope, Arc<Informer>>;

pub(crate) struct Informers {
    upstream: Upstream,
    settings: Settings,
    limit: Limit,
    running: Mutex<Running>,
    /// They are kept apart because their callers pay for them, and they cost the apiserver nothing.
    merged: Mutex<Running>,
    /// When each scope was last found to be refused or too large.
    failed_at: quick_cache::sync::Cache<Scope, Instant>,
    probes: Singleflight<Arc<Resource>, Probed>,
    next_id: AtomicU64,
    stop: CancellationToken,
}

impl Informers {
    pub fn new(
        api: Arc<Api>,
        discovery: Discovery,
        metrics: Arc<Metrics>,
        evaluator: Arc<Evaluator>,
        settings: Settings,
        limits: &Limits,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let budget = Budget::new(limit!(limits.cache_bytes, "bytes"), evaluator);
        let lister = Lister::new(api.clone(), settings.max_concurrent_lists);
        let watcher = Watcher { api, timeout: settings.watch_timeout };
        Arc::new(Self {
            upstream: Upstream { lister, watcher, discovery, metrics, budget },
            settings,
            limit: limit!(limits.informers, "informers"),
            running: Mutex::default(),
            merged: Mutex::default(),
            failed_at: quick_cache::sync::Cache::new(1024),
            probes: Singleflight::new(1024),
            next_id: AtomicU64::default(),
            stop,
        })
    }

    /// A running informer that covers the demand, or else the narrowest that would. Past
    /// `--widen-after` it is a wider one, which then covers the demands that follow.
    pub fn acquire(self: &Arc<Self>, demand: &Demand) -> Result<InformerHandle, Error> {
        let mut running = self.running.lock();
        let mut narrowest = demand.scope.clone();
        let mut covering = best_covering(&running, &narrowest);
        if demand.can_fetch && covering.is_none() {
            narrowest = narrowest.metadata_only();
            covering = best_covering(&running, &narrowest);
        }
        if let Some(informer) = covering {
            return Ok(InformerHandle::new(informer));
        }
        let scope = self.widened(&running, demand, narrowest).unwrap_or(demand.scope.clone());
        let answers = |informer: &&Arc<Informer>| {
            let cache = informer.cache.lock();
            !cache.is_closed() || cache.has_failed()
        };
        if let Some(informer) = running.get(&scope).filter(answers) {
            return Ok(InformerHandle::new(informer));
        }
        if running.len() >= self.limit.max && !running.contains_key(&scope) {
            return Err(self.limit.exhausted("one more informer"));
        }
        let (this, cache) = (self.clone(), Cache::new(self.settings.history_bytes));
        let reflect = |informer: Arc<Informer>| {
            async move { Reflector::new(&this.upstream, &informer).run().await }.boxed()
        };
        Ok(self.start(&mut running, scope, cache, reflect))
    }

    fn widened(&self, running: &Running, demand: &Demand, mut narrowest: Scope) -> Option<Scope> {
        let is_rival = |scope: &&Scope| scope.is_narrow() && scope.resource == narrowest.resource;
        let room =
            self.settings.widen_after.saturating_sub(running.keys().filter(is_rival).count());
        let needs_one = |namespace: &&SmolStr| {
            let scope = Scope { namespace: (*namespace).clone(), ..narrowest.clone() };
            !running.contains_key(&scope) && best_covering(running, &scope).is_none()
        };
        let fits = || {
            demand.siblings.len() < room
                || demand.siblings.iter().filter(needs_one).take(room).count() < room
        };
        // Narrow informers must leave room under the limit for other kinds.
        if running.len() < self.limit.max / 2 && fits() {
            return None;
        }
        if self.settings.widen_after == 0 {
            narrowest = demand.scope.clone();
        }
        let has_failed =
            |it: &Scope| self.failed_at.get(it).is_some_and(|at| at.elapsed() < NOT_WIDENED_FOR);
        narrowest.wider().into_iter().find(|scope| !has_failed(scope))
    }

    /// Replaces an informer that is refused or too large, unless none could be narrower.
    pub fn acquire_instead(
        self: &Arc<Self>,
        (failed, error): (&InformerHandle, Arc<Error>),
        demand: &Demand,
    ) -> Result<InformerHandle, Error> {
        if failed.scope().merged.is_some() {
            return Err(Arc::unwrap_or_clone(error));
        }
        self.failed_at.insert(failed.scope().clone(), Instant::now());
        match *failed.scope() == demand.scope {
            true => Err(Arc::unwrap_or_clone(error)),
            false => self.acquire(demand),
        }
    }

    /// The merged informer with this scope. If there is none, `prepare` makes the task that fills one.
    pub fn acquire_merged<F: FnOnce(MergedInformer) -> BoxFuture<'static, ()>>(
        self: &Arc<Self>,
        scope: Scope,
        prepare: impl FnOnce() -> Result<F, Error>,
    ) -> Result<InformerHandle, Error> {
        let mut merged = self.merged.lock();
        if let Some(informer) = merged.get(&scope).filter(|it| !it.cache.lock().is_closed()) {
            return Ok(InformerHandle::new(informer));
        }
        let (fill, share) = (prepare()?, self.upstream.budget.share());
        let cache = Cache::merging(self.settings.history_bytes);
        Ok(self
            .start(&mut merged, scope, cache, |informer| fill(MergedInformer { informer, share })))
    }

    /// The body for metadata that the informer holds, or a newer one. `None` if it has been deleted.
    pub async fn body(
        self: &Arc<Self>,
        informer: InformerHandle,
        metadata: Arc<Object>,
        encoding: Encoding,
        caller: SmolStr,
    ) -> Result<Option<Arc<Object>>, Error> {
        // All callers share the bodies of the source that a merged informer has this object from.
        let informer = match informer.scope().merged {
            None => informer,
            Some(_) => {
                let namespace = metadata.namespace().into();
                let scope = Scope { namespace, merged: None, ..informer.scope().clone() };
                self.acquire(&Demand { scope, can_fetch: false, siblings: &[] })?
            }
        };
        let this = self.clone();
        // On a task, so that a caller who keeps cancelling cannot have it fetched over and over.
        let fetch = tokio::spawn(async move {
            let Upstream { budget, lister, .. } = &this.upstream;
            budget.bodies.get(lister, &informer.0, &metadata, encoding, caller).await
        });
        let stopped = |_| Error::new(Reason::UpstreamUnavailable, "the fetch stopped; try again");
        fetch.await.map_err(stopped)?
    }

    pub fn body_bytes(&self) -> usize {
        self.upstream.budget.bodies.bytes()
    }

    /// The cluster's version as of some time after this call. Those who ask for one kind share a
    /// probe, which is sent `interval` after the last at the earliest.
    pub async fn probe(
        self: &Arc<Self>,
        informer: &InformerHandle,
        interval: Duration,
    ) -> Option<ResourceVersion> {
        let asked_at = Instant::now();
        let is_fresh = |probed: &Probed| probed.sent_at >= asked_at;
        let probe = |previous: Option<Probed>| {
            let (this, scope) = (self.clone(), informer.scope().clone());
            async move {
                sleep_until(previous.map_or(asked_at, |it| it.sent_at + interval)).await;
                let sent_at = Instant::now();
                Probed { sent_at, version: this.upstream.lister.probe(&scope).await.ok() }
            }
        };
        loop {
            let probed = self.probes.get(informer.resource(), is_fresh, probe).await;
            if is_fresh(&probed) {
                return probed.version;
            }
        }
    }

    pub fn status(&self) -> Vec<InformerStatus> {
        let all =
            [&self.running, &self.merged].map(|it| Vec::from_iter(it.lock().values().cloned()));
        all.iter().flatten().map(|informer| informer.status()).collect()
    }

    fn start(
        self: &Arc<Self>,
        running: &mut Running,
        scope: Scope,
        cache: Cache,
        fill: impl FnOnce(Arc<Informer>) -> BoxFuture<'static, ()>,
    ) -> InformerHandle {
        let span = tracing::info_span!(
            parent: None, "informer",
            resource = %scope.resource, namespace = %scope.namespace, %scope
        );
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let is_aggregated = self.upstream.discovery.is_aggregated(&scope.resource);
        let informer = Informer::new(id, scope, cache, is_aggregated);
        running.insert(informer.scope.clone(), informer.clone());
        let (handle, fill) = (InformerHandle::new(&informer), fill(informer.clone()));
        tokio::spawn(Task { informers: self.clone(), informer }.run(fill).instrument(span));
        handle
    }

    fn registry_of(&self, informer: &Informer) -> &Mutex<Running> {
        if informer.scope.merged.is_some() { &self.merged } else { &self.running }
    }
}

/// Of those that work, the one whose history reaches back furthest. So a watch can always start from
/// the version of a list that came just before.
fn best_covering<'a>(running: &'a Running, scope: &Scope) -> Option<&'a Arc<Informer>> {
    let candidates = scope.covering().filter_map(|scope| {
        let informer = running.get(&scope)?;
        let cache = informer.cache.lock();
        let works = cache.refusal().is_none() && !cache.is_closed();
        works.then(|| (informer, (!cache.is_loaded(), cache.horizon().cloned())))
    });
    candidates.reduce(|best, next| if next.1 < best.1 { next } else { best }).map(|best| best.0)
}

/// However the task ends, a panic included, dropping this detaches the informer's subscribers.
struct Task {
    informers: Arc<Informers>,
    informer: Arc<Informer>,
}

impl Task {
    async fn run(self, fill: BoxFuture<'static, ()>) {
        tracing::info!("starting");
        tokio::select! {
            () = fill => {}
            () = self.until_unused() => tracing::info!("stopping, as nothing needs it"),
            () = self.sweep_snapshots() => {}
            () = self.dispatch_deferred() => {}
            () = self.informers.stop.cancelled() => {}
        }
        if self.informer.scope.merged.is_none() && self.informer.cache.lock().has_failed() {
            self.informers.stop.run_until_cancelled(sleep(TOO_LARGE_FOR)).await;
        }
    }

    async fn until_unused(&self) {
        let Informer { users, cache, answered_at, .. } = &*self.informer;
        let mut changes = users.subscribe();
        while changes.wait_for(|users| *users == 0).await.is_ok() {
            // One that was allowed to list stays, so that the next caller does not have it list again.
            let refused = cache.lock().refusal().is_some() && answered_at.lock().is_none();
            let max_linger = if refused { REFUSED_LINGER } else { Duration::MAX };
            let linger = self.informers.settings.linger.min(max_linger);
            if timeout(linger, changes.changed()).await.is_err() {
                // Users are added under this lock, so none can slip in before the cache is closed.
                let _running = self.informers.registry_of(&self.informer).lock();
                if *users.borrow() == 0 {
                    return cache.lock().close(StopReason::Aborted);
                }
            }
        }
    }

    async fn dispatch_deferred(&self) {
        let changed = Arc::new(Notify::new());
        let mut dispatcher = Dispatcher::new(self.informer.cache.clone(), changed.clone());
        loop {
            match dispatcher.step() {
                // The streams that this step woke run before the next wakes more.
                true => tokio::task::yield_now().await,
                false => changed.notified().await,
            }
        }
    }

    async fn sweep_snapshots(&self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            self.informer.cache.lock().sweep_snapshots(SNAPSHOT_IDLE_SWEEPS);
        }
    }
}

impl Wake for Notify {
    fn wake(&self, _token: u32) {
        self.notify_one();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.informer.cache.lock().close(StopReason::Aborted);
        if self.informer.scope.merged.is_none() {
            self.informers.upstream.budget.bodies.forget(&self.informer);
        }
        let mut running = self.informers.registry_of(&self.informer).lock();
        if running.get(&self.informer.scope).is_some_and(|now| Arc::ptr_eq(now, &self.informer)) {
            running.remove(&self.informer.scope);
        }
    }
}
