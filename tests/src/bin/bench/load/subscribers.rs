//! Many subscribers, each on its own connection, and the check that every write reached them.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Endpoint, Selection, Server, Subscription, Write,
    wire::{self, Event, Messages},
};

/// More would only fill the listener's backlog.
const MAX_CONCURRENT_JOINS: usize = 32;
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(90);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(15);

/// What came of a window's writes.
pub struct Delivery {
    /// Streams that ended, or did not get exactly their writes in order.
    pub lost: usize,
    /// For each event that arrived, the milliseconds since its write was sent.
    pub latencies: Vec<f64>,
}

#[derive(Default)]
struct Log {
    arrivals: Vec<(u64, Instant)>,
    ended: bool,
}

struct Subscriber {
    selection: Selection,
    snapshot: SnapshotSize,
    log: Arc<Mutex<Log>>,
    _reader: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct SnapshotSize {
    messages: usize,
    objects: usize,
}

pub struct Subscribers(Vec<Subscriber>);

impl Subscribers {
    /// Returns once every subscriber has its whole snapshot.
    pub async fn connect(endpoint: &Endpoint, subscriptions: &[Subscription]) -> Result<Self> {
        let joins = stream::iter(subscriptions).map(async |subscription| {
            let join = tokio::spawn(Subscriber::join(endpoint.clone(), subscription.clone()));
            let joined = timeout(SNAPSHOT_TIMEOUT, AbortOnDropHandle::new(join)).await;
            joined.context("a snapshot did not end")??
        });
        let subscribers = joins.buffer_unordered(MAX_CONCURRENT_JOINS).try_collect().await;
        subscribers.map(Self).with_context(|| format!("subscribing to the {:?}", endpoint.server))
    }

    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// The bytes of all snapshots' messages.
    pub fn snapshot_bytes(&self) -> usize {
        self.0.iter().map(|subscriber| subscriber.snapshot.messages).sum()
    }

    /// The bytes of just the objects in them.
    pub fn object_bytes(&self) -> usize {
        self.0.iter().map(|subscriber| subscriber.snapshot.objects).sum()
    }

    pub fn ensure_open(&self) -> Result<()> {
        let ended = self.0.iter().filter(|subscriber| subscriber.log.lock().ended).count();
        ensure!(ended == 0, "{ended} streams ended");
        Ok(())
    }

    /// Waits until each stream has its last write or has ended, or it is too late.
    pub async fn await_delivery(&self, writes: &[Write]) {
        let deadline = Instant::now() + DELIVERY_TIMEOUT;
        for subscriber in &self.0 {
            let last = subscriber.due(writes).next_back();
            while !subscriber.is_past(last) && Instant::now() < deadline {
                sleep(Duration::from_millis(5)).await;
            }
        }
    }

    /// `writes` are in the order of their versions.
    pub fn check(&self, writes: &[Write]) -> Delivery {
        let sent: HashMap<_, _> = writes.iter().map(|write| (write.version, write.sent)).collect();
        let mut delivery = Delivery { lost: 0, latencies: Vec::new() };
        for subscriber in &self.0 {
            let log = subscriber.log.lock();
            // A cache that lagged may also have delivered the end of an earlier window.
            let arrivals = log.arrivals.iter().filter(|(version, _)| sent.contains_key(version));
            let versions = arrivals.clone().map(|(version, _)| *version);
            delivery.lost += usize::from(log.ended || !versions.eq(subscriber.due(writes)));
            let latencies = arrivals.map(|(version, at)| (*at - sent[version]).as_secs_f64() * 1e3);
            delivery.latencies.extend(latencies);
        }
        delivery
    }

    /// Waits for the writes, which must all arrive, and returns the number of deliveries.
    pub async fn receive_all(&self, writes: &[Write]) -> Result<usize> {
        self.await_delivery(writes).await;
        let Delivery { lost, latencies } = self.check(writes);
        ensure!(lost == 0, "{lost} streams ended or missed a write");
        Ok(latencies.len())
    }
}

impl Subscriber {
    async fn join(endpoint: Endpoint, subscription: Subscription) -> Result<Self> {
        let (server, selection) = (endpoint.server, subscription.selection);
        let mut messages = subscription.open(&endpoint).await?;
        let snapshot = read_snapshot(server, &mut messages, selection.matches()).await?;
        let log = Arc::<Mutex<Log>>::default();
        let reader = AbortOnDropHandle::new(tokio::spawn(follow(server, messages, log.clone())));
        Ok(Self { selection, snapshot, log, _reader: reader })
    }

    /// The versions that it should get.
    fn due(&self, writes: &[Write]) -> impl DoubleEndedIterator<Item = u64> {
        let only = self.selection.pod();
        let selected = writes.iter().filter(move |write| only.is_none_or(|pod| pod == write.pod));
        selected.map(|write| write.version)
    }

    fn is_past(&self, version: Option<u64>) -> bool {
        let log = self.log.lock();
        log.ended || log.arrivals.last().map(|(version, _)| *version) >= version
    }
}

async fn read_snapshot(
    server: Server,
    messages: &mut Messages,
    due: usize,
) -> Result<SnapshotSize> {
    let (mut size, mut added, mut synced) = (SnapshotSize::default(), 0, false);
    while !synced {
        wire::events(server, messages.next().await?, |event| match event {
            Event::Added(bytes, _) => (added, size.objects) = (added + 1, size.objects + bytes),
            Event::Kept(count) => added += count,
            Event::Synced => synced = true,
            Event::Modified(_) => {}
        })?;
    }
    ensure!(added == due, "a snapshot had {added} objects instead of {due}");
    size.messages = messages.received;
    Ok(size)
}

async fn follow(server: Server, mut messages: Messages, log: Arc<Mutex<Log>>) {
    while let Ok(message) = messages.next().await {
        let now = Instant::now();
        let note = |event| {
            if let Event::Modified(version) = event {
                log.lock().arrivals.push((version, now));
            }
        };
        if wire::events(server, message, note).is_err() {
            break;
        }
    }
    log.lock().ended = true;
}
