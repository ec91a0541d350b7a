//! The open connections, and which of them gives way to a new one at the limit.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::task::{AbortHandle, Id, JoinSet};

use crate::service::Peer;

/// While fewer connections than this are idle, each gets `TIME_TO_CALL`. Otherwise a burst of new
/// ones would close each other before any had made a call.
const FEW: usize = 16;
const TIME_TO_CALL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Connections {
    pub tasks: JoinSet<()>,
    peers: HashMap<Id, (Arc<Peer>, AbortHandle)>,
}

impl Connections {
    pub fn spawn(&mut self, peer: Arc<Peer>, serving: impl Future<Output = ()> + Send + 'static) {
        let task = self.tasks.spawn(serving);
        self.peers.insert(task.id(), (peer, task));
    }

    /// Waits for any one to close. `None` if there is none. Cancel-safe.
    pub async fn closed(&mut self) -> Option<()> {
        let ended = self.tasks.join_next_with_id().await?;
        self.peers.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
        Some(())
    }

    /// Closes the one that has been without a call for longest. Returns whether that made room.
    pub async fn close_longest_idle(&mut self) -> bool {
        let idle = self.peers.values().filter_map(|(peer, task)| Some((peer.idle_since()?, task)));
        let are_many = idle.clone().nth(FEW - 1).is_some();
        match idle.min_by_key(|(since, _)| *since) {
            Some((since, task)) if are_many || since.elapsed() >= TIME_TO_CALL => task.abort(),
            _ => return false,
        }
        self.closed().await.is_some()
    }
}
