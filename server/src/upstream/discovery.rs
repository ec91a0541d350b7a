//! Keeps a catalog of what the cluster serves. One task asks for everybody, and only on demand.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use http::{HeaderValue, Request, StatusCode, header};
use kube::client::Body;
use serde::Deserialize;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};

use super::{Api, api::Failure, backoff::Backoff};
use crate::{
    error::Error,
    model::{ApiResource, Resource, ResourceRef, RestMapper},
};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 64 << 20;
/// However many callers ask for unknown kinds, the apiserver is asked at most this often.
const MIN_GAP: Duration = Duration::from_millis(200);
/// How often it is asked while somebody waits for a kind.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// An older catalog is still used, but refreshed, so that a new preferred version is noticed.
const REFRESH_AGE: Duration = Duration::from_secs(30);

/// The outcome of the latest attempt.
#[derive(Clone)]
pub(crate) struct Answer {
    /// From the latest attempt that worked.
    catalog: Arc<RestMapper>,
    failure: Option<Failure>,
    /// `None` before the first attempt.
    asked_at: Option<Instant>,
    next_attempt: Instant,
}

impl Answer {
    pub fn resolve(&self, spelling: &ResourceRef) -> Result<Arc<Resource>, Error> {
        let resolved = self.catalog.resolve(spelling);
        resolved.map_err(|error| self.failure.clone().map_or(error, Error::from))
    }

    /// Like `resolve`, without the cost of explaining a miss.
    pub fn find(&self, spelling: &ResourceRef) -> Option<Arc<Resource>> {
        self.catalog
            .find(spelling)
            .filter(|served| served.watchable)
            .map(|served| served.resource.clone())
    }

    /// The catalog, unless the attempt failed. A failed discovery proves nothing.
    pub fn catalog(&self) -> Option<&RestMapper> {
        self.failure.is_none().then_some(&self.catalog)
    }

    fn says_the_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.catalog, &other.catalog)
            && self.failure.is_some() == other.failure.is_some()
    }
}

#[derive(Clone)]
pub(crate) struct Discovery {
    answers: watch::Receiver<Answer>,
    wanted: Arc<Notify>,
}

impl Discovery {
    /// Answers come only while the returned future runs.
    pub fn new(api: Arc<Api>) -> (Self, impl Future<Output = ()>) {
        let (sender, answers) = watch::channel(Answer {
            catalog: Arc::new(RestMapper { provisional: true, ..RestMapper::default() }),
            failure: None,
            asked_at: None,
            next_attempt: Instant::now(),
        });
        let wanted = Arc::new(Notify::new());
        (Self { answers, wanted: wanted.clone() }, answer_requests(api, sender, wanted))
    }

    /// The answer at hand, without waiting.
    pub fn latest(&self) -> Answer {
        let latest = self.answers.borrow().clone();
        if latest.asked_at.is_none_or(|at| at.elapsed() > REFRESH_AGE) {
            self.wanted.notify_one();
        }
        latest
    }

    /// An answer to a question asked after this call, or the last failure while backing off.
    pub async fn fresh(&self) -> Answer {
        let (now, latest) = (Instant::now(), self.latest());
        if latest.failure.is_some() && now < latest.next_attempt {
            return latest;
        }
        self.asked_since(now).await
    }

    /// An answer at most as old as a poller's, so that a run of callers does not wait once each.
    pub async fn recent(&self) -> Answer {
        let latest = self.latest();
        let is_recent = latest.asked_at.is_some_and(|at| at.elapsed() < 2 * POLL_INTERVAL);
        if is_recent || latest.failure.is_some() { latest } else { self.fresh().await }
    }

    /// Polls until the answer differs from `known`.
    pub async fn change_from(&self, known: &Answer) -> Answer {
        let mut latest = self.latest();
        while latest.says_the_same_as(known) {
            let due = latest.asked_at.map_or_else(Instant::now, |at| at + POLL_INTERVAL);
            sleep_until(due).await;
            latest = self.asked_since(due).await;
        }
        latest
    }

    async fn asked_since(&self, time: Instant) -> Answer {
        let mut answers = self.answers.clone();
        let is_new = |answer: &Answer| answer.asked_at >= Some(time);
        if !is_new(&answers.borrow()) {
            self.wanted.notify_one();
        }
        if let Ok(answer) = answers.wait_for(is_new).await {
            return answer.clone();
        }
        // The gateway is shutting down, and will drop the caller.
        std::future::pending().await
    }
}

