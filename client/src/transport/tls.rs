//! TLS settings. Files are read for each connection, so renewed certificates take effect.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::client::ConfigExt;
use rustls::{
    ClientConfig, NamedGroup, RootCertStore,
    client::ResolvesClientCert,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{Error, Reason};

#[derive(Clone, Default)]
pub(crate) struct Tls {
    pub ca: Option<PathBuf>,
    /// The certificate and the key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub server_name: Option<String>,
    kube_identity: Option<Arc<dyn ResolvesClientCert>>,
}

impl Tls {
    pub fn is_set(&self) -> bool {
        self.ca.is_some()
            || self.identity.is_some()
            || self.server_name.is_some()
            || self.kube_identity.is_some()
    }

    pub fn take_identity(&mut self, kubeconfig: &kube::Config) -> Result<(), Error> {
        let config = kubeconfig.rustls_client_config().map_err(|error| {
            Error::new(
                Reason::InvalidConfig,
                format!("cannot use the kubeconfig's certificate: {error}"),
            )
        })?;
        self.kube_identity =
            Some(config.client_auth_cert_resolver).filter(|resolver| resolver.has_certs());
        Ok(())
    }

    pub async fn connect(
        self: Arc<Self>,
        host: &str,
        stream: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(self.server_name.as_deref().unwrap_or(host).to_owned())
            .map_err(io::Error::other)?;
        let config =
            tokio::task::spawn_blocking(move || self.load()).await?.map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }

    pub fn load(&self) -> Result<ClientConfig, String> {
        if let Some(name) =
            self.server_name.as_deref().filter(|name| ServerName::try_from(*name).is_err())
        {
            return Err(format!("{name:?} is not a TLS server name"));
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(ring);
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| error.to_string())?.with_root_certificates(roots);
        let mut config = match (&self.identity, &self.kube_identity) {
            (Some((certificate, key)), _) => builder
                .with_client_auth_cert(certificates(certificate)?, private_key(key)?)
                .map_err(|error| {
                    format!("cannot use {} with {}: {error}", key.display(), certificate.display())
                })?,
            (None, Some(resolver)) => builder.with_client_cert_resolver(resolver.clone()),
            (None, None) => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config)
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let bytes =
        std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    let found = parsed.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| format!("{} holds no certificate in PEM", path.display()))
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    // The parser's own message may quote the key.
    PrivateKeyDer::from_pem_slice(&read(path)?)
        .map_err(|_| format!("{} holds no unencrypted private key in PEM", path.display()))
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls")
            .field("ca", &self.ca)
            .field("identity", &self.identity)
            .finish_non_exhaustive()
    }
}

/// It offers X25519 first, as Go does. P-384, its usual first choice, would be most of what a new
/// connection costs the gateway.
fn ring() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "for its lack of post-quantum key exchange; install another default to have that"
    )]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    Arc::new(provider)
}
