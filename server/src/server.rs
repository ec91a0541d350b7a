//! Puts the parts together, and takes them down in order.

use std::{io, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{
    admin,
    auth::Authorizer,
    config::{
        Auth, Config,
        exposure::{self, Exposure},
    },
    error::with_causes,
    grpc, kubeconfig,
    metrics::Metrics,
    net::{self, Address, Certificates, Clients, Connector, Descriptors, Listener, Port},
    query::Evaluator,
    rest,
    service::{self, Authorizers, Gateway, Warm},
    upstream::{self, Api, ApiReviewer, Cluster, ClusterIdentity, Discovery, Forwarder, Informers},
};

/// The part of the drain timeout that is left for the process to exit in.
const EXIT_TIME: Duration = Duration::from_millis(250);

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
    /// A certificate or key cannot be used.
    #[error("{0}")]
    Tls(String),
    /// A bug in the gateway.
    #[error("internal error: {0}")]
    Internal(String),
    /// An item of [`Config::warm`] cannot be read.
    #[error("{0}")]
    Warm(String),
}

/// A gateway that is bound but not serving yet.
pub struct Server {
    config: Config,
    warm: Vec<Warm>,
    api: Arc<Api>,
    identity: ClusterIdentity,
    metrics: Arc<Metrics>,
    exposure: Exposure,
    certificates: Option<Arc<Certificates>>,
    listener: Listener,
    address: Address,
    admin: Option<(Listener, Address)>,
    kube: Option<KubePort>,
    descriptors: Descriptors,
}

/// What [`Config::kube_listen`] takes.
struct KubePort {
    listener: Listener,
    address: Address,
    certificates: Arc<Certificates>,
    forwarder: Forwarder,
}

impl KubePort {
    async fn bind(
        config: &Config,
        cluster: &kube::Config,
        descriptors: Descriptors,
    ) -> Result<Option<Self>, StartError> {
        let (Some(address), Some(tls)) = (&config.kube_listen, &config.tls) else {
            return Ok(None);
        };
        let certificates =
            Certificates::load(tls.clone(), Clients::Kubernetes).map_err(StartError::Tls)?;
        let forwarder = Forwarder::new(cluster, descriptors.passed)
            .map_err(|error| StartError::Kubernetes(with_causes(&*error)))?;
        let (listener, address) = bind(address).await?;
        Ok(Some(Self { listener, address, certificates, forwarder }))
    }
}

impl Server {
    /// Binds the listener. The cluster need not be up.
    pub async fn bind(config: Config, cluster: kube::Config) -> Result<Self, StartError> {
        let warm = config.warm.iter().map(|item| item.parse().map_err(StartError::Warm));
        let warm = warm.collect::<Result<_, _>>()?;
        let cannot_listen = |error| StartError::Listen(config.listen.clone(), error);
        let resolved = config.listen.resolve().await.map_err(cannot_listen)?;
        let mut exposure =
            exposure::assess(&config, resolved.is_local()).map_err(StartError::Unsafe)?;
        if !kubeconfig::uses_tls(&cluster.cluster_url) {
            exposure.warnings.push("the apiserver's URL is not https, so it gets no credentials");
        }
        let clients = Clients::Grpc { needs_certificate: exposure.auth == Auth::None };
        let certificates = config.tls.clone().map(|tls| Certificates::load(tls, clients));
        let certificates = certificates.transpose().map_err(StartError::Tls)?;
        let metrics = Arc::<Metrics>::default();
        let name = config.cluster_name.clone();
        let identity = ClusterIdentity { name, ..ClusterIdentity::of(&cluster) };
        let descriptors = Descriptors::of_process(&config.limits, config.kube_listen.is_some());
        let kube = KubePort::bind(&config, &cluster, descriptors).await?;
        let api = api(cluster, metrics.clone()).await?;
        let listener = resolved.bind().map_err(cannot_listen)?;
        let address = listener.address().map_err(cannot_listen)?;
        let admin = OptionFuture::from(config.admin_listen.as_ref().map(bind)).await.transpose()?;
        Ok(Self {
            config,
            warm,
            api,
            identity,
            metrics,
            exposure,
            certificates,
            listener,
            address,
            admin,
            kube,
            descriptors,
        })
    }

    /// The bound address, with the port filled in.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The bound address of [`Config::admin_listen`].
    pub fn admin_address(&self) -> Option<&Address> {
        self.admin.as_ref().map(|(_, address)| address)
    }

    /// The bound address of [`Config::kube_listen`].
    pub fn kube_address(&self) -> Option<&Address> {
        self.kube.as_ref().map(|kube| &kube.address)
    }

    /// The way to connect, if it listens on [`Address::InProcess`].
    pub fn connector(&self) -> Option<Connector> {
        self.listener.connector()
    }

    /// Fails if the apiserver cannot be reached or rejects the credentials. A running server would
    /// wait for that to pass, which suits a service but not a command.
    pub async fn check_apiserver(&self) -> Result<(), StartError> {
        self.api.check_connection().await.map_err(|error| StartError::Kubernetes(error.to_string()))
    }

