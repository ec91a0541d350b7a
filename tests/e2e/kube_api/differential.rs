//! The same seeded requests to the apiserver and to a gateway, during writes and faults. The variable
//! `SEED` picks others.

use fastrand::Rng;
use futures::future::join_all;
use rustix::process::Signal;

use super::*;

const ROUNDS: [Option<Fault>; 6] = [
    None,
    Some(Fault::Disconnect),
    Some(Fault::PausedLink),
    Some(Fault::PausedGateway),
    Some(Fault::Outage),
    None,
];
const REQUESTS_PER_ROUND: usize = 80;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// Each lasts for half of a round's writes.
#[derive(Clone, Copy)]
enum Fault {
    Disconnect,
    Outage,
    PausedLink,
    PausedGateway,
}

#[derive(Debug)]
struct Case {
    verb: &'static str,
    method: &'static str,
    target: String,
    accept: String,
    token: Option<String>,
    /// Neither server may be behind, and no timeout can cut its answer short.
    is_consistent: bool,
}

struct World {
    /// The paths of a namespace's ConfigMaps, Pods and Mice, and of a kind that is deprecated.
    collections: Vec<String>,
    /// From an administrator's down to none.
    tokens: Vec<Option<String>>,
    kind: Kind,
    versions: Vec<String>,
}

impl World {
    async fn write(&mut self, rng: &mut Rng) {
        let (api, which, name) = (api(), rng.usize(..3), NAMES[rng.usize(..4)]);
        let (collection, label) = (&self.collections[which], ["x", "y"][rng.usize(..2)]);
        let mut object = json!({ "metadata": { "name": name, "labels": { "l": label } } });
        let path = format!("{collection}/{name}");
        let written = match (api.request("GET", &path, None).await.0, which) {
            (200, _) if rng.u8(..4) == 0 => return drop(api.delete(&path).await),
            (200, _) => {
                object["metadata"]["annotations"] = json!({ "n": format!("<é{}", rng.u32(..)) });
                api.patch(&path, object).await
            }
            (_, 0) => api.create(collection, object).await,
            (_, 1) => {
                let container = json!({ "name": "c", "image": "i" });
                object["spec"] = json!({ "schedulerName": label, "containers": [container] });
                api.create(collection, object).await
            }
            _ => {
                (object["apiVersion"], object["kind"]) =
                    (self.kind.wire().api_version.into(), "Mouse".into());
                api.create(collection, object).await
            }
        };
        self.versions.push(version_of(&written));
    }

    fn case(&self, rng: &mut Rng) -> Case {
        let mut pick = |options: &[&'static str]| options[rng.usize(..options.len())];
        let verb = pick(&["list", "list", "list", "get", "watch", "watch", "watch-list"]);
        let version = pick(&["", "", "0", "N", "N"]);
        let selector = pick(&[
            "",
            "",
            "",
            "labelSelector=l%3Dx",
            "labelSelector=l+notin+(x)",
            "fieldSelector=metadata.name%3Da",
            "fieldSelector=spec.schedulerName!%3Dx",
        ]);
        let extra = match verb {
            "list" => pick(&[
                "",
                "",
                "",
                "limit=2",
                "limit=500",
                "timeout=30s",
                "resourceVersionMatch=NotOlderThan",
                "resourceVersionMatch=Exact",
            ]),
            "watch" => pick(&[
                "watch=true&timeoutSeconds=3",
                "watch=1&timeoutSeconds=3&allowWatchBookmarks=true",
            ]),
            "watch-list" => {
                "watch=true&timeoutSeconds=3&allowWatchBookmarks=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan"
            }
            _ => "",
        };
        let bad = pick(&[
            "labelSelector=a+in",
            "limit=many",
            "continue=bad",
            "unknown=1",
            "resourceVersion=x",
            "sendInitialEvents=true",
            "fieldSelector=a",
            "timeout=1",
        ]);
        let media_type = pick(&[
            "application/json",
            "*/*",
            PROTOBUF,
            "application/vnd.kubernetes.protobuf,application/json",
        ]);
        let partial =
            if verb == "list" { "PartialObjectMetadataList" } else { "PartialObjectMetadata" };
        let accept = match (
            media_type,
            pick(&["", "", "", "", "", "", "partial", "partial", "partial", "odd"]),
        ) {
            (_, "odd") => pick(&[
                "application/yaml",
                "text/html",
                "application/json;as=Odd;g=meta.k8s.io;v=v1",
            ])
            .into(),
            ("application/json" | PROTOBUF, "partial") => {
                format!("{media_type};as={partial};g=meta.k8s.io;v=v1")
            }
            _ => media_type.into(),
        };
        let method =
            if verb == "get" { pick(&["GET", "GET", "GET", "GET", "HEAD", "PUT"]) } else { "GET" };

        let mut path = self.collections[rng.usize(..self.collections.len())].clone();
        let at =
            if version == "N" { &self.versions[rng.usize(..self.versions.len())] } else { version };
        let mut query = vec![format!("resourceVersion={at}"), extra.into()];
        match verb {
            "get" => path = format!("{path}/{}", NAMES[rng.usize(..4)]),
            _ => query.push(selector.into()),
        }
        query.extend((rng.u8(..12) == 0).then(|| bad.into()));
        let token =
            self.tokens[if rng.bool() { 0 } else { rng.usize(..self.tokens.len()) }].clone();
        let is_consistent = version.is_empty() && !verb.starts_with("watch");
        Case {
            verb,
            method,
            target: format!("{path}?{}", query.join("&")),
            accept,
            token,
            is_consistent,
        }
    }
}

impl Case {
    fn caller(&self, server: &Caller) -> Caller {
        let caller = self.token.as_ref().map_or(server.clone(), |token| server.with_token(token));
        caller.with("accept", &self.accept)
    }

