//! `watchgate serve` as a process: its sockets, its side services and its failures to start.

use std::os::unix::fs::PermissionsExt;

use tonic_reflection::pb::{v1, v1alpha};

use crate::support::*;

#[tokio::test]
async fn a_unix_socket_is_private_and_can_be_reused_after_a_crash() {
    let scratch = Scratch::default();
    let (path, listen) =
        (scratch.path("socket"), format!("--listen=unix:{}", scratch.path("socket")));
    for _ in 0..2 {
        let gateway = Gateway::start(&[&listen]).await;
        assert_eq!(std::fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(
            !gateway.sdk().list::<RawObject>(Query::resource("ns")).await.unwrap().items.is_empty()
        );
    }
}

#[tokio::test]
async fn both_versions_of_reflection_and_health_answer() {
    let gateway = Gateway::start(&[]).await;
    eventually(async || gateway.is_ready().await).await;
    for (version, types) in
        [("v1", v1::FILE_DESCRIPTOR_SET), ("v1alpha", v1alpha::FILE_DESCRIPTOR_SET)]
    {
        let (mut grpcurl, scratch) = (command(tool("grpcurl")), Scratch::default());
        grpcurl.args(["-plaintext", "-protoset", &scratch.write("types", types)]);
        grpcurl.args(["-d", r#"{"list_services": ""}"#, &gateway.address]);
        grpcurl.arg(format!("grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"));
        let output = run(grpcurl).await;
        assert!(output.out.contains("watchgate.v1.WatchService"), "{output:?}");
    }
    let refused = run(grpcurl(&gateway, r#"{"query": {"resource": "nothing"}}"#, "Watch")).await;
    assert!(refused.err.contains(r#""reason": "UNKNOWN_KIND""#), "{refused:?}");
}

#[tokio::test]
async fn the_kubeconfig_is_found_as_kubectl_finds_it() {
    let (kubeconfig, home) = (Cluster::shared().kubeconfig(), Scratch::default());
    std::fs::create_dir(home.path(".kube")).unwrap();
    std::fs::copy(&kubeconfig, home.path(".kube/config")).unwrap();
    let list = format!("{}:{kubeconfig}", home.path("absent"));
    for (name, value) in
        [("KUBECONFIG", list), ("HOME", home.path("")), ("WATCHGATE_KUBECONFIG", kubeconfig)]
    {
        let gateway = Gateway::spawn(watchgate().arg("serve").env(name, value)).await;
        eventually(async || gateway.is_ready().await).await;
    }
}

#[tokio::test]
async fn a_failure_to_start_is_one_clear_line() {
    let (running, scratch) = (Gateway::start(&[]).await, Scratch::default());
    let kubeconfig = Cluster::shared().kubeconfig();
    let broken = scratch.write("broken", "users:\n- user: {token: hunter2\n  name: [");
    let precious = scratch.write("precious", "data");
    for (flags, cause) in [
        (format!("--kubeconfig {}", scratch.path("absent")), "No such file"),
        (format!("--kubeconfig {broken}"), "unexpected YAML at line"),
        (format!("--kubeconfig {}", scratch.write("empty", "")), "no current context"),
        (
            format!("--kubeconfig {kubeconfig} --context prod"),
            r#"no context "prod", only ["test"]"#,
        ),
        (
            format!("--kubeconfig {kubeconfig} --listen {}", running.address),
            "Address already in use",
        ),
        (format!("--kubeconfig {kubeconfig} --listen unix:{precious}"), "Address already in use"),
        ("--linger soon".into(), "expected a duration"),
        ("--lingr 1s".into(), "a similar argument exists: '--linger'"),
    ] {
        let mut serve = watchgate();
        serve.arg("serve").args(flags.split(' '));
        let output = run(serve).await;
        assert!(output.code > Some(0) && output.err.lines().count() == 1, "{flags}: {output:?}");
        assert!(
            output.err.contains(cause) && !output.err.contains("hunter2"),
            "{flags}: {output:?}"
        );
    }
    assert_eq!(std::fs::read_to_string(precious).unwrap(), "data");
}

#[tokio::test]
async fn listening_beyond_loopback_is_refused() {
    // The port is taken, so even a broken guard could not bind it.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut serve = watchgate();
    serve.args(["serve", "--kubeconfig", &Cluster::shared().kubeconfig()]);
    serve.args(["--listen", &format!("0.0.0.0:{}", taken.local_addr().unwrap().port())]);
    let output = run(serve).await;
    assert!(output.code == Some(1) && output.err.contains("refusing to listen"), "{output:?}");
}

#[tokio::test]
async fn logs_hold_neither_tokens_nor_bodies() {
    let (gateway, kind) = setup(&["--log-level=trace"]).await;
    let mut watch = gateway.synced(kind.wire()).await;
    kind.create_with("a", json!({}), json!({ "password": "hunter2" })).await;
    watch.expect(&["added a"]).await;
    let log = gateway.log();
    assert!(
        log.contains("listed")
            && !log.contains("hunter2")
            && !log.contains(&Cluster::shared().admin_token)
    );
}
