//! Following, and waiting for, one object.

use futures::StreamExt;

use crate::{Client, DeletionCause, Error, Event, Object, Query, RawObject, Reason, State, Watch};

impl Client {
    /// Calls back with one object's state, now and after each change, until `cancelled` completes
    /// or this future is dropped. `None` means that the object does not exist.
    ///
    /// The query needs a name, and a namespace if the kind has them. A state that does not decode
    /// ends the call with that error, and so does a match in more than one namespace.
    pub async fn follow<K: Object>(
        &self,
        query: Query,
        cancelled: impl Future<Output = ()>,
        mut callback: impl FnMut(Option<K>),
    ) -> Result<(), Error> {
        let mut single = Single::new::<K>(self, query)?;
        let following = async {
            loop {
                if single.advance().await?.changed {
                    callback(single.state()?);
                }
            }
        };
        tokio::select! {
            ended = following => ended,
            () = cancelled => Ok(()),
        }
    }

    /// Waits until one object's state meets a condition, and returns that state. `None` means that
    /// the object does not exist. It may meet it already, but a stale cache is not taken as proof.
    ///
    /// The query is as for [`Client::follow`]. Wrap the call in `tokio::time::timeout` for a deadline.
    pub async fn wait_until<K: Object>(
        &self,
        query: Query,
        mut condition: impl FnMut(Option<&K>) -> bool,
    ) -> Result<Option<K>, Error> {
        let mut single = Single::new::<K>(self, query)?;
        loop {
            if single.advance().await?.certain {
                let state = single.state()?;
                if condition(state.as_ref()) {
                    return Ok(state);
                }
            }
        }
    }

    /// Waits until one object is deleted. Returns at once if it is gone already.
    pub async fn wait_until_gone<K: Object>(&self, query: Query) -> Result<(), Error> {
        self.wait_until::<RawObject>(query.or_kind_of::<K>(), |state| state.is_none())
            .await
            .map(drop)
    }
}

struct Single {
    watch: Watch<RawObject>,
    has_namespace: bool,
    current: Option<RawObject>,
    synced: bool,
    live: bool,
}

struct Update {
    changed: bool,
    /// The object really had this state since the watch began: it is not from a stale cache.
    certain: bool,
}

impl Single {
    fn new<K: Object>(client: &Client, query: Query) -> Result<Self, Error> {
        if query.wire.name.is_empty() {
            return Err(Error::new(Reason::InvalidQuery, "query.name: is required for one object"));
        }
        let has_namespace = !matches!(query.wire.namespace.as_str(), "" | "*")
            || !query.wire.namespace_selector.is_empty();
        let client = Client { retries_refusals: false, ..client.clone() };
        let watch = client.watch(query.or_kind_of::<K>());
        Ok(Self { watch, has_namespace, current: None, synced: false, live: true })
    }

    fn state<K: Object>(&self) -> Result<Option<K>, Error> {
        self.current.as_ref().map(K::from_raw).transpose()
    }

    async fn advance(&mut self) -> Result<Update, Error> {
        let (changed, certain) = match self.watch.next().await {
            Some(Event::Added(object) | Event::Modified(object)) => {
                if !self.has_namespace && !object.namespace().is_empty() {
                    let message = "query.namespace: is required, as the kind is namespaced";
                    return Err(Error::new(Reason::InvalidQuery, message));
                }
                let mut held = self.current.iter().map(RawObject::namespace);
                if let Some(other) = held.find(|held| *held != object.namespace()) {
                    let (name, namespace) = (object.name(), object.namespace());
                    let message =
                        format!("{name:?} is in both {other} and {namespace}; choose one");
                    return Err(Error::new(Reason::InvalidQuery, message));
                }
                self.current = Some(object);
                (self.synced, self.synced)
            }
            Some(Event::Deleted(_, cause)) => {
                self.current = None;
                (self.synced, self.synced && cause != DeletionCause::Unserved)
            }
            Some(Event::Synced) => (!std::mem::replace(&mut self.synced, true), self.live),
            Some(Event::Condition(condition)) => {
                self.live = condition.state == State::Live;
                (false, self.synced && self.live)
            }
            Some(Event::Bookmark(_)) => (false, false),
            Some(Event::Error(error)) => return Err(error),
            None => return Err(Error::new(Reason::Other, "the watch stopped")),
        };
        Ok(Update { changed, certain })
    }
}
