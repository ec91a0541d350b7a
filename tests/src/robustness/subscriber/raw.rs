//! A stock gRPC client that does only what the proto files tell it to.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, future::join_all, stream, stream::BoxStream};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Status, transport::Endpoint};
use tonic_types::StatusExt;
use watchgate_proto::v1::{
    self as pb, event::Event as Case, replace_watches_response::Response as Reply,
    track_event::Event as TrackCase, watch_service_client::WatchServiceClient,
};

use super::{Session, parse, trigger};
use crate::robustness::{Rpc, Step, trace::Cause};

const SILENCE_LIMIT: Duration = Duration::from_secs(25);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Small, so that the gateway soon feels a reader that has stopped.
const STREAM_WINDOW: u32 = 64 << 10;

/// The last cursor of each query that has not failed.
type Cursors = BTreeMap<usize, String>;

/// What one response had for one query.
struct Delivery {
    index: usize,
    steps: Vec<Step>,
    cursor: String,
}

pub(super) async fn run(session: Arc<Session>) {
    let fresh = (0..session.queries.len()).map(|index| (index, String::new()));
    let streams: Vec<Cursors> = match session.rpc {
        Rpc::Watch => fresh.map(|one| Cursors::from([one])).collect(),
        Rpc::ReplaceWatches | Rpc::Track => vec![fresh.collect()],
    };
    join_all(streams.into_iter().map(|cursors| reconnect_forever(&session, cursors))).await;
}

