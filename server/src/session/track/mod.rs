//! Track: many small references on one stream, in the same informers and index as watches.
//!
//! A reference has no task and no queue. A change marks it in the [`Inbox`], and it is looked at
//! only when the client is taking events, which is what merges the triggers of a slow one.

mod inbox;
mod outbox;
mod references;
mod request;
mod table;
mod waiting;

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::{BoxFuture, OptionFuture},
    stream::{self, BoxStream},
};
use inbox::Inbox;
use parking_lot::Mutex;
pub(super) use references::{ReferenceStatus, References};
use request::{Readmitted, Rechecked, Request};
use tokio::time::{Instant, sleep_until};
use watchgate_proto::v1 as pb;

use super::{Call, HEARTBEAT};
use crate::error::Error;

/// A client that takes this long over a message is slow.
const SLOW_AFTER: Duration = Duration::from_millis(250);
const LONGEST_TURN: Duration = Duration::from_millis(20);

struct Tracker {
    call: Arc<Call>,
    requests: BoxStream<'static, Result<Request, Error>>,
    /// Shared only with those who ask for the gateway's status.
    references: Arc<Mutex<References>>,
    readmitting: Option<BoxFuture<'static, Readmitted>>,
    rechecking: Option<BoxFuture<'static, Rechecked>>,
    inbox: Arc<Inbox>,
    /// Taken from the inbox, and not looked at yet.
    woken: Vec<table::Id>,
    last_sent: Instant,
    /// The client was slow, and has not caught up since.
    merging: bool,
}

pub(crate) fn track(
    call: Arc<Call>,
    requests: impl Stream<Item = Result<pb::TrackRequest, Error>> + Send + 'static,
) -> impl Stream<Item = Result<pb::TrackResponse, Error>> + Send {
    let (checker, inbox) = (call.clone(), Arc::<Inbox>::default());
    let tracker = Tracker {
        requests: requests
            .and_then(move |request| request::check(checker.clone(), request))
            .fuse()
            .boxed(),
        references: Arc::new(Mutex::new(References::new(
            call.gateway.clone(),
            call.allowance.nothing(),
            inbox.clone(),
        ))),
        call,
        readmitting: None,
        rechecking: None,
        inbox,
        woken: Vec::new(),
        last_sent: Instant::now(),
        merging: false,
    };
    tracker.call.activity.lock().references = Arc::downgrade(&tracker.references);
    stream::try_unfold(Box::new(tracker), |mut tracker| async move {
        tracker.merging |= tracker.last_sent.elapsed() >= SLOW_AFTER;
        let response = tracker.next().await?;
        tracker.last_sent = Instant::now();
        Ok(Some((response, tracker)))
    })
}

impl Tracker {
    async fn next(&mut self) -> Result<pb::TrackResponse, Error> {
        loop {
            // Each source gets a turn before every message, so that none starves another.
            while !self.is_full() && self.take_input().now_or_never().transpose()?.is_some() {}
            self.references.lock().expire_leases();
            self.yield_after_costly_work().await;
            self.look_at_woken().await?;
            if let Some(response) = self.references.lock().outbox.take() {
                return Ok(response);
            }
            let (inbox, heartbeat) = (self.inbox.clone(), self.last_sent + HEARTBEAT);
            if heartbeat <= Instant::now() {
                return Ok(pb::TrackResponse::default());
            }
            let expiry = self.references.lock().next_expiry().unwrap_or(heartbeat);
            if self.woken.is_empty() {
                tokio::select! {
                    taken = self.take_input() => taken?,
                    () = inbox.arrival() => {}
                    () = sleep_until(expiry.min(heartbeat)) => {}
                }
            }
        }
    }

    async fn yield_after_costly_work(&mut self) {
        if std::mem::take(&mut self.references.lock().should_yield) {
            tokio::task::yield_now().await;
        }
    }

    fn is_full(&self) -> bool {
        self.references.lock().outbox.is_full()
    }

    /// Applies one request, or one step for the references that wait or are due a recheck.
    /// Cancel-safe.
    async fn take_input(&mut self) -> Result<(), Error> {
        let (retry, recheck_at) = {
            let mut references = self.references.lock();
            if self.readmitting.is_none()
                && let Some(keys) = references.take_untried()
            {
                self.readmitting = Some(request::readmit(self.call.clone(), keys).boxed());
            }
            let recheck_at = references.recheck_at.filter(|_| self.rechecking.is_none());
            (references.waiting.until_due(&self.call.gateway.discovery), recheck_at)
        };
        tokio::select! {
            Some(request) = self.requests.next() => self.references.lock().apply(request?),
            Some(results) = OptionFuture::from(self.readmitting.as_mut()) => {
                self.readmitting = None;
                self.references.lock().place(results)?;
            }
            Some(()) = OptionFuture::from(retry) => self.references.lock().waiting.release(),
            Some(()) = OptionFuture::from(recheck_at.map(sleep_until)) => {
                let attached = self.references.lock().begin_recheck();
                self.rechecking = Some(request::recheck(self.call.clone(), attached).boxed());
            }
            Some(results) = OptionFuture::from(self.rechecking.as_mut()) => {
                self.rechecking = None;
                self.references.lock().renew_grants(results)?;
            }
            else => std::future::pending().await,
        }
        Ok(())
    }

    /// Stops after a while, as references that wake and do not fire may never let up.
    async fn look_at_woken(&mut self) -> Result<(), Error> {
        if self.woken.is_empty() {
            self.woken = self.inbox.take();
        }
        let turn_ends = Instant::now() + LONGEST_TURN;
        while !self.is_full()
            && Instant::now() < turn_ends
            && let Some(id) = self.woken.pop()
        {
            self.references.lock().look_at(id, self.merging)?;
            self.yield_after_costly_work().await;
            tokio::task::consume_budget().await;
        }
        self.merging &= !self.woken.is_empty() || !self.inbox.is_empty();
        Ok(())
    }
}
