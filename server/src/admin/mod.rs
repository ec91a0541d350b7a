//! The HTTP port for probes and Prometheus. It reveals counts and kinds, and nothing of objects.

mod gauges;

use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::{encoding::text, registry::Registry};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{grpc::Health, net::Listener, service::Gateway};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const NOT_READY: &str = "waiting for the apiserver or --warm kinds, or draining";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

struct Admin {
    health: Health,
    /// Locked, so that scrapes take one thread at most.
    registry: Arc<Mutex<Registry>>,
}

/// Never returns.
pub(crate) async fn serve(
    listener: Listener,
    gateway: Arc<Gateway>,
    health: Health,
    max_connections: usize,
) {
    let mut registry = Registry::with_prefix("watchgate");
    gateway.metrics.register(&mut registry);
    registry.register_collector(Box::new(gauges::Gauges(gateway)));
    let admin = Arc::new(Admin { health, registry: Arc::new(Mutex::new(registry)) });
    let mut connections = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(REQUEST_TIMEOUT / 100).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        // The oldest gives way, so that idle connections cannot fail a probe.
        if connections.len() >= max_connections
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            oldest.await.ok();
        }
        let admin = admin.clone();
        let service = service_fn(move |request| admin.clone().answer(request));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        let task = tokio::spawn(timeout(REQUEST_TIMEOUT, connection));
        connections.push_back(AbortOnDropHandle::new(task));
    }
}

impl Admin {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<String>, Infallible> {
        Ok(match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                plain(StatusCode::METHOD_NOT_ALLOWED, "use GET")
            }
            "/healthz" => plain(StatusCode::OK, "ok"),
            "/readyz" if self.health.is_serving() => plain(StatusCode::OK, "ok"),
            "/readyz" => plain(StatusCode::SERVICE_UNAVAILABLE, NOT_READY),
            "/metrics" => self.metrics().await.unwrap_or_else(|| {
                plain(StatusCode::INTERNAL_SERVER_ERROR, "cannot encode the metrics")
            }),
            _ => plain(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics"),
        })
    }

    async fn metrics(&self) -> Option<Response<String>> {
        let registry = self.registry.clone().lock_owned().await;
        let encode = move || {
            let mut body = String::new();
            text::encode(&mut body, &registry).map(|()| body)
        };
        let mut response = Response::new(tokio::task::spawn_blocking(encode).await.ok()?.ok()?);
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
        Some(response)
    }
}

fn plain(status: StatusCode, text: &str) -> Response<String> {
    let mut response = Response::new(format!("{text}\n"));
    *response.status_mut() = status;
    response
}
