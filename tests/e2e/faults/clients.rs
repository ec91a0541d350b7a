//! One client of each type, so that each fault is tried on all three RPCs, raw and in the SDK.

use watchgate_tests::robustness::{
    Caller, ClientType, QuerySpec, Rpc, Step, Subscriber, Trace, checks,
};

use crate::support::*;

/// An object that is edited only to learn that everything before it has arrived.
const FENCE: &str = "fence";

/// The Watch and ReplaceWatches clients watch the whole kind; the Track clients name some objects.
pub struct Clients {
    kind: Kind,
    subscribers: Vec<Subscriber>,
    /// How many steps of each trace [`Self::drain`] has returned.
    offsets: Vec<usize>,
}

/// What one subscriber has received for one query since the last [`Clients::drain`].
#[derive(Debug)]
pub struct Received {
    pub client_type: ClientType,
    /// For a tracker, the object that it refers to.
    pub tracked: Option<&'static str>,
    pub events: Vec<String>,
}

impl Received {
    pub fn has(&self, start: &str) -> bool {
        self.events.iter().any(|event| event.starts_with(start))
    }

    /// The events that carry an object, the fence aside.
    pub fn changes(&self) -> Vec<&str> {
        let verbs = ["added", "modified", "deleted", "inferred", "missing", "unserved"];
        let is_change = |event: &&str| {
            event.split_once(' ').is_some_and(|(verb, name)| verbs.contains(&verb) && name != FENCE)
        };
        self.events.iter().map(String::as_str).filter(is_change).collect()
    }

    fn has_fired(&self) -> bool {
        self.has("triggered") || self.has("catch-up")
    }
}

