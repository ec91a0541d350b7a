//! `watchgate get`, `watch`, `wait` and `track`.

use crate::{
    authorization::{AUTH, rule},
    sdk::set_team,
    support::*,
};

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[tokio::test]
async fn get_has_kubectl_s_habits() {
    let ((gateway, kind), namespace) = (setup(&[]).await, api().new_namespace().await);
    let tricky = json!({ "texts": ["true", "007", "on", "1e3", "", "a: b", "two\nlines\n\n"], "big": i64::MAX });
    let a = kind.create_with("a", json!({ "app": "web" }), tricky).await;
    kind.create(&format!("{namespace}/b")).await;
    let get = async |line: &str| {
        run(cli(&gateway, &format!("get {}", line.replace("MICE", &kind.resource())))).await
    };
    let (name_a, name_b) =
        (format!("mouse.{}/a\n", kind.group), format!("mouse.{}/b\n", kind.group));

    let cluster = Cluster::shared();
    let in_context = cluster.kubeconfig_with(&cluster.url(), json!({}), &namespace);
    assert_eq!(get("MICE -o name").await.out, name_a);
    assert_eq!(get(&format!("MICE -oname --kubeconfig {in_context}")).await.out, name_b);
    assert_eq!(get(&format!("MICE b -o name -n {namespace}")).await.out, name_b);
    assert_eq!(get("MICE -A -l app=web -o name").await.out, name_a);
    let table = get("MICE -A").await.out;
    assert_eq!(
        words(table.lines().next().unwrap()),
        ["NAMESPACE", "NAME", "STATUS", "AGE", "VERSION"]
    );
    assert_eq!(table.lines().count(), 3);

    let parse = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    assert_eq!(parse(get("MICE/a -o json").await.out), a);
    assert_eq!(parse(get("MICE -o json").await.out)["items"], json!([a]));
    let (scratch, mut kubectl) = (Scratch::default(), command(tool("kubectl")));
    let yaml = scratch.write("a.yaml", get("MICE/a -o yaml").await.out);
    kubectl.args([
        "--kubeconfig",
        &in_context,
        "patch",
        "--local",
        "--type=merge",
        "-p={}",
        "-ojson",
        "-f",
        &yaml,
    ]);
    assert_eq!(parse(run(kubectl).await.out)["spec"], a["spec"]);

    let missing = get("MICE/nobody").await;
    assert!(
        missing.code == Some(1)
            && missing.out.is_empty()
            && missing.err.contains("\"nobody\" not found")
    );
}

