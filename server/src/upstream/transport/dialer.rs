//! Opens connections to the apiserver: TCP, then the kubeconfig's proxy if any, then TLS.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use http::{Uri, uri::Scheme};
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream,
    ResolveServerName,
};
use hyper_util::{
    client::{
        legacy::connect::{
            HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::TokioIo,
};
use kube::client::ConfigExt;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

/// A TCP stream, which has TLS of its own if it leads through an `https` proxy.
type Route = MaybeHttpsStream<TokioIo<TcpStream>>;
pub(super) type Stream = MaybeHttpsStream<Route>;
type RouteConnector = BoxCloneSyncService<Uri, Route, BoxError>;

pub(super) struct Dialer {
    server: Uri,
    connector: HttpsConnector<RouteConnector>,
}

impl Dialer {
    /// Reads the certificate files that `config` names. kube's own connector offers no HTTP/2.
    pub fn new(config: &kube::Config) -> Result<Self, BoxError> {
        let mut tls = config.rustls_client_config()?;
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let name: Arc<dyn ResolveServerName + Send + Sync> = match &config.tls_server_name {
            Some(name) => Arc::new(FixedServerNameResolver::new(name.clone().try_into()?)),
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        let connector = HttpsConnector::new(route(config)?, tls, false, name);
        Ok(Self { server: config.cluster_url.clone(), connector })
    }

    pub fn dial(&self) -> BoxFuture<'static, Result<Stream, BoxError>> {
        self.connector.clone().oneshot(self.server.clone()).boxed()
    }
}

fn route(config: &kube::Config) -> Result<RouteConnector, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let Some(url) = &config.proxy_url else {
        return Ok(RouteConnector::new(tcp.map_response(Route::Http).map_err(BoxError::from)));
    };
    // The URL may hold a password, so the error does not quote it.
    let unsupported = "the proxy's URL must start with http://, https:// or socks5://";
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    let proxy = proxy.ok_or(unsupported)?;
    let address = proxy.uri().clone();
    if matches!(address.scheme_str(), Some("socks5" | "socks5h")) {
        let mut socks = SocksV5::new(address, tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return Ok(RouteConnector::new(socks.map_response(Route::Http).map_err(BoxError::from)));
    }
    if ![Some(&Scheme::HTTP), Some(&Scheme::HTTPS)].contains(&address.scheme()) {
        return Err(unsupported.into());
    }
    let mut tunnel = Tunnel::new(address, config.rustls_https_connector_with_connector(tcp)?);
    if let Some(header) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(header.clone());
    }
    Ok(RouteConnector::new(tunnel.map_err(BoxError::from)))
}
