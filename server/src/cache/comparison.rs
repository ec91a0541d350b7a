//! Compares a store with a consistent list of metadata, while the watch goes on changing the store.

use std::cmp::Ordering;

use super::Store;
use crate::model::{Digest, Key, Object, ResourceVersion};

/// What a list says about a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Agrees,
    /// The list has changes that the watch may yet deliver.
    Lagging,
    /// The store differs in a way that the watch will never mend.
    Diverged,
}

pub(crate) struct Comparison {
    /// The watch's position before the list was requested. The list is at least as new.
    position_before: ResourceVersion,
    /// The objects that the store held at that position, less those listed so far.
    unlisted: Store,
    listed: usize,
    differences: Vec<Difference>,
}

/// An object's metadata digests, where it exists: in the store before the list, and in the list.
struct Difference {
    key: Key,
    before: Option<Digest>,
    listed: Option<Digest>,
}

impl Comparison {
    pub fn new(store: Store, position: ResourceVersion) -> Self {
        Self { position_before: position, unlisted: store, listed: 0, differences: Vec::new() }
    }

    /// Takes one listed object. Returns false if that alone shows that the store has diverged.
    #[must_use]
    pub fn add(&mut self, object: &Object) -> bool {
        self.listed += 1;
        let before = self.unlisted.remove(object.key()).map(|old| old.metadata_digest());
        let listed = Some(object.metadata_digest());
        if before == listed {
            return true;
        }
        self.differences.push(Difference { key: object.key().clone(), before, listed });
        self.position_before.may_precede(object.version())
    }

    /// Judges the store as it is now, after the whole list, which has the given version.
    pub fn judge(
        &mut self,
        version: &ResourceVersion,
        store: &Store,
        position: &ResourceVersion,
    ) -> Verdict {
        if *version < self.position_before {
            return Verdict::Diverged;
        }
        // `None` for an aggregated server whose versions have no order.
        let order = position.partial_cmp(version).filter(|_| version.is_numeric());
        let is_behind = order == Some(Ordering::Less);
        // Past the list's version, any event for an object has put that object right. One that is
        // absent both before and now was created and deleted in between.
        let is_settled = |Difference { key, before, listed }: &Difference| {
            let now = store.get(key).map(|object| object.metadata_digest());
            now == *listed
                || (!is_behind && now != *before)
                || (order == Some(Ordering::Greater) && now.is_none())
        };
        let is_gone = |old: &Object| store.get(old.key()).is_none_or(|now| now.uid() != old.uid());
        let settled = self.differences.iter().take_while(|it| is_settled(it)).count();
        self.differences.drain(..settled);
        let agrees = self.differences.is_empty()
            && self.unlisted.objects().all(|old| is_gone(old))
            && (!is_behind || store.len() == self.listed);
        match order {
            _ if agrees => Verdict::Agrees,
            None | Some(Ordering::Less) => Verdict::Lagging,
            Some(_) => Verdict::Diverged,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};
    use crate::cache::testing::*;

    /// A state is its objects as `name@version`, and then its own version.
    fn state(text: &str) -> (Store, ResourceVersion) {
        let mut words: Vec<_> = text.split(' ').collect();
        let at = ResourceVersion::new(words.pop().unwrap());
        let parse =
            |(name, at): (&str, &str)| object(&format!("n/{name}"), at.parse().unwrap(), "");
        let objects: Vec<_> = words.iter().filter_map(|it| it.split_once('@')).map(parse).collect();
        (store(&objects), at)
    }

    #[test]
    fn a_restore_is_told_from_a_watch_that_is_behind_or_ahead() {
        for (before, listed, now, expected) in [
            ("a@1 5", "a@1 9", "a@1 5", Agrees),
            ("a@1 5", "a@6 b@7 9", "a@6 6", Lagging),
            ("a@1 5", "a@6 b@7 9", "a@6 b@7 7", Agrees),
            ("a@1 b@2 5", "a@1 9", "a@1 b@2 5", Lagging),
            ("a@1 b@2 5", "a@1 9", "a@1 8", Agrees),
            // An object that came and went before the list is still in the store.
            ("a@1 5", "a@1 9", "a@1 b@6 6", Lagging),
            // The watch is ahead of the list.
            ("a@1 5", "a@6 b@7 9", "a@10 c@12 12", Agrees),
            // A restore took back the version, an edit, a deletion or a creation.
            ("a@1 5", "a@1 4", "a@1 5", Diverged),
            ("a@4 5", "a@1 9", "a@4 5", Diverged),
            ("5", "a@1 9", "5", Diverged),
            ("a@1 b@4 5", "a@1 9", "a@10 b@4 10", Diverged),
            // Versions without an order.
            ("a@1 x", "a@2 y", "a@3 b@4 z", Agrees),
            ("a@1 b@2 x", "a@1 x", "a@1 b@2 x", Lagging),
        ] {
            let ((old, position), (list, version)) = (state(before), state(listed));
            let (mut comparison, (store, at)) = (Comparison::new(old, position), state(now));
            let verdict = match list.objects().all(|object| comparison.add(object)) {
                true => comparison.judge(&version, &store, &at),
                false => Diverged,
            };
            assert_eq!(verdict, expected, "{before} | {listed} | {now}");
        }
    }
}
