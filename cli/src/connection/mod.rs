//! How client commands reach a gateway, and who they are to it.

mod flags;
mod same_cluster;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, builder::BoolishValueParser};
use watchgate_client::Client;
use watchgate_server::{Address, Config, Server};

use self::flags::GatewayFlags;
use crate::kubeconfig::Cluster;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    // It comes first, as clap removes each flag from the matches once it has filled its field.
    #[command(flatten)]
    given: GatewayFlags,
    /// Need no gateway: run one in this process, on the kubeconfig's cluster. --context without a
    /// server implies it
    #[arg(long)]
    direct: bool,
    /// The gateway: HOST:PORT, an https URL or unix:PATH, or several replicas separated by commas
    #[arg(
        short,
        long,
        env = "WATCHGATE_SERVER",
        default_value = "127.0.0.1:7443",
        value_name = "ADDRESS"
    )]
    server: Vec<String>,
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
        if self.is_direct() {
            return self.start_gateway().await;
        }
        let addresses = self.server.join(",");
        let client = self.remote_client(&addresses)?;
        same_cluster::check(&client, addresses.contains(','), &self.cluster).await?;
        Ok(client)
    }

    pub fn is_direct(&self) -> bool {
        self.direct || self.cluster.given_context().is_some() && !self.given.names_a_gateway
    }

    /// The gateway has the user's own credentials, so it opens no socket that others could reach.
    async fn start_gateway(&self) -> Result<Client> {
        let ((name, cluster), mut config) = (self.cluster.load()?, Config::default());
        (config.cluster_name, config.listen) = (name, Address::InProcess);
        let server = Server::bind(config, cluster).await?;
        server.check_apiserver().await?;
        let connector = server.connector().context("the gateway is not in this process")?;
        tokio::spawn(server.run(std::future::pending()));
        Ok(Client::in_process(move || connector.connect()))
    }

    fn remote_client(&self, addresses: &str) -> Result<Client> {
        let mut builder = Client::builder(addresses);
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
            _ if self.kube_credentials => builder.kube_credentials(&self.cluster.load()?.1),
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
