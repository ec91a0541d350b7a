//! What Track and ReplaceWatches requests have in common: a mode, items, and an acknowledgement.

use crate::{
    error::{Error, Reason},
    query::RawQuery,
};

/// With `MAX_DETAIL_BYTES`, this keeps an acknowledgement that rejects everything under 4 MiB.
const MAX_ITEMS: usize = 120_000;
const MAX_DETAIL_BYTES: usize = 512 * 1024;
/// The limit on ids, and on each field of an observer.
pub(super) const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Replace,
    Add,
    Remove,
}

/// A failure here ends the stream, as an acknowledgement of that many items might not fit a message.
pub(super) fn check_item_count(items: usize) -> Result<(), Error> {
    let message = || format!("a request lists at most {MAX_ITEMS} items; send several");
    (items <= MAX_ITEMS).then_some(()).ok_or_else(|| Error::new(Reason::LimitExceeded, message()))
}

pub(crate) struct Ack {
    pub request_id: u32,
    pub rejections: Vec<Rejection>,
    detail_bytes: usize,
}

/// Once an acknowledgement is large, further ones have only an index and a reason.
pub(crate) struct Rejection {
    pub index: u32,
    pub reason: Reason,
    pub message: String,
    /// The item's id and query.
    pub item: Option<Box<(String, Option<RawQuery>)>>,
}

impl Ack {
    pub fn new(request_id: u32) -> Self {
        Self { request_id, rejections: Vec::new(), detail_bytes: 0 }
    }

    pub fn reject(&mut self, index: usize, id: String, query: Option<RawQuery>, error: Error) {
        let mut fits = |bytes: usize| {
            let fits = self.detail_bytes + bytes <= MAX_DETAIL_BYTES;
            self.detail_bytes += if fits { bytes } else { 0 };
            fits
        };
        let Error { reason, message, .. } = error;
        let message = if fits(message.len() + 4) { message } else { String::new() };
        let item_bytes = id.len() + query.as_ref().map_or(0, RawQuery::size) + 64;
        let item = fits(item_bytes).then(|| Box::new((id, query)));
        self.rejections.push(Rejection { index: index as u32, reason, message, item });
    }

    /// About what it takes in a message.
    pub(super) fn size(&self) -> usize {
        self.detail_bytes + 32 * (1 + self.rejections.len())
    }
}