    async fn open(&self, servers: &[Caller; 2]) -> [Response<Body>; 2] {
        let [direct, front] = servers.each_ref().map(|server| self.caller(server));
        tokio::join!(
            direct.open(self.method, &self.target, ""),
            front.open(self.method, &self.target, "")
        )
        .into()
    }

    /// Returns whether it was a hit, and whether the first answers agreed. A server that is behind, or
    /// a watch that times out early, gets more tries, but a pass does not make up for a wrong hit.
    async fn compare(
        &self,
        servers: &[Caller; 2],
        mut responses: [Response<Body>; 2],
    ) -> (bool, bool) {
        let (mut tries, mut was_hit) = (0, false);
        loop {
            let [direct, front] = responses;
            let ((_, expected), (is_hit, actual)) =
                tokio::join!(self.read(direct), self.read(front));
            (tries, was_hit) = (tries + 1, was_hit || is_hit);
            if actual == expected && is_hit == was_hit {
                return (is_hit, tries == 1);
            }
            let Self { method, target, accept, .. } = self;
            assert!(
                !self.is_consistent && tries < 5,
                "{method} {target} as {accept}, hit {is_hit}:\n{actual}\n{expected}"
            );
            responses = self.open(servers).await;
        }
    }

    /// While objects change, a list from the cache must be the cluster's at the version that it gives.
    async fn check_version(&self, [direct, front]: &[Caller; 2]) -> bool {
        let answer = self.caller(front).get(&self.target).await;
        let Some(version) =
            answer.body["metadata"]["resourceVersion"].as_str().filter(|_| answer.is_hit())
        else {
            return false;
        };
        let (path, query) = self.target.split_once('?').unwrap();
        let selector = query.split('&').find(|it| it.contains("Selector=")).unwrap_or_default();
        let exact =
            format!("{path}?resourceVersionMatch=Exact&resourceVersion={version}&{selector}");
        assert_eq!(answer.body, self.caller(direct).get(&exact).await.body, "{}", self.target);
        true
    }

    /// Whether it was a hit, and all that must be the same.
    async fn read(&self, response: Response<Body>) -> (bool, Value) {
        let answer = Answer::of(response).await;
        let headers = ["content-type", "warning", "cache-control", "retry-after"].map(|name| {
            Vec::from_iter(answer.headers.get_all(name).iter().map(|value| value.to_str().unwrap()))
        });
        let body = self.steady(answer.body.clone());
        (answer.is_hit(), json!({ "code": answer.code, "headers": headers, "body": body }))
    }

