//! A caller that asks a gateway for the most expensive things that its request limits allow.

use std::time::Duration;

use futures::{Stream, StreamExt, future, stream};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Request, Status, Streaming,
    transport::{Channel, Endpoint},
};
use watchgate_proto::v1::{
    self as pb, replace_watches_response::Response as Reply, track_event::Event as TrackCase,
    watch_service_client::WatchServiceClient,
};

/// The most that a request may have.
const TINY_ITEMS: usize = 120_000;
const SELECTOR_VALUES: usize = 5_000;
const SLOW_READ_PAUSE: Duration = Duration::from_secs(10);
/// Small, so that the gateway soon feels a slow reader.
const STREAM_WINDOW: u32 = 64 << 10;
/// These keep a request under `--max-request-bytes`.
const ENTRIES_PER_REQUEST: usize = 50;
const REFERENCES_PER_REQUEST: usize = 1_000;

/// No selector or filter matches any object, so all of their cost is in the matching.
#[derive(Clone, Copy, Debug)]
pub enum GreedyLoad {
    /// One Track request with the longest observer, and 120,000 empty references.
    TinyItems,
    /// A watch of the whole kind, of which one message is read every 10 s.
    SlowSnapshot,
    /// This many watches, each with a selector `key in (5,000 values)`.
    LargeSelectors(usize),
    /// This many references, each with a selector `key in (2 values)`.
    SetReferences(usize),
    /// This many watches, each with a cheap filter of its own.
    DistinctFilters(usize),
    /// This many watches, each with a filter that spends most of `--max-filter-cost`.
    CostlyFilters(usize),
}

#[derive(Clone)]
pub struct GreedyCaller {
    pub endpoint: Endpoint,
    pub token: String,
    /// A query for all objects.
    pub kind: pb::Query,
    /// A label that every object has.
    pub label: &'static str,
}

/// A load's stream, on a connection of its own. Dropping this closes both.
pub struct GreedyStream {
    /// How many of its watches or references the gateway rejected.
    pub rejected: usize,
    reader: AbortOnDropHandle<()>,
}

impl GreedyStream {
    fn read<T>(rejected: usize, messages: impl Stream<Item = T> + Send + 'static) -> Self {
        let reader = tokio::spawn(messages.for_each(|_| future::ready(())));
        Self { rejected, reader: AbortOnDropHandle::new(reader) }
    }

    pub async fn ended(self) {
        self.reader.await.unwrap();
    }
}

/// The request of [`GreedyLoad::TinyItems`].
pub fn tiny_items() -> pb::TrackRequest {
    let [namespace, name, kind] = ["a", "b", "c"].map(|letter| letter.repeat(1024));
    pb::TrackRequest {
        observer: Some(pb::Observer { namespace, name, kind }),
        references: vec![pb::Query::default(); TINY_ITEMS],
        ..Default::default()
    }
}

impl GreedyCaller {
    /// Returns once the gateway has acknowledged all of the load.
    pub async fn start(&self, load: GreedyLoad) -> Result<GreedyStream, Status> {
        match load {
            GreedyLoad::TinyItems => self.track(vec![tiny_items()]).await,
            GreedyLoad::SlowSnapshot => self.slow_snapshot().await,
            GreedyLoad::LargeSelectors(count) => {
                let shared: String = (1..SELECTOR_VALUES).map(|n| format!("{n},")).collect();
                self.watch_all(count, |n| self.selecting(&format!("{shared}x{n}"))).await
            }
            GreedyLoad::SetReferences(count) => self.set_references(count).await,
            GreedyLoad::DistinctFilters(count) => {
                let filter = |n| format!("object.metadata.name.endsWith('x{n}')");
                self.watch_all(count, |n| self.filtering(filter(n))).await
            }
            GreedyLoad::CostlyFilters(count) => {
                self.watch_all(count, |n| self.filtering(costly_filter(n))).await
            }
        }
    }

