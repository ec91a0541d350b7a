//! The front for Kubernetes' own API. The cache answers only a request that it fully understands,
//! and all others go to the apiserver as the caller.

mod accept;
mod cached;
mod encode;
mod list;
mod pass;
mod request;
mod response;
mod watch;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::FutureExt;
use http::{HeaderName, HeaderValue, Request, Response};
use hyper::body::Incoming;
use tokio_util::sync::CancellationToken;
use tower::util::BoxCloneSyncService;

#[cfg(feature = "fuzzing")]
pub(crate) use self::request::Parsed;
use self::response::Body;
use crate::{
    error::PassReason,
    service::{Gateway, Peer},
    upstream::Forwarder,
};

const CACHE: HeaderName = HeaderName::from_static("watchgate-cache");

struct Front {
    gateway: Arc<Gateway>,
    forwarder: Forwarder,
    max_stream_age: Option<Duration>,
    /// Watches end once this is cancelled.
    draining: CancellationToken,
}

pub(crate) fn service(
    gateway: Arc<Gateway>,
    forwarder: Forwarder,
    max_stream_age: Option<Duration>,
    draining: CancellationToken,
) -> BoxCloneSyncService<Request<Incoming>, Response<Body>, Infallible> {
    let front = Arc::new(Front { gateway, forwarder, max_stream_age, draining });
    BoxCloneSyncService::new(tower::service_fn(move |request| {
        front.clone().handle(request).map(Ok)
    }))
}

impl Front {
    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let peer: Arc<Peer> = request.extensions().get().cloned().unwrap_or_default();
        let mut informer = None;
        let cached = match request::Parsed::of(&request) {
            Ok(parsed) => Box::pin(self.answer(parsed, peer.clone(), &mut informer)).await,
            Err(reason) => Err(reason),
        };
        self.gateway.metrics.kube_requests(cached.as_ref().err().copied()).inc();
        // While a watch is passed its informer runs on, so that the client's next one can use it.
        let informer = informer
            .filter(|_| matches!(cached, Err(PassReason::History | PassReason::NotCurrent)));
        let (mut response, result) = match cached {
            Ok(response) => (response, "hit"),
            Err(reason) => (self.pass(request, peer, reason, informer).await, "pass"),
        };
        response.headers_mut().insert(CACHE, HeaderValue::from_static(result));
        response
    }
}
