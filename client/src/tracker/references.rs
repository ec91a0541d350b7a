//! A tracker's acknowledged references, and the versions that its triggers carried.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use prost::Message;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use watchgate_proto::v1::{self as pb, track_event::Event as Case};

use super::{Observer, TrackEvent, Trigger, queue::Queue};
use crate::{
    Condition, Error, Query, State,
    bidi::{Acknowledged, Backlog, Handler, InFlight, MAX_REQUEST_BYTES, MIN_ITEM_BYTES},
    transport::Stub,
};

#[derive(Default)]
struct ObserverState {
    /// Each reference, and when its lease ends.
    references: HashMap<pb::Query, Option<Instant>>,
    /// Keyed by the kind as the caller wrote it: `cm` and `configmaps` differ.
    versions: HashMap<String, Versions>,
}

/// The highest and the latest resourceVersion that triggers of one kind have carried. They differ
/// after a failover to a lagging replica, or after etcd was restored.
#[derive(Default)]
struct Versions {
    highest: String,
    last: String,
}

/// Decimal numbers compare by length first.
pub(super) fn newer<'a>(a: &'a str, b: &'a str) -> &'a str {
    if (a.len(), a) > (b.len(), b) { a } else { b }
}

#[derive(Default)]
pub(super) struct References {
    observers: HashMap<Observer, ObserverState>,
    queue: Queue,
    disconnected: bool,
}

fn size(reference: &pb::Query) -> usize {
    reference.encoded_len().max(MIN_ITEM_BYTES)
}

pub(super) fn fit_one_request<'a>(references: impl Iterator<Item = &'a pb::Query>) -> bool {
    references.map(size).sum::<usize>() <= MAX_REQUEST_BYTES
}

/// As many requests as it takes to stay under the size limit.
pub(super) fn requests(
    observer: &Observer,
    mode: pb::Mode,
    references: Vec<pb::Query>,
    lease: Option<Duration>,
) -> Vec<pb::TrackRequest> {
    let empty = || pb::TrackRequest {
        request_id: 0,
        observer: Some(observer.to_wire()),
        mode: mode.into(),
        references: Vec::new(),
        lease: lease.and_then(|lease| lease.try_into().ok()),
        ..Default::default()
    };
    let (mut full, mut request, mut bytes) = (Vec::new(), empty(), 0);
    for reference in references {
        let size = size(&reference);
        if bytes + size > MAX_REQUEST_BYTES {
            full.push(std::mem::replace(&mut request, empty()));
            bytes = 0;
        }
        bytes += size;
        request.references.push(reference);
    }
    full.push(request);
    full
}

fn kind_as_written(query: &pb::Query) -> String {
    format!("{}/{}/{}", query.api_version, query.kind, query.resource)
}

impl References {
    pub fn contains(&self, observer: &Observer, reference: &pb::Query) -> bool {
        self.observers.get(observer).is_some_and(|held| held.references.contains_key(reference))
    }

    pub fn all_except(&self, observer: &Observer, listed: &[Query]) -> Vec<Query> {
        let listed: HashSet<_> = listed.iter().map(|reference| &reference.wire).collect();
        let held = self.observers.get(observer).into_iter().flat_map(|held| held.references.keys());
        held.filter(|reference| !listed.contains(reference)).cloned().map(Query::from).collect()
    }

    /// The version that a read must reach to be as new as the observer's triggers of that kind.
    pub fn version_for(&self, observer: &Observer, query: &pb::Query) -> String {
        let held = self.observers.get(observer);
        held.and_then(|held| held.versions.get(&kind_as_written(query)))
            .map(|versions| versions.highest.clone())
            .unwrap_or_default()
    }

    /// Forgets the highest version, which a restored cluster may never reach.
    pub fn fall_back_to_last_version(&mut self, observer: &Observer, query: &pb::Query) {
        let held = self.observers.get_mut(observer);
        if let Some(Versions { highest, last }) =
            held.and_then(|held| held.versions.get_mut(&kind_as_written(query)))
        {
            highest.clone_from(last);
        }
    }

    fn note_version(&mut self, observer: &Observer, reference: &pb::Query, version: &str) {
        if let Some(held) = self.observers.get_mut(observer) {
            let versions = held.versions.entry(kind_as_written(reference)).or_default();
            *versions = Versions {
                highest: newer(&versions.highest, version).into(),
                last: version.into(),
            };
        }
    }

    fn apply(
        &mut self,
        Acknowledged { request, rejections, restoring }: Acknowledged<pb::TrackRequest>,
    ) {
        let (mode, observer) = (request.mode(), Observer::from_wire(request.observer));
        let lease = request.lease.and_then(|lease| Duration::try_from(lease).ok());
        let expires = lease.and_then(|lease| Instant::now().checked_add(lease));
        if mode == pb::Mode::Replace && request.references.is_empty() {
            self.queue.forget(&observer);
        }
        let held = &mut self.observers.entry(observer.clone()).or_default().references;
        if mode == pb::Mode::Replace {
            let listed: HashSet<_> = request.references.iter().collect();
            held.retain(|reference, _| listed.contains(reference));
        }
        let mut rejections = HashMap::<_, _>::from_iter(rejections);
        for (index, reference) in request.references.into_iter().enumerate() {
            match rejections.remove(&index) {
                None if mode == pb::Mode::Remove => drop(held.remove(&reference)),
                None if restoring => {}
                None => drop(held.insert(reference, expires)),
                Some(error) => {
                    held.remove(&reference);
                    if restoring {
                        self.queue.push(TrackEvent::Failed(
                            observer.clone(),
                            reference.into(),
                            error,
                        ));
                    }
                }
            }
        }
        self.drop_if_empty(&observer);
    }

