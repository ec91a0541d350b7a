//! The Rust SDK's watch and its helpers.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    ResourceExt,
    api::DynamicObject,
    runtime::{Controller, WatchStreamExt, controller, reflector, watcher},
};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use watchgate_client::Interface;

use crate::{authorization::*, support::*, tls::Secured};

async fn create_config_map(namespace: &str, name: &str) -> String {
    let path = format!("/api/v1/namespaces/{namespace}/configmaps");
    api().create(&path, json!({ "metadata": { "name": name }, "data": { "k": "v" } })).await;
    format!("{path}/{name}")
}

/// Deletes a binding. The future that it returns creates it again.
pub async fn revoke(binding: &str) -> impl Future<Output = Value> + use<> {
    let mut object = api().get(binding).await;
    api().delete(binding).await;
    object["metadata"] = json!({ "name": object["metadata"]["name"] });
    let bindings = binding.rsplit_once('/').unwrap().0.to_owned();
    async move { api().create(&bindings, object).await }
}

/// A client that may read a new kind in `default`, and the binding that lets it.
pub async fn authorized() -> (Secured, Kind, Client, String) {
    let (secured, api) = (Secured::start(&[AUTH, "--auth-recheck=2s"]).await, api());
    let (kind, (account, token)) = tokio::join!(Kind::installed(&api), api.new_account());
    let permission = rule(&kind.group, kind.plural, &["watch", "get"]);
    let binding = api.grant(&account, "default", permission).await;
    let client = secured.client().token(&token).build().unwrap();
    (secured, kind, client, binding)
}

pub async fn until_health(client: &Client, expected: Result<(), Reason>) {
    eventually(async || client.health().map_err(|error| error.reason()) == expected).await;
}

pub async fn set_team(namespace: &str, team: &str) {
    let patch = json!({ "metadata": { "labels": { "team": team } } });
    api().patch(&format!("/api/v1/namespaces/{namespace}"), patch).await;
}

#[tokio::test]
async fn a_namespace_takes_its_objects_away_and_brings_them_back() {
    let ((gateway, kind), api) = (setup(&[]).await, api());
    let (shop, web) = (api.new_namespace().await, api.new_namespace().await);
    for namespace in [&shop, &web] {
        kind.create(&format!("{namespace}/a")).await;
    }
    set_team(&shop, &shop).await;
    let (client, query) = (gateway.sdk(), kind.query().namespace_selector(format!("team={shop}")));
    let mut watch = client.watch(query.clone());
    assert_eq!(until(&mut watch, "synced").await, ["added a"]);
    let found = client.wait_until::<RawObject>(query.name("a"), |now| now.is_some()).await;
    assert_eq!(found.unwrap().unwrap().namespace(), shop);
    for (team, event) in [("other", "unselected a"), (&shop, "added a")] {
        set_team(&shop, team).await;
        assert!(until(&mut watch, event).await.is_empty());
    }

    let twice = kind.query().namespaces([&shop, &web]).unwrap().name("a");
    let error = soon(client.wait_until_gone::<RawObject>(twice)).await.unwrap_err();
    assert!(error.to_string().contains("is in both"), "{error}");
}

#[tokio::test]
async fn objects_come_typed_dynamic_or_raw() {
    let (gateway, namespace) = (Gateway::start(&[]).await, api().new_namespace().await);
    create_config_map(&namespace, "a").await;
    let (client, named) = (gateway.sdk(), Query::resource("cm").namespace(&namespace));

    let mut typed = client.watch::<ConfigMap>(Query::new().namespace(&namespace));
    assert!(matches!(soon(typed.next()).await, Some(Event::Added(map)) if map.data.is_some()));
    assert_eq!(soon(typed.result_chan().recv()).await, Some(Event::Synced));
    let dynamic = soon(client.watch::<DynamicObject>(named.clone()).next()).await;
    assert!(matches!(dynamic, Some(Event::Added(map)) if map.data["data"]["k"] == "v"));
    assert_eq!(until(&mut client.watch(named), "synced").await, ["added a"]);
}

