//! Checks a cache against a list of metadata, beside the running watch. There are two reasons to.
//!
//! - The watches have a gap; see [`super::continuity`]. A mismatch then makes the informer list again.
//! - A caller waits for a version. The watch of a kind without changes never advances, so only a
//!   check can show that the cache is that new. A mismatch then only leaves the caller waiting.

use std::{convert::Infallible, time::Duration};

use futures::future::OptionFuture;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use super::{
    api::Failure, backoff::Backoff, continuity::Gap, informer::Informer, list::Lister, scope::Scope,
};
use crate::{
    cache::{Comparison, Verdict},
    model::ResourceVersion,
};

/// A watch that repeats the last event does so in this time, and then no check is needed.
const REPEAT_WAIT: Duration = Duration::from_millis(500);
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(20);
const MAX_INTERVAL_FOR_BRIEF_GAPS: Duration = Duration::from_secs(300);
/// How long an open watch may deliver nothing while the list has changes that it lacks.
const LAG_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a caller's check, and for a server that is known to lose changes.
const SHORT_LAG_TIMEOUT: Duration = Duration::from_secs(2);
const LAG_POLL: Duration = Duration::from_millis(50);

/// When an informer may next be checked. It outlasts watches and lists.
pub(super) struct Schedule {
    /// Holds for callers too, unless they are urgent.
    not_before: Instant,
    /// The end of the pause after the last check. It holds for all.
    rested_at: Instant,
    backoff: Backoff,
    /// When the last check of a gap began, and how long after that the next may start.
    last_gap: Option<(Instant, Duration)>,
    /// How long open watches have delivered nothing while a check waited for them. It adds up over
    /// checks, because a broken watch cancels the check that runs beside it.
    silence: Duration,
}

impl Schedule {
    pub fn new() -> Self {
        Self {
            not_before: Instant::now(),
            rested_at: Instant::now(),
            backoff: Backoff::default(),
            last_gap: None,
            silence: Duration::ZERO,
        }
    }

    fn due(&self, gap: Gap) -> Instant {
        let max = if gap.is_brief { MAX_INTERVAL_FOR_BRIEF_GAPS } else { MAX_INTERVAL };
        let rested = self.last_gap.map_or(gap.until, |(began, interval)| began + interval.min(max));
        // Gaps that keep coming must not put the check off for ever.
        if rested > gap.until { rested } else { gap.until + REPEAT_WAIT }
    }

    /// The interval grows while gaps keep coming, and starts over after a calm spell.
    fn gap_checked(&mut self, now: Instant) {
        let recent = self.last_gap.filter(|(began, it)| now < *began + *it + 3 * MAX_INTERVAL);
        let interval = recent.map_or(MIN_INTERVAL, |(_, interval)| 2 * interval);
        self.last_gap = Some((now, interval.min(MAX_INTERVAL_FOR_BRIEF_GAPS)));
    }
}

pub(super) struct Checker<'a> {
    pub lister: &'a Lister,
    pub informer: &'a Informer,
    pub continuity_changed: &'a Notify,
}

