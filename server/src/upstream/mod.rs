//! Everything that talks to the apiserver.
//!
//! kube provides the configuration's types. Its `watcher` and reflector are not used: they
//! decode every object, block on slow readers and drop deletions.

mod api;
mod backoff;
mod bodies;
mod budget;
mod check;
mod cluster;
mod content;
mod continuity;
mod crds;
mod discovery;
mod events;
mod getter;
mod informer;
mod jwt;
mod list;
mod list_head;
mod page;
mod printer_columns;
mod reflector;
mod registry;
mod retry;
mod review;
mod schema;
mod scope;
mod singleflight;
mod transport;
mod verdict;
mod watch;

pub(crate) use api::Api;
pub(crate) use cluster::Cluster;
pub use cluster::ClusterIdentity;
pub(crate) use discovery::{Discovery, DiscoveryResult};
pub(crate) use getter::Getter;
pub(crate) use informer::{InformerHandle, InformerStatus, MergedInformer};
pub(crate) use list_head::{ListHead, ListHeads};
pub(crate) use printer_columns::{PrinterColumn, PrinterColumns};
pub(crate) use registry::{Informers, Settings};
pub(crate) use review::{ApiReviewer, Reviewer};
pub(crate) use schema::Schemas;
pub(crate) use scope::{Demand, Merged, Scope};
pub(crate) use singleflight::Singleflight;
pub(crate) use transport::{Forwarder, Pool, Undelivered};
#[cfg(feature = "fuzzing")]
pub(crate) use {events::Decoder, page::PageDecoder};
