//! HTTP requests to the apiserver, each with a deadline.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::{client::Body, core::Status};
use tokio::{
    sync::Mutex,
    time::{self, Instant, timeout_at},
};

use crate::{
    error::{Error, Reason, with_causes},
    model,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const MIN_CLIENT_LIFE: Duration = Duration::from_secs(1);

/// Why a request or a watch failed.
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
    fn status(code: u16, message: String, retry_after_seconds: u32) -> Self {
        let delay = Duration::from_secs(retry_after_seconds.into()).min(MAX_RETRY_AFTER);
        Self::Status { code, message, retry_after: Some(delay).filter(|d| !d.is_zero()) }
    }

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

impl From<Status> for Failure {
    fn from(Status { code, message, details, .. }: Status) -> Self {
        let seconds = details.map_or(0, |details| details.retry_after_seconds);
        Self::status(code, message, seconds)
    }
}

pub(crate) struct Api {
    config: kube::Config,
    client: Mutex<(kube::Client, Instant)>,
    /// Set when the client's pooled connections may be silently dead, or its credentials old.
    needs_rebuild: AtomicBool,
}

impl Api {
    pub fn new(mut config: kube::Config) -> Result<Self, kube::Error> {
        // kube would otherwise retry for minutes, during which subscribers would look live.
        config.default_retry = false;
        config.disable_compression = true;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        let agent = concat!("watchgate/", env!("CARGO_PKG_VERSION"));
        config.headers.push((header::USER_AGENT, HeaderValue::from_static(agent)));
        let client = Mutex::new((config.clone().try_into()?, Instant::now()));
        Ok(Self { config, client, needs_rebuild: AtomicBool::new(false) })
    }

    pub fn get(path: &str) -> http::request::Builder {
        Request::get(path).header(header::ACCEPT, "application/json")
    }

    /// Sends a request and waits for the head of a successful response.
    pub async fn open(
        &self,
        request: http::Result<Request<Body>>,
        timeout: Duration,
    ) -> Result<Response<Body>, Failure> {
        let request = request.map_err(|error| Failure::Transport(error.to_string()))?;
        let response = time::timeout(timeout, async { self.client().await.send(request).await })
            .await
            .map_err(|_| self.timed_out())?
            .map_err(|error| Failure::Transport(root_cause(&error)))?;
        if response.status().is_success() || response.status() == StatusCode::NOT_MODIFIED {
            return Ok(response);
        }
        if response.status() == StatusCode::UNAUTHORIZED {
            self.needs_rebuild.store(true, Ordering::Relaxed);
        }
        let (head, body) = response.into_parts();
        let body = self.read_all(body, CONNECT_TIMEOUT, 1 << 20).await.unwrap_or_default();
        let Status { message, details, .. } = serde_json::from_slice(&body).unwrap_or_default();
        let reason = head.status.canonical_reason().unwrap_or_default();
        let message = if message.is_empty() { reason.into() } else { message };
        let header =
            head.headers.get(header::RETRY_AFTER).and_then(|v| v.to_str().ok()?.parse().ok());
        let seconds = header.or(details.map(|d| d.retry_after_seconds)).unwrap_or(0);
        Err(Failure::status(head.status.as_u16(), message, seconds))
    }

    /// A starting apiserver answers before it knows its CRDs and RBAC rules.
    pub async fn is_ready(&self, timeout: Duration) -> Result<bool, Failure> {
        match self.open(Request::get("/readyz").body(Body::empty()), timeout).await {
            Ok(response) => {
                self.read_all(response.into_body(), timeout, 1 << 20).await.map(|_| true)
            }
            Err(Failure::Status { code, retry_after: None, .. }) => Ok(code < 500),
            Err(failure) => Err(failure),
        }
    }

    /// The next chunk of a body, or `None` at its end.
    pub async fn read(&self, body: &mut Body, deadline: Instant) -> Result<Option<Bytes>, Failure> {
        match timeout_at(deadline, body.frame()).await.map_err(|_| self.timed_out())? {
            Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
            Some(Err(error)) => Err(Failure::Transport(root_cause(&error))),
            None => Ok(None),
        }
    }

    /// A whole body, which may be silent for `timeout` at a time.
    pub async fn read_all(
        &self,
        mut body: Body,
        timeout: Duration,
        max_bytes: usize,
    ) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.read(&mut body, Instant::now() + timeout).await? {
            if bytes.len() + chunk.len() > max_bytes {
                return Err(Failure::TooLong(max_bytes));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    fn timed_out(&self) -> Failure {
        self.needs_rebuild.store(true, Ordering::Relaxed);
        Failure::Timeout
    }

    async fn client(&self) -> kube::Client {
        let mut current = self.client.lock().await;
        if current.1.elapsed() >= MIN_CLIENT_LIFE
            && self.needs_rebuild.swap(false, Ordering::Relaxed)
        {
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
