//! The cache does not pretend, whatever happens to the apiserver or the gateway.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use rustix::process::Signal;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::*;

#[tokio::test]
async fn a_consistent_read_is_never_stale_however_slow_the_watch() {
    let (cluster, api) = (Cluster::shared(), api());
    let proxy = Proxy::http2_to(cluster).await;
    let gateway = Gateway::start_kube(cluster, &through(&proxy), &[]).await;
    let (front, path) =
        (Caller::admin(cluster, gateway.kube_port()), config_maps(&api.new_namespace().await));
    let elsewhere = config_maps(&api.new_namespace().await);
    let mut hits = 0;
    for number in 1..=20 {
        api.create(&path, named(&unique("m"))).await;
        // The cluster's version is then one that the informer's watch never reaches.
        if number % 2 == 0 {
            api.create(&elsewhere, named(&unique("m"))).await;
        }
        let answer = front.get(&path).await;
        assert_eq!(answer.names().len(), number);
        hits += usize::from(answer.is_hit());
    }
    assert!(hits > 15, "only {hits} hits");

    // A second kind's watch stays open, but is of another namespace, and so delivers nothing.
    proxy.rewrite(|url| {
        if url.contains("watch=true") {
            url.replace("/namespaces/", "/namespaces/x").replace("sendInitialEvents", "x")
        } else {
            url.into()
        }
    });
    let secrets = path.replace("configmaps", "secrets");
    eventually(async || front.get(&secrets).await.is_hit()).await;
    api.create(&secrets, named("a")).await;
    assert!(front.get(&format!("{secrets}?resourceVersion=0")).await.names().is_empty());
    let answer = front.get(&secrets).await;
    assert_eq!((answer.names(), answer.is_hit()), (vec!["a"], false));
}

#[tokio::test]
async fn a_stale_cache_ends_its_watches_and_answers_nothing() {
    let (cluster, api) = (Cluster::shared(), api());
    let relay = Relay::to(cluster.port).await;
    let gateway = Gateway::start_kube(cluster, &cluster.kubeconfig_via(&relay.https()), &[]).await;
    let (front, path) =
        (Caller::admin(cluster, gateway.kube_port()), config_maps(&api.new_namespace().await));
    let (mut events, any) =
        (front.cached_watch(&format!("{path}?watch=1")).await, format!("{path}?resourceVersion=0"));

    relay.set(Flow::Refuse);
    assert_eq!(soon(events.next()).await, None);
    let answer = front.get(&any).await;
    assert_eq!(
        (answer.code, &answer.body["reason"], answer.is_hit()),
        (503, &json!("ServiceUnavailable"), false)
    );
    api.create(&path, named("a")).await;
    relay.set(Flow::Pass);
    eventually(async || front.get(&any).await.is_hit()).await;
    assert_eq!(front.get(&any).await.names(), ["a"]);
}

#[tokio::test]
async fn a_watch_from_before_the_history_is_passed_and_the_next_is_not() {
    let (gateway, front, path) = start(&["--linger=1ms"]).await;
    let first = version_of(&api().create(&path, named("a")).await);
    let second = version_of(&api().create(&path, named("b")).await);
    let (is_hit, mut events) =
        front.watch(&format!("{path}?watch=1&resourceVersion={first}")).await;
    assert_eq!(
        (is_hit, version_of(&soon(events.next()).await.unwrap()["object"])),
        (false, second)
    );
    assert_eq!(passes(&gateway, "HISTORY").await, 1.0);

    let third = version_of(&api().create(&path, named("c")).await);
    api().create(&path, named("d")).await;
    let (is_hit, mut events) =
        front.watch(&format!("{path}?watch=1&resourceVersion={third}")).await;
    assert_eq!(
        (is_hit, &soon(events.next()).await.unwrap()["object"]["metadata"]["name"]),
        (true, &json!("d"))
    );
}

