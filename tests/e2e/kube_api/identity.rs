//! The gateway lends no caller its own rights.

use base64::{Engine, engine::general_purpose::STANDARD};

use super::*;

/// It holds an administrator's client certificate, which would win over any token.
async fn start_privileged(flags: &[&str]) -> (Gateway, [Caller; 2]) {
    let cluster = Cluster::shared();
    let Identity { certificate, key } = cluster.authority.client("gateway", "system:masters");
    let user = json!({ "client-certificate-data": STANDARD.encode(certificate), "client-key-data": STANDARD.encode(key) });
    let gateway =
        Gateway::start_kube(cluster, &cluster.kubeconfig_with(&cluster.url(), user, ""), flags)
            .await;
    let servers = [cluster.port, gateway.kube_port()].map(|port| Caller::anonymous(cluster, port));
    (gateway, servers)
}

#[tokio::test]
async fn each_caller_is_who_they_would_be_at_the_apiserver() {
    let ca = Cluster::shared().scratch.path("ca.crt");
    let (gateway, servers) = start_privileged(&["--audience=watchgate", "--client-ca", &ca]).await;
    let (api, admin) = (api(), &Cluster::shared().admin_token);
    let (path, (account, weak)) =
        (config_maps(&api.new_namespace().await), api.new_account().await);
    let (reader, _) = api.new_account().await;
    api.grant(&reader, "", reading("configmaps")).await;
    let for_gateway_only = api.token(&reader, &["watchgate"]).await;
    assert!(servers[1].with_token(admin).get(&path).await.is_hit());

    let callers = servers.map(|server| {
        [
            (server.clone(), 403),
            (server.with_token("wrong"), 401),
            (server.with_token(&for_gateway_only), 401),
            (server.with_token(&weak), 403),
            (server.with("authorization", &format!("Bearer  {admin}")), 403),
            (server.with_token(&weak).with("impersonate-user", "admin"), 403),
            (server.with_token(admin).with("impersonate-user", &account), 403),
            (server.with("x-remote-user", "admin").with("x-remote-group", "system:masters"), 403),
        ]
    });
    let review = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview" })
        .to_string();
    for ((direct, code), (front, _)) in callers[0].iter().zip(&callers[1]) {
        for (method, target) in [
            ("GET", format!("{path}?resourceVersion=0")),
            ("GET", format!("{path}?watch=1")),
            ("DELETE", path.clone()),
        ] {
            let (expected, actual) =
                tokio::join!(direct.send(method, &target, ""), front.send(method, &target, ""));
            assert_eq!((actual.code, &actual.body), (*code, &expected.body), "{method} {target}");
        }
        let [expected, actual] =
            [direct, front].map(|it| it.with("content-type", "application/json"));
        let reviews = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
        let (expected, actual) = tokio::join!(
            expected.send("POST", reviews, &review),
            actual.send("POST", reviews, &review)
        );
        assert_eq!(actual.body["status"], expected.body["status"]);
    }

    let Identity { certificate, key } =
        Cluster::shared().authority.client("admin", "system:masters");
    let user = json!({ "client-certificate-data": STANDARD.encode(certificate), "client-key-data": STANDARD.encode(key) });
    assert_eq!(
        Cluster::shared().api_at(gateway.kube_port(), user).request("GET", &path, None).await.0,
        403
    );
    assert_eq!(gateway.logged("answered from the cache").len(), 1);
    assert!(!gateway.log().contains(admin));
}

