//! An HTTP proxy in front of the real apiserver. It records requests, and answers those that a test
//! picks with what the apiserver cannot be made to do on cue.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response, header};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    Api, Cluster, Identity,
    http_server::{HttpServer, ResponseBody, response},
};

pub enum Action {
    Forward,
    ForwardAfter(CancellationToken),
    /// Forward after this long.
    Delay(Duration),
    /// Forward, but hold the response's headers until its body starts or ends.
    HoldHeaders,
    /// Answer with this status code.
    Fail(u16),
    /// Answer 429 with this `Retry-After`.
    Throttle(u64),
    /// Close the connection, or on HTTP/2 reset the stream, without an answer.
    Drop,
    /// Pass on only the first half of the apiserver's answer.
    Truncate,
}

type Rule = Box<dyn FnMut(&str) -> Action + Send>;

struct Shared {
    api: Api,
    rule: Mutex<Rule>,
    rewrite: Mutex<fn(&str) -> String>,
    requests: Mutex<Vec<Arc<Record>>>,
}

struct Record {
    at: Instant,
    path: String,
    response_bytes: AtomicUsize,
}

pub struct Proxy {
    /// For a gateway that should go through this proxy.
    pub kubeconfig: String,
    pub port: u16,
    shared: Arc<Shared>,
    server: HttpServer,
}

impl Proxy {
    /// Speaks plain HTTP/1.1.
    pub async fn to(cluster: &Cluster) -> Self {
        Self::start(cluster, None, 1).await
    }

    /// Speaks TLS and HTTP/2, as the apiserver does, with a certificate of the cluster's CA.
    pub async fn http2_to(cluster: &Cluster) -> Self {
        Self::http2_with_max_streams(cluster, 100).await
    }

    pub async fn http2_with_max_streams(cluster: &Cluster, max_streams: u32) -> Self {
        Self::start(cluster, Some(cluster.authority.server()), max_streams).await
    }

    async fn start(cluster: &Cluster, identity: Option<Identity>, max_streams: u32) -> Self {
        let rule = Mutex::new(Box::new(|_: &str| Action::Forward) as Rule);
        let shared = Arc::new(Shared {
            api: cluster.api(),
            rule,
            rewrite: Mutex::new(str::to_owned),
            requests: Mutex::default(),
        });
        let state = shared.clone();
        let server =
            HttpServer::start(identity, max_streams, move |request| answer(request, state.clone()))
                .await;
        let kubeconfig = cluster.kubeconfig_with(&server.url, json!({}), "");
        Self { kubeconfig, port: server.port, shared, server }
    }

    /// Decides by each request's path and query.
    pub fn set(&self, rule: impl FnMut(&str) -> Action + Send + 'static) {
        *self.shared.rule.lock() = Box::new(rule);
    }

    /// Changes each request's path and query on its way to the apiserver.
    pub fn rewrite(&self, rewrite: fn(&str) -> String) {
        *self.shared.rewrite.lock() = rewrite;
    }

    /// When each request came whose path and query hold this text.
    pub fn requests(&self, text: &str) -> Vec<Instant> {
        self.records(text).iter().map(|record| record.at).collect()
    }

    /// The body bytes forwarded so far in answer to those requests.
    pub fn bytes(&self, text: &str) -> usize {
        self.records(text).iter().map(|record| record.response_bytes.load(Ordering::SeqCst)).sum()
    }

    pub fn open_connections(&self) -> usize {
        self.server.open_connections()
    }

    fn records(&self, text: &str) -> Vec<Arc<Record>> {
        self.shared.requests.lock().iter().filter(|r| r.path.contains(text)).cloned().collect()
    }
}

async fn answer(
    request: Request<Bytes>,
    shared: Arc<Shared>,
) -> anyhow::Result<Response<ResponseBody>> {
    let path = request.uri().path_and_query().unwrap().to_string();
    let action = (shared.rule.lock())(&path);
    let record = Arc::new(Record { at: Instant::now(), path, response_bytes: 0.into() });
    shared.requests.lock().push(record.clone());
    match &action {
        Action::Forward | Action::HoldHeaders | Action::Truncate => {}
        Action::ForwardAfter(token) => token.cancelled().await,
        Action::Delay(delay) => sleep(*delay).await,
        Action::Fail(code) => return Ok(response(*code, "")),
        Action::Throttle(seconds) => {
            let mut throttled = response(429, "");
            throttled.headers_mut().insert(header::RETRY_AFTER, (*seconds).into());
            return Ok(throttled);
        }
        Action::Drop => anyhow::bail!("dropped"),
    }
    let (mut head, body) = request.into_parts();
    head.uri = (shared.rewrite.lock())(&record.path).parse()?;
    head.headers.remove(header::HOST);
    head.version = http::Version::HTTP_11;
    let (head, mut body) =
        shared.api.0.send(Request::from_parts(head, Body::from(body))).await?.into_parts();
    let first = match action {
        Action::HoldHeaders => body.frame().await,
        Action::Truncate => {
            let whole = body.collect_bytes().await?;
            return Ok(response(200, whole.slice(..whole.len() / 2)));
        }
        _ => None,
    };
    let frames = stream::iter(first).chain(BodyStream::new(body)).inspect(move |frame| {
        let data = frame.as_ref().ok().and_then(|frame| frame.data_ref());
        record.response_bytes.fetch_add(data.map_or(0, Bytes::len), Ordering::SeqCst);
    });
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}
