//! A bidirectional stream of acknowledged requests that outlives its connections.
//!
//! A [`Party`] holds what the gateway has acknowledged, and changes only on an Ack. A new connection
//! first restores that, then repeats the requests that were still unanswered.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, OwnedRwLockWriteGuard, mpsc, oneshot},
    time::sleep,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};
use watchgate_proto::v1 as pb;

use crate::{Client, Error, Reason, retry::Retry, transport::Stub};

/// Callers wait once this many requests are unanswered.
const MOST_IN_FLIGHT: usize = 1024;
/// Under the gateway's limit of 4 MiB.
pub(crate) const MAX_REQUEST_BYTES: usize = 2 << 20;
/// Counting an item as at least this keeps a request under the limit of 120,000 items too.
pub(crate) const SMALLEST_ITEM: usize = 18;

/// The items of a request that the gateway refused, by their position in it.
pub(crate) type Rejections = Vec<(usize, Error)>;

/// How many unread events a party holds.
#[derive(PartialEq, Eq)]
pub(crate) enum Backlog {
    Short,
    /// Read on only to reach an Ack, for which the reader of the events may be waiting.
    Long,
    Full,
}

/// The client's side of Track or ReplaceWatches. It does no I/O.
pub(crate) trait Party: Send + 'static {
    type Request: Clone + Send + 'static;
    type Response: Send + 'static;
    type Event;

    fn call(
        stub: Stub,
        request: Request<ReceiverStream<Self::Request>>,
    ) -> impl Future<Output = Result<Response<Streaming<Self::Response>>, Status>> + Send;

    /// The requests that give a new stream what the last one had.
    fn restore(&mut self) -> Vec<Self::Request>;
    fn receive(&mut self, response: Self::Response, in_flight: &mut InFlight<Self::Request>);
    fn disconnected<'a>(
        &mut self,
        error: &Error,
        unanswered: impl Iterator<Item = &'a Self::Request>,
    );
    /// A request will apply, but its caller and its lock have been let go.
    fn abandoned(&mut self, _request: &Self::Request) {}
    fn failed(&mut self, error: &Error);
    fn next_event(&mut self) -> Option<Self::Event>;
    fn backlog(&self) -> Backlog;
}

struct Command<R> {
    request: R,
    caller: Caller,
    /// Held until the Ack, even if the caller gives up.
    lock: Option<OwnedRwLockWriteGuard<()>>,
}

enum Caller {
    Restore,
    Waiting(oneshot::Sender<Result<Rejections, Error>>),
    Gone,
}

/// Requests without an Ack yet, oldest first.
pub(crate) struct InFlight<R> {
    commands: VecDeque<Command<R>>,
    sent: usize,
}

pub(crate) struct Acknowledged<R> {
    pub request: R,
    pub rejections: Rejections,
    /// No caller hears of its rejections, so they have to become events.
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

struct Shared<P> {
    party: Mutex<P>,
    reader: Mutex<Reader>,
    event_taken: Notify,
    ended: Mutex<Option<Error>>,
}

enum Reader {
    Busy,
    Waiting(Waker),
    Gone,
}

impl<P: Party> Shared<P> {
    fn update(&self, change: impl FnOnce(&mut P)) {
        let mut party = self.party.lock();
        change(&mut party);
        let mut reader = self.reader.lock();
        match std::mem::replace(&mut *reader, Reader::Busy) {
            Reader::Busy => {}
            Reader::Waiting(waker) => waker.wake(),
            Reader::Gone => {
                *reader = Reader::Gone;
                while party.next_event().is_some() {}
            }
        }
    }
}

/// It ends when it is dropped.
pub(crate) struct Conversation<P: Party> {
    shared: Arc<Shared<P>>,
    commands: mpsc::Sender<Command<P::Request>>,
    _task: AbortOnDropHandle<()>,
}

impl<P: Party> Conversation<P> {
    pub fn start(client: Client, party: P) -> Self {
        let shared = Arc::new(Shared {
            party: Mutex::new(party),
            reader: Mutex::new(Reader::Busy),
            event_taken: Notify::new(),
            ended: Mutex::new(None),
        });
        let (commands, receiver) = mpsc::channel(MOST_IN_FLIGHT);
        let in_flight = InFlight { commands: VecDeque::new(), sent: 0 };
        let pump = Pump { shared: shared.clone(), commands: receiver, in_flight };
        Self { shared, commands, _task: AbortOnDropHandle::new(tokio::spawn(pump.run(client))) }
    }

    pub fn party(&self) -> MutexGuard<'_, P> {
        self.shared.party.lock()
    }

    /// Waits for the Ack, across reconnects. A request that was queued applies even if this is dropped.
    pub async fn request(
        &self,
        request: P::Request,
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

    pub fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Option<P::Event>> {
        let mut party = self.party();
        if let Some(event) = party.next_event() {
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

struct Pump<P: Party> {
    shared: Arc<Shared<P>>,
    commands: mpsc::Receiver<Command<P::Request>>,
    in_flight: InFlight<P::Request>,
}

impl<P: Party> Pump<P> {
    async fn run(mut self, client: Client) {
        let mut retry = Retry::new();
        loop {
            let Err(error) = self.converse(&client).await;
            let Some(delay) = retry.delay_after(&error) else {
                return self.shared.update(|party| {
                    party.failed(&error);
                    *self.shared.ended.lock() = Some(error);
                });
            };
            tracing::debug!(%error, ?delay, "reconnecting a stream");
            while self.in_flight.commands.len() < MOST_IN_FLIGHT
                && let Ok(command) = self.commands.try_recv()
            {
                self.in_flight.commands.push_back(command);
            }
            let unanswered = self.in_flight.commands.iter().map(|command| &command.request);
            self.shared.update(|party| party.disconnected(&error, unanswered));
            sleep(delay).await;
        }
    }

    async fn converse(&mut self, client: &Client) -> Result<Infallible, Error> {
        let (wire, requests) = mpsc::channel(16);
        let mut responses = client.transport.open(ReceiverStream::new(requests), P::call).await?;

        let Self { shared, commands, in_flight } = self;
        in_flight.sent = 0;
        in_flight.commands.retain(|command| !matches!(command.caller, Caller::Restore));
        shared.update(|party| {
            for request in party.restore().into_iter().rev() {
                in_flight.commands.push_front(Command {
                    request,
                    caller: Caller::Restore,
                    lock: None,
                });
            }
        });
        loop {
            let backlog = shared.party.lock().backlog();
            if backlog == Backlog::Full {
                let message =
                    "the request will apply, but only after its stream's unread events are read";
                in_flight.fail_callers(&Error::new(Reason::LimitExceeded, message), |request| {
                    shared.party.lock().abandoned(request)
                });
            }
            let awaited = matches!(
                in_flight.commands.back(),
                Some(Command { caller: Caller::Waiting(_), .. })
            );
            let may_read = backlog == Backlog::Short || awaited;
            tokio::select! {
                Ok(permit) = wire.reserve(), if in_flight.sent < in_flight.commands.len() => {
                    permit.send(in_flight.commands[in_flight.sent].request.clone());
                    in_flight.sent += 1;
                }
                Some(command) = commands.recv(), if in_flight.commands.len() < MOST_IN_FLIGHT => {
                    in_flight.commands.push_back(command);
                }
                response = responses.next(), if may_read => {
                    let response = response?;
                    shared.update(|party| party.receive(response, in_flight));
                }
                () = shared.event_taken.notified(), if !may_read => {}
            }
        }
    }
}