#[tokio::test]
async fn no_spelling_of_a_path_gets_more_than_the_apiserver_gives() {
    let (_gateway, servers) = start_privileged(&["--widen-after=0"]).await;
    let api = api();
    let (own, other, (account, token)) =
        tokio::join!(api.new_namespace(), api.new_namespace(), api.new_account());
    api.grant(&account, &own, json!({ "apiGroups": [""], "resources": ["configmaps", "nodes", "namespaces"], "verbs": ["list"] })).await;
    let mut one_name = reading("configmaps");
    one_name["resourceNames"] = json!(["open"]);
    api.grant(&account, &other, one_name).await;
    for name in ["open", "hidden"] {
        api.create(&config_maps(&other), named(name)).await;
    }
    let [direct, front] = servers.map(|server| server.with_token(&token));
    let (own, other) = (format!("/api/v1/namespaces/{own}"), other);
    assert!(front.get(&format!("{own}/configmaps")).await.is_hit());
    let by_name = format!("{}?fieldSelector=metadata.name", config_maps(&other));
    assert!(front.get(&format!("{by_name}%3Dopen")).await.is_hit());

    for target in [
        format!("{own}/../{other}/configmaps?"),
        format!("{own}%2F..%2F{other}/configmaps?"),
        format!("{own},{other}/configmaps?"),
        format!("{own}/configmaps/../../{other}/configmaps?"),
        format!("{own}/configmaps?watch=no&"),
        format!("{own}/configmaps?watch=false&watch=true&"),
        format!("{own}/configmaps/hidden?"),
        format!("{own}/ConfigMaps?"),
        format!("{own}/cm?"),
        format!("{own}/nodes?"),
        format!("{own}/namespaces?"),
        format!("{own}?"),
        "/api/v1/namespaces//configmaps?".into(),
        "/api/v1/namespaces/*/configmaps?".into(),
        "/apis//v1/configmaps?".into(),
        "/api/v1/configmaps/hidden?".into(),
        format!("/api/v1/configmaps?fieldSelector=metadata.namespace%3D{other}&"),
        format!("{by_name}!%3Dopen&"),
        format!("{by_name}%3Dopen,metadata.name%3D%3Dhidden&"),
        format!("{by_name}%3Dopen;&"),
        format!("{by_name}%3Dhidden&fieldSelector=metadata.name%3Dopen&"),
        format!("{}/hidden?fieldSelector=metadata.name%3Dopen&", config_maps(&other)),
    ] {
        let target = target + "resourceVersion=0";
        let (expected, actual) = tokio::join!(direct.get(&target), front.get(&target));
        assert!(!actual.is_hit() && actual.code == expected.code, "{target}: {actual:?}");
    }
}

#[tokio::test]
async fn a_lost_right_or_account_ends_a_watch() {
    let (_gateway, admin, path) = start(&["--auth-recheck=1s"]).await;
    for refusal in [403, 401] {
        let (account, token) = api().new_account().await;
        let binding = api().grant(&account, "", reading("configmaps")).await;
        let (caller, target) = (admin.with_token(&token), format!("{path}?watch=true"));
        let mut events = caller.cached_watch(&target).await;
        let account = format!("/api/v1/namespaces/default/serviceaccounts/{account}");
        api().delete(if refusal == 403 { &binding } else { &account }).await;
        assert_eq!(soon(events.next()).await, None);
        assert_eq!(caller.get(&target).await.code, refusal);
    }
}

#[tokio::test]
async fn a_reader_that_has_stopped_is_cut_off_when_it_loses_its_right() {
    let (gateway, admin, path) = start(&["--auth-recheck=1s"]).await;
    let (account, token) = api().new_account().await;
    let binding = api().grant(&account, "", reading("configmaps")).await;
    // In JSON, far more than the sockets between can hold.
    for number in 0..40 {
        let mut object = named(&format!("m{number}"));
        object["data"] = json!({ "text": "<".repeat(80_000) });
        api().create(&path, object).await;
    }
    let caller = admin.with_token(&token);
    eventually(async || caller.get(&format!("{path}?labelSelector=none")).await.is_hit()).await;
    let mut stopped = Vec::new();
    for parameter in ["watch=1", "resourceVersion=0"] {
        stopped.push(caller.open("GET", &format!("{path}?{parameter}"), "").await);
    }
    api().delete(&binding).await;
    eventually(async || gateway.metric("watchgate_streams", &[]).await == 0.0).await;
    for response in stopped {
        assert!(is_hit(response.headers()));
        assert!(soon(response.into_body().collect_bytes()).await.is_err());
    }
}

#[tokio::test]
async fn it_does_not_start_where_it_could_not_tell_callers_apart() {
    let cluster = Cluster::shared();
    let [certificate, key] = ["tls.crt", "tls.key"].map(|name| cluster.scratch.path(name));
    let tls = format!("--tls-cert={certificate} --tls-key={key}");
    for (kubeconfig, flags, cause) in [
        (cluster.kubeconfig(), "--auth=kubernetes", "needs --tls-cert"),
        (cluster.kubeconfig(), &format!("{tls} --auth=none"), "needs --auth kubernetes"),
        (
            cluster.kubeconfig_via(&cluster.url().replace("https", "http")),
            &tls,
            "needs an https apiserver",
        ),
        (
            cluster.kubeconfig_with(&cluster.url(), json!({}), ""),
            &tls,
            "needs a kubeconfig with credentials",
        ),
    ] {
        let mut serve = watchgate();
        serve.args([
            "serve",
            "--listen=127.0.0.1:0",
            "--kube-listen=127.0.0.1:0",
            "--kubeconfig",
            &kubeconfig,
        ]);
        serve.args(flags.split(' '));
        let output = run(serve).await;
        assert!(output.code == Some(1) && output.err.contains(cause), "{output:?}");
    }
}
