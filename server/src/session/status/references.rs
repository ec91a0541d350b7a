//! ListReferences.

use std::sync::Arc;

use watchgate_proto::v1 as pb;

use super::{Room, condition, duration, off_thread, stream};
use crate::{
    cache::Selection,
    error::{Error, Violations},
    kinds::Resource,
    session::{Call, Gateway, track::ReferenceStatus},
};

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
        let references = references.lock();
        let rows = references.status().filter(|reference| wanted.includes(reference));
        found.extend(room.take(rows.map(|reference| row(&call, &reference))));
    }
    pb::ListReferencesResponse { references: found, truncated: room.ran_out }
}

impl Wanted {
    fn includes(&self, reference: &ReferenceStatus<'_>) -> bool {
        let is_observer = |wanted: &pb::Observer| {
            let (observer, _) = reference.key.parts();
            (&observer.namespace, &observer.name) == (&wanted.namespace, &wanted.name)
                && (wanted.kind.is_empty() || wanted.kind == observer.kind)
        };
        self.observer.as_ref().is_none_or(is_observer)
            && self.object.as_ref().is_none_or(|(kind, object)| selects(reference, kind, object))
    }
}

fn selects(reference: &ReferenceStatus<'_>, kind: &Resource, object: &Selection) -> bool {
    let Some((dependency, informer)) = reference.attachment else { return false };
    if (&informer.resource().group, &informer.resource().plural) != (&kind.group, &kind.plural) {
        return false;
    }
    let (selection, store) = (dependency.selection(), informer.cache().lock().store().clone());
    let names_it = selection.name == object.name
        && (selection.namespace.is_empty() || selection.namespace == object.namespace);
    names_it || store.candidates(object, None).any(|cached| selection.matches(cached))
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