#[tokio::test]
async fn a_shutdown_ends_all_watches_and_a_cached_one_with_a_bookmark_past_what_did_not_match() {
    let (gateway, front, path) = start(&[]).await;
    let mut events =
        front.cached_watch(&format!("{path}?watch=1&allowWatchBookmarks=1&labelSelector=l")).await;
    let last = version_of(&api().create(&path, named("a")).await);
    assert!(front.get(&format!("{path}?resourceVersion={last}")).await.is_hit());
    assert!(soon(events.next()).await.unwrap()["object"]["metadata"]["annotations"].is_object());
    let (is_hit, mut passed) = front.watch(&format!("{path}?watch=yes&labelSelector=l")).await;
    gateway.signal(Signal::TERM);
    assert_eq!((is_hit, soon(passed.next()).await), (false, None));
    let bookmark = soon(events.next()).await.unwrap();
    assert_eq!(
        (&bookmark["type"], &bookmark["object"]["kind"]),
        (&json!("BOOKMARK"), &json!("ConfigMap"))
    );
    assert!(version_of(&bookmark["object"]).parse::<u64>().unwrap() >= last.parse().unwrap());
    assert_eq!(soon(events.next()).await, None);
}

#[tokio::test]
async fn an_idle_watch_gets_a_bookmark_if_it_allows_them_and_goes_on() {
    let (_gateway, front, path) = start(&[]).await;
    let target = format!("{path}?watch=1&labelSelector=l");
    let mut plain = front.cached_watch(&target).await;
    let mut allowing = front.cached_watch(&format!("{target}&allowWatchBookmarks=1")).await;
    assert!(soon(allowing.next()).await.unwrap()["object"]["metadata"]["annotations"].is_object());
    let unmatched = version_of(&api().create(&path, named("a")).await);
    let bookmark = soon(allowing.next()).await.unwrap();
    assert_eq!(bookmark["type"], "BOOKMARK");
    assert!(version_of(&bookmark["object"]).parse::<u64>().unwrap() >= unmatched.parse().unwrap());
    api().patch(&format!("{path}/a"), json!({ "metadata": { "labels": { "l": "" } } })).await;
    for events in [&mut plain, &mut allowing] {
        assert_eq!(soon(events.next()).await.unwrap()["type"], "ADDED");
    }
}

#[tokio::test]
async fn a_passed_request_that_meets_a_goaway_is_sent_again() {
    let cluster = Cluster::start_with_flags(&["--goaway-chance=0.02"]).await;
    let relay = Relay::to(cluster.port).await;
    let gateway = Gateway::start_kube(&cluster, &cluster.kubeconfig_via(&relay.https()), &[]).await;
    // Only the requests of one HTTP/2 connection share a connection to the apiserver.
    let front = http2_to(&cluster, gateway.kube_port()).await;
    let create = async |_| {
        let request = Request::post(format!("https://localhost{}", config_maps("default")))
            .header("authorization", format!("Bearer {}", cluster.admin_token))
            .header("content-type", "application/json")
            .body(Full::from(named(&unique("m")).to_string()));
        soon(front.clone().send_request(request.unwrap())).await.unwrap()
    };
    let (mut created, mut refused) = (0, 0);
    eventually(async || {
        for response in futures::future::join_all((0..30).map(create)).await {
            match (response.status().as_u16(), response.headers().contains_key("retry-after")) {
                (201, _) => created += 1,
                (503, true) => refused += 1,
                other => panic!("{other:?}"),
            }
        }
        relay.accepted() > 10
    })
    .await;
    // The request that opens a connection is not repeated, or it might be for ever.
    assert!(refused < relay.accepted(), "{refused} were refused");
    assert_eq!(truth(&cluster.api(), &config_maps("default")).await.len(), created);
}