impl Checker<'_> {
    /// Ends only on evidence that the cache has diverged from the cluster.
    pub async fn run(&self, schedule: &mut Schedule) -> Result<Infallible, Failure> {
        loop {
            sleep_until(schedule.rested_at).await;
            let is_for_gap = tokio::select! {
                biased;
                is_for_gap = self.wait_until_due(schedule) => is_for_gap,
                () = self.informer.check_wanted_now.notified() => false,
            };
            let started = Instant::now();
            schedule.not_before = started + MIN_INTERVAL;
            if is_for_gap {
                schedule.gap_checked(started);
            }
            let checked = self.check(is_for_gap, &mut schedule.silence).await;
            schedule.silence = Duration::ZERO;
            let pause = match checked {
                Err(Failure::OutOfStep) if is_for_gap => return Err(Failure::OutOfStep),
                Err(failure) => {
                    tracing::warn!(error = %failure, "cannot check the cache against the apiserver");
                    self.report_unless_watching(&failure);
                    schedule.backoff.after(&failure)
                }
                Ok(()) => {
                    schedule.backoff.reset();
                    started.elapsed()
                }
            };
            schedule.rested_at = Instant::now() + pause;
        }
    }

    /// Returns true for a gap, and false for a caller.
    async fn wait_until_due(&self, schedule: &Schedule) -> bool {
        sleep_until(schedule.not_before).await;
        loop {
            let due = self.informer.continuity.lock().gap().map(|gap| schedule.due(gap));
            if due.is_some_and(|due| due <= Instant::now()) {
                return true;
            }
            tokio::select! {
                Some(()) = OptionFuture::from(due.map(sleep_until)) => {}
                () = self.continuity_changed.notified() => {}
                () = self.informer.check_wanted.notified() => return false,
            }
        }
    }

    async fn check(&self, is_for_gap: bool, silence: &mut Duration) -> Result<(), Failure> {
        let Informer { cache, scope, .. } = self.informer;
        let honours_versions = self.informer.continuity.lock().honours_versions();
        let (started, check) = (Instant::now(), cache.lock().begin_check());
        if !is_for_gap {
            match self.lister.probe(scope).await {
                Ok(now) if now.is_numeric() && !cache.lock().probed(&check, now.clone()) => {
                    return Ok(());
                }
                Err(failure) if honours_versions => return Err(failure),
                // An aggregated server may take no field selector, or have versions without an order.
                Ok(_) | Err(_) => {}
            }
        }
        let mut comparison = cache.lock().begin_comparison();
        // Digests compare only within one encoding, and a server may have ignored the one asked for.
        let held = cache.lock().store().objects().next().map(|object| object.body().encoding());
        let scope = &Scope { encoding: held.unwrap_or(scope.encoding), ..scope.clone() };
        let add = |object| comparison.add(&object).then_some(()).ok_or(Failure::OutOfStep);
        let version = self.lister.list_for_check(scope, !honours_versions, add).await?;
        let timeout = if is_for_gap && honours_versions { LAG_TIMEOUT } else { SHORT_LAG_TIMEOUT };
        self.wait_for_agreement(comparison, &version, timeout, silence).await?;
        let mut continuity = self.informer.continuity.lock();
        continuity.checked(started);
        let mut cache = cache.lock();
        cache.confirm(&check, version);
        if is_for_gap || continuity.is_trusted() {
            cache.recover();
        }
        Ok(())
    }

    async fn wait_for_agreement(
        &self,
        mut comparison: Comparison,
        version: &ResourceVersion,
        timeout: Duration,
        silence: &mut Duration,
    ) -> Result<(), Failure> {
        let (listed_at, mut reached) = (Instant::now(), None);
        loop {
            let store = self.informer.cache.lock().store().clone();
            let position = self.informer.cache.lock().position();
            match comparison.judge(version, &store, &position) {
                Verdict::Agrees => return Ok(()),
                Verdict::Lagging if *silence < timeout => {}
                Verdict::Lagging | Verdict::Diverged => return Err(Failure::OutOfStep),
            }
            if reached.replace(position.clone()).is_some_and(|before| before < position) {
                *silence = Duration::ZERO;
            } else if self.informer.continuity.lock().is_open() {
                *silence += LAG_POLL;
            } else if listed_at.elapsed() > SHORT_LAG_TIMEOUT {
                self.report_unless_watching(&Failure::Timeout);
            }
            sleep(LAG_POLL).await;
        }
    }

    /// Only checks can tell whether the cache is live while a watch has no headers, or after a gap
    /// in the watches of a server that ignores versions.
    fn report_unless_watching(&self, failure: &Failure) {
        let continuity = self.informer.continuity.lock();
        if !continuity.is_trusted() || (!continuity.is_open() && continuity.gap().is_some()) {
            self.informer.cache.lock().report(failure.clone().into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many checks an hour has in which a gap opens every 15 s.
    fn checks_per_hour(is_brief: bool) -> usize {
        let (mut schedule, start) = (Schedule::new(), Instant::now());
        let gaps = (0..240).map(|n| Gap { until: start + Duration::from_secs(15 * n), is_brief });
        let is_checked = |gap: &Gap| {
            let due = schedule.due(*gap);
            let is_in_time = due < gap.until + Duration::from_secs(15);
            is_in_time.then(|| schedule.gap_checked(due)).is_some()
        };
        gaps.filter(is_checked).count()
    }

    #[test]
    fn checks_back_off_while_gaps_keep_coming() {
        assert!((170..=190).contains(&checks_per_hour(false)));
        assert!((12..=22).contains(&checks_per_hour(true)));
    }
}
