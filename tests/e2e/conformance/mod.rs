//! The scenarios that every SDK must pass: those of connections here, and those of controllers in
//! [`controllers`]. See `tests/conformance/README.md`.

mod controllers;
mod driver;
mod latency;
mod resync;

use driver::Drivers;

use crate::{authorization::*, support::*, tls::Secured};

/// The ids of a watch and of a registrar's entry, which must behave alike.
const FEEDS: [&str; 2] = ["watch", "register"];

/// Every SDK watching, registering and tracking one kind.
struct Fixture {
    api: Api,
    kind: Kind,
    drivers: Drivers,
}

impl Fixture {
    async fn start(api: Api, kind: Kind, connection: Value) -> Self {
        let (mut drivers, query) = (
            Drivers::connect(connection).await,
            json!({ "resource": kind.resource(), "namespace": "default" }),
        );
        for id in FEEDS {
            drivers.start(id, &query).await;
        }
        drivers
            .start(
                "track",
                &json!({ "resource": kind.resource(), "namespace": "default", "name": "a" }),
            )
            .await;
        Self { api, kind, drivers }
    }

    /// With the objects `a` and `b` loaded.
    async fn synced(api: Api, kind: Kind, connection: Value) -> Self {
        tokio::join!(kind.create("a"), kind.create("b"));
        let mut fixture = Self::start(api, kind, connection).await;
        fixture.expect_until("synced", &["added a", "added b"]).await;
        fixture.drivers.until("track", "trigger CATCH_UP").await;
        fixture
    }

    async fn behind_relay() -> (Self, Gateway, Relay) {
        let (gateway, kind) = setup(&[]).await;
        let relay = Relay::to(gateway.port()).await;
        (Self::synced(api(), kind, json!({ "server": relay.address() })).await, gateway, relay)
    }

    async fn expect_until(&mut self, start: &str, expected: &[&str]) {
        for id in FEEDS {
            self.drivers.expect_until(id, start, expected).await;
        }
    }

    /// Asserts the changes until the feeds are live again, that the reference fired, and that all
    /// three go on in agreement with the apiserver.
    async fn recovers_with(mut self, expected: &[&str]) {
        self.expect_until("condition LIVE", expected).await;
        self.drivers.until("track", "trigger").await;
        self.kind.create("last").await;
        self.expect_until("added last", &[]).await;
        let truth = truth(&self.api, &self.kind.all()).await;
        FEEDS.iter().for_each(|id| self.drivers.assert_holds(id, &truth));
        self.drivers.finish().await;
    }
}

#[tokio::test]
async fn a_delete_while_disconnected() {
    let (mut fixture, gateway, relay) = Fixture::behind_relay().await;
    let mut observer = gateway.synced(fixture.kind.wire()).await;
    relay.set(Flow::Refuse);
    fixture.expect_until("condition STALE", &[]).await;
    fixture.kind.delete("a").await;
    observer.until("deleted a").await;
    relay.set(Flow::Pass);
    fixture.recovers_with(&["deleted a"]).await;
}

#[tokio::test]
async fn a_delete_and_recreate_while_disconnected() {
    let (mut fixture, gateway, relay) = Fixture::behind_relay().await;
    let mut observer = gateway.synced(fixture.kind.wire()).await;
    relay.set(Flow::Refuse);
    fixture.expect_until("condition STALE", &[]).await;
    fixture.kind.delete("a").await;
    fixture.kind.create("a").await;
    observer.until("added a").await;
    relay.set(Flow::Pass);
    fixture.recovers_with(&["deleted a", "added a"]).await;
}

#[tokio::test]
async fn a_gateway_restart_on_a_unix_socket() {
    let scratch = Scratch::default();
    let listen = format!("--listen=unix:{}", scratch.path("socket"));
    let (gateway, kind) = setup(&[&listen]).await;
    let mut fixture = Fixture::synced(api(), kind, json!({ "server": gateway.address })).await;
    drop(gateway);
    fixture.expect_until("condition STALE", &[]).await;
    tokio::join!(fixture.kind.delete("a"), fixture.kind.delete("b"), fixture.kind.create("c"));
    fixture.kind.create("a").await;
    let _restarted = Gateway::start(&[&listen]).await;
    fixture.recovers_with(&["deleted a", "added a", "deleted b", "added c"]).await;
}

#[tokio::test]
async fn a_silently_dead_connection_and_a_second_address() {
    let ((first, kind), second) = tokio::join!(setup(&[]), Gateway::start(&[]));
    let (relay, spare) = (Relay::to(first.port()).await, Relay::to(second.port()).await);
    spare.set(Flow::Refuse);
    let mut fixture = Fixture::synced(
        api(),
        kind,
        json!({ "server": format!("{},{}", relay.address(), spare.address()) }),
    )
    .await;
    relay.set(Flow::Blackhole);
    spare.set(Flow::Pass);
    fixture.kind.edit("a").await;
    fixture.expect_until("condition STALE", &[]).await;
    fixture.recovers_with(&["modified a"]).await;
}

