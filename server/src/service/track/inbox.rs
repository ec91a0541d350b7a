//! The references of one stream that should be polled.

use indexmap::IndexSet;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::table::Id;
use crate::cache::Wake;

/// It holds each id once, so it is bounded by the number of references.
#[derive(Default)]
pub(super) struct Inbox {
    woken: Mutex<IndexSet<Id>>,
    arrived: Notify,
}

impl Inbox {
    /// The ids so far, last first.
    pub fn take(&self) -> Vec<Id> {
        let woken = std::mem::take(&mut *self.woken.lock());
        woken.into_iter().rev().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.woken.lock().is_empty()
    }

    pub async fn arrival(&self) {
        self.arrived.notified().await;
    }
}

impl Wake for Inbox {
    fn wake(&self, token: u32) {
        self.woken.lock().insert(token);
        self.arrived.notify_one();
    }
}
