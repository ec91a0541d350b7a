//! Serves HTTP on one accepted connection.

use std::{
    convert::Infallible,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{sleep, timeout},
};
use tower::{Service, ServiceExt, util::Oneshot};

use super::{
    Certificates, Clients, Listener,
    listener::Stream,
    reset::{Executor, resettable},
    tls::ClientCertificate,
};
use crate::{
    cache::Batch,
    quota::Limits,
    service::{Peer, REQUEST_WINDOW},
};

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
/// The apiserver keeps an idle HTTP/1.1 connection as long.
const HTTP1_IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// How long a connection that is being turned away gets to read its error.
pub(super) const REJECTION_TIMEOUT: Duration = Duration::from_secs(3);

/// A listener, and what to do with its connections.
pub(crate) struct Port {
    pub(super) listener: Listener,
    pub(super) serve: Box<dyn Fn(Stream, Arc<Peer>) -> BoxFuture<'static, ()> + Send + Sync>,
}

impl Port {
    /// Each request gets its connection's [`Peer`] as an extension.
    pub fn new<S, B>(
        listener: Listener,
        service: S,
        certificates: Option<Arc<Certificates>>,
        limits: Arc<Limits>,
    ) -> Self
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        let server = Arc::new(Server { service, certificates, limits });
        Self {
            listener,
            serve: Box::new(move |stream, peer| server.clone().secure(stream, peer).boxed()),
        }
    }
}

struct Server<S> {
    service: S,
    certificates: Option<Arc<Certificates>>,
    limits: Arc<Limits>,
}

impl<S, B> Server<S>
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    /// The ways of serving are boxed, so that a connection does not carry the size of all.
    async fn secure(self: Arc<Self>, stream: Stream, peer: Arc<Peer>) {
        let Some(trust) = self.certificates.clone() else {
            return self.serve_http2(stream, &peer).boxed().await;
        };
        let handshake = Box::pin(timeout(HANDSHAKE_TIMEOUT, trust.accept(stream)));
        let secured = peer.go_away.run_until_cancelled(handshake).await;
        let serving = match secured {
            Some(Ok(Ok(stream))) => {
                let (stream, takes_http1) =
                    (Box::new(stream), trust.clients == Clients::Kubernetes);
                let (_, session) = stream.get_ref();
                if let Some(chain) = session.peer_certificates().map(<[_]>::to_vec) {
                    peer.certificate.get_or_init(|| Arc::new(ClientCertificate { chain, trust }));
                }
                match takes_http1 && session.alpn_protocol() != Some(b"h2") {
                    true => self.serve_http1(stream, &peer).boxed(),
                    false => self.serve_http2(stream, &peer).boxed(),
                }
            }
            Some(Ok(Err(error))) => return tracing::debug!(%error, "a TLS handshake failed"),
            _ => return,
        };
        serving.await;
    }

    fn call(
        &self,
        mut request: Request<Incoming>,
        peer: &Arc<Peer>,
    ) -> Oneshot<S, Request<Incoming>> {
        if peer.is_over_limit {
            peer.go_away.cancel();
        }
        request.extensions_mut().insert(peer.clone());
        self.service.clone().oneshot(request)
    }

    async fn serve_http2(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: &Arc<Peer>) {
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
            .serve_connection(TokioIo::new(stream), service_fn(|request| self.call(request, peer)));
        drive(pin!(connection), |connection| connection.graceful_shutdown(), peer).await;
    }

    async fn serve_http1(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: &Arc<Peer>,
    ) {
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HTTP1_IDLE_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES as usize)
            .serve_connection(TokioIo::new(stream), service_fn(|request| self.call(request, peer)))
            .with_upgrades();
        // It has one stream at a time, and closing it is the only way to reset that.
        resettable(drive(pin!(connection), |connection| connection.graceful_shutdown(), peer))
            .await;
    }
}

/// Runs a connection to its end, and then its tunnel if it has been upgraded.
async fn drive<C: Future<Output = hyper::Result<()>>>(
    mut connection: Pin<&mut C>,
    shut_down: impl FnOnce(Pin<&mut C>),
    peer: &Peer,
) {
    let ended = tokio::select! {
        biased;
        ended = &mut connection => Some(ended),
        () = peer.go_away.cancelled() => None,
        () = unauthenticated(peer, AUTHENTICATION_TIMEOUT) => None,
    };
    let ended = match ended {
        Some(ended) => ended,
        None => {
            shut_down(connection.as_mut());
            tokio::select! {
                ended = connection => ended,
                () = unauthenticated(peer, REJECTION_TIMEOUT) => Ok(()),
            }
        }
    };
    let tunnel = peer.tunnel.lock().take();
    match (ended, tunnel) {
        (Err(error), _) => tracing::debug!(%error, "a connection failed"),
        (Ok(()), Some(tunnel)) => tunnel.await,
        (Ok(()), None) => {}
    }
}

/// Completes if no call on the connection has been authenticated after this long.
async fn unauthenticated(peer: &Peer, after: Duration) {
    sleep(after).await;
    if peer.is_authenticated.load(Ordering::Relaxed) {
        std::future::pending().await
    }
}