#[tokio::test]
async fn an_apiserver_restart() {
    let mut cluster = Cluster::start().await;
    let (upstream, kind) = (Relay::to(cluster.port).await, Kind::installed(&cluster.api()).await);
    let gateway = Gateway::start_with(&cluster.kubeconfig_via(&upstream.https()), &[]).await;
    let mut fixture =
        Fixture::synced(cluster.api(), kind, json!({ "server": gateway.address })).await;
    cluster.kill_apiserver();
    fixture.expect_until("condition STALE", &[]).await;
    upstream.set(Flow::Refuse);
    cluster.start_apiserver().await;
    eventually(async || {
        fixture.api.request("DELETE", &fixture.kind.path("a"), None).await.0 == 200
    })
    .await;
    upstream.set(Flow::Pass);
    fixture.recovers_with(&["deleted a"]).await;
}

#[tokio::test]
async fn a_late_kind() {
    let gateway = Gateway::start(&[]).await;
    let mut fixture =
        Fixture::start(api(), Kind::new(&api()), json!({ "server": gateway.address })).await;
    fixture.expect_until("condition PENDING UNKNOWN_KIND", &[]).await;
    fixture.kind.install().await;
    fixture.expect_until("synced", &[]).await;
    fixture.drivers.until("track", "trigger CATCH_UP").await;
    fixture.kind.create("a").await;
    fixture.expect_until("added a", &[]).await;
    fixture.drivers.until("track", "trigger ADDED").await;
    fixture.drivers.assert_holds("watch", &truth(&api(), &fixture.kind.all()).await);
}

#[tokio::test]
async fn a_six_megabyte_object_over_tls_with_a_client_certificate() {
    let (secured, huge) = (Secured::start(&[AUTH]).await, huge_config_map(&api()).await);
    let (files, identity) =
        (&secured.files, Cluster::shared().authority.client("a", "system:masters"));
    let (certificate, key) =
        (files.write("a.crt", identity.certificate), files.write("a.key", identity.key));
    let mut drivers = Drivers::connect(json!({ "server": secured.gateway.address, "ca": files.path("ca.crt"), "cert": certificate, "key": key })).await;
    let object = api().get(&format!("/api/v1/namespaces/{}/configmaps/huge", huge.namespace)).await;
    let truth = [(key_of(&object), object)].into();
    for operation in ["watch", "register", "get", "list"] {
        drivers
            .start(
                operation,
                &json!({ "resource": "cm", "namespace": huge.namespace, "name": "huge" }),
            )
            .await;
        drivers.expect_until(operation, "synced", &["added huge"]).await;
        drivers.assert_holds(operation, &truth);
    }
}

#[tokio::test]
async fn a_renewed_token_and_then_a_revoked_permission() {
    let (secured, kind) =
        (Secured::start(&[AUTH, "--auth-recheck=3s"]).await, Kind::installed(&api()).await);
    let ((account, token, _), (_, successor, binding)) =
        tokio::join!(watcher_of(&kind), watcher_of(&kind));
    let (ca, token_file) = (secured.files.path("ca.crt"), secured.files.write("token", token));
    let mut fixture = Fixture::synced(
        api(),
        kind,
        json!({ "server": secured.gateway.address, "ca": ca, "tokenFile": token_file }),
    )
    .await;
    secured.files.write("token", successor);
    api().delete(&format!("/api/v1/namespaces/default/serviceaccounts/{account}")).await;
    fixture.expect_until("condition STALE UNAUTHENTICATED", &[]).await;
    fixture.drivers.until("track", "trigger CATCH_UP").await;
    fixture.kind.edit("a").await;
    fixture.expect_until("modified a", &[]).await;

    api().delete(&binding).await;
    fixture.expect_until("error FORBIDDEN", &[]).await;
    fixture.drivers.until("track", "error FORBIDDEN").await;
}

#[tokio::test]
async fn stopping_an_idle_watch() {
    let (gateway, kind) = setup(&["--linger=0s"]).await;
    let mut drivers = Drivers::connect(json!({ "server": gateway.address })).await;
    for (id, stop) in FEEDS.into_iter().zip(["stop", "unregister"]) {
        drivers.start(id, &json!({ "resource": kind.resource() })).await;
        drivers.expect_until(id, "synced", &[]).await;
        eventually(async || kind.upstream_watches().await == 1).await;
        drivers.send(json!({ "op": stop, "id": id })).await;
        drivers.expect_until(id, "stopped", &[]).await;
        eventually(async || kind.upstream_watches().await == 0).await;
    }
    drivers.finish().await;
}
