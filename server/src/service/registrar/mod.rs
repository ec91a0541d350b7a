//! ReplaceWatches: a changing set of watches on one stream.

mod set;

use std::sync::Arc;

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, AbortHandle, Abortable, BoxStream, SelectAll},
};
use set::{Item, WatchSet};
use tokio::time::sleep;

use super::{
    Ack, Call, HEARTBEAT, Mode,
    ack::{MAX_KEY_BYTES, check_item_count},
    attachment::Resolver,
    request::Subscription,
    watcher::Watcher,
};
use crate::{
    cache::{Batch, ClientState, Condition, Event},
    error::{Error, Violations},
    query::RawQuery,
    quota::limit,
};

pub(crate) struct RegistrarRequest {
    pub id: u32,
    pub registrar: String,
    pub mode: Mode,
    pub watches: Vec<NamedWatch>,
}

pub(crate) struct NamedWatch {
    pub id: String,
    pub query: Option<RawQuery>,
    pub cursor: String,
}

pub(crate) enum RegistrarEvent {
    Ack(Ack),
    /// For the entry with this id.
    Batch(Arc<str>, Batch),
    Heartbeat,
}

struct CheckedRequest {
    id: u32,
    mode: Mode,
    items: Vec<Item<Subscription>>,
}

/// Dropping it stops an entry's watcher, which then yields nothing more.
struct Running(AbortHandle);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.abort();
    }
}

type Batches = BoxStream<'static, (Arc<str>, Batch)>;

struct Registrar {
    call: Arc<Call>,
    requests: BoxStream<'static, Result<CheckedRequest, Error>>,
    entries: WatchSet<Running>,
    /// Takes one batch from each ready entry in turn.
    batches: SelectAll<Abortable<Batches>>,
}

pub(crate) fn replace_watches(
    call: Arc<Call>,
    requests: impl Stream<Item = Result<RegistrarRequest, Error>> + Send + 'static,
) -> impl Stream<Item = Result<RegistrarEvent, Error>> + Send {
    let (checker, limits) = (call.clone(), &call.gateway.limits);
    let entries = WatchSet::new(limit!(limits.entries_per_registrar, "entries"));
    let requests = requests.and_then(move |request| check(checker.clone(), request)).fuse().boxed();
    let registrar = Registrar { call, requests, entries, batches: SelectAll::new() };
    stream::try_unfold(Box::new(registrar), |mut registrar| async move {
        Ok(Some((registrar.next().await?, registrar)))
    })
}

impl Registrar {
    async fn next(&mut self) -> Result<RegistrarEvent, Error> {
        tokio::select! {
            Some(request) = self.requests.next() => Ok(self.apply(request?)),
            Some((id, batch)) = self.batches.next() => self.deliver(id, batch),
            () = sleep(HEARTBEAT) => Ok(RegistrarEvent::Heartbeat),
        }
    }

    fn apply(&mut self, CheckedRequest { id, mode, items }: CheckedRequest) -> RegistrarEvent {
        let mut ack = Ack::new(id);
        self.entries.apply(mode, items, &mut ack, |id, subscription| {
            let id: Arc<str> = id.into();
            let watcher = Watcher::new(self.call.clone(), subscription, Some(id.clone()));
            let (batches, handle) = stream::abortable(entry(id, watcher).boxed());
            self.batches.push(batches);
            Running(handle)
        });
        RegistrarEvent::Ack(self.call.record_rejections(ack))
    }

    fn deliver(&mut self, id: Arc<str>, batch: Batch) -> Result<RegistrarEvent, Error> {
        if let Some(Event::Condition(Condition::Failed(error))) = batch.events.last() {
            // Clients do not retry a failed entry, but they do restore all entries when the stream
            // ends. So an error that is worth retrying has to end the stream.
            if error.ends_stream() || error.is_transient() {
                return Err(Error::clone(error));
            }
            self.call.record(Error::clone(error));
            self.entries.remove(&id);
        }
        Ok(RegistrarEvent::Batch(id, batch))
    }
}

/// The watcher's batches. An error becomes a last condition, so that it ends only this entry.
fn entry(id: Arc<str>, watcher: Watcher) -> impl Stream<Item = (Arc<str>, Batch)> {
    let batches = stream::unfold(Some(watcher), |watcher| async {
        let mut watcher = watcher?;
        Some(match watcher.next_or_heartbeat().await {
            Ok(batch) => (batch, Some(watcher)),
            Err(error) => {
                let mut batch = Batch::new(watcher.cursor().clone());
                batch.push(Event::Condition(Condition::Failed(error.into())));
                (batch, None)
            }
        })
    });
    batches.map(move |batch| (id.clone(), batch))
}

/// Finds the errors that do not have to wait for a kind or an informer. The registrar's running
/// entries go on meanwhile.
async fn check(call: Arc<Call>, request: RegistrarRequest) -> Result<CheckedRequest, Error> {
    check_item_count(request.watches.len())?;
    call.activity.lock().registrar.get_or_insert_with(|| {
        let name = &request.registrar[..request.registrar.floor_char_boundary(MAX_KEY_BYTES)];
        tracing::debug!(registrar = ?name, user = ?call.user, "a registrar started");
        name.into()
    });
    let (mut items, mut resolver, mode) = (Vec::new(), Resolver::new(&call), request.mode);
    for watch in request.watches {
        let id = entry_id(&watch);
        let mut violations = Violations::default();
        if id.len() > MAX_KEY_BYTES {
            violations.add("id", format!("is over the limit of {MAX_KEY_BYTES} bytes"));
        }
        let query = call.parse(watch.query.as_ref(), &mut violations);
        let client = ClientState::resuming(&watch.cursor);
        let mut checked = violations.finish(Subscription { query, client, wait_for_kind: true });
        if let Ok(subscription) = &checked
            && mode != Mode::Remove
            && let Err(error) = resolver.try_resolve(&subscription.query).await
        {
            if error.ends_stream() {
                return Err(error);
            }
            checked = Err(error);
        }
        items.push(Item { id, query: watch.query, checked });
        tokio::task::consume_budget().await;
    }
    Ok(CheckedRequest { id: request.id, mode, items })
}

fn entry_id(watch: &NamedWatch) -> String {
    match &watch.query {
        Some(query) if watch.id.is_empty() && query.resource.is_empty() => {
            format!("{}/{}", query.api_version, query.kind)
        }
        Some(query) if watch.id.is_empty() => query.resource.clone(),
        _ => watch.id.clone(),
    }
}
