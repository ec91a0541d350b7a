//! Track: many small references on one stream, in the same informers and index as watches.
//!
//! A reference has no task and no queue. A change only puts its id in the [`Inbox`], and it is
//! polled when the client next reads. So all the changes that a slow client missed on one reference
//! can become one trigger.

mod inbox;
mod key;
mod outbox;
mod references;
mod request;
mod table;

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::{BoxFuture, OptionFuture},
    stream::{self, BoxStream},
};
use inbox::Inbox;
pub(crate) use key::{Observer, ReferenceKey};
pub(crate) use outbox::{Cause, TrackEvent};
use parking_lot::Mutex;
pub(crate) use references::ReferenceStatus;
pub(super) use references::References;
pub(crate) use request::TrackRequest;
use request::{Attempts, CheckedRequest};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{Call, HEARTBEAT};
use crate::error::Error;

/// A client that takes this long to read a message is slow, and has its triggers merged.
const SLOW_AFTER: Duration = Duration::from_millis(250);
/// How long references are polled before requests and other streams get a turn.
const TIME_SLICE: Duration = Duration::from_millis(2);

struct Tracker {
    call: Arc<Call>,
    requests: BoxStream<'static, Result<CheckedRequest, Error>>,
    /// The lock is shared only with those who ask for the gateway's status.
    references: Arc<Mutex<References>>,
    attaching: Option<BoxFuture<'static, Attempts>>,
    grant_changes: Option<watch::Receiver<()>>,
    inbox: Arc<Inbox>,
    /// Taken from the inbox, and not polled yet.
    woken: Vec<table::Id>,
    last_sent: Instant,
    /// The client was slow, and has not caught up since.
    merging: bool,
}

/// Each item is one message's events. With none, it is a heartbeat.
pub(crate) fn track(
    call: Arc<Call>,
    requests: impl Stream<Item = Result<TrackRequest, Error>> + Send + 'static,
) -> impl Stream<Item = Result<Vec<TrackEvent>, Error>> + Send {
    let (checker, inbox) = (call.clone(), Arc::<Inbox>::default());
    let requests = requests.and_then(move |request| request::check(checker.clone(), request));
    let references = Arc::new(Mutex::new(References::new(call.clone(), inbox.clone())));
    call.activity.lock().references = Arc::downgrade(&references);
    let tracker = Tracker {
        requests: requests.fuse().boxed(),
        references,
        attaching: None,
        grant_changes: call.grant_changes(),
        inbox,
        woken: Vec::new(),
        last_sent: Instant::now(),
        merging: false,
        call,
    };
    stream::try_unfold(Box::new(tracker), |mut tracker| async move {
        tracker.merging |= tracker.last_sent.elapsed() >= SLOW_AFTER;
        let events = tracker.next().await?;
        tracker.last_sent = Instant::now();
        Ok(Some((events, tracker)))
    })
}

impl Tracker {
    async fn next(&mut self) -> Result<Vec<TrackEvent>, Error> {
        loop {
            // Requests and changes are both handled before every message, so neither starves.
            while !self.is_full() && self.take_input().now_or_never().transpose()?.is_some() {}
            if !self.poll_references()? {
                tokio::task::yield_now().await;
            }
            if let Some(events) = self.references.lock().outbox.take() {
                return Ok(events);
            }
            let (inbox, heartbeat) = (self.inbox.clone(), self.last_sent + HEARTBEAT);
            if heartbeat <= Instant::now() {
                return Ok(Vec::new());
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

    fn is_full(&self) -> bool {
        self.references.lock().outbox.is_full()
    }

    /// Waits for one input, and handles it. Cancel-safe.
    async fn take_input(&mut self) -> Result<(), Error> {
        let (retry, discovery) = (self.references.lock().retry(), &self.call.gateway.discovery);
        let is_attaching = self.attaching.is_some();
        let attached = OptionFuture::from(self.attaching.as_mut());
        let grants_changed = OptionFuture::from(self.grant_changes.as_mut().map(|c| c.changed()));
        tokio::select! {
            Some(request) = self.requests.next() => self.references.lock().apply(request?),
            () = retry.due(discovery), if !is_attaching => self.start_attaching(),
            Some(attempts) = attached => self.finish_attaching(attempts)?,
            Some(Ok(())) = grants_changed => self.references.lock().wake_all(),
            else => std::future::pending().await,
        }
        Ok(())
    }

    fn start_attaching(&mut self) {
        let detached = self.references.lock().take_detached();
        self.attaching = Some(request::attach(self.call.clone(), detached).boxed());
    }

    fn finish_attaching(&mut self, attempts: Attempts) -> Result<(), Error> {
        self.attaching = None;
        self.references.lock().finish_attaching(attempts)
    }

    /// Expires leases and polls woken references until a message is full. Returns false if it used
    /// up its time slice first.
    fn poll_references(&mut self) -> Result<bool, Error> {
        if self.woken.is_empty() {
            self.woken = self.inbox.take();
        }
        let (mut references, deadline) = (self.references.lock(), Instant::now() + TIME_SLICE);
        while !references.outbox.is_full() && Instant::now() < deadline {
            if !references.expire_one() {
                let Some(id) = self.woken.pop() else { break };
                references.poll(id, self.merging)?;
            }
        }
        self.merging &= !self.woken.is_empty() || !self.inbox.is_empty();
        Ok(Instant::now() < deadline)
    }
}
