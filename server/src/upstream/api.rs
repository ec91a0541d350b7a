//! HTTP requests to the apiserver, each with a deadline.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::{
    client::Body,
    core::{Status, response::StatusDetails},
};
use tokio::time::{self, Instant, timeout_at};
use tower::BoxError;

use super::transport::Transport;
use crate::{
    error::{Error, Reason, root_cause},
    metrics::Metrics,
    model::{self, Encoding, protobuf},
};

const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const ERROR_BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// The checks of `/readyz` that fail only until the apiserver has started.
const STARTUP_CHECKS: [&str; 3] = ["poststarthook/", "informer-sync", "autoregister-completion"];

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
    #[error("the cache differs from the apiserver's list")]
    OutOfStep,
    #[error("the apiserver is not ready")]
    NotReady,
    #[error("an authenticator or authorizer of the apiserver failed: {0}")]
    NoVerdict(String),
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

    fn of_response(head: &http::response::Parts, body: &[u8]) -> Self {
        let Status { message, details, .. } = match Encoding::of_response(&head.headers) {
            Encoding::Json => serde_json::from_slice(body).unwrap_or_default(),
            Encoding::Protobuf => protobuf_status(protobuf::unwrap(body)),
        };
        let reason = head.status.canonical_reason().unwrap_or_default();
        let message = if message.is_empty() { reason.into() } else { message };
        let header =
            head.headers.get(header::RETRY_AFTER).and_then(|v| v.to_str().ok()?.parse().ok());
        let seconds = header.or(details.map(|d| d.retry_after_seconds)).unwrap_or(0);
        Self::status(head.status.as_u16(), message, seconds)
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

/// The numbers are those of `Status` and `StatusDetails`.
pub(super) fn protobuf_status(status: &[u8]) -> Status {
    let number = |path| protobuf::number_at(status, path).unwrap_or(0);
    let (name, group, kind, uid, causes) = Default::default();
    let retry_after_seconds = number(&[5, 5]).try_into().unwrap_or(0);
    Status {
        message: protobuf::text_at(status, &[3]).into(),
        code: number(&[6]).try_into().unwrap_or(0),
        details: Some(StatusDetails { name, group, kind, uid, causes, retry_after_seconds }),
        ..Status::default()
    }
}

pub(crate) struct Api {
    transport: Transport,
    /// Whether `/readyz` has ever let the gateway in.
    may_read_readyz: AtomicBool,
    uses_http2: AtomicBool,
}

impl Api {
    /// Runs the credential plugin, if there is one, but does not connect yet.
    pub async fn new(mut config: kube::Config, metrics: Arc<Metrics>) -> Result<Self, BoxError> {
        let agent = concat!("watchgate/", env!("CARGO_PKG_VERSION"));
        config.headers.push((header::USER_AGENT, HeaderValue::from_static(agent)));
        Ok(Self {
            transport: Transport::new(config, metrics).await?,
            may_read_readyz: false.into(),
            uses_http2: false.into(),
        })
    }

    /// Whether the latest response came over HTTP/2, whose pings show a dead connection.
    pub fn uses_http2(&self) -> bool {
        self.uses_http2.load(Ordering::Relaxed)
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
        let response = self.send(request, timeout).await?;
        self.uses_http2.store(response.version() == http::Version::HTTP_2, Ordering::Relaxed);
        if response.status().is_success() || response.status() == StatusCode::NOT_MODIFIED {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = self.read_all(body, ERROR_BODY_TIMEOUT, 1 << 20).await.unwrap_or_default();
        Err(Failure::of_response(&head, &body))
    }

    /// Fails only if there is no connection, or the credentials are rejected.
    pub async fn check_connection(&self) -> Result<(), Failure> {
        match self.open(Self::get("/version").body(Body::empty()), CHECK_TIMEOUT).await {
            Err(error @ (Failure::Transport(_) | Failure::Status { code: 401, .. })) => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether the apiserver has finished starting. Before that it serves requests without knowing
    /// its CRDs and RBAC rules. Later trouble, such as a shutdown delay, does not change those.
    pub async fn is_ready(&self, timeout: Duration) -> Result<bool, Failure> {
        let request = Request::get("/readyz").body(Body::empty());
        let (head, body) = self.send(request, timeout).await?.into_parts();
        let body = self.read_all(body, timeout, 1 << 20).await?;
        if head.status.is_success() {
            self.may_read_readyz.store(true, Ordering::Relaxed);
            return Ok(true);
        }
        match Failure::of_response(&head, &body) {
            failure if failure.retry_after().is_some() => Err(failure),
            // RBAC guards this path too, so losing access to it is a sign of a restart.
            Failure::Status { code: 403, .. } => Ok(!self.may_read_readyz.load(Ordering::Relaxed)),
            Failure::Status { code: ..500, .. } => Ok(true),
            _ => Ok(has_started(&String::from_utf8_lossy(&body))),
        }
    }

    async fn send(
        &self,
        request: http::Result<Request<Body>>,
        timeout: Duration,
    ) -> Result<Response<Body>, Failure> {
        let request = request.map_err(|error| Failure::Transport(error.to_string()))?;
        let sent = time::timeout(timeout, self.transport.send(request)).await;
        sent.map_err(|_| Failure::Timeout)?.map_err(|error| Failure::Transport(root_cause(&*error)))
    }

    /// The next chunk of a body, or `None` at its end.
    pub async fn read(&self, body: &mut Body, deadline: Instant) -> Result<Option<Bytes>, Failure> {
        match timeout_at(deadline, body.frame()).await.map_err(|_| Failure::Timeout)? {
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
}

/// Reads the report of a `/readyz` that failed, which has a line such as `[-]etcd failed` per check.
fn has_started(report: &str) -> bool {
    let mut failed = report.lines().filter_map(|line| line.strip_prefix("[-]")).peekable();
    let is_startup = |check: &str| STARTUP_CHECKS.iter().any(|name| check.starts_with(name));
    failed.peek().is_some() && !failed.any(is_startup)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_checks_of_a_starting_apiserver_make_it_not_ready() {
        assert!(has_started("[+]informer-sync ok\n[-]shutdown failed: reason withheld\n"));
        assert!(has_started("[-]etcd failed: reason withheld\n[-]kms-providers failed\n"));
        assert!(!has_started("[-]etcd failed\n[-]poststarthook/rbac/bootstrap-roles failed\n"));
        assert!(!has_started("Bad Gateway"));
    }
}
