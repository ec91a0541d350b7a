//! What a gateway is doing.

use std::time::Duration;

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

    /// The references that the same replica holds: only an observer's, or those that select an
    /// object, if given.
    pub async fn references(
        &self,
        observer: Option<&Observer>,
        object: Option<Query>,
    ) -> Result<pb::ListReferencesResponse, Error> {
        let request = pb::ListReferencesRequest {
            observer: observer.map(Observer::to_wire),
            object: object.map(|query| query.wire),
        };
        let list = |channel, request| async move {
            AdminServiceClient::new(channel).list_references(request).await
        };
        Ok(self
            .retrying(|| self.transport.call_on_channel(request.clone(), TIMEOUT, list))
            .await?
            .0)
    }
}
