//! Sockets, TLS and HTTP/2 connections, for any tower service.

mod connection;
mod listener;
mod tls;

pub(crate) use connection::Acceptor;
pub use listener::Address;
pub(crate) use listener::Listener;
pub(crate) use tls::Certificates;
pub use tls::Tls;
