//! Finds a kubeconfig as kubectl does.

use std::{env, path::PathBuf};

use anyhow::{Context as _, Result, anyhow, bail};
use clap::Args;
use kube::config::{Context, Kubeconfig};
use watchgate_server::kubeconfig;

const POD_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

#[derive(Args)]
pub struct Cluster {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, then the pod's own account]
    #[arg(long, env = "WATCHGATE_KUBECONFIG", value_name = "PATH")]
    pub kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context [default: its current one]
    #[arg(long, env = "WATCHGATE_CONTEXT", value_name = "NAME")]
    context: Option<String>,
}

impl Cluster {
    /// As for kubectl, `--context ""` gives none.
    pub fn given_context(&self) -> Option<&str> {
        self.context.as_deref().filter(|name| !name.is_empty())
    }

    /// The kubeconfig's name for the cluster, which is empty in a pod, and how to connect to it.
    pub fn load(&self) -> Result<(String, kube::Config)> {
        let Some(files) = self.read()? else {
            let config = kube::Config::incluster().map_err(|_| {
                anyhow!("found no kubeconfig, and this is not a pod; give --kubeconfig")
            })?;
            return Ok((String::new(), config));
        };
        let context = self.chosen_context(&files)?;
        let context = context.context("the kubeconfig has no current context; give --context")?;
        Ok((context.cluster.clone(), kubeconfig::resolve(&files, context)?))
    }

    pub fn default_namespace(&self) -> Result<String> {
        let namespace = match self.read()? {
            Some(files) => self.chosen_context(&files)?.and_then(|c| c.namespace.clone()),
            None if env::var_os("KUBERNETES_SERVICE_HOST").is_none() => None,
            None => std::fs::read_to_string(POD_NAMESPACE).ok().map(|text| text.trim().into()),
        };
        Ok(namespace.filter(|name| !name.is_empty()).unwrap_or_else(|| "default".into()))
    }

    /// `None` if there is no kubeconfig. A broken one is an error, never a reason to look elsewhere.
    fn read(&self) -> Result<Option<Kubeconfig>> {
        if let Some(path) = &self.kubeconfig {
            return Ok(Some(kubeconfig::read(std::slice::from_ref(path))?));
        }
        let mut paths: Vec<_> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            Some(list) => env::split_paths(&list).collect(),
            None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        paths.retain(|path| path.exists());
        let files = kubeconfig::read(&paths)?;
        let is_empty = files.clusters.is_empty()
            && files.contexts.is_empty()
            && files.current_context.is_none();
        match self.given_context() {
            Some(name) if is_empty => bail!("found no kubeconfig to hold the context {name:?}"),
            _ => Ok(Some(files).filter(|_| !is_empty)),
        }
    }

    fn chosen_context<'a>(&self, files: &'a Kubeconfig) -> Result<Option<&'a Context>> {
        let name = self.given_context().or(files.current_context.as_deref());
        Ok(name.map(|name| kubeconfig::context(files, name)).transpose()?)
    }
}
