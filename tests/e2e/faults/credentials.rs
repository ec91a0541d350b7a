//! The gateway's own credentials change under it.

use super::{clients::*, *};

#[tokio::test]
async fn a_rotated_token_file_is_picked_up_and_no_stream_ends() {
    let (api, cluster, scratch) = (api(), Cluster::shared(), Scratch::default());
    let (kind, (account, new_token)) = (Kind::installed(&api).await, api.new_account().await);
    let rule =
        json!({ "apiGroups": [kind.group], "resources": ["mice"], "verbs": ["list", "watch"] });
    api.grant(&account, "", rule).await;

    // The old token is valid only while this Secret exists, as a pod's is while the pod does.
    let (secrets, name) = ("/api/v1/namespaces/default/secrets", unique("bound"));
    api.create(secrets, json!({ "metadata": { "name": name } })).await;
    let bound = json!({ "boundObjectRef": { "apiVersion": "v1", "kind": "Secret", "name": name } });
    let tokens = format!("/api/v1/namespaces/default/serviceaccounts/{account}/token");
    let issued = api.create(&tokens, json!({ "spec": bound })).await;
    let old_token = issued["status"]["token"].as_str().unwrap();

    let user = json!({ "tokenFile": scratch.write("token", old_token) });
    let kubeconfig = cluster.kubeconfig_with(&cluster.url(), user, "");
    let gateway = Gateway::start_with(&kubeconfig, &["--watch-timeout=1s"]).await;
    Clients::prepare(&kind, &["a"]).await;
    let mut clients = Clients::of(&gateway, &kind, &["a"]).await;

    scratch.write("token", new_token);
    api.delete(&format!("{secrets}/{name}")).await;
    let as_before = cluster.api_as(json!({ "token": old_token }));
    eventually(async || as_before.request("GET", &kind.all(), None).await.0 == 401).await;
    // Two more watches have ended, so one of them began after the old token was refused.
    let group = format!("group=\"{}\"", kind.group);
    let ended = async || api.metric("apiserver_request_total", &[&group, "verb=\"WATCH\""]).await;
    let before = ended().await;
    eventually(async || ended().await >= before + 2.0).await;

    kind.edit("a").await;
    assert_not_received(&clients.expect(&api, &["modified a"]).await, &RECONNECT);
}
