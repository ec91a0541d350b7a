//! `watchgate get`.

use anyhow::{Result, bail};
use clap::Args;
use watchgate_client::{Client, Error, Query, RawObject, Reason};

use crate::{
    connection::Connection,
    output::{self, Columns, Format, Output, Printer, progress::Progress},
    targets::{Targets, place, spans_namespaces},
};

/// Print objects from the gateway's cache
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate get pods -A -l app=web
  watchgate get secrets --namespace-selector team=shop
  watchgate get deploy/web -n shop -o yaml")]
pub struct Get {
    #[command(flatten)]
    targets: Targets,

    #[command(flatten)]
    output: Output,

    /// Succeed when a named object does not exist
    #[arg(long)]
    ignore_not_found: bool,
    /// Taken only to point to the command that does it
    #[arg(short, long, hide = true)]
    watch: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Get {
    pub async fn run(self) -> Result<()> {
        if self.watch {
            bail!("get reads once; use `watchgate watch`");
        }
        let (client, queries) =
            (self.connection.client().await?, self.targets.queries(&self.connection.cluster)?);
        let (mut objects, mut missing, mut stale) = (Vec::new(), Vec::new(), false);
        for query in &queries {
            let read = Progress::during(read(&client, query)).await?;
            let asked = query.as_proto();
            if read.objects.is_empty() && !asked.name.is_empty() {
                missing.push(format!("{} {:?}", asked.resource, asked.name));
            }
            read.warnings.iter().flatten().for_each(|message| output::warn(message));
            stale |= read.stale;
            objects.extend(read.objects);
        }
        // Two arguments may name one kind, as `po` and `pods` do.
        let mut seen = std::collections::HashSet::new();
        objects.retain(|object| object.uid().is_empty() || seen.insert(object.uid().to_owned()));

        if stale {
            output::warn("the gateway has lost the apiserver, so this may be old");
        }

        let first = queries[0].as_proto();
        self.output.warn_of_hidden(&first.fields);
        let spans = spans_namespaces(&queries[0]);
        let single = queries.len() == 1 && !first.name.is_empty() && !spans;
        let columns = Columns {
            event: false,
            namespace: spans && objects.iter().any(|o| !o.namespace().is_empty()),
            kind: queries.iter().any(|query| query.as_proto().resource != first.resource),
        };
        if missing.is_empty() || !objects.is_empty() {
            Printer::new(&self.output, columns).objects(&objects, single)?;
        }
        if !missing.is_empty() && !self.ignore_not_found {
            bail!("{} not found", missing.join(", "));
        }
        if objects.is_empty() && missing.is_empty() && self.output.output == Format::Table {
            output::notice(&format!("No objects found {}.", place(&queries[0])));
        }
        Ok(())
    }
}

struct Read {
    objects: Vec<RawObject>,
    stale: bool,
    warnings: [Option<String>; 2],
}

/// One object is read with Get, which never makes the gateway load other bodies.
async fn read(client: &Client, query: &Query) -> Result<Read, Error> {
    if !query.as_proto().name.is_empty() && !spans_namespaces(query) {
        match client.get(query.clone()).await {
            // The verb `list` is enough too.
            Err(error) if error.reason() == Reason::Forbidden => {}
            found => {
                let found = found?;
                let objects = found.object.into_iter().collect();
                return Ok(Read {
                    objects,
                    stale: found.stale,
                    warnings: [None, found.filter_failure],
                });
            }
        }
    }
    let list = client.list(query.clone()).await?;
    Ok(Read {
        objects: list.items,
        stale: list.stale,
        warnings: [list.left_out, list.filter_failure],
    })
}
