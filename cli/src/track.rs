//! `watchgate track`.

use std::ffi::OsString;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use futures::StreamExt;
use serde_json::{Value, json};
use watchgate_client::{TrackEvent, Trigger, TriggerCause};

use crate::{
    connection::Connection,
    output,
    reconnect::Reconnect,
    targets::{Targets, expand_categories, first_rejection},
};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Print a line, or run a program, whenever certain objects change
#[derive(Args)]
#[command(
    after_help = "Each target needs a name, a selector, a filter or an owner, and fires once at the start.

Examples:
  watchgate track cm/settings secret/tls -n shop
  watchgate track secrets -l app=web --exec nginx -s reload"
)]
pub struct Track {
    #[command(flatten)]
    targets: Targets,

    /// The observer to track as
    #[arg(long, default_value = "watchgate-track", value_name = "[NAMESPACE/]NAME")]
    observer: String,

    /// The output format
    #[arg(short, long, default_value = "text", ignore_case = true)]
    output: Format,

    /// Run this for each trigger, one at a time and without a shell; it takes the rest of the line.
    /// It gets WATCHGATE_TRIGGER_CAUSE, _API_VERSION, _KIND, _NAMESPACE, _NAME, _RESOURCE_VERSION
    /// and _OBSERVER
    #[arg(long, num_args = 1.., allow_hyphen_values = true, value_name = "PROGRAM")]
    exec: Vec<OsString>,

    #[command(flatten)]
    reconnect: Reconnect,

    #[command(flatten)]
    connection: Connection,
}

impl Track {
    pub async fn run(mut self) -> Result<()> {
        let references = self.targets.queries(&self.connection.cluster)?;
        let observer = crate::status::observer(&self.observer);
        let client = self.connection.client().await?;
        let references =
            self.reconnect.retry(async || expand_categories(&client, &references).await).await?;
        let (tracker, mut events) = client.tracker(None);
        let mut registered =
            std::pin::pin!(first_rejection(tracker.replace(&observer, references)));
        let mut pipe_closed = std::pin::pin!(output::pipe_closed());
        loop {
            let event = tokio::select! {
                biased;
                error = &mut registered => return Err(error),
                event = events.next() => event.context("the tracker stopped")?,
                error = self.reconnect.timed_out() => return Err(error),
                () = &mut pipe_closed => return Ok(()),
            };
            match event {
                TrackEvent::Trigger(trigger) => {
                    self.reconnect.mark_connected();
                    self.handle(&trigger).await?;
                }
                TrackEvent::Condition(_, _, condition) | TrackEvent::Connection(condition) => {
                    self.reconnect.report(&condition);
                }
                TrackEvent::Failed(_, _, error) | TrackEvent::Error(error) => bail!(error),
                _ => {}
            }
        }
    }

    async fn handle(&self, trigger: &Trigger) -> Result<()> {
        let cause = match trigger.cause {
            TriggerCause::Added => "ADDED",
            TriggerCause::Modified => "MODIFIED",
            TriggerCause::Deleted => "DELETED",
            _ => "CATCH_UP",
        };
        let Trigger { observer, api_version, kind, namespace, name, resource_version, .. } =
            trigger;
        let details = [
            ("cause", "CAUSE", cause),
            ("apiVersion", "API_VERSION", api_version),
            ("kind", "KIND", kind),
            ("namespace", "NAMESPACE", namespace),
            ("name", "NAME", name),
            ("resourceVersion", "RESOURCE_VERSION", resource_version),
            ("observer", "OBSERVER", &observer.to_string()),
        ];
        output::line(&match self.output {
            Format::Json => {
                Value::from_iter(details.map(|(key, _, value)| (key, json!(value)))).to_string()
            }
            Format::Text => {
                let key = format!("{namespace}/{}", if name.is_empty() { "*" } else { name });
                output::printable(&format!(
                    "{cause:8} {kind} {} {resource_version}",
                    key.trim_start_matches('/')
                ))
            }
        })?;

        let command = self.exec.strip_prefix(&["--".into()]).unwrap_or(&self.exec);
        let Some((program, arguments)) = command.split_first() else { return Ok(()) };
        // An environment cannot hold NUL, which some kinds allow in a name.
        let variables = details
            .map(|(_, name, value)| (format!("WATCHGATE_TRIGGER_{name}"), value.replace('\0', "")));
        let status =
            tokio::process::Command::new(program).args(arguments).envs(variables).status().await;
        let status = status.with_context(|| {
            let has_spaces = program.as_encoded_bytes().contains(&b' ');
            format!(
                "cannot run {program:?}{}",
                if has_spaces { " (there is no shell, so do not quote the arguments)" } else { "" }
            )
        })?;
        if !status.success() {
            output::warn(&format!("{} ended with {status}", program.display()));
        }
        Ok(())
    }
}
