//! What every call goes through: limits, authentication and routing, and whatever ends a stream
//! from outside, such as a shutdown.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use http_body::Frame;
use http_body_util::StreamBody;
use opentelemetry::propagation::Extractor;
use strum::VariantArray;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use watchgate_proto::v1::{admin_service_server, watch_service_server};

use super::{
    framed::Message,
    head::{ACCEPT_ENCODING, Head},
    inbound::{Inbound, Payload},
    methods,
    outbound::respond,
};
use crate::{
    auth::Credentials,
    error::{Error, Reason},
    quota::{Limit, Quota, limit},
    service::{Call, Gateway, Peer, Rpc, shutting_down},
};

const MAX_HEALTH_CHECKS: usize = 32;
/// Lets a health watch send NOT_SERVING before a shutdown ends it.
const HEALTH_LINGER: Duration = Duration::from_millis(100);
/// The limit for health and reflection, whose requests hold one name.
const SMALL_REQUEST: Limit = Limit { max: 4096, unit: "bytes", field: "" };

pub(super) struct Router {
    pub gateway: Arc<Gateway>,
    /// Health and reflection.
    pub generated: Routes,
    pub max_stream_age: Option<Duration>,
    /// Streams end with `DRAINING` once this is cancelled.
    pub draining: CancellationToken,
}

impl Router {
    pub async fn handle(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let peer: Arc<Peer> = request.extensions().get().cloned().unwrap_or_default();
        let is_health_check = request.uri().path().starts_with("/grpc.health.v1.Health/");
        let rpc = rpc(request.uri().path());
        let span = if is_health_check { Span::none() } else { set_up_span(rpc, request.headers()) };
        let (parts, body) = request.into_parts();
        let mut response = match Head::parse(parts) {
            Err(response) => *response,
            Ok(head) if is_health_check => self.health_check(head, body, &peer).await,
            Ok(head) => self.call(head, body, rpc, peer).instrument(span).await,
        };
        response.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        response
    }

    /// These need no credentials, so each connection gets only a few. They share no quota, so that
    /// no caller can fail them.
    async fn health_check(&self, head: Head, body: Body, peer: &Peer) -> Response<Body> {
        let permit = peer.health_checks.clone();
        if Arc::strong_count(&permit) > MAX_HEALTH_CHECKS + 1 {
            return Status::resource_exhausted("too many health checks on one connection")
                .into_http();
        }
        let (Head { uri, gzip, deadline, .. }, draining) = (head, self.draining.clone());
        let end = async move {
            let _permit = permit;
            let drained = async {
                draining.cancelled().await;
                sleep(HEALTH_LINGER).await;
            };
            Some(tokio::select! {
                () = drained => shutting_down().into(),
                status = expiry(deadline) => status,
            })
        };
        let quota = Quota::new(Limit { max: 4 * SMALL_REQUEST.max, ..SMALL_REQUEST });
        respond(self.call_generated(uri, body, gzip, quota.clone()), end, quota).await
    }

    async fn call(&self, head: Head, body: Body, rpc: Rpc, peer: Arc<Peer>) -> Response<Body> {
        let Head { uri, authorization, gzip, deadline } = head;
        let header_bytes = uri.path_and_query().map_or(0, |path| path.as_str().len())
            + authorization.as_ref().map_or(0, HeaderValue::len);
        let authorization = authorization.as_ref().map(HeaderValue::as_bytes);
        let credentials = Credentials::new(authorization, peer.certificate.get().cloned());
        let opened = tokio::select! {
            biased;
            () = self.draining.cancelled() => Err(shutting_down()),
            status = expiry(deadline) => return status.into_http(),
            opened = Call::open(self.gateway.clone(), rpc, peer, credentials, header_bytes) => opened,
        };
        let call = match opened {
            Ok(call) => call,
            Err(error) => {
                self.gateway.metrics.refusals(error.reason).inc();
                return Status::from(error).into_http();
            }
        };
        Span::current().record("user", call.user.as_str());

        // A token of its own, so that polling it does not contend with other streams.
        let draining = self.draining.child_token();
        let end = interruption(call.clone(), self.max_stream_age, deadline, draining);
        let (quota, limits) = (call.quota.clone(), &self.gateway.limits);
        if rpc == Rpc::Other {
            return respond(self.call_generated(uri, body, gzip, quota.clone()), end, quota).await;
        }
        let inbound =
            Inbound::new(body, gzip, quota.clone(), limit!(limits.request_bytes, "bytes"));
        respond(methods::handle(call, inbound), end, quota).await
    }

