//! What a gateway is doing.

use std::time::Duration;

use tonic::{Code, Response};
use watchgate_proto::v1::{self as pb, admin_service_client::AdminServiceClient};

use crate::{Client, Error, Observer, Query};

const TIMEOUT: Duration = Duration::from_secs(20);

impl Client {
    /// The informers and streams of the replica that the client is connected to.
    pub async fn status(&self) -> Result<pb::GetStatusResponse, Error> {
        let get = |channel, request| async move {
            AdminServiceClient::new(channel).get_status(request).await
        };
        Ok(self
            .retrying(|| self.transport.call_on_channel(pb::GetStatusRequest {}, TIMEOUT, get))
            .await?
            .0)
    }

    /// Asks every address which cluster it serves, and returns the address and answer of those that
    /// gave one in time. It takes no permission. An older gateway's answer is empty.
    ///
    /// It fails with [`Reason::InvalidConfig`](crate::Reason::InvalidConfig) if two clusters differ.
    /// So does any later call that reaches another cluster, as through a replica that was down.
    pub async fn check_cluster(&self) -> Result<Vec<(String, pb::Cluster)>, Error> {
        self.transport.check_cluster().await
    }

    /// The references that the same replica holds: only an observer's, or those that select an
    /// object, if given. It is the first page of [`Client::list_references`].
    pub async fn references(
        &self,
        observer: Option<&Observer>,
        object: Option<Query>,
    ) -> Result<pb::ListReferencesResponse, Error> {
        let (observer, object) = (observer.map(Observer::to_wire), object.map(|query| query.wire));
        self.list_references(pb::ListReferencesRequest { observer, object, filter: None }).await
    }

    /// One page of the references that the same replica holds.
    pub async fn list_references(
        &self,
        request: pb::ListReferencesRequest,
    ) -> Result<pb::ListReferencesResponse, Error> {
        let list = |channel, request| async move {
            AdminServiceClient::new(channel).list_references(request).await
        };
        let call = || self.transport.call_on_channel(request.clone(), TIMEOUT, list);
        Ok(self.retrying(call).await?.0)
    }

    /// One page of its watches, reads and registrars' entries. `None` from a gateway that is too
    /// old to list them.
    pub async fn list_subscribers(
        &self,
        request: pb::ListSubscribersRequest,
    ) -> Result<Option<pb::ListSubscribersResponse>, Error> {
        let list = |channel, request| async move {
            match AdminServiceClient::new(channel).list_subscribers(request).await {
                Err(status) if status.code() == Code::Unimplemented => Ok(Response::new(None)),
                answer => answer.map(|response| response.map(Some)),
            }
        };
        let call = || self.transport.call_on_channel(request.clone(), TIMEOUT, list);
        Ok(self.retrying(call).await?.0)
    }
}
