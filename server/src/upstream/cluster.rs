//! Tells one cluster from another.

use std::{sync::Arc, time::Duration};

use kube::client::Body;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::{Api, api::Failure};

/// How long an answer or a failure is kept. A cluster can be replaced behind the same URL.
const READ_INTERVAL: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// What is known of a cluster. Each field is empty if it is not known.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ClusterIdentity {
    /// See [`Config::cluster_name`](crate::Config::cluster_name).
    pub name: String,
    /// The apiserver's URL.
    pub server: String,
    /// The UID of the namespace `kube-system`, which no two clusters share.
    pub uid: String,
    /// A hash of the apiserver's URL and CA. One cluster can have several.
    pub fingerprint: String,
}

impl ClusterIdentity {
    /// All that takes no request.
    pub(crate) fn of(config: &kube::Config) -> Self {
        let url = &config.cluster_url;
        let authority = url.authority().and_then(|it| it.as_str().rsplit('@').next());
        let server = format!(
            "{}://{}{}",
            url.scheme_str().unwrap_or_default(),
            authority.unwrap_or_default(),
            url.path().trim_end_matches('/')
        );
        // A URL alone proves nothing: every cluster is https://10.96.0.1 to its own Pods.
        let fingerprint = config.root_cert.as_ref().map(|roots| {
            let name = config.tls_server_name.as_deref().unwrap_or_default();
            let hashed = [format!("{server} {name} ").into_bytes(), roots.concat()].concat();
            blake3::hash(&hashed).to_string()
        });
        Self { server, fingerprint: fingerprint.unwrap_or_default(), ..Self::default() }
    }
}

/// Reads the cluster's UID when it is asked for, with one request at a time however many ask.
pub(crate) struct Cluster {
    api: Arc<Api>,
    known: Mutex<ClusterIdentity>,
    /// Locked during a read.
    next_read: Arc<tokio::sync::Mutex<Instant>>,
}

impl Cluster {
    pub fn new(api: Arc<Api>, known: ClusterIdentity) -> Arc<Self> {
        Arc::new(Self { api, known: known.into(), next_read: Arc::new(Instant::now().into()) })
    }

    /// If the apiserver fails or takes longer than `limit`, the UID is the last one read.
    pub async fn identity(self: &Arc<Self>, limit: Duration) -> ClusterIdentity {
        timeout(limit, self.clone().refresh()).await.ok();
        self.known.lock().clone()
    }

    async fn refresh(self: Arc<Self>) {
        let mut next_read = self.next_read.clone().lock_owned().await;
        if Instant::now() < *next_read {
            return;
        }
        // In a task, so that a slow answer still serves the next caller.
        let read = tokio::spawn(async move {
            match self.read_uid().await {
                Ok(uid) => self.known.lock().uid = uid,
                Err(error) => tracing::debug!(%error, "cannot read the namespace kube-system"),
            }
            *next_read = Instant::now() + READ_INTERVAL;
        });
        read.await.ok();
    }

    /// People often may get a namespace but not list them, and a gateway the reverse.
    async fn read_uid(&self) -> Result<String, Failure> {
        let namespace = match self.get("/api/v1/namespaces/kube-system").await {
            Err(failure) if failure.code() == Some(403) => {
                let path = "/api/v1/namespaces?fieldSelector=metadata.name%3Dkube-system";
                self.get(path).await?["items"][0].clone()
            }
            answer => answer?,
        };
        Ok(namespace["metadata"]["uid"].as_str().unwrap_or_default().into())
    }

    async fn get(&self, path: &str) -> Result<Value, Failure> {
        let response = self.api.open(Api::get(path).body(Body::empty()), READ_TIMEOUT).await?;
        let body = self.api.read_all(response.into_body(), READ_TIMEOUT, MAX_ANSWER_BYTES).await?;
        Ok(serde_json::from_slice(&body)?)
    }
}
