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

use super::{Call, HEARTBEAT, jobs::Job};
use crate::error::Error;

/// A client that takes this long to read a message is slow, and has its triggers merged.
const SLOW_AFTER: Duration = Duration::from_millis(250);
const MAX_POLLS_PER_MESSAGE: usize = 8;

enum Input {
    Request(Box<CheckedRequest>),
    RetryDue,
    Attempts(Attempts),
    GrantsChanged,
}

struct Tracker {
    call: Arc<Call>,
    requests: BoxStream<'static, Result<CheckedRequest, Error>>,
    /// The lock is shared with a worker thread while the tracker waits for that, and with those
    /// who ask for the gateway's status.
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
            while !self.references.lock().outbox.is_full()
                && let Some(input) = self.input().now_or_never()
            {
                self.handle(input?).await?;
            }
            // The references that one change matches are woken one by one, and share a trigger only
            // if they are polled for the same message.
            for _ in 0..MAX_POLLS_PER_MESSAGE {
                self.poll_references().await?;
                let is_done = self.woken.is_empty() && self.inbox.is_empty();
                if is_done || self.references.lock().outbox.is_full() {
                    break;
                }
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
                let input = tokio::select! {
                    input = self.input() => input?,
                    () = inbox.arrival() => continue,
                    () = sleep_until(expiry.min(heartbeat)) => continue,
                };
                self.handle(input).await?;
            }
        }
    }

    /// Cancel-safe.
    async fn input(&mut self) -> Result<Input, Error> {
        let (retry, discovery) = (self.references.lock().retry(), &self.call.gateway.discovery);
        let is_attaching = self.attaching.is_some();
        let attached = OptionFuture::from(self.attaching.as_mut());
        let grants_changed = OptionFuture::from(self.grant_changes.as_mut().map(|c| c.changed()));
        Ok(tokio::select! {
            Some(request) = self.requests.next() => Input::Request(Box::new(request?)),
            () = retry.due(discovery), if !is_attaching => Input::RetryDue,
            Some(attempts) = attached => Input::Attempts(attempts),
            Some(Ok(())) = grants_changed => Input::GrantsChanged,
            else => std::future::pending().await,
        })
    }

    /// Any input can concern all of the references, so each is handled on a worker thread.
    async fn handle(&mut self, input: Input) -> Result<(), Error> {
        match input {
            Input::Request(request) => self.on_worker(|it| it.apply(*request)).finished().await?,
            Input::GrantsChanged => self.on_worker(|it| it.wake_all()).finished().await?,
            Input::RetryDue => {
                let detached = self.on_worker(References::take_detached).finished().await?;
                self.attaching = Some(request::attach(self.call.clone(), detached).boxed());
            }
            Input::Attempts(attempts) => {
                self.attaching = None;
                self.on_worker(|it| it.finish_attaching(attempts)).finished().await??;
            }
        }
        Ok(())
    }

    async fn poll_references(&mut self) -> Result<(), Error> {
        if self.woken.is_empty() {
            self.woken = self.inbox.take();
        }
        if self.references.lock().can_poll_inline(&self.woken) {
            self.references.lock().poll_some(&mut self.woken, self.merging)?;
            tokio::task::consume_budget().await;
        } else {
            let (mut ids, merge) = (std::mem::take(&mut self.woken), self.merging);
            let poll = move |it: &mut References| it.poll_some(&mut ids, merge).map(|()| ids);
            self.woken = self.on_worker(poll).finished().await??;
        }
        self.merging &= !self.woken.is_empty() || !self.inbox.is_empty();
        Ok(())
    }

    fn on_worker<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut References) -> T + Send + 'static,
    ) -> Job<T> {
        let references = self.references.clone();
        self.call.spawn(move || job(&mut references.lock()))
    }
}
