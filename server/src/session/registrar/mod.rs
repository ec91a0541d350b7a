//! ReplaceWatches: a changing set of feeds on one stream.

mod set;

use std::sync::Arc;

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, AbortHandle, Abortable, BoxStream, SelectAll},
};
use set::{Item, WatchSet};
use tokio::time::sleep;
use watchgate_proto::v1 as pb;

use super::{
    Call, Feed, HEARTBEAT,
    ack::{AckBuilder, MAX_KEY_BYTES, Mode, check_request},
    feed::Subscription,
    request::resuming,
};
use crate::{
    cache::{Batch, Condition, Event},
    error::{Error, Violations},
};

pub(crate) enum Reply {
    Ack(pb::Ack),
    Batch(Arc<str>, Batch),
    Heartbeat,
}

struct Request {
    id: u32,
    mode: Mode,
    items: Vec<Item<Subscription>>,
}

/// Stops an entry's feed, which then yields nothing more.
struct Running(AbortHandle);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.abort();
    }
}

type EntryFeed = BoxStream<'static, (Arc<str>, Batch)>;

struct Registrar {
    call: Arc<Call>,
    requests: BoxStream<'static, Result<Request, Error>>,
    entries: WatchSet<Running>,
    /// Takes one batch from each ready feed in turn.
    feeds: SelectAll<Abortable<EntryFeed>>,
}

pub(crate) fn replace_watches(
    call: Arc<Call>,
    requests: impl Stream<Item = Result<pb::ReplaceWatchesRequest, Error>> + Send + 'static,
) -> impl Stream<Item = Result<Reply, Error>> + Send {
    let (checker, entries) =
        (call.clone(), WatchSet::new(call.gateway.limits.entries_per_registrar));
    let requests = requests.and_then(move |request| check(checker.clone(), request)).fuse().boxed();
    let registrar = Registrar { call, requests, entries, feeds: SelectAll::new() };
    stream::try_unfold(Box::new(registrar), |mut registrar| async move {
        Ok(Some((registrar.next().await?, registrar)))
    })
}

impl Registrar {
    async fn next(&mut self) -> Result<Reply, Error> {
        tokio::select! {
                    Some(request) = self.requests.next() => Ok(Reply::Ack(self.apply(request?))),
                    Some((id, batch)) = self.feeds.next() => {
                        if let Some(Event::Condition(Condition::Failed(error))) = batch.events.last() {
                            // A client restores all its entries after a retryable error, but no failed one.
        if error.ends_stream() || error.is_worth_waiting_out() {
                                return Err(Error::clone(error));
                            }
                            self.call.refuse(Error::clone(error));
                            self.entries.remove(&id);
                        }
                        Ok(Reply::Batch(id, batch))
                    }
                    () = sleep(HEARTBEAT) => Ok(Reply::Heartbeat),
                }
    }

    fn apply(&mut self, Request { id, mode, items }: Request) -> pb::Ack {
        let mut ack = AckBuilder::new(id);
        self.entries.apply(mode, items, &mut ack, |id, subscription| {
            let id: Arc<str> = id.into();
            let feed = entry(id.clone(), Feed::new(self.call.clone(), subscription).named(id));
            let (feed, handle) = stream::abortable(feed.boxed());
            self.feeds.push(feed);
            Running(handle)
        });
        ack.finish(&self.call.gateway.metrics)
    }
}

/// A feed whose error is a last condition, as it must not end the stream.
fn entry(id: Arc<str>, feed: Feed) -> impl Stream<Item = (Arc<str>, Batch)> {
    let batches = stream::unfold(Some(feed), |feed| async {
        let mut feed = feed?;
        Some(match feed.next_or_heartbeat().await {
            Ok(batch) => (batch, Some(feed)),
            Err(error) => {
                let mut batch = Batch::new(feed.cursor().clone());
                batch.note(Event::Condition(Condition::Failed(error.into())));
                (batch, None)
            }
        })
    });
    batches.map(move |batch| (id.clone(), batch))
}

/// Finds what can be said against each entry at once. The other entries flow meanwhile.
async fn check(call: Arc<Call>, request: pb::ReplaceWatchesRequest) -> Result<Request, Error> {
    let mode = check_request(request.mode, request.watches.len())?;
    call.activity.lock().registrar.get_or_insert_with(|| {
        let name = &request.registrar[..request.registrar.floor_char_boundary(MAX_KEY_BYTES)];
        tracing::debug!(registrar = ?name, user = ?call.user, "a registrar started");
        name.into()
    });
    let mut items = Vec::new();
    for watch in request.watches {
        let id = entry_id(&watch);
        let mut violations = Violations::default();
        if id.len() > MAX_KEY_BYTES {
            violations.add("id", format!("is over the limit of {MAX_KEY_BYTES} bytes"));
        }
        let query = call.parse(watch.query.as_ref(), &mut violations);
        let mut admitted = violations.finish(Subscription::patient(query, resuming(&watch.cursor)));
        if let Ok(subscription) = &admitted
            && mode != Mode::Remove
            && let Err(error) = call.admit_if_known(&subscription.query).await
        {
            if error.ends_stream() {
                return Err(error);
            }
            admitted = Err(error);
        }
        items.push(Item { id, query: watch.query, admitted });
        tokio::task::consume_budget().await;
    }
    Ok(Request { id: request.request_id, mode, items })
}

fn entry_id(watch: &pb::NamedWatch) -> String {
    match &watch.query {
        Some(query) if watch.id.is_empty() && query.resource.is_empty() => {
            format!("{}/{}", query.api_version, query.kind)
        }
        Some(query) if watch.id.is_empty() => query.resource.clone(),
        _ => watch.id.clone(),
    }
}
