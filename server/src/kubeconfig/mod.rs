//! Reads kubeconfigs as kubectl does.
//!
//! The types and the merging are kube's. This adds client-go's rules for empty values, conflicts
//! and proxies, which kube's own loader lacks.
//!
//! ```no_run
//! use watchgate_server::kubeconfig;
//!
//! let files = kubeconfig::read(&["admin.conf".into()])?;
//! let context = kubeconfig::context(&files, "staging")?;
//! let cluster: kube::Config = kubeconfig::resolve(&files, context)?;
//! # Ok::<(), kubeconfig::Error>(())
//! ```

mod file;
mod proxy;

use std::path::PathBuf;

use http::{Uri, uri::Scheme};
use kube::config::{AuthInfo, Cluster, Context, ExecAuthCluster, Kubeconfig};
use rustls::pki_types::{CertificateDer, pem::PemObject};

/// Why a kubeconfig cannot be used. The message is one line, and quotes no credentials.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// Reads and merges files. The first one to give a name, or a current context, wins.
pub fn read(paths: &[PathBuf]) -> Result<Kubeconfig, Error> {
    paths.iter().try_fold(Kubeconfig::default(), |merged, path| {
        file::merge_into(merged, path).map_err(|cause| {
            Error(format!("cannot read the kubeconfig {}: {cause}", path.display()))
        })
    })
}

/// Finds a context by its name.
pub fn context<'a>(kubeconfig: &'a Kubeconfig, name: &str) -> Result<&'a Context, Error> {
    let Some(found) = kubeconfig.contexts.iter().find(|context| context.name == name) else {
        let names: Vec<_> = kubeconfig.contexts.iter().map(|context| &context.name).collect();
        return Err(Error(format!("the kubeconfig has no context {name:?}, only {names:?}")));
    };
    found.context.as_ref().ok_or_else(|| Error(format!("the context {name:?} is empty")))
}

/// The settings to connect to a context's cluster with, as its user.
pub fn resolve(kubeconfig: &Kubeconfig, context: &Context) -> Result<kube::Config, Error> {
    let unusable = |cause| Error(format!("cannot use the kubeconfig: {cause}"));
    let cluster = kubeconfig.clusters.iter().find(|cluster| cluster.name == context.cluster);
    let cluster = cluster.and_then(|named| named.cluster.as_ref());
    let cluster =
        cluster.ok_or_else(|| unusable(format!("it has no cluster {:?}", context.cluster)))?;
    let name = context.user.as_deref().unwrap_or_default();
    let user = kubeconfig.auth_infos.iter().find(|user| user.name == name);
    let credentials = user.and_then(|named| named.auth_info.clone()).unwrap_or_default();
    let mut config = client_config(cluster, credentials).map_err(unusable)?;
    // Without TLS no credentials are sent, so none are missed.
    if user.is_none() && !name.is_empty() && uses_tls(&config.cluster_url) {
        return Err(unusable(format!("it has no user {name:?}")));
    }
    if let Some(namespace) = &context.namespace {
        config.default_namespace.clone_from(namespace);
    }
    Ok(config)
}

/// In place of `kube::Config::from_custom_kubeconfig`, which fails on values of `NO_PROXY` that
/// kubectl takes.
pub(crate) fn client_config(cluster: &Cluster, mut user: AuthInfo) -> Result<kube::Config, String> {
    if let Some((one, other)) = conflict(cluster, &user) {
        return Err(format!("it has both {one} and {other}; remove one"));
    }
    let mut config = kube::Config::new(server_url(cluster)?);
    // This conversion is kube's only public way to load the CA, from its file or its data.
    let loaded = ExecAuthCluster::try_from(cluster).map_err(|error| error.to_string())?;
    if uses_tls(&config.cluster_url) {
        let bundle = loaded.certificate_authority_data.as_deref();
        config.root_cert = bundle.map(authorities).transpose()?;
    }
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
    config.disable_compression = cluster.disable_compression.unwrap_or(false);
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    config.proxy_url = proxy::choose(cluster.proxy_url.as_deref(), &config.cluster_url)?;
    if let Some(plugin) = user.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
        plugin.cluster = Some(loaded);
    }
    config.auth_info = user;
    Ok(config)
}

pub(crate) fn uses_tls(url: &Uri) -> bool {
    url.scheme() == Some(&Scheme::HTTPS)
}

/// The certificates of a PEM bundle, in DER. Like Go, this skips the blocks that it cannot read.
pub(crate) fn authorities(bundle: &[u8]) -> Result<Vec<Vec<u8>>, String> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(bundle).flatten().map(|der| der.to_vec()).collect();
    if found.is_empty() {
        return Err("the certificate authority holds no certificate in PEM".into());
    }
    Ok(found)
}

/// Two settings of which one would be ignored. kubectl refuses these too.
fn conflict(cluster: &Cluster, user: &AuthInfo) -> Option<(&'static str, &'static str)> {
    let ca_file = ("certificate-authority", cluster.certificate_authority.is_some());
    let ca_data = ("certificate-authority-data", cluster.certificate_authority_data.is_some());
    let skips_verification = cluster.insecure_skip_tls_verify == Some(true);
    let insecure = ("insecure-skip-tls-verify", skips_verification);
    let certificate = ("client-certificate", user.client_certificate.is_some());
    let certificate_data = ("client-certificate-data", user.client_certificate_data.is_some());
    let key = ("client-key", user.client_key.is_some() && (certificate.1 || certificate_data.1));
    let token = ("token", user.token.is_some());
    let username = ("username", user.username.is_some());
    let exclusive = [
        (ca_file, ca_data),
        (ca_file, insecure),
        (ca_data, insecure),
        (certificate, certificate_data),
        (key, ("client-key-data", user.client_key_data.is_some())),
        (token, username),
        (token, ("password", user.password.is_some())),
        (("tokenFile", user.token_file.is_some()), username),
        (("exec", user.exec.is_some()), ("auth-provider", user.auth_provider.is_some())),
    ];
    let found = exclusive.into_iter().find(|(one, other)| one.1 && other.1);
    found.map(|(one, other)| (one.0, other.0))
}

fn server_url(cluster: &Cluster) -> Result<Uri, String> {
    let server = cluster.server.as_deref().ok_or("the cluster has no server")?;
    let url = with_scheme(server).map_err(|error| format!("the server is not a URL: {error}"))?;
    if url.authority().is_some_and(|authority| authority.as_str().contains('@')) {
        return Err("the server's URL holds a user name; move it to the user".into());
    }
    // kubectl speaks plain HTTP to a bare HOST:PORT, which whoever gave a CA cannot have meant.
    let has_ca =
        cluster.certificate_authority.is_some() || cluster.certificate_authority_data.is_some();
    let is_plain = url.scheme() == Some(&Scheme::HTTP) && (server.contains("://") || !has_ca);
    if !is_plain && !uses_tls(&url) {
        return Err(format!("the server, {server}, must start with https://"));
    }
    Ok(url)
}

/// Reads `HOST:PORT` as `http://HOST:PORT`.
fn with_scheme(url: &str) -> Result<Uri, http::uri::InvalidUri> {
    if url.contains("://") { url.parse() } else { format!("http://{url}").parse() }
}