impl Clients {
    pub async fn of(gateway: &Gateway, kind: &Kind, tracked: &[&'static str]) -> Self {
        Self::via(&[&gateway.address], kind, tracked).await
    }

    pub async fn via(addresses: &[&str], kind: &Kind, tracked: &[&'static str]) -> Self {
        Self::with_query(addresses, kind, &kind.wire(), tracked).await
    }

    /// Returns once everybody is live.
    pub async fn with_query(
        addresses: &[&str],
        kind: &Kind,
        query: &pb::Query,
        tracked: &[&'static str],
    ) -> Self {
        let caller =
            Caller { addresses: addresses.iter().map(|a| (*a).into()).collect(), token: None };
        let subscribe = |client_type: ClientType| {
            let names = match client_type.rpc {
                Rpc::Track => tracked.iter().copied().chain([FENCE]).map(Some).collect(),
                Rpc::Watch | Rpc::ReplaceWatches => vec![None],
            };
            let trace = |name| Trace::new(client_type, QuerySpec { name, ..QuerySpec::default() });
            Subscriber::start(&caller, query, names.into_iter().map(trace).collect())
        };
        let mut clients = Self { kind: kind.clone(), subscribers: Vec::new(), offsets: Vec::new() };
        // One by one, so that the trackers always share the informer of the watches before them.
        for client_type in ClientType::all() {
            clients.subscribers.push(subscribe(client_type));
            clients.until_live().await;
        }
        clients.drain();
        clients
    }

    /// Creates the fence, which must exist before the clients start.
    pub async fn prepare(kind: &Kind, names: &[&str]) {
        super::create_all(kind, names.iter().chain(&[FENCE])).await;
    }

    pub fn received(&self) -> Vec<Received> {
        let received = |(n, trace): (usize, Trace)| {
            let unread = &trace.steps[self.offsets.get(n).copied().unwrap_or(0)..];
            let events = unread.iter().map(|(_, step)| step.to_string()).collect();
            Received { client_type: trace.client_type, tracked: trace.spec.name, events }
        };
        self.traces().into_iter().enumerate().map(received).collect()
    }

    /// Returns what was received since the last call.
    pub fn drain(&mut self) -> Vec<Received> {
        let received = self.received();
        self.offsets.resize(received.len(), 0);
        self.offsets
            .iter_mut()
            .zip(&received)
            .for_each(|(offset, received)| *offset += received.events.len());
        received
    }

    pub async fn until_all(&self, holds: impl Fn(&Received) -> bool) {
        eventually(async || self.received().iter().all(&holds)).await;
    }

    pub async fn until(&self, start: &str) {
        self.until_all(|received| received.has(start)).await;
    }

    pub async fn until_live(&self) {
        eventually(async || self.traces().iter().all(|trace| trace.state().is_live())).await;
    }

    /// Waits until the watchers hold what the apiserver lists and these references have fired, and
    /// then for a fence. Returns all that was received.
    pub async fn converge(&mut self, api: &Api, fired: &[&str]) -> Vec<Received> {
        let listed: Vec<_> = truth(api, &self.kind.all()).await.into_values().collect();
        let listed = QuerySpec::default().select_all(&listed);
        let holds_it = |trace: &Trace| trace.is_tracker() || trace.state().objects == listed;
        eventually(async || self.traces().iter().all(holds_it)).await;
        self.until_all(|h| h.has_fired() || !h.tracked.is_some_and(|name| fired.contains(&name)))
            .await;
        self.until_live().await;

        let version: u64 = version_of(&self.kind.edit(FENCE).await).parse().unwrap();
        let is_fence = |step: &Step| match step {
            Step::Added(object) | Step::Modified(object) => object.version == version,
            step => step.trigger_version() >= Some(version),
        };
        let has_passed = |(trace, offset): (&Trace, &usize)| {
            trace.spec.name.is_some_and(|name| name != FENCE)
                || trace.steps[*offset..].iter().any(|(_, step)| is_fence(step))
        };
        eventually(async || self.traces().iter().zip(&self.offsets).all(has_passed)).await;
        self.assert_all(checks::well_formed);
        self.assert_all(checks::kept);
        self.drain()
    }

    /// Converges by exactly these changes, with no snapshot and no trigger for anything else.
    pub async fn expect(&mut self, api: &Api, changes: &[&str]) -> Vec<Received> {
        let names: Vec<_> = changes.iter().filter_map(|change| change.split(' ').nth(1)).collect();
        let all = self.converge(api, &names).await;
        for received in &all {
            assert!(!received.has("snapshot") && !received.has("live RESYNCED"), "{received:?}");
            match received.tracked {
                None => assert_eq!(received.changes(), changes, "{received:?}"),
                Some(name) if name == FENCE || names.contains(&name) => {}
                Some(_) => assert!(!received.has("triggered"), "{received:?}"),
            }
        }
        self.assert_all(checks::ordered);
        all
    }

    pub fn assert_all(&self, check: fn(&Trace) -> checks::Verdict) {
        self.traces().iter().for_each(|trace| assert_eq!(check(trace), Ok(()), "{trace}"));
    }

    pub fn stall(&self) {
        self.subscribers.iter().for_each(Subscriber::stall);
    }

    pub fn release(&self) {
        self.subscribers.iter().for_each(Subscriber::release);
    }

    fn traces(&self) -> Vec<Trace> {
        self.subscribers.iter().flat_map(|subscriber| subscriber.traces().clone()).collect()
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for Received { client_type, tracked, events } in self.received() {
                let last = &events[events.len().saturating_sub(12)..];
                eprintln!("{} {client_type:?} {tracked:?} received {last:?}", self.kind.group);
            }
        }
    }
}

/// Asserts that no client received an event whose description has one of these prefixes.
#[track_caller]
pub fn assert_not_received(all: &[Received], starts: &[&str]) {
    for received in all {
        assert!(!starts.iter().any(|start| received.has(start)), "{received:?}");
    }
}

/// What a client records when it loses its stream, raw or in the SDK.
pub const RECONNECT: [&str; 2] = ["disconnected", "stale DISCONNECTED"];

pub fn was_disconnected(received: &Received) -> bool {
    RECONNECT.iter().any(|start| received.has(start))
}