    fn remove(&mut self, observer: &Observer, reference: &pb::Query) {
        self.observers.get_mut(observer).map(|held| held.references.remove(reference));
        self.drop_if_empty(observer);
    }

    fn drop_if_empty(&mut self, observer: &Observer) {
        if self.observers.get(observer).is_some_and(|held| held.references.is_empty()) {
            self.observers.remove(observer);
        }
    }

    fn take_condition(&mut self, update: pb::ReferenceCondition) -> Option<TrackEvent> {
        let (observer, reference, condition) =
            (Observer::from_wire(update.observer), update.reference?, update.condition?);
        if condition.state() == pb::State::Failed {
            self.remove(&observer, &reference);
            return Some(TrackEvent::Failed(
                observer,
                reference.into(),
                Error::named(&condition.reason, condition.message),
            ));
        }
        if !update.resource_version.is_empty() {
            self.note_version(&observer, &reference, &update.resource_version);
        }
        if condition.reason == "RELISTED" {
            self.fall_back_to_last_version(&observer, &reference);
        }
        Some(TrackEvent::Condition(observer, reference.into(), Condition::from_wire(condition)?))
    }
}

impl Handler for References {
    type Request = pb::TrackRequest;
    type Response = pb::TrackResponse;
    type Event = TrackEvent;

    async fn call(
        mut stub: Stub,
        request: Request<ReceiverStream<Self::Request>>,
    ) -> Result<Response<Streaming<Self::Response>>, Status> {
        stub.track(request).await
    }

    /// Each reference gets what is left of its lease, so that a reconnect renews nothing.
    fn restore(&mut self) -> Vec<Self::Request> {
        if std::mem::take(&mut self.disconnected) {
            self.queue.push(TrackEvent::Connection(Condition::new(
                State::Live,
                "LOADED",
                "reconnected",
            )));
        }
        let (now, mut restoring) = (Instant::now(), Vec::new());
        self.observers.retain(|observer, held| {
            for (reference, _) in
                held.references.extract_if(|_, expires| expires.is_some_and(|at| at <= now))
            {
                self.queue.push(TrackEvent::Expired(observer.clone(), reference.into()));
            }
            let mut by_expiry = HashMap::<_, Vec<_>>::new();
            for (reference, expires) in &held.references {
                by_expiry.entry(*expires).or_default().push(reference.clone());
            }
            for (expires, references) in by_expiry {
                restoring.extend(requests(
                    observer,
                    pb::Mode::Add,
                    references,
                    expires.map(|at| at - now),
                ));
            }
            !held.references.is_empty()
        });
        restoring
    }

    fn receive(&mut self, response: Self::Response, in_flight: &mut InFlight<Self::Request>) {
        for case in response.events.into_iter().filter_map(|event| event.event) {
            let event = match case {
                Case::Ack(ack) => {
                    in_flight.acknowledge(ack).into_iter().for_each(|done| self.apply(done));
                    None
                }
                Case::Trigger(trigger) => {
                    let trigger = Trigger::from_wire(trigger);
                    for reference in &trigger.references {
                        self.note_version(
                            &trigger.observer,
                            &reference.wire,
                            &trigger.resource_version,
                        );
                    }
                    Some(TrackEvent::Trigger(trigger))
                }
                Case::Expired(pb::Expiry { observer, reference }) => {
                    let (observer, reference) =
                        (Observer::from_wire(observer), reference.unwrap_or_default());
                    self.remove(&observer, &reference);
                    Some(TrackEvent::Expired(observer, reference.into()))
                }
                Case::Condition(update) => self.take_condition(update),
            };
            event.into_iter().for_each(|event| self.queue.push(event));
        }
    }

    fn disconnected<'a>(&mut self, error: &Error, _: impl Iterator<Item = &'a Self::Request>) {
        if !std::mem::replace(&mut self.disconnected, true) {
            let lost = Condition::new(State::Stale, error.reason().as_str(), error.to_string());
            self.queue.push(TrackEvent::Connection(lost));
        }
    }

    fn failed(&mut self, error: &Error) {
        self.observers.clear();
        self.queue.push(TrackEvent::Error(error.clone()));
    }

    fn next_event(&mut self) -> Option<TrackEvent> {
        self.queue.pop()
    }

    fn backlog(&self) -> Backlog {
        Backlog::Short
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_reconnect_restores_what_is_left_of_each_lease() {
        let (mut references, observer) = (References::default(), Observer::new("n", "o"));
        for (name, seconds) in [("short", 2), ("long", 10)] {
            let reference = pb::Query { name: name.into(), ..Default::default() };
            let request = requests(
                &observer,
                pb::Mode::Add,
                vec![reference],
                Some(Duration::from_secs(seconds)),
            )
            .remove(0);
            references.apply(Acknowledged { request, rejections: Vec::new(), restoring: false });
        }
        tokio::time::advance(Duration::from_secs(3)).await;

        let [request] = &references.restore()[..] else { panic!("expected one request") };
        assert_eq!((&*request.references[0].name, request.lease.unwrap().seconds), ("long", 7));
        assert!(
            matches!(references.next_event(), Some(TrackEvent::Expired(_, query)) if query.wire.name == "short")
        );
    }
}
