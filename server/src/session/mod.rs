//! What each RPC does, in terms of informers and batches. It knows nothing of gRPC's transport.

mod feed;
mod read;
mod request;
mod warm;

use std::{sync::Arc, time::Duration};

pub(crate) use feed::Feed;
pub(crate) use read::{Found, get, list};
pub(crate) use request::{get_request, list_request, watch_request};
use tokio_util::sync::CancellationToken;
pub(crate) use warm::keep_warm;

use crate::{
    Config,
    cache::Selection,
    error::{Error, Reason},
    kinds::{Resource, SelectableFields},
    query::Query,
    upstream::{Api, Discovery, Informers, Schemas},
};

/// An idle stream gets an empty response this often.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// What all streams share.
pub(crate) struct Gateway {
    discovery: Discovery,
    schemas: Schemas,
    informers: Arc<Informers>,
}

impl Gateway {
    /// Its background work goes on until `stop`.
    pub fn start(api: Api, config: &Config, stop: &CancellationToken) -> Arc<Self> {
        let api = Arc::new(api);
        let (discovery, answering) = Discovery::new(api.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(answering));
        let informers = Informers::new(api.clone(), discovery.clone(), config, stop.clone());
        Arc::new(Self { discovery, schemas: Schemas::new(api), informers: Arc::new(informers) })
    }

    /// What a query means for the kind that it resolved to.
    async fn select(&self, query: &Query, resource: &Arc<Resource>) -> Result<Selection, Error> {
        if SelectableFields::need_schema(resource, &query.fields) {
            query.select(resource, &self.schemas.selectable_fields(resource).await?)
        } else {
            query.select(resource, &[])
        }
    }
}

fn informer_aborted() -> Error {
    Error::new(Reason::UpstreamUnavailable, "the informer stopped unexpectedly; try again")
}
