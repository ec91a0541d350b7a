//! The scenarios of leases, replacing, tracked reads and controllers.
//!
//! To show that a change fires nothing, a scenario makes a later one with another cause, and expects
//! that as the next event.

use std::time::Duration;

use futures::future::join_all;

use super::{
    driver::{Driver, Drivers, programs},
    latency,
};
use crate::{authorization::*, sdk::revoke, support::*, tls::Secured};

async fn connect(address: &str) -> Drivers {
    Drivers::connect_with(programs(), json!({ "server": address })).await
}

async fn connect_as(secured: &Secured, token: String) -> Drivers {
    let (ca, token) = (secured.files.path("ca.crt"), secured.files.write("token", token));
    let settings = json!({ "server": secured.gateway.address, "ca": ca, "tokenFile": token });
    Drivers::connect_with(programs(), settings).await
}

/// With the objects `a` and `b` in the gateway's cache.
async fn loaded() -> (Gateway, Kind, RawWatch) {
    let (gateway, kind) = setup(&[]).await;
    tokio::join!(kind.create("a"), kind.create("b"));
    let watch = gateway.synced(kind.wire()).await;
    (gateway, kind, watch)
}

fn all(kind: &Kind) -> Value {
    json!({ "resource": kind.resource(), "namespace": "default" })
}

fn named(kind: &Kind, name: &str) -> Value {
    json!({ "resource": kind.resource(), "namespace": "default", "name": name })
}

/// A reconcile that makes one read.
fn reconcile(id: &str, verb: &str, query: Value) -> Value {
    json!({ "op": "reconcile", "id": id, "reads": [{ "verb": verb, "query": query }] })
}

#[tokio::test]
async fn a_lease_is_renewed_without_firing_or_else_expires() {
    let (gateway, kind, _watch) = loaded().await;
    let mut drivers = connect(&gateway.address).await;
    let track =
        |id, lease| json!({ "op": "track", "id": id, "query": named(&kind, "a"), "lease": lease });
    for (id, lease) in [("long", 600), ("long", 600), ("short", 2)] {
        drivers.send(track(id, lease)).await;
    }
    drivers.expect("short", &["trigger CATCH_UP", "expired"]).await;
    kind.edit("a").await;
    drivers.expect("long", &["trigger CATCH_UP", "trigger MODIFIED"]).await;
    drivers.send(track("short", 2)).await;
    drivers.expect("short", &["trigger CATCH_UP"]).await;
    drivers.finish().await;
}

#[tokio::test]
async fn replacing_references_and_watches_leaves_the_kept_ones_undisturbed() {
    let (gateway, kind, _watch) = loaded().await;
    let mut drivers = connect(&gateway.address).await;
    let [a, b, c] = ["a", "b", "c"].map(|name| named(&kind, name));
    drivers.send(json!({ "op": "replace", "id": "o", "queries": [a] })).await;
    drivers.expect("o", &["replaced", "trigger CATCH_UP"]).await;
    drivers.send(json!({ "op": "replace", "id": "o", "queries": [a, b] })).await;
    drivers.expect("o", &["replaced", "trigger CATCH_UP"]).await;
    drivers.send(json!({ "op": "replace", "id": "o", "queries": [b] })).await;
    drivers.expect("o", &["replaced"]).await;

    let replace = |watches| json!({ "op": "replaceWatches", "id": "r", "watches": watches });
    drivers.send(replace(json!({ "a": a, "b": b }))).await;
    drivers.expect("a", &["added a", "synced"]).await;
    drivers.expect("b", &["added b", "synced"]).await;
    drivers.send(replace(json!({ "b": b, "c": c }))).await;
    drivers.expect("r", &["replaced", "replaced"]).await;
    drivers.expect("c", &["synced"]).await;

    kind.edit("a").await;
    kind.delete("b").await;
    drivers.expect("o", &["trigger DELETED"]).await;
    drivers.expect("b", &["deleted b"]).await;
    drivers.send(json!({ "op": "unregister", "id": "a" })).await;
    drivers.expect("a", &["stopped"]).await;
    drivers.finish().await;
}

