//! The Rust SDK's driver for the conformance suite. See `tests/conformance/README.md`.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use watchgate_client::{
    Client, Error, Event, Observer, Query, RawObject, TrackEvent, TriggerCause,
};

fn text<'a>(value: &'a Value, key: &str) -> &'a str {
    value[key].as_str().unwrap_or_default()
}

fn print(id: &str, kind: &str, mut rest: Value) {
    (rest["id"], rest["type"]) = (id.into(), kind.into());
    println!("{rest}");
}

fn print_error(id: &str, error: &Error) {
    print(id, "ERROR", json!({ "reason": error.reason().as_str() }));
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

fn query(command: &Value) -> Query {
    let asked = &command["query"];
    let query = Query::resource(text(asked, "resource"))
        .namespace(text(asked, "namespace"))
        .name(text(asked, "name"))
        .label_selector(text(asked, "labelSelector"))
        .filter(text(asked, "filter"))
        .fields(asked["fields"].as_array().into_iter().flatten().filter_map(Value::as_str));
    if command["waitForKind"] == true { query.wait_for_kind() } else { query }
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut commands =
        std::io::stdin().lines().map(|line| anyhow::Ok(serde_json::from_str::<Value>(&line?)?));
    let client = connect(&commands.next().context("expected `connect`")??)?;
    let ((registrar, entries), (tracker, triggers)) =
        (client.registrar("conformance")?, client.tracker(None));
    tokio::spawn(entries.for_each(async |(id, event)| print_event(&id, event)));
    tokio::spawn(triggers.for_each(async |event| print_tracked(event)));
    let mut watches = HashMap::<String, JoinHandle<()>>::new();
    for command in commands {
        let command = command?;
        let (id, query) = (text(&command, "id"), query(&command));
        let done = match text(&command, "op") {
            "watch" => {
                let name = id.to_owned();
                let printing =
                    client.watch(query).map(move |event| print_event(&name, event)).collect();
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
            "register" => registrar.add_watch(id, query).await,
            "unregister" => {
                registrar.remove_watch(id).await.map(|()| print(id, "STOPPED", json!({})))
            }
            "track" => tracker.track(&Observer::new("", id), query).await,
            "get" => client.get(query).await.map(|found| print_objects(id, found.object)),
            "list" => client.list(query).await.map(|list| print_objects(id, list.items)),
            other => bail!("unknown command {other:?}"),
        };
        done.unwrap_or_else(|error| print_error(id, &error));
    }
    Ok(())
}
