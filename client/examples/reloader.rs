//! Restarts a Deployment when a ConfigMap or Secret that it refers to changes, by stamping a hash of
//! them on its Pod template. Run it with `WATCHGATE_SERVER` and a kubeconfig.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{Controller, WatchStreamExt, controller::Action, reflector},
};
use serde_json::{Value, json};
use watchgate_client::{Client, Observer, Query, RawObject, Reconcile, Tracker};

const RESYNC: Duration = Duration::from_secs(600);

type Error = Box<dyn std::error::Error + Send + Sync>;

// Wiring.
#[tokio::main]
async fn main() -> Result<(), Error> {
    let gateway = Client::new(&std::env::var("WATCHGATE_SERVER")?)?;
    let (tracker, triggers) = gateway.tracker(Some(3 * RESYNC));
    let (store, writer) = reflector::store();
    let events = reflector(writer, gateway.watch::<Deployment>(Query::new()).into_kube_events());
    let controller = Controller::for_stream(events.applied_objects(), store);
    let context = Arc::new((tracker, kube::Client::try_default().await?));
    let retry = |_, _: &_, _| Action::requeue(Duration::from_secs(5));
    let runs = controller.reconcile_on(triggers.object_refs()).run(reconcile, retry, context);
    runs.for_each(async |run| println!("{run:?}")).await;
    Err("the watch of Deployments ended".into())
}

// Business logic.
async fn reconcile(
    deployment: Arc<Deployment>,
    context: Arc<(Tracker, kube::Client)>,
) -> std::io::Result<Action> {
    let reads = context.0.bind(Observer::of(&*deployment)).begin();
    stamp(&deployment, &reads, &context.1).await.map_err(std::io::Error::other)?;
    reads.finish().await.map_err(std::io::Error::other)?;
    Ok(Action::requeue(RESYNC))
}

async fn stamp(
    deployment: &Deployment,
    reads: &Reconcile,
    kube: &kube::Client,
) -> Result<(), Error> {
    let mut sources = BTreeSet::new();
    find_sources(&serde_json::to_value(&deployment.spec)?, &mut sources);
    if sources.is_empty() {
        return Ok(());
    }
    let mut hasher = blake3::Hasher::new();
    for (kind, name) in sources {
        let found = reads.get::<RawObject>(Query::kind("v1", kind).name(name)).await?;
        let source: Value =
            found.object.map(|object| object.decode()).transpose()?.unwrap_or_default();
        hasher.update(json!([source["data"], source["binaryData"]]).to_string().as_bytes());
    }
    let annotations = json!({ "config-hash": hasher.finalize().to_string() });
    let patch = Patch::Merge(
        json!({ "spec": { "template": { "metadata": { "annotations": annotations } } } }),
    );
    let api =
        Api::<Deployment>::namespaced(kube.clone(), &deployment.namespace().unwrap_or_default());
    api.patch(&deployment.name_any(), &PatchParams::default(), &patch).await?;
    Ok(())
}

/// Looks through volumes, `env` and `envFrom`, at any depth.
fn find_sources(value: &Value, found: &mut BTreeSet<(&'static str, String)>) {
    for (key, child) in value.as_object().into_iter().flatten() {
        let kind = match key.as_str() {
            "configMap" | "configMapRef" | "configMapKeyRef" => Some("ConfigMap"),
            "secret" | "secretRef" | "secretKeyRef" => Some("Secret"),
            _ => None,
        };
        let name = child["name"].as_str().or(child["secretName"].as_str());
        found.extend(kind.zip(name.map(String::from)));
        find_sources(child, found);
    }
    value.as_array().into_iter().flatten().for_each(|item| find_sources(item, found));
}
