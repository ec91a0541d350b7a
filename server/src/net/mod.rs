//! Sockets, TLS and HTTP/2 connections.

mod connection;
mod listener;
mod peer;
mod tls;

pub(crate) use connection::Acceptor;
pub use listener::Address;
pub(crate) use listener::Listener;
pub(crate) use peer::Peer;
pub(crate) use tls::{Certificates, ClientCertificate};