async fn reconnect_forever(session: &Session, mut cursors: Cursors) {
    for address in session.caller.addresses.iter().cycle() {
        let Err(status) = read(session, address, &mut cursors).await;
        let step = match status.get_details_error_info() {
            Some(info) if status.code() != Code::Unavailable => Step::Failed(info.reason),
            Some(info) => Step::Disconnected(info.reason),
            None => Step::Disconnected("TRANSPORT".into()),
        };
        cursors.keys().for_each(|index| session.record(*index, step.clone()));
        if let Step::Failed(_) = step {
            return;
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn read(
    session: &Session,
    address: &str,
    cursors: &mut Cursors,
) -> Result<Infallible, Status> {
    let lost = || Status::unavailable("the stream ended or went silent");
    let opening = timeout(SILENCE_LIMIT, open(session, address, cursors));
    let mut responses = opening.await.map_err(|_| lost())??;
    cursors.keys().for_each(|index| session.record(*index, Step::Connected));
    loop {
        session.until_reading().await;
        let response = timeout(SILENCE_LIMIT, responses.next()).await;
        for Delivery { index, steps, cursor } in response.ok().flatten().ok_or_else(lost)?? {
            match steps.last() {
                Some(Step::Failed(_)) => cursors.remove(&index),
                _ => cursors.insert(index, cursor),
            };
            steps.into_iter().for_each(|step| session.record(index, step));
        }
    }
}

async fn open(
    session: &Session,
    address: &str,
    cursors: &Cursors,
) -> Result<BoxStream<'static, Result<Vec<Delivery>, Status>>, Status> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    let channel = endpoint.initial_stream_window_size(STREAM_WINDOW).connect_lazy();
    let mut stub = WatchServiceClient::new(channel);
    let entries = cursors.clone().into_iter();
    let mut entries =
        entries.map(|(index, cursor)| (index, session.queries[index].clone(), cursor));
    Ok(match session.rpc {
        Rpc::Watch => {
            let (index, query, cursor) = entries.next().unwrap();
            let wait_for_kind = !cursor.is_empty();
            let request = pb::WatchRequest {
                query: Some(query),
                cursor,
                wait_for_kind,
                ..Default::default()
            };
            let responses = stub.watch(signed(session, request)).await?.into_inner();
            responses.map_ok(move |r| vec![batch(index, r.events, r.cursor)]).boxed()
        }
        Rpc::ReplaceWatches => {
            let watches = entries.map(|(index, query, cursor)| pb::NamedWatch {
                id: index.to_string(),
                query: Some(query),
                cursor,
                held: Vec::new(),
            });
            let request =
                pb::ReplaceWatchesRequest { watches: watches.collect(), ..Default::default() };
            let responses = stub.replace_watches(signed(session, stream::iter([request]))).await?;
            responses.into_inner().map_ok(entry_deliveries).boxed()
        }
        Rpc::Track => {
            let requests = entries.map(|(index, query, _)| pb::TrackRequest {
                request_id: index as u32,
                observer: Some(pb::Observer { name: index.to_string(), ..Default::default() }),
                references: vec![query],
                ..Default::default()
            });
            let requests = stream::iter(requests.collect::<Vec<_>>());
            let responses = stub.track(signed(session, requests)).await?.into_inner();
            responses.map_ok(|r| r.events.into_iter().filter_map(track_delivery).collect()).boxed()
        }
    })
}

fn signed<T>(session: &Session, message: T) -> Request<T> {
    let mut request = Request::new(message);
    if let Some(token) = &session.caller.token {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    request
}

fn batch(index: usize, events: Vec<pb::Event>, cursor: String) -> Delivery {
    Delivery { index, steps: events.into_iter().map(step).collect(), cursor }
}

fn single(index: usize, step: Step) -> Delivery {
    Delivery { index, steps: vec![step], cursor: String::new() }
}

fn entry_deliveries(response: pb::ReplaceWatchesResponse) -> Vec<Delivery> {
    let rejected = |r: pb::Rejection| single(r.id.parse().unwrap(), Step::Failed(r.reason));
    match response.response {
        Some(Reply::Batch(b)) => vec![batch(b.id.parse().unwrap(), b.events, b.cursor)],
        Some(Reply::Ack(ack)) => ack.rejections.into_iter().map(rejected).collect(),
        None => Vec::new(),
    }
}

fn track_delivery(event: pb::TrackEvent) -> Option<Delivery> {
    let index = |observer: Option<pb::Observer>| observer.unwrap().name.parse().unwrap();
    Some(match event.event? {
        TrackCase::Ack(mut ack) => {
            single(ack.request_id as usize, Step::Failed(ack.rejections.pop()?.reason))
        }
        TrackCase::Trigger(fired) => {
            let is_catch_up = fired.cause() == pb::TriggerCause::CatchUp;
            let pb::ObjectRef { namespace, name, .. } = fired.object.unwrap();
            let step = trigger(is_catch_up, &namespace, &name, &fired.resource_version);
            single(index(fired.observer), step)
        }
        TrackCase::Condition(news) => {
            single(index(news.observer), condition(news.condition.unwrap()))
        }
        TrackCase::Expired(expiry) => single(index(expiry.observer), Step::Failed("LEASE".into())),
    })
}

fn step(event: pb::Event) -> Step {
    match event.event.unwrap() {
        Case::Snapshot(_) => Step::Snapshot,
        Case::Synced(synced) => Step::Synced(Some(synced.resource_version.parse().unwrap())),
        Case::Added(object) => Step::Added(parse(&object.json)),
        Case::Modified(object) => Step::Modified(parse(&object.json)),
        Case::Deleted(deletion) => {
            let cause = match deletion.cause() {
                pb::DeletionCause::Deleted => Cause::Deleted,
                pb::DeletionCause::Unselected => Cause::Unselected,
                pb::DeletionCause::Inferred => Cause::Inferred,
                pb::DeletionCause::Unserved => Cause::Unserved,
                pb::DeletionCause::Unspecified => panic!("a deletion has no cause"),
            };
            Step::Deleted(parse(&deletion.object.unwrap().json), cause)
        }
        Case::Condition(news) => condition(news),
        Case::Kept(_) => panic!("nothing was held"),
        Case::Fragment(_) => panic!("no object here is large enough for fragments"),
    }
}

fn condition(condition: pb::Condition) -> Step {
    match condition.state() {
        pb::State::Pending => Step::Pending(condition.reason),
        pb::State::Stale => Step::Stale(condition.reason),
        pb::State::Live => Step::Live(condition.reason),
        pb::State::Failed => Step::Failed(condition.reason),
        pb::State::Unspecified => panic!("a condition has no state"),
    }
}
