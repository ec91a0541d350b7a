//! `watchgate status`.

mod rows;
mod streams;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, builder::NonEmptyStringValueParser};
use rows::Section;
use serde_json::{Map, Value};
use streams::Streams;
use watchgate_client::{Client, Error, Observer, Query, Reason};
use watchgate_proto::v1 as pb;

use crate::{
    connection::Connection,
    output::{self, Table},
};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
}

/// Show what one gateway replica is doing, or who watches and tracks what
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate status
  watchgate status --observer shop/web
  watchgate status --kind pods --limit 20
  watchgate status --object secret/tls -n shop -o json")]
pub struct Status {
    /// Show what this observer tracks, and when each reference last fired
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    observer: Option<String>,
    /// Show who watches or tracks this object
    #[arg(long, value_name = "KIND/[NAMESPACE/]NAME")]
    object: Option<String>,
    /// Show who watches or tracks this kind
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    kind: Option<String>,
    /// Show what this caller watches and tracks: a user name, or without authentication an IP address
    #[arg(long, value_name = "USER", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// Show at most this many subscribers and references [default: all]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// Which page of --limit rows to show
    #[arg(long, value_name = "N", default_value = "1", requires = "limit")]
    page: NonZeroUsize,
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
        if self.connection.is_direct() {
            output::notice("note: this is the command's own gateway; give --server for another");
        }
        let mut streams = self.streams()?;
        let (mut document, sections, truncated) = match self.report(&client, &streams).await {
            Err(error) if self.user.is_none() && is_forbidden(&error) => {
                output::notice(&format!("Showing only your own streams, as {error}"));
                streams.filter.own = true;
                self.report(&client, &streams).await?
            }
            report => report?,
        };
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

    /// The totals, the sections, and whether any rows were left out.
    async fn report(
        &self,
        client: &Client,
        streams: &Streams,
    ) -> Result<(Map<String, Value>, Vec<Section>, bool)> {
        if streams.is_filtered() {
            let mut sections = Vec::new();
            if streams.observer.is_none() {
                let subscribers = streams.subscribers(client).await?;
                // It would not refuse the filter, but answer as if there were none.
                ensure!(
                    subscribers.is_some() || streams.filter == pb::StreamFilter::default(),
                    "this gateway is too old to filter its streams; upgrade it, or ask by --object"
                );
                sections.extend(subscribers.map(rows::subscribers));
            }
            sections.push(rows::references(&streams.references(client).await?));
            if sections.iter().all(|section| section.rows.is_empty()) {
                let unplaced = streams.observer.as_ref().is_some_and(|it| it.namespace.is_empty());
                let hint = if unplaced { ", or the observer may have a namespace" } else { "" };
                output::notice(&format!("This replica has no such stream. Another may{hint}."));
            }
            let truncated = self.cut_to_page(&mut sections);
            return Ok((Map::new(), sections, truncated));
        }
        let status = client.status().await?;
        let subscribers = streams.subscribers(client).await?;
        let is_partial =
            subscribers.is_none() && status.subscriber_count > status.subscribers.len() as u64;
        if status.truncated || is_partial {
            output::warn("there is more than fits one answer");
        }
        let subscribers =
            rows::subscribers(subscribers.unwrap_or_else(|| status.subscribers.clone()));
        let mut sections = rows::summary(&status, subscribers);
        let truncated = self.cut_to_page(&mut sections) || status.truncated || is_partial;
        Ok((rows::totals(&status), sections, truncated))
    }

    /// Returns whether it left any rows out.
    fn cut_to_page(&self, sections: &mut [Section]) -> bool {
        let (Some(limit), page) = (self.limit.map(NonZeroUsize::get), self.page.get()) else {
            return false;
        };
        let is_long = |section: &&mut Section| {
            ["subscribers", "references"].contains(&section.key)
                && section.rows.len() > if page > 1 { 0 } else { limit }
        };
        let cut = sections.iter_mut().filter(is_long).map(|Section { key, rows, .. }| {
            let (count, pages) = (rows.len(), rows.len().div_ceil(limit));
            output::notice(&format!("Page {page} of {pages}, of {count} {key}."));
            *rows = rows.drain(..).skip((page - 1).saturating_mul(limit)).take(limit).collect();
        });
        cut.count() > 0
    }

    fn streams(&self) -> Result<Streams> {
        let object = self.object.as_deref().map(|text| self.object_query(text)).transpose()?;
        let observer = self.observer.as_deref().map(observer).map(
            |Observer { namespace, name, kind, .. }| {
                let namespace =
                    Some(namespace).filter(|it| !it.is_empty()).or(self.namespace.clone());
                pb::Observer { namespace: namespace.unwrap_or_default(), name, kind }
            },
        );
        if self.namespace.is_some() && object.is_none() && observer.is_none() {
            output::warn("--namespace applies only to --object and --observer");
        }
        let [user, resource] = [&self.user, &self.kind].map(|it| it.clone().unwrap_or_default());
        let filter = pb::StreamFilter { user, resource, ..Default::default() };
        Ok(Streams { filter, object: object.map(|query| query.as_proto().clone()), observer })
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

fn is_forbidden(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &Error| error.reason() == Reason::Forbidden)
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
