//! Sockets, TLS and HTTP/2 connections, for any tower service.

mod connection;
mod connections;
mod descriptors;
mod listener;
mod reset;
mod tls;

pub(crate) use connection::Acceptor;
pub(crate) use descriptors::Descriptors;
pub(crate) use listener::Listener;
pub use listener::{Address, Connector};
pub(crate) use reset::reset_stream_when;
#[cfg(feature = "fuzzing")]
pub(crate) use reset::resettable;
pub(crate) use tls::Certificates;
pub use tls::Tls;
