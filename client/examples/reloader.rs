//! Restarts a Deployment with the label `reload=true` when a ConfigMap or Secret that it refers to
//! changes, by stamping a hash of them on its Pod template. Run it with `WATCHGATE_SERVER` and a
//! kubeconfig, and with `PROBE_ADDRESS` for a readiness probe.

mod observability;

use std::{collections::BTreeSet, io, sync::Arc, time::Duration};

use futures::{StreamExt, TryFutureExt};
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{Controller, WatchStreamExt, controller::Action, reflector},
};
use serde_json::{Value, json};
use watchgate_client::{Client, Observer, Query, RawObject, Reconcile};

/// A deleted Deployment's references expire after this. Reconciling renews the others.
const LEASE: Duration = Duration::from_secs(1800);
const RETRY: Duration = Duration::from_secs(5);

type Error = Box<dyn std::error::Error + Send + Sync>;

// Wiring.
#[tokio::main]
async fn main() -> Result<(), Error> {
    let gateway = Client::new(&std::env::var("WATCHGATE_SERVER")?)?.retry_refusals();
    observability::start(&gateway).await?;
    let kube = kube::Client::try_default().await?;
    let ((tracker, triggers), (store, writer)) = (gateway.tracker(Some(LEASE)), reflector::store());
    let events = gateway.watch(Query::new().label_selector("reload=true")).into_kube_events();
    let apps = reflector(writer, events).applied_objects();
    let begin = |app: &Deployment| tracker.bind(Observer::of(app)).begin();
    let reconcile = |app: Arc<_>, kube| stamp(begin(&app), app, kube).map_err(io::Error::other);
    let controller = Controller::for_stream(apps, store).reconcile_on(triggers.object_refs());
    let runs = controller.run(reconcile, |_, _, _| Action::requeue(RETRY), Arc::new(kube));
    runs.for_each(async |run| println!("{run:?}")).await;
    Ok(())
}

// Business logic.
async fn stamp(
    reads: Reconcile,
    deployment: Arc<Deployment>,
    kube: Arc<kube::Client>,
) -> Result<Action, Error> {
    let mut sources = BTreeSet::new();
    find_sources(&serde_json::to_value(&deployment.spec)?, &mut sources);
    if sources.is_empty() {
        reads.finish().await?;
        return Ok(Action::await_change());
    }

    let mut hasher = blake3::Hasher::new();
    for (kind, name) in sources {
        let found = reads.get::<RawObject>(Query::kind("v1", kind).name(name)).await?;
        let source: Value =
            found.object.map(|object| object.decode()).transpose()?.unwrap_or_default();
        hasher.update(json!([source["data"], source["binaryData"]]).to_string().as_bytes());
    }
    reads.finish().await?;
    let annotations = json!({ "config-hash": hasher.finalize().to_string() });
    let patch = Patch::Merge(
        json!({ "spec": { "template": { "metadata": { "annotations": annotations } } } }),
    );
    let api =
        Api::<Deployment>::namespaced((*kube).clone(), &deployment.namespace().unwrap_or_default());
    api.patch(&deployment.name_any(), &PatchParams::default(), &patch).await?;
    Ok(Action::requeue(LEASE / 3))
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
