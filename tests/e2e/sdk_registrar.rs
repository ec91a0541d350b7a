//! The Rust SDK's registrar.

use futures::{FutureExt, Stream, StreamExt};
use watchgate_client::RegistrarEvents;

use crate::{sdk::*, support::*};

fn of<'a>(
    id: &'a str,
    events: &'a mut RegistrarEvents,
) -> impl Stream<Item = Event<RawObject>> + Unpin + 'a {
    events.filter_map(move |(from, event)| std::future::ready((from == id).then_some(event)))
}

#[tokio::test]
async fn entries_come_and_go_and_a_name_is_taken_while_it_lives() {
    let (gateway, kind) = setup(&[]).await;
    let client = gateway.sdk();
    let (registrar, mut events) = client.registrar::<RawObject>("r").unwrap();
    assert!(
        client
            .registrar::<RawObject>("r")
            .is_err_and(|error| error.reason() == Reason::InvalidConfig)
    );
    registrar.remove_watch("unknown").await.unwrap();
    kind.create("a").await;
    let refused = registrar
        .replace_watches([("good", kind.query()), ("bad", kind.query().label_selector("a b"))])
        .await
        .unwrap();
    assert!(
        matches!(&refused[..], [(id, error)] if id == "bad" && error.reason() == Reason::InvalidQuery)
    );
    assert_eq!(Vec::from_iter(registrar.watched().into_keys()), ["good"]);
    assert_eq!(until(&mut of("good", &mut events), "synced").await, ["added a"]);
    kind.delete("a").await;
    until(&mut of("good", &mut events), "deleted a").await;

    let mut removal = registrar.remove_watch("good").boxed();
    let while_held = registrar.if_watching("good", async || {
        assert!((&mut removal).now_or_never().is_none());
        kind.create("b").await;
        until(&mut of("good", &mut events), "added b").await;
    });
    assert_eq!(while_held.await, Some(()));
    removal.await.unwrap();
    assert_eq!(registrar.if_watching("good", async || ()).await, None);
    drop((registrar, events));
    assert!(client.registrar::<RawObject>("r").is_ok());
}

#[tokio::test]
async fn refused_entries_are_retried_until_they_are_removed() {
    let (_secured, kind, client, binding) = authorized().await;
    let (client, query) = (client.retry_refusals(), kind.query().namespace("default"));
    kind.create("a").await;
    let (registrar, mut events) = client.registrar::<RawObject>("r").unwrap();
    registrar.add_watch("old", query.clone()).await.unwrap();
    until(&mut of("old", &mut events), "synced").await;

    let restore = revoke(&binding).await;
    until(&mut of("old", &mut events), "stale FORBIDDEN").await;
    registrar.add_watch("new", query.clone()).await.unwrap();
    until(&mut of("new", &mut events), "pending FORBIDDEN").await;
    registrar.add_watch("never", kind.query().namespace("kube-system")).await.unwrap();
    assert!(registrar.add_watch("invalid", query.name("a/b")).await.is_err());
    kind.delete("a").await;
    restore.await;
    until(&mut of("old", &mut events), "deleted a").await;
    eventually(async || {
        client.health().is_err_and(|error| error.to_string().starts_with("entry \"never\""))
    })
    .await;
    registrar.remove_watch("never").await.unwrap();
    until_health(&client, Ok(())).await;
}

#[tokio::test]
async fn after_a_reconnect_each_entry_replays_from_its_own_cursor() {
    let (gateway, kind) = setup(&[]).await;
    let relay = Relay::to(gateway.port()).await;
    let (registrar, mut events) =
        Client::new(&relay.address()).unwrap().registrar::<RawObject>("r").unwrap();
    for id in ["a", "b"] {
        registrar.add_watch(id, kind.query().name(id)).await.unwrap();
        until(&mut of(id, &mut events), "synced").await;
    }
    relay.set(Flow::Refuse);
    until(&mut of("b", &mut events), "stale").await;
    let mut observer = gateway.synced(kind.wire()).await;
    for name in ["a", "b"] {
        kind.create(name).await;
        kind.delete(name).await;
    }
    observer.until("deleted b").await;
    relay.set(Flow::Pass);
    let mut replayed: Vec<_> =
        soon(events.take(6).map(|(id, event)| (id, describe_sdk(&event))).collect()).await;
    replayed.sort_by(|a, b| a.0.cmp(&b.0));
    let words = Vec::from_iter(replayed.iter().map(|(_, word)| word));
    assert_eq!(
        words,
        ["added a", "deleted a", "live LOADED", "added b", "deleted b", "live LOADED"]
    );
}
