//! What Track has to ask others: about new references, those that wait, and rights that are due.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use watchgate_proto::v1 as pb;

use super::table::{Id, Key};
use crate::{
    auth::Grant,
    cache::Selection,
    error::{Error, Violations},
    kinds::Resource,
    query::Query,
    session::{
        Admission, Call,
        ack::{MAX_KEY_BYTES, Mode, check_request},
    },
    upstream::Answer,
};

const RECHECKS_AT_ONCE: usize = 8;
/// Longer than any stream lasts, and short enough to add to a clock.
const LONGEST_LEASE: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(super) struct Request {
    pub id: u32,
    pub observer: pb::Observer,
    pub mode: Mode,
    pub lease: Option<Duration>,
    pub items: Vec<Item>,
}

pub(super) struct Item {
    pub key: Key,
    /// `None` if its kind is not known yet.
    pub admitted: Result<Option<Admission>, Error>,
}

pub(super) struct Attached {
    pub id: Id,
    pub resource: Arc<Resource>,
    pub selection: Arc<Selection>,
}

/// With the answer from discovery that they went by.
pub(super) type Readmitted = (Answer, Vec<(Id, Key, Result<Admission, Error>)>);
pub(super) type Rechecked = Vec<(Attached, Result<Option<Grant>, Error>)>;

pub(super) async fn check(call: Arc<Call>, request: pb::TrackRequest) -> Result<Request, Error> {
    let mode = check_request(request.mode, request.references.len())?;
    let mut observer = request.observer.unwrap_or_default();
    let mut shared = Violations::default();
    check_observer(&mut observer, &mut shared);
    let lease = shared.check("lease", request.lease.map(lease).transpose());

    let mut items = Vec::with_capacity(request.references.len());
    for reference in request.references {
        tokio::task::consume_budget().await;
        let admitted = match parse(&call, &observer, &reference, shared.clone()) {
            _ if mode == Mode::Remove => Ok(None),
            Ok(query) => call.admit_if_known(&query).await,
            Err(error) => Err(error),
        };
        if let Err(error) = &admitted
            && error.ends_stream()
        {
            return Err(error.clone());
        }
        items.push(Item { key: Key::new(&observer, &reference), admitted });
    }
    Ok(Request { id: request.request_id, observer, mode, lease, items })
}

/// Tries references again that had to wait.
pub(super) async fn readmit(call: Arc<Call>, references: Vec<(Id, Key)>) -> Readmitted {
    let answer = call.gateway.discovery.fresh().await;
    let (mut kinds, mut results) = (HashMap::new(), Vec::new());
    for (id, key) in references {
        tokio::task::consume_budget().await;
        let (observer, reference) = key.parts();
        let admit = async {
            let query = parse(&call, &observer, &reference, Violations::default())?;
            let resource =
                kinds.entry(query.kind.clone()).or_insert_with(|| answer.resolve(&query.kind));
            call.admit(&query, resource.clone()?).await
        };
        results.push((id, key, admit.await));
    }
    (answer, results)
}

pub(super) async fn recheck(call: Arc<Call>, references: Vec<Attached>) -> Rechecked {
    let call = &call;
    let rechecks = stream::iter(references).map(|attached| async move {
        tokio::task::consume_budget().await;
        let result = call.authorize(&attached.resource, &attached.selection).await;
        (attached, result)
    });
    rechecks.buffered(RECHECKS_AT_ONCE).collect().await
}

fn parse(
    call: &Call,
    observer: &pb::Observer,
    reference: &pb::Query,
    mut violations: Violations,
) -> Result<Query, Error> {
    let mut query = match reference.namespace.is_empty() {
        true => call.parse(
            Some(&pb::Query { namespace: observer.namespace.clone(), ..reference.clone() }),
            &mut violations,
        ),
        false => call.parse(Some(reference), &mut violations),
    };
    if reference.namespace.is_empty() && observer.namespace.is_empty() {
        query.namespace_required = Some("as the observer has none; \"*\" means all");
    }
    let narrowing =
        [&reference.name, &reference.label_selector, &reference.field_selector, &reference.filter];
    if narrowing.iter().all(|text| text.is_empty()) {
        violations.add("query.name", "is required in a reference that has no selector or filter");
    }
    violations.finish(query)
}

fn check_observer(observer: &mut pb::Observer, violations: &mut Violations) {
    if observer.name.is_empty() {
        violations.add("observer.name", "is required");
    }
    let pb::Observer { namespace, name, kind } = observer;
    for (field, text) in
        [("observer.namespace", namespace), ("observer.name", name), ("observer.kind", kind)]
    {
        if text.len() > MAX_KEY_BYTES {
            violations.add(field, format!("is over the limit of {MAX_KEY_BYTES} bytes"));
            // Every item's key copies it. Still over the limit, it equals no real observer.
            text.truncate(text.ceil_char_boundary(MAX_KEY_BYTES + 1));
        }
    }
}

fn lease(lease: prost_types::Duration) -> Result<Duration, String> {
    let positive = Duration::try_from(lease).ok().filter(|lease| !lease.is_zero());
    positive
        .map(|lease| lease.min(LONGEST_LEASE))
        .ok_or_else(|| "must be positive, or unset".into())
}
