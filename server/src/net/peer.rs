//! What a call can know of its connection.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
};

use tokio_util::sync::CancellationToken;

use super::ClientCertificate;

#[derive(Default)]
pub(crate) struct Peer {
    /// `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    pub certificate: Option<Arc<ClientCertificate>>,
    /// The connection is over the limit, and was taken only to say so.
    pub is_surplus: bool,
    pub open_calls: AtomicUsize,
    /// Each open health check holds a clone.
    pub health_checks: Arc<()>,
    /// Whether any call got past authentication.
    pub is_welcome: AtomicBool,
    /// Cancelling it has the client make its next calls on a new connection.
    pub retire: CancellationToken,
}
