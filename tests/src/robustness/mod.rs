//! Random writes and faults, with recorded histories checked against each promise.
//!
//! A run is a series of rounds against one cluster and two gateways. Each round has subscribers and
//! a history of its own, which is checked and then dropped, so a run of any length stays small.

pub mod checks;
mod footprint;
mod greedy;
mod history;
mod informer;
mod model;
mod plan;
mod query_spec;
mod replica;
mod subscriber;
mod suite;
mod trace;
mod writer;

pub use footprint::{Footprint, Growth};
pub use history::{History, UpstreamLog};
pub use informer::{Informer, Scope};
pub use query_spec::{Projection, QuerySpec};
pub use subscriber::{Caller, Subscriber};
pub use suite::{Report, run};
pub use trace::{Access, ClientState, ClientType, Object, Rpc, Step, Trace};
