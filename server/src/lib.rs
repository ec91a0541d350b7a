//! The Watchgate server: a few upstream watches for each Kubernetes resource type, served over gRPC
//! to any number of subscribers.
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
//! The modules form one-way layers, which `docs/architecture.md` lists in order.

mod admin;
mod auth;
mod cache;
mod config;
mod error;
mod grpc;
pub mod kubeconfig;
mod metrics;
mod model;
mod net;
mod query;
mod quota;
mod rest;
mod server;
mod service;
mod upstream;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
pub mod jsonpath;

pub use config::{Auth, Config};
pub use net::{Address, Connector, Tls};
pub use quota::Limits;
pub use server::{Server, StartError, identify};
pub use upstream::ClusterIdentity;
