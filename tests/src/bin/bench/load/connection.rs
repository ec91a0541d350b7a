//! HTTP/2 connections over TLS, with the same settings for both servers.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::{Method, Request, header, request::Builder};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    CipherSuite, ClientConfig, NamedGroup, RootCertStore,
    client::Resumption,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;
use watchgate_tests::Cluster;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Apiserver,
    Gateway,
    /// See [`crate::limit`]. It speaks as the gateway does.
    Limit,
}

impl Server {
    pub const BOTH: [Self; 2] = [Self::Apiserver, Self::Gateway];
    pub const ALL: [Self; 3] = [Self::Apiserver, Self::Gateway, Self::Limit];
}

#[derive(Clone)]
pub struct Endpoint {
    pub server: Server,
    pub port: u16,
    pub tls: TlsConnector,
    pub token: Option<String>,
}

impl Endpoint {
    pub fn apiserver(cluster: &Cluster) -> Result<Self> {
        let authority = cluster.authority.certificate();
        let anonymous = Self::new(Server::Apiserver, authority.as_bytes(), cluster.port)?;
        Ok(anonymous.with_token(&cluster.admin_token))
    }

    pub fn new(server: Server, authority: &[u8], port: u16) -> Result<Self> {
        Ok(Self { server, port, tls: connector(authority, NamedGroup::X25519)?, token: None })
    }

    /// The same server, for a client that offers this key exchange first.
    pub fn preferring(&self, group: NamedGroup, cluster: &Cluster) -> Result<Self> {
        Ok(Self {
            tls: connector(cluster.authority.certificate().as_bytes(), group)?,
            ..self.clone()
        })
    }

    /// A gateway whose certificate has the same authority.
    pub fn gateway_at(&self, port: u16) -> Self {
        Self { server: Server::Gateway, port, tls: self.tls.clone(), token: None }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: Some(token.into()), ..self.clone() }
    }

    pub async fn connect(&self) -> Result<Connection> {
        let connect = async {
            let tcp = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
            tcp.set_nodelay(true)?;
            // Otherwise the closed connections of earlier rounds would use up the ports.
            tcp.set_zero_linger()?;
            let tls = self.tls.connect(Ipv4Addr::LOCALHOST.into(), tcp).await?;
            // The windows are those of Go's HTTP/2 client.
            let (sender, driver) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(4 << 20)
                .initial_connection_window_size(1 << 30)
                .max_frame_size(1 << 20)
                .handshake(TokioIo::new(tls))
                .await?;
            tokio::spawn(driver);
            anyhow::Ok(Connection { sender, endpoint: self.clone() })
        };
        let connected = timeout(TIMEOUT, connect).await.unwrap_or_else(|late| Err(late.into()));
        connected.with_context(|| format!("connecting to the {:?}", self.server))
    }

    pub async fn get(&self, path: &str) -> Result<Bytes> {
        let connection = self.connect().await?;
        connection.fetch(connection.request(Method::GET, path), Vec::new()).await
    }
}

/// With X25519, it prefers what Go's clients do where they lack post-quantum key exchange.
fn connector(authority: &[u8], group: NamedGroup) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority)?)?;
    #[allow(deprecated, reason = "for its lack of post-quantum key exchange, as in the gateway")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|it| it.name() != group);
    provider.cipher_suites.sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    // Each subscriber stands for a process of its own.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config).into())
}

/// It closes once this and all of its responses are dropped.
pub struct Connection {
    sender: http2::SendRequest<Full<Bytes>>,
    endpoint: Endpoint,
}

impl Connection {
    pub fn request(&self, method: Method, path: &str) -> Builder {
        let Endpoint { port, token, .. } = &self.endpoint;
        let request = (Request::builder().method(method))
            .uri(format!("https://127.0.0.1:{port}{path}"))
            .header(header::USER_AGENT, "bench");
        match token {
            Some(token) => request.header(header::AUTHORIZATION, format!("Bearer {token}")),
            None => request,
        }
    }

    /// A request that the apiserver answers in its cheapest encoding.
    pub fn protobuf(&self, method: Method, path: &str) -> Builder {
        self.request(method, path).header(header::ACCEPT, "application/vnd.kubernetes.protobuf")
    }

    /// Calls the gateway with messages that are already framed.
    pub async fn call(&self, method: &str, messages: Vec<u8>) -> Result<Incoming> {
        let request = (self.request(Method::POST, &format!("/watchgate.v1.WatchService/{method}")))
            .header(header::CONTENT_TYPE, "application/grpc")
            .header(header::TE, "trailers");
        self.open(request, messages).await
    }

    pub async fn open(&self, request: Builder, body: Vec<u8>) -> Result<Incoming> {
        let response = self.sender.clone().send_request(request.body(body.into())?);
        let (head, body) = timeout(TIMEOUT, response).await.context("no answer")??.into_parts();
        if let Some(message) = head.headers.get("grpc-message") {
            bail!("the gateway refused: {message:?}");
        }
        if !head.status.is_success() {
            bail!("{}: {:?}", head.status, read_all(body).await?);
        }
        Ok(body)
    }

    pub async fn fetch(&self, request: Builder, body: Vec<u8>) -> Result<Bytes> {
        read_all(self.open(request, body).await?).await
    }
}

async fn read_all(body: Incoming) -> Result<Bytes> {
    Ok(timeout(TIMEOUT, body.collect()).await.context("the answer did not end")??.to_bytes())
}
