//! Totals over all streams.

use std::collections::{HashMap, HashSet};

use crate::{
    cache::Condition,
    session::{Gateway, Rpc},
};

#[derive(Default)]
pub(crate) struct Demand {
    pub streams: HashMap<Rpc, usize>,
    pub subscribers: usize,
    pub subscribers_behind: usize,
    pub largest_lag: usize,
    pub references: usize,
    pub kinds_wanted: usize,
    pub kinds_running: usize,
}

impl Gateway {
    pub fn demand(&self) -> Demand {
        let (mut demand, mut waiting) = (Demand::default(), HashSet::new());
        for call in self.calls.all() {
            *demand.streams.entry(call.rpc).or_default() += 1;
            let activity = call.activity.lock();
            for (_, feed) in &activity.feeds {
                let lag = feed.lag() as usize;
                demand.subscribers += 1;
                demand.subscribers_behind += usize::from(lag > 0);
                demand.largest_lag = demand.largest_lag.max(lag);
                waiting.extend(feed.place.is_none().then(|| feed.kind.clone()));
            }
            if let Some(references) = activity.references.upgrade() {
                let references = references.lock();
                demand.references += references.len();
                waiting.extend(references.waiting_kinds());
            }
        }
        let (mut wanted, mut running) = (HashSet::new(), HashSet::new());
        for informer in self.informers.status().into_iter().filter(|informer| informer.users > 0) {
            if matches!(informer.cache.condition, Some(Condition::Loaded | Condition::Stale(_))) {
                running.insert(informer.resource.clone());
            }
            wanted.insert(informer.resource);
        }
        let catalog = self.discovery.latest();
        waiting.retain(|kind| catalog.find(kind).map(|resource| wanted.insert(resource)).is_none());
        Demand {
            kinds_wanted: wanted.len() + waiting.len(),
            kinds_running: running.len(),
            ..demand
        }
    }
}
