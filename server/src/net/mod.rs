//! Sockets, TLS and HTTP connections, for any tower service.

mod accept;
mod connection;
mod connections;
mod descriptors;
mod listener;
mod reset;
mod tls;

pub(crate) use accept::accept;
pub(crate) use connection::Port;
pub(crate) use descriptors::Descriptors;
pub(crate) use listener::Listener;
pub use listener::{Address, Connector};
pub(crate) use reset::reset_stream_when;
#[cfg(feature = "fuzzing")]
pub(crate) use reset::resettable;
pub use tls::Tls;
pub(crate) use tls::{Certificates, Clients};
