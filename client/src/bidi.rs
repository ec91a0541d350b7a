//! A bidirectional stream that reconnects, for Track and ReplaceWatches.
//!
//! The gateway answers each request with an Ack, and a [`Handler`] holds the acknowledged state.
//! After a reconnect the stream sends that state again, then the requests that had no Ack. A
//! handler that retries refusals keeps refused items in that state, and they are sent with backoff.
//!
//! Lock order: `Shared::handler`, then `Shared::reader`, `Shared::lost` or `Shared::ended`.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, OwnedRwLockWriteGuard, mpsc, oneshot},
    time::{Instant, sleep, sleep_until},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};
use watchgate_proto::v1 as pb;

use crate::{Client, Error, Reason, health::Probe, retry::Retry, transport::Stub};

/// Callers wait once this many requests are unanswered.
const MAX_IN_FLIGHT: usize = 1024;
/// Under the gateway's limit of 4 MiB.
pub(crate) const MAX_REQUEST_BYTES: usize = 2 << 20;
/// Counting an item as at least this keeps a request under the limit of 120,000 items too.
pub(crate) const MIN_ITEM_BYTES: usize = 18;

/// The items of a request that the gateway rejected, by their position in it.
pub(crate) type Rejections = Vec<(usize, Error)>;

/// How many unread events a handler holds, which decides whether the stream is read.
#[derive(PartialEq, Eq)]
pub(crate) enum Backlog {
    /// The stream is read.
    Short,
    /// The stream is read only while a caller waits for an Ack. That caller may be the task that
    /// reads the events, so not reading would deadlock.
    Long,
    /// Waiting callers get an error, and the stream is not read.
    Full,
}

/// The client-side state of a Track or ReplaceWatches stream. It does no I/O.
pub(crate) trait Handler: Send + 'static {
    type Request: Clone + Send + 'static;
    type Response: Send + 'static;
    type Event;

    fn call(
        stub: Stub,
        request: Request<ReceiverStream<Self::Request>>,
    ) -> impl Future<Output = Result<Response<Streaming<Self::Response>>, Status>> + Send;

    /// The requests that register the acknowledged state again after a reconnect.
    fn restore(&mut self) -> Vec<Self::Request>;
    fn receive(&mut self, response: Self::Response, in_flight: &mut InFlight<Self::Request>);
    /// Leaves the fingerprints out of the next `restore`. Returns whether the last had any.
    fn drop_held(&mut self) -> bool {
        false
    }
    fn disconnected<'a>(
        &mut self,
        error: &Error,
        unanswered: impl Iterator<Item = &'a Self::Request>,
    );
    /// The request's caller got an error and its lock was released, but it will still apply.
    fn abandoned(&mut self, _request: &Self::Request) {}
    fn failed(&mut self, error: &Error);
    fn next_event(&mut self) -> Option<Self::Event>;
    fn backlog(&self) -> Backlog;

    fn retries_refusals(&self) -> bool;
    /// The error of one of the refused items, if there are any.
    fn refusal(&self) -> Option<&Error>;
    /// The requests that register the refused items again.
    fn retry_refused(&mut self) -> Vec<Self::Request>;
    /// An error if an item is refused or not live.
    fn health(&self) -> Result<(), Error>;
}

struct Command<R> {
    request: R,
    caller: Caller,
    /// Held until the Ack, even if the caller gives up.
    lock: Option<OwnedRwLockWriteGuard<()>>,
}

impl<R> Command<R> {
    fn restoring(request: R) -> Self {
        Self { request, caller: Caller::Restore, lock: None }
    }
}

enum Caller {
    Restore,
    Waiting(oneshot::Sender<Result<Rejections, Error>>),
    Gone,
}

/// Requests without an Ack yet, oldest first.
pub(crate) struct InFlight<R> {
    commands: VecDeque<Command<R>>,
    /// How many of them have been written to the current connection.
    sent: usize,
}

pub(crate) struct Acknowledged<R> {
    pub request: R,
    pub rejections: Rejections,
    /// The request is from the handler itself and has no caller, so its rejections become events.
    pub restoring: bool,
}

impl<R> InFlight<R> {
    pub fn acknowledge(&mut self, ack: pb::Ack) -> Option<Acknowledged<R>> {
        self.sent = self.sent.checked_sub(1)?;
        let Command { request, caller, .. } = self.commands.pop_front()?;
        let rejections: Rejections = ack
            .rejections
            .into_iter()
            .map(|r| (r.index as usize, Error::named(&r.reason, r.message)))
            .collect();
        let restoring = matches!(caller, Caller::Restore);
        if let Caller::Waiting(caller) = caller {
            caller.send(Ok(rejections.clone())).ok();
        }
        Some(Acknowledged { request, rejections, restoring })
    }

