//! Who is calling, and what the apiserver would let them see.

mod access;
mod authorizer;
mod cache;
mod caller;
mod grant;
mod subject;
mod user;

use std::time::Duration;

pub(crate) use access::{Access, Verb};
pub(crate) use authorizer::Authorizer;
use cache::Reuse;
pub(crate) use caller::Caller;
pub(crate) use grant::{Grant, GrantStatus, Validity};
pub(crate) use subject::Subject;
pub(crate) use user::{Certificate, Credentials, User};

/// How soon to ask again after a review that the apiserver did not answer.
pub(crate) const RETRY: Duration = Duration::from_secs(1);
