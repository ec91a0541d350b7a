//! Checks that the gateways serve one cluster, and that it is the one the user named.

use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;
use watchgate_client::Client;
use watchgate_proto::v1 as pb;

use crate::{kubeconfig::Cluster, output};

const APISERVER_TIMEOUT: Duration = Duration::from_secs(4);
/// The command itself needs neither the apiserver nor the credential plugin, which may hang.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn check(client: &Client, has_replicas: bool, cluster: &Cluster) -> Result<()> {
    let context = cluster.given_context();
    let names_a_cluster = context.is_some() || cluster.kubeconfig.is_some();
    if !names_a_cluster && !has_replicas {
        return Ok(());
    }
    if names_a_cluster {
        // A file or context that does not exist is an error, even if the command names its namespace.
        cluster.default_namespace()?;
    }
    let named = async { if names_a_cluster { identify(cluster).await } else { None } };
    let (gateways, named) = tokio::join!(client.check_cluster(), named);
    let gateways = gateways?;

    if let [(first, served), others @ ..] = &gateways[..]
        && let Some((other, _)) = others.iter().find(|other| is_same(served, &other.1).is_none())
    {
        output::warn(&format!("cannot tell whether {first} and {other} serve the same cluster"));
    }

    let subject = context.map_or("the kubeconfig".into(), |name| format!("the context {name:?}"));
    let verdict = |gateway: &(String, pb::Cluster)| is_same(named.as_ref()?, &gateway.1);
    if let Some((address, served)) = gateways.iter().find(|it| verdict(it) == Some(false)) {
        let name = [&served.name, &served.server].into_iter().find(|name| !name.is_empty());
        output::warn(&format!(
            "the gateway at {address} serves {}, not the cluster of {subject}; use --direct for that",
            name.map_or("another cluster".into(), |name| format!("{name:?}")),
        ));
    } else if context.is_some() && !gateways.iter().any(|it| verdict(it) == Some(true)) {
        output::warn(&format!(
            "cannot tell whether the gateway serves the cluster of {subject}; use --direct to be sure"
        ));
    }
    Ok(())
}

async fn identify(cluster: &Cluster) -> Option<pb::Cluster> {
    let identifying = watchgate_server::identify(cluster.load().ok()?.1, APISERVER_TIMEOUT);
    let found = timeout(IDENTIFY_TIMEOUT, identifying).await.ok()?.ok()?;
    Some(pb::Cluster { uid: found.uid, fingerprint: found.fingerprint, ..Default::default() })
}

/// `None` if that cannot be told.
fn is_same(one: &pb::Cluster, other: &pb::Cluster) -> Option<bool> {
    if !one.uid.is_empty() && !other.uid.is_empty() {
        return Some(one.uid == other.uid);
    }
    (!one.fingerprint.is_empty() && one.fingerprint == other.fingerprint).then_some(true)
}
