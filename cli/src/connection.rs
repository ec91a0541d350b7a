//! How client commands reach a gateway, and who they are to it.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, builder::BoolishValueParser};
use watchgate_client::Client;

use crate::kubeconfig::Cluster;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The gateway: HOST:PORT, an https URL or unix:PATH, or several replicas separated by commas
    #[arg(
        short,
        long,
        env = "WATCHGATE_SERVER",
        default_value = "127.0.0.1:7443",
        value_name = "ADDRESS"
    )]
    server: String,
    /// The CA of the gateway's certificate; it turns on TLS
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
    /// A client certificate
    #[arg(
        long,
        env = "WATCHGATE_CLIENT_CERTIFICATE",
        requires = "client_key",
        value_name = "PATH"
    )]
    client_certificate: Option<PathBuf>,
    /// The client certificate's key
    #[arg(
        long,
        env = "WATCHGATE_CLIENT_KEY",
        requires = "client_certificate",
        value_name = "PATH"
    )]
    client_key: Option<PathBuf>,
    /// A Kubernetes token [env: WATCHGATE_TOKEN]
    #[arg(long, group = "bearer")]
    token: Option<String>,
    /// A file that holds a Kubernetes token; it is read again on each reconnect [env: WATCHGATE_TOKEN_FILE]
    #[arg(long, group = "bearer", value_name = "PATH")]
    token_file: Option<PathBuf>,
    /// Send the token of the pod's service account
    #[arg(long, group = "bearer")]
    service_account: bool,
    /// Send the kubeconfig's token or client certificate
    #[arg(long, group = "bearer")]
    kube_credentials: bool,
    /// Let a token go beyond loopback without TLS
    #[arg(long, env = "WATCHGATE_ALLOW_PLAINTEXT_TOKEN", value_parser = BoolishValueParser::new())]
    allow_plaintext_token: bool,
    #[command(flatten)]
    pub cluster: Cluster,
}

impl Connection {
    pub async fn client(&self) -> Result<Client> {
        let mut builder = Client::builder(&self.server);
        if let Some(path) = &self.certificate_authority {
            builder = builder.ca_file(path);
        }
        if let Some(name) = &self.tls_server_name {
            builder = builder.tls_server_name(name);
        }
        if let (Some(certificate), Some(key)) = (&self.client_certificate, &self.client_key) {
            builder = builder.identity_files(certificate, key);
        }
        if self.allow_plaintext_token {
            builder = builder.allow_plaintext_token();
        }
        let builder = match (&self.token, &self.token_file) {
            (Some(token), _) => builder.token(token),
            (_, Some(path)) => builder.token_file(path),
            _ if self.service_account => builder.service_account(),
            _ if self.kube_credentials => builder.kube_credentials(&self.cluster.config().await?),
            // Not read by clap, which would report a variable as conflicting with another flag.
            _ => match ["WATCHGATE_TOKEN", "WATCHGATE_TOKEN_FILE"]
                .map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
            {
                [Some(token), _] => builder.token(&token),
                [_, Some(path)] => builder.token_file(path),
                _ => builder,
            },
        };
        Ok(builder.build()?)
    }
}