    fn is_restoring(&self) -> bool {
        matches!(self.commands.front(), Some(Command { caller: Caller::Restore, .. }))
    }

    fn next_unsent(&mut self) -> R
    where
        R: Clone,
    {
        self.sent += 1;
        self.commands[self.sent - 1].request.clone()
    }

    fn fail_callers(&mut self, error: &Error, mut abandoned: impl FnMut(&R)) {
        for command in self.commands.iter_mut().filter(|c| matches!(c.caller, Caller::Waiting(_))) {
            if let Caller::Waiting(caller) = std::mem::replace(&mut command.caller, Caller::Gone) {
                abandoned(&command.request);
                caller.send(Err(error.clone())).ok();
                command.lock = None;
            }
        }
    }
}

struct Shared<H> {
    handler: Mutex<H>,
    reader: Mutex<Reader>,
    event_taken: Notify,
    /// Why the stream is not connected, if it is not.
    lost: Mutex<Option<Error>>,
    ended: Mutex<Option<Error>>,
}

impl<H: Handler> Probe for Shared<H> {
    fn health(&self) -> Result<(), Error> {
        let lost = self.lost.lock().clone();
        lost.map_or_else(|| self.handler.lock().health(), Err)
    }
}

enum Reader {
    Busy,
    Waiting(Waker),
    Gone,
}

impl<H: Handler> Shared<H> {
    fn receive(&self, response: H::Response, in_flight: &mut InFlight<H::Request>) {
        self.update(|handler| handler.receive(response, in_flight));
    }

    /// Changes the handler, and wakes the reader of its events.
    fn update(&self, change: impl FnOnce(&mut H)) {
        let mut handler = self.handler.lock();
        change(&mut handler);
        let mut reader = self.reader.lock();
        match std::mem::replace(&mut *reader, Reader::Busy) {
            Reader::Busy => {}
            Reader::Waiting(waker) => waker.wake(),
            Reader::Gone => {
                *reader = Reader::Gone;
                while handler.next_event().is_some() {}
            }
        }
    }
}

/// Dropping it cancels the call.
pub(crate) struct BidiStream<H: Handler> {
    shared: Arc<Shared<H>>,
    commands: mpsc::Sender<Command<H::Request>>,
    _task: AbortOnDropHandle<()>,
}

impl<H: Handler> BidiStream<H> {
    pub fn start(client: Client, handler: H) -> Self {
        let shared = Arc::new(Shared {
            handler: Mutex::new(handler),
            reader: Mutex::new(Reader::Busy),
            event_taken: Notify::new(),
            lost: Mutex::new(Some(Error::new(Reason::Disconnected, "not connected yet"))),
            ended: Mutex::new(None),
        });
        let (commands, receiver) = mpsc::channel(MAX_IN_FLIGHT);
        let in_flight = InFlight { commands: VecDeque::new(), sent: 0 };
        let task = StreamTask { shared: shared.clone(), commands: receiver, in_flight };
        Self { shared, commands, _task: AbortOnDropHandle::new(tokio::spawn(task.run(client))) }
    }

    pub fn count_in_health(&self, client: &Client) {
        client.probes.add(&self.shared);
    }

    pub fn handler(&self) -> MutexGuard<'_, H> {
        self.shared.handler.lock()
    }

    /// Waits for the Ack, across reconnects. A request that was queued applies even if this is dropped.
    pub async fn request(
        &self,
        request: H::Request,
        lock: Option<OwnedRwLockWriteGuard<()>>,
    ) -> Result<Rejections, Error> {
        let (caller, answer) = oneshot::channel();
        self.commands.send(Command { request, caller: Caller::Waiting(caller), lock }).await.ok();
        answer.await.unwrap_or_else(|_| {
            Err(self
                .shared
                .ended
                .lock()
                .clone()
                .unwrap_or_else(|| Error::new(Reason::Other, "the stream stopped")))
        })
    }

    pub fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Option<H::Event>> {
        let mut handler = self.handler();
        if let Some(event) = handler.next_event() {
            self.shared.event_taken.notify_one();
            return Poll::Ready(Some(event));
        }
        if self.shared.ended.lock().is_some() {
            return Poll::Ready(None);
        }
        *self.shared.reader.lock() = Reader::Waiting(cx.waker().clone());
        Poll::Pending
    }

    /// Nobody will read the events, so they must not pile up.
    pub fn discard_events(&self) {
        *self.shared.reader.lock() = Reader::Gone;
        self.shared.update(|_| ());
        self.shared.event_taken.notify_one();
    }
}

