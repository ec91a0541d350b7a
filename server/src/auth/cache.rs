//! Caches the results of reviews, and decides how long each may be relied on.

use std::time::Duration;

use blake3::Hash;
use futures::FutureExt;
use tokio::time::Instant;

use super::{RETRY, Validity};
use crate::{
    error::{Error, Reason},
    upstream::Singleflight,
};

/// `Ok(None)` is a denial.
type Outcome<V> = Result<Option<(V, Validity)>, Error>;

pub(super) struct ReviewCache<V> {
    recheck: Duration,
    /// Each outcome, and until when it may be handed out.
    outcomes: Singleflight<Hash, (Outcome<V>, Instant)>,
}

impl<V: Clone + Send + Sync + 'static> ReviewCache<V> {
    pub fn new(recheck: Duration) -> Self {
        Self { recheck, outcomes: Singleflight::new(1 << 16) }
    }

    /// Whether the last review for this key, however old, was positive.
    pub fn was_accepted(&self, key: &Hash) -> bool {
        matches!(self.outcomes.peek(key), Some((Ok(Some(_)), _)))
    }

    pub async fn get<F>(&self, key: &Hash, review: impl FnOnce() -> F) -> Outcome<V>
    where
        F: Future<Output = Result<Option<V>, Error>> + Send + 'static,
    {
        // A positive result is reused only for a third of its life, so that whoever gets it can
        // still rely on it for a while.
        let (now, recheck, reuse) = (Instant::now(), self.recheck, self.recheck / 3);
        let renew_at = now + recheck.mul_f64(0.6 + fastrand::f64() / 4.0);
        let validity = Validity { renew_at, until: now + recheck };
        let with_expiry = move |result| match result {
            Ok(Some(_)) if Instant::now() >= validity.until => {
                let message = "a review took longer than --auth-recheck";
                (Err(Error::new(Reason::UpstreamUnavailable, message)), now)
            }
            Ok(Some(value)) => (Ok(Some((value, validity))), now + reuse),
            other => (other.map(|_| None), Instant::now() + RETRY.min(reuse)),
        };
        self.outcomes.get(key, |(_, until)| now < *until, |_| review().map(with_expiry)).await.0
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_review_is_sent_once_until_its_renewal_is_due() {
        let (recheck, key) = (Duration::from_secs(60), blake3::hash(b"key"));
        let (cache, sent, started) =
            (ReviewCache::new(recheck), AtomicUsize::new(0), Instant::now());
        let review = || {
            sent.fetch_add(1, Ordering::Relaxed);
            tokio::time::sleep(RETRY).map(|()| Ok(Some(())))
        };
        let get = async || cache.get(&key, review).await.unwrap().unwrap().1;
        let (first, _) = tokio::join!(get(), get());
        get().await;
        assert_eq!((sent.load(Ordering::Relaxed), first.until), (1, started + recheck));
        tokio::time::sleep_until(first.renew_at).await;
        assert!(get().await.until > first.until);
    }
}
