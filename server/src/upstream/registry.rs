//! Starts informers for their first user, and stops them some time after their last.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc, time::Duration};

use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Api, Discovery, budget::Budget, list::Lister, reflector::Reflector, watch::Watcher};
use crate::{
    cache::{Cache, Dispatcher, SharedCache, StopReason, Summary, Wake},
    error::{Error, Reason},
    metrics::Metrics,
    model::Resource,
    query::Evaluator,
    quota::{Limit, Limits, limit},
};

/// A refused informer holds nothing. It stays just long enough to absorb a burst of callers.
const REFUSED_LINGER: Duration = Duration::from_secs(2);
/// A kind that did not fit is refused for this long, so that callers cannot have it listed over and over.
const TOO_LARGE_FOR: Duration = Duration::from_secs(30);
/// A snapshot whose reader takes nothing for `SNAPSHOT_IDLE_SWEEPS` of these is given up.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const SNAPSHOT_IDLE_SWEEPS: u32 = 12;

/// What one informer covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    pub resource: Arc<Resource>,
    /// Empty for the whole cluster.
    pub namespace: SmolStr,
}

impl Scope {
    /// Leaves out parameters that are empty.
    pub fn url(&self, parameters: &[(&str, &str)]) -> String {
        let root = if self.resource.group.is_empty() { "api" } else { "apis" };
        let within = if self.namespace.is_empty() { "" } else { "/namespaces/" };
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()))
            .finish();
        let (api_version, plural) = (self.resource.api_version(), &self.resource.plural);
        format!("/{root}/{api_version}{within}{}/{plural}?{query}", self.namespace)
    }

    /// A list that reads one key of etcd, and needs no permission that the informer lacks. It takes
    /// one namespace and one name, whether or not they exist.
    pub fn probe_url(&self) -> String {
        let mut narrowed = self.clone();
        if self.resource.namespaced && self.namespace.is_empty() {
            narrowed.namespace = "default".into();
        }
        narrowed.url(&[("fieldSelector", "metadata.name=watchgate-probe")])
    }

    pub fn missing_rule(&self) -> Error {
        let Resource { group, plural, .. } = &*self.resource;
        let (place, role) = match self.namespace.as_str() {
            "" => ("across the cluster".to_owned(), "ClusterRole"),
            namespace => (format!("in the namespace {namespace}"), "Role there"),
        };
        let message = format!(
            "the gateway may not list and watch {} {place}; bind it to a {role} with the rule \
             {{apiGroups: [\"{group}\"], resources: [\"{plural}\"], verbs: [\"list\", \"watch\"]}}",
            self.resource.qualified_plural(),
        );
        Error::new(Reason::GatewayForbidden, message)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub history_bytes: usize,
    pub linger: Duration,
    pub watch_timeout: Duration,
    pub max_concurrent_lists: NonZeroUsize,
}

/// What all informers share.
pub(super) struct Upstream {
    pub lister: Lister,
    pub watcher: Watcher,
    pub discovery: Discovery,
    pub metrics: Arc<Metrics>,
    pub budget: Arc<Budget>,
}

pub(super) struct Informer {
    pub scope: Scope,
    pub cache: SharedCache,
    pub check_wanted: Notify,
    /// When the apiserver last sent it anything.
    pub answered_at: Mutex<Option<Instant>>,
    started_at: Instant,
    users: watch::Sender<usize>,
}

pub(crate) struct InformerStatus {
    pub resource: Arc<Resource>,
    pub namespace: SmolStr,
    pub users: usize,
    pub age: Duration,
    pub since_answer: Option<Duration>,
    pub cache: Summary,
}

/// Keeps an informer running.
pub(crate) struct InformerHandle(Arc<Informer>);

impl InformerHandle {
    pub fn cache(&self) -> &SharedCache {
        &self.0.cache
    }

    pub fn resource(&self) -> &Arc<Resource> {
        &self.0.scope.resource
    }

    pub fn is_cluster_wide(&self) -> bool {
        self.0.scope.namespace.is_empty()
    }

    /// Asks for a check against the apiserver. Requests are merged and rate-limited.
    pub fn request_check(&self) {
        self.0.check_wanted.notify_one();
    }
}

