//! A caller with slow snapshots, many selectors or costly filters pays for them alone.

use watchgate_proto::v1::watch_service_client::WatchServiceClient;

use crate::{streams::*, support::*};

#[tokio::test]
async fn slow_snapshots_of_a_changing_kind_stay_within_the_cache_limit_and_converge() {
    const LIMIT: f64 = (4 << 20) as f64;
    let (gateway, kind) = setup(&["--max-cache-bytes=4Mi"]).await;
    let names = Vec::from_iter((0..12).map(|n| format!("m{n:02}")));
    for name in &names {
        kind.create_with(name, json!({}), json!({ "text": "x".repeat(128 << 10) })).await;
    }
    let mut bystander = gateway.synced(kind.wire()).await;
    let (mut readers, mut max_pinned) = (Vec::new(), 0.0_f64);
    for _ in 0..5 {
        let channel = gateway.endpoint().initial_stream_window_size(64 << 10).connect_lazy();
        let caller = Caller(WatchServiceClient::new(channel), String::new());
        let mut reader = caller.watch(watching(kind.wire())).await.unwrap();
        reader.expect(&["snapshot"]).await;
        readers.push(reader);
        for name in &names {
            kind.edit(name).await;
            bystander.expect(&[&format!("modified {name}")]).await;
        }
        let size = async |part| gateway.metric(&format!("watchgate_informer_{part}"), &[]).await;
        let (objects, history, pinned) =
            (size("bytes").await, size("history_bytes").await, size("pinned_bytes").await);
        assert!(objects + history + pinned <= LIMIT, "{objects} + {history} + {pinned}");
        max_pinned = max_pinned.max(pinned);
    }
    assert!(max_pinned > LIMIT / 4.0, "{max_pinned}");

    let last = version_of(&kind.edit("m11").await);
    for mut reader in readers {
        let is_last = |event| matches!(event, Case::Added(it) | Case::Modified(it) if it.resource_version == last);
        while !is_last(reader.next().await) {}
    }
    eventually(async || gateway.metric("watchgate_informer_pinned_bytes", &[]).await == 0.0).await;
}

#[tokio::test]
async fn the_owner_of_costly_filters_falls_behind_and_nobody_else() {
    const FILTERS: usize = 40;
    const WRITES: usize = 20;
    let (gateway, kind) = setup(&[]).await;
    let filtered = |filter: String| pb::Query { filter, ..kind.wire() };
    // They read all of `spec`, so each write makes them run again.
    let costly = Vec::from_iter((0..FILTERS).map(|n| {
        filtered(format!(
            "object.spec.numbers.all(a, object.spec.numbers.all(b, a + b + {n} > -1)) && has(object.spec)"
        ))
    }));
    let greedy = Caller::of(&gateway, "");
    let (mut watches, mut track) = (Vec::new(), greedy.track().await);
    for query in &costly[..FILTERS / 2] {
        watches.push(greedy.watch(watching(query.clone())).await.unwrap());
        watches.last_mut().unwrap().until("synced").await;
    }
    track.replace("o", &costly[FILTERS / 2..]).await;
    track.until("o catch_up").await;
    let mut bystander = gateway.synced(filtered("has(object.spec)".into())).await;

    kind.create_with("a", json!({}), json!({ "numbers": Vec::from_iter(0..100) })).await;
    bystander.expect(&["added a"]).await;
    for _ in 1..WRITES {
        kind.edit("a").await;
        bystander.expect(&["modified a"]).await;
    }
    let evaluations = gateway.metric("watchgate_filter_evaluations_total", &[]).await as usize;
    assert!(evaluations < FILTERS * WRITES / 2, "{evaluations}");
    watches[0].expect(&["added a"]).await;
}

#[tokio::test]
async fn many_selectors_of_one_caller_get_exactly_their_changes() {
    let (gateway, kind) = setup(&[]).await;
    let values = Vec::from_iter((0..100).map(|n| format!("v{n}"))).join(",");
    let selector = |n: usize| match n % 3 {
        0 => format!("k in ({values},only{n})"),
        1 => format!("k in (shared,only{n})"),
        _ => format!("k notin (shared,v1,only{n})"),
    };
    let references =
        Vec::from_iter((0..300).map(|n| pb::Query { label_selector: selector(n), ..kind.wire() }));
    let mut track = Caller::of(&gateway, "").track().await;
    for (n, reference) in references.iter().enumerate() {
        track.replace(&format!("o{n}"), std::slice::from_ref(reference)).await;
        track.until(&format!("o{n} catch_up")).await;
    }
    for (name, first) in [("v1", 0), ("shared", 1), ("other", 2)] {
        kind.create_with(name, json!({ "k": name }), json!({})).await;
        let expected =
            Vec::from_iter((first..300).step_by(3).map(|n| format!("o{n} added {name}")));
        track.expect_in_any_order(&Vec::from_iter(expected.iter().map(String::as_str))).await;
    }
}
