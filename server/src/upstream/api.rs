//! HTTP requests to the apiserver, each with a deadline.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout, timeout_at},
};

use crate::{
    error::{Error, Reason, with_causes},
    model,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const MIN_CLIENT_LIFE: Duration = Duration::from_secs(1);

/// Why a request, or a watch, came to nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Failure {
    #[error("the apiserver answered {code}: {message}")]
    Status { code: u16, message: String, retry_after: Option<Duration> },
    #[error("cannot reach the apiserver: {0}")]
    Transport(String),
    #[error("the apiserver did not answer in time")]
    Timeout,
    #[error("cannot read the apiserver's answer: {0}")]
    Malformed(String),
    #[error("the apiserver ended the watch early")]
    EndedEarly,
    #[error("the watch is behind the apiserver, or the cluster was restored")]
    OutOfStep,
    #[error("the apiserver is not ready")]
    NotReady,
    #[error("the apiserver's answer is over {0} bytes")]
    TooLong(usize),
    #[error("the objects do not fit the cache")]
    OverBudget,
}

impl Failure {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Status { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Status { retry_after, .. } => *retry_after,
            _ => None,
        }
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::Malformed(model::describe_error(&error))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(Reason::UpstreamUnavailable, failure.to_string())
    }
}

/// The parts of a `metav1.Status` that matter here.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    code: u16,
    message: String,
    details: StatusDetails,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StatusDetails {
    retry_after_seconds: Option<u64>,
}

impl From<Status> for Failure {
    fn from(Status { code, message, details }: Status) -> Self {
        let retry_after = details.retry_after_seconds.map(Duration::from_secs);
        Self::Status { code, message, retry_after: retry_after.map(|d| d.min(MAX_RETRY_AFTER)) }
    }
}

pub(crate) struct Api {
    config: kube::Config,
    client: Mutex<(kube::Client, Instant)>,
    /// Set when the client's pooled connections may be silently dead, or its credentials old.
    suspect: AtomicBool,
}

impl Api {
    pub fn new(mut config: kube::Config) -> Result<Self, kube::Error> {
        // kube would otherwise retry for minutes behind our back, while subscribers look live.
        config.default_retry = false;
        config.disable_compression = true;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        let agent = concat!("watchgate/", env!("CARGO_PKG_VERSION"));
        config.headers.push((header::USER_AGENT, HeaderValue::from_static(agent)));
        let client = Mutex::new((config.clone().try_into()?, Instant::now()));
        Ok(Self { config, client, suspect: AtomicBool::new(false) })
    }

    pub fn get(path: &str) -> http::request::Builder {
        Request::get(path).header(header::ACCEPT, "application/json")
    }

    /// Sends a request and waits for the head of a successful response.
    pub async fn open(
        &self,
        request: http::Result<Request<Body>>,
        patience: Duration,
    ) -> Result<Response<Body>, Failure> {
        let request = request.map_err(|error| Failure::Transport(error.to_string()))?;
        let response = timeout(patience, async { self.client().await.send(request).await })
            .await
            .map_err(|_| self.timed_out())?
            .map_err(|error| Failure::Transport(root_cause(&error)))?;
        if response.status().is_success() || response.status() == StatusCode::NOT_MODIFIED {
            return Ok(response);
        }
        if response.status() == StatusCode::UNAUTHORIZED {
            self.suspect.store(true, Ordering::Relaxed);
        }
        let (head, body) = response.into_parts();
        let body = self.read_all(body, CONNECT_TIMEOUT, 1 << 20).await.unwrap_or_default();
        let mut status: Status = serde_json::from_slice(&body).unwrap_or_default();
        status.code = head.status.as_u16();
        if status.message.is_empty() {
            status.message = head.status.canonical_reason().unwrap_or_default().into();
        }
        let retry_after = head.headers.get(header::RETRY_AFTER);
        if let Some(seconds) = retry_after.and_then(|value| value.to_str().ok()?.parse().ok()) {
            status.details.retry_after_seconds = Some(seconds);
        }
        Err(status.into())
    }

    /// A starting apiserver answers before it knows its CRDs and RBAC rules.
    pub async fn is_ready(&self, patience: Duration) -> Result<bool, Failure> {
        match self.open(Request::get("/readyz").body(Body::empty()), patience).await {
            Ok(response) => {
                self.read_all(response.into_body(), patience, 1 << 20).await.map(|_| true)
            }
            Err(Failure::Status { code, retry_after: None, .. }) => Ok(code < 500),
            Err(failure) => Err(failure),
        }
    }

    /// The next piece of a body, or `None` at its end.
    pub async fn read(&self, body: &mut Body, deadline: Instant) -> Result<Option<Bytes>, Failure> {
        match timeout_at(deadline, body.frame()).await.map_err(|_| self.timed_out())? {
            Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
            Some(Err(error)) => Err(Failure::Transport(root_cause(&error))),
            None => Ok(None),
        }
    }

    /// A whole body, which may be silent for `patience` at a time.
    pub async fn read_all(
        &self,
        mut body: Body,
        patience: Duration,
        max_bytes: usize,
    ) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while let Some(piece) = self.read(&mut body, Instant::now() + patience).await? {
            if bytes.len() + piece.len() > max_bytes {
                return Err(Failure::TooLong(max_bytes));
            }
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    fn timed_out(&self) -> Failure {
        self.suspect.store(true, Ordering::Relaxed);
        Failure::Timeout
    }

    async fn client(&self) -> kube::Client {
        let mut current = self.client.lock().await;
        if current.1.elapsed() >= MIN_CLIENT_LIFE && self.suspect.swap(false, Ordering::Relaxed) {
            current.1 = Instant::now();
            // Building a client reads files and may run a credential plugin.
            let config = self.config.clone();
            match tokio::task::spawn_blocking(|| kube::Client::try_from(config)).await {
                Ok(Ok(client)) => current.0 = client,
                Ok(Err(error)) => {
                    tracing::warn!(error = with_causes(&error), "cannot reload credentials");
                }
                Err(_) => {}
            }
        }
        current.0.clone()
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
