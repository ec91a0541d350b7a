//! Accounts for the memory that callers hold. Counting streams, entries and references is not
//! enough: their limits multiply, and a compiled query can be many times its text.
//!
//! A caller's allowance is `--max-bytes-per-caller`, or three quarters of what the others leave of
//! `--max-total-caller-bytes` if that is less. So a greedy caller always leaves room for the next.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{sync::Notify, time::timeout};

use super::Limit;
use crate::error::Error;

const RECHECK: Duration = Duration::from_millis(500);

/// The quotas of all callers.
#[derive(Debug)]
pub(crate) struct Quotas {
    per_caller: Limit,
    total: Limit,
    used: AtomicUsize,
    /// A quota lasts as long as any permit does, so reconnecting does not reset it.
    by_caller: Mutex<HashMap<SmolStr, Weak<Quota>>>,
}

/// The bytes that all of one caller's streams share.
#[derive(Debug)]
pub(crate) struct Quota {
    all: Arc<Quotas>,
    /// Indexed by [`Purpose`].
    used: [AtomicUsize; 3],
    response_sent: Notify,
    /// Held while a large request is decoded, so that a caller takes one thread at most.
    pub decoding: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    /// Calls, queries and references. They leave an eighth of the allowance, so that a caller at
    /// its limit can still ask to remove some.
    State,
    Request,
    Response,
}

/// Bytes taken from a [`Quota`]. Dropping it gives them back.
#[derive(Debug)]
pub(crate) struct Permit {
    quota: Arc<Quota>,
    purpose: Purpose,
    bytes: usize,
}

impl Quotas {
    pub fn new(per_caller: Limit, total: Limit) -> Arc<Self> {
        Arc::new(Self { per_caller, total, used: 0.into(), by_caller: Mutex::default() })
    }

    pub fn of(self: &Arc<Self>, caller: &SmolStr) -> Arc<Quota> {
        let mut by_caller = self.by_caller.lock();
        by_caller.get(caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            if by_caller.len() == by_caller.capacity() {
                by_caller.retain(|_, quota| quota.strong_count() > 0);
            }
            let quota = Quota::within(self.clone());
            by_caller.insert(caller.clone(), Arc::downgrade(&quota));
            quota
        })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }
}

impl Quota {
    /// One that shares no total with others.
    pub fn new(limit: Limit) -> Arc<Self> {
        Self::within(Quotas::new(limit, Limit { max: usize::MAX, ..limit }))
    }

    fn within(all: Arc<Quotas>) -> Arc<Self> {
        let (used, response_sent, decoding) = Default::default();
        Arc::new(Self { all, used, response_sent, decoding })
    }

    /// A permit for no bytes yet, for what the caller keeps until it removes it.
    pub fn permit(self: &Arc<Self>) -> Permit {
        Permit { quota: self.clone(), purpose: Purpose::State, bytes: 0 }
    }

    /// A permit for no bytes yet, for a request that is being received, checked or answered.
    pub fn request_permit(self: &Arc<Self>) -> Permit {
        Permit { quota: self.clone(), purpose: Purpose::Request, bytes: 0 }
    }

    /// Charges a message until it is written. This cannot fail, as a message's size is known only
    /// once it is made: wait for [`Quota::room_for_response`] before making one.
    fn response_permit(self: &Arc<Self>, bytes: usize) -> Permit {
        let mut permit = Permit { quota: self.clone(), purpose: Purpose::Response, bytes: 0 };
        permit.add(bytes);
        permit
    }

    /// The message, which holds a [`Quota::response_permit`] and `guard` until the connection drops it.
    pub fn charge_until_sent(
        self: &Arc<Self>,
        message: Bytes,
        guard: impl Send + 'static,
    ) -> Bytes {
        struct Unsent<T> {
            message: Bytes,
            _held: (Permit, T),
        }

        impl<T> AsRef<[u8]> for Unsent<T> {
            fn as_ref(&self) -> &[u8] {
                &self.message
            }
        }

        Bytes::from_owner(Unsent { _held: (self.response_permit(message.len()), guard), message })
    }

    /// Whether the caller has so many unread messages that its streams must wait.
    pub fn is_backed_up(&self) -> bool {
        let allowance = self.allowance();
        self.used_for(Purpose::Response) > allowance / 8 && self.used() > allowance / 4 * 3
    }

    pub async fn room_for_response(self: Arc<Self>) {
        while self.is_backed_up() {
            // Room also appears when other callers release theirs, which wakes nobody here.
            timeout(RECHECK, self.response_sent.notified()).await.ok();
        }
        // Each waiter wakes the next, so that one sent message does not wake thousands at once.
        self.response_sent.notify_one();
    }

    /// How many more bytes the caller may take.
    pub fn available(&self) -> usize {
        self.allowance().saturating_sub(self.used())
    }

    fn used_for(&self, purpose: Purpose) -> usize {
        self.used[purpose as usize].load(Relaxed)
    }

