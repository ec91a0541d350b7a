//! How a query gets an informer, keeps it and loses it. Watches, reads, the entries of
//! ReplaceWatches and the references of Track all go through this.
//!
//! ```text
//! Query --resolve, authorize--> ResolvedQuery --acquire--> Attachment
//!   ^  |                                                     |  |
//!   +--+ Retry: the kind is not served, or a review timed out|  +-> a narrower informer
//!   +--------------------------------------------------------+ the kind or the grant is gone
//! ```

use std::{collections::HashMap, hash::BuildHasher, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use tokio::time::{Instant, sleep_until};

use super::{Call, Rpc, merger};
use crate::{
    auth::{self, Caller, Grant, GrantStatus, Subject, Verb},
    cache::{CallerId, Cursor, Detach, Owner, QueryHash, Wake},
    error::{Error, Quoted, Reason},
    model::{Content, Encoding, Resource, ResourceRef},
    query::{Namespaces, Query, SelectableFields, Selection},
    upstream::{Demand, Discovery, DiscoveryResult, InformerHandle, Scope},
};

/// Resolves any number of queries against one result of discovery.
pub(super) struct Resolver<'a> {
    call: &'a Call,
    verb: Verb,
    discovered: DiscoveryResult,
    /// Discovery is asked again for the first unknown kind only.
    refreshed: bool,
    /// Why each unknown kind is unknown. Finding similar names to suggest is slow.
    unknown: HashMap<ResourceRef, Error>,
}

/// A query whose kind is served, and which the caller is allowed to make.
pub(super) struct ResolvedQuery {
    pub resource: Arc<Resource>,
    pub selection: Arc<Selection>,
    /// Empty without authentication.
    grants: Box<[Arc<Grant>]>,
    /// Set if each namespace has yet to be authorized alone.
    subject: Option<Box<Subject>>,
}

/// A query's hold on the informer that serves it.
pub(super) struct Attachment {
    pub informer: InformerHandle,
    pub selection: Arc<Selection>,
    grants: Box<[Arc<Grant>]>,
}

/// When to try again to attach. With neither field set, it is never due.
#[derive(Clone, Default)]
pub(super) struct Retry {
    /// Once discovery differs from this.
    discovered: Option<Box<DiscoveryResult>>,
    at: Option<Instant>,
}

impl<'a> Resolver<'a> {
    pub fn new(call: &'a Call) -> Self {
        let verb = match call.rpc {
            Rpc::Get | Rpc::RestGet => Verb::Get,
            Rpc::List | Rpc::RestList => Verb::List,
            _ => Verb::Watch,
        };
        Self::with_verb(call, verb)
    }

    pub fn with_verb(call: &'a Call, verb: Verb) -> Self {
        let discovered = call.gateway.discovery.latest();
        Self { call, verb, discovered, refreshed: false, unknown: HashMap::new() }
    }

    /// After a transient error, [`Resolver::retry`] says when to try again.
    pub async fn attach(&mut self, query: &Query) -> Result<Attachment, Error> {
        self.resolve(query).await?.attach(self.call)
    }

    pub async fn resolve(&mut self, query: &Query) -> Result<ResolvedQuery, Error> {
        if self.claim_refresh(query) {
            self.discovered = self.call.gateway.discovery.fresh().await;
        }
        let resource =
            self.discovered.find(&query.kind).map_or_else(|| self.unknown_kind(query), Ok)?;
        self.authorize(query, resource).await
    }

    /// Resolves without waiting for the kind, so that a request can be acknowledged. `None` if the
    /// kind is not served yet, or the apiserver could not say whether the caller is authorized.
    pub async fn try_resolve(&mut self, query: &Query) -> Result<Option<ResolvedQuery>, Error> {
        if self.claim_refresh(query) {
            self.discovered = self.call.gateway.discovery.recent().await;
        }
        let Some(resource) = self.discovered.find(&query.kind) else { return Ok(None) };
        match self.authorize(query, resource).await {
            Err(error) if error.is_transient() => Ok(None),
            resolved => resolved.map(Some),
        }
    }

