//! TLS to the apiserver. It takes the certificates and keys that Go takes and rustls alone refuses.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::{client::ConfigExt, config::AuthInfo};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use tower::BoxError;
use x509_parser::parse_x509_certificate;

use super::p521::{self, PROVIDER};
use crate::kubeconfig::{authorities, uses_tls};

/// Reads the certificate files that `config` names.
pub(super) fn client_config(config: &kube::Config) -> Result<ClientConfig, BoxError> {
    let is_insecure = config.accept_invalid_certs;
    let roots = match &config.root_cert_file {
        _ if is_insecure => None,
        Some(path) => Some(authorities(&read(path.as_ref())?)?),
        None => config.root_cert.clone(),
    };
    // kube supplies the verifiers for the system's CAs and for `insecure-skip-tls-verify`.
    let mut base = kube::Config::new(config.cluster_url.clone());
    base.accept_invalid_certs = is_insecure;
    let connects_with_tls = config.proxy_url.iter().chain([&config.cluster_url]).any(uses_tls);
    let needs_system_roots = roots.is_none() && !is_insecure && connects_with_tls;
    base.root_cert = (!needs_system_roots).then(Vec::new);
    let mut tls = base.rustls_client_config()?;
    if let Some(roots) = roots {
        let algorithms = PROVIDER.signature_verification_algorithms;
        let verifier = Verifier { roots, file: config.root_cert_file.clone(), algorithms };
        tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    if let Some(identity) = identity(&config.auth_info)? {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    Ok(tls)
}

/// As in client-go, a key without a certificate is not used.
fn identity(user: &AuthInfo) -> Result<Option<CertifiedKey>, BoxError> {
    let (data, file) = (user.client_certificate_data.as_deref(), &user.client_certificate);
    let Some(chain) = load("client-certificate", data, file)? else { return Ok(None) };
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&chain).flatten().collect();
    // rustls would parse it with webpki, which refuses the X.509 v1 that MicroK8s issues.
    let leaf = chain.first().and_then(|leaf| parse_x509_certificate(leaf).ok());
    let (_, leaf) = leaf.ok_or("client-certificate holds no certificate in PEM")?;

    let data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let key = load("client-key", data, &user.client_key)?;
    let key = PrivateKeyDer::from_pem_slice(&key.ok_or("client-certificate needs a client-key")?)
        .map_err(|_| "client-key holds no unencrypted private key in PEM")?;
    let key = p521::Key::load(&key).or_else(|| PROVIDER.key_provider.load_private_key(key).ok());
    let key = key.ok_or("client-key must be RSA of 2048 to 4096 bits, ECDSA or Ed25519")?;
    if key.public_key().is_some_and(|public| *public != *leaf.public_key().raw) {
        return Err("client-key does not belong to client-certificate".into());
    }
    Ok(Some(CertifiedKey::new(chain, key)))
}

fn load(field: &str, data: Option<&str>, file: &Option<String>) -> Result<Option<Vec<u8>>, String> {
    let decode = |data| STANDARD.decode(data).map_err(|_| format!("{field}-data is not base64"));
    data.map(decode).or_else(|| file.as_ref().map(|path| read(path.as_ref()))).transpose()
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

/// Trusts what the roots have signed and, as Go does, the roots themselves.
#[derive(Debug)]
struct Verifier {
    roots: Vec<Vec<u8>>,
    /// Where the roots came from. A Pod's is replaced when the cluster's CA is rotated.
    file: Option<PathBuf>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let latest = self.file.as_ref().and_then(|path| authorities(&read(path).ok()?).ok());
        let roots = latest.as_ref().unwrap_or(&self.roots);
        let parsed = ParsedCertificate::try_from(leaf)?;
        if roots.iter().any(|root| **root == **leaf) {
            check_validity(leaf, now)?;
        } else {
            let (mut store, all) = (RootCertStore::empty(), self.algorithms.all);
            store.add_parsable_certificates(roots.iter().map(|root| root.as_slice().into()));
            verify_server_cert_signed_by_trust_anchor(&parsed, &store, intermediates, now, all)?;
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Checks the dates and the purpose of a certificate that needs no issuer.
fn check_validity(der: &CertificateDer, now: UnixTime) -> Result<(), CertificateError> {
    let (_, certificate) =
        parse_x509_certificate(der).map_err(|_| CertificateError::BadEncoding)?;
    let usage = certificate.extended_key_usage().map_err(|_| CertificateError::BadEncoding)?;
    let (validity, now) = (certificate.validity(), now.as_secs().cast_signed());
    if now < validity.not_before.timestamp() {
        Err(CertificateError::NotValidYet)
    } else if now > validity.not_after.timestamp() {
        Err(CertificateError::Expired)
    } else if usage.is_some_and(|usage| !usage.value.server_auth && !usage.value.any) {
        Err(CertificateError::InvalidPurpose)
    } else {
        Ok(())
    }
}
