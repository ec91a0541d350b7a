//! The body of a watch.

use std::{pin::Pin, time::Duration};

use futures::{FutureExt, Stream, stream};
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::{encode::Encoder, request::WatchOptions, response::Chunk};
use crate::{
    cache::{Batch, Event},
    service::{Ended, Reader},
};

// The apiserver's own.
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);
const DEFAULT_TIMEOUT_SECONDS: std::ops::Range<u64> = 1800..3600;

/// It ends between two events once `ending` is cancelled.
pub(super) fn chunks(
    reader: Reader,
    options: WatchOptions,
    ending: CancellationToken,
) -> impl Stream<Item = Chunk> {
    let now = Instant::now();
    let ends_at = now
        + options
            .timeout
            .unwrap_or_else(|| Duration::from_secs(fastrand::u64(DEFAULT_TIMEOUT_SECONDS)));
    let watch = Watch {
        encoder: Encoder::of(&reader),
        reader,
        options,
        timer: Box::pin(sleep_until(ends_at.min(now + BOOKMARK_INTERVAL))),
        ends_at,
        ending: Box::pin(ending.cancelled_owned()),
        has_ended: false,
    };
    stream::unfold(Box::new(watch), |mut watch| async {
        if watch.has_ended { None } else { Some((watch.next().await, watch)) }
    })
}

struct Watch {
    reader: Reader,
    encoder: Encoder,
    options: WatchOptions,
    /// For the next bookmark, or the end.
    timer: Pin<Box<Sleep>>,
    ends_at: Instant,
    ending: Pin<Box<WaitForCancellationFutureOwned>>,
    has_ended: bool,
}

impl Watch {
    async fn next(&mut self) -> Chunk {
        let is_last = tokio::select! {
            biased;
            () = &mut self.ending => true,
            () = &mut self.timer => self.timer.deadline() >= self.ends_at,
            batch = self.reader.next() => return self.encode(batch),
        };
        self.timer.as_mut().reset(self.ends_at.min(Instant::now() + BOOKMARK_INTERVAL));
        // Polling once more moves the version past the changes that did not match.
        let mut out =
            self.reader.next().now_or_never().map_or(Some(Vec::new()), |it| self.encode(it))?;
        match self.reader.interrupted() {
            _ if self.has_ended => {}
            Ended::Resumable if self.options.allows_bookmarks => {
                self.encoder.bookmark(self.reader.version(), false, &mut out)
            }
            Ended::Expired if is_last => self.encoder.expired(self.reader.version(), &mut out),
            _ => {}
        }
        self.has_ended |= is_last;
        Some(out)
    }

    fn encode(&mut self, batch: Result<Batch, Ended>) -> Chunk {
        self.has_ended = batch.is_err();
        let (encoder, mut out) =
            (&self.encoder, Vec::with_capacity(batch.as_ref().map_or(0, Batch::size)));
        if let Err(Ended::Expired) = batch {
            encoder.expired(self.reader.version(), &mut out);
        }
        for event in batch.iter().flat_map(|batch| &batch.events) {
            match event {
                Event::Added(object) => encoder.event("ADDED", object, &mut out)?,
                Event::Modified(object) => encoder.event("MODIFIED", object, &mut out)?,
                Event::Deleted(object, _) => encoder.event("DELETED", object, &mut out)?,
                Event::Synced(version) if self.options.marks_initial_events_end => {
                    encoder.bookmark(version, true, &mut out)
                }
                _ => {}
            }
        }
        Some(out)
    }
}
