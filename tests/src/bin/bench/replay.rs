//! An upstream that serves any number of copies of one real Pod, as etcd would take too long to fill.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Frame, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, task::JoinSet, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::load::{Write, pods};

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct Replay {
    pub url: String,
    store: Arc<Store>,
    _server: AbortOnDropHandle<()>,
}

impl Replay {
    /// `sample` is the JSON of the first Pod.
    pub async fn start(sample: &str, count: usize) -> Result<Self> {
        let metadata = &serde_json::from_str::<Value>(sample)?["metadata"];
        let member = |key: &str| format!("\"{key}\":{}", metadata[key]);
        let store = Arc::new(Store {
            sample: sample.into(),
            uid: member("uid"),
            version: member("resourceVersion"),
            count,
            latest: watch::Sender::new(count as u64),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let server = AbortOnDropHandle::new(tokio::spawn(serve(listener, store.clone())));
        Ok(Self { url, store, _server: server })
    }

    /// Changes the first Pod, which is the only one that ever changes.
    pub fn write(&self) -> Write {
        let sent = Instant::now();
        self.store.latest.send_modify(|version| *version += 1);
        Write { pod: 0, version: *self.store.latest.borrow(), sent }
    }
}

async fn serve(listener: TcpListener, store: Arc<Store>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).ok();
        let store = store.clone();
        let service = service_fn(move |request| std::future::ready(store.answer(&request)));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

struct Store {
    sample: String,
    /// The members of `sample` that differ between copies, besides the name.
    uid: String,
    version: String,
    count: usize,
    latest: watch::Sender<u64>,
}

impl Store {
    fn answer<B>(self: &Arc<Self>, request: &Request<B>) -> Result<Response<Body>> {
        let query = request.uri().query().unwrap_or_default();
        let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
        let number = |name: &str| query.get(name).and_then(|value| value.parse::<u64>().ok());
        let text = match request.uri().path() {
            "/readyz" => "ok".into(),
            "/api" => discovery(json!([{ "versions": [{ "version": "v1", "resources": [{
                "resource": "pods", "singularResource": "pod", "responseKind": { "kind": "Pod" },
                "scope": "Namespaced", "verbs": ["get", "list", "watch"],
            }] }] }])),
            "/apis" => discovery(json!([])),
            "/api/v1/pods" if query.contains_key("watch") => {
                let after = number("resourceVersion").context("a watch needs a version")?;
                let lifetime = Duration::from_secs(number("timeoutSeconds").unwrap_or(1800));
                return Ok(Response::new(self.clone().watch(after, lifetime)));
            }
            "/api/v1/pods" => {
                let limit = number("limit").map_or(self.count, |limit| limit as usize);
                self.page(number("continue").unwrap_or_default() as usize, limit)
            }
            _ => {
                return Ok(Response::builder()
                    .status(StatusCode::NOT_FOUND)
                    .body(Body::default())?);
            }
        };
        Ok(Response::new(Full::from(text).boxed_unsync()))
    }

    fn page(&self, start: usize, limit: usize) -> String {
        let (end, latest) = (self.count.min(start + limit), *self.latest.borrow());
        let version = |number: usize| if number == 0 { latest } else { number as u64 };
        let items: Vec<_> = (start..end).map(|number| self.pod(number, version(number))).collect();
        let token = if end < self.count { end.to_string() } else { String::new() };
        let metadata = json!({ "resourceVersion": latest.to_string(), "continue": token });
        format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, items.join(","))
    }

    fn watch(self: Arc<Self>, after: u64, lifetime: Duration) -> Body {
        let events = stream::iter(after + 1..).then(move |version| {
            let store = self.clone();
            async move {
                store.latest.subscribe().wait_for(|latest| *latest >= version).await.ok();
                let line =
                    format!("{{\"type\":\"MODIFIED\",\"object\":{}}}\n", store.pod(0, version));
                Ok(Frame::data(Bytes::from(line)))
            }
        });
        StreamBody::new(events.take_until(sleep(lifetime))).boxed_unsync()
    }

    fn pod(&self, number: usize, version: u64) -> String {
        (self.sample.replace(&pods::name(0), &pods::name(number)))
            .replacen(&self.uid, &format!(r#""uid":"00000000-0000-4000-8000-{number:012}""#), 1)
            .replacen(&self.version, &format!(r#""resourceVersion":"{version}""#), 1)
    }
}

fn discovery(groups: Value) -> String {
    json!({ "kind": "APIGroupDiscoveryList", "items": groups }).to_string()
}
