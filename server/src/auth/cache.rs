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

/// How long a positive result in the cache is good enough.
#[derive(Clone, Copy)]
pub(crate) enum Reuse {
    /// For a read, which needs it only now.
    UntilExpiry,
    /// For a stream, which needs the next result before this one expires.
    UntilRenewal,
}

pub(super) struct ReviewCache<V> {
    recheck: Duration,
    entries: Singleflight<Hash, Entry<V>>,
}

#[derive(Clone)]
struct Entry<V> {
    /// The latest verdict, or `None` for a denial. A review that fails leaves it as it was.
    accepted: Option<(V, Validity)>,
    failure: Option<Error>,
    /// A denial or a failure is handed out until then.
    retry_at: Instant,
}

impl<V> Entry<V> {
    fn is_reusable(&self, reuse: Reuse, now: Instant) -> bool {
        self.accepted.as_ref().is_some_and(|(_, validity)| match reuse {
            Reuse::UntilExpiry => now < validity.until,
            Reuse::UntilRenewal => now < validity.renew_at,
        })
    }
}

impl<V: Clone + Send + Sync + 'static> ReviewCache<V> {
    pub fn new(recheck: Duration) -> Self {
        Self { recheck, entries: Singleflight::new(1 << 16) }
    }

    /// The last verdict for this key, however old, if it was positive.
    pub fn last_accepted(&self, key: &Hash) -> Option<V> {
        Some(self.entries.peek(key)?.accepted?.0)
    }

    pub fn was_accepted(&self, key: &Hash) -> bool {
        self.last_accepted(key).is_some()
    }

    /// Whether the last verdict for this key was a denial, within the recheck period.
    pub fn was_denied(&self, key: &Hash) -> bool {
        self.entries.peek(key).is_some_and(|entry| {
            entry.accepted.is_none()
                && entry.failure.is_none()
                && entry.retry_at.elapsed() < self.recheck
        })
    }

    /// `Ok(None)` is a denial.
    pub async fn get<F>(
        &self,
        key: &Hash,
        reuse: Reuse,
        review: impl FnOnce() -> F,
    ) -> Result<Option<(V, Validity)>, Error>
    where
        F: Future<Output = Result<Option<V>, Error>> + Send + 'static,
    {
        let (now, recheck) = (Instant::now(), self.recheck);
        let is_fresh = |entry: &Entry<V>| entry.is_reusable(reuse, now) || now < entry.retry_at;
        let load = |previous| review().map(move |result| entry(result, previous, now, recheck));
        let entry = self.entries.get(key, is_fresh, load).await;
        match entry.failure {
            Some(error) if !entry.is_reusable(reuse, now) => Err(error),
            _ => Ok(entry.accepted),
        }
    }
}

fn entry<V>(
    result: Result<Option<V>, Error>,
    previous: Option<Entry<V>>,
    asked_at: Instant,
    recheck: Duration,
) -> Entry<V> {
    // Renewal starts about halfway, which leaves a slow apiserver the other half.
    let renew_at = asked_at + recheck.mul_f64(0.5 + fastrand::f64() / 10.0);
    let (validity, now) = (Validity { renew_at, until: asked_at + recheck }, Instant::now());
    let retry = RETRY.min(recheck / 3);
    let error = match result {
        Ok(None) => return Entry { accepted: None, failure: None, retry_at: now + retry },
        Ok(Some(value)) if now < validity.until => {
            return Entry { accepted: Some((value, validity)), failure: None, retry_at: asked_at };
        }
        Ok(Some(_)) => {
            Error::new(Reason::UpstreamUnavailable, "a review took longer than --auth-recheck")
        }
        Err(error) => error,
    };
    let retry_at = now + retry.max(error.retry_after.unwrap_or_default());
    Entry { accepted: previous.and_then(|entry| entry.accepted), failure: Some(error), retry_at }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tokio::time::{sleep, sleep_until};

    use super::{Reuse::*, *};

    #[tokio::test(start_paused = true)]
    async fn a_result_serves_streams_until_its_renewal_and_reads_until_its_expiry() {
        let (recheck, key) = (Duration::from_secs(60), blake3::hash(b"key"));
        let (cache, sent, started) =
            (ReviewCache::new(recheck), AtomicUsize::new(0), Instant::now());
        let get = async |reuse, result: Result<Option<()>, Error>| {
            let review = || {
                sent.fetch_add(1, Ordering::Relaxed);
                sleep(RETRY).map(|()| result)
            };
            cache.get(&key, reuse, review).await.map(|accepted| accepted.map(|((), valid)| valid))
        };
        let (allow, fail) = (|| Ok(Some(())), || Err(Error::new(Reason::UpstreamUnavailable, "")));
        let (first, _) = tokio::join!(get(UntilRenewal, allow()), get(UntilExpiry, allow()));
        let first = first.unwrap().unwrap();
        assert_eq!((sent.load(Ordering::Relaxed), first.until), (1, started + recheck));

        sleep_until(first.renew_at).await;
        assert!(get(UntilRenewal, fail()).await.is_err());
        assert_eq!(get(UntilExpiry, fail()).await.unwrap().unwrap().until, first.until);
        assert_eq!(sent.load(Ordering::Relaxed), 2);
        sleep_until(first.until).await;
        assert!(get(UntilExpiry, fail()).await.is_err() && cache.was_accepted(&key));
        sleep(RETRY).await;
        assert!(get(UntilExpiry, Ok(None)).await.unwrap().is_none() && !cache.was_accepted(&key));
    }
}
