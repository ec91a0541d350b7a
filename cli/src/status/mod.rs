//! `watchgate status`.

mod rows;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use rows::Section;
use serde_json::{Map, Value};
use watchgate_client::{Observer, Query};

use crate::{
    connection::Connection,
    output::{self, Table},
};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
}

/// Show what one gateway replica is doing, or who tracks what
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate status
  watchgate status --observer shop/web
  watchgate status --object secret/tls -n shop -o json")]
pub struct Status {
    /// Show what this observer tracks, and when each reference last fired
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    observer: Option<String>,
    /// Show who tracks this object
    #[arg(long, value_name = "KIND/[NAMESPACE/]NAME")]
    object: Option<String>,
    /// The namespace of --observer [default: none] and --object [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// The output format
    #[arg(short, long, default_value = "table", ignore_case = true)]
    output: Format,
    #[command(flatten)]
    connection: Connection,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.client().await?;
        let (sections, mut document, truncated) = if self.observer.is_some()
            || self.object.is_some()
        {
            let object = self.object.as_deref().map(|text| self.object_query(text)).transpose()?;
            let mut observer = self.observer.as_deref().map(observer);
            if let Some(observer) =
                observer.as_mut().filter(|observer| observer.namespace.is_empty())
            {
                observer.namespace = self.namespace.clone().unwrap_or_default();
            }
            let found = client.references(observer.as_ref(), object).await?;
            if found.references.is_empty() {
                let unplaced = observer.is_some_and(|observer| observer.namespace.is_empty());
                let hint = if unplaced { ", or the observer may have a namespace" } else { "" };
                output::notice(&format!(
                    "This replica holds no such reference. Another may{hint}."
                ));
            }
            (vec![rows::references(&found)], Map::new(), found.truncated)
        } else {
            let status = client.status().await?;
            (rows::summary(&status), rows::totals(&status), status.truncated)
        };
        if truncated {
            output::warn("there is more than fits one answer");
        }
        match self.output {
            Format::Table => print_tables(&document, &sections),
            Format::Json => {
                document.extend(
                    sections.into_iter().map(|section| (section.key.into(), section.rows.into())),
                );
                document.insert("truncated".into(), truncated.into());
                output::line(&format!("{:#}", Value::from(document)))
            }
        }
    }

    fn object_query(&self, text: &str) -> Result<Query> {
        let (kind, key) = text
            .split_once('/')
            .context("--object needs the form KIND/NAME, such as secret/tls")?;
        let (namespace, name) = match (key.split_once('/'), &self.namespace) {
            (Some((namespace, name)), _) => (namespace.into(), name),
            (None, Some(namespace)) => (namespace.clone(), key),
            (None, None) => (self.connection.cluster.default_namespace()?, key),
        };
        Ok(Query::resource(kind).namespace(namespace).name(name))
    }
}

/// From `NAMESPACE/NAME` or `NAME`.
pub fn observer(text: &str) -> Observer {
    let (namespace, name) = text.split_once('/').unwrap_or(("", text));
    Observer::new(namespace, name)
}

fn print_tables(totals: &Map<String, Value>, sections: &[Section]) -> Result<()> {
    let mut blocks = Vec::new();
    if !totals.is_empty() {
        let pairs = totals
            .iter()
            .map(|(key, value)| format!("{}: {}", heading(key).to_lowercase(), cell(key, value)));
        blocks.push(Vec::from_iter(pairs).join(", "));
    }
    for Section { title, rows, .. } in sections {
        let Some(first) = rows.first() else {
            blocks.push(format!("{title}: none"));
            continue;
        };
        let mut table = Table::new(Some(first.keys().map(|key| heading(key)).collect()));
        let mut lines = vec![format!("{title}:")];
        for row in rows {
            lines.extend(table.push(row.iter().map(|(key, value)| cell(key, value)).collect()));
        }
        lines.extend(table.release());
        blocks.push(lines.join("\n"));
    }
    output::line(&blocks.join("\n\n"))
}

/// `historyBytes` becomes `HISTORY`, and `lastError` becomes `LAST-ERROR`.
fn heading(key: &str) -> String {
    let key = key.trim_end_matches("Seconds").trim_end_matches("Bytes");
    key.chars()
        .flat_map(|c| c.is_uppercase().then_some('-').into_iter().chain([c.to_ascii_uppercase()]))
        .collect()
}

fn cell(key: &str, value: &Value) -> String {
    match (value, value.as_u64()) {
        (_, Some(bytes)) if key.ends_with("Bytes") => bytesize::ByteSize(bytes).to_string(),
        (_, Some(seconds)) if key.ends_with("Seconds") => output::age(seconds as i64),
        (Value::String(text), _) if !text.is_empty() => output::printable(text),
        (Value::String(_) | Value::Null, _) => "-".into(),
        _ => value.to_string(),
    }
}
