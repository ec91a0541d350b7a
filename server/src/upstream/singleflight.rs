//! A bounded cache of the apiserver's answers, in which concurrent misses share one request.

use std::hash::Hash;

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use quick_cache::sync::{Cache, EntryAction, EntryResult, PlaceholderGuard};
use tracing::Instrument;

pub(crate) struct Singleflight<K, V>(Cache<K, Entry<V>>);

#[derive(Clone)]
struct Entry<V> {
    load: Shared<BoxFuture<'static, V>>,
    /// What the load before this one gave.
    previous: Option<V>,
}

impl<V: Clone> Entry<V> {
    fn latest(&self) -> Option<&V> {
        self.load.peek().or(self.previous.as_ref())
    }
}

impl<K: Clone + Eq + Hash, V: Clone + Send + Sync + 'static> Singleflight<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self(Cache::new(capacity))
    }

    /// The latest value, however old it is.
    pub fn peek(&self, key: &K) -> Option<V> {
        self.0.get(key)?.latest().cloned()
    }

    /// The latest value if it `is_fresh`, and otherwise the next. `load` is given the latest.
    pub async fn get<F: Future<Output = V> + Send + 'static>(
        &self,
        key: &K,
        is_fresh: impl Fn(&V) -> bool,
        load: impl FnOnce(Option<V>) -> F,
    ) -> V {
        let keep = |_: &K, entry: &mut Entry<V>| match entry.load.peek().is_none_or(&is_fresh) {
            true => EntryAction::Retain(entry.clone()),
            false => EntryAction::ReplaceWithGuard,
        };
        let start = |guard: Option<PlaceholderGuard<'_, _, _, _, _, _>>, previous: Option<V>| {
            let entry =
                Entry { load: load(previous.clone()).in_current_span().boxed().shared(), previous };
            // A task drives it, so that a caller that stops being polled blocks no other.
            tokio::spawn(entry.load.clone());
            guard.map(|guard| guard.insert(entry.clone()));
            entry
        };
        let entry = match self.0.entry(key, None, keep) {
            EntryResult::Retained(entry) => entry,
            EntryResult::Replaced(guard, old) => start(Some(guard), old.latest().cloned()),
            EntryResult::Vacant(guard) => start(Some(guard), None),
            EntryResult::Removed(..) | EntryResult::Timeout => start(None, None),
        };
        match entry.latest().filter(|value| is_fresh(value)) {
            Some(value) => value.clone(),
            None => entry.load.await,
        }
    }
}
