//! The digest in a subscriber's cursor: the sum over the objects that its query may match.
//!
//! It leaves out the query's filter, so that computing it never runs one.

use super::{Change, Store, store::OBJECTS_PER_SCAN};
use crate::{
    model::{Content, Digest, Key, Object},
    query::Selection,
};

/// A metadata digest may have to be computed first, so a step adds only a few of those.
const METADATA_DIGESTS_PER_STEP: usize = 64;

pub(super) struct Tally {
    pub digest: Digest,
    content: Content,
}

impl Tally {
    pub fn new(selection: &Selection) -> Self {
        Self { digest: Digest::default(), content: selection.content() }
    }

    pub fn add(&mut self, object: &Object) {
        self.digest.add(object.digest_of(self.content));
    }

    /// Adds the next objects past `after`, and moves that on. Returns whether there may be more.
    pub fn add_some(
        &mut self,
        store: &Store,
        selection: &Selection,
        after: &mut Option<Key>,
    ) -> bool {
        let mut room = match self.content {
            Content::Full => OBJECTS_PER_SCAN,
            Content::Metadata => METADATA_DIGESTS_PER_STEP,
        };
        for (scanned, object) in (1..).zip(store.candidates(selection, after.as_ref())) {
            if selection.may_match(object) {
                self.add(object);
                room -= 1;
            }
            if room == 0 || scanned == OBJECTS_PER_SCAN {
                *after = Some(object.key().clone());
                return true;
            }
        }
        false
    }

    pub fn apply(&mut self, change: &Change, selection: &Selection) {
        self.digest.add(self.difference(change, selection));
    }

    pub fn undo(&mut self, change: &Change, selection: &Selection) {
        self.digest.subtract(self.difference(change, selection));
    }

    pub fn difference(&self, change: &Change, selection: &Selection) -> Digest {
        let (before, after) = change.before_and_after();
        let [before, mut after] = [before, after].map(|state| {
            let matching = state.filter(|object| selection.may_match(object));
            matching.map(|object| object.digest_of(self.content)).unwrap_or_default()
        });
        after.subtract(before);
        after
    }
}
