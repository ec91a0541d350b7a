//! An allowed TokenReview or SubjectAccessReview, renewed for as long as a stream relies on it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use super::RETRY;
use crate::error::Error;

const MIN_RENEWAL_INTERVAL: Duration = Duration::from_millis(100);

/// How long the result of a review may be relied on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Validity {
    /// Asking again from this time on gets a newer result, rather than the cached one.
    pub renew_at: Instant,
    pub until: Instant,
}

impl Validity {
    pub(super) fn and(self, other: Self) -> Self {
        Self { renew_at: self.renew_at.min(other.renew_at), until: self.until.min(other.until) }
    }
}

#[derive(Clone)]
pub(crate) enum GrantStatus {
    Allowed,
    /// It ran out before the apiserver confirmed it, so no data may be sent for now. It has no
    /// error if no renewal has failed since then.
    Suspended(Option<Arc<Error>>),
    Revoked(Arc<Error>),
}

impl GrantStatus {
    /// Of several grants that are all needed, the one with the highest decides.
    pub fn severity(&self) -> u8 {
        match self {
            Self::Allowed => 0,
            Self::Suspended(None) => 1,
            Self::Suspended(Some(_)) => 2,
            Self::Revoked(_) => 3,
        }
    }
}

enum State {
    ValidUntil(Instant),
    Unconfirmed(Arc<Error>),
    Revoked(Arc<Error>),
}

/// It is renewed by a task of its own, so renewal neither pauses the stream nor waits for a client
/// that has stopped reading.
pub(crate) struct Grant {
    state: Arc<Mutex<State>>,
    _renewal: AbortOnDropHandle<()>,
}

impl Grant {
    /// `review` is called for each renewal. `changes` is signalled after a review that revokes the
    /// grant or ends past its expiry. The expiry itself is not: ask for the status before each send.
    pub(super) fn new<F: Future<Output = Result<Validity, Error>> + Send>(
        mut validity: Validity,
        review: impl Fn() -> F + Send + 'static,
        changes: watch::Sender<()>,
    ) -> Arc<Self> {
        let state = Arc::new(Mutex::new(State::ValidUntil(validity.until)));
        let shared = state.clone();
        let renewal = tokio::spawn(async move {
            while !matches!(*shared.lock(), State::Revoked(_)) {
                sleep_until(validity.renew_at.max(Instant::now() + MIN_RENEWAL_INTERVAL)).await;
                // Boxed, so that the task is small while it sleeps.
                let reviewed = Box::pin(review()).await;
                let mut state = shared.lock();
                let had_expired = validity.until <= Instant::now();
                (*state, validity) = after_review(reviewed, validity, Instant::now());
                if had_expired || !matches!(*state, State::ValidUntil(_)) {
                    changes.send_replace(());
                }
            }
        });
        Arc::new(Self { state, _renewal: AbortOnDropHandle::new(renewal) })
    }

    pub fn status(&self) -> GrantStatus {
        match &*self.state.lock() {
            State::ValidUntil(until) if Instant::now() < *until => GrantStatus::Allowed,
            State::ValidUntil(_) => GrantStatus::Suspended(None),
            State::Unconfirmed(error) => GrantStatus::Suspended(Some(error.clone())),
            State::Revoked(error) => GrantStatus::Revoked(error.clone()),
        }
    }
}

fn after_review(
    reviewed: Result<Validity, Error>,
    old: Validity,
    now: Instant,
) -> (State, Validity) {
    match reviewed {
        Ok(new) => (State::ValidUntil(new.until), new),
        Err(error) if !error.is_transient() => (State::Revoked(error.into()), old),
        Err(_) if now < old.until => {
            (State::ValidUntil(old.until), Validity { renew_at: old.until.min(now + RETRY), ..old })
        }
        Err(error) => (State::Unconfirmed(error.into()), Validity { renew_at: now + RETRY, ..old }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Reason;

    #[tokio::test(start_paused = true)]
    async fn a_failed_renewal_suspends_a_grant_only_once_it_has_run_out() {
        let valid = || Validity {
            renew_at: Instant::now() + 6 * RETRY,
            until: Instant::now() + 10 * RETRY,
        };
        let (began, failure) =
            (Instant::now(), Arc::new(Mutex::new(Some(Reason::UpstreamUnavailable))));
        let (sender, mut changes) = watch::channel(());
        let answer = failure.clone();
        let review = move || {
            std::future::ready(answer.lock().map_or(Ok(valid()), |r| Err(Error::new(r, ""))))
        };
        let grant = Grant::new(valid(), review, sender);

        changes.changed().await.unwrap();
        assert!(matches!(grant.status(), GrantStatus::Suspended(Some(_))));
        assert_eq!(began.elapsed(), 10 * RETRY);
        *failure.lock() = None;
        changes.changed().await.unwrap();
        assert!(matches!(grant.status(), GrantStatus::Allowed));
        *failure.lock() = Some(Reason::Forbidden);
        changes.changed().await.unwrap();
        assert!(matches!(grant.status(), GrantStatus::Revoked(_)));
    }
}
