//! Tracks whether an informer's watches add up to an unbroken record. There is no I/O here.
//!
//! A restored etcd reuses resourceVersions, and a watch that resumes there misses changes without
//! any error. A restore stops the apiservers, so it can only hide in a gap between two watches.
//! The informer resumes all the same, and the gap stays open until one of two things closes it:
//! the new watch repeats the last event, or a check finds that the cache equals the cluster.

use std::time::Duration;

use tokio::time::Instant;

use super::events::WatchEvent;
use crate::{
    cache::Store,
    model::{Digest, ResourceVersion},
};

/// No cluster is restored this quickly.
pub(super) const HARMLESS_GAP: Duration = Duration::from_secs(2);
/// A gap up to this long is most likely a slow apiserver, so its check can wait.
pub(super) const BRIEF_GAP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gap {
    /// Only a check that starts after this can close the gap.
    pub until: Instant,
    pub is_brief: bool,
}

/// Where the informer is between one watch and the next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Open,
    /// A list was complete, or a watch reached its timeout, at this time.
    Ended(Instant),
    /// Nobody knows when the apiserver was last there.
    Broken,
}

pub(super) struct Continuity {
    link: Link,
    gap: Option<Gap>,
    /// The last event, if the record up to it was unbroken.
    last_event: Option<(ResourceVersion, Digest)>,
    /// The watch started one version early, and has had no event yet.
    is_early: bool,
    /// An aggregated server may ignore the version that a watch asks for, so every resume is a gap.
    honours_versions: bool,
}

impl Continuity {
    pub fn new(is_aggregated: bool) -> Self {
        Self {
            link: Link::Broken,
            gap: None,
            last_event: None,
            is_early: false,
            honours_versions: !is_aggregated,
        }
    }

    pub fn gap(&self) -> Option<Gap> {
        self.gap
    }

    pub fn is_open(&self) -> bool {
        self.link == Link::Open
    }

    pub fn honours_versions(&self) -> bool {
        self.honours_versions
    }

    /// Whether subscribers may be told that the cache is live again. A restore is too rare to wait
    /// for a check, but a server that ignores versions loses changes in any gap.
    pub fn is_trusted(&self) -> bool {
        self.honours_versions || self.gap.is_none()
    }

    /// Whether nothing suggests that the cache has missed a change.
    pub fn is_unbroken(&self, now: Instant) -> bool {
        self.gap.is_none()
            && match self.link {
                Link::Open => true,
                Link::Ended(at) => now <= at + HARMLESS_GAP,
                Link::Broken => false,
            }
    }

    pub fn listed(&mut self, at: Instant) {
        (self.link, self.gap, self.last_event) = (Link::Ended(at), None, None);
        self.is_early = false;
    }

    /// After a break, a watch starts one version early, so that it has to repeat the last event.
    pub fn resume_from(&mut self, position: &ResourceVersion) -> ResourceVersion {
        let is_last_event = self.last_event.as_ref().is_some_and(|(at, _)| at == position);
        self.is_early = is_last_event && self.honours_versions && self.link == Link::Broken;
        position.previous().filter(|_| self.is_early).unwrap_or_else(|| position.clone())
    }

    /// After a 410, whether to try the exact position. A restarted apiserver has no history, and
    /// accepts the cluster's newest version but not the one before.
    pub fn retry_exactly(&mut self) -> bool {
        self.last_event = None;
        std::mem::take(&mut self.is_early)
    }

    /// A watch has no headers yet. They may be held by a proxy, or the request by a load balancer.
    pub fn still_opening(&mut self, now: Instant) {
        self.open_gap(now, false);
    }

    pub fn opened(&mut self, at: Instant) {
        match std::mem::replace(&mut self.link, Link::Open) {
            Link::Ended(end) if self.honours_versions && at <= end + HARMLESS_GAP => {}
            Link::Ended(end) if self.honours_versions => self.open_gap(at, at <= end + BRIEF_GAP),
            _ => self.open_gap(at, false),
        }
    }

    pub fn reached_timeout(&mut self, at: Instant) {
        self.link = Link::Ended(at);
    }

    /// A watch failed, or ended early. One that never opened changes nothing.
    pub fn interrupted(&mut self) {
        if self.is_open() {
            self.link = Link::Broken;
        }
    }

