//! The recent changes of one informer, shared by all of its subscribers.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Checkpoint, DeletionCause, Event};
use crate::{
    model::{Digest, Object, ResourceVersion},
    query::{Selection, ViewInput},
};

/// An entry's sequence number. It counts all that an informer ever recorded.
pub(crate) type Seq = u64;

#[derive(Debug)]
pub(crate) enum Change {
    Added(Arc<Object>),
    Modified {
        old: Arc<Object>,
        new: Arc<Object>,
    },
    /// `old` is what subscribers hold, and `last` is the body that they are sent.
    Deleted {
        old: Arc<Object>,
        last: Arc<Object>,
        cause: DeletionCause,
    },
}

impl Change {
    /// The state before, and the state after.
    pub fn before_and_after(&self) -> (Option<&Arc<Object>>, Option<&Arc<Object>>) {
        match self {
            Self::Added(new) => (None, Some(new)),
            Self::Modified { old, new } => (Some(old), Some(new)),
            Self::Deleted { old, .. } => (Some(old), None),
        }
    }

    pub fn states(&self) -> impl Iterator<Item = &Arc<Object>> + Clone {
        let (old, new) = self.before_and_after();
        old.into_iter().chain(new)
    }

    /// Leaves out the selection's filter.
    pub fn may_match(&self, selection: &Selection) -> bool {
        self.states().any(|object| selection.may_match(object))
    }

    /// The arguments for [`Selection::view`], before and after the change.
    pub fn view_inputs(&self) -> [Option<ViewInput<'_>>; 2] {
        match self {
            Self::Added(new) => [None, Some((new, new))],
            Self::Modified { old, new } => [Some((old, old)), Some((new, new))],
            Self::Deleted { old, last, .. } => [Some((old, last)), None],
        }
    }