    fn used(&self) -> usize {
        self.used.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    fn allowance(&self) -> usize {
        let others = self.all.used().saturating_sub(self.used());
        (self.all.total.max.saturating_sub(others) / 4 * 3).min(self.all.per_caller.max)
    }
}

impl Permit {
    pub fn quota(&self) -> &Arc<Quota> {
        &self.quota
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes more bytes, or none if that would exceed the quota.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Error> {
        // Adding first keeps two threads from both taking the last bytes.
        self.add(bytes);
        self.check().inspect_err(|_| self.shrink(bytes))
    }

    pub fn shrink(&mut self, bytes: usize) {
        let bytes = bytes.min(self.bytes);
        self.quota.used[self.purpose as usize].fetch_sub(bytes, Relaxed);
        self.quota.all.used.fetch_sub(bytes, Relaxed);
        self.bytes -= bytes;
    }

    fn add(&mut self, bytes: usize) {
        self.quota.all.used.fetch_add(bytes, Relaxed);
        self.quota.used[self.purpose as usize].fetch_add(bytes, Relaxed);
        self.bytes += bytes;
    }

    fn check(&self) -> Result<(), Error> {
        let (quota, Quotas { per_caller, total, .. }) = (&self.quota, &*self.quota.all);
        // The allowance that this would need even if no other message were under way.
        let needed = match self.purpose {
            Purpose::State => quota.used_for(Purpose::State) / 7 * 8,
            Purpose::Request | Purpose::Response => self.bytes + quota.used_for(Purpose::State),
        };
        // Other callers can shrink the allowance below what this one already holds.
        let is_small_request = |allowance: usize| {
            self.purpose == Purpose::Request
                && quota.used_for(Purpose::Request) <= allowance / 8
                && quota.all.used() <= total.max
        };
        let (limit, subject) = match quota.allowance() {
            allowance if is_small_request(allowance) => return Ok(()),
            allowance if needed.max(quota.used()) <= allowance => return Ok(()),
            allowance if allowance == per_caller.max => (per_caller, "the caller".into()),
            allowance => (total, format!("the caller, whose share is now {allowance} bytes,")),
        };
        let can_never_fit = needed > per_caller.max.min(total.max / 4 * 3);
        Err(if can_never_fit { limit.exceeded(&subject) } else { limit.exhausted(&subject) })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.shrink(self.bytes);
        if self.purpose == Purpose::Response {
            self.quota.response_sent.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn quotas(per_caller: usize, total: usize) -> Arc<Quotas> {
        let limit = |max, field| Limit { max, unit: "bytes", field };
        Quotas::new(limit(per_caller, "caller"), limit(total, "total"))
    }

    fn fill(mut permit: Permit) -> Permit {
        while permit.grow(100).is_ok() {}
        permit
    }

    #[test]
    fn each_greedy_caller_leaves_a_quarter_for_the_next() {
        let all = quotas(usize::MAX, 6400);
        let mut permits = ["a", "b", "c"].map(|name| fill(all.of(&name.into()).request_permit()));
        assert_eq!(permits.each_ref().map(Permit::bytes), [4800, 1200, 300]);
        let error = permits[2].grow(100).unwrap_err();
        assert!(error.message.contains("--max-total") && error.retry_after.is_some());
        drop(permits);
        assert_eq!(all.used(), 0);
    }

    #[test]
    fn a_caller_at_its_limit_can_still_send_a_request() {
        let quota = quotas(8000, usize::MAX).of(&"a".into());
        let (mut state, mut request) = (fill(quota.permit()), fill(quota.request_permit()));
        assert_eq!((state.bytes(), request.bytes()), (7000, 1000));
        assert!(state.grow(100).unwrap_err().retry_after.is_none());
        // Only a request that waits for another one is worth retrying.
        assert!(request.grow(100).unwrap_err().retry_after.is_none());
        assert!(quota.request_permit().grow(100).unwrap_err().retry_after.is_some());
    }

    #[test]
    fn a_caller_whose_allowance_others_have_shrunk_can_still_send_a_request() {
        let all = quotas(usize::MAX, 64_000);
        let _held = ["a", "b"].map(|name| fill(all.of(&name.into()).permit()));
        let squeezed = all.of(&"a".into());
        assert_eq!(squeezed.available(), 0);
        assert_eq!(squeezed.request_permit().grow(1000), Ok(()));
    }

    #[tokio::test]
    async fn unread_responses_hold_up_only_their_own_caller() {
        let all = quotas(8000, usize::MAX);
        let unread = all.of(&"a".into()).response_permit(7000);
        let mut rooms =
            ["a", "a", "b"].map(|name| all.of(&name.into()).room_for_response().boxed());
        assert_eq!(rooms.each_mut().map(|room| room.now_or_never()), [None, None, Some(())]);
        drop(unread);
        assert!(rooms[..2].iter_mut().all(|room| room.now_or_never().is_some()));
    }
}
