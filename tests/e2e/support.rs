//! What most tests start from.

use std::{collections::BTreeMap, process::Command};

use futures::{Stream, StreamExt};
pub use serde_json::{Value, json};
pub use watchgate_client::{Client, Event, Query, RawObject, Reason};
pub use watchgate_proto::v1::{self as pb, event::Event as Case};
pub use watchgate_tests::*;

pub fn api() -> Api {
    Cluster::shared().api()
}

/// A gateway on the shared cluster, and a kind that no other test uses.
pub async fn setup(flags: &[&str]) -> (Gateway, Kind) {
    let api = api();
    tokio::join!(Gateway::start(flags), Kind::installed(&api))
}

pub fn resource(name: &str) -> pb::Query {
    pb::Query { resource: name.into(), ..Default::default() }
}

pub fn watching(query: pb::Query) -> pb::WatchRequest {
    pb::WatchRequest { query: Some(query), ..Default::default() }
}

pub fn version_of(object: &Value) -> String {
    object["metadata"]["resourceVersion"].as_str().unwrap().into()
}

pub fn key_of(object: &Value) -> String {
    let name = object["metadata"]["name"].as_str().unwrap();
    object["metadata"]["namespace"]
        .as_str()
        .map_or(name.into(), |namespace| format!("{namespace}/{name}"))
}

pub fn with_parameters(path: &str, parameters: &[(&str, &str)]) -> String {
    format!(
        "{path}?{}",
        form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish()
    )
}

/// What the apiserver lists, by key.
pub async fn truth(api: &Api, path: &str) -> BTreeMap<String, Value> {
    let list = api.get(path).await;
    list["items"].as_array().unwrap().iter().map(|item| (key_of(item), item.clone())).collect()
}

/// A legal ConfigMap that the apiserver serves as 6 MB of JSON. Returns the query for it.
pub async fn huge_config_map(api: &Api) -> pb::Query {
    let namespace = api.new_namespace().await;
    let object =
        json!({ "metadata": { "name": "huge" }, "data": { "text": "<".repeat(1_000_000) } });
    api.create(&format!("/api/v1/namespaces/{namespace}/configmaps"), object).await;
    pb::Query { namespace, name: "huge".into(), ..resource("cm") }
}

/// Describes an SDK event as [`describe`] does a raw one.
pub fn describe_sdk(event: &Event<RawObject>) -> String {
    match event {
        Event::Added(object) => format!("added {}", object.name()),
        Event::Modified(object) => format!("modified {}", object.name()),
        Event::Deleted(object, cause) => format!("{cause:?} {}", object.name()).to_lowercase(),
        Event::Condition(condition) => {
            format!("{} {}", format!("{:?}", condition.state).to_lowercase(), condition.reason)
        }
        Event::Error(error) => format!("error {}", error.reason().as_str()),
        Event::Synced => "synced".into(),
        _ => "bookmark".into(),
    }
}

/// The events, bookmarks aside, before the first whose description starts so.
pub async fn until(
    events: &mut (impl Stream<Item = Event<RawObject>> + Unpin),
    start: &str,
) -> Vec<String> {
    let mut before = Vec::new();
    soon(async {
        loop {
            match describe_sdk(
                &events.next().await.unwrap_or_else(|| panic!("ended after {before:?}")),
            ) {
                event if event.starts_with(start) => return,
                event if event == "bookmark" => {}
                event => before.push(event),
            }
        }
    })
    .await;
    before
}

/// Leaves out conditions.
pub fn changes(mut events: Vec<String>) -> Vec<String> {
    events.retain(|event| {
        !["stale ", "live ", "pending "].iter().any(|state| event.starts_with(state))
    });
    events
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

pub async fn run(command: Command) -> Output {
    let output =
        soon(tokio::process::Command::from(command).kill_on_drop(true).output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
}

/// A program whose standard output is read line by line.
pub struct Running {
    pub child: tokio::process::Child,
    pub lines: tokio::io::Lines<tokio::io::BufReader<tokio::process::ChildStdout>>,
}

impl Running {
    pub fn start(command: Command) -> Self {
        use tokio::io::AsyncBufReadExt;
        let mut command = tokio::process::Command::from(command);
        command.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        Self { lines: tokio::io::BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub async fn line(&mut self) -> String {
        soon(self.lines.next_line()).await.unwrap().expect("the output ended")
    }

    /// The next JSON document, however many lines it takes.
    pub async fn document(&mut self) -> Value {
        let mut text = String::new();
        loop {
            let line = self.line().await;
            text += &line;
            if line.starts_with(['{', '}']) && line.ends_with('}') {
                return serde_json::from_str(&text).unwrap();
            }
        }
    }
}

pub fn grpcurl(gateway: &Gateway, request: &str, method: &str) -> Command {
    let mut grpcurl = command(tool("grpcurl"));
    grpcurl.args([
        "-plaintext",
        "-d",
        request,
        &gateway.address,
        &format!("watchgate.v1.WatchService/{method}"),
    ]);
    grpcurl
}

/// A CLI command against a gateway. `line` is split at spaces.
pub fn cli(gateway: &Gateway, line: &str) -> Command {
    let mut command = watchgate();
    command.args(line.split(' ')).env("WATCHGATE_SERVER", &gateway.address);
    command
}
