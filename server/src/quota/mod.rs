//! Bounds on what callers may use, and the means to enforce them.

mod bytes;
mod fair;
mod limits;
mod workers;

pub(crate) use bytes::{Permit, Quota, Quotas};
pub(crate) use fair::{FairLimiter, Seat};
pub use limits::Limits;
pub(crate) use limits::{Limit, limit};
pub(crate) use workers::{TIME_SLICE, Worker, Workers};
