//! Carries requests to the apiserver with the gateway's credentials, and renews those.

mod credentials;
mod dialer;
mod exec;
mod forward;
mod oidc;
mod p521;
mod pool;
mod tls;
mod traffic;

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use http::{Request, Response, StatusCode};
use jiff::Timestamp;
use kube::client::{Body, ConfigExt};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};
use tower::{BoxError, ServiceBuilder};

use self::{credentials::Source, traffic::Pools};
pub(crate) use self::{
    forward::{Forwarder, Undelivered},
    pool::Pool,
};
use super::backoff::Backoff;
use crate::{error::with_causes, metrics::Metrics};

/// However soon credentials expire or are rejected, they are renewed at most this often.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// Credentials that lasted this long were good, so their renewal starts a new backoff.
const RENEWAL_BACKOFF_RESET: Duration = Duration::from_secs(30);
/// Long enough for a plugin that has a person log in.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Transport(Arc<Mutex<State>>);

struct State {
    /// Its `auth_info` has the latest credentials from `source`, in place of the source itself.
    config: kube::Config,
    source: Source,
    metrics: Arc<Metrics>,
    pools: Arc<Pools>,
    client: Arc<kube::Client>,
    expiry: Option<Timestamp>,
    next_renewal: Instant,
    backoff: Backoff,
}

impl Transport {
    pub async fn new(mut config: kube::Config, metrics: Arc<Metrics>) -> Result<Self, BoxError> {
        let source = Source::take(&mut config);
        let expiry = source.load(&mut config.auth_info).await?;
        let pools = Pools::new(&config, metrics.clone())?;
        let client = client(&config, pools.clone())?;
        let (next_renewal, backoff) = (Instant::now(), Backoff::default());
        let state = State { config, source, metrics, pools, client, expiry, next_renewal, backoff };
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    /// After a 401, the request is sent once more if there are newer credentials to be had.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (head, body) = request.into_parts();
        let copy = body.try_clone().map(|body| Request::from_parts(head.clone(), body));
        let client = self.client(None).await?;
        let response = client.send(Request::from_parts(head, body)).await?;
        if let Some(copy) = copy.filter(|_| response.status() == StatusCode::UNAUTHORIZED) {
            let renewed = self.client(Some(&client)).await?;
            if !Arc::ptr_eq(&renewed, &client) {
                return Ok(renewed.send(copy).await?);
            }
        }
        Ok(response)
    }

    /// Renews the credentials first if they have expired, or are those of the `rejected` client.
    async fn client(
        &self,
        rejected: Option<&Arc<kube::Client>>,
    ) -> Result<Arc<kube::Client>, BoxError> {
        let mut state = self.0.clone().lock_owned().await;
        let is_due = state.expiry.is_some_and(|expiry| expiry <= Timestamp::now())
            || rejected.is_some_and(|client| Arc::ptr_eq(client, &state.client));
        if !is_due || Instant::now() < state.next_renewal {
            return Ok(state.client.clone());
        }
        if state.next_renewal.elapsed() > RENEWAL_BACKOFF_RESET {
            state.backoff.reset();
        }
        // In a task, so that a request that times out does not abort a slow plugin.
        let renewal = tokio::spawn(async move {
            let renewed = timeout(RENEWAL_TIMEOUT, state.renew()).await;
            if let Err(error) = renewed.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                tracing::warn!(error = with_causes(&*error), "cannot reload credentials");
            }
            // Also after a success, as the apiserver may reject the new credentials too.
            state.next_renewal = Instant::now() + state.backoff.next(Some(MIN_RENEWAL_INTERVAL));
            state.client.clone()
        });
        Ok(renewal.await?)
    }
}

impl State {
    async fn renew(&mut self) -> Result<(), BoxError> {
        let mut config = self.config.clone();
        if let Source::Oidc(provider) = &mut self.source {
            provider.refresh().await?;
        }
        let expiry = self.source.load(&mut config.auth_info).await?;
        // A certificate belongs to a connection. The old ones close when their requests have ended.
        let (old, new) = (&self.config.auth_info, &config.auth_info);
        let needs_new_connections = new.client_certificate.is_some()
            || new.client_certificate_data != old.client_certificate_data;
        let (mut pools, metrics) = (self.pools.clone(), self.metrics.clone());
        // This reads files.
        let build = move || {
            if needs_new_connections {
                pools = Pools::new(&config, metrics)?;
            }
            client(&config, pools.clone()).map(|client| (config, pools, client))
        };
        (self.config, self.pools, self.client) = tokio::task::spawn_blocking(build).await??;
        self.expiry = expiry;
        Ok(())
    }
}

fn client(config: &kube::Config, pools: Arc<Pools>) -> Result<Arc<kube::Client>, BoxError> {
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |request| pools.clone().send(request).boxed());
    Ok(Arc::new(kube::Client::new(service, "")))
}
