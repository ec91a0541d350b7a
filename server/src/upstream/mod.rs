//! Everything that talks to the apiserver.
//!
//! kube provides the transport and credentials. Its `watcher` and reflector are not used: they
//! decode every object, block on slow readers and drop deletions.

mod api;
mod backoff;
mod budget;
mod discovery;
mod informer;
mod list;
mod registry;
mod review;
mod schema;
mod turns;
mod watch;

pub(crate) use api::Api;
pub(crate) use discovery::{Answer, Discovery};
pub(crate) use registry::{Handle, InformerStatus, Informers};
pub(crate) use review::Reviewer;
pub(crate) use schema::Schemas;
#[cfg(feature = "fuzzing")]
pub(crate) use watch::Decoder;
