//! `AdminService`.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use prost::Message;
use strum::VariantArray;
use watchgate_proto::v1 as pb;

use super::{convert, framed};
use crate::{
    cache::Condition,
    error::{Error, PassReason},
    model::{Content, Encoding},
    query::Namespaces,
    quota::Permit,
    service::{Call, Gateway, Listing, Page, Place, ReferenceStatus, StreamFilter, WatcherStatus},
    upstream::InformerStatus,
};

const MAX_SUBSCRIBERS: usize = 20;
const MAX_QUERY_BYTES: usize = 500;
/// About the most that collecting one response takes.
const COLLECTING_BYTES: usize = 8 << 20;

pub(super) async fn get_status(call: Arc<Call>) -> Result<framed::Message, Error> {
    call.authorize_status().await?;
    let cluster = Some(super::cluster::describe(&call).await);
    let status = |gateway: &Gateway| pb::GetStatusResponse { cluster, ..status(gateway) };
    collect(&call, call.quota.request_permit(), status).await
}

/// `permit` is the request's, here and below.
pub(super) async fn list_subscribers(
    call: Arc<Call>,
    pb::ListSubscribersRequest { filter, object }: pb::ListSubscribersRequest,
    permit: Permit,
) -> Result<framed::Message, Error> {
    let listing = Listing::new(&call, stream_filter(filter), object.map(Into::into), None).await?;
    let respond = move |gateway: &Gateway| {
        let row = |call: &Call, watcher| pb::SubscriberStatus {
            stream: stream(call),
            ..subscriber(&watcher)
        };
        let (subscribers, next_page_token) = page(listing.subscribers(gateway), row);
        pb::ListSubscribersResponse { subscribers, next_page_token }
    };
    collect(&call, permit, respond).await
}

pub(super) async fn list_references(
    call: Arc<Call>,
    pb::ListReferencesRequest { observer, object, filter }: pb::ListReferencesRequest,
    permit: Permit,
) -> Result<framed::Message, Error> {
    let (observer, object) = (observer.map(Into::into), object.map(Into::into));
    let listing = Listing::new(&call, stream_filter(filter), object, observer).await?;
    let respond = move |gateway: &Gateway| {
        let (references, next_page_token) = page(listing.references(gateway), reference);
        pb::ListReferencesResponse {
            references,
            truncated: !next_page_token.is_empty(),
            next_page_token,
        }
    };
    collect(&call, permit, respond).await
}

fn stream_filter(filter: Option<pb::StreamFilter>) -> StreamFilter {
    let pb::StreamFilter { user, own, resource, page_size, page_token } =
        filter.unwrap_or_default();
    StreamFilter { user, own, resource, page_size, page_token }
}

/// As many of the rows as fit a message, and the token of the page after them.
fn page<T, M: Message>((rows, next): Page<T>, convert: impl Fn(&Call, T) -> M) -> (Vec<M>, String) {
    let places = Vec::from_iter(rows.iter().map(|(place, ..)| *place));
    let rows = MessageSpace::new().take(rows.into_iter().map(|(_, call, row)| convert(&call, row)));
    // A row that is too large for any message is passed over.
    let next = places.get(rows.len().max(1)).copied().or(next);
    (rows, next.as_ref().map(Place::to_string).unwrap_or_default())
}

/// Makes the response on a worker thread, in the caller's turn.
async fn collect<M: Message>(
    call: &Call,
    mut permit: Permit,
    response: impl FnOnce(&Gateway) -> M + Send + 'static,
) -> Result<framed::Message, Error> {
    let gateway = call.gateway.clone();
    // An operator needs the status under any quota, however small.
    permit.grow(COLLECTING_BYTES.min(gateway.limits.bytes_per_caller / 16))?;
    let encode = move || (framed::Message::encode(&response(&gateway)), permit);
    Ok(call.spawn(encode).finished().await?.0)
}

fn status(gateway: &Gateway) -> pb::GetStatusResponse {
    let (mut space, calls) = (MessageSpace::new(), gateway.calls.all());
    let mut informers: Vec<_> = gateway.informers.status().into_iter().map(informer).collect();
    informers.sort_by_cached_key(|it| {
        let texts = [&it.resource, &it.namespace, &it.namespace_selector, &it.name, &it.node_name];
        (texts.map(String::clone), it.metadata_only, it.protobuf)
    });
    let informers = space.take(informers);

    let of_call =
        |call| Call::watchers(Arc::as_ref(call)).into_iter().map(move |watcher| (call, watcher));
    let mut watchers: Vec<_> = calls.iter().flat_map(of_call).collect();
    watchers.sort_by_cached_key(|(_, watcher)| Reverse(watcher.lag()));
    let subscribers = space.take(watchers.iter().take(MAX_SUBSCRIBERS).map(|(call, watcher)| {
        pb::SubscriberStatus { stream: stream(call), ..subscriber(watcher) }
    }));
    let failing_filters = space.take(gateway.evaluator.recent_filters().filter_map(|filter| {
        let (errors, last_error) = filter.failures();
        (errors > 0).then(|| pb::FilterStatus {
            filter: truncated(filter.text()),
            errors,
            last_error,
        })
    }));
    pb::GetStatusResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        informers,
        registrars: calls.iter().filter_map(|call| registrar(call, &mut space)).collect(),
        subscribers,
        subscriber_count: watchers.len() as u64,
        reference_count: calls.iter().map(|call| call.reference_count() as u64).sum(),
        failing_filters,
        cluster: None,
        kube_requests: kube_requests(gateway),
        truncated: space.truncated,
    }
}

