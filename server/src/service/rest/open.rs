//! Decides whether the cache can answer just as the apiserver would.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Format, Reader, RestRequest, Semantics};
use crate::{
    cache::{Batch, Condition, Event, SnapshotReason, Start},
    error::{Error, PassReason, Reason, Violations},
    model::{Content, Encoding, Resource},
    query::{Query, RawQuery},
    service::{
        Call, Rpc,
        attachment::{Attachment, Resolver},
        read::CATCH_UP_TIMEOUT,
        watcher::Watcher,
    },
    upstream::{DiscoveryResult, InformerHandle},
};

/// Each probe takes the place of a list or more, so they may come often.
const PROBE_INTERVAL: Duration = Duration::from_millis(5);
/// A watch from a version waits only this long for a first list, which is most likely too new for it.
const RESUME_WAIT: Duration = Duration::from_secs(1);
/// Too short for a check to be requested.
const SMALL_READ_WAIT: Duration = Duration::from_millis(100);
/// A check of so many objects is a single request.
const CHEAP_CHECK: usize = 500;

impl Reader {
    /// Returns once the first objects are at hand, so that nothing has been sent if it fails. It
    /// leaves the informer that it tried in `tried`, even if it is cancelled.
    pub async fn open(
        call: Arc<Call>,
        request: &RestRequest,
        tried: &mut Option<InformerHandle>,
    ) -> Result<Self, PassReason> {
        let resource = resource(&call, request).await?;
        let is_served = |format: &&Format| {
            resource.is_built_in()
                || format.encoding == Encoding::Json
                || format.content == Content::Metadata
        };
        let format = *request.formats.iter().find(is_served).ok_or(PassReason::MediaType)?;
        let query = query(&call, request, &resource, format)?;
        let resolved = Resolver::new(&call).resolve(&query).await?;
        if resolved.resource != resource {
            return Err(PassReason::Kind);
        }
        if resolved.selection.encoding != format.encoding {
            return Err(PassReason::Selector);
        }
        let attachment = resolved.attach(&call)?;
        let informer = &*tried.insert(attachment.informer.clone());
        let start = start(&call, informer, &request.semantics).await?;
        let is_small_part = is_small_part(&attachment);
        let mut watcher = Box::new(Watcher::attached(call.clone(), query, attachment, start));
        watcher.wants_urgent_checks = !is_small_part;
        let first = first_batch(&mut watcher, informer);
        let first = match &request.semantics {
            Semantics::After(_) if !informer.cache().lock().is_loaded() => {
                timeout(RESUME_WAIT, first).await.map_err(|_| PassReason::History)?
            }
            // The apiserver answers it for less than a check costs. A watch is worth one.
            _ if is_small_part && call.rpc != Rpc::RestWatch => {
                timeout(SMALL_READ_WAIT, first).await.map_err(|_| PassReason::NotCurrent)?
            }
            _ => first.await,
        };
        let first = Some(first?).filter(|_| {
            !matches!(&request.semantics, Semantics::After(it) if informer.cache().lock().is_undone(it))
        });
        let has_other_encoding = |event: &Event| {
            event.object().is_some_and(|object| object.body().encoding() != format.encoding)
        };
        if first.iter().flat_map(|batch| &batch.events).any(has_other_encoding) {
            return Err(PassReason::MediaType);
        }
        let head = call.gateway.list_heads.of(informer).await.ok_or(PassReason::NotCurrent)?;
        Ok(Self::new(watcher, first, resource, format, head))
    }
}

async fn resource(call: &Call, request: &RestRequest) -> Result<Arc<Resource>, PassReason> {
    let RestRequest { group, version, plural, namespace, .. } = request;
    let discovery = &call.gateway.discovery;
    let find = |discovered: DiscoveryResult| {
        let served = discovered.at(group, version, plural).ok_or(PassReason::Kind)?;
        match (served.resource.namespaced, namespace.is_empty()) {
            // An aggregated server has its own rules for versions, selectors and who sees what.
            _ if !served.watchable || served.aggregated => Ok(None),
            (false, false) => Err(PassReason::Path),
            (true, true) if call.rpc == Rpc::RestGet => Err(PassReason::Path),
            _ => Ok(Some(served.resource)),
        }
    };
    // A CRD may be new, or have come back with another scope.
    let found = match find(discovery.latest()) {
        Err(_) => find(discovery.fresh().await),
        found => found,
    };
    found?.ok_or(PassReason::Kind)
}

