//! The Rust SDK as a subscriber. It reconnects by itself.

use std::sync::Arc;

use futures::{StreamExt, stream::select_all};
use watchgate_client::{
    Client, Condition, DeletionCause, Error, Event, Observer, Query, RawObject, State, TrackEvent,
    TriggerCause,
};

use super::{Session, parse, trigger};
use crate::robustness::{Rpc, Step, trace::Cause};

pub(super) async fn run(session: Arc<Session>) {
    let mut builder = Client::builder(&session.caller.addresses.join(","));
    if let Some(token) = &session.caller.token {
        builder = builder.token(token);
    }
    let client = builder.build().unwrap();
    let queries = session.queries.iter().cloned().map(Query::from).enumerate().collect();
    let ended = match session.rpc {
        Rpc::Watch => return watch(&session, &client, queries).await,
        Rpc::ReplaceWatches => register(&session, &client, queries).await,
        Rpc::Track => track(&session, &client, queries).await,
    };
    if let Err(error) = ended {
        session.record_for_all(&failed(&error));
    }
}

async fn watch(session: &Session, client: &Client, queries: Vec<(usize, Query)>) {
    let watch = |(index, query)| client.watch(query).map(move |event| (index, event));
    let mut events = select_all(queries.into_iter().map(watch));
    while let Some((index, event)) = events.next().await {
        step(event).into_iter().for_each(|step| session.record(index, step));
        session.until_reading().await;
    }
}

async fn register(
    session: &Session,
    client: &Client,
    queries: Vec<(usize, Query)>,
) -> Result<(), Error> {
    let (registrar, mut events) = client.registrar("robustness")?;
    let watches: Vec<_> = queries.into_iter().map(|(n, query)| (n.to_string(), query)).collect();
    for (id, error) in registrar.replace_watches(watches).await? {
        session.record(id.parse().unwrap(), failed(&error));
    }
    while let Some((id, event)) = events.next().await {
        step(event).into_iter().for_each(|step| session.record(id.parse().unwrap(), step));
        session.until_reading().await;
    }
    Ok(())
}

async fn track(
    session: &Session,
    client: &Client,
    queries: Vec<(usize, Query)>,
) -> Result<(), Error> {
    let (tracker, mut events) = client.tracker(None);
    for (index, query) in queries {
        if let Err(error) = tracker.track(&Observer::new("", index.to_string()), query).await {
            session.record(index, failed(&error));
        }
    }
    let record = |observer: &Observer, step| session.record(observer.name.parse().unwrap(), step);
    while let Some(event) = events.next().await {
        match event {
            TrackEvent::Trigger(fired) => {
                let is_catch_up = fired.cause == TriggerCause::CatchUp;
                let version = &fired.resource_version;
                record(
                    &fired.observer,
                    trigger(is_catch_up, &fired.namespace, &fired.name, version),
                );
            }
            TrackEvent::Condition(observer, _, news) => record(&observer, condition(news)),
            TrackEvent::Failed(observer, _, error) => record(&observer, failed(&error)),
            TrackEvent::Connection(news) => session.record_for_all(&condition(news)),
            TrackEvent::Error(error) => return Err(error),
            other => panic!("unexpected {other:?}"),
        }
        session.until_reading().await;
    }
    Ok(())
}

fn step(event: Event<RawObject>) -> Option<Step> {
    Some(match event {
        Event::Added(object) => Step::Added(parse(object.json())),
        Event::Modified(object) => Step::Modified(parse(object.json())),
        Event::Deleted(object, cause) => {
            let cause = match cause {
                DeletionCause::Deleted => Cause::Deleted,
                DeletionCause::Unselected => Cause::Unselected,
                DeletionCause::Inferred => Cause::Inferred,
                DeletionCause::Unserved => Cause::Unserved,
                _ => Cause::Missing,
            };
            Step::Deleted(parse(object.json()), cause)
        }
        Event::Synced => Step::Synced(None),
        Event::Condition(news) => condition(news),
        Event::Error(error) => failed(&error),
        _ => return None,
    })
}

fn condition(condition: Condition) -> Step {
    match condition.state {
        State::Live => Step::Live(condition.reason),
        State::Stale => Step::Stale(condition.reason),
        _ => Step::Pending(condition.reason),
    }
}

fn failed(error: &Error) -> Step {
    Step::Failed(error.reason().as_str().into())
}
