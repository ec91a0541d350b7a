//! Which entries a registrar has, and what a request does to them.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
};

use futures::{Stream, StreamExt};
use smol_str::SmolStr;

use crate::{
    error::Error,
    query::RawQuery,
    quota::Limit,
    service::{Ack, Mode},
};

/// One item of a request, with what it takes to start it or the reason why it cannot.
pub(super) struct Item<S> {
    pub id: String,
    pub query: Option<RawQuery>,
    pub checked: Result<S, Error>,
}

/// Each entry holds a `T` for as long as it is in the set.
pub(super) struct WatchSet<T> {
    entries: HashMap<String, (Option<RawQuery>, T)>,
    limit: Limit,
}

impl<T> WatchSet<T> {
    pub fn new(limit: Limit) -> Self {
        Self { entries: HashMap::new(), limit }
    }

    /// `ids` holds those of all the items. An item that repeats one is rejected, and changes nothing.
    pub async fn apply<S>(
        &mut self,
        mode: Mode,
        mut ids: HashSet<SmolStr>,
        items: impl Stream<Item = Item<S>>,
        ack: &mut Ack,
        mut start: impl FnMut(&str, S) -> T,
    ) {
        match mode {
            Mode::Remove => return ids.iter().for_each(|id| self.remove(id)),
            Mode::Replace => self.entries.retain(|id, _| ids.contains(&**id)),
            Mode::Add => {}
        }
        let mut items = pin!(items.enumerate());
        while let Some((index, Item { id, query, checked })) = items.next().await {
            if !ids.remove(&*id) {
                ack.reject(index, id, query, repeated());
            } else if self.entries.get(&id).is_none_or(|(running, _)| *running != query) {
                self.entries.remove(&id);
                match checked {
                    Ok(_) if self.entries.len() >= self.limit.max => {
                        ack.reject(index, id, query, self.limit.exceeded("the registrar"));
                    }
                    Ok(checked) => {
                        drop(self.entries.insert(id.clone(), (query, start(&id, checked))))
                    }
                    Err(error) => ack.reject(index, id, query, error),
                }
            }
        }
    }

    pub fn remove(&mut self, id: &str) {
        self.entries.remove(id);
    }
}

pub(super) fn repeated() -> Error {
    Error::invalid("id", "is repeated; give each entry its own")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The model maps each id to its query and the step that started it. Query 0 is invalid.
    #[tokio::test]
    async fn random_requests_agree_with_a_model() {
        let mut rng = fastrand::Rng::with_seed(3);
        let (mut set, mut model) = (
            WatchSet::new(Limit { max: 5, unit: "", field: "" }),
            BTreeMap::<u8, (u8, u32)>::new(),
        );
        for step in 0..5000 {
            let mode = rng.choice([Mode::Replace, Mode::Add, Mode::Remove]).unwrap();
            let listed: Vec<(u8, u8)> =
                (0..rng.u8(..5)).map(|_| (rng.u8(..5), rng.u8(..3))).collect();

            let before = model.clone();
            let mut rejected = Vec::new();
            model.retain(|id, _| mode != Mode::Replace && listed.iter().all(|item| item.0 != *id));
            for (index, &(id, query)) in listed.iter().enumerate().filter(|_| mode != Mode::Remove)
            {
                if query == 0 || listed[..index].iter().any(|earlier| earlier.0 == id) {
                    rejected.push(index as u32);
                } else {
                    model.insert(
                        id,
                        before
                            .get(&id)
                            .filter(|old| old.0 == query)
                            .map_or((query, step), |old| *old),
                    );
                }
            }

            let items = listed.iter().map(|&(id, query)| Item {
                id: id.to_string(),
                query: Some(RawQuery { name: query.to_string(), ..Default::default() }),
                checked: if query == 0 { Err(Error::invalid("query", "")) } else { Ok(query) },
            });
            let mut ack = Ack::new(step, crate::quota::Quota::new(set.limit).request_permit());
            let ids = listed.iter().map(|(id, _)| id.to_string().into()).collect();
            set.apply(mode, ids, futures::stream::iter(items), &mut ack, |_, query| (query, step))
                .await;
            assert_eq!(Vec::from_iter(ack.rejections.iter().map(|r| r.0)), rejected);
            assert_eq!(
                BTreeMap::from_iter(
                    set.entries.iter().map(|(id, entry)| (id.parse().unwrap(), entry.1))
                ),
                model
            );
        }
    }
}