#[tokio::test]
async fn a_tracked_read_fires_only_when_its_answer_changes() {
    let (gateway, kind, _watch) = loaded().await;
    let relay = Relay::to(gateway.port()).await;
    let mut drivers = connect(&relay.address()).await;
    drivers.send(reconcile("one", "get", named(&kind, "a"))).await;
    drivers.send(reconcile("absent", "get", named(&kind, "c"))).await;
    drivers.send(reconcile("whole", "list", all(&kind))).await;
    drivers.expect("one", &["added a", "synced"]).await;
    drivers.expect("absent", &["synced"]).await;
    drivers.expect("whole", &["added a", "added b", "synced"]).await;
    kind.edit("a").await;
    drivers.expect("one", &["trigger MODIFIED"]).await;
    drivers.expect("whole", &["trigger MODIFIED"]).await;
    kind.create("c").await;
    drivers.expect("absent", &["trigger ADDED"]).await;
    drivers.expect("whole", &["trigger ADDED"]).await;

    // A whole kind is restored after a reconnect, and what is no longer read is dropped.
    relay.disconnect();
    drivers.expect("whole", &["trigger CATCH_UP"]).await;
    drivers.expect("one", &["trigger CATCH_UP"]).await;
    drivers.send(reconcile("one", "get", named(&kind, "b"))).await;
    drivers.expect("one", &["added b", "synced"]).await;
    kind.edit("a").await;
    kind.delete("b").await;
    drivers.expect("one", &["trigger DELETED"]).await;

    drivers.start("track", &all(&kind)).await;
    drivers.expect("track", &["error INVALID_QUERY"]).await;
    drivers.finish().await;
}

#[tokio::test]
async fn a_tracked_read_that_failed_is_a_dependency_too() {
    let (gateway, kind) = (Gateway::start(&[]).await, Kind::new(&api()));
    let mut drivers = connect(&gateway.address).await;
    drivers.send(reconcile("o", "list", all(&kind))).await;
    drivers.expect("o", &["error UNKNOWN_KIND"]).await;
    kind.install().await;
    drivers.expect("o", &["trigger CATCH_UP"]).await;
}

#[tokio::test]
async fn a_confined_read_stays_in_the_observer_s_namespace() {
    let ((gateway, kind), home) = (setup(&[]).await, api().new_namespace().await);
    kind.create("elsewhere").await;
    kind.create(&format!("{home}/own")).await;
    let mut drivers = connect(&gateway.address).await;
    let mut command = reconcile("o", "list", all(&kind));
    (command["namespace"], command["confined"]) = (home.as_str().into(), true.into());
    drivers.send(command).await;
    drivers.expect("o", &["added own", "synced"]).await;
    kind.edit("elsewhere").await;
    kind.delete(&format!("{home}/own")).await;
    drivers.expect("o", &["trigger DELETED"]).await;
}

#[tokio::test]
async fn later_reads_include_what_the_observer_wrote() {
    let (cluster, kind) = (Cluster::shared(), Kind::installed(&api()).await);
    let upstream = Relay::to(cluster.port).await;
    let gateway = Gateway::start_with(&cluster.kubeconfig_via(&upstream.https()), &[]).await;
    let _loaded = gateway.synced(kind.wire()).await;
    let mut drivers = connect(&gateway.address).await;
    for (verb, method) in [("list", "List"), ("get", "Get")] {
        upstream.set(Flow::Pause);
        // The write outlasts a reconcile that leaves the observer without references.
        let wrote = kind.create(verb).await;
        drivers.send(json!({ "op": "reconcile", "id": verb, "reads": [], "wrote": wrote })).await;
        drivers.expect(verb, &["synced"]).await;
        drivers.send(reconcile(verb, verb, named(&kind, verb))).await;
        let calls = async || gateway.metric("watchgate_calls_total", &[method]).await as usize;
        eventually(async || calls().await >= drivers.0.len()).await;
        upstream.set(Flow::Pass);
        drivers.expect_until(verb, "synced", &[&format!("added {verb}")]).await;
    }
}

