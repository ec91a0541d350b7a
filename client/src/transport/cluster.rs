//! Keeps a client on one cluster.

use std::{sync::OnceLock, time::Duration};

use futures::future::join_all;
use http::HeaderValue;
use tokio::time::{Instant, timeout};
use tonic::{Code, Status, transport::Channel};
use watchgate_proto::v1::{self as pb, admin_service_client::AdminServiceClient};

use super::{Link, OPEN_TIMEOUT, Target, Transport, request};
use crate::{Error, Reason};

/// A gateway waits up to two seconds for its apiserver.
const ASK_TIMEOUT: Duration = Duration::from_secs(4);

/// The first cluster that gave its UID, and the address that served it.
#[derive(Debug, Default)]
pub(super) struct Expected(OnceLock<(String, pb::Cluster)>);

impl Expected {
    fn check(&self, target: &Target, cluster: &pb::Cluster) -> Result<(), Error> {
        if cluster.uid.is_empty() {
            return Ok(());
        }
        let (address, first) = self.0.get_or_init(|| (target.to_string(), cluster.clone()));
        if first.uid == cluster.uid {
            return Ok(());
        }
        let [first, other] = [first, cluster].map(|it| format!("{} (UID {})", it.name, it.uid));
        let message = format!(
            "the gateways serve different clusters: {address} serves {}, and {target} serves {}",
            first.trim_start(),
            other.trim_start()
        );
        Err(Error::new(Reason::InvalidConfig, message))
    }
}

impl Transport {
    pub async fn check_cluster(&self) -> Result<Vec<(String, pb::Cluster)>, Error> {
        let expected = self.cluster.get_or_init(Expected::default);
        let token = self.token_header().await?;
        let answers = self.targets.iter().map(|target| {
            let channel = target.channel(self.first_address, self.tls.clone());
            timeout(ASK_TIMEOUT, ask(channel, token.clone()))
        });
        let mut clusters = Vec::new();
        for (target, answer) in self.targets.iter().zip(join_all(answers).await) {
            if let Ok(Ok(cluster)) = answer {
                expected.check(target, &cluster)?;
                clusters.push((target.to_string(), cluster));
            }
        }
        Ok(clusters)
    }
}

impl Link<'_> {
    /// Once [`Transport::check_cluster`] has been called, each connection is checked before its use.
    pub(super) async fn check_cluster(
        &self,
        channel: &Channel,
        token: &Option<HeaderValue>,
    ) -> Result<(), Error> {
        let Some(expected) = self.transport.cluster.get() else { return Ok(()) };
        if self.transport.current.lock().checked_generation != Some(self.generation) {
            let answer = ask(channel.clone(), token.clone());
            let cluster = self.until(Instant::now() + OPEN_TIMEOUT, answer).await?;
            expected.check(self.target(), &cluster)?;
            self.transport.current.lock().checked_generation = Some(self.generation);
        }
        Ok(())
    }
}

async fn ask(channel: Channel, token: Option<HeaderValue>) -> Result<pb::Cluster, Status> {
    let request = request(pb::GetClusterRequest {}, token);
    match AdminServiceClient::new(channel).get_cluster(request).await {
        Ok(response) => Ok(response.into_inner().cluster.unwrap_or_default()),
        // The gateway is older, or a proxy keeps AdminService from this caller.
        Err(status) if matches!(status.code(), Code::Unimplemented | Code::PermissionDenied) => {
            Ok(pb::Cluster::default())
        }
        Err(status) => Err(status),
    }
}
