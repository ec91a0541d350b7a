//! Finds out what the cluster serves. One task asks for everybody, and only on demand.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use http::{HeaderValue, Request, StatusCode, header};
use kube::{
    client::Body,
    core::discovery::v2::{APIGroupDiscoveryList, APIResourceDiscovery},
};
use serde_json::Value;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};

use super::{Api, api::Failure, backoff::Backoff, crds, watch::Watcher};
use crate::{
    error::Error,
    model::{ApiResource, Resource, ResourceRef, RestMapper},
};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 64 << 20;
/// However many callers ask for unknown kinds, the apiserver is asked at most this often.
const MIN_INTERVAL: Duration = Duration::from_millis(200);
/// While somebody waits for a kind, it is polled at an interval that grows between these two.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// The apiserver lists a CRD's verbs in this order. Aggregated servers sort theirs.
const CRD_VERBS: [&str; 6] = ["delete", "deletecollection", "get", "list", "patch", "create"];
/// An older result is still used, but refreshed, so that a new preferred version is noticed.
const REFRESH_AGE: Duration = Duration::from_secs(300);

/// The outcome of the latest attempt at discovery.
#[derive(Clone)]
pub(crate) struct DiscoveryResult {
    /// From the latest attempt that worked.
    mapper: Arc<RestMapper>,
    failure: Option<Failure>,
    /// `None` before the first attempt.
    requested_at: Option<Instant>,
    next_attempt: Instant,
}

impl DiscoveryResult {
    pub fn resolve(&self, kind: &ResourceRef) -> Result<Arc<Resource>, Error> {
        self.mapper.resolve(kind).map_err(|error| self.failure.clone().map_or(error, Error::from))
    }

    /// Like `resolve`, without the cost of explaining a miss.
    pub fn find(&self, kind: &ResourceRef) -> Option<Arc<Resource>> {
        let served = self.mapper.find(kind).filter(|served| served.watchable)?;
        Some(served.resource.clone())
    }

    /// What is served at a URL. Unlike a caller's name for a kind, this has one spelling.
    pub fn at(&self, group: &str, version: &str, plural: &str) -> Option<ApiResource> {
        let is_at =
            |it: &Resource| it.plural == plural && it.group == group && it.version == version;
        self.mapper.served.iter().find(|served| is_at(&served.resource)).cloned()
    }

    /// The members of a category. After a failure, the last ones known if there are any.
    pub fn category(&self, name: &str) -> Result<Vec<String>, Error> {
        match (self.mapper.category(name), &self.failure) {
            (members, Some(failure)) if members.is_empty() => Err(failure.clone().into()),
            (members, _) => Ok(members),
        }
    }

    /// `None` if the attempt failed, as that proves nothing about any kind.
    pub fn mapper(&self) -> Option<&RestMapper> {
        self.failure.is_none().then_some(&self.mapper)
    }

    fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.mapper, &other.mapper)
            && self.failure.is_some() == other.failure.is_some()
    }
}

#[derive(Clone)]
pub(crate) struct Discovery {
    results: watch::Receiver<DiscoveryResult>,
    wanted: Arc<Notify>,
    crd_changed_at: watch::Sender<Instant>,
    crds_wanted: Arc<Notify>,
}

impl Discovery {
    /// Results come only while the returned future runs.
    pub fn new(api: Arc<Api>, watch_timeout: Duration) -> (Self, impl Future<Output = ()>) {
        let (sender, results) = watch::channel(DiscoveryResult {
            mapper: Arc::new(RestMapper { provisional: true, ..RestMapper::default() }),
            failure: None,
            requested_at: None,
            next_attempt: Instant::now(),
        });
        let (wanted, crds_wanted) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let crd_changed_at = watch::Sender::new(Instant::now());
        let watcher = Watcher { api: api.clone(), timeout: watch_timeout };
        let work = futures::future::join(
            discover_on_demand(api, sender, wanted.clone()),
            crds::publish_changes(watcher, crd_changed_at.clone(), crds_wanted.clone()),
        );
        (Self { results, wanted, crd_changed_at, crds_wanted }, work.map(drop))
    }

    /// Whether an aggregated server serves the resource, as far as is known.
    pub(super) fn is_aggregated(&self, resource: &Resource) -> bool {
        let served = &self.results.borrow().mapper.served;
        served.iter().any(|served| served.aggregated && *served.resource == *resource)
    }

