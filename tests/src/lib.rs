//! A real cluster on loopback, gateways in front of it, and the means to break what lies between.
//!
//! The tests, the demo and the benchmark share this. Its functions panic rather than return errors.

mod api;
mod cluster;
mod gateway;
mod greedy;
mod http_server;
mod kind;
mod pki;
mod process;
mod proxy;
mod raw;
mod recorded;
mod relay;
pub mod robustness;
mod waiting;

pub use api::Api;
pub use cluster::Cluster;
pub use gateway::{Gateway, watchgate};
pub use greedy::{GreedyCaller, GreedyLoad, GreedyStream, tiny_items};
pub use http_server::{HttpServer, response};
pub use kind::{Kind, unique};
pub use pki::{Authority, Identity};
pub use process::{Process, Scratch, command, free_port, tool};
pub use proxy::{Action, Proxy};
pub use raw::{RawWatch, describe, reason};
pub use recorded::RecordedRequest;
pub use relay::{Flow, Relay};
pub use waiting::{eventually, soon};

/// Compiles the manual's Rust snippets.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/rust.md")]
#[doc = include_str!("../../docs/queries.md")]
struct Manual;
