//! The gateway's own credentials change under it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use super::{clients::*, *};
use crate::{authorization::rule, connections::watch_many_kinds};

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

/// A credential plugin that prints what the test last gave it, and counts its runs.
#[derive(Default)]
struct Plugin(Scratch);

impl Plugin {
    fn set(&self, mut status: Value, expiry: SystemTime) {
        status["expirationTimestamp"] = humantime::format_rfc3339(expiry).to_string().into();
        self.0.write("output", json!({ "kind": "ExecCredential", "status": status }).to_string());
    }

    fn user(&self) -> Value {
        json!({ "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": ["-c", r#"cat "$FOLDER/output"; echo >> "$FOLDER/runs""#],
            "env": [{ "name": "FOLDER", "value": self.0.path("") }],
        }})
    }

    fn runs(&self) -> usize {
        std::fs::read(self.0.path("runs")).unwrap().len()
    }
}

fn in_seconds(seconds: u64) -> SystemTime {
    SystemTime::now() + Duration::from_secs(seconds)
}

#[tokio::test]
async fn a_plugin_runs_once_per_expiry_and_its_certificate_is_renewed() {
    let (cluster, plugin) = (Cluster::shared(), Plugin::default());
    let (relay, kind) = (Relay::to(cluster.port).await, Kind::installed(&api()).await);
    let certificate = |expiry: SystemTime| {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::OrganizationName, "system:masters");
        params.not_after = expiry.into();
        let Identity { certificate, key } = cluster.authority.sign(&params);
        json!({ "clientCertificateData": certificate, "clientKeyData": key })
    };
    let first_expiry = in_seconds(4);
    plugin.set(certificate(first_expiry), first_expiry);
    let kubeconfig = cluster.kubeconfig_with(&relay.https(), plugin.user(), "");
    let gateway = Gateway::start_with(&kubeconfig, &["--watch-timeout=1s"]).await;
    // Under a minute, in which kube by itself would run the plugin for every request.
    plugin.set(certificate(in_seconds(59)), in_seconds(59));
    let (_others, mut watch) =
        (watch_many_kinds(&gateway).await, gateway.synced(kind.wire()).await);

    eventually(async || SystemTime::now() > first_expiry + Duration::from_secs(2)).await;
    for name in ["a", "b"] {
        kind.create(name).await;
        watch.until(&format!("added {name}")).await;
        relay.disconnect();
    }
    assert_eq!(plugin.runs(), 2);
}

#[tokio::test]
async fn a_plugin_s_token_is_replaced_when_it_expires_or_is_rejected() {
    let (cluster, plugin) = (Cluster::shared(), Plugin::default());
    let (good, kind) = (json!({ "token": cluster.admin_token }), Kind::installed(&api()).await);
    plugin.set(json!({ "token": "revoked" }), in_seconds(3600));
    let kubeconfig = cluster.kubeconfig_with(&cluster.url(), plugin.user(), "");
    let gateway = Gateway::start_with(&kubeconfig, &["--watch-timeout=1s"]).await;
    plugin.set(good.clone(), in_seconds(3));
    let mut watch = gateway.synced(kind.wire()).await;

    let runs = plugin.runs();
    plugin.set(good, in_seconds(3600));
    eventually(async || plugin.runs() > runs).await;
    kind.create("a").await;
    watch.expect(&["added a"]).await;
}

#[tokio::test]
async fn an_oidc_token_is_refreshed_with_the_newest_refresh_token() {
    let (api, cluster) = (api(), Cluster::shared());
    let (kind, (account, accepted)) = (Kind::installed(&api).await, api.new_account().await);
    api.grant(&account, "", rule(&kind.group, kind.plural, &["list", "watch"])).await;
    let expired = format!("e30.{}.", URL_SAFE_NO_PAD.encode(r#"{"exp":1}"#));

    // Each refresh token works once. The first brings an ID token that has expired as well.
    let (id_tokens, issued) = ([expired.clone(), accepted], Arc::new(AtomicUsize::new(0)));
    let counter = issued.clone();
    let issuer = HttpServer::start(Some(cluster.authority.server()), 1, move |request| {
        let (host, form) = (request.headers()["host"].to_str().unwrap(), request.body());
        let next = counter.load(Ordering::SeqCst);
        let wanted = format!("grant_type=refresh_token&refresh_token=r{next}&client_id=gateway");
        let (code, body) = match request.uri().path() {
            "/idp/.well-known/openid-configuration" => {
                (200, json!({ "token_endpoint": format!("https://{host}/token") }))
            }
            "/token" if *form == wanted => {
                counter.fetch_add(1, Ordering::SeqCst);
                (200, json!({ "id_token": id_tokens[next], "refresh_token": format!("r{}", next + 1) }))
            }
            _ => (400, json!({ "error": "invalid_grant" })),
        };
        std::future::ready(Ok(response(code, body.to_string())))
    })
    .await;
    let user = json!({ "auth-provider": { "name": "oidc", "config": {
        "idp-issuer-url": format!("{}/idp", issuer.url),
        "idp-certificate-authority": cluster.scratch.path("ca.crt"),
        "client-id": "gateway", "id-token": expired, "refresh-token": "r0",
    }}});
    let gateway =
        Gateway::start_with(&cluster.kubeconfig_with(&cluster.url(), user, ""), &[]).await;
    gateway.synced(kind.wire()).await;
    assert_eq!(issued.load(Ordering::SeqCst), 2);
}