impl Drop for InformerHandle {
    fn drop(&mut self) {
        self.0.users.send_modify(|users| *users -= 1);
    }
}

pub(crate) struct Informers {
    upstream: Upstream,
    settings: Settings,
    limit: Limit,
    running: Mutex<HashMap<Scope, Arc<Informer>>>,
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
            stop,
        })
    }

    /// An informer for the whole cluster, unless one for just that namespace is already working.
    pub fn acquire(
        self: &Arc<Self>,
        resource: &Arc<Resource>,
        namespace: &SmolStr,
    ) -> Result<InformerHandle, Error> {
        let mut scope = Scope { resource: resource.clone(), namespace: namespace.clone() };
        let works = |informer: &Arc<Informer>| {
            let cache = informer.cache.lock();
            cache.refusal().is_none() && !cache.is_closed()
        };
        if !self.running.lock().get(&scope).is_some_and(works) {
            scope.namespace = SmolStr::default();
        }
        self.acquire_exactly(&scope.resource, &scope.namespace)
    }

    /// An informer for just that namespace, or with an empty one for the whole cluster.
    pub fn acquire_exactly(
        self: &Arc<Self>,
        resource: &Arc<Resource>,
        namespace: &SmolStr,
    ) -> Result<InformerHandle, Error> {
        let mut running = self.running.lock();
        let scope = Scope { resource: resource.clone(), namespace: namespace.clone() };
        let answers = |informer: &&Arc<Informer>| {
            let cache = informer.cache.lock();
            !cache.is_closed() || cache.is_too_large()
        };
        let informer = match running.get(&scope).filter(answers) {
            Some(informer) => informer.clone(),
            None if running.len() >= self.limit.max && !running.contains_key(&scope) => {
                return Err(self.limit.exhausted("one more informer"));
            }
            None => {
                let informer = self.start(scope.clone());
                running.insert(scope, informer.clone());
                informer
            }
        };
        informer.users.send_modify(|users| *users += 1);
        Ok(InformerHandle(informer))
    }

    pub fn status(&self) -> Vec<InformerStatus> {
        let running: Vec<_> = self.running.lock().values().cloned().collect();
        let status = |informer: Arc<Informer>| InformerStatus {
            resource: informer.scope.resource.clone(),
            namespace: informer.scope.namespace.clone(),
            users: *informer.users.borrow(),
            age: informer.started_at.elapsed(),
            since_answer: informer.answered_at.lock().map(|at| at.elapsed()),
            cache: informer.cache.lock().summary(),
        };
        running.into_iter().map(status).collect()
    }

    fn start(self: &Arc<Self>, scope: Scope) -> Arc<Informer> {
        let span = tracing::info_span!(
            parent: None, "informer", resource = %scope.resource, namespace = %scope.namespace
        );
        let informer = Arc::new(Informer {
            scope,
            cache: Arc::new(Mutex::new(Cache::new(self.settings.history_bytes))),
            check_wanted: Notify::new(),
            answered_at: Mutex::default(),
            started_at: Instant::now(),
            users: watch::Sender::new(0),
        });
        let task = Task { informers: self.clone(), informer: informer.clone() };
        tokio::spawn(task.run().instrument(span));
        informer
    }
}

/// However the task ends, a panic included, dropping this detaches the informer's subscribers.
struct Task {
    informers: Arc<Informers>,
    informer: Arc<Informer>,
}

impl Task {
    async fn run(self) {
        tracing::info!("starting");
        tokio::select! {
            () = Reflector::new(&self.informers.upstream, &self.informer).run() => {}
            () = self.until_unused() => tracing::info!("stopping, as nothing needs it"),
            () = self.sweep_snapshots() => {}
            () = self.dispatch_deferred() => {}
            () = self.informers.stop.cancelled() => {}
        }
        if self.informer.cache.lock().is_too_large() {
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
                let _running = self.informers.running.lock();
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
        let mut running = self.informers.running.lock();
        if running.get(&self.informer.scope).is_some_and(|now| Arc::ptr_eq(now, &self.informer)) {
            running.remove(&self.informer.scope);
        }
    }
}