fn query(
    call: &Call,
    request: &RestRequest,
    resource: &Resource,
    format: Format,
) -> Result<Query, Error> {
    let (is_protobuf, is_metadata) =
        (format.encoding == Encoding::Protobuf, format.content == Content::Metadata);
    let raw = RawQuery {
        api_version: resource.api_version(),
        kind: resource.kind.to_string(),
        namespace: request.namespace.clone(),
        name: request.name.clone(),
        label_selector: request.label_selector.clone(),
        field_selector: request.field_selector.clone(),
        view: if is_metadata && !is_protobuf { RawQuery::VIEW_PARTIAL_OBJECT_METADATA } else { 0 },
        encoding: if is_protobuf { RawQuery::ENCODING_PROTOBUF } else { 0 },
        ..RawQuery::default()
    };
    let mut violations = Violations::default();
    let mut query = call.parse(Some(&raw), &mut violations);
    if is_metadata && is_protobuf {
        query.leave_cutting_to_sender();
    }
    violations.finish(query)
}

async fn start(
    call: &Call,
    informer: &InformerHandle,
    semantics: &Semantics,
) -> Result<Start, PassReason> {
    let any = Start::Cursor(SnapshotReason::Initial);
    let (has_begun, is_loaded, reached) = {
        let cache = informer.cache().lock();
        if cache.refusal().is_some() {
            return Err(PassReason::GatewayForbidden);
        }
        (cache.has_begun(), cache.is_loaded(), cache.position())
    };
    if is_loaded && !informer.is_unbroken() {
        return Err(PassReason::NotCurrent);
    }
    Ok(match semantics {
        Semantics::Any => any,
        Semantics::After(version) => Start::After(version.clone()),
        Semantics::NotOlderThan(version) => Start::AtLeast(version.clone()),
        // Its first list is consistent, and comes after this request.
        Semantics::MostRecent if !has_begun => any,
        Semantics::MostRecent => {
            let current = call.gateway.informers.probe(informer, PROBE_INTERVAL).await;
            // A cluster that is behind the cache has been restored.
            let current = current.filter(|current| !current.lt(&reached));
            Start::AtLeast(current.ok_or(PassReason::NotCurrent)?)
        }
    })
}

/// Whether its namespace and name cover under a tenth of a large informer.
fn is_small_part(Attachment { informer, selection, .. }: &Attachment) -> bool {
    let store = informer.cache().lock().store().clone();
    store.len() > CHEAP_CHECK && store.candidates(selection, None).nth(store.len() / 10).is_none()
}

/// Fails unless it is of this informer, and that is live.
async fn first_batch(
    watcher: &mut Watcher,
    informer: &InformerHandle,
) -> Result<Batch, PassReason> {
    // A first list may take long, and the informer itself reports one that takes too long.
    let is_loaded = || informer.cache().lock().is_loaded();
    let batch = loop {
        let was_loaded = is_loaded();
        match timeout(CATCH_UP_TIMEOUT, watcher.next()).await {
            Ok(batch) => break batch?,
            Err(_) if was_loaded => return Err(PassReason::NotCurrent),
            Err(_) => {}
        }
    };
    let is_same = watcher.attachment().is_some_and(|it| it.informer.id() == informer.id());
    let condition = informer.cache().lock().condition();
    match watcher.client().condition.get().or(condition.as_ref()) {
        Some(Condition::Loaded) if is_same && informer.is_unbroken() => Ok(batch),
        Some(Condition::Pending(error)) if error.reason == Reason::UnknownKind => {
            Err(PassReason::Kind)
        }
        _ => Err(PassReason::NotCurrent),
    }
}
