//! A tracked reference's place in a cache. Like a subscriber it is a position in the history, but
//! it wants only to know that something changed, so it is small and can skip ahead.

use std::sync::Arc;

use super::{
    Closure, Condition, DeletionCause, Detach, Event, Selection, Seq, SharedCache, SlotId, Version,
    Wake, subscriber::COSTLY_PER_STEP,
};

/// A reader further behind than this is slow, and gets only the newest change.
const MOST_UNMERGED: Seq = 512;

#[derive(Debug)]
pub(crate) enum Signal {
    CatchUp,
    /// With its place in the history, which is the same for all references that it matches.
    Changed(Event, Option<Seq>),
}

/// What happened since the last look.
#[derive(Debug, Default)]
pub(crate) struct News {
    /// The look ran a filter or a projection, so its task should yield.
    pub was_costly: bool,
    pub condition: Option<Condition>,
    pub signals: Vec<Signal>,
    pub position: Version,
    pub detach: Option<Detach>,
}

pub(crate) struct Dependency {
    cache: SharedCache,
    slot: SlotId,
    /// The informer's count of lists at the last look. Zero until it has caught up.
    lists_seen: u32,
}

impl Dependency {
    pub fn new(
        cache: SharedCache,
        selection: Arc<Selection>,
        waker: Arc<dyn Wake>,
        token: u32,
    ) -> Self {
        let slot = cache.lock().slots.add_dependency(selection, waker, token);
        Self { cache, slot, lists_seen: 0 }
    }

    pub fn selection(&self) -> Arc<Selection> {
        self.cache.lock().slots.selection(self.slot).clone()
    }

    pub fn is_behind(&self) -> bool {
        self.cache.lock().lag(self.slot) > 0
    }

    /// With `merge`, only the newest change is reported.
    pub fn look(&mut self, merge: bool) -> News {
        let mut cache = self.cache.lock();
        let unread = std::mem::take(&mut cache.slots.look(self.slot).unread);
        let selection = cache.slots.selection(self.slot).clone();
        let lists_seen = std::mem::replace(&mut self.lists_seen, cache.lists);
        let mut news = News {
            condition: cache.condition(),
            position: cache.position.clone().unwrap_or_default(),
            ..News::default()
        };
        match (&cache.closure, cache.refusal()) {
            (Some(Closure::Aborted), _) => return detached(Detach::Aborted),
            (Some(Closure::TooLarge(error)), _) => return detached(Detach::Refused(error.clone())),
            (Some(Closure::Unserved(_)), _) if lists_seen == 0 => {
                return detached(Detach::Unserved);
            }
            (Some(Closure::Unserved(error)), _) => {
                news.condition = Some(Condition::Pending(error.clone()));
                news.detach = Some(Detach::Unserved);
            }
            (None, Some(refusal)) if lists_seen == 0 => {
                return detached(Detach::Refused(refusal.clone()));
            }
            (None, _) if lists_seen == 0 => {
                news.signals.extend(cache.is_loaded().then_some(Signal::CatchUp));
                return news;
            }
            (None, _) if lists_seen != cache.lists && cache.trouble.is_none() => {
                news.condition = Some(Condition::Relisted);
            }
            (None, _) => {}
        }
        let first =
            unread.start.max(unread.end.saturating_sub(MOST_UNMERGED)).max(cache.history.start());
        let mut end = unread.end.max(first);
        if selection.is_costly() && end > first + COSTLY_PER_STEP as Seq {
            end = first + COSTLY_PER_STEP as Seq;
            cache.slots.put_back(self.slot, end..unread.end);
            news.detach = None;
        }
        let entries = cache.history.read(first..end).unwrap_or_default();
        let remains = news.detach.as_ref().map(|_| cache.store.clone());
        drop(cache);

        news.was_costly = selection.is_costly() && !entries.is_empty();
        let skipped = !unread.is_empty() && first > unread.start;
        let mut changes = entries.iter().enumerate().filter_map(|(offset, entry)| {
            Some(Signal::Changed(
                selection.translate(entry.change()?)?,
                Some(first + offset as Seq),
            ))
        });
        if merge || skipped {
            news.signals.extend(changes.next_back().or(skipped.then_some(Signal::CatchUp)));
        } else {
            news.signals.extend(changes);
        }
        // One trigger is enough to have the observer find that the whole kind is gone.
        let unserved = remains.and_then(|store| {
            let object =
                store.candidates(&selection, None).find(|object| selection.may_match(object))?;
            // Running a filter on the whole store would take too long here.
            let is_filtered =
                selection.narrowing.as_ref().is_some_and(|narrowing| narrowing.filter.is_some());
            let deleted =
                Signal::Changed(Event::Deleted(object.clone(), DeletionCause::Unserved), None);
            Some(if is_filtered { Signal::CatchUp } else { deleted })
        });
        news.signals.extend(unserved);
        news
    }
}

fn detached(why: Detach) -> News {
    News { detach: Some(why), ..News::default() }
}

impl Drop for Dependency {
    fn drop(&mut self) {
        self.cache.lock().slots.remove(self.slot);
    }
}