/// Plays a controller that reconciles an owner at first and on each trigger, and creates a child
/// whenever it lists none.
async fn create_children(driver: &mut Driver, kind: &Kind, owner: &str) {
    let mut children = all(kind);
    children["labelSelector"] = format!("owner={owner}").into();
    let mut triggered = true;
    loop {
        if !triggered {
            driver.until(owner, "trigger").await;
        }
        driver.send(&reconcile(owner, "list", children.clone())).await;
        let events = driver.until(owner, "synced").await;
        if events.iter().any(|event| event.starts_with("added")) {
            return;
        }
        triggered = events.iter().any(|event| event.starts_with("trigger"));
        kind.create_with(&unique("child"), json!({ "owner": owner }), json!({})).await;
    }
}

#[tokio::test]
async fn twenty_owners_get_twenty_children_behind_a_slow_apiserver() {
    let (cluster, kind) = (Cluster::shared(), Kind::installed(&api()).await);
    let (port, _relay) = latency::relay(cluster.port, Duration::from_millis(20)).await;
    let kubeconfig = cluster.kubeconfig_via(&format!("https://127.0.0.1:{port}"));
    let gateway = Gateway::start_with(&kubeconfig, &[]).await;
    let _loaded = gateway.synced(kind.wire()).await;
    let mut drivers = connect(&gateway.address).await;
    let run = async |driver: &mut Driver| {
        let prefix = driver.language;
        for number in 0..20 {
            create_children(driver, &kind, &format!("{prefix}-{number}")).await;
        }
        let mut children = truth(&api(), &kind.all()).await;
        children.retain(|_, child| {
            child["metadata"]["labels"]["owner"].as_str().unwrap().starts_with(prefix)
        });
        assert_eq!(children.len(), 20, "{prefix}");
    };
    join_all(drivers.0.iter_mut().map(&run)).await;
}

#[tokio::test]
async fn getting_a_six_megabyte_object_needs_no_permission_to_list() {
    let (secured, huge) = (Secured::start(&[AUTH]).await, huge_config_map(&api()).await);
    let (account, token) = api().new_account().await;
    api().grant(&account, &huge.namespace, rule("", "configmaps", &["get"])).await;
    let mut drivers = connect_as(&secured, token).await;
    let query = json!({ "resource": "cm", "namespace": huge.namespace, "name": "huge" });
    drivers.start("get", &query).await;
    drivers.expect("get", &["added huge", "synced"]).await;
}

#[tokio::test]
async fn a_controller_outlasts_the_loss_of_its_role_binding() {
    let (secured, api) = (Secured::start(&[AUTH, "--auth-recheck=2s"]).await, api());
    let (kind, (account, token)) = tokio::join!(Kind::installed(&api), api.new_account());
    let permission = rule(&kind.group, kind.plural, &["watch", "list", "get"]);
    let binding = api.grant(&account, "default", permission).await;
    kind.create("a").await;
    let mut drivers = connect_as(&secured, token).await;
    drivers.start("control", &all(&kind)).await;
    drivers.until_all("control", &["reconciled a", "health true"]).await;

    let restore = revoke(&binding).await;
    drivers.until("control", "health false").await;
    tokio::join!(kind.edit("a"), kind.create("b"));
    restore.await;
    drivers.until_all("control", &["reconciled a", "reconciled b", "health true"]).await;
    drivers.finish().await;
}

#[tokio::test]
async fn one_bad_object_in_ten_is_one_named_error() {
    let (gateway, kind) = setup(&[]).await;
    for number in 0..10 {
        let size = if number == 4 { json!("big") } else { json!(number) };
        kind.create_with(&format!("mouse-{number}"), json!({}), json!({ "size": size })).await;
    }
    let mut drivers = connect(&gateway.address).await;
    drivers.start("listTyped", &all(&kind)).await;
    for driver in &mut drivers.0 {
        let events = driver.until("listTyped", "synced").await;
        let count = |start, part| {
            events.iter().filter(|event| event.starts_with(start) && event.contains(part)).count()
        };
        // Python has no types, so every object decodes.
        let bad = usize::from(driver.language != "Python");
        let counts = (events.len(), count("added", ""), count("error UNDECODABLE", "mouse-4"));
        assert_eq!(counts, (10, 10 - bad, bad), "{}: {events:?}", driver.language);
    }
}