    /// The result at hand, without waiting.
    pub fn latest(&self) -> DiscoveryResult {
        let latest = self.results.borrow().clone();
        if latest.requested_at.is_none_or(|at| at.elapsed() > REFRESH_AGE) {
            self.wanted.notify_one();
        }
        latest
    }

    /// The result of an attempt made after this call, or the last failure while backing off.
    pub async fn fresh(&self) -> DiscoveryResult {
        let (now, latest) = (Instant::now(), self.latest());
        if latest.failure.is_some() && now < latest.next_attempt {
            return latest;
        }
        self.requested_since(now).await
    }

    /// A result of the last second, so that callers in a row do not each wait for their own.
    pub async fn recent(&self) -> DiscoveryResult {
        let latest = self.latest();
        let is_recent = latest.requested_at.is_some_and(|at| at.elapsed() < 2 * MIN_POLL_INTERVAL);
        if is_recent || latest.failure.is_some() { latest } else { self.fresh().await }
    }

    /// Polls until the result differs from `known`: often at first and after a change to a CRD,
    /// and then ever more rarely.
    pub async fn change_from(&self, known: &DiscoveryResult) -> DiscoveryResult {
        let (mut latest, mut crd_changed_at) = (self.latest(), self.crd_changed_at.subscribe());
        while latest.is_same_as(known) {
            let polled_at = latest.requested_at.unwrap_or_else(Instant::now);
            let since = known.requested_at.unwrap_or(polled_at).max(*crd_changed_at.borrow());
            // After a failure, it is the backoff that paces the attempts.
            let waited = if latest.failure.is_some() { Duration::ZERO } else { polled_at - since };
            if waited >= MIN_POLL_INTERVAL {
                self.crds_wanted.notify_one();
            }
            let due = polled_at + poll_interval(waited);
            let mut results = self.results.clone();
            latest = tokio::select! {
                () = sleep_until(due) => self.requested_since(due).await,
                Ok(newer) = wait_for_newer(&mut results, &latest) => newer,
                Ok(()) = crd_changed_at.changed() => latest,
            };
        }
        latest
    }

    async fn requested_since(&self, time: Instant) -> DiscoveryResult {
        let mut results = self.results.clone();
        let is_new = |result: &DiscoveryResult| result.requested_at >= Some(time);
        if !is_new(&results.borrow()) {
            self.wanted.notify_one();
        }
        if let Ok(result) = results.wait_for(is_new).await {
            return result.clone();
        }
        // The gateway is shutting down, and will drop the caller.
        std::future::pending().await
    }
}

/// Any attempt may bring the change, whoever asked for it.
async fn wait_for_newer(
    results: &mut watch::Receiver<DiscoveryResult>,
    than: &DiscoveryResult,
) -> Result<DiscoveryResult, watch::error::RecvError> {
    Ok(results.wait_for(|result| result.requested_at > than.requested_at).await?.clone())
}

fn poll_interval(waited: Duration) -> Duration {
    (waited / 2).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
}

async fn discover_on_demand(
    api: Arc<Api>,
    results: watch::Sender<DiscoveryResult>,
    wanted: Arc<Notify>,
) {
    let document = |path| Document { path, etag: None, part: RestMapper::default() };
    let (mut documents, mut backoff) = (["/api", "/apis"].map(document), Backoff::default());
    loop {
        wanted.notified().await;
        let mut result = results.borrow().clone();
        sleep_until(result.next_attempt).await;
        // This attempt also serves whoever asked during the sleep.
        wanted.notified().now_or_never();
        let now = Instant::now();
        result.requested_at = Some(now);
        match fetch(&api, &mut documents).await {
            Ok(mapper) => {
                backoff.reset();
                (result.failure, result.next_attempt) = (None, now + MIN_INTERVAL);
                if *result.mapper != mapper {
                    result.mapper = Arc::new(mapper);
                }
            }
            Err(failure) => {
                tracing::warn!(error = %failure, "discovery failed");
                let delay = backoff.after(&failure).max(MIN_INTERVAL);
                (result.failure, result.next_attempt) = (Some(failure), Instant::now() + delay);
            }
        }
        results.send_replace(result);
    }
}

async fn fetch(api: &Api, documents: &mut [Document]) -> Result<RestMapper, Failure> {
    let provisional = !api.is_ready(TIMEOUT).await?;
    let mut mapper = RestMapper { provisional, ..RestMapper::default() };
    for document in documents {
        document.refresh(api).await?;
        mapper.served.extend_from_slice(&document.part.served);
        mapper.unreachable.extend_from_slice(&document.part.unreachable);
    }
    Ok(mapper)
}

