//! The load client, which is the same for the apiserver and the gateway up to the wire format.

mod connection;
pub mod pods;
pub mod secrets;
mod subscribers;
mod subscription;
mod tracker;
pub mod wire;
mod writer;

pub use connection::{Endpoint, Server};
pub use subscribers::{Delivery, Subscribers};
pub use subscription::{Selection, Subscription};
pub use tracker::{REFERENCES_PER_OBSERVER, Tracker};
pub use writer::{Load, STAMP_PATH, Write, Written};
