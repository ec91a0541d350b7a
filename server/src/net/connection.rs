//! Serves HTTP/2 on accepted connections.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tower::{Service, ServiceExt};

use super::{
    Certificates, Descriptors, Listener, connections::Connections, listener::Stream,
    reset::Executor, tls::ClientCertificate,
};
use crate::{
    cache::Batch,
    quota::Limits,
    service::{Peer, REQUEST_WINDOW},
};

/// Accept errors are mostly a lack of file descriptors, which spinning does not mend.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Pings free the streams of a client whose machine vanished.
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(60);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection without an authenticated call is closed after this long.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(60);
/// This many streams per connection are accepted beyond their limit, so that the client gets an
/// error that names the limit.
const MAX_OVER_LIMIT: usize = 256;
/// A token that lists many groups can take tens of kilobytes.
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// How long a connection that is being turned away gets to read its error.
const REJECTION_TIMEOUT: Duration = Duration::from_secs(3);

/// Each request gets its connection's [`Peer`] as an extension.
pub(crate) struct Acceptor<S> {
    pub service: S,
    pub certificates: Option<Arc<Certificates>>,
    pub limits: Arc<Limits>,
    pub descriptors: Descriptors,
}

impl<S, B> Acceptor<S>
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    /// Serves until `draining`, then returns the connections that are still open.
    pub async fn accept(self, listener: Listener, draining: &CancellationToken) -> JoinSet<()> {
        let (this, mut open, mut rejected) =
            (Arc::new(self), Connections::default(), JoinSet::new());
        loop {
            let accepted = tokio::select! {
                biased;
                () = draining.cancelled() => return open.tasks,
                Some(()) = open.closed() => continue,
                Some(_) = rejected.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            let Ok((stream, address)) =
                accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection"))
            else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let is_over_limit =
                open.tasks.len() >= this.limits.connections && !open.close_longest_idle().await;
            let (go_away, last_used) = (draining.child_token(), Some(Instant::now()).into());
            let peer =
                Arc::new(Peer { address, is_over_limit, go_away, last_used, ..Peer::default() });
            let serving = this.clone().secure(stream, peer.clone());
            if !is_over_limit {
                open.spawn(peer, serving);
            } else if rejected.len() < this.descriptors.over_limit {
                rejected.spawn(timeout(REJECTION_TIMEOUT, serving));
            }
        }
    }

    /// The two ways of serving are boxed, so that a connection does not carry the size of both.
    async fn secure(self: Arc<Self>, stream: Stream, peer: Arc<Peer>) {
        let Some(trust) = self.certificates.clone() else {
            return Box::pin(self.serve(stream, peer)).await;
        };
        let handshake = Box::pin(timeout(HANDSHAKE_TIMEOUT, trust.accept(stream)));
        let secured = peer.go_away.run_until_cancelled(handshake).await;
        let serving = match secured {
            Some(Ok(Ok(stream))) => {
                if let Some(chain) = stream.get_ref().1.peer_certificates().map(<[_]>::to_vec) {
                    peer.certificate.get_or_init(|| Arc::new(ClientCertificate { chain, trust }));
                }
                Box::pin(self.serve(Box::new(stream), peer))
            }
            Some(Ok(Err(error))) => return tracing::debug!(%error, "a TLS handshake failed"),
            _ => return,
        };
        serving.await;
    }

    async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Arc<Peer>) {
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer.clone());
            self.service.clone().oneshot(request)
        });
        let max_streams = self.limits.streams_per_connection.saturating_add(MAX_OVER_LIMIT);
        let connection = http2::Builder::new(Executor)
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .max_concurrent_streams(u32::try_from(max_streams).ok())
            .max_header_list_size(MAX_HEADER_BYTES)
            .initial_stream_window_size(REQUEST_WINDOW)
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
