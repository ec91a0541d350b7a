//! ReplaceWatches, without an SDK. Several of these are flaws of Gatekeeper's watch manager.

use pb::Mode;

use crate::{streams::*, support::*};

async fn open(gateway: &Gateway) -> RawRegistrar {
    Caller::of(gateway, "").registrar().await
}

/// ConfigMaps that take many messages.
async fn bulky(count: usize) -> pb::Query {
    let (api, namespace) = (api(), api().new_namespace().await);
    for n in 0..count {
        let object = json!({ "metadata": { "name": format!("m{n}") }, "data": { "text": "x".repeat(200_000) } });
        api.create(&format!("/api/v1/namespaces/{namespace}/configmaps"), object).await;
    }
    pb::Query { namespace, ..resource("cm") }
}

#[tokio::test]
async fn replacing_disturbs_neither_kept_entries_nor_other_registrars() {
    let api = api();
    let ((gateway, a), b, c) =
        tokio::join!(setup(&["--linger=0s"]), Kind::installed(&api), Kind::installed(&api));
    tokio::join!(a.create("a"), b.create("b"), c.create("c"));
    let (mut first, mut second) = (open(&gateway).await, open(&gateway).await);
    first.replace(&[("A", a.wire()), ("B", b.wire())]).await;
    first.expect(&["ack"]).await;
    first
        .expect_in_any_order(&[
            "A snapshot",
            "A added a",
            "A synced",
            "B snapshot",
            "B added b",
            "B synced",
        ])
        .await;
    second.replace(&[("A", a.wire())]).await;
    second.expect(&["ack", "A snapshot", "A added a", "A synced"]).await;

    first.replace(&[("B", b.wire()), ("C", c.wire())]).await;
    first.expect(&["ack", "C snapshot", "C added c", "C synced"]).await;
    a.edit("a").await;
    a.delete("a").await;
    second.expect(&["A modified a", "A deleted a"]).await;
    b.edit("b").await;
    first.expect(&["B modified b"]).await;
    assert_eq!(a.upstream_watches().await, 1);
    drop(second);
    eventually(async || a.upstream_watches().await == 0).await;

    first.replace(&[]).await;
    first.expect(&["ack"]).await;
    eventually(async || b.upstream_watches().await + c.upstream_watches().await == 0).await;
}

#[tokio::test]
async fn a_kind_comes_and_goes_five_times_and_leaks_no_watch() {
    let (gateway, mut kind) = (Gateway::start(&[]).await, Kind::new(&api()));
    let mut registrar = open(&gateway).await;
    registrar.replace(&[("k", kind.wire())]).await;
    registrar.expect(&["ack", "k pending UNKNOWN_KIND"]).await;
    for round in 0..5 {
        (kind.plural, kind.namespaced) = if round == 2 { ("meece", false) } else { ("mice", true) };
        kind.install().await;
        kind.create("a").await;
        registrar.until("k added a").await;
        eventually(async || kind.upstream_watches().await == 1).await;
        kind.uninstall().await;
        let before = registrar.until("k pending UNKNOWN_KIND").await;
        if !before.contains(&"k deleted a".into()) {
            registrar.expect(&["k unserved a"]).await;
        }
        eventually(async || kind.upstream_watches().await == 0).await;
    }
    eventually(async || gateway.metric("watchgate_informers", &[]).await == 0.0).await;
}

#[tokio::test]
async fn a_bad_or_repeated_entry_is_rejected_and_the_rest_applies() {
    let (gateway, kind) = setup(&[]).await;
    // For a kind that the gateway has yet to discover, the rejection would follow the Ack.
    let (_known, mut registrar) = (gateway.synced(kind.wire()).await, open(&gateway).await);
    let bad = pb::Query { field_selector: "spec.x=1".into(), ..kind.wire() };
    registrar
        .replace(&[("bad", bad), ("", resource(&kind.resource())), (&kind.resource(), kind.wire())])
        .await;
    let by_default = |suffix| format!("{} {suffix}", kind.resource());
    registrar
        .expect(&[
            "ack 0:INVALID_QUERY 2:INVALID_QUERY",
            &by_default("snapshot"),
            &by_default("synced"),
        ])
        .await;
    registrar.send(Mode::Add, &[("bad", kind.wire())]).await;
    registrar.expect(&["ack", "bad snapshot", "bad synced"]).await;
    registrar
        .send(Mode::Remove, &[("", resource(&kind.resource())), ("unknown", pb::Query::default())])
        .await;
    registrar.expect(&["ack"]).await;
    kind.create("a").await;
    kind.delete("a").await;
    registrar.expect(&["bad added a", "bad deleted a"]).await;
}

#[tokio::test]
async fn a_large_snapshot_holds_up_neither_other_entries_nor_its_removal_nor_other_registrars() {
    let ((gateway, kind), large) = tokio::join!(setup(&[]), bulky(40));
    let _loaded = tokio::join!(gateway.synced(kind.wire()), gateway.synced(large.clone()));
    let narrow = || {
        Caller(
            Stub::new(gateway.endpoint().initial_stream_window_size(65_535).connect_lazy()),
            String::new(),
        )
    };
    let (blocked, mut registrar) = (narrow().registrar().await, narrow().registrar().await);
    for stream in [&blocked, &registrar] {
        stream.replace(&[("large", large.clone()), ("small", kind.wire())]).await;
    }
    let mut seen = registrar.until("small synced").await;
    registrar.replace(&[("small", kind.wire())]).await;
    seen.extend(registrar.until("ack").await);
    assert!(!seen.contains(&"large synced".into()), "{seen:?}");
    kind.create("a").await;
    registrar.expect(&["small added a"]).await;
}