    pub fn retry(&self, query: &Query) -> Retry {
        match self.discovered.find(&query.kind) {
            None => Retry { discovered: Some(Box::new(self.discovered.clone())), at: None },
            Some(_) => Retry::after(auth::RETRY),
        }
    }

    fn claim_refresh(&mut self, query: &Query) -> bool {
        self.discovered.find(&query.kind).is_none() && !std::mem::replace(&mut self.refreshed, true)
    }

    fn unknown_kind(&mut self, Query { kind, .. }: &Query) -> Result<Arc<Resource>, Error> {
        if let Some(error) = self.unknown.get(kind) {
            return Err(error.clone());
        }
        self.discovered.resolve(kind).inspect_err(|error| {
            self.unknown.insert(kind.clone(), error.clone());
        })
    }

    /// Checks the query against its kind and the caller's permissions. No informer starts before.
    async fn authorize(
        &self,
        query: &Query,
        resource: Arc<Resource>,
    ) -> Result<ResolvedQuery, Error> {
        // A custom kind's fields are taken on trust at first, so that a caller who is not authorized
        // cannot make the gateway fetch a schema.
        let unconfirmed = SelectableFields::needing_schema(&resource, &query.fields);
        let selection = Arc::new(query.select(&resource, &unconfirmed)?);
        let (grants, subject) = match &self.call.caller {
            Some(caller) => authorize(caller, self.verb, &resource, &selection).await?,
            None => Default::default(),
        };
        if !unconfirmed.is_empty() {
            let schemas = &self.call.gateway.schemas;
            // Only to reject the fields that the CRD does not declare selectable.
            query.select(&resource, &schemas.selectable_fields(&resource, &unconfirmed).await?)?;
        }
        Ok(ResolvedQuery {
            resource,
            selection,
            grants: grants.into(),
            subject: subject.map(Box::new),
        })
    }
}

/// For several namespaces, a right across the cluster is tried first: it needs only one review.
async fn authorize(
    caller: &Caller,
    verb: Verb,
    resource: &Arc<Resource>,
    selection: &Selection,
) -> Result<(Vec<Arc<Grant>>, Option<Subject>), Error> {
    let whole = caller.authorize(verb, resource, selection).await;
    let Some(namespaces) = selection.namespaces.as_deref() else { return Ok((vec![whole?], None)) };
    let mut grants = match whole {
        Err(error) if error.reason == Reason::Forbidden => Vec::new(),
        whole => vec![whole?],
    };
    let is_confined = grants.is_empty();
    match namespaces {
        Namespaces::Listed(names) => {
            for namespace in names.iter().filter(|_| is_confined).cloned() {
                let within = Selection { namespace, ..selection.clone() };
                grants.push(caller.authorize(verb, resource, &within).await?);
            }
            Ok((grants, None))
        }
        Namespaces::Selected(_) => {
            for verb in [Verb::List, Verb::Watch] {
                let (namespaces, all) = (Resource::namespaces().into(), Selection::default());
                grants.push(caller.authorize(verb, &namespaces, &all).await?);
            }
            Ok((grants, is_confined.then(|| caller.subject())))
        }
    }
}

impl ResolvedQuery {
    /// A cursor of the same query in JSON can only be replayed in JSON, which is worth more than
    /// the client's preference.
    pub fn continuing(mut self, cursor: &Cursor) -> Self {
        if self.selection.encoding == Encoding::Protobuf {
            let json = Selection { encoding: Encoding::Json, ..Selection::clone(&self.selection) };
            if cursor.query == QueryHash::of(&self.resource, &json) {
                self.selection = Arc::new(json);
            }
        }
        self
    }

    pub fn attach(self, call: &Call) -> Result<Attachment, Error> {
        let Self { resource, selection, grants, subject } = self;
        let demand = demand(call, &resource, &selection);
        let informer = match selection.namespaces.clone() {
            Some(namespaces) => {
                merger::acquire(call, demand.scope, namespaces, subject.map(|it| *it))
            }
            None => call.gateway.informers.acquire(&demand),
        };
        Ok(Attachment { informer: informer?, selection, grants })
    }
}