async fn answer_requests(api: Arc<Api>, answers: watch::Sender<Answer>, wanted: Arc<Notify>) {
    let mut documents = ["/api", "/apis"].map(Document::new);
    let mut backoff = Backoff::default();
    loop {
        wanted.notified().await;
        let mut answer = answers.borrow().clone();
        sleep_until(answer.next_attempt).await;
        // This attempt also serves whoever asked during the sleep.
        wanted.notified().now_or_never();
        let now = Instant::now();
        answer.asked_at = Some(now);
        match fetch(&api, &mut documents).await {
            Ok(catalog) => {
                backoff.reset();
                (answer.failure, answer.next_attempt) = (None, now + MIN_GAP);
                if *answer.catalog != catalog {
                    answer.catalog = Arc::new(catalog);
                }
            }
            Err(failure) => {
                tracing::warn!(error = %failure, "discovery failed");
                answer.next_attempt =
                    Instant::now() + backoff.next(failure.retry_after()).max(MIN_GAP);
                answer.failure = Some(failure);
            }
        }
        answers.send_replace(answer);
    }
}

async fn fetch(api: &Api, documents: &mut [Document]) -> Result<RestMapper, Failure> {
    let provisional = !api.is_ready(PATIENCE).await?;
    let mut catalog = RestMapper { provisional, ..RestMapper::default() };
    for document in documents {
        document.refresh(api).await?;
        catalog.served.extend_from_slice(&document.part.served);
        catalog.unreachable.extend_from_slice(&document.part.unreachable);
    }
    Ok(catalog)
}

struct Document {
    path: &'static str,
    etag: Option<HeaderValue>,
    part: RestMapper,
}

impl Document {
    fn new(path: &'static str) -> Self {
        Self { path, etag: None, part: RestMapper::default() }
    }

    async fn refresh(&mut self, api: &Api) -> Result<(), Failure> {
        let mut request = Request::get(self.path).header(header::ACCEPT, AGGREGATED);
        if let Some(etag) = &self.etag {
            request = request.header(header::IF_NONE_MATCH, etag);
        }
        let (head, body) = api.open(request.body(Body::empty()), PATIENCE).await?.into_parts();
        if head.status != StatusCode::NOT_MODIFIED {
            let body = api.read_all(body, PATIENCE, MAX_DOCUMENT_BYTES).await?;
            self.part = serde_json::from_slice::<GroupList>(&body)?
                .into_catalog()?
                .retain_unreachable(&self.part);
            self.etag = head.headers.get(header::ETAG).cloned();
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct GroupList {
    kind: String,
    items: Option<Vec<Group>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    metadata: GroupMetadata,
    versions: Vec<GroupVersion>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupMetadata {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupVersion {
    version: String,
    freshness: String,
    resources: Vec<ResourceEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceEntry {
    resource: String,
    response_kind: Option<ResponseKind>,
    scope: String,
    singular_resource: String,
    short_names: Vec<String>,
    verbs: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseKind {
    kind: String,
}

impl GroupList {
    fn into_catalog(self) -> Result<RestMapper, Failure> {
        if self.kind != "APIGroupDiscoveryList" {
            let problem = "it lacks aggregated discovery; use Kubernetes 1.30 or later";
            return Err(Failure::Malformed(problem.into()));
        }
        let mut catalog = RestMapper::default();
        for Group { metadata: GroupMetadata { name: group }, versions } in
            self.items.unwrap_or_default()
        {
            for GroupVersion { version, freshness, resources } in versions {
                if freshness == "Stale" {
                    catalog.unreachable.push(((&group).into(), (&version).into()));
                }
                catalog
                    .served
                    .extend(resources.into_iter().map(|r| r.into_served(&group, &version)));
            }
        }
        Ok(catalog)
    }
}

impl ResourceEntry {
    fn into_served(self, group: &str, version: &str) -> ApiResource {
        let verbs = self.verbs.unwrap_or_default();
        ApiResource {
            resource: Arc::new(Resource {
                group: group.into(),
                version: version.into(),
                kind: self.response_kind.unwrap_or_default().kind.into(),
                plural: self.resource.into(),
                namespaced: self.scope == "Namespaced",
            }),
            singular: self.singular_resource.into(),
            short_names: self.short_names.into_iter().map(Into::into).collect(),
            watchable: ["list", "watch"]
                .iter()
                .all(|needed| verbs.iter().any(|verb| verb == needed)),
        }
    }
}
