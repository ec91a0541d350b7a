//! Serves HTTP/2 on accepted connections.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tower::{Service, ServiceExt};

use super::{Certificates, Listener, listener::Stream, tls::ClientCertificate};
use crate::{cache::Batch, quota::Limits, service::Peer};

/// Accept errors are mostly a lack of file descriptors, which spinning does not mend.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Pings free the streams of a client whose machine vanished.
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(60);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection without an authenticated call is closed after this long.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(60);
/// This many connections, and streams per connection, are accepted beyond their limit, so that the
/// client gets an error that names the limit.
const MAX_OVER_LIMIT: usize = 256;
/// How long a connection that is being turned away gets to read its error.
const REJECTION_TIMEOUT: Duration = Duration::from_secs(3);

/// Each request gets its connection's [`Peer`] as an extension.
pub(crate) struct Acceptor<S> {
    pub service: S,
    pub certificates: Option<Arc<Certificates>>,
    pub limits: Arc<Limits>,
}

impl<S, B> Acceptor<S>
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    /// Serves until `draining`, then returns the connections that are still open.
    pub async fn accept(self, listener: Listener, draining: &CancellationToken) -> JoinSet<()> {
        let (this, mut open, mut rejected) = (Arc::new(self), JoinSet::new(), JoinSet::new());
        loop {
            let accepted = tokio::select! {
                biased;
                () = draining.cancelled() => return open,
                Some(_) = open.join_next() => continue,
                Some(_) = rejected.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            let Ok((stream, address)) =
                accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection"))
            else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let is_over_limit = open.len() >= this.limits.connections;
            let serving =
                this.clone().secure(stream, address, is_over_limit, draining.child_token());
            if !is_over_limit {
                open.spawn(serving);
            } else if rejected.len() < MAX_OVER_LIMIT {
                rejected.spawn(timeout(REJECTION_TIMEOUT, serving));
            }
        }
    }

    /// The two ways of serving are boxed, so that a connection does not carry the size of both.
    async fn secure(
        self: Arc<Self>,
        stream: Stream,
        address: Option<SocketAddr>,
        is_over_limit: bool,
        go_away: CancellationToken,
    ) {
        let mut peer = Peer { address, is_over_limit, go_away, ..Peer::default() };
        let Some(trust) = self.certificates.clone() else {
            return Box::pin(self.serve(stream, peer)).await;
        };
        let handshake = Box::pin(timeout(HANDSHAKE_TIMEOUT, trust.acceptor().accept(stream)));
        let serving = match peer.go_away.run_until_cancelled(handshake).await {
            Some(Ok(Ok(stream))) => {
                let chain = stream.get_ref().1.peer_certificates().map(<[_]>::to_vec);
                peer.certificate =
                    chain.map(|chain| Arc::new(ClientCertificate { chain, trust }) as _);
                Box::pin(self.serve(Box::new(stream), peer))
            }
            Some(Ok(Err(error))) => return tracing::debug!(%error, "a TLS handshake failed"),
            _ => return,
        };
        serving.await;
    }

    async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer) {
        let peer = Arc::new(peer);
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer.clone());
            self.service.clone().oneshot(request)
        });
        let max_streams = self.limits.streams_per_connection.saturating_add(MAX_OVER_LIMIT);
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .max_concurrent_streams(u32::try_from(max_streams).ok())
            .max_send_buf_size(Batch::TARGET_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        let mut connection = std::pin::pin!(connection);
        let ended = tokio::select! {
            biased;
            ended = &mut connection => Some(ended),
            () = peer.go_away.cancelled() => None,
            () = unauthenticated(&peer, AUTHENTICATION_TIMEOUT) => None,
        };
        let ended = match ended {
            Some(ended) => ended,
            None => {
                connection.as_mut().graceful_shutdown();
                tokio::select! {
                    ended = connection => ended,
                    () = unauthenticated(&peer, REJECTION_TIMEOUT) => Ok(()),
                }
            }
        };
        if let Err(error) = ended {
            tracing::debug!(%error, "a connection failed");
        }
    }
}

/// Completes if no call on the connection has been authenticated after this long.
async fn unauthenticated(peer: &Peer, after: Duration) {
    sleep(after).await;
    if peer.is_authenticated.load(Ordering::Relaxed) {
        std::future::pending().await
    }
}
