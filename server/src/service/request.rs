//! The requests of Watch, Get and List. A check reports all of a request's bad fields at once.

use std::sync::Arc;

use super::{Call, Rpc};
use crate::{
    cache::{ClientState, Held, SnapshotReason, Start},
    error::{Error, Violations},
    model::{Resource, ResourceVersion},
    query::{Query, RawQuery},
};

const MAX_VERSION_BYTES: usize = 256;
const MAX_WRITTEN: usize = 64;
/// Sorting more fingerprints than this would hold up other streams.
const MAX_SORTED_INLINE: usize = 16 << 10;

pub(crate) struct WatchRequest {
    pub query: Option<RawQuery>,
    pub cursor: String,
    pub resource_version: String,
    pub wait_for_kind: bool,
    pub held: Vec<u64>,
}

/// For Get and List.
pub(crate) struct ReadRequest {
    pub query: Option<RawQuery>,
    pub min_resource_version: String,
    pub written: Vec<KindVersion>,
}

/// Of an object that the client wrote.
pub(crate) struct KindVersion {
    pub api_version: String,
    pub kind: String,
    pub resource_version: String,
}

impl KindVersion {
    fn is_of(&self, resource: &Resource) -> bool {
        let group = self.api_version.split_once('/').map_or("", |(group, _)| group);
        (group, &*self.kind) == (&resource.group, &resource.kind)
    }
}

/// A request that has been checked.
pub(super) struct Subscription {
    pub query: Query,
    pub client: ClientState,
    pub wait_for_kind: bool,
}

impl WatchRequest {
    pub(super) async fn check(self, call: &Call) -> Result<Subscription, Error> {
        let mut violations = Violations::default();
        let query = call.parse(self.query.as_ref(), &mut violations);
        let version = violations.check("resource_version", version(&self.resource_version));
        if version.is_some() && !self.cursor.is_empty() {
            violations.add("resource_version", "cannot be combined with cursor");
        }
        if version.is_some() && !self.held.is_empty() {
            violations.add("held", "cannot be combined with resource_version");
        }
        let query = violations.finish(query)?;
        let client = match version {
            Some(version) => ClientState::new(Start::After(version)),
            None => call.resuming(&self.cursor, self.held).await?,
        };
        Ok(Subscription { query, client, wait_for_kind: self.wait_for_kind })
    }
}

impl Call {
    /// The state of a client that brings this cursor and these fingerprints.
    pub(super) async fn resuming(
        &self,
        cursor: &str,
        held: Vec<u64>,
    ) -> Result<ClientState, Error> {
        let (mut client, count) = (ClientState::resuming(cursor), held.len());
        let permit = self.quota.permit();
        let sort = move || Held::new(held, permit).map(Arc::new);
        client.held = match count {
            0 => None,
            1..=MAX_SORTED_INLINE => sort(),
            _ => self.spawn(sort).finished().await?,
        };
        Ok(client)
    }
}

impl ReadRequest {
    pub(super) async fn check(&self, call: &Call) -> Result<Subscription, Error> {
        let mut violations = Violations::default();
        let mut query = call.parse(self.query.as_ref(), &mut violations);
        if call.rpc == Rpc::Get {
            query.namespace_required = Some("as Get reads one object");
            if self.query.as_ref().is_some_and(|query| query.name.is_empty()) {
                violations.add("query.name", "is required; use List for several objects");
            }
        }
        let mut at_least =
            violations.check("min_resource_version", version(&self.min_resource_version));
        let written = violations.check("written", self.written_versions());
        let query = violations.finish(query)?;
        if !written.is_empty() {
            let discovery = &call.gateway.discovery;
            let resource = match discovery.latest().find(&query.kind) {
                Some(known) => Some(known),
                None => discovery.fresh().await.find(&query.kind),
            };
            let is_relevant =
                |it: &KindVersion| resource.as_ref().is_some_and(|kind| it.is_of(kind));
            let relevant = written.into_iter().filter(|(written, _)| is_relevant(written));
            let versions = at_least.into_iter().chain(relevant.map(|(_, version)| version));
            at_least = versions.reduce(|a, b| if a < b { b } else { a });
        }
        let start = at_least.map_or(Start::Cursor(SnapshotReason::Initial), Start::AtLeast);
        Ok(Subscription { query, client: ClientState::new(start), wait_for_kind: false })
    }

    fn written_versions(&self) -> Result<Vec<(&KindVersion, ResourceVersion)>, String> {
        if self.written.len() > MAX_WRITTEN {
            return Err(format!("takes at most {MAX_WRITTEN} kinds"));
        }
        let versions =
            self.written.iter().map(|written| match version(&written.resource_version)? {
                Some(version) if !written.api_version.is_empty() && !written.kind.is_empty() => {
                    Ok((written, version))
                }
                _ => Err("each needs an api_version, a kind and a resource_version".into()),
            });
        versions.collect()
    }
}

fn version(text: &str) -> Result<Option<ResourceVersion>, String> {
    if text.len() > MAX_VERSION_BYTES {
        return Err(format!("is over {MAX_VERSION_BYTES} bytes, so it is no resourceVersion"));
    }
    // The apiserver reads "007" as 7.
    let is_numeric = ResourceVersion::new(text).is_numeric();
    let text = if is_numeric { text.trim_start_matches('0') } else { text };
    Ok((!text.is_empty()).then(|| ResourceVersion::new(text)))
}
