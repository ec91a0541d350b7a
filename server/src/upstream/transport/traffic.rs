//! Sorts requests by verb, to pick their connection and to count them.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body::Frame;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use kube::client::Body;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Semaphore;
use tower::BoxError;

use super::{
    dialer::{Dialer, Protocols},
    pool::{Lease, Pool, Settings},
};
use crate::metrics::Metrics;

const STREAM_WINDOW: u32 = 2 << 20;
const VERBS: [&str; 5] = ["create", "get", "list", "list_metadata", "watch"];

/// Watches have connections of their own, so that no event waits behind a large list.
pub(super) struct Pools {
    watches: Pool,
    others: Pool,
    metrics: Arc<Metrics>,
}

impl Pools {
    pub fn new(config: &kube::Config, metrics: Arc<Metrics>) -> Result<Arc<Self>, BoxError> {
        VERBS.into_iter().for_each(|verb| drop(metrics.upstream(verb)));
        let settings = Arc::new(Settings {
            dialer: Dialer::new(config, Protocols::Both)?,
            stream_window: STREAM_WINDOW,
            descriptors: Semaphore::new(Semaphore::MAX_PERMITS).into(),
        });
        let (watches, others) = (Pool::new(settings.clone()), Pool::new(settings));
        Ok(Arc::new(Self { watches, others, metrics }))
    }

    pub async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<CountedBody>, BoxError> {
        let verb = verb(&request);
        let (requests, bytes) = self.metrics.upstream(verb);
        requests.inc();
        let pool = if verb == "watch" { &self.watches } else { &self.others };
        let (head, body) = request.into_parts();
        let body = Either::Left(Full::new(body.collect_bytes().await?));
        let (response, lease) = pool.send(head, body).await?;
        Ok(response.map(|body| CountedBody { body, bytes, lease: Some(lease) }))
    }
}

/// Reviews are `create`. Discovery, OpenAPI and `/readyz` are `get`, and take no parameters.
fn verb(request: &Request<Body>) -> &'static str {
    let accept = request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    match request.uri().query() {
        _ if request.method() == Method::POST => "create",
        None => "get",
        Some(query) if query.split('&').any(|parameter| parameter == "watch=true") => "watch",
        Some(_) if accept.is_some_and(|a| a.contains("as=PartialObjectMetadata")) => {
            "list_metadata"
        }
        Some(_) => "list",
    }
}

pub(super) struct CountedBody {
    body: Incoming,
    bytes: Counter,
    /// Released at the end of the body, which may be long before it is dropped.
    lease: Option<Lease>,
}

impl http_body::Body for CountedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        match &frame {
            Some(Ok(frame)) => _ = self.bytes.inc_by(frame.data_ref().map_or(0, Bytes::len) as u64),
            _ => self.lease = None,
        }
        Poll::Ready(frame)
    }
}
