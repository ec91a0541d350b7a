//! Puts the parts together, and takes them down in order.

use std::io;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{
    Address, Config,
    error::with_causes,
    grpc,
    net::{self, Listener},
    session::{self, Gateway},
    upstream::Api,
};

/// Why a server cannot start. Each message is one line that includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The address cannot be resolved or bound.
    #[error("cannot listen on {0}: {1}")]
    Listen(Address, io::Error),
    /// The settings would expose the cluster's objects.
    #[error("{0}")]
    Unsafe(String),
    /// The Kubernetes client cannot be built, as with an unreadable certificate.
    #[error("cannot use the cluster's configuration: {0}")]
    Kubernetes(String),
    /// A bug in the gateway.
    #[error("internal error: {0}")]
    Internal(String),
}

/// A gateway that is bound but not serving yet.
pub struct Server {
    config: Config,
    api: Api,
    listener: Listener,
    address: Address,
}

impl Server {
    /// Binds the listener. The cluster need not be up.
    pub async fn bind(config: Config, cluster: kube::Config) -> Result<Self, StartError> {
        let cannot_listen = |error| StartError::Listen(config.listen.clone(), error);
        let resolved = config.listen.resolve().await.map_err(cannot_listen)?;
        if !resolved.is_local() {
            return Err(StartError::Unsafe(format!(
                "refusing to listen on {}: callers are not authenticated, so use a loopback address \
                 or a Unix socket",
                config.listen
            )));
        }
        let api = Api::new(cluster).map_err(|error| StartError::Kubernetes(with_causes(&error)))?;
        let listener = resolved.bind().map_err(cannot_listen)?;
        let address = listener.address().map_err(cannot_listen)?;
        Ok(Self { config, api, listener, address })
    }

    /// The bound address, with the port filled in.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Serves until `shutdown`, then ends every stream with `DRAINING` and waits at most
    /// [`Config::drain_timeout`] for connections to close.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), StartError> {
        let Self { config, api, listener, address } = self;
        let (draining, stop) = (CancellationToken::new(), CancellationToken::new());
        let _stop_background_work = stop.drop_guard_ref();
        let gateway = Gateway::start(api, &config, &stop);
        let (routes, health) = (grpc::routes(gateway.clone(), draining.clone()).await)
            .map_err(|error| StartError::Internal(error.to_string()))?;
        tracing::info!(%address, "listening");

        let lifecycle = async {
            let ready = async {
                health.set_serving(true).await;
                tracing::info!("ready");
            };
            tokio::select! {
                () = session::keep_warm(gateway, &config.warm, ready) => {}
                () = shutdown => {}
            }
            tracing::info!("draining");
            health.set_serving(false).await;
            draining.cancel();
        };
        let ((), connections) = tokio::join!(lifecycle, net::accept(listener, routes, &draining));
        if timeout(config.drain_timeout, connections.join_all()).await.is_err() {
            tracing::warn!("closing connections that did not drain in time");
        }
        Ok(())
    }
}
