//! What a call can know of its connection.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
};

use tokio_util::sync::CancellationToken;

use crate::auth::Certificate;

#[derive(Default)]
pub(crate) struct Peer {
    /// `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    pub certificate: Option<Arc<dyn Certificate>>,
    /// The connection is over the limit, and was accepted only so that its calls get that error.
    pub is_over_limit: bool,
    pub open_calls: AtomicUsize,
    /// Each open health check holds a clone.
    pub health_checks: Arc<()>,
    /// Whether any call got past authentication.
    pub is_authenticated: AtomicBool,
    /// Cancelling it sends GOAWAY, so that the client makes its next calls on a new connection.
    pub go_away: CancellationToken,
}
