//! Checks Track requests, and attaches references that had to wait. Unlike the rest of Track, this
//! may wait for the apiserver.

use std::{sync::Arc, time::Duration};

use super::{Observer, ReferenceKey, table::Id};
use crate::{
    error::{Error, Violations},
    query::{Query, RawQuery},
    service::{
        Call, Mode,
        ack::{MAX_KEY_BYTES, check_item_count},
        attachment::{Attachment, ResolvedQuery, Resolver, Retry},
    },
};

/// Longer than any stream lasts, and short enough to add to a clock.
const MAX_LEASE: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) struct TrackRequest {
    pub id: u32,
    pub observer: Observer,
    pub mode: Mode,
    pub references: Vec<RawQuery>,
    pub lease: Option<Duration>,
}

pub(super) struct CheckedRequest {
    pub id: u32,
    pub observer: Arc<Observer>,
    pub mode: Mode,
    pub lease: Option<Duration>,
    /// `Ok(None)` is a reference whose kind or permission is not known yet.
    pub items: Vec<(ReferenceKey, Result<Option<ResolvedQuery>, Error>)>,
}

/// The outcome for each reference, and when to try again those with a transient error.
pub(super) type Attempts = (Vec<(Id, ReferenceKey, Result<Attachment, Error>)>, Retry);

pub(super) async fn check(call: Arc<Call>, request: TrackRequest) -> Result<CheckedRequest, Error> {
    let TrackRequest { id, observer, mode, references, lease } = request;
    check_item_count(references.len())?;
    let (observer, mut shared) = (Arc::new(observer), Violations::default());
    check_observer(&observer, &mut shared);
    if lease.is_some_and(|lease| lease.is_zero()) {
        shared.add("lease", "must be positive, or unset");
    }
    let (mut items, mut resolver) = (Vec::with_capacity(references.len()), Resolver::new(&call));
    for reference in references {
        tokio::task::consume_budget().await;
        let key = ReferenceKey::new(&observer, &reference);
        let resolved = match parse(&call, &observer, reference, shared.clone()) {
            _ if mode == Mode::Remove => Ok(None),
            Ok(query) => resolver.try_resolve(&query).await,
            Err(error) => Err(error),
        };
        match resolved {
            Err(error) if error.ends_stream() => return Err(error),
            resolved => items.push((key, resolved)),
        }
    }
    let lease = lease.map(|lease| lease.min(MAX_LEASE));
    Ok(CheckedRequest { id, observer, mode, lease, items })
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
    if reference.namespace.is_empty() {
        let namespace = &observer.namespace;
        reference.namespace = namespace[..namespace.floor_char_boundary(MAX_KEY_BYTES)].into();
    }
    let mut query = call.parse(Some(&reference), &mut violations);
    if reference.namespace.is_empty() {
        query.namespace_required = Some("as the observer has none; \"*\" means all");
    }
    let RawQuery { name, label_selector, field_selector, filter, .. } = &reference;
    if [name, label_selector, field_selector, filter].iter().all(|text| text.is_empty()) {
        violations.add("query.name", "is required in a reference that has no selector or filter");
    }
    violations.finish(query)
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
