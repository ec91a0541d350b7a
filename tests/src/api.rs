//! Plain JSON requests to the apiserver: the tests' source of truth.

use futures::{AsyncBufReadExt, Stream, StreamExt};
use http::{Request, header::CONTENT_TYPE};
use kube::client::Body;
use serde_json::{Value, json};

use crate::unique;

#[derive(Clone)]
pub struct Api(pub kube::Client);

impl Api {
    /// The status code and the body, which is a JSON string if it was not JSON. Code 0 is no answer.
    pub async fn request(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        let content =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, content);
        let answer = async {
            let (head, body) =
                self.0.send(request.body(Body::from(body)).unwrap()).await?.into_parts();
            let body = body.collect_bytes().await?;
            let text = |_| String::from_utf8_lossy(&body).into();
            Ok((head.status.as_u16(), serde_json::from_slice(&body).unwrap_or_else(text)))
        };
        answer.await.unwrap_or_else(|error: kube::Error| (0, error.to_string().into()))
    }

    async fn succeed(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        let (mut code, mut answer) = self.request(method, path, body).await;
        // A request can meet the old handler of a CRD that has just changed, which does not act on it.
        if code == 503 && answer["message"] == "apiserver is shutting down" {
            (code, answer) = self.request(method, path, body).await;
        }
        assert!((200..300).contains(&code), "{method} {path}: {code} {answer}");
        answer
    }

    pub async fn get(&self, path: &str) -> Value {
        self.succeed("GET", path, None).await
    }

    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.succeed("POST", path, Some(&object)).await
    }

    pub async fn patch(&self, path: &str, patch: Value) -> Value {
        self.succeed("PATCH", path, Some(&patch)).await
    }

    pub async fn delete(&self, path: &str) -> Value {
        self.succeed("DELETE", path, None).await
    }

    /// The events of a direct watch. `path` must have `watch=true`.
    pub async fn watch(&self, path: &str) -> impl Stream<Item = Value> + Unpin + use<> {
        let body =
            self.0.request_stream(Request::get(path).body(Vec::new()).unwrap()).await.unwrap();
        Box::pin(body.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()))
    }

    pub async fn new_namespace(&self) -> String {
        let name = unique("ns");
        self.create("/api/v1/namespaces", json!({ "metadata": { "name": name } })).await;
        name
    }

    /// The sum of a metric's samples that have all these labels, each given as `name="value"`.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = self.get("/metrics").await;
        let samples = text.as_str().unwrap().lines().filter(|line| {
            line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' ']))
                && labels.iter().all(|label| line.contains(label))
        });
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Makes a service account in `default`, and returns its name and a token.
    pub async fn new_account(&self) -> (String, String) {
        let name = unique("account");
        self.create(
            "/api/v1/namespaces/default/serviceaccounts",
            json!({ "metadata": { "name": name } }),
        )
        .await;
        let token = self.token(&name, &[]).await;
        (name, token)
    }

    pub async fn token(&self, account: &str, audiences: &[&str]) -> String {
        let path = format!("/api/v1/namespaces/default/serviceaccounts/{account}/token");
        let answer = self.create(&path, json!({ "spec": { "audiences": audiences } })).await;
        answer["status"]["token"].as_str().unwrap().into()
    }

    /// Gives a service account of `default` one RBAC rule, in a namespace or (with "") everywhere.
    /// Returns the binding's path, once the rule is in force.
    pub async fn grant(&self, account: &str, namespace: &str, rule: Value) -> String {
        let subject = json!({ "kind": "ServiceAccount", "namespace": "default", "name": account });
        self.grant_to(subject, namespace, rule).await
    }

    pub async fn grant_to(&self, subject: Value, namespace: &str, rule: Value) -> String {
        let (name, rbac) = (unique("rule"), "/apis/rbac.authorization.k8s.io/v1");
        let (kind, roles, bindings) = match namespace {
            "" => (
                "ClusterRole",
                format!("{rbac}/clusterroles"),
                format!("{rbac}/clusterrolebindings"),
            ),
            _ => {
                let within = format!("{rbac}/namespaces/{namespace}");
                ("Role", format!("{within}/roles"), format!("{within}/rolebindings"))
            }
        };
        self.create(&roles, json!({ "metadata": { "name": name }, "rules": [rule] })).await;
        let role = json!({ "kind": kind, "name": name });
        self.create(
            &bindings,
            json!({ "metadata": { "name": name }, "roleRef": role, "subjects": [subject] }),
        )
        .await;

        let who = subject["name"].as_str().unwrap();
        let user = match subject["kind"].as_str() {
            Some("ServiceAccount") => format!("system:serviceaccount:default:{who}"),
            _ => who.into(),
        };
        let review = json!({ "spec": { "user": user, "groups": [who], "resourceAttributes": {
            "namespace": namespace, "verb": rule["verbs"][0], "group": rule["apiGroups"][0],
            "resource": rule["resources"][0], "name": rule["resourceNames"][0],
        }}});
        let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        crate::eventually(async || {
            self.create(reviews, review.clone()).await["status"]["allowed"] == true
        })
        .await;
        format!("{bindings}/{name}")
    }
}
