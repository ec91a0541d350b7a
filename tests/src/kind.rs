//! A kind that one test has to itself, so that the apiserver's counts for it are that test's.

use serde_json::{Value, json};
use watchgate_client::Query;
use watchgate_proto::v1 as pb;

use crate::{Api, eventually};

const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:08x}", fastrand::u32(..))
}

/// The custom kind `Mouse`, in a group of its own. Objects are named `NAME` or `NAMESPACE/NAME`.
#[derive(Clone)]
pub struct Kind {
    api: Api,
    pub group: String,
    pub plural: &'static str,
    pub namespaced: bool,
}

impl Kind {
    /// Not installed yet.
    pub fn new(api: &Api) -> Self {
        Self {
            api: api.clone(),
            group: unique("g") + ".example.com",
            plural: "mice",
            namespaced: true,
        }
    }

    pub async fn installed(api: &Api) -> Self {
        let kind = Self::new(api);
        kind.install().await;
        kind
    }

    /// One entry of a CRD's `versions`, with these properties under an otherwise free `spec`.
    pub fn version(name: &str, properties: Value) -> Value {
        let spec = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties });
        let schema =
            json!({ "openAPIV3Schema": { "type": "object", "properties": { "spec": spec } } });
        json!({ "name": name, "served": true, "storage": name == "v1", "schema": schema })
    }

    pub async fn install(&self) {
        let spec = json!({
            "group": self.group,
            "scope": if self.namespaced { "Namespaced" } else { "Cluster" },
            "names": { "kind": "Mouse", "plural": self.plural, "shortNames": ["ms"] },
            "versions": [Self::version("v1", json!({}))],
        });
        self.api
            .create(CRDS, json!({ "metadata": { "name": self.resource() }, "spec": spec }))
            .await;
        eventually(async || {
            let discovered =
                self.api.request("GET", &format!("/apis/{}/v1", self.group), None).await.0;
            discovered == 200 && self.api.request("GET", &self.all(), None).await.0 == 200
        })
        .await;
    }

    pub async fn set_versions(&self, versions: Value) {
        self.api
            .patch(
                &format!("{CRDS}/{}", self.resource()),
                json!({ "spec": { "versions": versions } }),
            )
            .await;
    }

    pub async fn uninstall(&self) {
        let path = format!("{CRDS}/{}", self.resource());
        self.api.delete(&path).await;
        eventually(async || self.api.request("GET", &path, None).await.0 == 404).await;
    }

    pub fn resource(&self) -> String {
        format!("{}.{}", self.plural, self.group)
    }

    pub fn wire(&self) -> pb::Query {
        pb::Query {
            api_version: format!("{}/v1", self.group),
            kind: "Mouse".into(),
            ..Default::default()
        }
    }

    pub fn query(&self) -> Query {
        self.wire().into()
    }

    /// The path of all objects, in all namespaces.
    pub fn all(&self) -> String {
        format!("/apis/{}/v1/{}", self.group, self.plural)
    }

    pub fn path(&self, key: &str) -> String {
        let (namespace, name) = key.split_once('/').unwrap_or(("default", key));
        match self.namespaced {
            true => {
                format!("/apis/{}/v1/namespaces/{namespace}/{}/{name}", self.group, self.plural)
            }
            false => format!("{}/{name}", self.all()),
        }
    }

    pub async fn create(&self, key: &str) -> Value {
        self.create_with(key, json!({}), json!({})).await
    }

    pub async fn create_with(&self, key: &str, labels: Value, spec: Value) -> Value {
        let path = self.path(key);
        let (collection, name) = path.rsplit_once('/').unwrap();
        let metadata = json!({ "name": name, "labels": labels });
        let api_version = self.wire().api_version;
        let object = json!({ "apiVersion": api_version, "kind": "Mouse", "metadata": metadata, "spec": spec });
        self.api.create(collection, object).await
    }

    /// Changes the object's spec to something new.
    pub async fn edit(&self, key: &str) -> Value {
        self.patch(key, json!({ "spec": { "value": unique("v") } })).await
    }

    pub async fn label(&self, key: &str, labels: Value) -> Value {
        self.patch(key, json!({ "metadata": { "labels": labels } })).await
    }

    pub async fn patch(&self, key: &str, patch: Value) -> Value {
        self.api.patch(&self.path(key), patch).await
    }

    pub async fn delete(&self, key: &str) {
        self.api.delete(&self.path(key)).await;
    }

    /// Open watches, by the apiserver's own count.
    pub async fn upstream_watches(&self) -> usize {
        self.count("apiserver_longrunning_requests", "WATCH").await
    }

    /// Lists so far, by the apiserver's own count. Installing the kind makes some.
    pub async fn upstream_lists(&self) -> usize {
        self.count("apiserver_request_total", "LIST").await
    }

    async fn count(&self, metric: &str, verb: &str) -> usize {
        let labels = [format!("group=\"{}\"", self.group), format!("verb=\"{verb}\"")];
        self.api.metric(metric, &[&labels[0], &labels[1]]).await as usize
    }
}
