//! `watchgate watch`.

use anyhow::{Result, bail};
use clap::Args;
use futures::StreamExt;
use watchgate_client::{Event, RawObject};

use crate::{
    connection::Connection,
    output::{self, Columns, Output, Printer},
    patience::Patience,
    targets::Targets,
};

/// Print objects, then every change to them
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate watch pods -A --field-selector spec.nodeName=node-1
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
    patience: Patience,

    #[command(flatten)]
    connection: Connection,
}

impl Watch {
    pub async fn run(mut self) -> Result<()> {
        let (client, mut queries) =
            (self.connection.client()?, self.targets.queries(&self.connection.cluster)?);
        let query = queries.remove(0);
        let mut events = client.watch::<RawObject>(if self.wait_for_kind {
            query.wait_for_kind()
        } else {
            query
        });
        let columns = Columns { event: true, namespace: self.targets.all_namespaces, kind: false };
        let mut printer = Printer::new(&self.output, columns);
        let mut pipe_closed = std::pin::pin!(output::pipe_closed());
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                error = self.patience.run_out() => return Err(error),
                () = &mut pipe_closed => return Ok(()),
            };
            if !matches!(event, Some(Event::Condition(_))) {
                self.patience.heard_from_gateway();
            }
            match event {
                Some(Event::Added(object)) => printer.event("ADDED", &object)?,
                Some(Event::Modified(object)) => printer.event("MODIFIED", &object)?,
                Some(Event::Deleted(object, _)) => printer.event("DELETED", &object)?,
                Some(Event::Synced) => printer.flush()?,
                Some(Event::Condition(condition)) => self.patience.report(&condition),
                Some(Event::Error(error)) => return Err(error.into()),
                Some(_) => {}
                None => bail!("the watch ended"),
            }
        }
    }
}
