//! Sockets and HTTP/2 connections.

mod connection;
mod listener;

pub(crate) use connection::accept;
pub use listener::Address;
pub(crate) use listener::Listener;
