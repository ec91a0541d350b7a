//! What a gateway is doing, for `AdminService` and the metrics. Streams leave what can be asked
//! about them in their call's [`Activity`], as a blocked stream cannot answer for itself.

mod demand;
mod references;
mod summary;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use prost::Message;
pub(crate) use references::list_references;
use slab::Slab;
pub(crate) use summary::get_status;
use watchgate_proto::v1 as pb;

use super::{Call, track::References};
use crate::{
    cache::{Condition, Selection, SharedCache, SlotId},
    convert,
    error::{Error, Reason},
    kinds::{Resource, Spelling},
};

#[derive(Default)]
pub(super) struct Activity {
    pub registrar: Option<Box<str>>,
    pub feeds: Slab<FeedActivity>,
    pub references: Weak<Mutex<References>>,
}

#[derive(Clone)]
pub(super) struct FeedActivity {
    pub entry: Option<Arc<str>>,
    pub kind: Spelling,
    /// `None` while it waits for its kind or for a review.
    pub place: Option<Place>,
}

#[derive(Clone)]
pub(super) struct Place {
    pub resource: Arc<Resource>,
    pub selection: Arc<Selection>,
    pub cache: SharedCache,
    pub slot: SlotId,
}

impl FeedActivity {
    fn lag(&self) -> u64 {
        self.place.as_ref().map_or(0, |place| place.cache.lock().lag(place.slot))
    }
}

/// What is left of one message.
struct Room {
    bytes: usize,
    ran_out: bool,
}

impl Room {
    fn new() -> Self {
        Self { bytes: 3 << 20, ran_out: false }
    }

    fn take<M: Message>(&mut self, rows: impl IntoIterator<Item = M>) -> Vec<M> {
        let fits = |row: &M| {
            self.bytes = self.bytes.saturating_sub(row.encoded_len() + 8);
            self.ran_out |= self.bytes == 0;
            self.bytes > 0
        };
        rows.into_iter().take_while(fits).collect()
    }
}

fn stream(call: &Call) -> pb::StreamStatus {
    pb::StreamStatus {
        rpc: call.rpc.as_str().into(),
        user: call.user.to_string(),
        peer: call.peer.address.map(|address| address.to_string()).unwrap_or_default(),
        age: duration(call.opened_at.elapsed()),
    }
}

fn condition(condition: Option<&Condition>) -> pb::Condition {
    let loading = || pb::Condition {
        state: pb::State::Pending.into(),
        reason: String::new(),
        message: "loading".into(),
    };
    condition.map_or_else(loading, convert::condition)
}

fn duration(duration: Duration) -> Option<prost_types::Duration> {
    duration.try_into().ok()
}

/// Going through every stream takes too long for a thread that serves them.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|_| Error::new(Reason::Draining, "the gateway stopped before it could answer"))
}