/// kube's `watcher` resumes from its version after any failure but a 410, so it relies on those.
#[tokio::test]
async fn kube_s_watcher_converges_through_a_restart_a_relist_and_a_restore() {
    let mut cluster = Cluster::start().await;
    let (api, relay, port) = (cluster.api(), Relay::to(cluster.port).await, free_port());
    let (kubeconfig, listen) =
        (cluster.kubeconfig_via(&relay.https()), format!("--kube-listen=127.0.0.1:{port}"));
    let flags = [&*listen, "--warm=default/configmaps"];
    let (gateway, path) =
        (Gateway::start_kube(&cluster, &kubeconfig, &flags).await, config_maps("default"));
    // The client stops while the cluster is restored, and so comes back with a version from before.
    let link = Relay::to(port).await;
    let client = cluster.api_at(link.port, json!({ "token": cluster.admin_token })).0;
    let (store, writer) = reflector::store::<ConfigMap>();
    let events = watcher(kube::Api::namespaced(client, "default"), watcher::Config::default())
        .reflect(writer);
    let pause = async |event: Result<_, _>| {
        if event.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let _running = AbortOnDropHandle::new(tokio::spawn(events.for_each(pause)));
    let converged = async || {
        let held = store.state().into_iter().map(|it| {
            (it.metadata.name.clone().unwrap(), it.metadata.resource_version.clone().unwrap())
        });
        let truth = truth(&api, &path)
            .await
            .into_values()
            .map(|it| (it["metadata"]["name"].as_str().unwrap().into(), version_of(&it)));
        BTreeMap::from_iter(held) == BTreeMap::from_iter(truth)
    };
    api.create(&path, named("a")).await;
    api.create(&path, named("kept")).await;
    eventually(converged).await;

    drop(gateway);
    api.delete(&format!("{path}/a")).await;
    api.create(&path, named("b")).await;
    let gateway = Gateway::start_kube(&cluster, &kubeconfig, &flags).await;
    eventually(converged).await;
    let watches_from_cache = async || {
        // A passed watch would last for minutes.
        link.disconnect();
        api.patch(&format!("{path}/kept"), json!({ "data": { "v": unique("v") } })).await;
        eventually(converged).await;
        gateway.metric("watchgate_streams", &["rpc=\"RestWatch\""]).await == 1.0
    };
    eventually(watches_from_cache).await;

    // A new apiserver has no history, so the gateway has to list again.
    relay.set(Flow::Refuse);
    api.delete(&format!("{path}/b")).await;
    api.create(&path, named("c")).await;
    cluster.kill_apiserver();
    cluster.start_apiserver().await;
    relay.set(Flow::Pass);
    eventually(converged).await;
    eventually(watches_from_cache).await;

    let backup = cluster.back_up();
    for _ in 0..100 {
        api.create(&path, named(&unique("m"))).await;
    }
    eventually(converged).await;
    let objects = async || gateway.metric("watchgate_informer_objects", &[]).await;
    eventually(async || objects().await == 102.0).await;
    link.set(Flow::Refuse);
    cluster.restore(&backup).await;
    eventually(async || objects().await == 2.0).await;
    link.set(Flow::Pass);
    eventually(converged).await;
    eventually(watches_from_cache).await;
}

#[tokio::test]
async fn a_watch_that_is_passed_for_a_slow_list_keeps_the_informer_that_loads_it() {
    let (cluster, api) = (Cluster::shared(), api());
    let (proxy, released) = (Proxy::http2_to(cluster).await, CancellationToken::new());
    let held = released.clone();
    proxy.set(move |url| match url.contains("sendInitialEvents") {
        true => Action::ForwardAfter(held.clone()),
        false => Action::Forward,
    });
    let gateway = Gateway::start_kube(cluster, &through(&proxy), &["--linger=1ms"]).await;
    let (front, path) =
        (Caller::admin(cluster, gateway.kube_port()), config_maps(&api.new_namespace().await));
    let (is_hit, _events) = front.watch(&format!("{path}?watch=1&timeout=2s")).await;
    assert_eq!((is_hit, passes(&gateway, "NOT_CURRENT").await), (false, 1.0));
    released.cancel();
    eventually(async || gateway.metric("watchgate_informers", &["state=\"live\""]).await == 1.0)
        .await;
}

/// The proxy adds an administrator's token to each request.
fn through(proxy: &Proxy) -> String {
    let url = format!("https://127.0.0.1:{}", proxy.port);
    Cluster::shared().kubeconfig_with(&url, json!({ "token": "any" }), "")
}
