//! Each kubeconfig goes through kubectl and through `get --direct`, and the outcomes must agree.

use std::{fs, os::unix::fs::PermissionsExt, process::Command, sync::OnceLock, thread};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::{StreamExt, stream};

use crate::{connections::forward_proxy, support::*};

const PLUGIN: &str = r#"#!/bin/sh
echo '{"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential",
  "status": {"token": "plugin-'"$#-${EMPTY-unset}"'"}}'"#;

fn pki(name: &str) -> String {
    format!("{}/data/pki/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A cluster beside the shared one. It trusts and serves the certificates in `data/pki`.
pub fn second_cluster() -> &'static Cluster {
    static SECOND: OnceLock<Cluster> = OnceLock::new();
    let start = || {
        let serve = |name| format!("--tls-sni-cert-key={0}.crt,{0}.key", pki(name));
        let trust = format!("--client-ca-file={}", pki("ca.crt"));
        let flags = [&*trust, &serve("p521"), &serve("self-signed")];
        tokio::runtime::Runtime::new().unwrap().block_on(Cluster::start_with_flags(&flags))
    };
    SECOND.get_or_init(|| thread::spawn(start).join().unwrap())
}

/// A kubeconfig with one context.
fn kubeconfig(cluster: &Value, user: &Value) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "a",
        "clusters": [{ "name": "a", "cluster": cluster }],
        "users": [{ "name": "a", "user": user }],
        "contexts": [{ "name": "a", "context": { "cluster": "a", "user": "a" } }],
    })
}

