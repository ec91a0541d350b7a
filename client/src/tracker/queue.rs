//! Unread tracker events.
//!
//! A tracker cannot apply backpressure, because the task that reads events may be waiting for an Ack
//! on the same stream. So a long queue keeps only the newest event per observer and reference.

use std::{
    collections::{HashMap, VecDeque},
    mem::{Discriminant, discriminant},
};

use indexmap::IndexMap;

use super::{Observer, TrackEvent};
use crate::Query;

const MAX_UNMERGED: usize = 1024;

type Newest = IndexMap<(Discriminant<TrackEvent>, Option<Query>), TrackEvent>;

#[derive(Default)]
pub(super) struct Queue {
    front: VecDeque<TrackEvent>,
    /// What came while `front` was full. Events about the tracker itself have no observer.
    merged: HashMap<Option<Observer>, Newest>,
    /// The keys of `merged`, oldest first. A forgotten observer may remain here.
    order: VecDeque<Option<Observer>>,
}

impl Queue {
    pub fn push(&mut self, event: TrackEvent) {
        if self.merged.is_empty() && self.front.len() < MAX_UNMERGED {
            return self.front.push_back(event);
        }
        let (observer, reference) = event.subject().map(|(o, r)| (o.clone(), r.cloned())).unzip();
        let newest = self.merged.entry(observer).or_insert_with_key(|observer| {
            self.order.push_back(observer.clone());
            Newest::default()
        });
        newest.insert((discriminant(&event), reference.flatten()), event);
    }

    pub fn pop(&mut self) -> Option<TrackEvent> {
        while self.front.is_empty() {
            self.front.extend(
                self.merged
                    .remove(&self.order.pop_front()?)
                    .into_iter()
                    .flat_map(Newest::into_values),
            );
        }
        self.front.pop_front()
    }

    pub fn forget(&mut self, observer: &Observer) {
        self.front.retain(|event| event.subject().is_none_or(|(subject, _)| subject != observer));
        self.merged.remove(&Some(observer.clone()));
        if self.order.len() > 2 * self.merged.len() {
            let mut seen = std::collections::HashSet::new();
            self.order.retain(|key| self.merged.contains_key(key) && seen.insert(key.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Condition, State};

    #[test]
    fn a_long_queue_keeps_the_newest_of_each_and_forgets_on_request() {
        let observers = ["a", "b", "c"].map(|name| Observer::new("", name));
        let event = |observer: &Observer, n: usize| {
            TrackEvent::Condition(
                observer.clone(),
                Query::new(),
                Condition::new(State::Live, "", n.to_string()),
            )
        };
        let mut queue = Queue::default();
        (0..10_000)
            .for_each(|n| observers.iter().for_each(|observer| queue.push(event(observer, n))));
        queue.forget(&observers[1]);

        let read: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert!(read.len() <= MAX_UNMERGED);
        assert!(
            read.contains(&event(&observers[0], 9999))
                && read.contains(&event(&observers[2], 9999))
        );
        assert!(read.iter().all(|event| event.subject().unwrap().0.name != "b"));
    }
}
