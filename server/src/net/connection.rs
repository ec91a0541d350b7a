//! Serves HTTP/2 on accepted connections.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tower::ServiceExt;

use super::{Certificates, ClientCertificate, Listener, Peer, listener::Stream};
use crate::{Limits, cache::Batch, grpc::Services};

/// Accept errors are mostly a lack of file descriptors, which spinning does not mend.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Pings free the streams of a client whose machine vanished.
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(60);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// Strangers cannot fill the connection limit for longer than this.
const WELCOME_LIMIT: Duration = Duration::from_secs(60);
/// Connections and streams over their limit are taken, up to this many, to tell them of it.
const SURPLUS: usize = 256;
const SURPLUS_LIFE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Acceptor {
    pub services: Services,
    pub certificates: Option<Arc<Certificates>>,
    pub limits: Arc<Limits>,
}

impl Acceptor {
    /// Serves until `draining`, then returns the connections that are still open.
    pub async fn accept(self, listener: Listener, draining: &CancellationToken) -> JoinSet<()> {
        let (this, mut connections, mut surplus) = (Arc::new(self), JoinSet::new(), JoinSet::new());
        loop {
            tokio::select! {
                biased;
                () = draining.cancelled() => return connections,
                Some(_) = connections.join_next() => {}
                Some(_) = surplus.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, address)) => {
                        let is_surplus = connections.len() >= this.limits.connections;
                        let serving = this.clone().secure(stream, address, is_surplus, draining.child_token());
                        if !is_surplus {
                            connections.spawn(serving);
                        } else if surplus.len() < SURPLUS {
                            surplus.spawn(timeout(SURPLUS_LIFE, serving));
                        }
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
    }

    /// The two ways of serving are boxed, so that a connection does not carry the size of both.
    async fn secure(
        self: Arc<Self>,
        stream: Stream,
        address: Option<SocketAddr>,
        is_surplus: bool,
        retire: CancellationToken,
    ) {
        let mut peer = Peer { address, is_surplus, retire, ..Peer::default() };
        let Some(trust) = self.certificates.clone() else {
            return Box::pin(self.serve(stream, peer)).await;
        };
        let handshake = Box::pin(timeout(HANDSHAKE_LIMIT, trust.acceptor().accept(stream)));
        let serving = match peer.retire.run_until_cancelled(handshake).await {
            Some(Ok(Ok(stream))) => {
                let chain = stream.get_ref().1.peer_certificates().map(<[_]>::to_vec);
                peer.certificate = chain.map(|chain| Arc::new(ClientCertificate { chain, trust }));
                Box::pin(self.serve(Box::new(stream), peer))
            }
            Some(Ok(Err(error))) => return tracing::debug!(%error, "a TLS handshake failed"),
            _ => return,
        };
        serving.await;
    }

    async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer) {
        let (peer, services) = (Arc::new(peer), &self.services);
        let service = service_fn(|mut request: http::Request<Incoming>| {
            request.extensions_mut().insert(peer.clone());
            services.clone().oneshot(request.map(Body::new))
        });
        let max_streams = self.limits.streams_per_connection.saturating_add(SURPLUS);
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
            () = peer.retire.cancelled() => None,
            () = unwelcome(&peer, WELCOME_LIMIT) => None,
        };
        let ended = match ended {
            Some(ended) => ended,
            None => {
                connection.as_mut().graceful_shutdown();
                tokio::select! {
                    ended = connection => ended,
                    () = unwelcome(&peer, SURPLUS_LIFE) => Ok(()),
                }
            }
        };
        if let Err(error) = ended {
            tracing::debug!(%error, "a connection failed");
        }
    }
}

async fn unwelcome(peer: &Peer, after: Duration) {
    sleep(after).await;
    if peer.is_welcome.load(Ordering::Relaxed) {
        std::future::pending().await
    }
}