struct StreamTask<H: Handler> {
    shared: Arc<Shared<H>>,
    commands: mpsc::Receiver<Command<H::Request>>,
    in_flight: InFlight<H::Request>,
}

impl<H: Handler> StreamTask<H> {
    async fn run(mut self, client: Client) {
        let mut retry = Retry::new();
        loop {
            let Err(error) = self.run_connection(&client).await;
            let error = error.retry_without_held(|| self.shared.handler.lock().drop_held());
            *self.shared.lost.lock() = Some(error.clone());
            let retries_refusals = self.shared.handler.lock().retries_refusals();
            let Some(delay) = retry.reconnect_delay(&error, retries_refusals) else {
                return self.shared.update(|handler| {
                    handler.failed(&error);
                    *self.shared.ended.lock() = Some(error);
                });
            };
            tracing::debug!(%error, ?delay, "reconnecting a stream");
            while self.in_flight.commands.len() < MAX_IN_FLIGHT
                && let Ok(command) = self.commands.try_recv()
            {
                self.in_flight.commands.push_back(command);
            }
            let unanswered = self.in_flight.commands.iter().map(|command| &command.request);
            self.shared.update(|handler| handler.disconnected(&error, unanswered));
            sleep(delay).await;
        }
    }

    async fn run_connection(&mut self, client: &Client) -> Result<Infallible, Error> {
        let (wire, requests) = mpsc::channel(16);
        let mut responses = client.transport.open(ReceiverStream::new(requests), H::call).await?;

        let Self { shared, commands, in_flight } = self;
        in_flight.sent = 0;
        in_flight.commands.retain(|command| !matches!(command.caller, Caller::Restore));
        shared.update(|handler| {
            for request in handler.restore().into_iter().rev() {
                in_flight.commands.push_front(Command::restoring(request));
            }
        });
        *shared.lost.lock() = None;
        let mut refusals = Refusals { retry: Retry::new(), at: None };
        loop {
            let backlog = shared.handler.lock().backlog();
            if !in_flight.is_restoring() {
                refusals.schedule(shared.handler.lock().refusal());
            }
            // A retry sent behind an unanswered removal would bring the removed item back.
            if refusals.is_due() && in_flight.commands.is_empty() {
                refusals.at = None;
                shared.update(|handler| {
                    let requests = handler.retry_refused();
                    in_flight.commands.extend(requests.into_iter().map(Command::restoring));
                });
            }
            if backlog == Backlog::Full {
                let message =
                    "the request will apply, but only after its stream's unread events are read";
                in_flight.fail_callers(&Error::new(Reason::LimitExceeded, message), |request| {
                    shared.handler.lock().abandoned(request)
                });
            }
            let awaited = matches!(
                in_flight.commands.back(),
                Some(Command { caller: Caller::Waiting(_), .. })
            );
            let may_read = backlog == Backlog::Short || awaited;
            let has_unsent = in_flight.sent < in_flight.commands.len();
            // New requests wait for a due retry, so that a busy stream does not put it off forever.
            let draining = refusals.is_due() && !in_flight.commands.is_empty();
            let has_room = in_flight.commands.len() < MAX_IN_FLIGHT && !(draining && may_read);
            let retry_at = refusals.at.filter(|_| !draining);
            tokio::select! {
                Ok(permit) = wire.reserve(), if has_unsent => permit.send(in_flight.next_unsent()),
                Some(command) = commands.recv(), if has_room => in_flight.commands.push_back(command),
                response = responses.next(), if may_read => shared.receive(response?, in_flight),
                () = shared.event_taken.notified(), if !may_read => {}
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {}
            }
        }
    }
}

/// When to send a stream's refused items again. They share one backoff.
struct Refusals {
    retry: Retry,
    at: Option<Instant>,
}

impl Refusals {
    fn schedule(&mut self, refusal: Option<&Error>) {
        match refusal {
            Some(_) if self.at.is_some() => {}
            Some(error) => self.at = Some(Instant::now() + self.retry.delay_after_refusal(error)),
            None => *self = Self { retry: Retry::new(), at: None },
        }
    }

    fn is_due(&self) -> bool {
        self.at.is_some_and(|at| at <= Instant::now())
    }
}
