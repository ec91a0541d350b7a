//! What each RPC does, in terms of informers and batches. It knows nothing of gRPC's transport.

mod ack;
mod call;
mod feed;
mod pace;
mod read;
mod registrar;
mod request;
mod status;
mod track;
mod warm;

use std::{sync::Arc, time::Duration};

use call::{Admission, Calls};
pub(crate) use call::{Call, Rpc};
pub(crate) use feed::Feed;
pub(crate) use read::{Found, get, list};
pub(crate) use registrar::{Reply, replace_watches};
pub(crate) use request::{get_request, list_request, watch_request};
pub(crate) use status::{get_status, list_references};
use tokio_util::sync::CancellationToken;
pub(crate) use track::track;
pub(crate) use warm::keep_warm;

use crate::{
    Auth, Config, Limits,
    auth::Authority,
    error::{Error, Reason},
    metrics::Metrics,
    narrowing::Narrowings,
    upstream::{Api, Discovery, Informers, Reviewer, Schemas},
};

/// An idle stream gets an empty response this often.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// What all streams share.
pub(crate) struct Gateway {
    pub limits: Arc<Limits>,
    pub metrics: Arc<Metrics>,
    /// `None` if anyone may call.
    authority: Option<Arc<Authority>>,
    calls: Calls,
    pub narrowings: Arc<Narrowings>,
    discovery: Discovery,
    schemas: Schemas,
    pub informers: Arc<Informers>,
}

impl Gateway {
    /// Its background work goes on until `stop`.
    pub fn start(api: Api, config: &Config, auth: Auth, stop: &CancellationToken) -> Arc<Self> {
        let api = Arc::new(api);
        let (discovery, answering) = Discovery::new(api.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(answering));
        let informers = Informers::new(api.clone(), discovery.clone(), config, stop.clone());
        let metrics = Arc::<Metrics>::default();
        let authority = (auth == Auth::Kubernetes).then(|| {
            Arc::new(Authority::new(
                Reviewer::new(api.clone(), metrics.clone(), config),
                config.auth_recheck,
            ))
        });
        Arc::new(Self {
            limits: Arc::new(config.limits.clone()),
            metrics,
            authority,
            calls: Calls::default(),
            narrowings: Narrowings::new(config.limits.filter_cost),
            discovery,
            schemas: Schemas::new(api),
            informers: Arc::new(informers),
        })
    }
}

fn informer_aborted() -> Error {
    Error::new(Reason::UpstreamUnavailable, "the informer stopped unexpectedly; try again")
}
