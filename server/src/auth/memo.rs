//! A bounded cache of reviews, in which concurrent identical questions are one request.

use std::{num::NonZeroUsize, time::Duration};

use blake3::Hash;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Instrument;

use super::{RETRY, Validity};
use crate::error::{Error, Reason};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

/// `Ok(None)` is a refusal.
pub(super) type Answer<V> = Result<Option<(V, Validity)>, Error>;

type Review<V> = Shared<BoxFuture<'static, (Answer<V>, Instant)>>;

pub(super) struct Memo<V> {
    recheck: Duration,
    reviews: Mutex<LruCache<Hash, Review<V>>>,
}

impl<V: Clone + Send + Sync + 'static> Memo<V> {
    pub fn new(recheck: Duration) -> Self {
        let mut reviews = LruCache::unbounded();
        reviews.resize(CAPACITY);
        Self { recheck, reviews: Mutex::new(reviews) }
    }

    /// Whether the last answer for this key, however old, was yes.
    pub fn has_accepted(&self, key: &Hash) -> bool {
        matches!(self.reviews.lock().peek(key).and_then(Shared::peek), Some((Ok(Some(_)), _)))
    }

    pub async fn get<F>(&self, key: Hash, ask: impl FnOnce() -> F) -> Answer<V>
    where
        F: Future<Output = Result<Option<V>, Error>> + Send + 'static,
    {
        self.current(key, ask).await.0
    }

    fn current<F>(&self, key: Hash, ask: impl FnOnce() -> F) -> Review<V>
    where
        F: Future<Output = Result<Option<V>, Error>> + Send + 'static,
    {
        let (mut reviews, asked) = (self.reviews.lock(), Instant::now());
        // The task's own clone is polled to the end, so `peek` sees every finished review.
        let is_usable = |review: &&Review<V>| {
            review.peek().is_none_or(|(_, reusable_until)| asked < *reusable_until)
        };
        if let Some(review) = reviews.get(&key).filter(is_usable) {
            return review.clone();
        }
        // A yes is handed out only early in its life, so that every holder has it for a good while.
        let (reuse, grant) = (
            self.recheck / 3,
            Validity {
                renew_at: asked + self.recheck.mul_f64(0.6 + fastrand::f64() / 4.0),
                until: asked + self.recheck,
            },
        );
        let review = ask().map(move |answer| match answer {
            Ok(Some(_)) if Instant::now() >= grant.until => (
                Err(Error::new(
                    Reason::UpstreamUnavailable,
                    "a review took longer than --auth-recheck",
                )),
                asked,
            ),
            Ok(Some(value)) => (Ok(Some((value, grant))), asked + reuse),
            other => (other.map(|_| None), Instant::now() + RETRY.min(reuse)),
        });
        let review = review.in_current_span().boxed().shared();
        // A task of its own, so that a caller who stops being polled holds up no other.
        tokio::spawn(review.clone());
        reviews.put(key, review.clone());
        review
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_question_is_asked_once_until_its_grant_is_due() {
        let (memo, asked) = (Memo::new(Duration::from_secs(60)), AtomicUsize::new(0));
        let get = || {
            memo.get(blake3::hash(b"key"), || {
                asked.fetch_add(1, Ordering::Relaxed);
                tokio::time::sleep(RETRY).map(|()| Ok(Some(())))
            })
        };
        let started = Instant::now();
        let (first, _) = tokio::join!(get(), get());
        get().await.unwrap();
        let ((), grant) = first.unwrap().unwrap();
        assert_eq!(
            (asked.load(Ordering::Relaxed), grant.until),
            (1, started + Duration::from_secs(60))
        );
        tokio::time::sleep_until(grant.renew_at).await;
        assert!(get().await.unwrap().unwrap().1.until > grant.until);
    }
}
