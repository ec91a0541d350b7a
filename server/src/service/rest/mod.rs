//! Gets, lists and watches as the apiserver defines them. Unlike a gRPC stream, one of these never
//! reports trouble: it is left to the apiserver if it has not begun, and otherwise it ends.

mod open;
mod reader;

use std::time::Duration;

pub(crate) use reader::{Ended, Reader};

use crate::model::{Content, Encoding, ResourceVersion};

/// What the path and the parameters ask for. A text that was not given is empty.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct RestRequest {
    pub group: String,
    pub version: String,
    pub plural: String,
    pub namespace: String,
    pub name: String,
    pub label_selector: String,
    pub field_selector: String,
    pub semantics: Semantics,
    /// Those that the client takes, the best first.
    pub formats: Vec<Format>,
    /// How long it may wait for the cache, if the client has a timeout.
    pub max_wait: Option<Duration>,
}

/// What a `resourceVersion` and a `resourceVersionMatch` mean together.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Semantics {
    #[default]
    MostRecent,
    Any,
    NotOlderThan(ResourceVersion),
    /// Only the changes since.
    After(ResourceVersion),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub encoding: Encoding,
    pub content: Content,
}