    /// The event, if any, that this change is for a subscriber. `view` gives the result of
    /// [`Selection::view`] for that subscriber.
    pub fn event<E>(
        &self,
        view: impl Fn(ViewInput<'_>) -> Result<Option<Arc<Object>>, E>,
    ) -> Result<Option<Event>, E> {
        let [before, after] = self.view_inputs().map(|input| input.map_or(Ok(None), &view));
        Ok(match (self, before?, after?) {
            (Self::Modified { .. }, Some(before), Some(after)) => {
                (after.digest() != before.digest()).then_some(Event::Modified(after))
            }
            (Self::Modified { new, .. }, Some(before), None) => Some(Event::Deleted(
                before.at_version(new.version()).into(),
                DeletionCause::Unselected,
            )),
            (Self::Deleted { cause, .. }, last, _) => last.map(|last| Event::Deleted(last, *cause)),
            (_, _, after) => after.map(Event::Added),
        })
    }
}

#[derive(Debug)]
pub(crate) enum Record {
    /// A change that the watch delivered.
    Watched(Change),
    /// One of several changes that together lead from one state of the cluster to another, as a
    /// relist finds them. The cluster was never in the states between, so no cursor may name one.
    Difference(Change),
    /// One of the changes by which a namespace enters or leaves a merged cache. No cursor may name
    /// a state between them either, but they skip nothing.
    Reselected(Change),
    /// The end of a relist's differences.
    Relisted {
        /// If there were none: the last version at which the store was known to be right before.
        unchanged_since: Option<ResourceVersion>,
    },
}

impl Record {
    pub fn change(&self) -> Option<&Change> {
        match self {
            Self::Watched(change) | Self::Difference(change) | Self::Reselected(change) => {
                Some(change)
            }
            Self::Relisted { .. } => None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub record: Record,
    /// The whole store after this entry; for a `Difference`, after the last of them.
    pub checkpoint: Checkpoint,
    /// The cache had already reached that version without this entry. Only a merged cache has
    /// such entries, as its sources do not advance in step.
    pub is_late: bool,
    /// How many subscribers the writer found it to match.
    pub fan_out: u32,
    pub recorded_at: Instant,
}

impl Entry {
    /// Whether a client that holds the state at this version, and no digest to prove what that is,
    /// can go on through this entry.
    pub fn is_continuous_from(&self, version: &ResourceVersion) -> bool {
        match &self.record {
            Record::Watched(_) | Record::Reselected(_) => true,
            // At a version between the two lists, an object may have existed that neither has.
            Record::Relisted { unchanged_since: Some(since) } => {
                version <= since || *version >= self.checkpoint.version
            }
            Record::Relisted { unchanged_since: None } | Record::Difference(_) => false,
        }
    }

    pub fn change(&self) -> Option<&Change> {
        self.record.change()
    }

    /// What the entry keeps alive. Of a modification's two objects only one is counted, because the
    /// new one is also in the store, or is the old one of a later entry.
    fn size(&self) -> usize {
        size_of::<Self>()
            + match self.change() {
                Some(Change::Added(new)) => new.size(),
                Some(Change::Modified { old, new }) => old.size().max(new.size()),
                Some(Change::Deleted { old, last, .. }) => old.size() + last.size(),
                None => 0,
            }
    }
}

#[derive(Default)]
pub(crate) struct History {
    entries: VecDeque<Arc<Entry>>,
    first: Seq,
    bytes: usize,
    max_bytes: usize,
    /// The oldest state that a replay can start from, and the entry that follows it. Versions
    /// never decrease from there on, so they can be searched.
    horizon: (Checkpoint, Seq),
    /// It has all that was recorded after this. `None` until it has started.
    complete_since: Option<Instant>,
}

impl History {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    /// Sets the state that the first entry will follow.
    pub fn start_at(&mut self, checkpoint: Checkpoint) {
        self.horizon = (checkpoint, self.end());
        self.complete_since = Some(Instant::now());
    }

    pub fn start(&self) -> Seq {
        self.first
    }

    pub fn end(&self) -> Seq {
        self.first + self.entries.len() as Seq
    }

    pub fn push(&mut self, entry: Arc<Entry>) {
        let seq = self.end();
        let newest = self.entries.back().map_or(&self.horizon.0, |entry| &entry.checkpoint);
        if entry.checkpoint.version.may_precede(&newest.version) {
            self.horizon = (entry.checkpoint.clone(), seq + 1);
        }
        self.bytes += entry.size();
        self.entries.push_back(entry);
        self.shrink_to(self.max_bytes);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Drops old entries. The newest always stays, whatever its size.
    pub fn shrink_to(&mut self, bytes: usize) {
        while self.bytes > bytes
            && self.entries.len() > 1
            && let Some(oldest) = self.entries.pop_front()
        {
            self.bytes -= oldest.size();
            self.first += 1;
            self.complete_since = Some(oldest.recorded_at);
            if self.first > self.horizon.1 {
                self.horizon = (oldest.checkpoint.clone(), self.first);
            }
        }
    }

    /// The store's digest as of a version that the informer has reached, and the entry that
    /// follows. `None` if that is too long ago.
    pub fn state_at(&self, version: &ResourceVersion) -> Option<(Digest, Seq)> {
        let (oldest, mut low) = (&self.horizon.0, self.horizon.1);
        if version.may_precede(&oldest.version) {
            return None;
        }
        let (mut digest, mut high) = (oldest.digest, self.end());
        while low < high {
            let middle = low.midpoint(high);
            let checkpoint = &self.entries.get(self.offset(middle)?)?.checkpoint;
            if checkpoint.version <= *version {
                (digest, low) = (checkpoint.digest, middle + 1);
            } else {
                high = middle;
            }
        }
        Some((digest, low))
    }

    /// Where to go on for a client that has only a version, and no digest. It may lack the entries
    /// that came late, and repeating them is better than losing them.
    pub fn first_after(&self, version: &ResourceVersion) -> Option<Seq> {
        let (_, next) = self.state_at(version)?;
        let earlier = self.entries.range(self.offset(self.horizon.1)?..self.offset(next)?).rev();
        let late = earlier.take_while(|it| it.is_late && it.checkpoint.version == *version);
        Some(next - late.count() as Seq)
    }

    /// The entries of the last `period`, and how much of that they cover.
    pub fn within(&self, period: Duration) -> (Range<Seq>, Duration) {
        let now = Instant::now();
        let older = self.entries.partition_point(|entry| now - entry.recorded_at > period);
        let covered = self.complete_since.map_or(Duration::ZERO, |since| period.min(now - since));
        (self.first + older as Seq..self.end(), covered)
    }

    /// The oldest version that a replay can start from.
    pub fn horizon(&self) -> &ResourceVersion {
        &self.horizon.0.version
    }

    /// `None` if the start of the range has been dropped.
    pub fn read(&self, range: Range<Seq>) -> Option<Vec<Arc<Entry>>> {
        let (start, end) = (self.offset(range.start)?, self.offset(range.end)?);
        Some(self.entries.range(start..end).cloned().collect())
    }

    fn offset(&self, seq: Seq) -> Option<usize> {
        usize::try_from(seq.checked_sub(self.first)?).ok()
    }
}
