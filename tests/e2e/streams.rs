//! Track and ReplaceWatches through a stock gRPC client, with each event described as a string.

use std::collections::VecDeque;

use pb::{replace_watches_response::Response as Reply, track_event::Event as Tracked};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, Streaming, transport::Channel};

use crate::support::*;

pub type Stub = pb::watch_service_client::WatchServiceClient<Channel>;

/// A stub, and the token that its calls carry if that is not empty.
#[derive(Clone)]
pub struct Caller(pub Stub, pub String);

impl Caller {
    pub fn of(gateway: &Gateway, token: &str) -> Self {
        Self(gateway.stub(), token.into())
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if !self.1.is_empty() {
            request
                .metadata_mut()
                .insert("authorization", format!("Bearer {}", self.1).parse().unwrap());
        }
        request
    }

    pub async fn watch(&self, request: pb::WatchRequest) -> Result<RawWatch, Status> {
        Ok(soon(self.0.clone().watch(self.request(request))).await?.into_inner().into())
    }

    /// The error that a watch fails with before its first event, if it does.
    pub async fn watch_error(&self, query: pb::Query) -> Option<Status> {
        async { self.watch(watching(query)).await?.try_next().await }.await.err()
    }

    pub async fn track(&self) -> RawTrack {
        let (requests, receiver) = mpsc::channel(64);
        let responses = self.0.clone().track(self.request(ReceiverStream::new(receiver))).await;
        RawTrack { requests, responses: responses.unwrap().into_inner(), unread: VecDeque::new() }
    }

    pub async fn registrar(&self) -> RawRegistrar {
        let (requests, receiver) = mpsc::channel(64);
        let responses =
            self.0.clone().replace_watches(self.request(ReceiverStream::new(receiver))).await;
        RawRegistrar {
            requests,
            responses: responses.unwrap().into_inner(),
            unread: VecDeque::new(),
        }
    }
}

/// A stream that yields a short description of each event, such as `added a`.
pub trait EventStream {
    async fn try_next_event(&mut self) -> Result<String, Status>;

    async fn next_event(&mut self) -> String {
        self.try_next_event().await.unwrap()
    }

    async fn expect(&mut self, expected: &[&str]) {
        for (index, event) in expected.iter().enumerate() {
            assert_eq!(self.next_event().await, *event, "event {index} of {expected:?}");
        }
    }

    async fn expect_in_any_order(&mut self, expected: &[&str]) {
        let mut events = Vec::new();
        for _ in expected {
            events.push(self.next_event().await);
        }
        let mut expected = expected.to_vec();
        events.sort();
        expected.sort();
        assert_eq!(events, expected);
    }

    /// The events before the first whose description has this prefix.
    async fn until(&mut self, start: &str) -> Vec<String> {
        let mut before = Vec::new();
        loop {
            match self.next_event().await {
                event if event.starts_with(start) => return before,
                event => before.push(event),
            }
        }
    }

    async fn error(&mut self) -> Status {
        loop {
            if let Err(status) = self.try_next_event().await {
                return status;
            }
        }
    }
}

fn describe_ack(ack: &pb::Ack) -> String {
    let rejections =
        ack.rejections.iter().map(|rejection| format!(" {}:{}", rejection.index, rejection.reason));
    format!("ack{}", String::from_iter(rejections))
}

pub struct RawTrack {
    pub requests: mpsc::Sender<pb::TrackRequest>,
    responses: Streaming<pb::TrackResponse>,
    unread: VecDeque<pb::TrackEvent>,
}

/// `observer` is `NAME` in `default`, or `NAMESPACE/NAME`.
pub fn tracking(observer: &str, mode: pb::Mode, references: &[pb::Query]) -> pb::TrackRequest {
    let (namespace, name) = observer.split_once('/').unwrap_or(("default", observer));
    let observer =
        pb::Observer { namespace: namespace.into(), name: name.into(), kind: String::new() };
    pb::TrackRequest {
        observer: Some(observer),
        mode: mode.into(),
        references: references.to_vec(),
        ..Default::default()
    }
}

pub fn named(name: &str, kind: &pb::Query) -> pb::Query {
    pb::Query { name: name.into(), ..kind.clone() }
}

impl RawTrack {
    pub async fn replace(&self, observer: &str, references: &[pb::Query]) {
        self.requests.send(tracking(observer, pb::Mode::Replace, references)).await.unwrap();
    }

    pub async fn event(&mut self) -> Result<Tracked, Status> {
        soon(async {
            while self.unread.is_empty() {
                self.unread =
                    self.responses.message().await?.expect("the stream ended").events.into();
            }
            Ok(self.unread.pop_front().unwrap().event.unwrap())
        })
        .await
    }
}

impl EventStream for RawTrack {
    async fn try_next_event(&mut self) -> Result<String, Status> {
        Ok(match self.event().await? {
            Tracked::Ack(ack) => describe_ack(&ack),
            Tracked::Expired(expiry) => format!(
                "{} expired {}",
                expiry.observer.unwrap().name,
                expiry.reference.unwrap().name
            ),
            Tracked::Condition(news) => format!(
                "{} {}",
                news.observer.unwrap().name,
                describe(&Case::Condition(news.condition.unwrap()))
            ),
            Tracked::Trigger(trigger) => {
                let cause = trigger
                    .cause()
                    .as_str_name()
                    .trim_start_matches("TRIGGER_CAUSE_")
                    .to_lowercase();
                format!(
                    "{} {cause} {}",
                    trigger.observer.unwrap().name,
                    trigger.object.unwrap().name
                )
                .trim()
                .into()
            }
        })
    }
}

pub struct RawRegistrar {
    pub requests: mpsc::Sender<pb::ReplaceWatchesRequest>,
    pub responses: Streaming<pb::ReplaceWatchesResponse>,
    unread: VecDeque<String>,
}

impl RawRegistrar {
    pub async fn send(&self, mode: pb::Mode, watches: &[(&str, pb::Query)]) {
        let watch = |(id, query): &(&str, pb::Query)| pb::NamedWatch {
            id: (*id).into(),
            query: Some(query.clone()),
            ..Default::default()
        };
        let watches = watches.iter().map(watch).collect();
        let request = pb::ReplaceWatchesRequest {
            request_id: 0,
            registrar: "raw".into(),
            mode: mode.into(),
            watches,
        };
        self.requests.send(request).await.unwrap();
    }

    pub async fn replace(&self, watches: &[(&str, pb::Query)]) {
        self.send(pb::Mode::Replace, watches).await;
    }
}

impl EventStream for RawRegistrar {
    async fn try_next_event(&mut self) -> Result<String, Status> {
        soon(async {
            while self.unread.is_empty() {
                match self.responses.message().await?.expect("the stream ended").response {
                    Some(Reply::Ack(ack)) => self.unread.push_back(describe_ack(&ack)),
                    Some(Reply::Batch(pb::Batch { id, events, .. })) => {
                        self.unread.extend(events.iter().map(|event| {
                            format!("{id} {}", describe(event.event.as_ref().unwrap()))
                        }));
                    }
                    None => {}
                }
            }
            Ok(self.unread.pop_front().unwrap())
        })
        .await
    }
}
