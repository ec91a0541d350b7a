//! One subscriber of every sort, so that each fault is tried on all three RPCs, raw and in the SDK.

use watchgate_tests::robustness::{Caller, Interest, Rpc, Sort, Step, Subscriber, Trace, checks};

use crate::support::*;

/// An object that is edited only to learn that everything before it has arrived.
const FENCE: &str = "fence";

/// Its watchers watch the whole kind, and its trackers refer to some objects by name.
pub struct Audience {
    kind: Kind,
    subscribers: Vec<Subscriber>,
    /// How many steps of each trace have been dealt with.
    marks: Vec<usize>,
}

/// What one subscriber has heard for one query since the audience last moved on.
#[derive(Debug)]
pub struct Heard {
    pub sort: Sort,
    /// For a tracker, the object that it refers to.
    pub tracked: Option<&'static str>,
    pub words: Vec<String>,
}

impl Heard {
    pub fn has(&self, start: &str) -> bool {
        self.words.iter().any(|word| word.starts_with(start))
    }

    /// The events that carry an object, the fence aside.
    pub fn changes(&self) -> Vec<&str> {
        let verbs = ["added", "modified", "deleted", "inferred", "missing", "unserved"];
        let is_change = |word: &&str| {
            word.split_once(' ').is_some_and(|(verb, name)| verbs.contains(&verb) && name != FENCE)
        };
        self.words.iter().map(String::as_str).filter(is_change).collect()
    }

    fn has_fired(&self) -> bool {
        self.has("triggered") || self.has("catch-up")
    }
}

impl Audience {
    pub async fn of(gateway: &Gateway, kind: &Kind, tracked: &[&'static str]) -> Self {
        Self::via(&[&gateway.address], kind, tracked).await
    }

    pub async fn via(addresses: &[&str], kind: &Kind, tracked: &[&'static str]) -> Self {
        Self::asking(addresses, kind, &kind.wire(), tracked).await
    }

    /// Returns once everybody is live.
    pub async fn asking(
        addresses: &[&str],
        kind: &Kind,
        query: &pb::Query,
        tracked: &[&'static str],
    ) -> Self {
        let caller =
            Caller { addresses: addresses.iter().map(|a| (*a).into()).collect(), token: None };
        let subscribe = |sort: Sort| {
            let names = match sort.rpc {
                Rpc::Track => tracked.iter().copied().chain([FENCE]).map(Some).collect(),
                Rpc::Watch | Rpc::ReplaceWatches => vec![None],
            };
            let trace = |name| Trace::new(sort, Interest { name, ..Interest::default() });
            Subscriber::start(&caller, query, names.into_iter().map(trace).collect())
        };
        let subscribers = Sort::all().map(subscribe).collect();
        let mut audience = Self { kind: kind.clone(), subscribers, marks: Vec::new() };
        audience.until_live().await;
        audience.move_on();
        audience
    }

    /// Creates the fence, which must exist before an audience gathers.
    pub async fn prepare(kind: &Kind, names: &[&str]) {
        super::create_all(kind, names.iter().chain(&[FENCE])).await;
    }

    pub fn heard(&self) -> Vec<Heard> {
        let heard = |(n, trace): (usize, Trace)| {
            let news = &trace.steps[self.marks.get(n).copied().unwrap_or(0)..];
            let words = news.iter().map(|(_, step)| step.to_string()).collect();
            Heard { sort: trace.sort, tracked: trace.interest.name, words }
        };
        self.traces().into_iter().enumerate().map(heard).collect()
    }

    /// Returns what was heard, and starts afresh.
    pub fn move_on(&mut self) -> Vec<Heard> {
        let heard = self.heard();
        self.marks.resize(heard.len(), 0);
        self.marks.iter_mut().zip(&heard).for_each(|(mark, heard)| *mark += heard.words.len());
        heard
    }

    pub async fn until_all(&self, holds: impl Fn(&Heard) -> bool) {
        eventually(async || self.heard().iter().all(&holds)).await;
    }

    pub async fn until(&self, start: &str) {
        self.until_all(|heard| heard.has(start)).await;
    }

    pub async fn until_live(&self) {
        eventually(async || self.traces().iter().all(|trace| trace.holdings().is_live())).await;
    }

    /// Waits until the watchers hold what the apiserver lists and these references have fired, and
    /// then for a fence. Returns all that was heard.
    pub async fn converge(&mut self, api: &Api, fired: &[&str]) -> Vec<Heard> {
        let listed: Vec<_> = truth(api, &self.kind.all()).await.into_values().collect();
        let listed = Interest::default().select_all(&listed);
        let holds_it = |trace: &Trace| trace.is_tracker() || trace.holdings().objects == listed;
        eventually(async || self.traces().iter().all(holds_it)).await;
        self.until_all(|h| h.has_fired() || !h.tracked.is_some_and(|name| fired.contains(&name)))
            .await;
        self.until_live().await;

        let version: u64 = version_of(&self.kind.edit(FENCE).await).parse().unwrap();
        let is_fence = |step: &Step| match step {
            Step::Added(object) | Step::Modified(object) => object.version == version,
            step => step.trigger_version() >= Some(version),
        };
        let has_passed = |(trace, mark): (&Trace, &usize)| {
            trace.interest.name.is_some_and(|name| name != FENCE)
                || trace.steps[*mark..].iter().any(|(_, step)| is_fence(step))
        };
        eventually(async || self.traces().iter().zip(&self.marks).all(has_passed)).await;
        self.assert_all(checks::well_formed);
        self.move_on()
    }

    /// Converges by exactly these changes, with no snapshot and no trigger for anything else.
    pub async fn expect(&mut self, api: &Api, changes: &[&str]) -> Vec<Heard> {
        let names: Vec<_> = changes.iter().filter_map(|change| change.split(' ').nth(1)).collect();
        let all = self.converge(api, &names).await;
        for heard in &all {
            assert!(!heard.has("snapshot") && !heard.has("live RESYNCED"), "{heard:?}");
            match heard.tracked {
                None => assert_eq!(heard.changes(), changes, "{heard:?}"),
                Some(name) if name == FENCE || names.contains(&name) => {}
                Some(_) => assert!(!heard.has("triggered"), "{heard:?}"),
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

impl Drop for Audience {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for Heard { sort, tracked, words } in self.heard() {
                let last = &words[words.len().saturating_sub(12)..];
                eprintln!("{} {sort:?} {tracked:?} heard {last:?}", self.kind.group);
            }
        }
    }
}

/// Asserts that nobody heard a word that starts in one of these ways.
#[track_caller]
pub fn assert_unheard(all: &[Heard], starts: &[&str]) {
    for heard in all {
        assert!(!starts.iter().any(|start| heard.has(start)), "{heard:?}");
    }
}

/// What a client hears when it loses its stream, raw or in the SDK.
pub const RECONNECT: [&str; 2] = ["disconnected", "stale DISCONNECTED"];

pub fn was_disconnected(heard: &Heard) -> bool {
    RECONNECT.iter().any(|start| heard.has(start))
}
