//! Which references each observer has, and until when.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet, HashSet},
    ops::Bound,
    sync::Arc,
};

use prost::Message;
use slab::Slab;
use tokio::time::Instant;
use watchgate_proto::v1 as pb;

/// An id is reused after its reference is removed.
pub(super) type Id = u32;

/// An observer and one of its references, as written. Kept encoded, in one allocation, because a
/// stream may hold a great many; an observer's keys share a prefix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key(Arc<[u8]>);

impl Key {
    pub fn new(observer: &pb::Observer, reference: &pb::Query) -> Self {
        Self([observer.encode_length_delimited_to_vec(), reference.encode_to_vec()].concat().into())
    }

    /// About what its reference takes in memory, its parsed selectors included.
    pub fn weight(&self) -> usize {
        400 + 4 * self.0.len()
    }

    pub fn parts(&self) -> (pb::Observer, pb::Query) {
        let mut bytes = &*self.0;
        let observer = pb::Observer::decode_length_delimited(&mut bytes).unwrap_or_default();
        (observer, pb::Query::decode(bytes).unwrap_or_default())
    }
}

impl Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

struct Row<T> {
    key: Key,
    expires: Option<Instant>,
    value: T,
}

/// Each reference holds a `T` for as long as it is in the table.
pub(super) struct Table<T> {
    rows: Slab<Row<T>>,
    ids: BTreeMap<Key, Id>,
    leases: BTreeSet<(Instant, Id)>,
}

impl<T> Table<T> {
    pub fn new() -> Self {
        Self { rows: Slab::new(), ids: BTreeMap::new(), leases: BTreeSet::new() }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &Key, &T)> {
        self.rows.iter().map(|(id, row)| (id as Id, &row.key, &row.value))
    }

    pub fn sorted(&self) -> impl Iterator<Item = (&Key, Option<Instant>, &T)> {
        self.ids
            .values()
            .filter_map(|id| self.rows.get(*id as usize))
            .map(|row| (&row.key, row.expires, &row.value))
    }

    pub fn find(&self, key: &Key) -> Option<Id> {
        self.ids.get(key).copied()
    }

    pub fn key(&self, id: Id) -> Option<&Key> {
        self.rows.get(id as usize).map(|row| &row.key)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<(&Key, &mut T)> {
        self.rows.get_mut(id as usize).map(|row| (&row.key, &mut row.value))
    }

    /// Adds a reference or renews its lease. Returns its id if it is new.
    pub fn put(
        &mut self,
        key: Key,
        expires: Option<Instant>,
        new: impl FnOnce() -> T,
    ) -> Option<Id> {
        let existing = self.find(&key);
        let id = existing.unwrap_or_else(|| {
            let id = self.rows.insert(Row { key: key.clone(), expires: None, value: new() }) as Id;
            self.ids.insert(key, id);
            id
        });
        if let Some(old) = std::mem::replace(&mut self.rows[id as usize].expires, expires) {
            self.leases.remove(&(old, id));
        }
        self.leases.extend(expires.map(|at| (at, id)));
        existing.is_none().then_some(id)
    }

    pub fn remove(&mut self, id: Id) -> Option<(Key, T)> {
        let Row { key, expires, value } = self.rows.try_remove(id as usize)?;
        self.ids.remove(&key);
        expires.map(|at| self.leases.remove(&(at, id)));
        Some((key, value))
    }

    /// The observer's references, but for those in `kept`.
    pub fn all_except(&self, observer: &pb::Observer, kept: &HashSet<&Key>) -> Vec<Id> {
        let prefix = observer.encode_length_delimited_to_vec();
        (self.ids.range::<[u8], _>((Bound::Included(&*prefix), Bound::Unbounded)))
            .take_while(|(key, _)| key.0.starts_with(&prefix))
            .filter(|(key, _)| !kept.contains(key))
            .map(|(_, id)| *id)
            .collect()
    }

    /// The lease that ends first.
    pub fn next_expiry(&self) -> Option<(Instant, Id)> {
        self.leases.first().copied()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn random_operations_agree_with_a_model() {
        // Some of these are prefixes of others, as text.
        let observers = [("", "a", ""), ("", "a", "b"), ("", "ab", ""), ("a", "a", "")].map(
            |(namespace, name, kind)| pb::Observer {
                namespace: namespace.into(),
                name: name.into(),
                kind: kind.into(),
            },
        );
        let key = |(observer, name): (usize, u8)| {
            Key::new(
                &observers[observer],
                &pb::Query { name: name.to_string(), ..Default::default() },
            )
        };
        let (mut rng, mut now) = (fastrand::Rng::with_seed(5), Instant::now());
        let (mut table, mut model) =
            (Table::new(), BTreeMap::<(usize, u8), Option<Instant>>::new());
        for _ in 0..5000 {
            let pick = (rng.usize(..observers.len()), rng.u8(..5));
            match rng.u8(..7) {
                0 => assert_eq!(
                    table.find(&key(pick)).and_then(|id| table.remove(id)).is_some(),
                    model.remove(&pick).is_some()
                ),
                1 => {
                    for id in table.all_except(&observers[pick.0], &[&key(pick)].into()) {
                        assert_eq!(table.remove(id).unwrap().0.parts().0, observers[pick.0]);
                    }
                    model.retain(|held, _| held.0 != pick.0 || *held == pick);
                }
                2 => {
                    now += Duration::from_secs(rng.u64(..3));
                    while let Some((_, id)) = table.next_expiry().filter(|(at, _)| *at <= now) {
                        table.remove(id);
                    }
                    model.retain(|_, expires| expires.is_none_or(|at| at > now));
                }
                _ => {
                    let expires = rng.bool().then(|| now + Duration::from_secs(rng.u64(1..5)));
                    assert_eq!(
                        table.put(key(pick), expires, || ()).is_some(),
                        model.insert(pick, expires).is_none()
                    );
                }
            }
            assert_eq!(
                BTreeSet::from_iter(table.ids.keys().cloned()),
                model.keys().copied().map(key).collect()
            );
            assert_eq!(
                (table.rows.len(), table.leases.len()),
                (model.len(), model.values().flatten().count())
            );
        }
    }
}
