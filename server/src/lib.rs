//! The Watchgate server: one upstream watch per Kubernetes resource type, served over gRPC to any
//! number of subscribers.
//!
//! ```no_run
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! use watchgate_server::{Config, Server};
//!
//! let server = Server::bind(Config::default(), kube::Config::infer().await?).await?;
//! server.run(std::future::pending()).await?;
//! # Ok(()) }
//! ```
//!
//! Data flows one way: `upstream` talks to the apiserver and writes to `cache`; `session` turns a
//! request into reads of it; `grpc` and `net` carry the result. `cache`, `kinds`, `narrowing`,
//! `selector` and `query` do no I/O.

mod admin;
mod auth;
mod cache;
mod config;
mod convert;
mod error;
mod exposure;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod grpc;
mod json;
mod kinds;
mod limits;
mod metrics;
mod names;
mod narrowing;
mod net;
mod query;
mod selector;
mod server;
mod session;
mod upstream;

pub use config::{Auth, Config, Tls};
pub use limits::Limits;
pub use net::Address;
pub use server::{Server, StartError};