/// The discovery document of the core group, or the one of all other groups.
struct Document {
    path: &'static str,
    etag: Option<HeaderValue>,
    part: RestMapper,
}

impl Document {
    async fn refresh(&mut self, api: &Api) -> Result<(), Failure> {
        let mut request = Request::get(self.path).header(header::ACCEPT, AGGREGATED);
        if let Some(etag) = &self.etag {
            request = request.header(header::IF_NONE_MATCH, etag);
        }
        let (head, body) = api.open(request.body(Body::empty()), TIMEOUT).await?.into_parts();
        if head.status != StatusCode::NOT_MODIFIED {
            let body = api.read_all(body, TIMEOUT, MAX_DOCUMENT_BYTES).await?;
            self.part = parse(&body)?.retain_unreachable(&self.part);
            self.etag = head.headers.get(header::ETAG).cloned();
        }
        Ok(())
    }
}

fn parse(document: &[u8]) -> Result<RestMapper, Failure> {
    let mut document: Value = serde_json::from_slice(document)?;
    if document["kind"] != "APIGroupDiscoveryList" {
        let problem = "it lacks aggregated discovery; use Kubernetes 1.30 or later";
        return Err(Failure::Malformed(problem.into()));
    }
    remove_nulls(&mut document);
    let mut mapper = RestMapper::default();
    for group in serde_json::from_value::<APIGroupDiscoveryList>(document)?.items {
        let name = group.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
        for served in group.versions {
            let version = served.version.unwrap_or_default();
            if served.freshness.as_deref() == Some("Stale") {
                mapper.unreachable.push(((&name).into(), (&version).into()));
            }
            mapper.served.extend(served.resources.into_iter().map(|r| convert(r, &name, &version)));
        }
    }
    Ok(mapper)
}

/// Go writes an empty list as `null`, which kube's types refuse.
fn remove_nulls(value: &mut Value) {
    if let Value::Object(members) = value {
        members.retain(|_, member| !member.is_null());
        members.values_mut().for_each(remove_nulls);
    }
    value.as_array_mut().into_iter().flatten().for_each(remove_nulls);
}

fn convert(entry: APIResourceDiscovery, group: &str, version: &str) -> ApiResource {
    let resource = Resource {
        group: group.into(),
        version: version.into(),
        kind: entry.response_kind.and_then(|gvk| gvk.kind).unwrap_or_default().into(),
        plural: entry.resource.unwrap_or_default().into(),
        namespaced: entry.scope.as_deref() == Some("Namespaced"),
    };
    // Discovery does not name a resource's server, and reading APIServices takes a permission. A
    // CRD that is mistaken for an aggregated resource only costs some checks.
    let is_crd = entry.verbs.iter().take(CRD_VERBS.len()).eq(CRD_VERBS);
    ApiResource {
        aggregated: !is_crd && !resource.is_built_in(),
        resource: Arc::new(resource),
        singular: entry.singular_resource.unwrap_or_default().into(),
        short_names: entry.short_names.into_iter().map(Into::into).collect(),
        categories: entry.categories.into_iter().map(Into::into).collect(),
        watchable: ["list", "watch"].iter().all(|verb| entry.verbs.iter().any(|has| has == verb)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_that_has_been_absent_for_a_minute_is_polled_twice_a_minute() {
        assert_eq!(poll_interval(Duration::ZERO), Duration::from_millis(500));
        assert_eq!(poll_interval(Duration::from_secs(60)), Duration::from_secs(30));
    }

    #[test]
    fn aggregated_resources_are_told_from_crds_and_built_in_ones() {
        let sorted = ["create", "delete", "deletecollection", "get", "list", "patch", "watch"];
        let crd = ["delete", "deletecollection", "get", "list", "patch", "create", "watch"];
        let group = |name: &str, verbs: Value| {
            let resources = [serde_json::json!({ "resource": "things", "verbs": verbs })];
            serde_json::json!({ "metadata": { "name": name }, "versions": [{ "resources": resources }] })
        };
        let items = [
            group("apps", sorted.into()),
            group("example.com", crd.into()),
            group("porch.kpt.dev", sorted.into()),
            group("metrics.k8s.io", Value::Null),
        ];
        let document = serde_json::json!({ "kind": "APIGroupDiscoveryList", "items": items });
        let served = parse(document.to_string().as_bytes()).unwrap().served;
        assert_eq!(Vec::from_iter(served.iter().map(|s| s.aggregated)), [false, false, true, true]);
    }
}
