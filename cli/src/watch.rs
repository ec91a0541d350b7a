//! `watchgate watch`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::sleep;
use watchgate_client::{Client, Event, Query, RawObject, Reason};

use crate::{
    connection::Connection,
    output::{self, Columns, Output, Printer, progress::Progress},
    reconnect::Reconnect,
    targets::{Targets, first_rejection, place, spans_namespaces},
};

const MAX_ROW_DELAY: Duration = Duration::from_secs(2);

/// Print objects, then every change to them
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate watch pods -A --field-selector spec.nodeName=node-1
  watchgate watch pods,deploy,cm -n shop,web
  watchgate watch deploy/web -n shop -o json")]
pub struct Watch {
    #[command(flatten)]
    targets: Targets,

    #[command(flatten)]
    output: Output,

    /// Wait for a kind that the cluster does not serve yet
    #[arg(long)]
    wait_for_kind: bool,

    #[command(flatten)]
    reconnect: Reconnect,

    #[command(flatten)]
    connection: Connection,
}

impl Watch {
    pub async fn run(mut self) -> Result<()> {
        let queries = self.targets.queries(&self.connection.cluster)?;
        let kind =
            queries.iter().any(|query| query.as_proto().resource != queries[0].as_proto().resource);
        let mut printer = Printer::new(
            &self.output,
            Columns { event: true, namespace: spans_namespaces(&queries[0]), kind },
        );
        self.output.warn_of_hidden(&queries[0].as_proto().fields);
        let (mut unsynced, place) = (queries.len(), place(&queries[0]));
        let by_name = !queries[0].as_proto().name.is_empty();
        let mut events = self.events(&self.connection.client().await?, queries)?;
        let mut pipe_closed = std::pin::pin!(output::pipe_closed());
        // A kind that is slow to load must not hold back the rows of the others.
        let mut rows_due = std::pin::pin!(sleep(MAX_ROW_DELAY).fuse());
        let (mut progress, mut loaded) = (Progress::start(), 0);
        loop {
            let event = tokio::select! {
                event = events.next() => Some(event.context("the watch ended")??),
                error = self.reconnect.timed_out() => return Err(error),
                () = &mut pipe_closed => return Ok(()),
                () = progress.show(loaded), if unsynced > 0 => continue,
                () = &mut rows_due, if self.reconnect.has_connected() => None,
            };
            let Some(event) = event else {
                printer.flush()?;
                continue;
            };
            if !matches!(event, Event::Condition(_)) {
                self.reconnect.mark_connected();
            }
            match event {
                Event::Added(object) => {
                    loaded += 1;
                    printer.event("ADDED", &object)?;
                }
                Event::Modified(object) => printer.event("MODIFIED", &object)?,
                Event::Deleted(object, _) => printer.event("DELETED", &object)?,
                Event::Synced => {
                    unsynced = unsynced.saturating_sub(1);
                    if unsynced == 0 {
                        output::progress::clear();
                        if by_name && loaded == 0 {
                            output::notice(&format!("No object has that name {place} yet."));
                        }
                        printer.flush()?;
                    }
                }
                // An entry of a registrar always waits for its kind.
                Event::Condition(condition)
                    if condition.reason == Reason::UnknownKind.as_str()
                        && !self.wait_for_kind
                        && unsynced > 0 =>
                {
                    bail!("{}", condition.message);
                }
                Event::Condition(condition) => self.reconnect.report(&condition),
                Event::Error(error) => return Err(error.into()),
                _ => {}
            }
        }
    }

    /// One stream for all queries.
    fn events(
        &self,
        client: &Client,
        mut queries: Vec<Query>,
    ) -> Result<BoxStream<'static, Result<Event<RawObject>>>> {
        if queries.len() == 1 {
            let query = queries.remove(0);
            return Ok(client
                .watch(if self.wait_for_kind { query.wait_for_kind() } else { query })
                .map(Ok)
                .boxed());
        }
        let (registrar, events) = client.registrar("watchgate-watch")?;
        let watches: Vec<_> =
            queries.into_iter().enumerate().map(|(id, query)| (id.to_string(), query)).collect();
        let rejection =
            async move { Err(first_rejection(registrar.replace_watches(watches)).await) };
        Ok(stream::select(rejection.into_stream(), events.map(|(_, event)| Ok(event))).boxed())
    }
}