    async fn slow_snapshot(&self) -> Result<GreedyStream, Status> {
        let request = pb::WatchRequest { query: Some(self.kind.clone()), ..Default::default() };
        let mut messages = self.stub().watch(self.signed(request)).await?.into_inner();
        messages.message().await?;
        Ok(GreedyStream::read(0, messages.then(|_| sleep(SLOW_READ_PAUSE))))
    }

    async fn set_references(&self, count: usize) -> Result<GreedyStream, Status> {
        let request = |first: usize| pb::TrackRequest {
            observer: Some(pb::Observer { name: first.to_string(), ..Default::default() }),
            references: (first..count.min(first + REFERENCES_PER_REQUEST))
                .map(|n| self.selecting(&format!("x{n},y{n}")))
                .collect(),
            ..Default::default()
        };
        self.track((0..count).step_by(REFERENCES_PER_REQUEST).map(request).collect()).await
    }

    async fn track(&self, requests: Vec<pb::TrackRequest>) -> Result<GreedyStream, Status> {
        let count = requests.len();
        let responses = self.stub().track(self.signed(stream::iter(requests))).await?;
        let ack = |event: pb::TrackEvent| match event.event {
            Some(TrackCase::Ack(ack)) => Some(ack),
            _ => None,
        };
        let acks = |response: pb::TrackResponse| response.events.into_iter().filter_map(ack);
        await_acks(responses.into_inner(), count, acks).await
    }

    async fn watch_all(
        &self,
        count: usize,
        query: impl Fn(usize) -> pb::Query,
    ) -> Result<GreedyStream, Status> {
        let entry = |n: usize| pb::NamedWatch {
            id: n.to_string(),
            query: Some(query(n)),
            ..Default::default()
        };
        let request = |first: usize| pb::ReplaceWatchesRequest {
            mode: pb::Mode::Add.into(),
            watches: (first..count.min(first + ENTRIES_PER_REQUEST)).map(entry).collect(),
            ..Default::default()
        };
        let requests: Vec<_> = (0..count).step_by(ENTRIES_PER_REQUEST).map(request).collect();
        let count = requests.len();
        let responses = self.stub().replace_watches(self.signed(stream::iter(requests))).await?;
        let ack = |response: pb::ReplaceWatchesResponse| match response.response {
            Some(Reply::Ack(ack)) => Some(ack),
            _ => None,
        };
        await_acks(responses.into_inner(), count, ack).await
    }

    fn selecting(&self, values: &str) -> pb::Query {
        pb::Query { label_selector: format!("{} in ({values})", self.label), ..self.kind.clone() }
    }

    fn filtering(&self, filter: String) -> pb::Query {
        pb::Query { filter, ..self.kind.clone() }
    }

    fn stub(&self) -> WatchServiceClient<Channel> {
        let endpoint = self.endpoint.clone().initial_stream_window_size(STREAM_WINDOW);
        WatchServiceClient::new(endpoint.connect_lazy()).max_decoding_message_size(usize::MAX)
    }

    fn signed<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        let bearer = format!("Bearer {}", self.token).parse().unwrap();
        request.metadata_mut().insert("authorization", bearer);
        request
    }
}

/// Three nested loops, with 8,000 comparisons in all.
fn costly_filter(number: usize) -> String {
    let list = format!("{:?}", Vec::from_iter(0..20));
    // It reads the version, so that each write makes it run again.
    let never = format!("a + b + c == size(object.metadata.resourceVersion) + {}", 100 + number);
    format!("{list}.exists(a, {list}.exists(b, {list}.exists(c, {never})))")
}

async fn await_acks<T: Send + 'static, I: IntoIterator<Item = pb::Ack>>(
    mut responses: Streaming<T>,
    requests: usize,
    acks_of: impl Fn(T) -> I,
) -> Result<GreedyStream, Status> {
    let (mut acks, mut rejected) = (0, 0);
    while acks < requests {
        let response = responses.message().await?.ok_or(Status::unavailable("the stream ended"))?;
        for ack in acks_of(response) {
            (acks, rejected) = (acks + 1, rejected + ack.rejections.len());
        }
    }
    Ok(GreedyStream::read(rejected, responses))
}
