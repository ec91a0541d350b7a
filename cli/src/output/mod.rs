//! What client commands print. Objects go to standard output, and all else to standard error.

pub mod progress;
mod summary;
mod table;

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::{Value, json};
pub use summary::{Summary, age};
pub use table::Table;
use watchgate_client::RawObject;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    #[value(alias = "wide")]
    Table,
    Json,
    Yaml,
    Name,
}

#[derive(Args)]
pub struct Output {
    /// The output format
    #[arg(short, long = "output", default_value = "table", ignore_case = true)]
    pub output: Format,

    /// Leave out the table's header
    #[arg(long)]
    no_headers: bool,
}

impl Output {
    pub fn warn_of_hidden(&self, fields: &[String]) {
        if self.output == Format::Table && !fields.is_empty() {
            notice("note: a table does not show --fields; add -o yaml or -o json");
        }
    }
}

/// Which optional columns a table has.
#[derive(Clone, Copy)]
pub struct Columns {
    pub event: bool,
    pub namespace: bool,
    pub kind: bool,
}

pub struct Printer {
    format: Format,
    columns: Columns,
    table: Table,
}

impl Printer {
    pub fn new(output: &Output, columns: Columns) -> Self {
        let header = columns.row("EVENT", "NAMESPACE", ["NAME", "STATUS", "AGE", "VERSION"]);
        Self {
            format: output.output,
            columns,
            table: Table::new((!output.no_headers).then_some(header)),
        }
    }

    /// Prints one event of a watch. JSON takes one line for each.
    pub fn event(&mut self, event: &str, object: &RawObject) -> Result<()> {
        let document = || anyhow::Ok(json!({ "type": event, "object": object.decode::<Value>()? }));
        match self.format {
            Format::Json => line(&document()?.to_string()),
            Format::Yaml => line(&format!("---\n{}", yaml(&document()?)?)),
            Format::Name => line(&printable(&Summary::of(object).qualified_name)),
            Format::Table => {
                let Summary { qualified_name, status, age } = Summary::of(object);
                let name = if self.columns.kind { &qualified_name } else { object.name() };
                let rest = [name, &status, &age, object.resource_version()];
                lines(self.table.push(self.columns.row(event, object.namespace(), rest)))
            }
        }
    }

    /// Prints the answer to a read: as a `List`, unless it is `single`.
    pub fn objects(&mut self, objects: &[RawObject], single: bool) -> Result<()> {
        if matches!(self.format, Format::Table | Format::Name) {
            objects.iter().try_for_each(|object| self.event("", object))?;
            return if objects.is_empty() { Ok(()) } else { self.flush() };
        }
        let document = match objects {
            [object] if single => object.decode()?,
            _ => {
                let items: Vec<Value> =
                    objects.iter().map(RawObject::decode).collect::<Result<_, _>>()?;
                json!({ "apiVersion": "v1", "kind": "List", "items": items })
            }
        };
        line(&if self.format == Format::Json { format!("{document:#}") } else { yaml(&document)? })
    }

    /// Prints the rows that were held back to size the columns. Later rows print at once.
    pub fn flush(&mut self) -> Result<()> {
        if self.format == Format::Table { lines(self.table.release()) } else { Ok(()) }
    }
}

impl Columns {
    fn row(self, event: &str, namespace: &str, rest: [&str; 4]) -> Vec<String> {
        // As wide as the widest event, so that the first change does not shift the table.
        let event = self.event.then(|| format!("{event:8}"));
        let cells = self.namespace.then_some(namespace).into_iter().chain(rest).map(printable);
        event.into_iter().chain(cells).collect()
    }
}

fn yaml(document: &Value) -> Result<String> {
    let mut text = serde_saphyr::to_string(document)?;
    text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
    Ok(text)
}

pub fn line(text: &str) -> Result<()> {
    progress::make_room(io::stdout());
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}

fn lines(texts: Vec<String>) -> Result<()> {
    texts.iter().try_for_each(|text| line(text))
}

pub fn notice(text: &str) {
    progress::clear();
    writeln!(io::stderr().lock(), "{}", printable(text)).ok();
}

pub fn warn(text: &str) {
    notice(&format!("warning: {text}"));
}

/// Escapes control characters: some kinds allow them in names, and a terminal would obey them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// Completes when standard output is a pipe that nobody reads, so that `| head` ends a quiet watch.
pub async fn pipe_closed() {
    // Asked for no events, `poll` reports only errors and hang-ups.
    let wait = || {
        rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None)
        })
    };
    if !matches!(tokio::task::spawn_blocking(wait).await, Ok(Ok(_))) {
        std::future::pending().await
    }
}
