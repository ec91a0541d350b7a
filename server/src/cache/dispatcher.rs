//! Matches changes against deferred slots, a few at a time and without the cache's lock. Callers
//! take turns, so one with a great many selectors falls behind alone.
//!
//! It also tries their filters, where that is cheap. Waking a stream and queueing its job costs far
//! more than most filters do.

use std::{
    collections::{HashMap, VecDeque},
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Cache, CallerId, Entry, Seq, SharedCache, SlotId, Wake,
    index::{Bucket, IndexEntry, bucket_range},
    tally::Tally,
};
use crate::{model::Digest, query::Selection};

const SLOTS_PER_STEP: usize = 128;
const ENTRIES_PER_STEP: usize = 32;
/// A step tries no further filter after this long.
const FILTER_TIME_PER_STEP: Duration = Duration::from_micros(250);

pub(crate) struct Dispatcher {
    cache: SharedCache,
    /// The callers whose turn comes before any has another.
    round: VecDeque<CallerId>,
    unfinished: HashMap<CallerId, Lookup>,
}

/// One entry of the history, being looked up in one caller's index.
struct Lookup {
    seq: Seq,
    /// `None` if the history has dropped it. Any slot may then have missed a change.
    entry: Option<Arc<Entry>>,
    remaining: Vec<RangeInclusive<IndexEntry>>,
    /// Taken from the index, but not tried yet.
    candidates: Vec<Candidate>,
    fan_out: u32,
}

/// What to do with a candidate.
enum Action {
    Include,
    /// See [`Slots::skip`](super::slots::Slots::skip).
    Skip(Digest),
}

struct Candidate {
    id: SlotId,
    selection: Arc<Selection>,
    is_subscriber: bool,
}

impl Dispatcher {
    /// `waker` is woken when there is more to do after [`Dispatcher::step`] has returned false.
    pub fn new(cache: SharedCache, waker: Arc<dyn Wake>) -> Self {
        cache.lock().slots.dispatcher = Some(waker);
        Self { cache, round: VecDeque::new(), unfinished: HashMap::new() }
    }

    /// Does a bounded amount of work for the next caller. Returns false if there was none to do.
    pub fn step(&mut self) -> bool {
        if self.round.is_empty() {
            let cache = self.cache.lock();
            let behind =
                cache.slots.deferred.iter().filter(|(_, it)| it.next < cache.history.end());
            self.round.extend(behind.map(|(caller, _)| *caller));
            self.unfinished.retain(|caller, _| cache.slots.deferred.contains_key(caller));
        }
        let Some(caller) = self.round.pop_front() else { return false };
        let (mut budget, deadline) = (SLOTS_PER_STEP, Instant::now() + FILTER_TIME_PER_STEP);
        for _ in 0..ENTRIES_PER_STEP {
            match self.advance(caller, budget, deadline) {
                Some(tried) if tried < budget => budget -= tried,
                _ => break,
            }
        }
        true
    }

    /// Tries at most `budget` slots on the caller's next entry, and returns how much of it that used.
    fn advance(&mut self, caller: CallerId, budget: usize, deadline: Instant) -> Option<usize> {
        let cache = self.cache.lock();
        let mut lookup =
            self.unfinished.remove(&caller).or_else(|| Lookup::next(&cache, caller))?;
        lookup.take(&cache, caller, budget)?;
        drop(cache);

        let (mut tried, mut actions) = (0, Vec::new());
        while tried < budget
            && let Some(candidate) = lookup.candidates.pop()
        {
            let action = lookup.action(&candidate);
            let is_late = candidate.selection.has_filter() && Instant::now() >= deadline;
            tried = if is_late { budget } else { tried + 1 };
            actions.extend(action.map(|action| (candidate, action)));
        }
        let slots = &mut self.cache.lock().slots;
        for (Candidate { id, selection, is_subscriber }, action) in actions {
            // The slot may have been removed meanwhile, and its id given to another.
            if slots.get(id).is_some_and(|slot| Arc::ptr_eq(&slot.selection, &selection)) {
                match action {
                    Action::Include => _ = slots.slot(id).include(lookup.seq),
                    Action::Skip(difference) => slots.skip(id, lookup.seq, difference),
                }
                lookup.fan_out += u32::from(is_subscriber && !selection.has_filter());
            }
        }
        let deferred = slots.deferred.get_mut(&caller)?;
        if !lookup.remaining.is_empty() || !lookup.candidates.is_empty() {
            deferred.fan_out = deferred.fan_out.max(lookup.fan_out);
            self.unfinished.insert(caller, lookup);
        } else {
            deferred.next = deferred.next.max(lookup.seq + 1);
            deferred.fan_out = if lookup.fan_out > 0 { lookup.fan_out } else { deferred.fan_out };
        }
        Some(tried)
    }
}

impl Lookup {
    fn next(cache: &Cache, caller: CallerId) -> Option<Self> {
        // Of the entries that were dropped, the last stands for all.
        let next = cache.slots.deferred.get(&caller)?.next;
        let seq = Some(next.max(cache.history.start().saturating_sub(1)));
        let seq = seq.filter(|seq| *seq < cache.history.end())?;
        let entry = cache.history.read(seq..seq + 1).and_then(|mut entries| entries.pop());
        let remaining = match entry.as_ref().and_then(|entry| entry.change()) {
            Some(change) => {
                cache.slots.indexer.candidates(change).into_iter().map(bucket_range).collect()
            }
            None => vec![(Bucket::MIN, caller, SlotId::MIN)..=(Bucket::MAX, caller, SlotId::MAX)],
        };
        Some(Self { seq, entry, remaining, candidates: Vec::new(), fan_out: 0 })
    }

    /// Fills up `candidates` with the next slots that are filed in the entry's buckets.
    fn take(&mut self, cache: &Cache, caller: CallerId, count: usize) -> Option<()> {
        let index = &cache.slots.deferred.get(&caller)?.index;
        while let Some(range) = self.remaining.pop() {
            for &(bucket, _, id) in index.range(range.clone()) {
                if self.candidates.len() >= count {
                    self.remaining.push((bucket, caller, id)..=*range.end());
                    return Some(());
                }
                let slot = cache.slots.get(id)?;
                let (selection, is_subscriber) = (slot.selection.clone(), slot.is_subscriber);
                self.candidates.push(Candidate { id, selection, is_subscriber });
            }
        }
        Some(())
    }

    /// `None` if the entry does not concern the candidate.
    fn action(&self, Candidate { selection, is_subscriber, .. }: &Candidate) -> Option<Action> {
        let change = match self.entry.as_ref().map(|entry| entry.change()) {
            Some(Some(change)) => Some(change).filter(|change| change.may_match(selection))?,
            // The end of a relist.
            Some(None) => return is_subscriber.then_some(Action::Include),
            None => return Some(Action::Include),
        };
        if !selection.has_filter() || !change.states().all(|it| selection.is_quickly_ruled_out(it))
        {
            return Some(Action::Include);
        }
        is_subscriber.then(|| Action::Skip(Tally::new(selection).difference(change, selection)))
    }
}
