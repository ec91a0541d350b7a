//! Get and List.

use futures::TryStreamExt;

use crate::support::*;

async fn get(
    gateway: &Gateway,
    query: pb::Query,
    at_least: &str,
) -> Result<pb::GetResponse, tonic::Status> {
    let request = pb::GetRequest {
        query: Some(query),
        min_resource_version: at_least.into(),
        ..Default::default()
    };
    soon(gateway.stub().get(request)).await.map(tonic::Response::into_inner)
}

fn named(kind: &Kind, name: &str) -> pb::Query {
    pb::Query { namespace: "default".into(), name: name.into(), ..kind.wire() }
}

#[tokio::test]
async fn get_finds_one_object_and_needs_its_whole_key() {
    let (gateway, kind) = setup(&[]).await;
    let created = kind.create("a").await;
    let found = get(&gateway, named(&kind, "a"), "").await.unwrap();
    assert_eq!(serde_json::from_str::<Value>(&found.object.unwrap().json).unwrap(), created);
    assert_eq!(get(&gateway, named(&kind, "b"), "").await.unwrap().object, None);

    for partial in [named(&kind, ""), pb::Query { namespace: "*".into(), ..named(&kind, "a") }] {
        assert_eq!(
            reason(&get(&gateway, partial, "").await.unwrap_err()),
            "InvalidArgument INVALID_QUERY"
        );
    }
    let role = pb::Query {
        name: "system:basic-user".into(),
        namespace: "ignored".into(),
        ..resource("clusterrole")
    };
    assert_eq!(get(&gateway, role, "").await.unwrap().object.unwrap().name, "system:basic-user");
}

#[tokio::test]
async fn a_list_ends_at_synced_and_a_watch_continues_from_its_cursor() {
    let (gateway, kind) = setup(&[]).await;
    kind.create("a").await;
    let request = pb::ListRequest { query: Some(kind.wire()), ..Default::default() };
    let stream = gateway.stub().list(request).await.unwrap().into_inner();
    let responses: Vec<_> = soon(stream.try_collect()).await.unwrap();
    let events =
        responses.iter().flat_map(|r| &r.events).map(|e| describe(e.event.as_ref().unwrap()));
    assert_eq!(events.collect::<Vec<_>>(), ["snapshot", "added a", "synced"]);

    let mut watch = gateway.resume(kind.wire(), &responses.last().unwrap().cursor).await;
    watch.expect(&["synced"]).await;
}

#[tokio::test]
async fn a_quiet_kind_reaches_a_minimum_version_by_one_check_that_disturbs_nobody() {
    let (gateway, kind) = setup(&[]).await;
    kind.create("a").await;
    let mut bystander = gateway.synced(kind.wire()).await;
    let lists = kind.upstream_lists().await;
    let elsewhere = api().new_namespace().await;
    let later = version_of(&api().get(&format!("/api/v1/namespaces/{elsewhere}")).await);

    let reads = (0..30).map(|_| get(&gateway, named(&kind, "a"), &later));
    assert!(
        futures::future::try_join_all(reads)
            .await
            .unwrap()
            .iter()
            .all(|found| found.object.is_some())
    );
    assert!((1..=2).contains(&(kind.upstream_lists().await - lists)));
    kind.create("b").await;
    bystander.expect(&["added b"]).await;

    let never = get(&gateway, named(&kind, "a"), "999999999999999999999999").await.unwrap_err();
    assert_eq!(reason(&never), "Unavailable NOT_CAUGHT_UP");
}

#[tokio::test]
async fn get_refuses_a_huge_object_unless_it_is_asked_for_as_by_the_sdk() {
    let (gateway, query) = (Gateway::start(&[]).await, huge_config_map(&api()).await);
    let rejection = get(&gateway, query.clone(), "").await.unwrap_err();
    assert_eq!(reason(&rejection), "ResourceExhausted LIMIT_EXCEEDED");
    assert!(rejection.message().contains("use List"));
    let found =
        gateway.sdk().get::<k8s_openapi::api::core::v1::ConfigMap>(query.into()).await.unwrap();
    assert_eq!(found.object.unwrap().data.unwrap()["text"].len(), 1_000_000);
}

#[tokio::test]
async fn without_the_upstream_reads_fail_or_are_stale_but_never_empty() {
    let kind = Kind::installed(&api()).await;
    kind.create("a").await;
    let relay = Relay::to(Cluster::shared().port).await;
    relay.set(Flow::Refuse);
    let gateway = Gateway::start_with(&Cluster::shared().kubeconfig_via(&relay.https()), &[]).await;

    let mut watch = gateway.watch(kind.wire()).await;
    watch.expect(&["pending UPSTREAM_UNAVAILABLE"]).await;
    let rejection = get(&gateway, named(&kind, "a"), "").await.unwrap_err();
    assert_eq!(reason(&rejection), "Unavailable UPSTREAM_UNAVAILABLE");
    relay.set(Flow::Pass);
    watch.expect(&["snapshot", "added a", "live LOADED", "synced"]).await;

    relay.set(Flow::Refuse);
    watch.expect(&["stale UPSTREAM_UNAVAILABLE"]).await;
    let found = get(&gateway, named(&kind, "a"), "").await.unwrap();
    assert!(found.stale && found.object.is_some());
    assert!(gateway.sdk().list::<RawObject>(kind.query()).await.unwrap().stale);
    let unloaded = gateway.sdk().list::<RawObject>(Query::resource("pods")).await.unwrap_err();
    assert_eq!(unloaded.reason(), Reason::UpstreamUnavailable);
}
