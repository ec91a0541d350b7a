//! `watchgate get`.

use std::collections::HashSet;

use anyhow::{Result, bail};
use clap::Args;
use futures::{StreamExt, stream};
use watchgate_client::{Client, Error, Query, RawObject, Reason};

use crate::{
    connection::Connection,
    output::{self, Format, Output, Printer, SortBy, progress::Progress},
    targets::{Targets, expand_categories, place, spans_namespaces},
};

/// A category has many kinds, and the gateway may have to load each.
const MAX_CONCURRENT_READS: usize = 4;

/// Print objects from the gateway's cache
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate get pods -A -l app=web
  watchgate get all -n shop -o wide
  watchgate get events --sort-by .lastTimestamp
  watchgate get pods -o custom-columns=NAME:.metadata.name,NODE:.spec.nodeName
  watchgate get secrets --namespace-selector team=shop
  watchgate get deploy/web -n shop -o yaml")]
pub struct Get {
    #[command(flatten)]
    targets: Targets,

    #[command(flatten)]
    output: Output,

    /// Sort by the value at this path, such as .metadata.creationTimestamp
    #[arg(long, value_name = "PATH")]
    sort_by: Option<SortBy>,

    /// Succeed when a named object does not exist
    #[arg(long)]
    ignore_not_found: bool,
    /// Taken only to point to the command that does it
    #[arg(short, long, hide = true)]
    watch: bool,
    /// Likewise
    #[arg(long, hide = true)]
    watch_only: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Get {
    pub async fn run(self) -> Result<()> {
        if self.watch || self.watch_only || matches!(self.output.format, Format::Diff) {
            bail!("get reads once; use `watchgate watch`, which takes --watch-only and -o diff");
        }
        let (client, queries) =
            (self.connection.client().await?, self.targets.queries(&self.connection.cluster)?);
        let queries = Progress::during(expand_categories(&client, &queries)).await?;
        let mut printer = Printer::new(&self.output, &queries)?;
        let reads = stream::iter(&queries).map(|query| read(&client, query));
        let reads: Vec<_> = Progress::during(reads.buffered(MAX_CONCURRENT_READS).collect()).await;

        let (mut objects, mut missing, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
        let mut stale = false;
        for (query, read) in queries.iter().zip(reads) {
            let read = match read {
                // As in kubectl, a kind that may not be read does not hide the others.
                Err(error)
                    if matches!(error.reason(), Reason::Forbidden | Reason::GatewayForbidden) =>
                {
                    refusals.push(error.to_string());
                    continue;
                }
                read => read?,
            };
            let asked = query.as_proto();
            match read.objects.first() {
                Some(first) => printer.load_columns(&client, query, first).await,
                None if asked.name.is_empty() => {}
                None => missing.push(format!("{} {:?}", asked.resource, asked.name)),
            }
            read.warnings.iter().flatten().for_each(|message| output::warn(message));
            stale |= read.stale;
            objects.extend(read.objects);
        }
        // Two arguments may name one kind, as `po` and `pods` do.
        let mut seen = HashSet::new();
        objects.retain(|object| object.uid().is_empty() || seen.insert(object.uid().to_owned()));
        if let Some(sort_by) = &self.sort_by {
            objects = sort_by.sort(objects, self.output.format.is_table())?;
        }
        if stale {
            output::warn("the gateway has lost the apiserver, so this may be old");
        }

        let is_complete = missing.is_empty() && refusals.is_empty();
        if is_complete || !objects.is_empty() {
            let is_named = !queries[0].as_proto().name.is_empty() && !spans_namespaces(&queries[0]);
            printer.objects(&objects, queries.len() == 1 && is_named)?;
        }
        if is_complete && objects.is_empty() && self.output.format.is_table() {
            output::notice(&format!("No objects found {}.", place(&queries[0])));
        }
        let mut errors = refusals;
        if !missing.is_empty() && !self.ignore_not_found {
            errors.push(format!("{} not found", missing.join(", ")));
        }
        let Some(last) = errors.pop() else { return Ok(()) };
        errors.iter().for_each(|error| output::notice(&format!("error: {error}")));
        bail!(last)
    }
}

struct Read {
    objects: Vec<RawObject>,
    stale: bool,
    warnings: [Option<String>; 2],
}

/// One object is read with Get, which never makes the gateway load other bodies.
async fn read(client: &Client, query: &Query) -> Result<Read, Error> {
    let list = async || {
        let list = client.list(query.clone()).await?;
        let warnings = [list.left_out, list.filter_failure];
        Ok(Read { objects: list.items, stale: list.stale, warnings })
    };
    if query.as_proto().name.is_empty() || spans_namespaces(query) {
        return list().await;
    }
    let is_forbidden = |error: &Error| error.reason() == Reason::Forbidden;
    match client.get(query.clone()).await {
        Ok(found) => {
            let warnings = [None, found.filter_failure];
            Ok(Read { objects: Vec::from_iter(found.object), stale: found.stale, warnings })
        }
        // The verb `list` is enough too, but `get` is the one to ask for.
        Err(refusal) if is_forbidden(&refusal) => {
            list().await.map_err(|error| if is_forbidden(&error) { refusal } else { error })
        }
        Err(error) => Err(error),
    }
}
