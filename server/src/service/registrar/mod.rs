//! ReplaceWatches: a changing set of watches on one stream.

mod set;

use std::{collections::HashSet, future::ready, pin::pin, sync::Arc};

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, AbortHandle, Abortable, BoxStream, SelectAll},
};
use set::{Item, WatchSet};
use smol_str::SmolStr;
use tokio::time::sleep;

use super::{
    Ack, Call, HEARTBEAT, Items, Mode,
    ack::{MAX_DETAIL_BYTES, MAX_KEY_BYTES},
    attachment::Resolver,
    request::Subscription,
    watcher::Watcher,
};
use crate::{
    cache::{Batch, Condition, Event},
    error::{Error, Reason, Violations},
    query::RawQuery,
    quota::limit,
};

pub(crate) struct RegistrarRequest {
    pub id: u32,
    pub registrar: String,
    pub mode: Mode,
    pub watches: Items<NamedWatch>,
}

pub(crate) struct NamedWatch {
    pub id: String,
    pub query: Option<RawQuery>,
    pub cursor: String,
    pub held: Vec<u64>,
}

pub(crate) enum RegistrarEvent {
    Ack(Ack),
    /// For the entry with this id.
    Batch(Arc<str>, Batch),
    Heartbeat,
}

/// What it takes to start an entry, or the reason and message why it cannot.
type Outcome = Result<Box<Subscription>, (Reason, Box<str>)>;

struct CheckedRequest {
    ack: Ack,
    mode: Mode,
    /// Decoded again when they are applied, as they are much smaller like this.
    watches: Items<NamedWatch>,
    ids: HashSet<SmolStr>,
    /// One for each of the watches.
    outcomes: Vec<Outcome>,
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
            Some(request) = self.requests.next() => Ok(Box::pin(self.apply(request?)).await),
            Some((id, batch)) = self.batches.next() => self.deliver(id, batch),
            () = sleep(HEARTBEAT) => Ok(RegistrarEvent::Heartbeat),
        }
    }

    async fn apply(&mut self, request: CheckedRequest) -> RegistrarEvent {
        let CheckedRequest { mut ack, mode, watches, ids, outcomes } = request;
        let watches = watches.stream().filter_map(|watch| ready(watch.ok()));
        let items = watches.zip(stream::iter(outcomes)).map(|((_, watch), outcome)| Item {
            id: entry_id(&watch),
            query: watch.query,
            checked: outcome.map_err(|(reason, message)| Error::new(reason, message)),
        });
        let start = |id: &str, subscription: Box<Subscription>| {
            let id: Arc<str> = id.into();
            let watcher = Watcher::new(self.call.clone(), *subscription, Some(id.clone()));
            let (batches, handle) = stream::abortable(entry(id, watcher).boxed());
            self.batches.push(batches);
            Running(handle)
        };
        self.entries.apply(mode, ids, items, &mut ack, start).await;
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
    call.activity.lock().registrar.get_or_insert_with(|| {
        let name = &request.registrar[..request.registrar.floor_char_boundary(MAX_KEY_BYTES)];
        tracing::debug!(registrar = ?name, user = ?call.user, "a registrar started");
        name.into()
    });
    let RegistrarRequest { id, mode, mut watches, .. } = request;
    let (ack, limits) = (watches.ack(id)?, &call.gateway.limits);
    let limit = limit!(limits.entries_per_registrar, "entries");
    let (mut ids, mut outcomes, mut resolver) = (HashSet::new(), Vec::new(), Resolver::new(&call));
    let (mut accepted, mut message_bytes) = (0, 0);
    {
        let mut watches = pin!(watches.stream());
        while let Some((_, watch)) = watches.try_next().await? {
            let id = entry_id(&watch);
            let is_repeated = !ids.insert(SmolStr::new(&id));
            let checked = match mode {
                Mode::Remove => continue,
                _ if is_repeated => Err(set::repeated()),
                _ if accepted >= limit.max => Err(limit.exceeded("the registrar")),
                _ => check_watch(&call, &mut resolver, &id, watch).await,
            };
            accepted += usize::from(checked.is_ok());
            outcomes.push(match checked {
                Ok(subscription) => Ok(Box::new(subscription)),
                Err(error) if error.ends_stream() => return Err(error),
                Err(Error { reason, .. }) if message_bytes >= MAX_DETAIL_BYTES => {
                    Err((reason, Box::default()))
                }
                Err(Error { reason, message, .. }) => {
                    message_bytes += message.len();
                    Err((reason, message.into()))
                }
            });
        }
    }
    Ok(CheckedRequest { ack, mode, watches, ids, outcomes })
}

async fn check_watch(
    call: &Call,
    resolver: &mut Resolver<'_>,
    id: &str,
    watch: NamedWatch,
) -> Result<Subscription, Error> {
    let mut violations = Violations::default();
    if id.len() > MAX_KEY_BYTES {
        violations.add("id", format!("is over the limit of {MAX_KEY_BYTES} bytes"));
    }
    let query = call.parse(watch.query.as_ref(), &mut violations);
    let query = violations.finish(query)?;
    resolver.try_resolve(&query).await?;
    let client = call.resuming(&watch.cursor, watch.held).await?;
    Ok(Subscription { query, client, wait_for_kind: true })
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
