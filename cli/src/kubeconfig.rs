//! Finds a kubeconfig as kubectl does.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail};
use clap::Args;
use kube::config::{Context, KubeConfigOptions, Kubeconfig, KubeconfigError};

const POD_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

#[derive(Args)]
pub struct Cluster {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, then the pod's own account]
    #[arg(long, env = "WATCHGATE_KUBECONFIG", value_name = "PATH")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context [default: its current one]
    #[arg(long, env = "WATCHGATE_CONTEXT", value_name = "NAME")]
    context: Option<String>,
}

impl Cluster {
    pub async fn config(&self) -> Result<kube::Config> {
        let Some(kubeconfig) = self.read()? else {
            return kube::Config::incluster().map_err(|_| {
                anyhow!("found no kubeconfig, and this is not a pod; give --kubeconfig")
            });
        };
        if self.chosen_context(&kubeconfig)?.is_none() {
            bail!("the kubeconfig has no current context; give --context");
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config = kube::Config::from_custom_kubeconfig(kubeconfig, &options).await;
        let config = config.map_err(describe).context("cannot use the kubeconfig")?;
        if config.cluster_url.scheme().is_none() {
            bail!("the kubeconfig's server, {}, must start with https://", config.cluster_url);
        }
        Ok(config)
    }

    pub fn default_namespace(&self) -> Result<String> {
        let namespace = match self.read()? {
            Some(kubeconfig) => self.chosen_context(&kubeconfig)?.and_then(|c| c.namespace.clone()),
            None if env::var_os("KUBERNETES_SERVICE_HOST").is_none() => None,
            None => std::fs::read_to_string(POD_NAMESPACE).ok().map(|text| text.trim().into()),
        };
        Ok(namespace.filter(|name| !name.is_empty()).unwrap_or_else(|| "default".into()))
    }

    /// `None` if there is no kubeconfig. A broken one is an error, never a reason to look elsewhere.
    fn read(&self) -> Result<Option<Kubeconfig>> {
        if let Some(path) = &self.kubeconfig {
            return read_file(path).map(Some);
        }
        let paths: Vec<PathBuf> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            Some(list) => env::split_paths(&list).collect(),
            None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        let mut files = paths.iter().filter(|path| path.exists());
        let merged = files.try_fold(None, |merged: Option<Kubeconfig>, path| {
            merged.unwrap_or_default().merge(read_file(path)?).map(Some).map_err(describe)
        })?;
        match (&merged, &self.context) {
            (None, Some(context)) => bail!("found no kubeconfig to hold the context {context:?}"),
            _ => Ok(merged),
        }
    }

    fn chosen_context<'a>(&self, kubeconfig: &'a Kubeconfig) -> Result<Option<&'a Context>> {
        let name = self.context.as_ref().or(kubeconfig.current_context.as_ref());
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
        let found = kubeconfig.contexts.iter().find(|context| context.name == *name);
        found.map(|named| named.context.as_ref()).with_context(|| {
            let names: Vec<_> = kubeconfig.contexts.iter().map(|context| &context.name).collect();
            format!("the kubeconfig has no context {name:?}, only {names:?}")
        })
    }
}

fn read_file(path: &Path) -> Result<Kubeconfig> {
    let read = Kubeconfig::read_from(path).map_err(describe);
    read.with_context(|| format!("cannot read the kubeconfig {}", path.display()))
}

fn describe(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::ReadConfig(cause, _) => cause.into(),
        // The parser's own message quotes the file, which holds tokens.
        KubeconfigError::Parse(cause) => match cause.location() {
            Some(at) => anyhow!("unexpected YAML at line {}, column {}", at.line(), at.column()),
            None => anyhow!("it is not the YAML of a kubeconfig"),
        },
        other => anyhow!("{other}"),
    }
}
