//! What Track and ReplaceWatches requests have in common: a mode, items, and an acknowledgement.

use std::{collections::HashMap, time::Duration};

use futures::{Stream, stream};
use tokio::time::Instant;

use crate::{
    error::{Error, Reason},
    query::RawQuery,
    quota::Permit,
};

/// With `MAX_DETAIL_BYTES`, this keeps an acknowledgement that rejects everything under 4 MiB.
const MAX_ITEMS: usize = 120_000;
pub(super) const MAX_DETAIL_BYTES: usize = 512 * 1024;
/// The limit on ids, and on each field of an observer.
pub(super) const MAX_KEY_BYTES: usize = 1024;
/// About what an item takes between its check and its acknowledgement, apart from its query.
const BYTES_PER_ITEM: usize = 128;
/// How long items are checked before other streams get a turn.
const TIME_SLICE: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Replace,
    Add,
    Remove,
}

/// A failure here ends the stream, as an acknowledgement of that many items might not fit a message.
pub(crate) fn check_item_count(items: usize) -> Result<(), Error> {
    let message = || format!("a request lists at most {MAX_ITEMS} items; send several");
    (items <= MAX_ITEMS).then_some(()).ok_or_else(|| Error::new(Reason::LimitExceeded, message()))
}

/// A request's items. They stay encoded, and each is decoded when it is used.
pub(crate) struct Items<T> {
    len: usize,
    decode: Box<dyn Fn(usize) -> Result<T, Error> + Send + Sync>,
    permit: Permit,
}

impl<T> Items<T> {
    /// `permit` covers what `decode` holds.
    pub fn new(
        len: usize,
        permit: Permit,
        decode: impl Fn(usize) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Self {
        Self { len, decode: Box::new(decode), permit }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Each with its index. It yields to other tasks whenever its consumer has used a time slice.
    pub fn stream(&self) -> impl Stream<Item = Result<(usize, T), Error>> {
        stream::unfold(
            (0..self.len, Instant::now()),
            move |(mut indices, mut resumed)| async move {
                let index = indices.next()?;
                if resumed.elapsed() >= TIME_SLICE {
                    tokio::task::yield_now().await;
                    resumed = Instant::now();
                }
                Some(((self.decode)(index).map(|item| (index, item)), (indices, resumed)))
            },
        )
    }

    /// Pays for checking the items, and returns an empty acknowledgement. One permit covers the
    /// whole request, so that the quota can tell whether it could ever fit.
    pub(super) fn ack(&mut self, request_id: u32) -> Result<Ack, Error> {
        self.permit.grow(self.len * BYTES_PER_ITEM)?;
        Ok(Ack::new(request_id, self.permit.quota().request_permit()))
    }
}

pub(crate) struct Ack {
    pub request_id: u32,
    /// Each with the index of its item.
    pub rejections: Vec<(u32, Reason)>,
    /// By index. Once an acknowledgement is large, further rejections have none.
    pub details: HashMap<u32, Detail>,
    detail_bytes: usize,
    permit: Permit,
}

#[derive(Clone, Default)]
pub(crate) struct Detail {
    pub message: String,
    /// The item's id and query.
    pub item: Option<Box<(String, Option<RawQuery>)>>,
}

impl Ack {
    pub fn new(request_id: u32, permit: Permit) -> Self {
        let (rejections, details) = Default::default();
        Self { request_id, rejections, details, detail_bytes: 0, permit }
    }

    pub fn reject(&mut self, index: usize, id: String, query: Option<RawQuery>, error: Error) {
        self.rejections.push((index as u32, error.reason));
        if error.message.is_empty() || !self.reserve(error.message.len() + size_of::<Detail>()) {
            return;
        }
        let query_bytes =
            query.as_ref().map_or(0, |query| query.size() + size_of_val(&*query.fields));
        let item_bytes = id.len() + query_bytes + size_of::<RawQuery>();
        let item = self.reserve(item_bytes).then(|| Box::new((id, query)));
        self.details.insert(index as u32, Detail { message: error.message, item });
    }

    fn reserve(&mut self, bytes: usize) -> bool {
        let fits = self.detail_bytes + bytes <= MAX_DETAIL_BYTES && self.permit.grow(bytes).is_ok();
        self.detail_bytes += if fits { bytes } else { 0 };
        fits
    }

    /// About what it takes in a message.
    pub fn size(&self) -> usize {
        self.detail_bytes + 32 * (1 + self.rejections.len())
    }
}
