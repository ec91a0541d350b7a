//! The Rust SDK's driver for the conformance suite. See `tests/conformance/README.md`.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use kube::{
    api::{ApiResource, DynamicObject, GroupVersionKind},
    core::{NotUsed, Object},
    runtime::{Controller, WatchStreamExt, controller::Action, reflector},
};
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use watchgate_client::{
    Client, Decoded, Error, Event, Observer, Query, RawObject, TrackEvent, Tracker, TriggerCause,
};

#[derive(Clone, serde::Deserialize, serde::Serialize)]
struct Spec {
    size: i64,
}

fn text<'a>(value: &'a Value, key: &str) -> &'a str {
    value[key].as_str().unwrap_or_default()
}

fn print(id: &str, kind: &str, mut rest: Value) {
    (rest["id"], rest["type"]) = (id.into(), kind.into());
    println!("{rest}");
}

fn print_error(id: &str, error: &Error) {
    print(id, "ERROR", json!({ "reason": error.reason().as_str(), "message": error.to_string() }));
}

fn print_event(id: &str, event: Event<RawObject>) {
    let with = |object: RawObject| json!({ "object": object.decode::<Value>().ok() });
    match event {
        Event::Added(object) => print(id, "ADDED", with(object)),
        Event::Modified(object) => print(id, "MODIFIED", with(object)),
        Event::Deleted(object, _) => print(id, "DELETED", with(object)),
        Event::Synced => print(id, "SYNCED", json!({})),
        Event::Condition(news) => print(
            id,
            "CONDITION",
            json!({ "state": format!("{:?}", news.state).to_uppercase(), "reason": news.reason }),
        ),
        Event::Error(error) => print_error(id, &error),
        _ => {}
    }
}

fn print_tracked(event: TrackEvent) {
    match event {
        TrackEvent::Trigger(trigger) => {
            let cause = if trigger.cause == TriggerCause::CatchUp {
                "CATCH_UP".into()
            } else {
                format!("{:?}", trigger.cause).to_uppercase()
            };
            print(&trigger.observer.name, "TRIGGER", json!({ "cause": cause }));
        }
        TrackEvent::Expired(observer, _) => print(&observer.name, "EXPIRED", json!({})),
        TrackEvent::Failed(observer, _, error) => print_error(&observer.name, &error),
        _ => {}
    }
}

fn print_objects(id: &str, objects: impl IntoIterator<Item = RawObject>) {
    objects
        .into_iter()
        .map(Event::Added)
        .chain([Event::Synced])
        .for_each(|event| print_event(id, event));
}

fn print_typed(id: &str, objects: Vec<Decoded<Object<Spec, NotUsed>>>) {
    for Decoded(object) in objects {
        match object {
            Ok(Object { metadata, spec, .. }) => {
                print(id, "ADDED", json!({ "object": { "metadata": metadata, "spec": spec } }));
            }
            Err(error) => print_error(id, &error),
        }
    }
    print(id, "SYNCED", json!({}));
}

fn print_replaced<T>(id: &str, rejected: Vec<(T, Error)>) {
    rejected.iter().for_each(|(_, error)| print_error(id, error));
    print(id, "REPLACED", json!({}));
}

fn connect(command: &Value) -> Result<Client, Error> {
    let mut builder = Client::builder(text(command, "server"));
    if let Some(ca) = command["ca"].as_str() {
        builder = builder.ca_file(ca);
    }
    if let Some(certificate) = command["cert"].as_str() {
        builder = builder.identity_files(certificate, text(command, "key"));
    }
    if let Some(path) = command["tokenFile"].as_str() {
        builder = builder.token_file(path);
    }
    builder.build()
}

