//! A stock gRPC client that does only what the proto files tell it to.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, future::join_all, stream, stream::BoxStream};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Status, transport::Endpoint};
use tonic_types::StatusExt;
use watchgate_proto::v1::{
    self as pb, event::Event as Case, replace_watches_response::Response as Reply,
    track_event::Event as TrackCase, watch_service_client::WatchServiceClient,
};

use super::{Session, parse, trigger};
use crate::robustness::{Object, Rpc, Step, trace::Cause};

const SILENCE_LIMIT: Duration = Duration::from_secs(25);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Small, so that the gateway soon feels a reader that has stopped.
const STREAM_WINDOW: u32 = 64 << 10;

/// Where each query that has not failed resumes.
type Positions = BTreeMap<usize, Position>;

#[derive(Default)]
struct Position {
    cursor: String,
    /// Of each state of an object that has been received.
    fingerprints: HashMap<Object, u64>,
    /// What the current stream was opened with.
    held: HashMap<u64, Object>,
}

/// What one response had for one query.
enum Delivery {
    Batch { events: Vec<pb::Event>, cursor: String },
    Step(Step),
}

pub(super) async fn run(session: Arc<Session>) {
    let fresh = (0..session.queries.len()).map(|index| (index, Position::default()));
    let streams: Vec<Positions> = match session.rpc {
        Rpc::Watch => fresh.map(|one| Positions::from([one])).collect(),
        Rpc::ReplaceWatches | Rpc::Track => vec![fresh.collect()],
    };
    join_all(streams.into_iter().map(|positions| reconnect_forever(&session, positions))).await;
}

async fn reconnect_forever(session: &Session, mut positions: Positions) {
    for address in session.caller.addresses.iter().cycle() {
        let Err(status) = read(session, address, &mut positions).await;
        let step = match status.get_details_error_info() {
            Some(info) if status.code() != Code::Unavailable => Step::Failed(info.reason),
            Some(info) => Step::Disconnected(info.reason),
            None => Step::Disconnected("TRANSPORT".into()),
        };
        positions.keys().for_each(|index| session.record(*index, step.clone()));
        if let Step::Failed(_) = step {
            return;
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn read(
    session: &Session,
    address: &str,
    positions: &mut Positions,
) -> Result<Infallible, Status> {
    for (index, Position { fingerprints, held, .. }) in &mut *positions {
        let objects = session.traces.lock()[*index].state().objects.into_values();
        *held = objects.map(|object| (fingerprints[&object], object)).collect();
    }
    let lost = || Status::unavailable("the stream ended or went silent");
    let opening = timeout(SILENCE_LIMIT, open(session, address, positions));
    let mut responses = opening.await.map_err(|_| lost())??;
    positions.keys().for_each(|index| session.record(*index, Step::Connected));
    loop {
        session.until_reading().await;
        let response = timeout(SILENCE_LIMIT, responses.next()).await;
        for (index, delivery) in response.ok().flatten().ok_or_else(lost)?? {
            let steps = positions.entry(index).or_default().take(delivery);
            if let Some(Step::Failed(_)) = steps.last() {
                positions.remove(&index);
            }
            steps.into_iter().for_each(|step| session.record(index, step));
        }
    }
}

async fn open(
    session: &Session,
    address: &str,
    positions: &Positions,
) -> Result<BoxStream<'static, Result<Vec<(usize, Delivery)>, Status>>, Status> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    let channel = endpoint.initial_stream_window_size(STREAM_WINDOW).connect_lazy();
    let mut stub = WatchServiceClient::new(channel);
    let mut entries = positions.iter().map(|(index, Position { cursor, held, .. })| {
        (*index, session.queries[*index].clone(), cursor.clone(), held.keys().copied().collect())
    });
    Ok(match session.rpc {
        Rpc::Watch => {
            let (index, query, cursor, held) = entries.next().unwrap();
            let wait_for_kind = !cursor.is_empty();
            let request = pb::WatchRequest {
                query: Some(query),
                cursor,
                wait_for_kind,
                held,
                ..Default::default()
            };
            let responses = stub.watch(signed(session, request)).await?.into_inner();
            responses.map_ok(move |r| vec![batch(index, r.events, r.cursor)]).boxed()
        }
        Rpc::ReplaceWatches => {
            let watches = entries.map(|(index, query, cursor, held)| pb::NamedWatch {
                id: index.to_string(),
                query: Some(query),
                cursor,
                held,
            });
            let request =
                pb::ReplaceWatchesRequest { watches: watches.collect(), ..Default::default() };
            let responses = stub.replace_watches(signed(session, stream::iter([request]))).await?;
            responses.into_inner().map_ok(entry_deliveries).boxed()
        }
        Rpc::Track => {
            let requests = entries.map(|(index, query, ..)| pb::TrackRequest {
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

fn batch(index: usize, events: Vec<pb::Event>, cursor: String) -> (usize, Delivery) {
    (index, Delivery::Batch { events, cursor })
}

fn single(index: usize, step: Step) -> (usize, Delivery) {
    (index, Delivery::Step(step))
}

fn entry_deliveries(response: pb::ReplaceWatchesResponse) -> Vec<(usize, Delivery)> {
    let rejected = |r: pb::Rejection| single(r.id.parse().unwrap(), Step::Failed(r.reason));
    match response.response {
        Some(Reply::Batch(b)) => vec![batch(b.id.parse().unwrap(), b.events, b.cursor)],
        Some(Reply::Ack(ack)) => ack.rejections.into_iter().map(rejected).collect(),
        None => Vec::new(),
    }
}

fn track_delivery(event: pb::TrackEvent) -> Option<(usize, Delivery)> {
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

impl Position {
    fn take(&mut self, delivery: Delivery) -> Vec<Step> {
        match delivery {
            Delivery::Step(step) => vec![step],
            Delivery::Batch { events, cursor } => {
                self.cursor = cursor;
                events.into_iter().flat_map(|event| self.steps(event)).collect()
            }
        }
    }

    fn remember(&mut self, sent: &pb::KubeObject) -> Object {
        let object = parse(&sent.json);
        self.fingerprints.insert(object.clone(), sent.fingerprint);
        object
    }

    fn steps(&mut self, event: pb::Event) -> Vec<Step> {
        let step = match event.event.unwrap() {
            Case::Snapshot(_) => Step::Snapshot,
            Case::Synced(synced) => Step::Synced(Some(synced.resource_version.parse().unwrap())),
            Case::Added(object) => Step::Added(self.remember(&object)),
            Case::Modified(object) => Step::Modified(self.remember(&object)),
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
            Case::Kept(kept) => {
                let held = kept.fingerprints.iter().map(|it| self.held.get(it).cloned());
                return held.map(Step::Kept).collect();
            }
            Case::Fragment(_) => panic!("no object here is large enough for fragments"),
        };
        vec![step]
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
