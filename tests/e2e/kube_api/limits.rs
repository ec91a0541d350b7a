//! A greedy caller of Kubernetes' own API pays for itself.

use super::*;

#[tokio::test]
async fn hits_and_passes_count_against_their_caller_and_no_other() {
    let (gateway, admin, path) = start(&["--max-bytes-per-caller=2Mi"]).await;
    let (account, token) = api().new_account().await;
    api().grant(&account, "", reading("configmaps")).await;
    let greedy = admin.with_token(&token);
    for (target, result) in
        [(format!("{path}?watch=1"), "hit"), (format!("{path}?watch=yes"), "pass")]
    {
        let mut open = Vec::new();
        let refused = loop {
            let response = greedy.open("GET", &target, "").await;
            if response.status() != 200 {
                break response;
            }
            assert!(response.headers()["watchgate-cache"] == result && open.len() < 256);
            open.push(response);
        };
        assert_eq!(
            (refused.status().as_u16(), refused.headers()["retry-after"].as_bytes()),
            (429, &b"1"[..])
        );
        let message = refused.into_body().collect_bytes().await.unwrap();
        assert!(String::from_utf8_lossy(&message).contains("--max-bytes-per-caller"));
        assert!(admin.get(&path).await.is_hit());
        assert_eq!(admin.get("/version").await.code, 200);
        // It can still write, and is sent to list again rather than to wait for room.
        assert_eq!(greedy.send("DELETE", &path, "").await.code, 403);
        let resumed = greedy.get(&format!("{path}?watch=1&resourceVersion=1")).await;
        assert!(result == "hit" || resumed.body[0]["object"]["code"] == 410, "{resumed:?}");
        drop(open);
        eventually(async || gateway.metric("watchgate_caller_bytes", &[]).await == 0.0).await;
    }
}

#[tokio::test]
async fn a_reader_that_stops_holds_little_and_then_learns_that_it_fell_behind() {
    let (gateway, front, path) = start(&["--history-bytes=1Mi"]).await;
    api().create(&path, named("a")).await;
    let target = format!("{path}?watch=1");
    let (mut stopped, mut bystander) =
        (front.cached_watch(&target).await, front.cached_watch(&target).await);
    assert_eq!(soon(bystander.next()).await.unwrap()["type"], "ADDED");
    // Far more than the sockets between can hold.
    for number in 0..50 {
        let data = json!({ "data": { "text": number.to_string() + &"<".repeat(80_000) } });
        api().patch(&format!("{path}/a"), data).await;
        assert_eq!(soon(bystander.next()).await.unwrap()["type"], "MODIFIED");
    }
    assert!(gateway.metric("watchgate_caller_bytes", &[]).await < 2e6);
    let last = soon(stopped.by_ref().fold(Value::Null, async |_, event| event)).await;
    assert_eq!((&last["type"], &last["object"]["code"]), (&json!("ERROR"), &json!(410)));
}

#[tokio::test]
async fn what_the_gateway_may_not_read_is_passed() {
    let (cluster, api) = (Cluster::shared(), api());
    let (account, token) = api.new_account().await;
    let reviews = json!({ "apiGroups": ["authorization.k8s.io", "authentication.k8s.io"], "resources": ["subjectaccessreviews", "tokenreviews"], "verbs": ["create"] });
    api.grant(&account, "", reviews).await;
    let kubeconfig = cluster.kubeconfig_with(&cluster.url(), json!({ "token": token }), "");
    let gateway = Gateway::start_kube(cluster, &kubeconfig, &[]).await;
    let (front, path) =
        (Caller::admin(cluster, gateway.kube_port()), config_maps(&api.new_namespace().await));
    api.create(&path, named("a")).await;
    assert_eq!(front.get(&path).await.names(), ["a"]);
    assert_eq!(passes(&gateway, "GATEWAY_FORBIDDEN").await, 1.0);
}

#[tokio::test]
async fn a_small_read_does_not_have_a_large_informer_checked() {
    let (gateway, front, _) = start(&["--widen-after=0"]).await;
    let (api, kind) = (api(), Kind::installed(&api()).await);
    let names = futures::stream::iter(0..501).map(|number| format!("m{number}"));
    names.for_each_concurrent(8, async |name| drop(kind.create(&name).await)).await;
    let _loaded = front.cached_watch(&format!("{}?watch=1&labelSelector=none", kind.all())).await;
    let small = format!("/apis/{}/v1/namespaces/{}/mice", kind.group, api.new_namespace().await);
    let checked =
        async || gateway.metric("watchgate_upstream_bytes_total", &["list_metadata"]).await;
    for _ in 0..5 {
        assert!(front.get(&small).await.names().is_empty());
    }
    assert!(checked().await < 5e3);
    assert!(front.get(&kind.all()).await.is_hit());
}

#[tokio::test]
async fn one_user_s_watches_cannot_occupy_every_connection() {
    let (_gateway, admin, path) = start(&["--max-connections=8"]).await;
    let (account, token) = api().new_account().await;
    api().grant(&account, "", reading("configmaps")).await;
    // Over HTTP/1.1, each watch takes a connection.
    let (greedy, target, mut open) = (admin.with_token(&token), format!("{path}?watch=1"), vec![]);
    for _ in 0..7 {
        open.push(greedy.cached_watch(&target).await);
    }
    let refusal = greedy.get(&target).await;
    assert_eq!(refusal.code, 429);
    assert!(refusal.body["message"].as_str().unwrap().contains("--max-connections"), "{refusal:?}");
    eventually(async || admin.get(&path).await.is_hit()).await;
}

#[tokio::test]
async fn hits_and_passes_end_at_their_maximum_age() {
    let (_gateway, front, path) = start(&["--max-stream-age=2s"]).await;
    let mut cached = front.cached_watch(&format!("{path}?watch=1")).await;
    let (is_hit, mut passed) = front.watch(&format!("{path}?watch=yes")).await;
    assert_eq!((is_hit, soon(cached.next()).await, soon(passed.next()).await), (false, None, None));
}
