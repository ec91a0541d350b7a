//! An HTTP proxy in front of the real apiserver. It records requests, and answers those that a test
//! picks with what the apiserver cannot be made to do on cue.

use std::sync::Arc;

use http::{Request, Response, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet, time::Instant};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Api, Cluster};

pub enum Action {
    Forward,
    ForwardAfter(CancellationToken),
    /// Answer with this status code.
    Fail(u16),
    /// Answer 429 with this `Retry-After`.
    Throttle(u64),
    /// Close the connection without an answer.
    Drop,
    /// Pass on only the first half of the apiserver's answer.
    Truncate,
}

type Rule = Box<dyn FnMut(&str) -> Action + Send>;

struct Shared {
    api: Api,
    rule: Mutex<Rule>,
    requests: Mutex<Vec<(Instant, String)>>,
}

pub struct Proxy {
    /// For a gateway that should go through this proxy.
    pub kubeconfig: String,
    pub port: u16,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(cluster: &Cluster) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let rule = Mutex::new(Box::new(|_: &str| Action::Forward) as Rule);
        let shared = Arc::new(Shared { api: cluster.api(), rule, requests: Mutex::default() });
        Self {
            kubeconfig: cluster.kubeconfig_with(&format!("http://{address}"), json!({}), ""),
            port: address.port(),
            _task: AbortOnDropHandle::new(tokio::spawn(accept(listener, shared.clone()))),
            shared,
        }
    }

    /// Decides by each request's path and query.
    pub fn set(&self, rule: impl FnMut(&str) -> Action + Send + 'static) {
        *self.shared.rule.lock() = Box::new(rule);
    }

    /// When each request came whose path and query hold this text.
    pub fn requests(&self, text: &str) -> Vec<Instant> {
        let requests = self.shared.requests.lock();
        requests.iter().filter(|(_, uri)| uri.contains(text)).map(|(at, _)| *at).collect()
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        let shared = shared.clone();
        let service = service_fn(move |request| answer(request, shared.clone()));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer(request: Request<Incoming>, shared: Arc<Shared>) -> anyhow::Result<Response<Body>> {
    let uri = request.uri().to_string();
    let action = (shared.rule.lock())(&uri);
    shared.requests.lock().push((Instant::now(), uri));
    let truncate = matches!(action, Action::Truncate);
    match action {
        Action::Forward | Action::Truncate => {}
        Action::ForwardAfter(gate) => gate.cancelled().await,
        Action::Fail(code) => return Ok(Response::builder().status(code).body(Body::empty())?),
        Action::Throttle(seconds) => {
            return Ok(Response::builder()
                .status(429)
                .header(header::RETRY_AFTER, seconds)
                .body(Body::empty())?);
        }
        Action::Drop => anyhow::bail!("dropped"),
    }
    let (mut head, body) = request.into_parts();
    head.headers.remove(header::HOST);
    let body = Body::from(body.collect().await?.to_bytes());
    let response = shared.api.0.send(Request::from_parts(head, body)).await?;
    if !truncate {
        return Ok(response);
    }
    let whole = response.into_body().collect_bytes().await?;
    Ok(Response::new(Body::from(whole.slice(..whole.len() / 2))))
}