fn kube_requests(gateway: &Gateway) -> Vec<pb::KubeRequests> {
    let outcomes = [None].into_iter().chain(PassReason::VARIANTS.iter().copied().map(Some));
    let rows = outcomes.map(|passed| pb::KubeRequests {
        pass_reason: passed.map_or("", Into::into).into(),
        count: gateway.metrics.kube_requests(passed).get(),
    });
    rows.filter(|row| row.count > 0).collect()
}

/// Keeps a response within a client's default limit on messages.
struct MessageSpace {
    bytes_left: usize,
    truncated: bool,
}

impl MessageSpace {
    fn new() -> Self {
        Self { bytes_left: 3 << 20, truncated: false }
    }

    /// As many of the rows as fit.
    fn take<M: Message>(&mut self, rows: impl IntoIterator<Item = M>) -> Vec<M> {
        let fits = |row: &M| {
            self.bytes_left = self.bytes_left.saturating_sub(row.encoded_len() + 8);
            self.truncated |= self.bytes_left == 0;
            self.bytes_left > 0
        };
        rows.into_iter().take_while(fits).collect()
    }
}

fn informer(informer: InformerStatus) -> pb::InformerStatus {
    let InformerStatus { scope, users, since_answer, cache, .. } = informer;
    let (namespace, namespace_selector) = match scope.merged.as_ref().map(|it| &*it.namespaces) {
        None => (scope.namespace.to_string(), String::new()),
        Some(listed @ Namespaces::Listed(_)) => (truncated(&listed.to_string()), String::new()),
        Some(selected) => (String::new(), truncated(&selected.to_string())),
    };
    pb::InformerStatus {
        resource: scope.resource.to_string(),
        namespace,
        namespace_selector,
        name: scope.name().map(|name| truncated(name)).unwrap_or_default(),
        node_name: scope.node_name().map(|name| truncated(name)).unwrap_or_default(),
        metadata_only: scope.content == Content::Metadata,
        protobuf: scope.encoding == Encoding::Protobuf,
        condition: Some(condition(cache.condition)),
        users: users as u64,
        objects: cache.objects as u64,
        bytes: cache.bytes as u64,
        history_bytes: cache.history_bytes as u64,
        relists: cache.relists.into(),
        resource_version: cache.position.to_string(),
        since_answer: since_answer.and_then(duration),
    }
}

fn registrar(call: &Call, space: &mut MessageSpace) -> Option<pb::RegistrarStatus> {
    let (name, stream) = (call.registrar()?.into(), stream(call));
    let registrar =
        space.take([pb::RegistrarStatus { stream, name, entries: Vec::new() }]).pop()?;
    let mut entries = call.watchers();
    entries.sort_by(|a, b| a.entry.cmp(&b.entry));
    Some(pb::RegistrarStatus { entries: space.take(entries.iter().map(subscriber)), ..registrar })
}

fn subscriber(watcher: &WatcherStatus) -> pb::SubscriberStatus {
    pb::SubscriberStatus {
        stream: None,
        id: watcher.entry.as_deref().unwrap_or_default().into(),
        query: truncated(&watcher.describe()),
        state: condition(watcher.condition()).state,
        behind: watcher.lag(),
    }
}

fn reference(call: &Call, reference: ReferenceStatus) -> pb::ReferenceStatus {
    pb::ReferenceStatus {
        stream: stream(call),
        observer: convert::observer(&reference.key),
        reference: Some(reference.key.query().into()),
        condition: Some(condition(reference.condition)),
        lease: reference.lease.and_then(duration),
        since_fired: reference.fired.and_then(|(ago, _)| duration(ago)),
        last_cause: reference.fired.map_or(0, |(_, cause)| convert::trigger_cause(cause).into()),
        waiting: reference.is_behind,
        last_object: reference.fired_by.map(|key| key.to_string()).unwrap_or_default(),
    }
}

fn stream(call: &Call) -> Option<pb::StreamStatus> {
    Some(pb::StreamStatus {
        rpc: call.rpc.as_str().into(),
        user: call.user.to_string(),
        peer: call.peer.address.map(|address| address.to_string()).unwrap_or_default(),
        age: duration(call.opened_at.elapsed()),
    })
}

fn condition(condition: Option<Condition>) -> pb::Condition {
    let state = pb::State::Pending.into();
    let loading = || pb::Condition { state, reason: String::new(), message: "loading".into() };
    condition.as_ref().map_or_else(loading, convert::condition)
}

fn duration(duration: Duration) -> Option<prost_types::Duration> {
    duration.try_into().ok()
}

fn truncated(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_QUERY_BYTES)].into()
}
