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
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

use super::tls;

/// A TCP stream, which has TLS of its own if it leads through an `https` proxy.
type Route = MaybeHttpsStream<TokioIo<TcpStream>>;
pub(super) type Stream = MaybeHttpsStream<Route>;
type RouteConnector = BoxCloneSyncService<Uri, Route, BoxError>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocols {
    Both,
    /// HTTP/2 has no upgrades.
    Http1Only,
}

pub(super) struct Dialer {
    server: Uri,
    connector: HttpsConnector<RouteConnector>,
}

impl Dialer {
    /// Reads the certificate files that `config` names. kube's own connector offers no HTTP/2.
    pub fn new(config: &kube::Config, protocols: Protocols) -> Result<Self, BoxError> {
        let mut tls = tls::client_config(config)?;
        let name: Arc<dyn ResolveServerName + Send + Sync> = match &config.tls_server_name {
            Some(name) => Arc::new(FixedServerNameResolver::new(name.clone().try_into()?)),
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let route = match &config.proxy_url {
            None => RouteConnector::new(tcp.map_response(Route::Http).map_err(BoxError::from)),
            Some(proxy) => {
                // As in Go, an `https` proxy gets the apiserver's TLS settings.
                let https = HttpsConnector::new(tcp.clone(), tls.clone(), false, name.clone());
                through_proxy(proxy, &config.cluster_url, tcp, https)?
            }
        };
        let http2 = (protocols == Protocols::Both).then(|| b"h2".into());
        tls.alpn_protocols = http2.into_iter().chain([b"http/1.1".into()]).collect();
        let connector = HttpsConnector::new(route, tls, false, name);
        Ok(Self { server: with_port(&config.cluster_url)?, connector })
    }

    pub fn dial(&self) -> BoxFuture<'static, Result<Stream, BoxError>> {
        self.connector.clone().oneshot(self.server.clone()).boxed()
    }
}

fn through_proxy(
    url: &Uri,
    server: &Uri,
    tcp: HttpConnector,
    https: HttpsConnector<HttpConnector>,
) -> Result<RouteConnector, BoxError> {
    // The URL may hold a password, so the error does not quote it.
    let unsupported = "the proxy's URL must start with http://, https:// or socks5://";
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(server);
    let proxy = proxy.ok_or(unsupported)?;
    let address = with_port(proxy.uri())?;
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
    let mut tunnel = Tunnel::new(address, https);
    if let Some(header) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(header.clone());
    }
    Ok(RouteConnector::new(tunnel.map_err(BoxError::from)))
}

/// hyper-util would assume port 80 for a SOCKS proxy, and 443 for any server behind a proxy.
fn with_port(url: &Uri) -> Result<Uri, BoxError> {
    let (scheme, host) = url.scheme_str().zip(url.host()).ok_or("the URL needs a scheme")?;
    let port = url.port_u16().unwrap_or(match scheme {
        "http" => 80,
        "https" => 443,
        _ => 1080,
    });
    Ok(format!("{scheme}://{host}:{port}").parse()?)
}
