//! `watchgate watch`.

mod past;

use std::{collections::HashSet, time::Duration};

use anyhow::{Context, Result, bail};
use clap::Args;
use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use tokio::time::sleep;
use watchgate_client::{Client, Event, Query, RawObject, Reason};

use crate::{
    connection::Connection,
    output::{self, Format, Output, Printer, progress::Progress},
    reconnect::Reconnect,
    targets::{Targets, expand_categories, first_rejection, place},
    units,
};

const MAX_ROW_DELAY: Duration = Duration::from_secs(2);

type IndexedEvent = (usize, Event<RawObject>);

/// Print objects, then every change to them
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate watch pods -A --field-selector spec.nodeName=node-1
  watchgate watch pods,deploy,cm -n shop,web
  watchgate watch deploy,cm -n shop -o diff --since 5m
  watchgate watch deploy/web -n shop -o json")]
pub struct Watch {
    #[command(flatten)]
    targets: Targets,

    #[command(flatten)]
    output: Output,

    /// Print only changes, and not the objects that exist; -o diff implies it
    #[arg(long)]
    watch_only: bool,

    /// Start with the changes of this period that the gateway still holds; implies --watch-only
    #[arg(long, value_name = "DURATION", value_parser = period)]
    since: Option<Duration>,

    /// Wait for a kind that the cluster does not serve yet
    #[arg(long)]
    wait_for_kind: bool,

    #[command(flatten)]
    reconnect: Reconnect,

    #[command(flatten)]
    connection: Connection,
}

fn period(text: &str) -> Result<Duration, &'static str> {
    Some(units::duration(text)?).filter(|period| !period.is_zero()).ok_or("must be more than zero")
}

impl Watch {
    pub async fn run(mut self) -> Result<()> {
        let queries = self.targets.queries(&self.connection.cluster)?;
        let client = self.connection.client().await?;
        let expanded = self.reconnect.retry(async || expand_categories(&client, &queries).await);
        let queries = Progress::during(expanded).await?;
        let mut printer = Printer::new(&self.output, &queries)?;
        let prints_snapshot =
            !self.watch_only && self.since.is_none() && !matches!(self.output.format, Format::Diff);
        let mut printed = past::Printed::default();
        let mut unsynced: HashSet<usize> = (0..queries.len()).collect();
        let mut events = self.events(&client, queries.clone())?;
        let mut pipe_closed = std::pin::pin!(output::pipe_closed());
        // A kind that is slow to load must not hold back the rows of the others.
        let mut rows_due = std::pin::pin!(sleep(MAX_ROW_DELAY).fuse());
        let (mut progress, mut loaded) = (Progress::start(), 0);
        loop {
            let event = tokio::select! {
                event = events.next() => Some(event.context("the watch ended")??),
                error = self.reconnect.timed_out() => return Err(error),
                () = &mut pipe_closed => return Ok(()),
                () = progress.show(loaded), if !unsynced.is_empty() => continue,
                () = &mut rows_due, if self.reconnect.has_connected() => None,
            };
            let Some((index, event)) = event else {
                printer.flush()?;
                continue;
            };
            if !matches!(event, Event::Condition(_)) {
                self.reconnect.mark_connected();
            }
            match event {
                Event::Added(object) if !prints_snapshot && unsynced.contains(&index) => {
                    loaded += 1;
                    printer.remember(object);
                }
                // The history has these too.
                Event::Added(object) | Event::Modified(object) | Event::Deleted(object, _)
                    if self.since.is_some() && !unsynced.is_empty() =>
                {
                    printer.remember(object);
                }
                ref event if printed.contains(event) => {}
                Event::Added(ref object)
                | Event::Modified(ref object)
                | Event::Deleted(ref object, _) => {
                    loaded += 1;
                    printer.load_columns(&client, &queries[index], object).await;
                    printer.event(&event, Timestamp::now())?;
                }
                Event::Synced if unsynced.remove(&index) && unsynced.is_empty() => {
                    output::progress::clear();
                    if let Some(period) = self.since {
                        printed = past::print(&client, &queries, period, &mut printer).await?;
                        printer.flush()?;
                    }
                    let place = place(&queries[0]);
                    if loaded == 0 && !queries[0].as_proto().name.is_empty() {
                        output::notice(&format!("No object has that name {place} yet."));
                    } else if loaded == 0 || !prints_snapshot {
                        output::notice(&format!("Watching for changes {place}."));
                    }
                    printer.flush()?;
                }
                // An entry of a registrar always waits for its kind.
                Event::Condition(condition)
                    if condition.reason == Reason::UnknownKind.as_str()
                        && !self.wait_for_kind
                        && !unsynced.is_empty() =>
                {
                    bail!("{}", condition.message);
                }
                Event::Condition(condition) => self.reconnect.report(&condition),
                Event::Error(error) => return Err(error.into()),
                _ => {}
            }
        }
    }

    /// One stream for all queries. Each event comes with the index of its query.
    fn events(
        &self,
        client: &Client,
        mut queries: Vec<Query>,
    ) -> Result<BoxStream<'static, Result<IndexedEvent>>> {
        if queries.len() == 1 {
            let query = queries.remove(0);
            return Ok(client
                .watch(if self.wait_for_kind { query.wait_for_kind() } else { query })
                .map(|event| Ok((0, event)))
                .boxed());
        }
        let (registrar, events) = client.registrar("watchgate-watch")?;
        let watches: Vec<_> =
            queries.into_iter().enumerate().map(|(id, query)| (id.to_string(), query)).collect();
        let rejection =
            async move { Err(first_rejection(registrar.replace_watches(watches)).await) };
        let events = events.map(|(id, event)| Ok((id.parse()?, event)));
        Ok(stream::select(rejection.into_stream(), events).boxed())
    }
}
