//! `watchgate wait`.

mod awaited;
mod goal;

use std::{pin::pin, time::Duration};

use anyhow::{Context, Result, bail};
use awaited::{Awaited, Verdict};
use clap::Args;
use futures::{FutureExt, StreamExt, future::Fuse};
use goal::Goal;
use tokio::time::{Instant, sleep_until, timeout};
use watchgate_client::{Client, Event, Query, RawObject, Reason, State, View};

use crate::{
    connection::Connection,
    output,
    reconnect::Reconnect,
    targets::{Targets, expand_categories, first_rejection},
    units,
};

/// With a timeout of zero, the one check gets this long.
const SINGLE_CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// What a negative timeout means to kubectl.
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long a controller gets to replace a deleted object, before the others count as all.
const REPLACEMENT_DELAY: Duration = Duration::from_secs(2);

/// Wait until objects meet a condition, exist or are gone
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate wait pod/web --for condition=Ready --timeout 2m
  watchgate wait pods -l app=web --for 'jsonpath={.status.phase}!=Pending'
  watchgate wait deploy/web --for delete")]
pub struct Wait {
    #[command(flatten)]
    targets: Targets,

    /// create, delete, condition=NAME[=VALUE] or jsonpath={PATH}[=VALUE], where = may be !=.
    /// If it is repeated, an object must meet all at once
    #[arg(long = "for", value_name = "GOAL", required = true)]
    goals: Vec<Goal>,

    /// When to give up; 0 checks once, and a negative one is a week
    #[arg(long, default_value = "30s", value_parser = parse_timeout, value_name = "DURATION")]
    #[arg(allow_hyphen_values = true)]
    timeout: Duration,

    /// Taken as kubectl takes it; without names, all matching objects are waited for anyway
    #[arg(long, hide = true)]
    all: bool,

    #[command(flatten)]
    connection: Connection,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    match text.strip_prefix('-') {
        Some(length) => units::duration(length).map(|d| if d.is_zero() { d } else { WEEK }),
        None => units::duration(text),
    }
}

impl Wait {
    pub async fn run(self) -> Result<()> {
        let (client, queries) =
            (self.connection.client().await?, self.targets.queries(&self.connection.cluster)?);
        self.validate(&queries)?;
        // A gateway that cannot be reached is the business of the watch, which keeps trying.
        let queries = expand_categories(&client, &queries).await.unwrap_or(queries);
        let limit = if self.timeout.is_zero() { SINGLE_CHECK_TIMEOUT } else { self.timeout };
        let mut awaited = Awaited::new(self.goals.clone(), queries.clone());
        timeout(limit, self.watch(&client, queries, &mut awaited)).await.unwrap_or(Ok(()))?;
        if awaited.verdict() == Verdict::Unmet {
            let timeout = humantime::format_duration(self.timeout);
            bail!("timed out after {timeout} waiting for {}", awaited.describe_unmet());
        }
        Ok(())
    }

    fn validate(&self, queries: &[Query]) -> Result<()> {
        if self.goals.contains(&Goal::Delete) && self.goals.iter().any(|g| *g != Goal::Delete) {
            bail!("a deleted object meets no other goal; give --for delete alone");
        }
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
        Ok(())
    }

    /// Updates `awaited` until the goals are met or, with a timeout of zero, have been checked.
    async fn watch(
        &self,
        client: &Client,
        queries: Vec<Query>,
        awaited: &mut Awaited,
    ) -> Result<()> {
        // No match is success at once, which is before a watch would tell of a filter that fails.
        let may_end_unwarned = |query: &&Query| !query.as_proto().filter.is_empty();
        for query in queries.iter().filter(may_end_unwarned).filter(|_| awaited.is_for_deletion()) {
            let listed = client.list::<RawObject>(query.clone().view(View::Metadata)).await;
            listed.ok().and_then(|list| list.filter_failure).inspect(|why| output::warn(why));
        }
        let (registrar, mut events) = client.registrar::<RawObject>("watchgate-wait")?;
        let watches = queries.into_iter().enumerate().map(|(id, query)| (id.to_string(), query));
        let mut rejection =
            pin!(first_rejection(registrar.replace_watches(Vec::from_iter(watches))));
        let mut reconnect = Reconnect::with_timeout(WEEK.max(self.timeout));
        let (mut followed, mut following) = (None, pin!(Fuse::terminated()));
        let mut replacement_due = None;
        loop {
            while let Some(name) = awaited.next_met() {
                output::line(&output::printable(&format!("{name} condition met")))?;
            }
            match awaited.verdict() {
                Verdict::Met => return Ok(()),
                _ if self.timeout.is_zero() && awaited.has_started() => return Ok(()),
                Verdict::Unmet => replacement_due = None,
                Verdict::MetUnlessReplaced => {
                    replacement_due.get_or_insert_with(|| Instant::now() + REPLACEMENT_DELAY);
                }
            }
            if followed.as_ref() != awaited.unselected() {
                followed = awaited.unselected().cloned();
                following.set(followed.as_ref().map_or_else(Fuse::terminated, |key| {
                    let (query, ends_turn) = awaited.follow(key);
                    client.wait_until(query, ends_turn).fuse()
                }));
            }
            let (id, event) = tokio::select! {
                event = events.next() => event.context("the watch ended")?,
                state = &mut following => {
                    awaited.followed(followed.take().context("no object is followed")?, state?);
                    continue;
                }
                () = sleep_until(replacement_due.unwrap_or_else(Instant::now)),
                    if replacement_due.is_some() => return Ok(()),
                error = &mut rejection => return Err(error),
                error = reconnect.timed_out() => return Err(error),
            };
            match &event {
                Event::Error(error) => return Err(error.clone().into()),
                Event::Condition(condition) => {
                    let is = |reason: Reason| condition.reason == reason.as_str();
                    let is_lost = is(Reason::Disconnected) || is(Reason::Draining);
                    // A mistyped kind must not pass for one whose objects are gone.
                    let is_unknown = is(Reason::UnknownKind) && !awaited.has_started();
                    if is_unknown && awaited.is_for_deletion()
                        || self.timeout.is_zero() && condition.state != State::Live && !is_lost
                    {
                        bail!("{}", condition.message);
                    }
                    reconnect.report(condition);
                }
                _ => reconnect.mark_connected(),
            }
            awaited.apply(id.parse()?, event);
        }
    }
}
