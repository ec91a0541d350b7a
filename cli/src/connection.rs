//! How client commands reach a gateway.

use anyhow::Result;
use clap::Args;
use watchgate_client::Client;

use crate::kubeconfig::Cluster;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The gateway: HOST:PORT or unix:PATH, or several replicas separated by commas
    #[arg(
        short,
        long,
        env = "WATCHGATE_SERVER",
        default_value = "127.0.0.1:7443",
        value_name = "ADDRESS"
    )]
    server: String,

    #[command(flatten)]
    pub cluster: Cluster,
}

impl Connection {
    pub fn client(&self) -> Result<Client> {
        Ok(Client::new(&self.server)?)
    }
}
