//! The Rust SDK for Watchgate, a gRPC watch gateway for Kubernetes.
//!
//! ```no_run
//! use futures::StreamExt;
//! use k8s_openapi::api::core::v1::Pod;
//! use watchgate_client::{Client, Event, Query};
//!
//! # async fn run() -> Result<(), watchgate_client::Error> {
//! let client = Client::new("127.0.0.1:7443")?;
//! let mut pods = client.watch::<Pod>(Query::new().namespace("shop").label_selector("app=web"));
//! while let Some(event) = pods.next().await {
//!     match event {
//!         Event::Added(pod) | Event::Modified(pod) => println!("{:?}", pod.metadata.name),
//!         Event::Error(error) => eprintln!("{error}"),
//!         _ => {}
//!     }
//! }
//! # Ok(()) }
//! ```
//!
//! A [`Watch`] reconnects and resumes by itself, so its events have no duplicates and add up to
//! what the apiserver would list. The crate enables no `k8s-openapi` version: your program picks one.

mod admin;
mod bidi;
mod changes;
mod client;
mod decode;
mod discovery;
mod error;
mod event;
pub mod fake;
mod health;
mod kube_adapter;
mod mirror;
mod object;
mod query;
mod read;
mod registrar;
mod results;
mod resync;
mod retry;
mod single;
mod tracker;
mod transport;
mod watch;

pub use changes::{Change, Changes};
pub use client::{Builder, Client};
pub use error::{Error, Reason};
pub use event::{Condition, DeletionCause, Event, State};
pub use object::{Decoded, KindOf, Object, RawObject};
pub use query::{Query, View};
pub use read::{Found, List};
pub use registrar::{Registrar, RegistrarEvents};
pub use tracker::{
    BoundTracker, Observer, Reconcile, TrackEvent, Tracked, Tracker, Trigger, TriggerCause,
    Triggers,
};
pub use watch::{Interface, Watch};
