//! What each RPC does, in terms of informers and batches. It knows nothing of gRPC's transport.

mod ack;
mod feed;
mod read;
mod registrar;
mod request;
mod track;
mod warm;

use std::{sync::Arc, time::Duration};

pub(crate) use feed::Feed;
pub(crate) use read::{Found, get, list};
pub(crate) use registrar::{Reply, replace_watches};
pub(crate) use request::{get_request, list_request, watch_request};
use tokio_util::sync::CancellationToken;
pub(crate) use track::track;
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

    /// Checks a query against the kind that it resolved to. No informer starts before this.
    async fn admit(&self, query: &Query, resource: Arc<Resource>) -> Result<Admission, Error> {
        let declared = match SelectableFields::need_schema(&resource, &query.fields) {
            true => self.schemas.selectable_fields(&resource).await?,
            false => Arc::default(),
        };
        Ok(Admission { selection: query.select(&resource, &declared)?.into(), resource })
    }

    /// For an answer that cannot wait for the kind. `None` if it is too early to tell.
    async fn admit_if_known(&self, query: &Query) -> Result<Option<Admission>, Error> {
        let resource = match self.discovery.latest().find(&query.kind) {
            None => self.discovery.recent().await.find(&query.kind),
            found => found,
        };
        let Some(resource) = resource else { return Ok(None) };
        match self.admit(query, resource).await {
            Err(error) if error.is_worth_waiting_out() => Ok(None),
            admitted => admitted.map(Some),
        }
    }
}

/// A query that may be served.
struct Admission {
    resource: Arc<Resource>,
    selection: Arc<Selection>,
}

fn informer_aborted() -> Error {
    Error::new(Reason::UpstreamUnavailable, "the informer stopped unexpectedly; try again")
}