    /// Leaves out what depends on the moment: the cluster's version, and where bookmarks fall.
    fn steady(&self, mut body: Value) -> Value {
        let without_digits =
            |text: &str| Value::from(text.replace(|c: char| c.is_ascii_digit(), ""));
        match &mut body {
            Value::String(yaml) => {
                return yaml
                    .lines()
                    .filter(|it| !it.contains("continue") && !it.contains("resourceVersion"))
                    .collect();
            }
            Value::Array(events) => {
                events.retain(|it| {
                    it["type"] != "BOOKMARK" || it["object"]["metadata"]["annotations"].is_object()
                });
                for event in events.iter_mut() {
                    let object = event["object"].take();
                    event["object"] = match event["type"].as_str() {
                        Some("BOOKMARK") => json!([
                            object["apiVersion"],
                            object["kind"],
                            object["metadata"]["annotations"]
                        ]),
                        _ => self.steady(object),
                    };
                }
                // The apiserver sends the initial objects in any order.
                let initial = events.iter().take_while(|it| it["type"] == "ADDED").count();
                events[..initial].sort_by_key(|it| {
                    json!([it["object"]["metadata"]["name"], it["object"]["bytes"]]).to_string()
                });
            }
            Value::Object(status) if status["kind"] == "Status" => {
                status["message"] = without_digits(status["message"].as_str().unwrap());
            }
            Value::Object(list) if list.contains_key("items") => {
                let metadata = list["metadata"].as_object_mut().unwrap();
                metadata.values_mut().for_each(|value| *value = (value != "").into());
            }
            _ => {}
        }
        body
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn it_answers_as_the_apiserver_does() {
    let (cluster, api) = (Cluster::shared(), api());
    let (kind, relay, namespace) =
        tokio::join!(Kind::installed(&api), Relay::to(cluster.port), api.new_namespace());
    let gateway = Gateway::start_kube(cluster, &cluster.kubeconfig_via(&relay.https()), &[]).await;
    let servers = [cluster.port, gateway.kube_port()].map(|port| Caller::anonymous(cluster, port));
    let mut tokens = vec![Some(cluster.admin_token.clone()), Some("wrong".into()), None];
    for rule in [
        reading("configmaps"),
        json!({ "apiGroups": ["*"], "resources": ["*"], "verbs": ["list"] }),
        json!({ "apiGroups": ["*"], "resources": ["*"], "verbs": ["watch", "get", "list"], "resourceNames": ["a"] }),
    ] {
        let (account, token) = api.new_account().await;
        api.grant(&account, &namespace, rule).await;
        tokens.push(Some(token));
    }
    let core = |plural| format!("/api/v1/namespaces/{namespace}/{plural}");
    let mice = format!("/apis/{}/v1/namespaces/{namespace}/mice", kind.group);
    let collections = vec![core("configmaps"), core("pods"), mice, core("endpoints")];
    let first = api.create(&core("endpoints"), named("a")).await;
    let mut world = World { collections, tokens, kind, versions: vec![version_of(&first)] };

    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, mut hits) = (Rng::with_seed(seed), [0; 3]);
    for fault in ROUNDS {
        let cases = Vec::from_iter((0..REQUESTS_PER_ROUND).map(|_| world.case(&mut rng)));
        let of_verb = |verb| cases.iter().filter(move |case| case.verb.starts_with(verb));
        let watches = join_all(of_verb("watch").map(|case| case.open(&servers))).await;
        let write = async {
            for number in 0..12 {
                world.write(&mut rng).await;
                match (fault, number) {
                    (Some(Fault::Disconnect), 3) => relay.disconnect(),
                    (Some(Fault::Outage), 3) => relay.set(Flow::Refuse),
                    (Some(Fault::PausedLink), 3) => relay.set(Flow::Pause),
                    (Some(Fault::PausedGateway), 3) => gateway.signal(Signal::STOP),
                    (Some(Fault::PausedGateway), 9) => gateway.signal(Signal::CONT),
                    (_, 9) => relay.set(Flow::Pass),
                    _ => {}
                }
            }
        };
        // These also cut the requests that are being passed.
        if let Some(Fault::Disconnect | Fault::Outage) = fault {
            write.await;
            let stale = async || gateway.metric("watchgate_informers", &["stale"]).await;
            eventually(async || stale().await == 0.0).await;
            let cached =
                watches.into_iter().zip(of_verb("watch")).filter(|(it, _)| is_hit(it[1].headers()));
            join_all(cached.map(|(responses, case)| case.compare(&servers, responses))).await;
            continue;
        }
        let lists = join_all(of_verb("list").map(|case| case.check_version(&servers)));
        hits[0] += tokio::join!(write, lists).1.into_iter().filter(|is_hit| *is_hit).count();

        let watches = of_verb("watch").zip(watches).map(|(case, it)| case.compare(&servers, it));
        let reads = of_verb("list").chain(of_verb("get"));
        let reads = reads.map(async |case| case.compare(&servers, case.open(&servers).await).await);
        let (watches, reads) = tokio::join!(join_all(watches), join_all(reads));
        for (count, compared) in hits[1..].iter_mut().zip([watches, reads]) {
            *count += compared.into_iter().filter(|it| *it == (true, true)).count();
        }
    }
    assert!(hits.iter().all(|count| *count >= 10), "only {hits:?} hits");
}

#[tokio::test]
async fn a_list_of_many_batches_is_whole_in_each_format() {
    let (_gateway, front, path) = start(&[]).await;
    let direct = Caller::admin(Cluster::shared(), Cluster::shared().port);
    for number in 0..6 {
        let mut object = named(&format!("m{number}"));
        object["metadata"]["annotations"] = json!({ "text": "x".repeat(number * 30_000) });
        api().create(&path, object).await;
    }
    for media_type in ["application/json", PROTOBUF] {
        for (partial, target) in [
            ("", &path),
            (";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1", &path),
            ("", &format!("{path}/m5?resourceVersion=0")),
        ] {
            let [direct, front] =
                [&direct, &front].map(|it| it.with("accept", &format!("{media_type}{partial}")));
            let (mut expected, mut actual) = tokio::join!(direct.get(target), front.get(target));
            assert!(actual.is_hit(), "{media_type}{partial} {target}");
            expected.body["metadata"]["resourceVersion"].take();
            actual.body["metadata"]["resourceVersion"].take();
            assert!(actual.body == expected.body, "{media_type}{partial} {target}");
        }
    }
}

#[tokio::test]
async fn a_custom_kind_keeps_its_list_kind_and_its_warning_and_can_go() {
    let (_gateway, front, _) = start(&[]).await;
    let kind = Kind::new(&api());
    let mut version = Kind::version("v1", json!({}));
    (version["deprecated"], version["deprecationWarning"]) = (true.into(), "use rats".into());
    let names = json!({ "kind": "Mouse", "plural": "mice", "listKind": "Mischief" });
    let spec = json!({ "group": kind.group, "scope": "Namespaced", "names": names, "versions": [version] });
    let crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    api().create(crds, json!({ "metadata": { "name": kind.resource() }, "spec": spec })).await;

    eventually(async || api().request("GET", &kind.all(), None).await.0 == 200).await;
    let mut events = front.cached_watch(&format!("{}?watch=1", kind.all())).await;
    let answer = front.get(&format!("{}?resourceVersion=0", kind.all())).await;
    assert!(answer.is_hit());
    assert_eq!(
        (&answer.body["kind"], &answer.headers["warning"]),
        (&json!("Mischief"), &"299 - \"use rats\"".parse().unwrap())
    );
    kind.uninstall().await;
    assert_eq!(soon(events.next()).await, None);
    eventually(async || front.get(&format!("{}?resourceVersion=0", kind.all())).await.code == 404)
        .await;
}

#[tokio::test]
async fn a_kind_that_comes_back_with_another_scope_is_cached_again() {
    let mut kind = Kind::new(&api());
    kind.namespaced = false;
    kind.install().await;
    let (gateway, front, _) = start(&[]).await;
    eventually(async || gateway.admin("/readyz").await.0 == 200).await;
    kind.uninstall().await;
    kind.namespaced = true;
    kind.install().await;
    let path = format!("/apis/{}/v1/namespaces/default/mice", kind.group);
    eventually(async || front.get(&path).await.is_hit()).await;
}
