//! What every call goes through: on the way in, limits, authentication and routing; on the way out,
//! whatever ends a stream from outside, such as a shutdown.

use std::{
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use http::{HeaderMap, Request, Response, header};
use http_body::Frame;
use opentelemetry::propagation::Extractor;
use strum::VariantArray;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use watchgate_proto::v1::{admin_service_server, watch_service_server};

use super::{framed, watch_service};
use crate::{
    auth::{Caller, Credentials},
    error::{Error, Reason},
    service::{Call, Gateway, Peer, Rpc},
};

const MAX_HEALTH_CHECKS: usize = 32;
/// Lets a health watch send NOT_SERVING before a shutdown ends it.
const HEALTH_LINGER: Duration = Duration::from_millis(100);

pub(super) struct Router {
    pub gateway: Arc<Gateway>,
    /// Every service but `WatchService`.
    pub generated: Routes,
    pub max_stream_age: Option<Duration>,
    /// Streams end with `DRAINING` once this is cancelled.
    pub draining: CancellationToken,
}

impl Router {
    pub async fn handle(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let peer: Arc<Peer> = request.extensions().get().cloned().unwrap_or_default();
        if peer.is_over_limit {
            peer.go_away.cancel();
        }
        if request.uri().path().starts_with("/grpc.health.v1.Health/") {
            return self.health_check(request, &peer).await;
        }
        let rpc = rpc(request.uri().path());
        let span = set_up_span(rpc, request.headers());
        let called =
            self.draining.run_until_cancelled(self.call(request, rpc, peer).instrument(span));
        called.await.unwrap_or_else(|| Err(shutting_down())).unwrap_or_else(|error| {
            self.gateway.metrics.refusals(error.reason).inc();
            Status::from(error).into_http()
        })
    }

    /// These need no credentials, so each connection gets only a few.
    async fn health_check(&self, request: Request<Body>, peer: &Peer) -> Response<Body> {
        let permit = peer.health_checks.clone();
        if Arc::strong_count(&permit) > MAX_HEALTH_CHECKS + 1 {
            return Status::resource_exhausted("too many health checks on one connection")
                .into_http();
        }
        let Ok(response) = self.generated.clone().oneshot(request).await;
        let draining = self.draining.clone();
        let end = async move {
            draining.cancelled().await;
            sleep(HEALTH_LINGER).await;
            drop(permit);
            shutting_down().into()
        };
        interruptible(response, end.boxed(), Span::none())
    }

    async fn call(
        &self,
        mut request: Request<Body>,
        rpc: Rpc,
        peer: Arc<Peer>,
    ) -> Result<Response<Body>, Error> {
        let authorization = request.headers_mut().remove(header::AUTHORIZATION);
        let authorization = authorization.as_ref().map(|value| value.as_bytes());
        let credentials = Credentials::new(authorization, peer.certificate.clone());
        let call = Call::open(self.gateway.clone(), rpc, peer, credentials).await?;
        call.peer.is_authenticated.store(true, Ordering::Relaxed);
        Span::current().record("user", call.user.as_str());

        // A token of its own, so that polling it does not contend with other streams.
        let mut end =
            interruption(call.clone(), self.max_stream_age, self.draining.child_token()).boxed();
        let response = tokio::select! {
            response = self.route(request, call) => response,
            status = &mut end => status.into_http(),
        };
        Ok(interruptible(response, end, Span::current()))
    }

    async fn route(&self, mut request: Request<Body>, call: Arc<Call>) -> Response<Body> {
        if request.uri().path().split('/').nth(1) == Some(watch_service_server::SERVICE_NAME) {
            return watch_service::handle(call, request.into_body()).await;
        }
        request.extensions_mut().insert(call);
        let Ok(response) = self.generated.clone().oneshot(request).await;
        response
    }
}

fn rpc(path: &str) -> Rpc {
    let service = |rpc| match rpc {
        Rpc::GetStatus | Rpc::ListReferences => admin_service_server::SERVICE_NAME,
        _ => watch_service_server::SERVICE_NAME,
    };
    let called = path.strip_prefix('/').and_then(|path| path.split_once('/'));
    let is_called = |rpc: &Rpc| called == Some((service(*rpc), rpc.as_str()));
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

/// Completes when a stream must end, whatever it is doing. It also keeps the call open, and so
/// counted against the limits, for as long as the response lasts.
async fn interruption(
    call: Arc<Call>,
    max_age: Option<Duration>,
    draining: CancellationToken,
) -> Status {
    let aged = max_age.map(|age| sleep(age.mul_f64(0.75 + fastrand::f64() / 4.0)));
    let error = tokio::select! {
        () = draining.cancelled() => shutting_down(),
        Some(error) = OptionFuture::from(call.caller.as_ref().map(Caller::revoked)) => error,
        Some(()) = OptionFuture::from(aged) => too_old(&call),
    };
    call.record(error).into()
}

fn too_old(call: &Call) -> Error {
    call.peer.go_away.cancel();
    Error::new(
        Reason::Draining,
        "the stream has reached --max-stream-age; reconnect with your cursor",
    )
}

fn shutting_down() -> Error {
    Error::new(Reason::Draining, "the gateway is shutting down; reconnect with your cursor")
}

/// Cuts the response short with the status of `end`, once that completes.
fn interruptible(
    response: Response<Body>,
    end: BoxFuture<'static, Status>,
    set_up: Span,
) -> Response<Body> {
    match response.headers().contains_key(Status::GRPC_STATUS) {
        true => response,
        false => response.map(|body| Body::new(Interruptible { open: Some((body, end)), set_up })),
    }
}

struct Interruptible {
    open: Option<(Body, BoxFuture<'static, Status>)>,
    /// The call's span, until its first message.
    set_up: Span,
}

impl http_body::Body for Interruptible {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { open, set_up } = &mut *self;
        let Some((body, end)) = open else { return Poll::Ready(None) };
        if let Poll::Ready(status) = end.poll_unpin(cx) {
            *open = None;
            return Poll::Ready(Some(Ok(framed::trailers(&status))));
        }
        let frame = std::task::ready!(set_up.in_scope(|| Pin::new(body).poll_frame(cx)));
        *set_up = Span::none();
        Poll::Ready(frame)
    }
}
