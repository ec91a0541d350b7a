//! One informer, as its users and its task see it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{Scope, budget::Share, continuity::Continuity};
use crate::{
    cache::{Cache, SharedCache, Summary},
    error::Error,
    model::Resource,
};

/// How long an informer that is behind a client gets to catch up, before the apiserver is asked.
const CATCH_UP_GRACE: Duration = Duration::from_millis(250);
/// A narrow watch is most often behind only because the changes were to other objects.
const NARROW_CATCH_UP_GRACE: Duration = Duration::from_millis(50);

pub(super) struct Informer {
    /// No other informer of this process has it.
    pub id: u64,
    pub scope: Scope,
    pub cache: SharedCache,
    /// Whether its watches may have missed events.
    pub continuity: Mutex<Continuity>,
    pub check_wanted: Notify,
    pub check_wanted_now: Notify,
    /// When the apiserver last sent it anything.
    pub answered_at: Mutex<Option<Instant>>,
    /// Why the last fetch of a body failed, and until when no other is tried.
    pub failed_fetch: Mutex<Option<(Error, Instant)>>,
    pub users: watch::Sender<usize>,
    started_at: Instant,
}

pub(crate) struct InformerStatus {
    pub scope: Scope,
    pub users: usize,
    pub age: Duration,
    pub since_answer: Option<Duration>,
    pub cache: Summary,
}

impl Informer {
    pub fn new(id: u64, scope: Scope, cache: Cache, is_aggregated: bool) -> Arc<Self> {
        Arc::new(Self {
            id,
            scope,
            cache: Arc::new(Mutex::new(cache)),
            continuity: Continuity::new(is_aggregated).into(),
            check_wanted: Notify::new(),
            check_wanted_now: Notify::new(),
            answered_at: Mutex::default(),
            failed_fetch: Mutex::default(),
            users: watch::Sender::new(0),
            started_at: Instant::now(),
        })
    }

    pub fn status(&self) -> InformerStatus {
        InformerStatus {
            scope: self.scope.clone(),
            users: *self.users.borrow(),
            age: self.started_at.elapsed(),
            since_answer: self.answered_at.lock().map(|at| at.elapsed()),
            cache: self.cache.lock().summary(),
        }
    }
}

/// Keeps an informer running.
pub(crate) struct InformerHandle(pub(super) Arc<Informer>);

impl InformerHandle {
    pub(super) fn new(informer: &Arc<Informer>) -> Self {
        informer.users.send_modify(|users| *users += 1);
        Self(informer.clone())
    }

    pub fn id(&self) -> u64 {
        self.0.id
    }

    pub fn cache(&self) -> &SharedCache {
        &self.0.cache
    }

    pub fn scope(&self) -> &Scope {
        &self.0.scope
    }

    pub fn resource(&self) -> &Arc<Resource> {
        &self.0.scope.resource
    }

    /// Whether its watch is open, and no gap since its list is still to be checked.
    pub fn is_unbroken(&self) -> bool {
        self.0.continuity.lock().is_unbroken(Instant::now())
    }

    /// See [`InformerHandle::request_check`] for `is_urgent`.
    pub fn catch_up_grace(&self, is_urgent: bool) -> Duration {
        let is_whole = !self.scope().is_narrow() && self.scope().merged.is_none();
        if is_whole && !is_urgent { CATCH_UP_GRACE } else { NARROW_CATCH_UP_GRACE }
    }

    /// Asks for a check against the apiserver. Requests are merged and rate-limited. An urgent one
    /// stands in for a list that the caller would otherwise make, so it waits less.
    pub fn request_check(&self, is_urgent: bool) {
        if is_urgent { &self.0.check_wanted_now } else { &self.0.check_wanted }.notify_one();
    }
}

impl Clone for InformerHandle {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl Drop for InformerHandle {
    fn drop(&mut self) {
        self.0.users.send_modify(|users| *users -= 1);
    }
}

/// What the task that fills a merged informer has of it.
pub(crate) struct MergedInformer {
    pub(super) informer: Arc<Informer>,
    pub(super) share: Share,
}

impl MergedInformer {
    pub fn cache(&self) -> &SharedCache {
        &self.informer.cache
    }

    pub async fn check_wanted(&self) {
        self.informer.check_wanted.notified().await;
    }

    /// Shrinks its history if the informers need the room.
    pub fn fit_budget(&self) {
        self.share.fit(&mut self.cache().lock());
    }
}
