//! Finds the subscribers that a change may match, without trying every selector.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
};

use super::SlotId;
use crate::{
    model::{Field, Object},
    query::Selection,
};

/// Something that every match of a selection has.
#[derive(Hash)]
enum Term<'a> {
    Anything,
    Field(&'a Field, &'a str),
    Label(&'a str, &'a str),
}

/// The hash of a namespace and a term. A collision only adds a candidate, which is then matched.
pub(super) type Bucket = u64;

/// Files each selection under its namespace and one equality term.
#[derive(Default)]
pub(super) struct Index {
    entries: BTreeSet<(Bucket, SlotId)>,
    /// How many selections have an equality on each field: only those fields are ever read.
    fields: HashMap<Field, usize>,
    hasher: RandomState,
}

impl Index {
    pub fn insert(&mut self, slot: SlotId, selection: &Selection) -> Bucket {
        let terms = field_equalities(selection)
            .map(|(field, value)| Term::Field(field, value))
            .chain(selection.labels.equalities().map(|(key, value)| Term::Label(key, value)));
        // With `app=web,instance=x` for many x, the emptiest bucket is the selective one.
        let bucket = terms
            .map(|term| self.bucket(&selection.namespace, &term))
            .min_by_key(|bucket| self.slots(*bucket).take(8).count())
            .unwrap_or_else(|| self.bucket(&selection.namespace, &Term::Anything));
        self.entries.insert((bucket, slot));
        for (field, _) in field_equalities(selection) {
            *self.fields.entry(field.clone()).or_default() += 1;
        }
        bucket
    }

    pub fn remove(&mut self, slot: SlotId, selection: &Selection, bucket: Bucket) {
        self.entries.remove(&(bucket, slot));
        for (field, _) in field_equalities(selection) {
            match self.fields.get_mut(field) {
                Some(users @ 2..) => *users -= 1,
                _ => drop(self.fields.remove(field)),
            }
        }
    }

    /// Visits every slot whose selection may match the object, and few others.
    pub fn candidates(&self, object: &Object, mut visit: impl FnMut(SlotId)) {
        let mut probe = |term: Term<'_>| {
            self.slots(self.bucket("", &term)).for_each(&mut visit);
            if !object.namespace().is_empty() {
                self.slots(self.bucket(object.namespace(), &term)).for_each(&mut visit);
            }
        };
        probe(Term::Anything);
        for field in self.fields.keys() {
            probe(Term::Field(field, &object.field(field)));
        }
        for (key, value) in object.labels() {
            probe(Term::Label(key, value));
        }
    }

    fn bucket(&self, namespace: &str, term: &Term<'_>) -> Bucket {
        self.hasher.hash_one((namespace, term))
    }

    fn slots(&self, bucket: Bucket) -> impl Iterator<Item = SlotId> {
        self.entries.range((bucket, SlotId::MIN)..=(bucket, SlotId::MAX)).map(|entry| entry.1)
    }
}

fn field_equalities(selection: &Selection) -> impl Iterator<Item = (&Field, &str)> {
    static NAME: Field = Field::Name;
    let name = (!selection.name.is_empty()).then_some((&NAME, selection.name.as_str()));
    let terms = selection.fields.iter().filter(|term| term.equal);
    name.into_iter().chain(terms.map(|term| (&term.field, term.value.as_str())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::testing::{object, selecting};

    #[test]
    fn a_write_finds_few_candidates_among_many_selectors() {
        let mut index = Index::default();
        for n in 0..1000 {
            index.insert(n, &selecting(&format!("app=web,instance={n}")));
            index.insert(1000 + n, &Selection { name: format!("o{n}").into(), ..selecting("") });
        }
        let mut found = Vec::new();
        index.candidates(&object("n/o7", 1, "app=web,instance=500"), |slot| found.push(slot));
        found.sort_unstable();
        assert_eq!(found, [0, 500, 1007]);
    }

    #[test]
    fn removal_leaves_nothing() {
        let (mut index, named) =
            (Index::default(), Selection { name: "a".into(), ..selecting("") });
        let buckets = [0, 1].map(|slot| index.insert(slot, &named));
        index.remove(0, &named, buckets[0]);
        assert_eq!(index.fields.len(), 1);
        index.remove(1, &named, buckets[1]);
        assert!(index.entries.is_empty() && index.fields.is_empty());
    }
}
