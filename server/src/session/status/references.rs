//! ListReferences.

use std::sync::Arc;

use watchgate_proto::v1 as pb;

use super::{Room, condition, duration, off_thread, stream};
use crate::{
    cache::{Object, Selection},
    error::{Error, Violations},
    kinds::Resource,
    session::{Call, Gateway, track::ReferenceStatus},
};

const MOST_ROWS: usize = 20_000;

/// A selection that must also match an object, filter and all.
type Proviso = Option<(Arc<Selection>, Arc<Object>)>;

struct Wanted {
    observer: Option<pb::Observer>,
    object: Option<(Arc<Resource>, Selection)>,
}

pub(crate) async fn list_references(
    call: Arc<Call>,
    request: pb::ListReferencesRequest,
) -> Result<pb::ListReferencesResponse, Error> {
    call.caller.authorize_status().await?;
    let object = match &request.object {
        Some(object) => Some(resolve(&call, object).await?),
        None => None,
    };
    let wanted = Wanted { observer: request.observer, object };
    off_thread(move || find(&call.gateway, &wanted)).await
}

async fn resolve(call: &Call, object: &pb::Query) -> Result<(Arc<Resource>, Selection), Error> {
    let mut violations = Violations::default();
    let mut query = call.parse(Some(object), &mut violations);
    if object.name.is_empty() {
        violations.add("query.name", "is required");
    }
    query.namespace_required = Some("to name one object");
    let query = violations.finish(query)?;
    let resource = call.gateway.discovery.recent().await.resolve(&query.kind)?;
    query.select(&resource, &[]).map(|selection| (resource, selection))
}

fn find(gateway: &Gateway, wanted: &Wanted) -> pb::ListReferencesResponse {
    let (mut room, mut found) = (Room::new(), Vec::new());
    for call in gateway.calls.all() {
        let Some(references) = call.activity.lock().references.upgrade() else { continue };
        // The stream waits for this lock, so filters run after it is released.
        let candidates: Vec<_> = (references.lock().status())
            .filter_map(|reference| Some((wanted.includes(&reference)?, row(&call, &reference))))
            .take(MOST_ROWS)
            .collect();
        room.ran_out |= candidates.len() == MOST_ROWS;
        let passes = |proviso: &Proviso| {
            proviso.as_ref().is_none_or(|(selection, object)| selection.matches(object))
        };
        found.extend(room.take(
            candidates.into_iter().filter(|(proviso, _)| passes(proviso)).map(|(_, row)| row),
        ));
    }
    pb::ListReferencesResponse { references: found, truncated: room.ran_out }
}

impl Wanted {
    fn includes(&self, reference: &ReferenceStatus<'_>) -> Option<Proviso> {
        let is_observer = |wanted: &pb::Observer| {
            let (observer, _) = reference.key.parts();
            (&observer.namespace, &observer.name) == (&wanted.namespace, &wanted.name)
                && (wanted.kind.is_empty() || wanted.kind == observer.kind)
        };
        self.observer.as_ref().is_none_or(is_observer).then_some(())?;
        self.object.as_ref().map_or(Some(None), |(kind, object)| selects(reference, kind, object))
    }
}

fn selects(
    reference: &ReferenceStatus<'_>,
    kind: &Resource,
    object: &Selection,
) -> Option<Proviso> {
    let is_of_kind = |held: &Resource| (&held.group, &held.plural) == (&kind.group, &kind.plural);
    let (dependency, informer) =
        reference.attachment.filter(|(_, informer)| is_of_kind(informer.resource()))?;
    let (selection, store) = (dependency.selection(), informer.cache().lock().store().clone());
    if selection.name == object.name
        && (selection.namespace.is_empty() || selection.namespace == object.namespace)
    {
        return Some(None);
    }
    let cached = store.candidates(object, None).find(|cached| selection.may_match(cached))?.clone();
    Some(Some((selection, cached)))
}

fn row(call: &Call, reference: &ReferenceStatus<'_>) -> pb::ReferenceStatus {
    let (observer, query) = reference.key.parts();
    let loaded =
        || reference.attachment.and_then(|(_, informer)| informer.cache().lock().condition());
    pb::ReferenceStatus {
        stream: Some(stream(call)),
        observer: Some(observer),
        reference: Some(query),
        condition: Some(condition(reference.trouble.cloned().or_else(loaded).as_ref())),
        lease: reference.lease.and_then(duration),
        since_fired: reference.fired.and_then(|(ago, _)| duration(ago)),
        last_cause: reference.fired.map_or(0, |(_, cause)| cause.into()),
        waiting: reference.attachment.is_some_and(|(dependency, _)| dependency.is_behind()),
    }
}
