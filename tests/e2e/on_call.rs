//! The questions of someone on call: who is watching, why did it fire, and what changed.

use std::time::{Duration, SystemTime};

use watchgate_client::Change;

use crate::{
    admin::{column, status},
    authorization::*,
    streams::*,
    support::*,
};

#[tokio::test]
async fn status_lists_every_subscriber_by_kind_object_and_user_and_in_pages() {
    let (gateway, kind) = setup(&[]).await;
    kind.create_with("a", json!({ "x": "" }), json!({})).await;
    let caller = Caller::of(&gateway, "");
    let (mut registrar, mut track) = (caller.registrar().await, caller.track().await);
    let ids = Vec::from_iter((0..28).map(|n| n.to_string()));
    registrar
        .replace(&Vec::from_iter(ids.iter().map(|id| (&**id, named(id, &resource("ns"))))))
        .await;
    for _ in &ids {
        while !registrar.next_event().await.ends_with("synced") {}
    }
    let selecting = |labels: &str| pb::Query { label_selector: labels.into(), ..kind.wire() };
    let filtered = pb::Query { filter: "object.metadata.name == 'b'".into(), ..kind.wire() };
    let _watches = tokio::join!(
        gateway.synced(selecting("x")),
        gateway.synced(selecting("!x")),
        gateway.synced(filtered)
    );
    track.replace("o", &[selecting("x")]).await;
    track.until("o catch_up").await;
    kind.edit("a").await;
    track.until("o modified a").await;

    let mouse = kind.resource();
    for (flags, subscribers, references) in [
        (String::new(), 31, None),
        (format!("--kind {mouse}"), 3, Some(1)),
        ("--kind ns".into(), 28, Some(0)),
        (format!("--object {mouse}/a"), 1, Some(1)),
        ("--object ns/7".into(), 1, Some(0)),
        ("--user 127.0.0.1".into(), 31, Some(1)),
        ("--user nobody".into(), 0, Some(0)),
        ("--limit 20 --page 2".into(), 11, None),
    ] {
        let shown = status(&gateway, &flags).await;
        let count = |key: &str| shown[key].as_array().map(Vec::len);
        assert_eq!(
            (count("subscribers"), count("references")),
            (Some(subscribers), references),
            "{flags}"
        );
        assert_eq!(shown["truncated"], flags.starts_with("--limit"));
    }
    let fired = status(&gateway, "--observer default/o").await;
    assert_eq!(column(&fired["references"], "firedBy"), ["default/a"]);

    let (client, mut page_token, mut pages) = (gateway.sdk(), String::new(), Vec::new());
    while pages.is_empty() || !page_token.is_empty() {
        let filter = Some(pb::StreamFilter { page_size: 10, page_token, ..Default::default() });
        let request = pb::ListSubscribersRequest { filter, object: None };
        let page = client.list_subscribers(request).await.unwrap().unwrap();
        pages.push(Vec::from_iter(page.subscribers.into_iter().map(|it| it.query)));
        page_token = page.next_page_token;
    }
    assert_eq!(Vec::from_iter(pages.iter().map(Vec::len)), [10, 10, 10, 1]);
    assert_eq!(std::collections::BTreeSet::from_iter(pages.concat()).len(), 31);
}

#[tokio::test]
async fn a_caller_without_the_status_permission_sees_its_own_streams_and_no_others() {
    let (gateway, (account, token)) = (Gateway::start(&[AUTH]).await, api().new_account().await);
    api().grant(&account, "", rule("", "namespaces", &["watch"])).await;
    let mut open = Vec::new();
    for token in [&token, &Cluster::shared().admin_token] {
        let caller = Caller::of(&gateway, token);
        let (watch, mut track) =
            (caller.watch(watching(resource("ns"))).await, caller.track().await);
        track.replace("o", &[named("default", &resource("ns"))]).await;
        track.until("o catch_up").await;
        open.push((watch, track));
    }
    let user = format!("system:serviceaccount:default:{account}");
    let ask = |flags: &str| {
        let mut command = cli(&gateway, format!("status -o json {flags}").trim());
        command.env("WATCHGATE_TOKEN", &token);
        run(command)
    };
    for flags in ["", "--observer default/o", &format!("--user {user}")] {
        let output = ask(flags).await;
        let shown: Value =
            serde_json::from_str(&output.out).unwrap_or_else(|_| panic!("{output:?}"));
        assert_eq!(column(&shown["references"], "user"), [&user], "{flags}");
        assert!(!output.out.contains("admin") && shown["informers"].is_null(), "{output:?}");
        assert_eq!(output.err.contains("only your own"), !flags.starts_with("--user"));
    }
    let refused = ask("--user admin").await;
    assert!(refused.code == Some(1) && refused.err.contains("watchgate"), "{refused:?}");

    let client = Client::builder(&gateway.address).token(&token).build().unwrap();
    let past =
        client.changes::<RawObject>(Query::resource("secrets"), Duration::from_secs(1)).await;
    assert_eq!(past.unwrap_err().reason(), Reason::Forbidden);
}

#[tokio::test]
async fn past_changes_have_both_states_and_say_where_the_history_starts() {
    let (gateway, kind) = setup(&["--history-bytes=200Ki"]).await;
    let (began, mut watch) = (SystemTime::now(), gateway.synced(kind.wire()).await);
    kind.create_with("a", json!({ "x": "" }), json!({})).await;
    kind.create("unselected").await;
    let edited = kind.edit("a").await;
    kind.label("a", json!({ "x": null })).await;
    kind.delete("a").await;
    watch.until("deleted a").await;

    let (client, hour) = (gateway.sdk(), Duration::from_secs(3600));
    let past = async |period| {
        client.changes::<RawObject>(kind.query().label_selector("x"), period).await.unwrap()
    };
    let all = past(hour).await;
    let events = Vec::from_iter(all.items.iter().map(|change| describe_sdk(&change.event)));
    assert_eq!(events, ["added a", "modified a", "unselected a"]);
    let Change { event: Event::Modified(after), before: Some(before), time, .. } = &all.items[1]
    else {
        panic!("{all:?}");
    };
    assert!(after.resource_version() == version_of(&edited) && before != after);
    assert!(began <= all.start && all.start < *time && *time < SystemTime::now());
    let several = client.changes::<RawObject>(kind.query().namespace("a,b"), hour).await;
    assert_eq!(several.unwrap_err().reason(), Reason::InvalidQuery);
    assert!(past(Duration::from_nanos(1)).await.items.is_empty());

    // More than the history holds, and than one response.
    for n in 0..6 {
        kind.create_with(
            &format!("m{n}"),
            json!({ "x": "" }),
            json!({ "text": "x".repeat(50_000) }),
        )
        .await;
    }
    watch.until("added m5").await;
    let rest = past(hour).await;
    assert!(
        (2..6).contains(&rest.items.len()) && rest.start > *time && rest.start < rest.items[0].time
    );
}
