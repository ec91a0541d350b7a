//! The informers that a merged informer reads.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use tokio::sync::Notify;

use super::members::Member;
use crate::{
    cache::{CallerId, CheckProgress, Detach, Feed, Floor, News, Owner, StopReason},
    error::{Error, Reason},
    model::ResourceVersion,
    query::Selection,
    upstream::InformerHandle,
};

pub(super) struct Source {
    pub informer: InformerHandle,
    feed: Feed,
    /// Why it is pending or stale.
    pub error: Option<Arc<Error>>,
    /// `None` until it is loaded.
    pub complete_to: Option<ResourceVersion>,
}

impl Source {
    pub fn poll(&mut self) -> Result<Option<News>, StopReason> {
        let news;
        (news, self.error) = self.feed.poll().map_err(|why| match why {
            Detach::Refused(error) => StopReason::Failed(error),
            Detach::Unserved => {
                let message = format!("the cluster no longer serves {}", self.informer.resource());
                StopReason::Unserved(Error::new(Reason::UnknownKind, message).into())
            }
            _ => StopReason::Aborted,
        })?;
        self.complete_to = news.as_ref().map(|news| news.complete_to.clone());
        Ok(news)
    }

    pub fn is_loaded(&self) -> bool {
        self.informer.cache().lock().is_loaded()
    }
}

pub(super) struct Sources {
    /// Those of the query's kind, by their informers' ids.
    pub by_id: HashMap<u64, Source>,
    /// That of the Namespaces, for a selector.
    pub namespaces: Option<Source>,
    /// Woken by any of them.
    pub wakes: Arc<Notify>,
    /// The newest version that any has reached, those that have gone included.
    pub furthest: Option<ResourceVersion>,
    caller: CallerId,
}

impl Sources {
    pub fn new(caller: CallerId) -> Self {
        Self {
            by_id: HashMap::new(),
            namespaces: None,
            wakes: Arc::default(),
            furthest: None,
            caller,
        }
    }

    pub fn open(&self, informer: InformerHandle, selection: Selection) -> Source {
        let owner = Owner { caller: self.caller, waker: self.wakes.clone(), token: 0 };
        let feed = Feed::new(informer.cache().clone(), Arc::new(selection), owner);
        Source { informer, feed, error: None, complete_to: None }
    }

    /// Makes an informer a source, unless it is one. Returns a floor if another has come further.
    pub fn add(&mut self, informer: InformerHandle, selection: Selection) -> Option<Floor> {
        let id = informer.id();
        let source = self.by_id.remove(&id).unwrap_or_else(|| self.open(informer, selection));
        let floor = self.furthest.as_ref().and_then(|version| source.feed.floor(version));
        self.by_id.insert(id, source);
        floor
    }

    /// Clears the floors that are reached, and has the other sources checked, as a quiet one never
    /// moves. Call it after a poll, which uses up their wakes.
    pub fn catch_up<'a>(&mut self, members: impl Iterator<Item = &'a mut Member>) {
        let mut behind = HashSet::new();
        for Member { state, floor, .. } in members {
            let Some((id, unreached)) = state.source().zip(floor.as_ref()) else { continue };
            if self.by_id.get_mut(&id).is_some_and(|it| it.feed.has_reached(unreached)) {
                *floor = None;
                self.wakes.notify_one();
            } else {
                behind.insert(id);
            }
        }
        for (id, source) in &mut self.by_id {
            if !behind.contains(id) {
                source.feed.stop_catching_up();
            } else if source.is_loaded() {
                source.informer.request_check(false);
            }
        }
    }

    /// The version that all of the kind's sources have reached.
    pub fn complete_to(&self) -> Option<&ResourceVersion> {
        let versions = self.by_id.values().filter_map(|source| source.complete_to.as_ref());
        versions.min_by_key(|version| version.sort_key())
    }

    /// Starts to wait for a check of each. `at_least` is the version that a client insists on.
    pub fn await_checks(&mut self, at_least: Option<ResourceVersion>) {
        self.by_id.values_mut().for_each(|source| source.feed.await_check(at_least.clone()));
        // Namespaces may be in another etcd, so they judge a version only if nothing else can.
        let at_least = at_least.filter(|_| self.by_id.is_empty());
        self.namespaces.iter_mut().for_each(|source| source.feed.await_check(at_least.clone()));
    }

    pub fn request_checks(&mut self) {
        for Source { informer, feed, .. } in self.all() {
            if !matches!(feed.check_progress(), CheckProgress::Passed) {
                informer.request_check(false);
            }
        }
    }

    pub fn check_progress(&mut self) -> CheckProgress {
        let mut all = CheckProgress::Passed;
        for source in self.all() {
            match source.feed.check_progress() {
                CheckProgress::Passed => {}
                CheckProgress::Waiting => all = CheckProgress::Waiting,
                in_future => return in_future,
            }
        }
        all
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Source> {
        self.by_id.values_mut().chain(&mut self.namespaces)
    }
}