/// A copy of an object with more fields, or other values.
fn with(object: &Value, fields: Value) -> Value {
    let mut object = object.clone();
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

fn json_file(kubeconfig: Value) -> Vec<Vec<u8>> {
    vec![kubeconfig.to_string().into()]
}

/// kubectl and our command, each to get the namespace `default` with these files merged.
fn commands(scratch: &Scratch, files: &[Vec<u8>]) -> [Command; 2] {
    let paths = files.iter().map(|file| scratch.write(&unique("kubeconfig"), file));
    let paths = Vec::from_iter(paths).join(":");
    let (mut kubectl, mut ours) = (command(tool("kubectl")), watchgate());
    kubectl.args(["get", "--raw=/api/v1/namespaces/default"]).env("KUBECONFIG", &paths);
    ours.args(["get", "ns/default", "--direct"]).env("KUBECONFIG", &paths);
    [kubectl, ours]
}

/// Who the first request of a command says it is, or the command's error if it sends none.
async fn first_request(
    scratch: &Scratch,
    files: &[String],
    program: usize,
) -> Result<String, String> {
    let (sender, mut received) = tokio::sync::mpsc::channel(1);
    let record = move |request: http::Request<_>| {
        let headers = ["authorization", "impersonate-user"].map(|name| request.headers().get(name));
        let values = headers.into_iter().flatten().map(|value| value.to_str().unwrap());
        sender.try_send(Vec::from_iter(values).join(" as ")).ok();
        std::future::pending()
    };
    let https = HttpServer::start(Some(Cluster::shared().authority.server()), 9, record.clone());
    let (https, http) = tokio::join!(https, HttpServer::start(None, 1, record));
    let files = files.iter().map(|file| {
        let plain = format!("127.0.0.1:{}", http.port);
        let text = file.replace("$HTTPS", &https.url).replace("$PLAIN", &plain);
        match text.starts_with("# UTF-16") {
            true => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            false => text.into_bytes(),
        }
    });
    let command = commands(scratch, &Vec::from_iter(files)).into_iter().nth(program).unwrap();
    tokio::select! {
        sent = received.recv() => Ok(sent.unwrap()),
        output = run(command) => Err(output.err),
    }
}

#[tokio::test]
async fn the_same_credentials_are_sent_as_by_kubectl() {
    let (scratch, authority) = (Scratch::default(), &Cluster::shared().authority);
    let Identity { certificate, key } = authority.client("a", "b");
    for (name, text) in [("token", "file\r\n"), ("blank", "\n"), ("plugin", PLUGIN)] {
        scratch.write(name, text);
    }
    fs::set_permissions(scratch.path("plugin"), fs::Permissions::from_mode(0o700)).unwrap();
    scratch.write("ca.crt", authority.certificate());
    scratch.write("a.crt", &certificate);
    scratch.write("a.key", &key);
    let ca_data = STANDARD.encode(authority.certificate());
    let exec = json!({
        "apiVersion": "client.authentication.k8s.io/v1beta1", "command": "./plugin",
        "args": [""], "env": [{ "name": "EMPTY", "value": "" }],
        "interactiveMode": "", "provideClusterInfo": null,
    });
    let oidc = json!({ "name": "oidc", "config": { "idp-issuer-url": "$HTTPS", "client-id": "a" }});

    let tls = json!({ "server": "$HTTPS", "certificate-authority": "ca.crt" });
    let token = json!({ "token": "hunter2" });
    let (base, own) = (kubeconfig(&tls, &token), Ok("Bearer hunter2"));
    let user = |user| vec![kubeconfig(&tls, &user).to_string()];
    let cluster = |fields| vec![kubeconfig(&with(&tls, fields), &token).to_string()];
    let plain = |server, user| vec![kubeconfig(&json!({ "server": server }), &user).to_string()];
    let file = |fields| with(&base, fields).to_string();
    let beside = |list: &str, entry| vec![file(json!({ list: [entry, base[list][0]] }))];
    let yaml = serde_saphyr::to_string(&base).unwrap();
    let other = json!({
        "current-context": "b",
        "contexts": [{ "name": "b", "context": { "cluster": "a", "user": "b" } }],
        "users": [{ "name": "b", "user": { "token": "b" } }, { "name": "a", "user": { "as": "b" } }],
    });
    let blank_user = json!({
        "token": "hunter2", "tokenFile": "", "username": "", "password": "", "as": "",
        "as-uid": "", "client-certificate": "", "client-certificate-data": "", "client-key": "",
        "client-key-data": "", "exec": null, "auth-provider": null,
    });
    let blank_cluster =
        json!({ "certificate-authority-data": "", "tls-server-name": "", "proxy-url": "" });
    let wrapped = format!("{}\r\n{}\n", &ca_data[..64], &ca_data[64..]);
    let identity = json!({ "client-certificate": "a.crt", "client-key": "a.key" });
    let mismatched =
        json!({ "client-certificate-data": ca_data, "client-key-data": STANDARD.encode(&key) });

    let cases = [
        (plain("http://$PLAIN", token.clone()), Ok("")),
        (plain("http://$PLAIN", json!({ "username": "a", "password": "b", "as": "c" })), Ok("c")),
        (plain("$PLAIN", json!({ "exec": exec })), Ok("")),
        (user(blank_user), own),
        (user(json!({ "token": "", "tokenFile": "token" })), Ok("Bearer file")),
        (user(json!({ "token": "hunter2", "tokenFile": "token" })), Ok("Bearer file")),
        (user(json!({ "token": "hunter2", "tokenFile": "absent" })), own),
        (user(json!({ "token": "", "exec": exec })), Ok("Bearer plugin-1-")),
        (user(json!({ "token": "hunter2", "exec": exec })), own),
        (user(json!({ "token": "hunter2", "auth-provider": oidc })), own),
        (user(json!({ "token": "hunter2", "client-key": "a.key" })), own),
        (user(with(&identity, json!({ "exec": exec }))), Ok("")),
        (user(json!({ "username": "a" })), Ok("Basic YTo=")),
        (user(json!({ "tokenFile": "blank" })), Err("blank: it is empty")),
        (user(json!({ "token": "hunter2\nb" })), Err("line break")),
        (user(json!({ "token": "hunter2", "username": "a" })), Err("both token and username")),
        (user(json!({ "token": ["hunter2"] })), Err("users[0].user.token")),
        (user(json!({ "client-certificate": "a.crt" })), Err("needs a client-key")),
        (user(mismatched), Err("not belong")),
        (cluster(blank_cluster), own),
        (
            cluster(json!({ "certificate-authority": "", "certificate-authority-data": wrapped })),
            own,
        ),
        (cluster(json!({ "certificate-authority": "", "insecure-skip-tls-verify": true })), own),
        (cluster(json!({ "extensions": [{ "name": "a" }] })), own),
        (cluster(json!({ "insecure-skip-tls-verify": true })), Err("remove one")),
        (cluster(json!({ "certificate-authority": "token" })), Err("no certificate")),
        (beside("contexts", json!({ "name": "b", "context": { "user": "a" } })), own),
        (beside("users", json!({ "user": { "auth-provider": { "config": null } } })), own),
        (beside("clusters", json!({ "name": "b", "cluster": null })), own),
        (beside("users", json!({ "name": "a" })), Err(r#"more than one user is named "a""#)),
        (vec![file(json!({ "users": null }))], Err(r#"no user "a""#)),
        (vec![file(json!({ "current-context": "" })), other.to_string()], Ok("Bearer b")),
        (vec![String::new(), base.to_string(), other.to_string()], own),
        (vec![format!("current-context: b\n{yaml}")], own),
        (vec![format!("# UTF-16\n{yaml}").replace('\n', "\r\n")], own),
    ];
    let check = async |(files, expected): (Vec<String>, Result<&str, &str>)| {
        let theirs = first_request(&scratch, &files, 0).await;
        let ours = first_request(&scratch, &files, 1).await;
        let is_right = match (&ours, expected) {
            (Err(error), Err(cause)) => error.contains(cause) && !error.contains("hunter2"),
            _ => ours.as_deref().ok() == expected.ok(),
        };
        let agrees = is_right && theirs.as_deref().ok() == expected.ok();
        (!agrees).then(|| format!("{files:?}\n  kubectl: {theirs:?}\n  ours: {ours:?}\n"))
    };
    let wrong: Vec<_> = stream::iter(cases).map(check).buffer_unordered(4).collect().await;
    let wrong = String::from_iter(wrong.into_iter().flatten());
    assert!(wrong.is_empty(), "{wrong}");
}

#[tokio::test]
async fn a_proxy_is_used_when_kubectl_uses_it() {
    let (cluster, scratch) = (Cluster::shared(), Scratch::default());
    let token = json!({ "token": cluster.admin_token });
    // 0.0.0.0 leads to this machine, but is not exempt as loopback is.
    let cases = [
        ("127.0.0.1", false, "HTTPS_PROXY=http://$PROXY", false),
        ("0.0.0.0", false, "https_proxy=$PROXY HTTPS_PROXY= NO_PROXY=a,", true),
        ("0.0.0.0", false, "HTTPS_PROXY=$PROXY no_proxy=a/b,,0.0.0.0/8", false),
        ("0.0.0.0", false, "HTTP_PROXY=$PROXY", false),
        ("127.0.0.1", true, "NO_PROXY=*", true),
    ];
    for (host, has_proxy_url, variables, is_used) in cases {
        let relay = Relay::to(cluster.port).await;
        let (port, _proxy) = forward_proxy(relay.port).await;
        let proxy = format!("u:p%40@127.0.0.1:{port}");
        let settings = json!({
            "server": format!("https://{host}:{}", cluster.port),
            "certificate-authority": cluster.scratch.path("ca.crt"),
            "tls-server-name": "localhost",
            "proxy-url": has_proxy_url.then(|| format!("http://{proxy}")),
        });
        for mut command in commands(&scratch, &json_file(kubeconfig(&settings, &token))) {
            let variables = variables.replace("$PROXY", &proxy);
            command.envs(variables.split(' ').map(|pair| pair.split_once('=').unwrap()));
            let before = relay.accepted();
            let output = run(command).await;
            assert_eq!(output.code, Some(0), "{variables}: {output:?}");
            assert_eq!(relay.accepted() > before, is_used, "{variables}: {output:?}");
        }
    }
}

#[tokio::test]
async fn the_same_certificates_are_taken_as_by_kubectl() {
    let (cluster, scratch) = (second_cluster(), Scratch::default());
    let token = json!({ "token": cluster.admin_token });
    let identity = |name| {
        let path = pki(name);
        json!({ "client-certificate": format!("{path}.crt"), "client-key": format!("{path}.key") })
    };
    let own = |name| cluster.scratch.path(name);
    for (authority, name, user, refusal) in [
        (own("ca.crt"), "localhost", identity("v1"), None),
        (own("ca.crt"), "localhost", identity("p521"), None),
        (pki("ca.crt"), "p521.test", token.clone(), None),
        (own("tls.crt"), "localhost", token.clone(), None),
        (pki("self-signed.crt"), "self-signed.test", token.clone(), None),
        (own("tls.crt"), "other.test", token.clone(), Some("not valid for name")),
        (own("accounts.crt"), "localhost", token.clone(), Some("UnknownIssuer")),
        (own("ca.crt"), "p521.test", token.clone(), Some("UnknownIssuer")),
        (own("ca.crt"), "localhost", json!({ "token": "wrong" }), Some("401")),
    ] {
        let settings = json!({
            "server": cluster.url(), "certificate-authority": authority, "tls-server-name": name,
        });
        let [kubectl, ours] = commands(&scratch, &json_file(kubeconfig(&settings, &user)));
        let (theirs, ours) = tokio::join!(run(kubectl), run(ours));
        for output in [&theirs, &ours] {
            assert_eq!(output.code, Some(refusal.is_some().into()), "{settings}: {output:?}");
        }
        assert!(ours.err.contains(refusal.unwrap_or_default()), "{settings}: {ours:?}");
    }
}

#[tokio::test]
async fn the_sdk_chooses_the_same_token_from_kube_s_own_loader() {
    let (cluster, scratch) = (Cluster::shared(), Scratch::default());
    let gateway = Gateway::start(&["--auth=kubernetes"]).await;
    scratch.write("token", format!("{}\n", cluster.admin_token));
    for user in [
        json!({ "token": "", "tokenFile": "token" }),
        json!({ "token": "stale", "tokenFile": "token" }),
        json!({ "token": cluster.admin_token, "tokenFile": "", "as": "", "client-key": "" }),
    ] {
        let file = kubeconfig(&json!({ "server": cluster.url() }), &user).to_string();
        let loaded = kube::config::Kubeconfig::read_from(scratch.write("config", file)).unwrap();
        let mut config = kube::Config::new(cluster.url().parse().unwrap());
        config.auth_info = loaded.auth_infos[0].auth_info.clone().unwrap();
        let client = Client::builder(&gateway.address).kube_credentials(&config).build().unwrap();
        client.list::<RawObject>(Query::resource("ns").name("default")).await.unwrap();
    }
}
