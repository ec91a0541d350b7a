//! `watchgate wait`.

mod goal;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use futures::{StreamExt, stream};
use goal::Goal;
use tokio::time::timeout;
use watchgate_client::{Client, Event, Query, RawObject};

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

/// One object to wait for. It is watched by name, so that leaving a selector is not a deletion.
struct Awaited {
    query: Query,
    name: String,
    /// Its state when the wait began.
    first: Option<RawObject>,
    stale: bool,
}

impl Wait {
    /// With a timeout of zero, the one check gets this long.
    const SINGLE_CHECK_TIMEOUT: Duration = Duration::from_secs(30);

    pub async fn run(self) -> Result<()> {
        let (client, queries) =
            (self.connection.client().await?, self.targets.queries(&self.connection.cluster)?);
        for asked in queries.iter().map(Query::as_proto) {
            let selects = asked.shard.is_some()
                || [&asked.label_selector, &asked.field_selector, &asked.filter, &asked.owner_uid]
                    .iter()
                    .any(|text| !text.is_empty());
            if selects && !asked.name.is_empty() {
                bail!("give names, or selectors, a filter, an owner and a shard, but not both");
            }
            if !asked.fields.is_empty() || asked.view != 0 {
                bail!("wait looks at whole objects; leave out --fields and --view");
            }
        }
        let (limit, mut subject) = (
            if self.timeout.is_zero() { Self::SINGLE_CHECK_TIMEOUT } else { self.timeout },
            "the gateway".to_owned(),
        );
        match timeout(limit, self.wait(&client, queries, &mut subject)).await {
            Ok(Ok(true)) => Ok(()),
            Ok(Err(error)) => Err(error),
            Ok(Ok(false)) | Err(_) => bail!(
                "timed out after {} waiting for {subject}",
                humantime::format_duration(self.timeout)
            ),
        }
    }

    /// Returns false if the timeout is zero and the goal is not met. It keeps `subject` set to what
    /// it is waiting for, for the timeout message.
    async fn wait(
        &self,
        client: &Client,
        queries: Vec<Query>,
        subject: &mut String,
    ) -> Result<bool> {
        let (mut awaited, mut stale) = (Vec::new(), false);
        for query in &queries {
            let (list, asked) = (client.list::<RawObject>(query.clone()).await?, query.as_proto());
            list.left_out.iter().for_each(|message| output::warn(message));
            stale |= list.stale;
            if list.items.is_empty() && !asked.name.is_empty() {
                awaited.push(Awaited {
                    query: query.clone(),
                    name: format!("{}/{}", asked.resource, asked.name),
                    first: None,
                    stale,
                });
            }
            awaited.extend(list.items.into_iter().map(|object| {
                Awaited {
                    query: Query::resource(&asked.resource)
                        .namespace(object.namespace())
                        .name(object.name()),
                    name: Summary::of(&object).qualified_name,
                    first: Some(object),
                    stale,
                }
            }));
        }
        if awaited.is_empty() && self.goal == Goal::Create {
            *subject = "a match".into();
            return if self.timeout.is_zero() {
                Ok(false)
            } else {
                first_match(client, queries).await.map(|()| true)
            };
        }
        if awaited.is_empty() && (stale || self.goal != Goal::Delete) {
            bail!("no objects match, so there is nothing to wait for; give a name");
        }
        for Awaited { query, name, first, stale } in awaited {
            subject.clone_from(&name);
            let is_met = |now: Option<&RawObject>| self.goal.is_met(first.as_ref(), now);
            if stale || !is_met(first.as_ref()) {
                if self.timeout.is_zero() {
                    return Ok(false);
                }
                client.wait_until(query, is_met).await?;
            }
            met(&name)?;
        }
        Ok(true)
    }
}

async fn first_match(client: &Client, queries: Vec<Query>) -> Result<()> {
    let mut events =
        stream::select_all(queries.into_iter().map(|query| client.watch::<RawObject>(query)));
    loop {
        match events.next().await.context("the watch ended")? {
            Event::Added(object) => return met(&Summary::of(&object).qualified_name),
            Event::Error(error) => return Err(error.into()),
            _ => {}
        }
    }
}

fn met(name: &str) -> Result<()> {
    output::line(&output::printable(&format!("{name} condition met")))
}
