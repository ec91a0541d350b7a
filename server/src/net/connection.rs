//! Serves HTTP/2 on accepted connections.

use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use super::listener::{Listener, Stream};
use crate::cache::Batch;

/// Accept errors are mostly a lack of file descriptors, which spinning does not mend.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Pings free the streams of a client whose machine vanished.
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves until `draining`, then returns the connections that are still open.
pub(crate) async fn accept(
    listener: Listener,
    routes: Routes,
    draining: &CancellationToken,
) -> JoinSet<()> {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok(stream) => drop(connections.spawn(serve(stream, routes.clone(), draining.child_token()))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
            Some(_) = connections.join_next() => {}
            () = draining.cancelled() => return connections,
        }
    }
}

async fn serve(stream: Stream, routes: Routes, draining: CancellationToken) {
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_concurrent_streams(None)
        .max_send_buf_size(Batch::TARGET_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    let mut connection = std::pin::pin!(connection);
    let ended = match draining.run_until_cancelled(&mut connection).await {
        Some(ended) => ended,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a connection failed");
    }
}
