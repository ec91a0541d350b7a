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
//! The modules form layers, and each uses only those that are declared before it.

// Errors, limits and counters.
mod error;
mod metrics;
mod quota;

// Objects and kinds; what callers ask of them; their store and history. None of these does I/O.
mod model;
mod query;

mod cache;

// The apiserver's side.
mod upstream;

// The callers' side.
mod auth;
mod service;

mod net;

mod grpc;

// Probes, settings and assembly.
mod admin;
mod config;
mod server;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

pub use config::{Auth, Config};
pub use net::{Address, Tls};
pub use quota::Limits;
pub use server::{Server, StartError};
