//! Prints objects and their changes in the format that was asked for.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Serializer, Value, json, ser::PrettyFormatter};
use watchgate_client::{Client, DeletionCause, Event, Query, RawObject, Reason};
use watchgate_proto::v1::View;

use super::{
    Format, Output, Summary,
    columns::Columns,
    diff::Diff,
    line, notice, printable, progress,
    tables::{Layout, Tables},
    warn,
};
use crate::targets::spans_namespaces;

pub struct Printer {
    format: Format,
    tables: Tables,
    diff: Diff,
    /// The queries leave out parts of each object, so a kind's own columns would be wrong.
    is_partial: bool,
}

impl Printer {
    /// There must be at least one query.
    pub fn new(output: &Output, queries: &[Query]) -> Result<Self> {
        let (format, first) = (output.format.clone(), queries[0].as_proto());
        if !format.is_table() && (output.show_labels || !output.label_columns.is_empty()) {
            bail!("--show-labels and -L add columns to a table, so they need -o table or -o wide");
        }
        if format.is_table() && !first.fields.is_empty() {
            notice("note: a table does not show --fields; add -o yaml or -o json");
        }
        if matches!(format, Format::Diff)
            && (!first.fields.is_empty() || first.view() == View::NoManagedFields)
        {
            notice("note: without metadata.managedFields, a diff does not say who made a change");
        }
        let layout = Layout {
            headers: !output.no_headers,
            namespace: spans_namespaces(&queries[0]),
            kind: queries.iter().any(|query| query.as_proto().resource != first.resource),
            wide: matches!(format, Format::Table { wide: true }),
            label_columns: output.label_columns.clone(),
            show_labels: output.show_labels,
        };
        let tables = match &format {
            Format::CustomColumns(columns) => Tables::with_custom_columns(layout, columns.clone()),
            _ => Tables::new(layout),
        };
        let is_partial = !first.fields.is_empty() || first.view() == View::Metadata;
        Ok(Self { format, tables, diff: Diff::new(wants_colour()), is_partial })
    }

    /// Finds the columns for an object of this query. Only the first of each kind takes time.
    pub async fn load_columns(&mut self, client: &Client, query: &Query, object: &RawObject) {
        if !self.format.is_table() {
            return;
        }
        let Some(kind) = self.tables.new_kind(object) else { return };
        let columns = match Columns::built_in(&kind) {
            _ if self.is_partial => Columns::GENERIC,
            Some(columns) => columns,
            None => printer_columns(client, query, object).await,
        };
        self.tables.add_kind(kind, columns);
    }

    /// Takes an object's state without printing it, as what a diff compares its next change with.
    pub fn remember(&mut self, object: RawObject) {
        if matches!(self.format, Format::Diff) {
            self.diff.remember(object);
        }
    }

    /// Prints a change that happened `at` this time. JSON takes one line for each.
    pub fn event(&mut self, event: &Event<RawObject>, at: Timestamp) -> Result<()> {
        let (name, object) = match event {
            Event::Added(object) => ("ADDED", object),
            Event::Modified(object) => ("MODIFIED", object),
            Event::Deleted(object, _) => ("DELETED", object),
            _ => return Ok(()),
        };
        let document = || anyhow::Ok(json!({ "type": name, "object": object.decode::<Value>()? }));
        match &self.format {
            Format::Json => line(&document()?.to_string()),
            Format::Yaml => line(&format!("---\n{}", yaml(&document()?)?)),
            Format::Name => print_name(object),
            Format::JsonPath(_) | Format::JsonPathAsJson(_) => self.document(&object.decode()?),
            Format::Table { .. } | Format::CustomColumns(_) => {
                lines(self.tables.push(name, object)?)
            }
            Format::Diff => lines(match event {
                Event::Deleted(_, DeletionCause::Unselected) => {
                    self.diff.left("UNSELECTED", object, at)
                }
                Event::Deleted(..) => self.diff.left(name, object, at),
                _ => self.diff.changed(name, object, at)?,
            }),
        }
    }

    /// Prints the answer to a read: as a `List`, unless it is `single`.
    pub fn objects(&mut self, objects: &[RawObject], single: bool) -> Result<()> {
        match (&self.format, objects) {
            (Format::Table { .. } | Format::CustomColumns(_), _) => {
                lines(self.tables.list(objects)?)
            }
            (Format::Name, _) => objects.iter().try_for_each(print_name),
            (_, [object]) if single => self.document(&object.decode()?),
            _ => {
                let items: Vec<Value> =
                    objects.iter().map(RawObject::decode).collect::<Result<_, _>>()?;
                self.document(&json!({ "apiVersion": "v1", "kind": "List", "items": items }))
            }
        }
    }

    /// Prints the rows that were held back to size the columns. Later rows print at once.
    pub fn flush(&mut self) -> Result<()> {
        lines(self.tables.release())
    }

    fn document(&self, document: &Value) -> Result<()> {
        match &self.format {
            Format::JsonPath(template) => print_text(&template.render(document)?),
            Format::JsonPathAsJson(template) => {
                line(&json_as_in_kubectl(json!(template.find(document)?))?)
            }
            Format::Yaml => line(&yaml(document)?),
            _ => line(&format!("{document:#}")),
        }
    }
}

/// The objects matter more than their columns, so a failure here is only a warning.
async fn printer_columns(client: &Client, query: &Query, object: &RawObject) -> Columns {
    // The gateway then reviews the caller's permission in one namespace, and not in each.
    let query = query.clone().namespace_selector("").namespace(object.namespace());
    let resource = query.as_proto().resource.clone();
    let (columns, problems) = match client.printer_columns(query).await {
        Ok(definitions) => Columns::of_crd(definitions),
        Err(error) if error.reason() == Reason::Other => {
            (Columns::GENERIC, vec!["the gateway is too old to tell them".into()])
        }
        Err(error) => (Columns::GENERIC, vec![error.to_string()]),
    };
    for problem in problems {
        warn(&format!("printer columns of {resource} are left out: {problem}"));
    }
    columns
}

fn wants_colour() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb")
}

fn print_name(object: &RawObject) -> Result<()> {
    line(&printable(&Summary::of(object).qualified_name))
}

/// A pipe gets the exact text, and a terminal no control characters but those of its layout.
fn print_text(text: &str) -> Result<()> {
    progress::make_room(io::stdout());
    let mut out = io::stdout().lock();
    if out.is_terminal() {
        for piece in text.split_inclusive(['\n', '\t']) {
            let content = piece.trim_end_matches(['\n', '\t']);
            write!(out, "{}{}", printable(content), &piece[content.len()..])?;
        }
    } else {
        out.write_all(text.as_bytes())?;
    }
    Ok(out.flush()?)
}

fn lines(texts: Vec<String>) -> Result<()> {
    texts.iter().try_for_each(|text| line(text))
}

/// With sorted keys, and indented by four spaces.
fn json_as_in_kubectl(mut value: Value) -> Result<String> {
    value.sort_all_objects();
    let (mut text, formatter) = (Vec::new(), PrettyFormatter::with_indent(b"    "));
    value.serialize(&mut Serializer::with_formatter(&mut text, formatter))?;
    Ok(String::from_utf8(text)?)
}

fn yaml(document: &Value) -> Result<String> {
    let mut text = serde_saphyr::to_string(document)?;
    text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
    Ok(text)
}
