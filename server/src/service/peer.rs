//! What a call can know of its connection.

use std::{
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use smol_str::{SmolStr, ToSmolStr};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{auth::Certificate, upstream::Pool};

#[derive(Default)]
pub(crate) struct Peer {
    /// `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    /// Set by the TLS handshake, if the client has one.
    pub certificate: OnceLock<Arc<dyn Certificate>>,
    /// The connection is over the limit, and was accepted only so that its calls get that error.
    pub is_over_limit: bool,
    pub open_calls: AtomicUsize,
    /// When it was accepted, or a call on it last ended.
    pub last_used: Mutex<Option<Instant>>,
    /// Each open health check holds a clone.
    pub health_checks: Arc<()>,
    /// Whether any call got past authentication.
    pub is_authenticated: AtomicBool,
    /// Cancelling it sends GOAWAY, so that the client makes its next calls on a new connection.
    pub go_away: CancellationToken,
    /// The connections that its requests are passed on.
    pub upstream: OnceLock<Box<Pool>>,
    /// What the connection runs in place of HTTP, once it has been upgraded.
    pub tunnel: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl Peer {
    /// Stands for a caller who is not authenticated.
    pub fn host(&self) -> SmolStr {
        self.address.map_or("local".into(), |address| address.ip().to_smolstr())
    }

    /// `None` while it has a call.
    pub fn idle_since(&self) -> Option<Instant> {
        self.last_used.lock().filter(|_| self.open_calls.load(Ordering::Relaxed) == 0)
    }
}
