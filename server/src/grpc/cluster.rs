//! `GetCluster`, and the `cluster` of `GetStatus`.

use std::{sync::Arc, time::Duration};

use watchgate_proto::v1 as pb;

use super::framed;
use crate::{error::Error, service::Call, upstream::ClusterIdentity};

/// The status is needed most when the apiserver is down, so it does not wait long for that.
const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn describe(call: &Call) -> pb::Cluster {
    let ClusterIdentity { name, server, uid, fingerprint } =
        call.gateway.cluster.identity(TIMEOUT).await;
    pb::Cluster { name, server, uid, fingerprint }
}

/// Any caller may learn what tells clusters apart, as that is opaque.
pub(super) async fn get(call: Arc<Call>) -> Result<framed::Message, Error> {
    let review = tokio::time::timeout(TIMEOUT, call.authorize_status());
    let (mut cluster, review) = tokio::join!(describe(&call), review);
    if !matches!(review, Ok(Ok(()))) {
        (cluster.name, cluster.server) = Default::default();
    }
    Ok(framed::Message::encode(&pb::GetClusterResponse { cluster: Some(cluster) }))
}
