//! The tower layer that every call passes: limits and, but for health checks, authentication on the
//! way in, and on the way out whatever ends a stream from outside.

use std::{
    convert::Infallible,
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
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body};
use tower::{Layer, Service, ServiceExt};
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::framed;
use crate::{
    auth::Credentials,
    error::{Error, Reason},
    net::Peer,
    session::{Call, Gateway, Rpc},
};

const MOST_HEALTH_CHECKS: usize = 32;
/// Lets a health watch send NOT_SERVING before a shutdown ends it.
const HEALTH_LINGER: Duration = Duration::from_millis(100);

pub(crate) struct GateLayer {
    pub gateway: Arc<Gateway>,
    pub max_stream_age: Option<Duration>,
    /// Streams end with `DRAINING` once this is cancelled.
    pub draining: CancellationToken,
}

impl<S> Layer<S> for GateLayer {
    type Service = Gate<S>;

    fn layer(&self, inner: S) -> Gate<S> {
        Gate {
            inner,
            gateway: self.gateway.clone(),
            max_stream_age: self.max_stream_age,
            draining: self.draining.clone(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Gate<S> {
    inner: S,
    gateway: Arc<Gateway>,
    max_stream_age: Option<Duration>,
    draining: CancellationToken,
}

impl<S> Service<Request<Body>> for Gate<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let peer: Arc<Peer> = request.extensions().get().cloned().unwrap_or_default();
        if peer.is_surplus {
            peer.retire.cancel();
        }
        if request.uri().path().starts_with("/grpc.health.v1.Health/") {
            return self.clone().pass_health_check(request, peer).map(Ok).boxed();
        }
        let rpc = Rpc::of_path(request.uri().path());
        let span = set_up_span(rpc, request.headers());
        let (gateway, draining) = (self.gateway.clone(), self.draining.clone());
        let passing = self.clone().pass(request, rpc, peer).instrument(span);
        Box::pin(async move {
            let passed =
                draining.run_until_cancelled(passing).await.unwrap_or_else(|| Err(shutting_down()));
            Ok(passed.unwrap_or_else(|error| {
                gateway.metrics.count_refusal(error.reason);
                Status::from(error).into_http()
            }))
        })
    }
}

impl<S> Gate<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
{
    /// Anyone may make these, so each connection gets only a few.
    async fn pass_health_check(self, request: Request<Body>, peer: Arc<Peer>) -> Response<Body> {
        let turn = peer.health_checks.clone();
        if Arc::strong_count(&turn) > MOST_HEALTH_CHECKS + 1 {
            return Status::resource_exhausted("too many health checks on one connection")
                .into_http();
        }
        let Ok(response) = self.inner.oneshot(request).await;
        if response.headers().contains_key(Status::GRPC_STATUS) {
            return response;
        }
        let ending =
            self.draining.cancelled_owned().then(|()| tokio::time::sleep(HEALTH_LINGER)).map(
                move |()| {
                    drop(turn);
                    shutting_down().into()
                },
            );
        response.map(|body| {
            Body::new(Gated { open: Some((body, ending.boxed())), set_up: Span::none() })
        })
    }

    async fn pass(
        self,
        mut request: Request<Body>,
        rpc: Rpc,
        peer: Arc<Peer>,
    ) -> Result<Response<Body>, Error> {
        let authorization = request.headers_mut().remove(header::AUTHORIZATION);
        let credentials = Credentials::new(
            authorization.as_ref().map(|value| value.as_bytes()),
            peer.certificate.clone(),
        );
        let call = Call::open(self.gateway, rpc, peer.clone(), credentials).await?;
        peer.is_welcome.store(true, Ordering::Relaxed);
        Span::current().record("user", call.user.as_str());
        request.extensions_mut().insert(call.clone());

        // A token of its own, so that polling it does not contend with other streams.
        let mut ending = ending(call, self.max_stream_age, self.draining.child_token()).boxed();
        let Ok(response) = tokio::select! {
            response = self.inner.oneshot(request) => response,
            status = &mut ending => Ok(status.into_http()),
        };
        if response.headers().contains_key(Status::GRPC_STATUS) {
            return Ok(response);
        }
        Ok(response
            .map(|body| Body::new(Gated { open: Some((body, ending)), set_up: Span::current() })))
    }
}

/// It continues the caller's trace, if the program has installed a propagator.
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

    let span = tracing::info_span!(parent: None, "rpc", otel.name = rpc.as_str(), otel.kind = "server", user = tracing::field::Empty);
    span.set_parent(opentelemetry::global::get_text_map_propagator(|propagator| {
        propagator.extract(&Headers(headers))
    }))
    .ok();
    span
}

/// Holds the call, and so its place within the limits, for as long as the response lasts.
async fn ending(call: Arc<Call>, max_age: Option<Duration>, draining: CancellationToken) -> Status {
    let aged = max_age.map(|age| tokio::time::sleep(age.mul_f64(0.75 + fastrand::f64() / 4.0)));
    let error = tokio::select! {
        () = draining.cancelled() => shutting_down(),
        error = call.caller.until_unknown() => error,
        Some(()) = OptionFuture::from(aged) => {
            call.peer.retire.cancel();
            Error::new(Reason::Draining, "the stream has reached --max-stream-age; reconnect with your cursor")
        }
    };
    call.refuse(error).into()
}

fn shutting_down() -> Error {
    Error::new(Reason::Draining, "the gateway is shutting down; reconnect with your cursor")
}

struct Gated {
    open: Option<(Body, BoxFuture<'static, Status>)>,
    /// The call's span, until its first message.
    set_up: Span,
}

impl http_body::Body for Gated {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { open, set_up } = &mut *self;
        let Some((body, ending)) = open else { return Poll::Ready(None) };
        if let Poll::Ready(status) = ending.poll_unpin(cx) {
            *open = None;
            return Poll::Ready(Some(Ok(framed::trailers(&status))));
        }
        let frame = std::task::ready!(set_up.in_scope(|| Pin::new(body).poll_frame(cx)));
        *set_up = Span::none();
        Poll::Ready(frame)
    }
}
