//! Shorthands for tests that drive a cache by hand.

use std::sync::Arc;

use parking_lot::Mutex;

use super::*;
pub use crate::model::testing::*;
use crate::{
    error::{Error, Reason},
    model::Object,
    query::{LabelSelector, Selection},
};

pub fn selecting(labels: &str) -> Selection {
    Selection { labels: LabelSelector::parse(labels).unwrap(), ..Selection::default() }
}

pub fn outage() -> Error {
    Error::new(Reason::UpstreamUnavailable, "down")
}

pub fn loaded(history_bytes: usize, objects: &[Arc<Object>], at: u64) -> SharedCache {
    let cache = Arc::new(Mutex::new(Cache::new(history_bytes)));
    relist(&cache, objects, at);
    cache
}

pub fn store(objects: &[Arc<Object>]) -> Store {
    let mut store = Store::default();
    objects.iter().for_each(|object| drop(store.insert(object.clone())));
    store
}

pub fn relist(cache: &SharedCache, objects: &[Arc<Object>], at: u64) {
    let mut cache = cache.lock();
    let check = cache.begin_check();
    let listed = Listed::new(Some(cache.store()), store(objects), version(at));
    cache.replace(listed, &check);
}

/// Records the tokens that it is woken with.
#[derive(Default)]
pub struct Wakes(pub Mutex<Vec<u32>>);

impl Wake for Wakes {
    fn wake(&self, token: u32) {
        self.0.lock().push(token);
    }
}

pub struct Client {
    pub subscriber: Subscriber,
    pub wakes: Arc<Wakes>,
}

impl Client {
    pub fn new(cache: &SharedCache, labels: &str, start: Start, cursor: Cursor) -> Self {
        Self::of(0, cache, selecting(labels), ClientState { cursor, ..ClientState::new(start) })
    }

    pub fn of(
        caller: CallerId,
        cache: &SharedCache,
        selection: Selection,
        state: ClientState,
    ) -> Self {
        let (query, wakes) = (QueryHash::of(&config_maps(), &selection), Arc::<Wakes>::default());
        let owner = Owner { caller, waker: wakes.clone(), token: 0 };
        Self {
            subscriber: Subscriber::new(cache.clone(), selection.into(), query, state, owner),
            wakes,
        }
    }

    pub fn step(&mut self) -> Step {
        self.subscriber.step(&Default::default())
    }

    pub fn fresh(cache: &SharedCache, labels: &str) -> Self {
        Self::new(cache, labels, Start::Cursor(SnapshotReason::Initial), Cursor::default())
    }

    pub fn resuming(cache: &SharedCache, labels: &str, cursor: &Cursor) -> Self {
        let cursor = Cursor::decode(&cursor.encode()).unwrap();
        Self::new(cache, labels, Start::Cursor(SnapshotReason::CursorUnusable), cursor)
    }

    pub fn cursor(&self) -> Cursor {
        self.subscriber.client.cursor.clone()
    }

    /// Everything that is ready, in a word each, and the last step unless that is `Idle`.
    pub fn read(&mut self) -> String {
        let mut words = Vec::new();
        loop {
            match self.step() {
                Step::Send(batch) => words.extend(batch.events.iter().map(describe)),
                Step::Idle => return words.join(" "),
                other => {
                    words.push(format!("{other:?}"));
                    return words.join(" ");
                }
            }
        }
    }
}

pub fn describe(event: &Event) -> String {
    match event {
        Event::Snapshot(reason) => format!("snapshot:{reason:?}"),
        Event::Synced(version) => format!("synced@{version}"),
        Event::Added(object) => format!("+{object:?}"),
        Event::Kept(fingerprints) => format!("kept:{}", fingerprints.len()),
        Event::Modified(object) => format!("~{object:?}"),
        Event::Deleted(object, cause) => format!("-{object:?}:{cause:?}"),
        Event::Condition(Condition::Pending(_)) => "pending".into(),
        Event::Condition(Condition::Stale(_)) => "stale".into(),
        Event::Condition(Condition::Failed(_)) => "failed".into(),
        Event::Condition(Condition::Partial(_)) => "partial".into(),
        Event::Condition(Condition::FilterFailed(_)) => "filter-failed".into(),
        Event::Condition(Condition::Loaded) => "loaded".into(),
        Event::Condition(Condition::Relisted) => "relisted".into(),
    }
}
