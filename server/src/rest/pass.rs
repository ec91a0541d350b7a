//! Passes a request to the apiserver as its caller, and the response back.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
};

use futures::{FutureExt, StreamExt};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version, header,
};
use http_body::Body as _;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::{
    body::Incoming,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::TokioIo;

use super::{
    Front,
    request::{bearer, head_bytes, is_watch},
    response::{Body, expired_watch, failure},
};
use crate::{
    auth::Credentials,
    cache::Batch,
    error::{Error, PassReason},
    service::{Call, Peer, REQUEST_WINDOW},
    upstream::{Forwarder, InformerHandle, Undelivered},
};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

impl Front {
    /// `informer` is kept running for as long as the response lasts.
    pub(super) async fn pass(
        &self,
        mut request: Request<Incoming>,
        peer: Arc<Peer>,
        reason: PassReason,
        informer: Option<InformerHandle>,
    ) -> Response<Body> {
        let (method, path) = (request.method(), request.uri().path());
        tracing::debug!(?method, path, reason = <&str>::from(reason), "passed");
        if method == Method::CONNECT || !path.starts_with('/') {
            return failure(StatusCode::BAD_REQUEST, "the request has no path", false);
        }
        let is_watch = is_watch(&request);
        let call = match self.admit(&request, peer, is_watch) {
            Ok(call) => call,
            // Trying again would not help it, but after a list it can watch from the cache.
            Err(_) if reason == PassReason::History => return expired_watch(),
            Err(error) => {
                self.gateway.metrics.refusals(error.reason).inc();
                return failure(StatusCode::TOO_MANY_REQUESTS, &error.message, true);
            }
        };
        let (version, has_token) = (request.version(), bearer(request.headers()).is_some());
        let client_upgrade = request.extensions_mut().remove::<OnUpgrade>();
        prepare(&mut request, &call.peer, client_upgrade.is_some());
        let pool = call.peer.upstream.get_or_init(|| self.forwarder.pool().into());
        let (mut response, lease) = match self.forwarder.send(pool, request).await {
            Ok(sent) => sent,
            // Without `Retry-After`, an informer lists again. The outage may be for a restore.
            Err(Undelivered { cause, can_repeat }) => {
                let message = format!("cannot pass the request to the apiserver: {cause}");
                return failure(StatusCode::SERVICE_UNAVAILABLE, &message, can_repeat);
            }
        };
        let client_upgrade =
            client_upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        remove_hop_by_hop(response.headers_mut(), client_upgrade.is_some());
        *response.version_mut() = Version::default();
        match (response.status(), version) {
            // The apiserver closes the connection behind this one, so each try would cost a new one.
            (StatusCode::UNAUTHORIZED, Version::HTTP_2) => call.peer.go_away.cancel(),
            (StatusCode::UNAUTHORIZED, _) => {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            _ => _ = call.peer.is_authenticated.fetch_or(has_token, Ordering::Relaxed),
        }
        let held = (call.clone(), lease, informer);
        if let Some(client) = client_upgrade {
            let tunnel = splice(client, upgrade::on(&mut response)).map(|()| drop(held));
            *call.peer.tunnel.lock() = Some(tunnel.boxed());
            return response.map(|_| Body::default());
        }
        let convert = move |error| {
            let _until_the_body_is_dropped = &held;
            io::Error::other(error)
        };
        let response = response.map(|body| body.map_err(convert).boxed_unsync());
        if !is_watch || response.status() != StatusCode::OK {
            return response;
        }
        // Clients expect a watch to end at any time, and drop an event that is not whole.
        let (max_age, draining) = (self.max_stream_age, self.draining.child_token());
        let interruption = async move { call.interruption(max_age, &draining).await };
        response.map(|body| {
            StreamBody::new(BodyStream::new(body).take_until(interruption)).boxed_unsync()
        })
    }

    /// The caller pays for all that can be buffered on the way there and back.
    fn admit(
        &self,
        request: &Request<Incoming>,
        peer: Arc<Peer>,
        is_watch: bool,
    ) -> Result<Arc<Call>, Error> {
        let (headers, query) = (request.headers(), request.uri().query().unwrap_or_default());
        let credentials = Credentials::new(bearer(headers).map(HeaderValue::as_bytes), None);
        let upload = request.body().size_hint().exact().and_then(|size| size.try_into().ok());
        let upload = upload.unwrap_or(usize::MAX).min(2 * REQUEST_WINDOW as usize);
        let bytes =
            head_bytes(request) + upload + Forwarder::BYTES_PER_RESPONSE + Batch::TARGET_BYTES;
        let is_long_running =
            headers.contains_key(header::UPGRADE) || is_watch || query.contains("follow=");
        Call::open_to_pass(self.gateway.clone(), peer, &credentials, bytes, is_long_running)
    }
}

fn prepare(request: &mut Request<Incoming>, peer: &Peer, is_upgrade: bool) {
    request.extensions_mut().clear();
    *request.version_mut() = Version::default();
    let headers = request.headers_mut();
    remove_hop_by_hop(headers, is_upgrade);
    // hyper answers `Expect` itself.
    [header::HOST, header::EXPECT].into_iter().for_each(|name| drop(headers.remove(name)));
    // For the audit log's `sourceIPs`. The apiserver reads only the first such header.
    let address = peer.address.map(|address| address.ip().to_canonical().to_string());
    let hops = headers.get_all(FORWARDED_FOR).iter().map(HeaderValue::as_bytes);
    let hops = Vec::from_iter(hops.chain(address.as_ref().map(String::as_bytes))).join(&b", "[..]);
    if let Some(hops) = HeaderValue::from_bytes(&hops).ok().filter(|hops| !hops.is_empty()) {
        headers.insert(FORWARDED_FOR, hops);
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap, keeps_upgrade: bool) {
    let upgrade = headers.get(header::UPGRADE).filter(|_| keeps_upgrade).cloned();
    let connection = Vec::from_iter(headers.get_all(header::CONNECTION).iter().cloned());
    let named = connection.iter().flat_map(|value| value.to_str().unwrap_or_default().split(','));
    named.map(str::trim).chain(HOP_BY_HOP).for_each(|name| drop(headers.remove(name)));
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

async fn splice(client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
            .await
            .ok();
    }
}
