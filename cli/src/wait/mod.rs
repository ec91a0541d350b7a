//! `watchgate wait`.

mod goal;

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use goal::Goal;
use tokio::time::{Instant, timeout_at};
use watchgate_client::{Query, RawObject};

use crate::{
    connection::Connection,
    output::{self, Summary},
    targets::Targets,
    units,
};

/// Wait until objects meet a condition, exist or are gone
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate wait pod/web --for condition=Ready --timeout 2m
  watchgate wait pods -l app=web --for 'jsonpath={.status.phase}=Running'
  watchgate wait deploy/web --for delete")]
pub struct Wait {
    #[command(flatten)]
    targets: Targets,

    /// create, delete, condition=NAME[=VALUE] or jsonpath={PATH}[=VALUE]
    #[arg(long = "for", value_name = "GOAL")]
    goal: Goal,

    /// When to give up; 0 checks once
    #[arg(long, default_value = "30s", value_parser = units::duration, value_name = "DURATION")]
    timeout: Duration,

    /// Taken as kubectl takes it; without names, all matching objects are waited for anyway
    #[arg(long, hide = true)]
    all: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Wait {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.client().await?;
        let deadline = Instant::now() + self.timeout;
        for query in self.targets.queries(&self.connection.cluster)? {
            let list = client.list::<RawObject>(query.clone()).await?;
            let pb = query.as_proto();
            // What exists now is waited for by name, so that leaving a selector is no deletion.
            let mut awaited: Vec<(Query, Option<RawObject>)> = (list.items.into_iter())
                .map(|o| {
                    let by_name =
                        Query::resource(&pb.resource).namespace(o.namespace()).name(o.name());
                    (by_name, Some(o))
                })
                .collect();
            if awaited.is_empty() && !pb.name.is_empty() {
                awaited.push((query.clone(), None));
            } else if awaited.is_empty() && (list.stale || !self.goal.is_met(None, None)) {
                bail!("no {} match, so there is nothing to wait for; give a name", pb.resource);
            }

            for (query, first) in awaited {
                let name = match &first {
                    Some(object) => Summary::of(object).qualified_name,
                    None => format!("{}/{}", pb.resource, pb.name),
                };
                let is_met = |now: Option<&RawObject>| self.goal.is_met(first.as_ref(), now);
                if list.stale || !is_met(first.as_ref()) {
                    let Ok(met) = timeout_at(deadline, client.wait_until(query, is_met)).await
                    else {
                        bail!(
                            "timed out after {} waiting for {name}",
                            humantime::format_duration(self.timeout)
                        );
                    };
                    met?;
                }
                output::line(&output::printable(&format!("{name} condition met")))?;
            }
        }
        Ok(())
    }
}