fn query(asked: &Value) -> Query {
    Query::resource(text(asked, "resource"))
        .namespace(text(asked, "namespace"))
        .name(text(asked, "name"))
        .label_selector(text(asked, "labelSelector"))
        .filter(text(asked, "filter"))
        .fields(items(&asked["fields"]).filter_map(Value::as_str))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn start_tracker(client: &Client, lease: Option<Duration>) -> Tracker {
    let (tracker, triggers) = client.tracker(lease);
    tokio::spawn(triggers.for_each(async |event| print_tracked(event)));
    tracker
}

async fn reconcile(tracker: &Tracker, observer: Observer, command: &Value) -> Result<(), Error> {
    let id = text(command, "id");
    let reads = match command["confined"] == true {
        true => tracker.bind(observer).begin(),
        false => tracker.begin(observer),
    };
    if let Some(object) = command.get("wrote") {
        reads.wrote(object)?;
    }
    for read in items(&command["reads"]) {
        let objects = match text(read, "verb") {
            "get" => Vec::from_iter(reads.get(query(&read["query"])).await?.object),
            _ => reads.list(query(&read["query"])).await?.items,
        };
        objects.into_iter().for_each(|object| print_event(id, Event::Added(object)));
    }
    reads.finish().await.map(|()| print_event(id, Event::Synced))
}

/// Runs kube's `Controller`, and polls the health of `client`.
async fn control(client: Client, id: String, query: Query) {
    // The type only labels the keys of the store and the queue.
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Any"));
    let writer = reflector::store::Writer::<DynamicObject>::new(kind.clone());
    let store = writer.as_reader();
    let objects = reflector(writer, client.watch(query).into_kube_events()).applied_objects();
    let reconcile = |object: Arc<DynamicObject>, id: Arc<String>| {
        print(&id, "RECONCILED", json!({ "object": *object }));
        std::future::ready(Ok::<_, io::Error>(Action::await_change()))
    };
    let runs = Controller::for_stream_with(objects, store, kind).run(
        reconcile,
        |_, _, _| Action::await_change(),
        Arc::new(id.clone()),
    );
    tokio::spawn(runs.count());
    let mut printed = None;
    loop {
        let healthy = client.health().is_ok();
        if printed.replace(healthy) != Some(healthy) {
            print(&id, "HEALTH", json!({ "healthy": healthy }));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut commands =
        io::stdin().lines().map(|line| anyhow::Ok(serde_json::from_str::<Value>(&line?)?));
    let settings = commands.next().context("expected `connect`")??;
    let client = connect(&settings)?;
    let (registrar, entries) = client.registrar("conformance")?;
    tokio::spawn(entries.for_each(async |(id, event)| print_event(&id, event)));
    let mut trackers = HashMap::from([(None, start_tracker(&client, None))]);
    let mut watches = HashMap::<String, JoinHandle<()>>::new();
    for command in commands {
        let command = command?;
        let (id, mut asked) = (text(&command, "id"), query(&command["query"]));
        if command["waitForKind"] == true {
            asked = asked.wait_for_kind();
        }
        let lease = command["lease"].as_f64().map(Duration::from_secs_f64);
        let tracker = trackers.entry(lease).or_insert_with(|| start_tracker(&client, lease));
        let observer = Observer::new(text(&command, "namespace"), id);
        let done = match text(&command, "op") {
            "watch" => {
                let name = id.to_owned();
                let printing =
                    client.watch(asked).map(move |event| print_event(&name, event)).collect();
                watches.insert(id.into(), tokio::spawn(printing));
                Ok(())
            }
            "stop" => {
                let watch = watches.remove(id).context("no such watch")?;
                watch.abort();
                watch.await.ok();
                print(id, "STOPPED", json!({}));
                Ok(())
            }
            "register" => registrar.add_watch(id, asked).await,
            "unregister" => {
                registrar.remove_watch(id).await.map(|()| print(id, "STOPPED", json!({})))
            }
            "replaceWatches" => {
                let watches = command["watches"].as_object().context("expected `watches`")?;
                let watches = watches.iter().map(|(id, asked)| (id, query(asked)));
                registrar.replace_watches(watches).await.map(|rest| print_replaced(id, rest))
            }
            "track" => tracker.track(&observer, asked).await,
            "replace" => {
                let references = items(&command["queries"]).map(query);
                tracker.replace(&observer, references).await.map(|rest| print_replaced(id, rest))
            }
            "reconcile" => reconcile(tracker, observer, &command).await,
            "control" => {
                tokio::spawn(control(connect(&settings)?, id.into(), asked));
                Ok(())
            }
            "get" => client.get(asked).await.map(|found| print_objects(id, found.object)),
            "list" => client.list(asked).await.map(|list| print_objects(id, list.items)),
            "listTyped" => client.list(asked).await.map(|list| print_typed(id, list.items)),
            other => bail!("unknown command {other:?}"),
        };
        done.unwrap_or_else(|error| print_error(id, &error));
    }
    Ok(())
}
