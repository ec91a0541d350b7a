//! Finds the slots that a change may match, without trying every selector.
//!
//! Each selection is filed under its namespace and one term that all of its matches satisfy. A
//! change is looked up under every term that the object satisfies.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
};

use smol_str::SmolStr;

use super::{CallerId, Change, SlotId};
use crate::{model::Field, query::Selection};

/// A larger `in` is filed under its key alone. Searching its values then costs less than filing them.
const MAX_INDEXED_VALUES: usize = 16;
/// Buckets with at least this many entries count as equally full.
const MAX_COUNTED: usize = 64;

#[derive(Clone, Copy, Hash)]
enum Term<'a> {
    Anything,
    Field(&'a Field, &'a str),
    Label(&'a str, &'a str),
    LabelExists(&'a str),
    Owner(&'a str),
}

/// The hash of a namespace and a term. A collision only adds a candidate, which is then matched.
pub(super) type Bucket = u64;

/// Sorted, so that a bucket is a range, and so is one caller's part of it.
pub(super) type Index = BTreeSet<IndexEntry>;
pub(super) type IndexEntry = (Bucket, CallerId, SlotId);

pub(super) fn bucket_range(bucket: Bucket) -> RangeInclusive<IndexEntry> {
    (bucket, CallerId::MIN, SlotId::MIN)..=(bucket, CallerId::MAX, SlotId::MAX)
}

/// Maps selections and changes to buckets.
#[derive(Default)]
pub(super) struct Indexer {
    /// How many selections have an equality on each field: only those fields are ever read.
    fields: HashMap<Field, usize>,
    hasher: RandomState,
}

impl Indexer {
    /// Chooses which of the selection's requirements to file it under, and returns its number. With
    /// `app=web,instance=x` for many x, the one with the emptiest bucket is the selective one.
    pub fn add(&mut self, selection: &Selection, index: &Index) -> u16 {
        for (field, _) in field_equalities(selection) {
            *self.fields.entry(field.clone()).or_default() += 1;
        }
        let cost = |terms: &[Term<'_>]| {
            let occupants =
                |term| index.range(bucket_range(self.bucket(&selection.namespace, term)));
            let occupants = terms.iter().flat_map(occupants).take(MAX_COUNTED).count();
            (matches!(terms, [Term::LabelExists(_)]), occupants, terms.len())
        };
        let numbered = (0..u16::MAX).zip(requirements(selection));
        numbered.min_by_key(|(_, terms)| cost(terms)).map_or(0, |(number, _)| number)
    }

    pub fn remove(&mut self, selection: &Selection) {
        for (field, _) in field_equalities(selection) {
            match self.fields.get_mut(field) {
                Some(users @ 2..) => *users -= 1,
                _ => drop(self.fields.remove(field)),
            }
        }
    }

    /// Where a selection is filed, given the number that [`Indexer::add`] returned.
    pub fn buckets(&self, selection: &Selection, requirement: u16) -> Vec<Bucket> {
        let terms = requirements(selection).nth(requirement.into()).unwrap_or(vec![Term::Anything]);
        terms.iter().map(|term| self.bucket(&selection.namespace, term)).collect()
    }

    /// Every selection that the change matches is filed in one of these.
    pub fn candidates(&self, change: &Change) -> Vec<Bucket> {
        let mut buckets = Vec::new();
        for object in change.states() {
            let mut add = |term| {
                buckets.extend(["", object.namespace()].map(|within| self.bucket(within, &term)));
            };
            let values: Vec<_> =
                self.fields.keys().map(|field| (field, object.field(field))).collect();
            add(Term::Anything);
            values.iter().for_each(|(field, value)| add(Term::Field(field, value)));
            object.owners().for_each(|uid| add(Term::Owner(uid)));
            for (key, value) in object.labels() {
                add(Term::Label(key, value));
                add(Term::LabelExists(key));
            }
        }
        buckets.sort_unstable();
        buckets.dedup();
        buckets
    }

    fn bucket(&self, namespace: &str, term: &Term<'_>) -> Bucket {
        self.hasher.hash_one((namespace, term))
    }
}

/// For each requirement that can be indexed, the terms of which every match satisfies one.
fn requirements(selection: &Selection) -> impl Iterator<Item = Vec<Term<'_>>> {
    fn label<'a>((key, values): (&'a str, &'a [SmolStr])) -> Vec<Term<'a>> {
        match values.len() {
            1..=MAX_INDEXED_VALUES => values.iter().map(|value| Term::Label(key, value)).collect(),
            _ => vec![Term::LabelExists(key)],
        }
    }
    let fields = field_equalities(selection).map(|(field, value)| vec![Term::Field(field, value)]);
    let owner = selection.owner_uid().map(|uid| vec![Term::Owner(uid)]);
    owner.into_iter().chain(fields).chain(selection.labels.required().map(label))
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
        let (mut indexer, mut index) = (Indexer::default(), Index::new());
        let many = Vec::from_iter((0..20).map(|n| n.to_string())).join(",");
        for n in 0..1000 {
            let selections = [
                selecting(&format!("app=web,instance={n}")),
                Selection { name: format!("o{n}").into(), ..selecting("") },
                selecting(&format!("instance in ({n},{})", n + 1)),
                selecting(&format!("k{n},!canary")),
                selecting(&format!("k{n} in ({many})")),
            ];
            for (slot, selection) in (n..).step_by(1000).zip(selections) {
                let requirement = indexer.add(&selection, &index);
                let buckets = indexer.buckets(&selection, requirement);
                index.extend(buckets.into_iter().map(|bucket| (bucket, 0, slot)));
            }
        }
        let change = Change::Added(object("n/o7", 1, "app=web,instance=500,k9=x"));
        let buckets = indexer.candidates(&change).into_iter();
        let found =
            buckets.flat_map(|bucket| index.range(bucket_range(bucket))).map(|entry| entry.2);
        // 0 and 1 came while `app=web` was no fuller than their instance's bucket.
        assert_eq!(BTreeSet::from_iter(found), [0, 1, 500, 1007, 2499, 2500, 3009, 4009].into());
    }

    #[test]
    fn a_field_is_read_only_while_a_selection_needs_it() {
        let (mut indexer, named) =
            (Indexer::default(), Selection { name: "a".into(), ..selecting("") });
        (0..2).for_each(|_| assert_eq!(indexer.add(&named, &Index::new()), 0));
        indexer.remove(&named);
        assert_eq!(indexer.fields.len(), 1);
        indexer.remove(&named);
        assert!(indexer.fields.is_empty());
    }
}
