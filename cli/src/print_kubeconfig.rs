//! `watchgate kubeconfig`.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use clap::Args;
use http::Uri;
use kube::config::AuthInfo;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;

use crate::{kubeconfig::Cluster, output};

const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// Print a kubeconfig that sends kubectl, or any Kubernetes client, through a gateway
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate kubeconfig --server 127.0.0.1:6443 --ca ca.crt > front.yaml
  watchgate kubeconfig --server watchgate.watchgate.svc:6443 --ca ca.crt --service-account

Without --token-file or --service-account it copies the user of your own kubeconfig, token included.")]
pub struct PrintKubeconfig {
    /// The gateway's --kube-listen address: HOST:PORT or an https URL
    #[arg(short, long, value_name = "ADDRESS", value_parser = server)]
    server: String,
    /// The CA of the gateway's certificate, which is copied in [default: the client's system CAs]
    #[arg(
        long,
        visible_alias = "ca",
        env = "WATCHGATE_CERTIFICATE_AUTHORITY",
        value_name = "PATH"
    )]
    certificate_authority: Option<PathBuf>,
    /// The name to expect in the gateway's certificate [default: the server's host]
    #[arg(long, env = "WATCHGATE_TLS_SERVER_NAME", value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Have the client read its token from this file
    #[arg(long, value_name = "PATH", conflicts_with = "service_account")]
    token_file: Option<PathBuf>,
    /// Have the client send the token of its pod's service account
    #[arg(long)]
    service_account: bool,
    /// The context's namespace [default: that of the context whose user is copied]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    cluster: Cluster,
}

impl PrintKubeconfig {
    pub fn run(self) -> Result<()> {
        let token_file = self.token_file.clone().or(self.service_account.then(|| POD_TOKEN.into()));
        if token_file.is_some()
            && (self.cluster.kubeconfig.is_some() || self.cluster.given_context().is_some())
        {
            output::warn("--kubeconfig and --context are not used, as there is no user to copy");
        }
        let (user, own_namespace) = match token_file {
            Some(path) => {
                (AuthInfo { token_file: Some(absolute(&path)?), ..AuthInfo::default() }, None)
            }
            None => {
                (bearer(self.cluster.load()?.1.auth_info)?, Some(self.cluster.default_namespace()?))
            }
        };
        let (mut cluster, name) = (json!({ "server": self.server }), "watchgate");
        if let Some(path) = &self.certificate_authority {
            cluster["certificate-authority-data"] = authority(path)?.into();
        }
        if let Some(expected) = self.tls_server_name {
            cluster["tls-server-name"] = expected.into();
        }
        let mut context = json!({ "cluster": name, "user": name });
        if let Some(namespace) = self.namespace.or(own_namespace) {
            context["namespace"] = namespace.into();
        }
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{ "name": name, "context": context }],
            "clusters": [{ "name": name, "cluster": cluster }],
            "users": [{ "name": name, "user": user }],
        });
        output::line(serde_saphyr::to_string(&kubeconfig)?.trim_end())
    }
}

fn server(text: &str) -> Result<String, &'static str> {
    let address = text.trim().trim_end_matches('/');
    let url = format!("https://{}", address.strip_prefix("https://").unwrap_or(address));
    let is_server = |it: Uri| {
        let host = it.host().unwrap_or_default();
        let rest = it.port_u16().map_or(String::new(), |port| format!(":{port}"));
        // Without a port it is 443, which only a URL implies.
        let is_whole = !host.is_empty() && (it.port().is_some() || address == url);
        is_whole && url == format!("https://{host}{rest}")
    };
    url.parse().is_ok_and(is_server).then_some(url).ok_or("expected HOST:PORT or https://HOST:PORT")
}

/// The same user, for a kubeconfig in any folder, and without a certificate.
fn bearer(mut user: AuthInfo) -> Result<AuthInfo> {
    ensure!(
        user.token.is_some()
            || user.token_file.is_some()
            || user.exec.is_some()
            || user.auth_provider.is_some(),
        "the kubeconfig's user has no token, and a gateway cannot pass on a client certificate or a \
         password; give --token-file or --service-account"
    );
    if user.client_certificate.is_some() || user.client_certificate_data.is_some() {
        output::warn("the client certificate is left out, so the token alone says who calls");
    }
    (
        user.client_certificate,
        user.client_certificate_data,
        user.client_key,
        user.client_key_data,
    ) = Default::default();
    let plugin = user.exec.as_mut().and_then(|plugin| plugin.command.as_mut());
    for path in
        plugin.filter(|command| command.contains('/')).into_iter().chain(&mut user.token_file)
    {
        *path = absolute(path.as_ref())?;
    }
    Ok(user)
}

fn absolute(path: &Path) -> Result<String> {
    Ok(path::absolute(path)?.to_string_lossy().into())
}

/// In base64.
fn authority(path: &Path) -> Result<String> {
    let name = path.display();
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
    let pem = text.trim_start_matches('\u{feff}');
    ensure!(
        CertificateDer::from_pem_slice(pem.as_bytes()).is_ok(),
        "{name} holds no certificate in PEM"
    );
    ensure!(
        !pem.contains("PRIVATE KEY"),
        "{name} holds a private key; give only the CA's certificate"
    );
    Ok(STANDARD.encode(pem))
}
