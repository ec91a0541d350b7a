//! Accepts connections, within one limit for all ports.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Descriptors, Port, connection::REJECTION_TIMEOUT, connections::Connections};
use crate::service::Peer;

/// Accept errors are mostly a lack of file descriptors, which spinning does not mend.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves until `draining`, then returns the connections that are still open.
pub(crate) async fn accept(
    ports: Vec<Port>,
    descriptors: Descriptors,
    draining: &CancellationToken,
) -> JoinSet<()> {
    let (mut open, mut rejected) = (Connections::default(), JoinSet::new());
    let mut incoming = stream::select_all(ports.iter().map(|port| {
        stream::repeat(())
            .then(move |()| async move { (port, port.listener.accept().await) })
            .boxed()
    }));
    loop {
        let (port, accepted) = tokio::select! {
            biased;
            () = draining.cancelled() => return open.tasks,
            Some(()) = open.closed() => continue,
            Some(_) = rejected.join_next() => continue,
            Some(accepted) = incoming.next() => accepted,
        };
        let Ok((stream, address)) =
            accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection"))
        else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let is_over_limit =
            open.tasks.len() >= descriptors.callers && !open.close_longest_idle().await;
        let (go_away, last_used) = (draining.child_token(), Some(Instant::now()).into());
        let peer = Arc::new(Peer { address, is_over_limit, go_away, last_used, ..Peer::default() });
        let serving = (port.serve)(stream, peer.clone());
        if !is_over_limit {
            open.spawn(peer, serving);
        } else if rejected.len() < descriptors.over_limit {
            rejected.spawn(timeout(REJECTION_TIMEOUT, serving));
        }
    }
}
