//! A tracker's acknowledged references, and the versions that its triggers carried.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use indexmap::IndexMap;
use prost::Message;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use watchgate_proto::v1::{self as pb, track_event::Event as Case};

use super::{Observer, TrackEvent, Trigger, queue::Queue};
use crate::{
    Condition, Error, Query, Reason, State,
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
    retries_refusals: bool,
    /// The references in `observers` that were refused, and have not worked since.
    refused: IndexMap<(Observer, pb::Query), Error>,
}

fn size(reference: &pb::Query) -> usize {
    reference.encoded_len().max(MIN_ITEM_BYTES)
}

pub(super) fn fit_one_request<'a>(references: impl Iterator<Item = &'a pb::Query>) -> bool {
    references.map(size).sum::<usize>() <= MAX_REQUEST_BYTES
}

/// A request that has no references yet.
pub(super) fn request(
    observer: &Observer,
    mode: pb::Mode,
    lease: Option<Duration>,
) -> pb::TrackRequest {
    pb::TrackRequest {
        observer: Some(observer.to_wire()),
        mode: mode.into(),
        lease: lease.and_then(|lease| lease.try_into().ok()),
        allow_whole_kind: mode == pb::Mode::Remove,
        ..Default::default()
    }
}

/// Puts the references into as many copies of `empty` as it takes to stay under the size limit.
pub(super) fn split(empty: &pb::TrackRequest, references: Vec<pb::Query>) -> Vec<pb::TrackRequest> {
    let (mut full, mut request, mut bytes) = (Vec::new(), empty.clone(), 0);
    for reference in references {
        let size = size(&reference);
        if bytes + size > MAX_REQUEST_BYTES {
            full.push(std::mem::replace(&mut request, empty.clone()));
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
    pub fn new(retries_refusals: bool) -> Self {
        Self { retries_refusals, ..Self::default() }
    }

    pub fn retry_refusals(&mut self) {
        self.retries_refusals = true;
    }

    pub fn has_references(&self, observer: &Observer) -> bool {
        self.observers.contains_key(observer)
    }

    /// Whether the gateway has accepted the reference, and not refused it since.
    pub fn contains(&self, observer: &Observer, reference: &pb::Query) -> bool {
        self.observers.get(observer).is_some_and(|held| held.references.contains_key(reference))
            && !self.is_refused(observer, reference)
    }

    /// Whether it is kept only to be tried again.
    pub fn is_refused(&self, observer: &Observer, reference: &pb::Query) -> bool {
        self.refused.contains_key(&(observer.clone(), reference.clone()))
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
        if mode == pb::Mode::Replace {
            let listed: HashSet<_> = request.references.iter().collect();
            let held = &mut self.observers.entry(observer.clone()).or_default().references;
            for (reference, _) in held.extract_if(|reference, _| !listed.contains(reference)) {
                self.refused.swap_remove(&(observer.clone(), reference));
            }
        }
        let mut rejections = HashMap::<_, _>::from_iter(rejections);
        for (index, reference) in request.references.into_iter().enumerate() {
            match rejections.remove(&index) {
                _ if mode == pb::Mode::Remove => self.remove(&observer, &reference),
                Some(error) if restoring => self.fail(&observer, reference, error),
                None if restoring => {}
                Some(error) if !self.retries(&error) => self.remove(&observer, &reference),
                refusal => {
                    let held = self.observers.entry(observer.clone()).or_default();
                    held.references.insert(reference.clone(), expires);
                    match refusal {
                        Some(error) => self.refuse(&observer, reference, State::Pending, error),
                        // No catch-up will show that it works, but the read has.
                        None if !request.etag.is_empty() => self.recover(&observer, &reference),
                        None => {}
                    }
                }
            }
        }
        self.drop_if_empty(&observer);
    }

    fn retries(&self, error: &Error) -> bool {
        self.retries_refusals && error.is_refusal()
    }

    /// The gateway no longer has a reference, and no caller is waiting to be told.
    fn fail(&mut self, observer: &Observer, reference: pb::Query, error: Error) {
        let held = self.observers.get(observer);
        if self.retries(&error) && held.is_some_and(|h| h.references.contains_key(&reference)) {
            return self.refuse(observer, reference, State::Stale, error);
        }
        self.remove(observer, &reference);
        self.queue.push(TrackEvent::Failed(observer.clone(), reference.into(), error));
    }

    fn refuse(&mut self, observer: &Observer, reference: pb::Query, state: State, error: Error) {
        let condition = Condition::from_error(state, &error);
        let error = error.about(format_args!("a reference of {observer}"));
        if self.refused.insert((observer.clone(), reference.clone()), error).is_none() {
            self.queue.push(TrackEvent::Condition(observer.clone(), reference.into(), condition));
        }
    }

    /// An Ack is too early for this: the gateway may yet find that it cannot read the kind itself.
    fn recover(&mut self, observer: &Observer, reference: &pb::Query) {
        if self.clear_refusal(observer, reference) {
            let live = Condition::new(State::Live, "LOADED", "no longer refused");
            self.queue.push(TrackEvent::Condition(
                observer.clone(),
                reference.clone().into(),
                live,
            ));
        }
    }

    fn clear_refusal(&mut self, observer: &Observer, reference: &pb::Query) -> bool {
        !self.refused.is_empty()
            && self.refused.swap_remove(&(observer.clone(), reference.clone())).is_some()
    }

    fn remove(&mut self, observer: &Observer, reference: &pb::Query) {
        self.clear_refusal(observer, reference);
        self.observers.get_mut(observer).map(|held| held.references.remove(reference));
        self.drop_if_empty(observer);
    }

    /// The requests for references that the gateway does not have. Each reference gets what is left
    /// of its lease, so that neither a reconnect nor a retry renews anything.
    fn resend(&mut self, missing: Vec<(Observer, pb::Query)>) -> Vec<pb::TrackRequest> {
        let (now, mut groups) = (Instant::now(), HashMap::<_, Vec<_>>::new());
        for (observer, reference) in missing {
            match self.observers.get(&observer).and_then(|held| held.references.get(&reference)) {
                Some(Some(expires)) if *expires <= now => {
                    self.remove(&observer, &reference);
                    self.queue.push(TrackEvent::Expired(observer, reference.into()));
                }
                Some(expires) => groups.entry((observer, *expires)).or_default().push(reference),
                None => {}
            }
        }
        let requests = groups.into_iter().flat_map(|((observer, expires), references)| {
            // They were found valid before.
            let request = request(&observer, pb::Mode::Add, expires.map(|at| at - now));
            split(&pb::TrackRequest { allow_whole_kind: true, ..request }, references)
        });
        requests.collect()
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
            self.fail(&observer, reference, Error::named(&condition.reason, condition.message));
            return None;
        }
        if condition.reason == Reason::UnknownKind.as_str() {
            self.clear_refusal(&observer, &reference);
        }
        if !update.resource_version.is_empty() {
            self.note_version(&observer, &reference, &update.resource_version);
        }
        if condition.reason == "RELISTED" {
            self.fall_back_to_last_version(&observer, &reference);
        }
        if condition.reason == "UNCHANGED" {
            return None;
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

    fn restore(&mut self) -> Vec<Self::Request> {
        if std::mem::take(&mut self.disconnected) {
            self.queue.push(TrackEvent::Connection(Condition::new(
                State::Live,
                "LOADED",
                "reconnected",
            )));
        }
        let all = self.observers.iter().flat_map(|(observer, held)| {
            held.references.keys().map(|reference| (observer.clone(), reference.clone()))
        });
        self.resend(all.collect())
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
                        self.recover(&trigger.observer, &reference.wire);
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
            let lost = Condition::from_error(State::Stale, error);
            self.queue.push(TrackEvent::Connection(lost));
        }
    }

    fn failed(&mut self, error: &Error) {
        self.observers.clear();
        self.refused.clear();
        self.queue.push(TrackEvent::Error(error.clone()));
    }

    fn next_event(&mut self) -> Option<TrackEvent> {
        self.queue.pop()
    }

    fn backlog(&self) -> Backlog {
        Backlog::Short
    }

    fn retries_refusals(&self) -> bool {
        self.retries_refusals
    }

    fn refusal(&self) -> Option<&Error> {
        self.refused.values().next()
    }

    fn retry_refused(&mut self) -> Vec<Self::Request> {
        self.resend(self.refused.keys().cloned().collect())
    }

    fn health(&self) -> Result<(), Error> {
        self.refusal().cloned().map_or(Ok(()), Err)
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
            let empty = request(&observer, pb::Mode::Add, Some(Duration::from_secs(seconds)));
            let request = split(&empty, vec![reference]).remove(0);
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
