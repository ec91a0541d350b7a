//! The local `watch.Interface`.

use std::{
    convert::Infallible,
    panic::AssertUnwindSafe,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::Stream;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::mpsc, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use watchgate_proto::v1 as pb;

use crate::{
    Client, Error, Event, Object, Query,
    decode::Decoder,
    mirror::{Change, Mirror},
    retry::Retry,
};

/// With this many unread events a watch stops receiving, so that the gateway holds the rest.
pub(crate) const BUFFER: usize = 64;

/// Kubernetes' `watch.Interface`, for code that should not care where its events come from.
pub trait Interface<K> {
    /// The channel that events arrive on. It closes after `stop`, or an error that ends the watch.
    fn result_chan(&mut self) -> &mut mpsc::Receiver<Event<K>>;

    /// Ends the watch and frees the gateway's side. It needs no draining, and is safe at any time
    /// and more than once.
    fn stop(&mut self);
}

/// A running watch: a [`Stream`] of [`Event`]s. Dropping it stops it.
#[derive(Debug)]
#[must_use = "dropping a watch stops it"]
pub struct Watch<K> {
    pub(crate) events: mpsc::Receiver<Event<K>>,
    pub(crate) task: Option<AbortOnDropHandle<()>>,
    /// `None` for a fake or stopped watch. It is never changed, so a panic cannot corrupt it.
    pub(crate) restart: Option<AssertUnwindSafe<Box<Restart<K>>>>,
}

/// What it takes to start a watch again where `K` is not known to be an [`Object`].
#[derive(Debug)]
pub(crate) struct Restart<K> {
    client: Client,
    query: Query,
    runtime: Handle,
    watch: fn(&Client, Query) -> Watch<K>,
    /// Keeps a failed watch in [`Client::health`] until it is dropped.
    _health: Arc<Mutex<Result<(), Error>>>,
}

impl<K> Watch<K> {
    /// Starts over unless it retries already, because the running task may have given up by now.
    pub(crate) fn retry_refusals(mut self) -> Self {
        let Some(restart) = self.restart.take_if(|r| !r.client.retries_refusals) else {
            return self;
        };
        drop(self);
        let Restart { client, query, runtime, watch, .. } = *restart.0;
        let _context = runtime.enter();
        watch(&client.retry_refusals(), query)
    }
}

impl<K> Interface<K> for Watch<K> {
    fn result_chan(&mut self) -> &mut mpsc::Receiver<Event<K>> {
        &mut self.events
    }

    fn stop(&mut self) {
        (self.task, self.restart) = (None, None);
        self.events = mpsc::channel(1).1;
    }
}

impl<K> Stream for Watch<K> {
    type Item = Event<K>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event<K>>> {
        self.events.poll_recv(cx)
    }
}

impl Client {
    /// Lists and then watches: an `Added` per object, `Synced`, then every change.
    ///
    /// The watch reconnects by itself, and keeps each object's last JSON so that it can turn a
    /// new snapshot into exact changes. It must be started within a Tokio runtime.
    pub fn watch<K: Object>(&self, query: Query) -> Watch<K> {
        let (sender, events) = mpsc::channel(BUFFER);
        let Query { wire, wait_for_kind, .. } = query.clone().or_kind_of::<K>();
        let wait_for_kind = wait_for_kind || self.retries_refusals;
        let mut mirror = Mirror::default();
        mirror.expect(&wire);
        let health = Arc::new(Mutex::new(mirror.health()));
        if self.retries_refusals {
            self.probes.add(&health);
        }
        let task = WatchTask {
            request: pb::WatchRequest { query: Some(wire), wait_for_kind, ..Default::default() },
            health: health.clone(),
            mirror,
            decoder: Decoder::default(),
            changes: Vec::new(),
            sender,
        };
        let (client, runtime) = (self.clone(), Handle::current());
        let task = AbortOnDropHandle::new(runtime.spawn(task.run(client.clone())));
        let restart = Restart { client, query, runtime, watch: Self::watch, _health: health };
        Watch { events, task: Some(task), restart: Some(AssertUnwindSafe(Box::new(restart))) }
    }
}

struct WatchTask<K> {
    /// What the next connection will ask for.
    request: pb::WatchRequest,
    health: Arc<Mutex<Result<(), Error>>>,
    mirror: Mirror,
    decoder: Decoder,
    changes: Vec<Change>,
    sender: mpsc::Sender<Event<K>>,
}

impl<K: Object> WatchTask<K> {
    async fn run(mut self, client: Client) {
        let sender = self.sender.clone();
        tokio::select! {
            error = self.reconnect_forever(&client) => drop(sender.send(Event::Error(error)).await),
            () = sender.closed() => {}
        }
    }

    async fn reconnect_forever(&mut self, client: &Client) -> Error {
        let mut retry = Retry::new();
        loop {
            let Err(error) = self.read_stream(client).await;
            let error = error.retry_without_held(|| self.mirror.drop_held());
            let Some(delay) = retry.reconnect_delay(&error, client.retries_refusals) else {
                *self.health.lock() = Err(error.clone());
                return error;
            };
            tracing::debug!(%error, ?delay, "reconnecting a watch");
            self.mirror.disconnect(&error, &mut self.changes);
            self.deliver().await;
            sleep(delay).await;
        }
    }

    async fn read_stream(&mut self, client: &Client) -> Result<Infallible, Error> {
        let watch =
            |mut stub: crate::transport::Stub, request| async move { stub.watch(request).await };
        let request = pb::WatchRequest { held: self.mirror.fingerprints(), ..self.request.clone() };
        let mut responses = client.transport.open(request, watch).await?;
        loop {
            let pb::WatchResponse { events, cursor, resource_version } = responses.next().await?;
            if events.is_empty() && !resource_version.is_empty() {
                self.sender.send(Event::Bookmark(resource_version)).await.ok();
            }
            for event in events {
                // Once the kind has been seen, a reconnect waits for it rather than fail.
                self.request.wait_for_kind |=
                    matches!(event.event, Some(pb::event::Event::Snapshot(_)));
                self.mirror.apply(event, &mut self.changes);
            }
            self.request.cursor = cursor;
            self.deliver().await;
        }
    }

    async fn deliver(&mut self) {
        *self.health.lock() = self.mirror.health();
        for change in self.changes.drain(..) {
            if let Some(event) = self.decoder.decode(change) {
                self.sender.send(event).await.ok();
            }
        }
    }
}