#[tokio::test]
async fn stopping_or_dropping_frees_the_gateway_without_draining() {
    let (gateway, kind) = setup(&["--linger=0s"]).await;
    let client = gateway.sdk();
    let mut early = client.watch::<RawObject>(kind.query());
    early.stop();
    early.stop();
    assert_eq!(early.next().await, None);

    for name in 0..80 {
        kind.create(&format!("m{name}")).await;
    }
    for stop in [true, false] {
        let mut unread = client.watch::<RawObject>(kind.query());
        eventually(async || {
            unread.result_chan().capacity() == 0 && kind.upstream_watches().await == 1
        })
        .await;
        let kept = stop.then_some(unread).map(|mut watch| {
            watch.stop();
            watch
        });
        eventually(async || kind.upstream_watches().await == 0).await;
        if let Some(mut stopped) = kept {
            assert_eq!(stopped.next().await, None);
        }
    }
}

#[tokio::test]
async fn a_reconnect_replays_and_a_new_gateway_yields_exact_differences() {
    let (gateway, kind) = setup(&[]).await;
    for name in ["edited", "gone", "reborn", "same"] {
        kind.create(name).await;
    }
    let relay = Relay::to(gateway.port()).await;
    let mut watch = Client::new(&relay.address()).unwrap().watch::<RawObject>(kind.query());
    until(&mut watch, "synced").await;

    relay.set(Flow::Refuse);
    until(&mut watch, "stale DISCONNECTED").await;
    let mut observer = gateway.synced(kind.wire()).await;
    kind.create("brief").await;
    kind.delete("brief").await;
    observer.until("deleted brief").await;
    relay.set(Flow::Pass);
    assert_eq!(until(&mut watch, "live LOADED").await, ["added brief", "deleted brief"]);

    relay.set(Flow::Refuse);
    until(&mut watch, "stale").await;
    kind.edit("edited").await;
    kind.delete("gone").await;
    kind.delete("reborn").await;
    kind.create("reborn").await;
    let cold = Gateway::start(&[]).await;
    relay.retarget(cold.port());
    relay.set(Flow::Pass);
    let differences = ["modified edited", "inferred reborn", "added reborn", "missing gone"];
    assert_eq!(until(&mut watch, "live RESYNCED").await, differences);
}

#[tokio::test]
async fn fragments_are_joined() {
    let (gateway, query) = (Gateway::start(&[]).await, huge_config_map(&api()).await);
    let event = soon(gateway.sdk().watch::<ConfigMap>(query.into()).next()).await;
    assert!(
        matches!(event, Some(Event::Added(map)) if map.data.as_ref().unwrap()["text"].len() == 1_000_000)
    );
}

#[tokio::test]
async fn an_undecodable_object_is_one_named_error_and_a_fatal_one_ends_the_watch() {
    #[derive(Clone, Debug, serde::Deserialize)]
    struct Spec {
        size: u8,
    }
    type Mouse = kube::core::Object<Spec, kube::core::NotUsed>;

    let (gateway, kind) = setup(&[]).await;
    kind.create_with("bad", json!({}), json!({ "size": "large" })).await;
    kind.create_with("good", json!({}), json!({ "size": 3 })).await;
    let events: Vec<_> = soon(gateway.sdk().watch::<Mouse>(kind.query()).take(3).collect()).await;
    let [Event::Error(error), Event::Added(good), Event::Synced] = &events[..] else {
        panic!("{events:?}")
    };
    assert!(error.reason() == Reason::Undecodable && error.to_string().contains("default/bad"));
    assert_eq!(good.spec.size, 3);

    let ended: Vec<_> =
        soon(gateway.sdk().watch::<RawObject>(Query::resource("nothing")).collect()).await;
    assert_eq!(ended.iter().map(describe_sdk).collect::<Vec<_>>(), ["error UNKNOWN_KIND"]);

    let mut results = gateway.sdk().watch::<Mouse>(kind.query()).into_results();
    assert!(matches!(soon(results.try_next()).await, Ok(Some(Event::Error(_)))));
    let mut results = gateway.sdk().watch::<RawObject>(Query::resource("nothing")).into_results();
    assert_eq!(soon(results.try_next()).await.unwrap_err().reason(), Reason::UnknownKind);
}