#[tokio::test]
async fn namespaces_are_chosen_by_list_or_label_and_objects_by_owner() {
    let ((gateway, kind), api) = (setup(&[]).await, api());
    let (shop, web) = (api.new_namespace().await, api.new_namespace().await);
    for key in ["home".into(), format!("{shop}/a"), format!("{web}/b")] {
        kind.create(&key).await;
    }
    let owner = json!({ "apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "u-1" });
    kind.patch(&format!("{web}/b"), json!({ "metadata": { "ownerReferences": [owner] } })).await;
    set_team(&shop, &shop).await;
    let command = |verb: &str, flags: &str| {
        let flags = flags.replace("SHOP", &shop).replace("WEB", &web);
        cli(&gateway, &format!("{verb} {} {flags}", kind.resource()))
    };
    for (flags, expected) in [
        ("-n SHOP,WEB", &["a", "b"][..]),
        ("-n SHOP, WEB", &["a", "b"]),
        ("-n SHOP -n WEB", &["a", "b"]),
        ("--namespace-selector team=SHOP", &["a"]),
        ("-A --owner-uid u-1", &["b"]),
    ] {
        let table = run(command("get", flags)).await.out;
        let mut names = Vec::from_iter(table.lines().skip(1).map(|row| words(row)[1]));
        names.sort_unstable();
        assert!(table.starts_with("NAMESPACE") && names == expected, "{flags}: {table}");
    }
    for (flags, cause) in [
        ("-n SHOP --namespace-selector team", "cannot be used with"),
        ("-n ,", "the list is empty"),
        ("-n SHOP,*", "is not the name of one namespace"),
    ] {
        assert!(run(command("get", flags)).await.err.contains(cause), "{flags}");
    }

    let mut watch = Running::start(command("watch", "--namespace-selector team=SHOP --no-headers"));
    let mut track = Running::start(command("track", "-n SHOP,WEB --owner-uid u-1"));
    assert_eq!(words(&watch.line().await)[..3], ["ADDED", &shop, "a"]);
    assert_eq!(words(&track.line().await)[0], "CATCH_UP");
    let (waited, ()) = tokio::join!(
        run(command("wait", "b --namespace-selector team=SHOP --for create")),
        set_team(&web, &shop)
    );
    assert_eq!(waited.code, Some(0), "{waited:?}");
    assert_eq!(words(&watch.line().await)[..3], ["ADDED", &web, "b"]);
    kind.edit(&format!("{shop}/a")).await;
    kind.edit(&format!("{web}/b")).await;
    assert_eq!(words(&track.line().await)[..3], ["MODIFIED", "Mouse", &format!("{web}/b")]);
}

#[tokio::test]
async fn a_refused_namespace_is_a_warning() {
    use tokio::io::{AsyncBufReadExt, BufReader};

    let ((gateway, kind), api) = (setup(&[AUTH]).await, api());
    let (open, closed) = (api.new_namespace().await, api.new_namespace().await);
    let (account, token) = api.new_account().await;
    api.grant(&account, "", rule("", "namespaces", &["list", "watch"])).await;
    api.grant(&account, &open, rule(&kind.group, kind.plural, &["list", "watch"])).await;
    for namespace in [&open, &closed] {
        kind.create(&format!("{namespace}/a")).await;
        set_team(namespace, &open).await;
    }
    for verb in ["get", "watch", "track", "wait --for create"] {
        let line = format!("{verb} {} --namespace-selector team={open}", kind.resource());
        let mut command = cli(&gateway, &line);
        command.env("WATCHGATE_TOKEN", &token);
        let mut running = Running::start(command);
        let mut errors = BufReader::new(running.child.stderr.take().unwrap()).lines();
        let warning = soon(errors.next_line()).await.unwrap().unwrap();
        assert!(warning.starts_with("warning: ") && warning.contains(&closed), "{verb}: {warning}");
        running.line().await;
    }
}

#[tokio::test]
async fn status_shows_each_informer_s_scope_and_body() {
    let gateway = Gateway::start(&[]).await;
    for line in [
        "get cm/a -n default",
        "get secrets -n default --view metadata",
        "get pods -A --field-selector spec.nodeName=n1",
    ] {
        run(cli(&gateway, line)).await;
    }
    let table = run(cli(&gateway, "status")).await.out;
    for row in [
        "v1/configmaps default name metadata.name=a full",
        "v1/secrets default namespace - metadata",
        "v1/pods * node spec.nodeName=n1 full",
    ] {
        assert!(table.lines().any(|line| words(line).starts_with(&words(row))), "{row}: {table}");
    }
}

#[tokio::test]
async fn names_cannot_steer_the_terminal() {
    let (gateway, label) = (Gateway::start(&[]).await, unique("l"));
    let role =
        json!({ "metadata": { "name": format!("\u{1b}[2J{label}"), "labels": { &label: "" } } });
    api().create("/apis/rbac.authorization.k8s.io/v1/clusterroles", role).await;
    for format in ["table", "name", "json", "yaml"] {
        let out = run(cli(&gateway, &format!("get clusterroles -l {label} -o {format}"))).await.out;
        assert!(out.contains("[2J") && !out.contains('\u{1b}'), "{out}");
    }
}

#[tokio::test]
async fn watch_prints_live_and_ends_quietly_when_its_pipe_closes() {
    let (gateway, kind) = setup(&[]).await;
    kind.create("a").await;
    let mut table = Running::start(cli(&gateway, &format!("watch {}", kind.resource())));
    let mut json = Running::start(cli(&gateway, &format!("watch {}/a -o json", kind.resource())));
    assert_eq!(words(&table.line().await)[..2], ["EVENT", "NAME"]);
    assert_eq!(words(&table.line().await)[..2], ["ADDED", "a"]);
    assert_eq!(json.document().await["type"], "ADDED");
    let edited = kind.edit("a").await;
    assert_eq!(words(&table.line().await)[..2], ["MODIFIED", "a"]);
    assert_eq!(json.document().await, json!({ "type": "MODIFIED", "object": edited }));

    drop(table.lines);
    let output = soon(table.child.wait_with_output()).await.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[tokio::test]
async fn watch_exits_non_zero_when_it_gives_up() {
    let mut gateway = Gateway::start(&[]).await;
    let unknown = run(cli(&gateway, "watch podz")).await;
    assert!(unknown.code == Some(1) && unknown.err.contains("did you mean pods"), "{unknown:?}");

    let mut abandoned = Running::start(cli(&gateway, "watch ns/default --retry-timeout 1s"));
    abandoned.line().await;
    gateway.kill();
    let output = soon(abandoned.child.wait_with_output()).await.unwrap();
    assert!(
        output.status.code() == Some(1)
            && String::from_utf8_lossy(&output.stderr).contains("gave up")
    );
}

#[tokio::test]
async fn wait_ends_on_its_goal_or_its_timeout() {
    let (gateway, namespace) = (Gateway::start(&[]).await, api().new_namespace().await);
    let wait = async |line: &str| run(cli(&gateway, &format!("wait -n {namespace} {line}"))).await;
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    assert_eq!(wait("pod/a --for delete --timeout 0").await.code, Some(0));
    assert!(wait("pod/a -l x=y --for delete").await.err.contains("but not both"));
    let late = wait("pod/a --for create --timeout 100ms").await;
    assert!(late.code == Some(1) && late.err.contains("timed out"), "{late:?}");

    let (ready, created, ()) = tokio::join!(
        wait("pod a --for=condition=ready"),
        wait("cm,pods -l x=y --for create"),
        async {
            let spec = json!({ "containers": [{ "name": "c", "image": "i" }] });
            api()
                .create(
                    &pods,
                    json!({ "metadata": { "name": "a", "labels": { "x": "y" } }, "spec": spec }),
                )
                .await;
            let status = json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
            api().patch(&format!("{pods}/a/status"), json!({ "status": status })).await;
        }
    );
    assert_eq!([ready.out, created.out], ["pod/a condition met\n"; 2]);
    assert_eq!(wait("pods,cm -l x=y --for jsonpath={.status.phase}=Running").await.code, Some(0));
    assert_eq!(wait("pods -l x=y --for delete --timeout 100ms").await.code, Some(1));
    let (api, path) = (api(), format!("{pods}/a"));
    assert_eq!(tokio::join!(wait("pod/a --for delete"), api.delete(&path)).0.code, Some(0));
}
#[tokio::test]
async fn watch_takes_several_kinds_on_one_stream() {
    let ((mut gateway, kind), namespace) = (setup(&[]).await, api().new_namespace().await);
    let mut watch = Running::start(cli(
        &gateway,
        &format!("watch cm,{} -n {namespace} -o name", kind.resource()),
    ));
    kind.create(&format!("{namespace}/a")).await;
    assert_eq!(watch.line().await, format!("mouse.{}/a", kind.group));
    api()
        .create(
            &format!("/api/v1/namespaces/{namespace}/configmaps"),
            json!({ "metadata": { "name": "b" } }),
        )
        .await;
    assert_eq!(watch.line().await, "configmap/b");
    for (rpc, calls) in [(r#"rpc="ReplaceWatches""#, 1.0), (r#"rpc="Watch""#, 0.0)] {
        assert_eq!(gateway.metric("watchgate_calls_total", &[rpc]).await, calls);
    }

    assert!(run(cli(&gateway, "watch cm,podz")).await.err.contains("did you mean pods"));
    gateway.kill();
    for line in ["watch cm,pods --retry-timeout 1s", "track cm/a --retry-timeout 1s"] {
        let output = run(cli(&gateway, line)).await;
        assert!(output.code == Some(1) && output.err.contains("gave up"), "{output:?}");
    }
}

#[tokio::test]
async fn track_runs_a_program_with_the_details_and_no_shell() {
    let (gateway, name) = (Gateway::start(&[]).await, format!("$(echo${{IFS}}hi);{}", unique("r")));
    let line = format!(
        "track clusterrole/{name} --exec printenv WATCHGATE_TRIGGER_CAUSE WATCHGATE_TRIGGER_NAME"
    );
    let mut track = Running::start(cli(&gateway, &line));
    for cause in ["CATCH_UP", "ADDED"] {
        assert_eq!(words(&track.line().await)[..3], [cause, "ClusterRole", &name]);
        assert_eq!([track.line().await, track.line().await], [cause, &name]);
        api()
            .request(
                "POST",
                "/apis/rbac.authorization.k8s.io/v1/clusterroles",
                Some(&json!({ "metadata": { "name": name } })),
            )
            .await;
    }
    for (line, cause) in [
        ("track cm", "is required in a reference"),
        ("track cm/a --exec /nonexistent", "cannot run"),
    ] {
        let output = run(cli(&gateway, line)).await;
        assert!(output.code == Some(1) && output.err.contains(cause), "{output:?}");
    }
}

#[tokio::test]
async fn a_slow_first_sync_shows_progress_on_a_terminal() {
    use std::io::Read;

    use rustix::pty;

    let (proxy, gate) =
        (Proxy::to(Cluster::shared()).await, tokio_util::sync::CancellationToken::new());
    let held = gate.clone();
    proxy.set(move |path| {
        if path.contains("namespaces") {
            Action::ForwardAfter(held.clone())
        } else {
            Action::Forward
        }
    });
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let terminal = pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY).unwrap();
    pty::unlockpt(&terminal).unwrap();
    let screen =
        std::fs::File::create(pty::ptsname(&terminal, Vec::new()).unwrap().to_str().unwrap())
            .unwrap();
    let mut get = tokio::process::Command::from(cli(&gateway, "get ns/default -o name"));
    let get =
        get.stderr(screen).stdout(std::process::Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let shown = tokio::task::spawn_blocking(move || {
        let (mut terminal, mut shown) = (std::fs::File::from(terminal), [0; 12]);
        terminal.read_exact(&mut shown).map(|()| (terminal, shown))
    });
    let (_terminal, shown) = soon(shown).await.unwrap().unwrap();
    assert!(shown.ends_with(b"Loading:"));
    gate.cancel();
    assert_eq!(soon(get.wait_with_output()).await.unwrap().stdout, b"namespace/default\n");
}

#[tokio::test]
async fn commands_work_as_people_type_them() {
    let gateway = Gateway::start(&[]).await;
    for line in ["-o name get ns default", "-n get -o=name get ns, namespaces default"] {
        let mut get = cli(&gateway, line);
        get.env("WATCHGATE_TOKEN", "").env("WATCHGATE_KUBECONFIG", "");
        assert_eq!(run(get).await.out, "namespace/default\n", "{line}");
    }
    for (line, hint) in
        [("get pods -w", "watchgate watch"), ("get pods -n nowhere", "in the namespace nowhere")]
    {
        assert!(run(cli(&gateway, line)).await.err.contains(hint), "{line}");
    }
}
