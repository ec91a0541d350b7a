//! A changing set of watches with one stream of events.

mod entries;

use std::{
    collections::{BTreeMap, HashSet},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use entries::Entries;
use futures::Stream;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::RwLock;
use watchgate_proto::v1 as pb;

use crate::{
    Client, Error, Event, Object, Query, RawObject, Reason,
    bidi::{BidiStream, MAX_REQUEST_BYTES, MIN_ITEM_BYTES},
};

/// Changes a set of watches, each under an id of your choice. Cheap to clone.
///
/// An entry waits for its kind, and after a reconnect resumes from its own cursor. Each change
/// waits for the gateway's answer, also across an outage; wrap it in a timeout if that matters.
/// On a client that [retries refusals](Client::retry_refusals), a refused entry counts as added.
pub struct Registrar<K: Object = RawObject>(Arc<Inner<K>>);

/// The events of all of a [`Registrar`]'s entries, each with its entry's id.
///
/// Per id they are those of a [`Watch`](crate::Watch). After an error other than
/// [`Reason::Undecodable`] that entry is gone. The stream ends only if the whole registrar fails.
#[must_use = "events are discarded once this is dropped"]
pub struct RegistrarEvents<K: Object = RawObject>(Arc<Inner<K>>);

struct Inner<K: Object> {
    stream: BidiStream<Entries<K>>,
    name: String,
    names_in_use: Arc<Mutex<HashSet<String>>>,
    changing: Arc<RwLock<()>>,
}

impl Client {
    /// Starts a registrar with no entries. It runs, and holds its name, until both halves are
    /// dropped. A second live one of the same name on this client is an error.
    pub fn registrar<K: Object>(
        &self,
        name: &str,
    ) -> Result<(Registrar<K>, RegistrarEvents<K>), Error> {
        if !self.registrars.lock().insert(name.into()) {
            return Err(Error::new(
                Reason::InvalidConfig,
                format!("a registrar named {name:?} is already running"),
            ));
        }
        let inner = Arc::new(Inner {
            stream: BidiStream::start(self.clone(), Entries::new(name, self.retries_refusals)),
            name: name.into(),
            names_in_use: self.registrars.clone(),
            changing: Arc::default(),
        });
        if self.retries_refusals {
            inner.stream.count_in_health(self);
        }
        Ok((Registrar(inner.clone()), RegistrarEvents(inner)))
    }
}

impl<K: Object> Registrar<K> {
    /// Starts a watch. If the id is in use, the same query changes nothing, and another query
    /// yields the differences between the two and then `Synced`.
    pub async fn add_watch(&self, id: impl Into<String>, query: Query) -> Result<(), Error> {
        let rejected = self.change(pb::Mode::Add, vec![(id.into(), query)]).await?;
        rejected.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Ends a watch, if there is one of that id. No event of it is yielded once this returns, not
    /// even deletions.
    pub async fn remove_watch(&self, id: impl Into<String>) -> Result<(), Error> {
        self.change(pb::Mode::Remove, vec![(id.into(), Query::new())]).await.map(drop)
    }

    /// Makes these the whole set. Unchanged entries are not disturbed. Returns the entries that
    /// were rejected, and so are absent; the others apply.
    pub async fn replace_watches<I: Into<String>>(
        &self,
        watches: impl IntoIterator<Item = (I, Query)>,
    ) -> Result<Vec<(String, Error)>, Error> {
        let watches = watches.into_iter().map(|(id, query)| (id.into(), query)).collect();
        self.change(pb::Mode::Replace, watches).await
    }

    /// The present entries, by id.
    pub fn watched(&self) -> BTreeMap<String, Query> {
        self.0.stream.handler().queries()
    }

    /// Runs `work` if the entry exists, and blocks every change to the set until it is done.
    /// `work` must therefore not call this registrar.
    pub async fn if_watching<F: Future>(
        &self,
        id: &str,
        work: impl FnOnce() -> F,
    ) -> Option<F::Output> {
        let _unchanging = self.0.changing.read().await;
        let watching = self.0.stream.handler().contains(id);
        if watching { Some(work().await) } else { None }
    }

    async fn change(
        &self,
        mode: pb::Mode,
        watches: Vec<(String, Query)>,
    ) -> Result<Vec<(String, Error)>, Error> {
        let ids: Vec<String> = watches.iter().map(|(id, _)| id.clone()).collect();
        let named = |(id, query): (String, Query)| pb::NamedWatch {
            id,
            query: Some(query.or_kind_of::<K>().wire),
            ..Default::default()
        };
        let request = pb::ReplaceWatchesRequest {
            request_id: 0,
            registrar: self.0.name.clone(),
            mode: mode.into(),
            watches: watches.into_iter().map(named).collect(),
        };
        if ids.iter().any(String::is_empty) {
            return Err(Error::new(Reason::InvalidQuery, "id: is required"));
        }
        if request.encoded_len().max(ids.len() * MIN_ITEM_BYTES) > MAX_REQUEST_BYTES {
            return Err(Error::new(
                Reason::LimitExceeded,
                "the watches are over 2 MiB; add them in parts",
            ));
        }
        let changing = self.0.changing.clone().write_owned().await;
        let rejections = self.0.stream.request(request, Some(changing)).await?;
        Ok(rejections
            .into_iter()
            .filter(|(_, error)| !self.0.stream.handler().retries(error))
            .filter_map(|(index, error)| Some((ids.get(index)?.clone(), error)))
            .collect())
    }
}

impl<K: Object> Clone for Registrar<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Object> Stream for RegistrarEvents<K> {
    type Item = (String, Event<K>);

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.stream.poll_event(cx)
    }
}

impl<K: Object> Drop for RegistrarEvents<K> {
    fn drop(&mut self) {
        self.0.stream.discard_events();
    }
}

impl<K: Object> Drop for Inner<K> {
    fn drop(&mut self) {
        self.names_in_use.lock().remove(&self.name);
    }
}
