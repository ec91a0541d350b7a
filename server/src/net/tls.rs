//! TLS settings that are reloaded when their files change.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::RwLock;
use rustls::{
    NamedGroup, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{Acceptor, WebPkiClientVerifier, danger::ClientCertVerifier},
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use super::listener::Stream;
use crate::auth::Certificate;

/// Polling follows the swapped symlinks of a mounted Secret, which file notifications miss.
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// PEM files, which are read again whenever they change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tls {
    /// The server's certificate, followed by its chain.
    pub certificate: PathBuf,
    /// The server's private key.
    pub key: PathBuf,
    /// The authorities of client certificates. With [`Auth::None`](crate::Auth::None), each caller must have one.
    pub client_ca: Option<PathBuf>,
}

impl Tls {
    /// Without client certificates.
    pub fn new(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { certificate: certificate.into(), key: key.into(), client_ca: None }
    }
}

/// Who connects to a port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Clients {
    Grpc {
        needs_certificate: bool,
    },
    /// They may speak HTTP/1.1. They are asked for no certificate, as none could be passed on.
    Kubernetes,
}

pub(crate) struct Certificates {
    paths: Tls,
    pub(super) clients: Clients,
    current: RwLock<Loaded>,
}

struct Loaded {
    contents: Contents,
    /// One for each key exchange. Given several, rustls takes P-384 from any client that has it,
    /// which costs most clients a round trip, and the gateway most of a new connection's CPU.
    configs: Vec<(NamedGroup, Arc<ServerConfig>)>,
    verifier: Arc<dyn ClientCertVerifier>,
}

#[derive(PartialEq)]
struct Contents {
    certificate: Vec<u8>,
    key: Vec<u8>,
    client_ca: Option<Vec<u8>>,
}

pub(super) struct ClientCertificate {
    pub(super) chain: Vec<CertificateDer<'static>>,
    pub(super) trust: Arc<Certificates>,
}

impl Certificate for ClientCertificate {
    fn leaf(&self) -> &[u8] {
        self.chain.first().map_or(&[], |leaf| leaf)
    }

    fn is_trusted(&self) -> bool {
        let verifier = self.trust.current.read().verifier.clone();
        let verify =
            |(leaf, rest)| verifier.verify_client_cert(leaf, rest, UnixTime::now()).is_ok();
        self.chain.split_first().is_some_and(verify)
    }
}

impl Certificates {
    pub fn load(mut paths: Tls, clients: Clients) -> Result<Arc<Self>, String> {
        paths.client_ca.take_if(|_| clients == Clients::Kubernetes);
        let current = RwLock::new(build(read(&paths)?, &paths, clients)?);
        Ok(Arc::new(Self { paths, clients, current }))
    }

    /// Makes the handshake, with the key exchange that the client prefers.
    pub(super) async fn accept(&self, stream: Stream) -> io::Result<TlsStream<Stream>> {
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let config = {
            let (Loaded { configs, .. }, hello) = (&*self.current.read(), start.client_hello());
            let of_group = |offered| configs.iter().find(|(group, _)| group == offered);
            let preferred = hello.named_groups().unwrap_or_default().iter().find_map(of_group);
            // With none in common, any of them tells the client so.
            preferred.or(configs.first()).ok_or(io::ErrorKind::Unsupported)?.1.clone()
        };
        start.into_stream(config).await
    }

    /// Files that are broken or half written leave the last good ones in use. Never returns.
    pub async fn reload_periodically(self: Arc<Self>) {
        let mut reported = None;
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let this = self.clone();
            let error =
                tokio::task::spawn_blocking(move || this.reload()).await.ok().and_then(Result::err);
            if let Some(error) = error.as_ref().filter(|_| error != reported) {
                tracing::warn!(error, "keeping the old certificates");
            }
            reported = error;
        }
    }

    fn reload(&self) -> Result<(), String> {
        let contents = read(&self.paths)?;
        if contents != self.current.read().contents {
            *self.current.write() = build(contents, &self.paths, self.clients)?;
            tracing::info!("reloaded the certificates");
        }
        Ok(())
    }
}

fn read(paths: &Tls) -> Result<Contents, String> {
    let read = |path: &Path| {
        fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
    };
    Ok(Contents {
        certificate: read(&paths.certificate)?,
        key: read(&paths.key)?,
        client_ca: paths.client_ca.as_deref().map(read).transpose()?,
    })
}

fn build(contents: Contents, paths: &Tls, clients: Clients) -> Result<Loaded, String> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange; kube links it anyway")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = match contents.client_ca.as_ref().zip(paths.client_ca.as_ref()) {
        None => WebPkiClientVerifier::no_client_auth(),
        Some((pem, path)) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(pem, path)?);
            let builder =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            let is_needed = clients == Clients::Grpc { needs_certificate: true };
            let builder = if is_needed { builder } else { builder.allow_unauthenticated() };
            builder.build().map_err(|error| format!("cannot use {}: {error}", path.display()))?
        }
    };
    let chain = certificates(&contents.certificate, &paths.certificate)?;
    // The parser's own message may quote the key.
    let key = PrivateKeyDer::from_pem_slice(without_bom(&contents.key))
        .map_err(|_| format!("{} holds no unencrypted private key in PEM", paths.key.display()))?;
    let mut configs = Vec::new();
    for group in &provider.kx_groups {
        let provider = CryptoProvider { kx_groups: vec![*group], ..(*provider).clone() };
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                let builder = builder.with_client_cert_verifier(verifier.clone());
                builder.with_single_cert(chain.clone(), key.clone_key())
            })
            .map_err(|error| {
                let (key, certificate) = (paths.key.display(), paths.certificate.display());
                format!("cannot use {key} with {certificate}: {error}")
            })?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.alpn_protocols.extend((clients == Clients::Kubernetes).then(|| b"http/1.1".into()));
        configs.push((group.name(), config.into()));
    }
    Ok(Loaded { contents, configs, verifier })
}

fn certificates(pem: &[u8], path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(without_bom(pem)).collect();
    let found = parsed.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| format!("{} holds no certificate in PEM", path.display()))
}

fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
