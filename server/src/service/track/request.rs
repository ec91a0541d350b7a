//! Checks Track requests, and attaches references that had to wait. Unlike the rest of Track, this
//! may wait for the apiserver.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};

use super::{Observer, ReferenceKey, table::Id};
use crate::{
    error::{Error, Reason, Violations},
    model::names,
    query::{Etag, Query, RawQuery},
    quota::Permit,
    service::{
        Ack, Call, Items, Mode,
        ack::MAX_KEY_BYTES,
        attachment::{Attachment, ResolvedQuery, Resolver, Retry},
    },
};

/// Longer than any stream lasts, and short enough to add to a clock.
const MAX_LEASE: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) struct TrackRequest {
    pub id: u32,
    pub observer: Observer,
    pub mode: Mode,
    pub references: Items<RawQuery>,
    pub lease: Option<Duration>,
    pub etag: String,
    pub confined: bool,
    pub allow_whole_kind: bool,
}

pub(super) struct CheckedRequest {
    /// With the rejections so far.
    pub ack: Ack,
    pub observer: Arc<Observer>,
    pub mode: Mode,
    pub lease: Option<Duration>,
    /// What the client read for the one reference.
    pub etag: Option<Etag>,
    /// Each with its index. One that is not resolved is attached later.
    pub accepted: Vec<(usize, ReferenceKey, Option<ResolvedQuery>)>,
    /// Those that the request removes, or that were rejected.
    pub removed: BTreeSet<ReferenceKey>,
    /// For the log.
    pub first_rejection: Option<(ReferenceKey, Error)>,
    /// For the resolved queries.
    pub permit: Permit,
    /// Their charge stands for the keys in `accepted` and `removed`.
    items: Items<RawQuery>,
}

/// The outcome for each reference, and when to try again those whose error may pass.
pub(super) type Attempts = (Vec<(Id, ReferenceKey, Result<Attachment, Error>)>, Retry);

pub(super) async fn check(call: Arc<Call>, request: TrackRequest) -> Result<CheckedRequest, Error> {
    let TrackRequest {
        id,
        observer,
        mode,
        mut references,
        lease,
        etag,
        confined,
        allow_whole_kind,
    } = request;
    let (observer, mut shared) = (Arc::new(observer), Violations::default());
    check_observer(&observer, &mut shared);
    // An invalid observer has no references, and can be too large to compare once per item.
    let has_references = shared.clone().finish(()).is_ok();
    if lease.is_some_and(|lease| lease.is_zero()) {
        shared.add("lease", "must be positive, or unset");
    }
    let etag = shared.check("etag", (!etag.is_empty()).then(|| etag.parse()).transpose());
    if etag.is_some() && references.len() != 1 {
        shared.add("etag", "needs a request with just one reference");
    }
    if confined && !observer.namespace.is_empty() && !names::is_dns_label(&observer.namespace) {
        shared.add("observer.namespace", "must be one namespace, to confine references to it");
    }
    let mut checked = CheckedRequest {
        ack: references.ack(id)?,
        observer: observer.clone(),
        mode,
        lease: lease.map(|lease| lease.min(MAX_LEASE)),
        etag,
        accepted: Vec::new(),
        removed: BTreeSet::new(),
        first_rejection: None,
        permit: call.quota.request_permit(),
        items: references,
    };
    // Renewing a large set must not need room for a second copy. Queries beyond this are resolved
    // again when they are attached.
    let room = call.quota.available() / 2;
    let (mut references, mut resolver) = (checked.items.stream().boxed(), Resolver::new(&call));
    while let Some((index, mut reference)) = references.try_next().await? {
        if confined {
            (reference.namespace, reference.namespace_selector) =
                (own_namespace(&observer), "".into());
        }
        let key = ReferenceKey::new(&observer, &reference);
        if mode != Mode::Remove {
            let mut violations = shared.clone();
            if !allow_whole_kind && !is_narrowed(&reference) {
                let problem = "is required in a reference that has no selector, filter or owner_uid, \
                               unless the request has allow_whole_kind";
                violations.add("query.name", problem);
            }
            let resolved = match parse(&call, &observer, reference.clone(), violations) {
                Ok(query) => resolver.try_resolve(&query).await,
                // A quota that is short only for now must not cost a reference its renewal.
                Err(error) if error.retry_after.is_some() => Ok(None),
                Err(error) => Err(error),
            };
            match resolved {
                Ok(resolved) => {
                    let (permit, bytes) = (&mut checked.permit, key.weight());
                    let kept =
                        resolved.filter(|_| permit.bytes() < room && permit.grow(bytes).is_ok());
                    checked.accepted.push((index, key, kept));
                    continue;
                }
                Err(error) if error.ends_stream() => return Err(error),
                Err(error) => {
                    checked.first_rejection.get_or_insert_with(|| (key.clone(), error.clone()));
                    checked.ack.reject(index, String::new(), Some(reference), error);
                }
            }
        }
        if has_references && mode != Mode::Replace {
            checked.removed.insert(key);
        }
    }
    drop(references);
    Ok(checked)
}

/// Tries to attach references that have no informer.
pub(super) async fn attach(call: Arc<Call>, references: Vec<(Id, ReferenceKey)>) -> Attempts {
    let (mut resolver, mut attempts, mut retry) =
        (Resolver::new(&call), Vec::new(), Retry::default());
    for (id, key) in references {
        tokio::task::consume_budget().await;
        let attached = async {
            let query = parse(&call, &key.observer, key.query(), Violations::default())?;
            resolver.attach(&query).await.inspect_err(|error| {
                if error.is_transient() {
                    retry.merge(resolver.retry(&query));
                }
            })
        };
        let attached = attached.await;
        if let Err(Error { reason: Reason::LimitExceeded, retry_after: Some(delay), .. }) = attached
        {
            retry.merge(Retry::after(delay));
        }
        attempts.push((id, key, attached));
    }
    (attempts, retry)
}

fn parse(
    call: &Call,
    observer: &Observer,
    mut reference: RawQuery,
    mut violations: Violations,
) -> Result<Query, Error> {
    if reference.namespace.is_empty() && reference.namespace_selector.is_empty() {
        reference.namespace = own_namespace(observer);
    }
    let mut query = call.parse(Some(&reference), &mut violations);
    if reference.namespace.is_empty() {
        query.namespace_required = Some("as the observer has none; \"*\" means all");
    }
    violations.finish(query)
}

fn own_namespace(Observer { namespace, .. }: &Observer) -> String {
    namespace[..namespace.floor_char_boundary(MAX_KEY_BYTES)].into()
}

fn is_narrowed(query: &RawQuery) -> bool {
    let selectors = [&query.label_selector, &query.field_selector, &query.namespace_selector];
    selectors
        .into_iter()
        .chain([&query.name, &query.filter, &query.owner_uid])
        .any(|it| !it.is_empty())
}

fn check_observer(Observer { namespace, name, kind }: &Observer, violations: &mut Violations) {
    if name.is_empty() {
        violations.add("observer.name", "is required");
    }
    for (field, text) in
        [("observer.namespace", namespace), ("observer.name", name), ("observer.kind", kind)]
    {
        if text.len() > MAX_KEY_BYTES {
            violations.add(field, format!("is over the limit of {MAX_KEY_BYTES} bytes"));
        }
    }
}
