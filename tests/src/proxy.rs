//! An HTTP proxy in front of the real apiserver. It records requests, and answers those that a test
//! picks with what the apiserver cannot be made to do on cue.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response, header};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Frame;
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    Api, Cluster, Identity, RecordedRequest,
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
    api: Mutex<Api>,
    rule: Mutex<Rule>,
    rewrite: Mutex<fn(&str) -> String>,
    requests: Mutex<Vec<Arc<Record>>>,
}

struct Record {
    at: Instant,
    request: Mutex<RecordedRequest>,
}

impl Record {
    /// Whatever is answering the request holds the other reference.
    fn read(self: &Arc<Self>) -> RecordedRequest {
        RecordedRequest { is_open: Arc::strong_count(self) > 1, ..self.request.lock().clone() }
    }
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
            api: cluster.api().into(),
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

    /// Forwards new requests to another apiserver, as a load balancer does.
    pub fn retarget(&self, api: Api) {
        *self.shared.api.lock() = api;
    }

    /// Every request, in order.
    pub fn recorded(&self) -> Vec<RecordedRequest> {
        self.shared.requests.lock().iter().map(Record::read).collect()
    }

    /// Like [`Proxy::recorded`], but then forgets the requests that have ended.
    pub fn take_recorded(&self) -> Vec<RecordedRequest> {
        let mut recorded = Vec::new();
        self.shared.requests.lock().retain(|record| {
            recorded.push(record.read());
            recorded.last().unwrap().is_open
        });
        recorded
    }

    /// When each request came whose path and query hold this text.
    pub fn requests(&self, text: &str) -> Vec<Instant> {
        self.select(text, |record| record.at)
    }

    /// The body bytes forwarded so far in answer to those requests.
    pub fn bytes(&self, text: &str) -> usize {
        self.select(text, |record| record.request.lock().bytes).into_iter().sum()
    }

    pub fn open_connections(&self) -> usize {
        self.server.open_connections()
    }

    fn select<T>(&self, text: &str, field: impl Fn(&Arc<Record>) -> T) -> Vec<T> {
        let records = self.shared.requests.lock();
        records
            .iter()
            .filter(|record| record.request.lock().url.contains(text))
            .map(field)
            .collect()
    }
}

async fn answer(
    request: Request<Bytes>,
    shared: Arc<Shared>,
) -> anyhow::Result<Response<ResponseBody>> {
    let recorded = RecordedRequest::new(&request);
    let action = (shared.rule.lock())(&recorded.url);
    let record = Arc::new(Record { at: Instant::now(), request: recorded.into() });
    shared.requests.lock().push(record.clone());
    let response = act(action, request, &shared).await?;
    record.request.lock().record_head(&response);
    let record_data = move |frame: Frame<Bytes>| {
        if let Some(data) = frame.data_ref() {
            record.request.lock().record_data(data);
        }
        frame
    };
    Ok(response.map(|body| body.map_frame(record_data).boxed_unsync()))
}

async fn act(
    action: Action,
    request: Request<Bytes>,
    shared: &Shared,
) -> anyhow::Result<Response<ResponseBody>> {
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
    head.uri = (shared.rewrite.lock())(head.uri.path_and_query().unwrap().as_str()).parse()?;
    head.headers.remove(header::HOST);
    head.version = http::Version::HTTP_11;
    let api = shared.api.lock().clone();
    let (head, mut body) =
        api.0.send(Request::from_parts(head, Body::from(body))).await?.into_parts();
    let first = match action {
        Action::HoldHeaders => body.frame().await,
        Action::Truncate => {
            let whole = body.collect_bytes().await?;
            return Ok(response(200, whole.slice(..whole.len() / 2)));
        }
        _ => None,
    };
    let frames = stream::iter(first).chain(BodyStream::new(body));
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}
