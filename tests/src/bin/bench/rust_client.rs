//! The Rust clients of the `sdks` row. They run as children, so that their CPU is theirs alone.

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Config,
    config::{KubeConfigOptions, Kubeconfig},
    runtime::watcher,
};
use watchgate_client::{Client, Event, Query};

/// Takes `gateway|direct KUBECONFIG ADDRESS CA_FILE COUNT`, as the Go and Python clients do.
pub async fn run(arguments: &[String]) -> Result<()> {
    let [mode, kubeconfig, address, ca_file, count] = arguments else {
        bail!("a client takes five arguments");
    };
    let progress = Progress { remaining: count.parse()? };
    match mode.as_str() {
        "gateway" => through_gateway(address, ca_file, progress).await,
        "direct" => directly(kubeconfig, progress).await,
        _ => bail!("{mode:?} is neither gateway nor direct"),
    }
}

struct Progress {
    remaining: i64,
}

impl Progress {
    fn count(&mut self, pod: Pod) {
        std::hint::black_box(pod);
        self.remaining -= 1;
        if self.remaining == 0 {
            println!("done");
        }
    }
}

async fn through_gateway(address: &str, ca_file: &str, mut progress: Progress) -> Result<()> {
    let client = Client::builder(address).ca_file(ca_file).build()?;
    let mut events = client.watch::<Pod>(Query::new().namespace("default"));
    while let Some(event) = events.next().await {
        match event {
            Event::Synced => println!("synced"),
            Event::Modified(pod) => progress.count(pod),
            Event::Error(error) => return Err(error.into()),
            _ => {}
        }
    }
    bail!("the watch ended")
}

async fn directly(kubeconfig: &str, mut progress: Progress) -> Result<()> {
    let (kubeconfig, options) = (Kubeconfig::read_from(kubeconfig)?, KubeConfigOptions::default());
    let client = Config::from_custom_kubeconfig(kubeconfig, &options).await?.try_into()?;
    let pods = Api::<Pod>::namespaced(client, "default");
    let mut events = std::pin::pin!(watcher(pods, watcher::Config::default()));
    while let Some(event) = events.try_next().await? {
        match event {
            watcher::Event::InitDone => println!("synced"),
            watcher::Event::Apply(pod) => progress.count(pod),
            _ => {}
        }
    }
    bail!("the watch ended")
}