#[tokio::test]
async fn the_kube_adapter_loses_no_deletion_while_it_is_refused() {
    let (_secured, kind, client, binding) = authorized().await;
    kind.create("a").await;
    let events = client.watch::<DynamicObject>(kind.query().namespace("default"));
    let mut events = events.into_kube_events();
    assert!(client.health().is_err());
    soon(events.by_ref().take(3).try_collect::<Vec<_>>()).await.unwrap();
    assert_eq!(client.health(), Ok(()));

    let restore = revoke(&binding).await;
    until_health(&client, Err(Reason::Forbidden)).await;
    kind.delete("a").await;
    restore.await;
    assert!(matches!(soon(events.next()).await, Some(Ok(watcher::Event::Delete(_)))));
    until_health(&client, Ok(())).await;

    let mut invalid = client.watch::<DynamicObject>(kind.query().name("a/b")).into_kube_events();
    assert!(soon(invalid.next()).await.unwrap().is_err() && soon(invalid.next()).await.is_none());
    assert_eq!(client.health().unwrap_err().reason(), Reason::InvalidQuery);
    drop(invalid);
    until_health(&client, Ok(())).await;
}

#[tokio::test]
async fn one_object_can_be_followed_and_waited_for() {
    let (gateway, kind) = setup(&[]).await;
    let (client, query) = (gateway.sdk(), kind.query().namespace("default").name("a"));
    soon(client.wait_until_gone::<RawObject>(query.clone())).await.unwrap();

    let ((states, mut seen), cancel) = (mpsc::channel(8), CancellationToken::new());
    let following = client.follow(query.clone(), cancel.cancelled(), |state: Option<RawObject>| {
        states.try_send(state.map(|object| object.resource_version().to_owned())).unwrap();
    });
    let acting = async {
        assert_eq!(seen.recv().await.unwrap(), None);
        let is_ready =
            |state: Option<&DynamicObject>| state.is_some_and(|o| o.labels().contains_key("ready"));
        let (ready, versions) = tokio::join!(client.wait_until(query.clone(), is_ready), async {
            [kind.create("a").await, kind.label("a", json!({ "ready": "" })).await]
                .map(|o| version_of(&o))
        });
        assert_eq!(ready.unwrap().unwrap().resource_version().as_ref(), Some(&versions[1]));
        let unplaced = client.wait_until_gone::<RawObject>(kind.query().name("a")).await;
        assert_eq!(unplaced.unwrap_err().reason(), Reason::InvalidQuery);
        tokio::join!(client.wait_until_gone::<RawObject>(query.clone()), kind.delete("a"))
            .0
            .unwrap();
        for expected in versions.map(Some).into_iter().chain([None]) {
            assert_eq!(seen.recv().await.unwrap(), expected);
        }
        cancel.cancel();
    };
    soon(async { tokio::join!(following, acting) }).await.0.unwrap();
}

#[tokio::test]
async fn kube_s_reflector_and_controller_run_on_the_gateway() {
    let (gateway, namespace) = (Gateway::start(&[]).await, api().new_namespace().await);
    let first = create_config_map(&namespace, "first").await;
    let events =
        gateway.sdk().watch::<ConfigMap>(Query::new().namespace(&namespace)).into_kube_events();
    let (store, writer) = reflector::store();
    let reconcile = async |_, _| Ok::<_, std::io::Error>(controller::Action::await_change());
    let runs = Controller::for_stream(reflector(writer, events).applied_objects(), store.clone())
        .run(reconcile, |_, _, _| controller::Action::await_change(), Arc::new(()))
        .map(|run| run.unwrap().0.name);
    let mut runs = std::pin::pin!(runs);

    assert_eq!(soon(runs.next()).await.unwrap(), "first");
    api().delete(&first).await;
    create_config_map(&namespace, "second").await;
    assert_eq!(soon(runs.next()).await.unwrap(), "second");
    assert_eq!(store.state().iter().map(|map| map.name_any()).collect::<Vec<_>>(), ["second"]);
}