    /// Serves until `shutdown`, then ends every stream with `DRAINING` and waits at most
    /// [`Config::drain_timeout`] for connections to close.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), StartError> {
        let Self {
            mut config,
            warm,
            api,
            identity,
            metrics,
            exposure,
            certificates,
            listener,
            address,
            admin,
            kube,
            descriptors,
        } = self;
        if descriptors.callers < config.limits.connections {
            config.limits.connections = descriptors.callers;
            let connections = descriptors.callers;
            tracing::info!(connections, "lowered --max-connections to fit the limit on open files");
        }
        let (draining, stop) = (CancellationToken::new(), CancellationToken::new());
        let _stop_background_work = stop.drop_guard_ref();
        let gateway = start_gateway(api, identity, metrics, &config, exposure.auth, &stop);
        for certificates in
            certificates.iter().chain(kube.as_ref().map(|it| &it.certificates)).cloned()
        {
            tokio::spawn(
                stop.clone().run_until_cancelled_owned(certificates.reload_periodically()),
            );
        }
        let (services, health) =
            (grpc::services(gateway.clone(), config.max_stream_age, draining.clone()).await)
                .map_err(|error| StartError::Internal(error.to_string()))?;
        if let Some((listener, address)) = admin {
            tracing::info!(%address, "admin listening");
            let serving =
                admin::serve(listener, gateway.clone(), health.clone(), descriptors.admin);
            tokio::spawn(stop.clone().run_until_cancelled_owned(serving));
        }
        let limits = &gateway.limits;
        let mut ports = vec![Port::new(listener, services, certificates, limits.clone())];
        if let Some(KubePort { listener, address, certificates, forwarder }) = kube {
            tracing::info!(%address, "kube listening");
            let service =
                rest::service(gateway.clone(), forwarder, config.max_stream_age, draining.clone());
            ports.push(Port::new(listener, service, Some(certificates), limits.clone()));
        }
        exposure.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!(%address, auth = ?exposure.auth, tls = config.tls.is_some(), "listening");

        let lifecycle = async {
            let ready = async {
                health.set_serving(true).await;
                tracing::info!("ready");
            };
            tokio::select! {
                () = service::keep_warm(gateway, warm, ready) => {}
                () = shutdown => {}
            }
            tracing::info!("draining");
            health.set_serving(false).await;
            draining.cancel();
        };
        let ((), connections) = tokio::join!(lifecycle, net::accept(ports, descriptors, &draining));
        let drain_timeout = config.drain_timeout.saturating_sub(EXIT_TIME);
        if timeout(drain_timeout, connections.join_all()).await.is_err() {
            tracing::warn!("closing connections that did not drain in time");
        }
        Ok(())
    }
}

/// Asks a cluster what a gateway would report of it. The UID is empty if the apiserver refuses it,
/// or does not give it within `timeout`.
pub async fn identify(
    cluster: kube::Config,
    timeout: Duration,
) -> Result<ClusterIdentity, StartError> {
    let known = ClusterIdentity::of(&cluster);
    Ok(Cluster::new(api(cluster, Arc::default()).await?, known).identity(timeout).await)
}

async fn api(cluster: kube::Config, metrics: Arc<Metrics>) -> Result<Arc<Api>, StartError> {
    let api = Api::new(cluster, metrics).await.map(Arc::new);
    api.map_err(|error| StartError::Kubernetes(with_causes(&*error)))
}

/// Its background work goes on until `stop`.
pub(crate) fn start_gateway(
    api: Arc<Api>,
    identity: ClusterIdentity,
    metrics: Arc<Metrics>,
    config: &Config,
    auth: Auth,
    stop: &CancellationToken,
) -> Arc<Gateway> {
    let &Config { history_bytes, linger, watch_timeout, max_concurrent_lists, widen_after, .. } =
        config;
    let limits = &config.limits;
    let (discovery, discovering) = Discovery::new(api.clone(), watch_timeout);
    tokio::spawn(stop.clone().run_until_cancelled_owned(discovering));
    let settings = upstream::Settings {
        history_bytes,
        linger,
        watch_timeout,
        max_concurrent_lists,
        widen_after,
    };
    let evaluator = Evaluator::new(limits, metrics.clone());
    let informers = Informers::new(
        api.clone(),
        discovery.clone(),
        metrics.clone(),
        evaluator.clone(),
        settings,
        limits,
        stop.clone(),
    );
    let authorizer = |audiences: &[String]| {
        let reviewer = ApiReviewer::new(api.clone(), metrics.clone(), audiences.into(), limits);
        Arc::new(Authorizer::new(reviewer, config.auth_recheck, config.per_caller_groups.clone()))
    };
    let authorizers = (auth == Auth::Kubernetes).then(|| {
        let grpc = authorizer(&config.audiences);
        let is_shared = config.audiences.is_empty() || config.kube_listen.is_none();
        Authorizers { rest: if is_shared { grpc.clone() } else { authorizer(&[]) }, grpc }
    });
    Gateway::new(
        limits.clone(),
        metrics,
        evaluator,
        authorizers,
        discovery,
        api,
        identity,
        informers,
    )
}

async fn bind(address: &Address) -> Result<(Listener, Address), StartError> {
    let cannot_listen = |error| StartError::Listen(address.clone(), error);
    let listener = address.resolve().await.and_then(|it| it.bind()).map_err(cannot_listen)?;
    listener.address().map(|address| (listener, address)).map_err(cannot_listen)
}
