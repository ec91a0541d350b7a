//! What one subscriber was sent for one query, in the same terms for every RPC and client.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use serde::Serialize;
use serde_json::Value;

use super::QuerySpec;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Object {
    /// `NAMESPACE/NAME`.
    pub key: String,
    pub uid: String,
    pub version: u64,
    /// A hash of the body, without its resourceVersion.
    pub content: u64,
}

pub type Objects = BTreeMap<String, Object>;

impl Object {
    pub fn of(mut body: Value) -> Self {
        let (key, version) = (key_of(&body), version_of(&body));
        let uid = body["metadata"]["uid"].as_str().unwrap().into();
        body["metadata"]["resourceVersion"].take();
        shorten(&mut body);
        let mut hasher = DefaultHasher::new();
        body.hash(&mut hasher);
        Self { key, uid, version, content: hasher.finish() }
    }
}

pub fn key_of(body: &Value) -> String {
    let field = |name| body["metadata"][name].as_str().unwrap();
    format!("{}/{}", field("namespace"), field("name"))
}

pub fn version_of(body: &Value) -> u64 {
    body["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

/// Replaces the filler that makes an object large with its length.
pub fn shorten(body: &mut Value) {
    if let Some(filler) = body.pointer_mut("/spec/filler")
        && let Some(text) = filler.as_str()
    {
        *filler = text.len().into();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Cause {
    Deleted,
    Unselected,
    Inferred,
    Unserved,
    Missing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Step {
    /// A raw client opened a stream. The SDK hides this.
    Connected,
    /// A raw client lost its stream for this reason, and will try again.
    Disconnected(String),
    /// The query was refused or ended for good.
    Failed(String),
    Snapshot,
    /// The SDK does not say at which version.
    Synced(Option<u64>),
    Added(Object),
    /// The object that a raw client had sent this fingerprint for, if any.
    Kept(Option<Object>),
    Modified(Object),
    Deleted(Object, Cause),
    Pending(String),
    Stale(String),
    Live(String),
    CatchUp(u64),
    /// The changed object's key, and the informer's version.
    Triggered(String, u64),
}

impl Step {
    /// The object whose body it carries.
    pub fn object(&self) -> Option<&Object> {
        match self {
            Self::Added(object) | Self::Modified(object) | Self::Deleted(object, _) => Some(object),
            _ => None,
        }
    }

    fn key(&self) -> Option<&str> {
        match self {
            Self::Kept(object) => object.as_ref(),
            _ => self.object(),
        }
        .map(|object| &*object.key)
    }

    pub fn trigger_version(&self) -> Option<u64> {
        match self {
            Self::CatchUp(version) | Self::Triggered(_, version) => Some(*version),
            _ => None,
        }
    }

    /// Whether it says that the changes before it were a diff, with intermediate states skipped.
    pub fn ends_diff(&self) -> bool {
        matches!(self, Self::Live(reason) if reason == "RELISTED" || reason == "RESYNCED")
    }
}

/// The format of [`crate::describe`].
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |key: &str| key.trim_start_matches("default/").to_owned();
        match self {
            Self::Connected => write!(f, "connected"),
            Self::Disconnected(reason) => write!(f, "disconnected {reason}"),
            Self::Failed(reason) => write!(f, "failed {reason}"),
            Self::Snapshot => write!(f, "snapshot"),
            Self::Synced(_) => write!(f, "synced"),
            Self::Added(object) => write!(f, "added {}", name(&object.key)),
            Self::Kept(_) => write!(f, "kept {}", name(self.key().unwrap_or("nothing"))),
            Self::Modified(object) => write!(f, "modified {}", name(&object.key)),
            Self::Deleted(object, cause) => {
                write!(f, "{} {}", format!("{cause:?}").to_lowercase(), name(&object.key))
            }
            Self::Pending(reason) => write!(f, "pending {reason}"),
            Self::Stale(reason) => write!(f, "stale {reason}"),
            Self::Live(reason) => write!(f, "live {reason}"),
            Self::CatchUp(_) => write!(f, "catch-up"),
            Self::Triggered(key, _) => write!(f, "triggered {}", name(key)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Rpc {
    Watch,
    ReplaceWatches,
    Track,
}

/// An RPC, and whether it is called through the SDK or with a stock gRPC client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ClientType {
    pub rpc: Rpc,
    pub sdk: bool,
}

impl ClientType {
    pub fn all() -> impl Iterator<Item = Self> {
        let rpcs = [Rpc::Watch, Rpc::ReplaceWatches, Rpc::Track];
        rpcs.into_iter().flat_map(|rpc| [false, true].map(|sdk| Self { rpc, sdk }))
    }
}

/// What the apiserver would say to this caller's query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Access {
    Granted,
    Denied,
    /// Granted until the round's `revoked_at`.
    Revoked,
}

#[derive(Clone, Debug, Serialize)]
pub struct Trace {
    pub client_type: ClientType,
    pub spec: QuerySpec,
    pub access: Access,
    /// Its reader stopped for a while.
    pub stalled: bool,
    pub steps: Vec<(Duration, Step)>,
}

impl Trace {
    pub fn new(client_type: ClientType, spec: QuerySpec) -> Self {
        Self { client_type, spec, access: Access::Granted, stalled: false, steps: Vec::new() }
    }

    pub fn is_tracker(&self) -> bool {
        self.client_type.rpc == Rpc::Track
    }

    /// A trace for each of [`QuerySpec::ordered_parts`], without the objects of the others.
    pub fn ordered_parts(&self) -> Vec<Self> {
        let part = |spec: QuerySpec| {
            let mut part = Self { spec, ..self.clone() };
            if self.spec.is_merged() {
                part.steps.retain(|(_, step)| step.key().is_none_or(|key| part.spec.spans(key)));
            }
            part
        };
        self.spec.ordered_parts().into_iter().map(part).collect()
    }

    /// How often a raw client's stream was resumed from a history, with no snapshot or relist.
    pub fn replays(&self) -> usize {
        let (mut state, mut follows_diff) = (ClientState::default(), false);
        let ends_replay = |(_, step): &&(Duration, Step)| {
            let ends_replay = matches!(step, Step::Synced(Some(_))) && state.snapshot.is_none();
            state.apply(step);
            !std::mem::replace(&mut follows_diff, step.ends_diff()) && ends_replay
        };
        self.steps.iter().filter(ends_replay).count()
    }

    /// How many objects a raw client was not sent again.
    pub fn kept(&self) -> usize {
        self.steps.iter().filter(|(_, step)| matches!(step, Step::Kept(_))).count()
    }

    pub fn state(&self) -> ClientState {
        self.state_at(Duration::MAX)
    }

    pub fn state_at(&self, time: Duration) -> ClientState {
        let mut state = ClientState::default();
        self.steps.iter().filter(|(at, _)| *at <= time).for_each(|(_, step)| state.apply(step));
        state
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let client = if self.client_type.sdk { "SDK" } else { "raw" };
        let stalled = if self.stalled { "stalled " } else { "" };
        write!(f, "{stalled}{client} {:?} of {}", self.client_type.rpc, self.spec)
    }
}

/// What a client holds and believes, if it applies steps as the protocol tells it to.
#[derive(Clone, Debug, Default)]
pub struct ClientState {
    pub objects: Objects,
    /// The objects so far of an unfinished snapshot.
    pub snapshot: Option<Objects>,
    synced: bool,
    degraded: bool,
}

impl ClientState {
    pub fn is_live(&self) -> bool {
        self.synced && !self.degraded && self.snapshot.is_none()
    }

    pub fn apply(&mut self, step: &Step) {
        match step {
            Step::Connected | Step::Disconnected(_) | Step::Failed(_) => {
                (self.synced, self.degraded, self.snapshot) = (false, false, None);
            }
            Step::Snapshot => self.snapshot = Some(Objects::new()),
            Step::Synced(_) => {
                self.synced = true;
                if let Some(snapshot) = self.snapshot.take() {
                    self.objects = snapshot;
                }
            }
            Step::Kept(None) => {}
            Step::Added(object) | Step::Modified(object) | Step::Kept(Some(object)) => {
                let objects = self.snapshot.as_mut().unwrap_or(&mut self.objects);
                objects.insert(object.key.clone(), object.clone());
            }
            Step::Deleted(object, _) => drop(self.objects.remove(&object.key)),
            Step::Pending(reason) if reason == "UNKNOWN_KIND" && !self.synced => {
                (self.objects, self.degraded) = (Objects::new(), true);
            }
            Step::Pending(_) | Step::Stale(_) => self.degraded = true,
            Step::Live(_) => self.degraded = false,
            Step::CatchUp(_) | Step::Triggered(..) => self.synced = true,
        }
    }
}
