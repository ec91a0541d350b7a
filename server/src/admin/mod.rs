//! The HTTP port for probes and Prometheus. It reveals counts and kinds, and nothing of objects.

mod gauges;

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::{encoding::text, registry::Registry};
use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{grpc::Health, net::Listener, service::Gateway};

const MAX_CONNECTIONS: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const NOT_READY: &str = "waiting for the apiserver or --warm kinds, or draining";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

struct Admin {
    health: Health,
    /// Locked, so that scrapes take one thread at most.
    registry: Arc<Mutex<Registry>>,
}

/// Never returns.
pub(crate) async fn serve(listener: Listener, gateway: Arc<Gateway>, health: Health) {
    let mut registry = Registry::with_prefix("watchgate");
    gateway.metrics.register(&mut registry);
    registry.register_collector(Box::new(gauges::Gauges(gateway)));
    let admin = Arc::new(Admin { health, registry: Arc::new(Mutex::new(registry)) });
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(REQUEST_TIMEOUT / 100).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            // Idle connections must not be able to fail a probe.
            connections.shutdown().await;
        }
        let admin = admin.clone();
        let service = service_fn(move |request| admin.clone().answer(request));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        connections.spawn(timeout(REQUEST_TIMEOUT, connection));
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