    /// Learns from an event, and returns whether it is new to the store.
    pub fn observe(&mut self, event: &WatchEvent, store: &Store) -> bool {
        self.is_early = false;
        match event {
            WatchEvent::Added(object) => {
                // A server that ignores versions starts each watch by adding all of its objects.
                // So a repeated `ADDED` proves nothing, and is never asked for.
                self.last_event = None;
                let Some(held) = store.get(object.key()) else { return true };
                if held.uid() == object.uid() && std::mem::take(&mut self.honours_versions) {
                    self.open_gap(Instant::now(), false);
                }
                held.digest() != object.digest()
            }
            WatchEvent::Modified(object) | WatchEvent::Deleted(object) => {
                let this = (object.version().clone(), object.digest());
                let is_last = self.last_event.take().is_some_and(|last| last == this);
                if is_last && self.honours_versions {
                    self.gap = None;
                }
                self.last_event = self.gap.is_none().then_some(this);
                true
            }
            WatchEvent::Bookmark(_) | WatchEvent::InitialEventsEnd(_) => true,
        }
    }

    /// A check that started at this time found the cache equal to the cluster.
    pub fn checked(&mut self, started: Instant) {
        self.gap = self.gap.filter(|gap| gap.until > started);
    }

    fn open_gap(&mut self, until: Instant, is_brief: bool) {
        let is_brief = is_brief && self.gap.is_none_or(|earlier| earlier.is_brief);
        self.gap = Some(Gap { until, is_brief });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::cache::testing::*;

    fn watching(is_aggregated: bool) -> Continuity {
        let (mut continuity, now) = (Continuity::new(is_aggregated), Instant::now());
        continuity.listed(now);
        continuity.opened(now);
        continuity
    }

    fn modify(continuity: &mut Continuity, key: &str, version: u64) {
        let object = Arc::into_inner(object(key, version, "")).unwrap();
        continuity.observe(&WatchEvent::Modified(object), &Store::default());
    }

    fn reconnect(continuity: &mut Continuity, position: u64) -> ResourceVersion {
        continuity.interrupted();
        let from = continuity.resume_from(&version(position));
        continuity.opened(Instant::now());
        from
    }

    #[test]
    fn only_a_prompt_reopening_after_a_timeout_leaves_no_gap() {
        for (is_aggregated, seconds, is_brief) in [
            (false, 1, None),
            (false, 3, Some(true)),
            (false, 9, Some(false)),
            (true, 0, Some(false)),
        ] {
            let (mut continuity, now) = (watching(is_aggregated), Instant::now());
            continuity.reached_timeout(now);
            // The first attempt gets a 429.
            continuity.interrupted();
            continuity.opened(now + Duration::from_secs(seconds));
            assert_eq!(continuity.gap().map(|gap| gap.is_brief), is_brief);
            assert_eq!(continuity.is_trusted(), !is_aggregated);
        }
    }

    #[test]
    fn only_an_event_from_before_the_first_gap_can_close_it() {
        let mut continuity = watching(false);
        modify(&mut continuity, "n/a", 7);
        assert_eq!(reconnect(&mut continuity, 7), version(6));
        modify(&mut continuity, "n/a", 7);
        assert_eq!(continuity.gap(), None);

        // A restored cluster has another event at that version, and then repeats its own.
        for from in [6, 7] {
            assert_eq!(reconnect(&mut continuity, 7), version(from));
            modify(&mut continuity, "n/b", 7);
            assert!(continuity.gap().is_some());
        }
        let until = continuity.gap().unwrap().until;
        continuity.checked(until - HARMLESS_GAP);
        assert!(continuity.gap().is_some());
        continuity.checked(until);
        assert_eq!(continuity.gap(), None);
    }

    #[test]
    fn a_410_for_an_early_start_is_retried_once_at_the_exact_position() {
        let mut continuity = watching(false);
        modify(&mut continuity, "n/a", 7);
        for (from, is_retried) in [(6, true), (7, false)] {
            assert_eq!(reconnect(&mut continuity, 7), version(from));
            assert_eq!(continuity.retry_exactly(), is_retried);
            assert!(continuity.gap().is_some());
        }
    }

    #[test]
    fn a_server_that_adds_an_object_twice_ignores_versions() {
        let (mut continuity, held) = (watching(false), store(&[object("n/a", 1, "")]));
        let again = WatchEvent::Added(Arc::into_inner(object("n/a", 1, "")).unwrap());
        assert!(!continuity.observe(&again, &held));
        assert!(!continuity.is_trusted());
    }
}
