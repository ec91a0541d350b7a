//! Reads that become references, without an SDK.

use pb::Mode;

use crate::{frugal::within, streams::*, support::*};

async fn etag_of(gateway: &Gateway, query: &pb::Query) -> String {
    let (mut stub, is_list, query) = (gateway.stub(), query.name.is_empty(), Some(query.clone()));
    if !is_list {
        return stub
            .get(pb::GetRequest { query, ..Default::default() })
            .await
            .unwrap()
            .into_inner()
            .etag;
    }
    let mut responses =
        stub.list(pb::ListRequest { query, ..Default::default() }).await.unwrap().into_inner();
    let mut etag = String::new();
    while let Some(response) = soon(responses.message()).await.unwrap() {
        etag = response.etag;
    }
    etag
}

fn depending(observer: &str, query: &pb::Query, etag: &str) -> pb::TrackRequest {
    let request = tracking(observer, Mode::Add, std::slice::from_ref(query));
    pb::TrackRequest { etag: etag.into(), allow_whole_kind: true, ..request }
}

#[tokio::test]
async fn a_read_fires_a_catch_up_only_if_its_answer_has_changed_on_any_replica() {
    let (reader, kind) = setup(&[]).await;
    let tracker = Gateway::start(&["--widen-after=0"]).await;
    kind.create_with("a", json!({ "l": "x" }), json!({ "n": 1 })).await;
    let all = within("default", &kind);
    let queries = [
        ("metadata", pb::Query { view: pb::View::Metadata.into(), ..all.clone() }),
        ("absent", named("b", &all)),
        ("name", named("a", &all)),
        ("whole", all.clone()),
        ("labels", pb::Query { label_selector: "l=x".into(), ..all.clone() }),
        ("filter", pb::Query { filter: "object.spec.n == 2".into(), ..all.clone() }),
        ("fields", pb::Query { fields: vec!["spec.n".into()], ..named("a", &all) }),
    ];
    let mut etags = Vec::new();
    for (_, query) in &queries {
        etags.push(etag_of(&reader, query).await);
    }
    // The fence is the same reference without an etag, and shows that the informer is loaded.
    let fired = async || {
        let (mut track, mut fired) = (Caller::of(&tracker, "").track().await, Vec::new());
        for ((observer, query), etag) in queries.iter().zip(&etags) {
            track.requests.send(depending(observer, query, etag)).await.unwrap();
            track.requests.send(depending("fence", query, "")).await.unwrap();
            fired.extend(track.until("fence catch_up").await);
        }
        for last in ["next", "last"] {
            track.replace(last, &[named("a", &all)]).await;
            fired.extend(track.until(last).await);
        }
        fired.retain(|event| event != "ack");
        assert_eq!(fired.len(), queries.len(), "{fired:?}");
        fired.retain(|event| !event.ends_with("live UNCHANGED"));
        fired.sort();
        (fired, track)
    };
    assert_eq!(fired().await.0, [""; 0]);

    let written = kind.edit("a").await;
    crate::frugal::list(&tracker, all.clone(), &version_of(&written)).await;
    let (events, mut track) = fired().await;
    assert_eq!(
        events,
        ["labels catch_up", "metadata catch_up", "name catch_up a", "whole catch_up"]
    );
    kind.create("b").await;
    track.until("absent added b").await;
}

#[tokio::test]
async fn a_read_includes_the_writes_of_its_kind_however_it_names_that() {
    let (gateway, kind) = setup(&[]).await;
    let get = async |written| {
        let query = Some(pb::Query {
            namespace: "default".into(),
            ..named("a", &resource(&kind.resource()))
        });
        gateway.stub().get(pb::GetRequest { query, written, ..Default::default() }).await
    };
    let future = |api_version: &str, kind: &str| pb::KindVersion {
        api_version: api_version.into(),
        kind: kind.into(),
        resource_version: "9".repeat(15),
    };
    let others = vec![future("v1", "Mouse"), future(&kind.wire().api_version, "Rat")];
    assert!(get(others).await.is_ok());
    let own = get(vec![future(&format!("{}/v2", kind.group), "Mouse")]).await;
    assert_eq!(reason(&own.unwrap_err()), "Unavailable NOT_CAUGHT_UP");
    for (bad, cause) in [
        (vec![future("v1", "")], "needs an api_version"),
        (vec![future("v1", "Pod"); 65], "at most 64"),
    ] {
        assert!(get(bad).await.unwrap_err().message().contains(cause));
    }
}

#[tokio::test]
async fn references_are_confined_and_whole_kinds_are_asked_for() {
    let ((gateway, kind), other) = (setup(&[]).await, api().new_namespace().await);
    let mut track = Caller::of(&gateway, "").track().await;
    let escaping = [
        named("a", &within(&other, &kind)),
        named("b", &within("*", &kind)),
        pb::Query { namespace_selector: "!x".into(), ..named("c", &kind.wire()) },
    ];
    let confined =
        |observer| pb::TrackRequest { confined: true, ..tracking(observer, Mode::Add, &escaping) };
    track.requests.send(confined("o")).await.unwrap();
    track.expect_in_any_order(&["ack", "o catch_up a", "o catch_up b", "o catch_up c"]).await;
    for name in ["a", "b", "c"] {
        kind.create(&format!("{other}/{name}")).await;
    }
    kind.create("c").await;
    track.expect(&["o added c"]).await;

    let several = pb::TrackRequest { etag: "0".repeat(32), ..tracking("o", Mode::Add, &escaping) };
    for refused in [confined("/o"), confined("*/o"), several] {
        track.requests.send(refused).await.unwrap();
        track.expect(&["ack 0:INVALID_QUERY 1:INVALID_QUERY 2:INVALID_QUERY"]).await;
    }
    for refused in
        [tracking("o", Mode::Add, &[kind.wire()]), depending("o", &kind.wire(), "nonsense")]
    {
        track.requests.send(refused).await.unwrap();
        track.expect(&["ack 0:INVALID_QUERY"]).await;
    }
}

#[tokio::test]
async fn partial_object_metadata_tells_of_every_version_and_has_no_body() {
    let gateway = Gateway::start(&[]).await;
    let view = pb::View::PartialObjectMetadata.into();
    let (api, namespace) = (api(), api().new_namespace().await);
    let secrets = format!("/api/v1/namespaces/{namespace}/secrets");
    api.create(&secrets, json!({ "metadata": { "name": "s" } })).await;
    let mut watch = gateway.synced(pb::Query { namespace, view, ..resource("secrets") }).await;
    // Within one second, these change nothing in the metadata but the version.
    for value in ["1", "2", "3", "4"] {
        let written =
            api.patch(&format!("{secrets}/s"), json!({ "stringData": { "k": value } })).await;
        let Case::Modified(object) = watch.next().await else { panic!() };
        assert_eq!(object.resource_version, version_of(&written));
        assert!(serde_json::from_str::<Value>(&object.json).unwrap()["data"].is_null());
    }
}

#[tokio::test]
async fn get_delivers_any_size_when_asked() {
    let (gateway, query) = (Gateway::start(&[]).await, huge_config_map(&api()).await);
    let request = pb::GetRequest { query: Some(query), any_size: true, ..Default::default() };
    let found = gateway.stub().max_decoding_message_size(65 << 20).get(request).await.unwrap();
    assert!(found.into_inner().object.unwrap().json.len() > 4 << 20);
}
