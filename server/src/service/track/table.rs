//! Which references each observer has, and until when.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use slab::Slab;
use tokio::time::Instant;

use super::{Observer, ReferenceKey as Key};

/// An id is reused after its reference is removed.
pub(super) type Id = u32;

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

impl<T: Default> Table<T> {
    pub fn new() -> Self {
        Self { rows: Slab::new(), ids: BTreeMap::new(), leases: BTreeSet::new() }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.rows.iter().map(|(id, row)| (id as Id, &row.value))
    }

    pub fn sorted(&self) -> impl Iterator<Item = (&Key, Option<Instant>, &T)> {
        let rows = self.ids.values().filter_map(|id| self.rows.get(*id as usize));
        rows.map(|row| (&row.key, row.expires, &row.value))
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
    pub fn put(&mut self, key: Key, expires: Option<Instant>) -> Option<Id> {
        let existing = self.find(&key);
        let id = existing.unwrap_or_else(|| {
            let id = self.rows.insert(Row { key: key.clone(), expires: None, value: T::default() })
                as Id;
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
    pub fn all_except(&self, observer: &Arc<Observer>, kept: &HashSet<&Key>) -> Vec<Id> {
        (self.ids.range(Key::first_of(observer)..))
            .take_while(|(key, _)| key.observer == *observer)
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
    use crate::query::RawQuery;

    #[test]
    fn random_operations_agree_with_a_model() {
        // Some of these are prefixes of others, as text.
        let observers = [["", "a", ""], ["", "a", "b"], ["", "ab", ""], ["a", "a", ""]];
        let observers = observers.map(|texts| texts.map(Into::into));
        let observers =
            observers.map(|[namespace, name, kind]| Arc::new(Observer { namespace, name, kind }));
        let key = |(observer, name): (usize, u8)| {
            Key::new(
                &observers[observer],
                &RawQuery { name: name.to_string(), ..Default::default() },
            )
        };
        let (mut rng, mut now) = (fastrand::Rng::with_seed(5), Instant::now());
        let (mut table, mut model) =
            (Table::<()>::new(), BTreeMap::<(usize, u8), Option<Instant>>::new());
        for _ in 0..5000 {
            let pick = (rng.usize(..observers.len()), rng.u8(..5));
            match rng.u8(..7) {
                0 => assert_eq!(
                    table.find(&key(pick)).and_then(|id| table.remove(id)).is_some(),
                    model.remove(&pick).is_some()
                ),
                1 => {
                    for id in table.all_except(&observers[pick.0], &[&key(pick)].into()) {
                        assert_eq!(table.remove(id).unwrap().0.observer, observers[pick.0]);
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
                        table.put(key(pick), expires).is_some(),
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