fn demand(call: &Call, resource: &Arc<Resource>, selection: &Selection) -> Demand<'static> {
    let (content, encoding) = match call.rpc {
        Rpc::Track => (selection.content_for_triggers(), Encoding::Json),
        // It would cost a body in each namespace, to return one.
        Rpc::Get if selection.namespaces.is_some() => (Content::Metadata, Encoding::Json),
        _ => (selection.content(), selection.encoding),
    };
    let scope = Scope { encoding, ..Scope::of(resource, selection, content) };
    Demand { scope, can_fetch: call.rpc == Rpc::Get, siblings: &[] }
}

impl Attachment {
    /// Data may be sent only while this is `Allowed`. After `Revoked`, start over: the caller may
    /// still have a narrower permission that covers the query.
    pub fn grant_status(&self) -> GrantStatus {
        let worst =
            self.grants.iter().map(|grant| grant.status()).max_by_key(GrantStatus::severity);
        worst.unwrap_or(GrantStatus::Allowed)
    }

    /// Whether an object is to be sent whole, and the informer has only its metadata, or has it in
    /// another encoding.
    pub fn lacks_body(&self) -> bool {
        let Scope { content, encoding, .. } = *self.informer.scope();
        self.selection.content() == Content::Full
            && (content, encoding) != (Content::Full, self.selection.encoding)
    }

    /// Replaces an informer that cannot serve the query. `None` means to resolve the query again.
    pub fn reattach(&self, why: Detach, call: &Call) -> Result<Option<Self>, Error> {
        let Self { informer, selection, grants } = self;
        Err(match why {
            Detach::Unserved => return Ok(None),
            Detach::Refused(error) => {
                let demand = demand(call, informer.resource(), selection);
                let informer =
                    call.gateway.informers.acquire_instead((informer, error), &demand)?;
                let (selection, grants) = (selection.clone(), grants.clone());
                return Ok(Some(Self { informer, selection, grants }));
            }
            Detach::Expired => {
                let message = "the changes after that resource_version are not all known; \
                               list again, or resume by cursor";
                Error::new(Reason::Expired, message)
            }
            Detach::BadVersion(field) => {
                Error::invalid(field, "must be a decimal number for this kind")
            }
            Detach::FutureVersion(version) => {
                let version = Quoted(version.as_str());
                let message = format!("the cluster has not reached resourceVersion {version}");
                Error::new(Reason::NotCaughtUp, message)
            }
            Detach::Aborted => Error::new(
                Reason::UpstreamUnavailable,
                "the informer stopped unexpectedly; try again",
            ),
        })
    }
}

impl Call {
    /// What a cache has to know of the subscriber or dependency that reads an attachment.
    pub(super) fn owner(&self, waker: Arc<dyn Wake>, token: u32) -> Owner {
        Owner { caller: self.caller_id(), waker, token }
    }

    pub(super) fn caller_id(&self) -> CallerId {
        self.gateway.hasher.hash_one(&self.user) as CallerId
    }
}

impl Retry {
    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub fn after(delay: Duration) -> Self {
        Self { discovered: None, at: Some(Instant::now() + delay) }
    }

    /// Makes this due as soon as either of the two is.
    pub fn merge(&mut self, other: Self) {
        self.discovered = self.discovered.take().or(other.discovered);
        self.at = self.at.into_iter().chain(other.at).min();
    }

    pub async fn due(&self, discovery: &Discovery) {
        // A timer would take up to a millisecond even for a time that has passed.
        if self.at.is_some_and(|at| at <= Instant::now()) {
            return;
        }
        let changed = self.discovered.as_deref().map(|known| discovery.change_from(known));
        tokio::select! {
            Some(_) = OptionFuture::from(changed) => {}
            Some(()) = OptionFuture::from(self.at.map(sleep_until)) => {}
            else => std::future::pending().await,
        }
    }
}