    /// tonic gets whole, decompressed messages, so that its services take the same requests as ours.
    async fn call_generated(
        &self,
        uri: Uri,
        body: Body,
        gzip: bool,
        quota: Arc<Quota>,
    ) -> Response<Body> {
        let reframe = |Payload { bytes, .. }| {
            Ok(Frame::data(Message::build(bytes.len(), |out| out.extend(bytes)).into_bytes()))
        };
        let explain = |error: Error| match (error.reason, error.retry_after) {
            (Reason::LimitExceeded, None) => Status::out_of_range("the request is over 4096 bytes"),
            _ => error.into(),
        };
        let frames = Inbound::new(body, gzip, quota, SMALL_REQUEST).stream(reframe);
        let mut request = Request::new(Body::new(StreamBody::new(frames.map_err(explain))));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri);
        let Ok(response) = self.generated.clone().oneshot(request).await;
        response
    }
}

fn rpc(path: &str) -> Rpc {
    let service = |rpc| match rpc {
        Rpc::GetStatus | Rpc::ListSubscribers | Rpc::ListReferences | Rpc::GetCluster => {
            admin_service_server::SERVICE_NAME
        }
        _ => watch_service_server::SERVICE_NAME,
    };
    let called = path.strip_prefix('/').and_then(|path| path.split_once('/'));
    let is_called = |rpc: &Rpc| !rpc.is_rest() && called == Some((service(*rpc), rpc.as_str()));
    Rpc::VARIANTS.iter().copied().find(is_called).unwrap_or(Rpc::Other)
}

/// A span for the call's set-up. It continues the caller's trace, if the program has installed a propagator.
fn set_up_span(rpc: Rpc, headers: &HeaderMap) -> Span {
    struct Headers<'a>(&'a HeaderMap);

    impl Extractor for Headers<'_> {
        fn get(&self, key: &str) -> Option<&str> {
            self.0.get(key)?.to_str().ok()
        }

        fn keys(&self) -> Vec<&str> {
            self.0.keys().map(|key| key.as_str()).collect()
        }
    }

    let (name, user) = (rpc.as_str(), tracing::field::Empty);
    let span =
        tracing::info_span!(parent: None, "rpc", otel.name = name, otel.kind = "server", user);
    span.set_parent(opentelemetry::global::get_text_map_propagator(|propagator| {
        propagator.extract(&Headers(headers))
    }))
    .ok();
    span
}

/// See [`Call::interruption`]. This also keeps the call open, and so counted against the limits,
/// for as long as the response lasts.
async fn interruption(
    call: Arc<Call>,
    max_age: Option<Duration>,
    deadline: Option<Instant>,
    draining: CancellationToken,
) -> Option<Status> {
    tokio::select! {
        error = call.interruption(max_age, &draining) => error.map(Status::from),
        status = expiry(deadline) => Some(status),
    }
}

async fn expiry(deadline: Option<Instant>) -> Status {
    match deadline {
        // Boxed, so that a stream without a deadline does not carry a timer's size.
        Some(deadline) => Box::pin(sleep_until(deadline)).await,
        None => std::future::pending().await,
    }
    Status::deadline_exceeded("the call has reached its grpc-timeout")
}
