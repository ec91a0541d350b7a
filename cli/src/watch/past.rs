//! `watch --since`: the changes that the gateway's history still holds.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use watchgate_client::{Client, Event, Query, RawObject, Reason, View};

use crate::output::{self, Printer};

/// The gateway's clock need not agree with this one.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

/// The past changes that were printed. The watch began before they were read, so it repeats the last.
#[derive(Default)]
pub struct Printed(HashSet<(String, String, bool)>);

impl Printed {
    pub fn contains(&self, event: &Event<RawObject>) -> bool {
        !self.0.is_empty() && identity(event).is_some_and(|it| self.0.contains(&it))
    }
}

/// Prints the changes of all queries in the order of their times, and says where they start.
pub async fn print(
    client: &Client,
    queries: &[Query],
    period: Duration,
    printer: &mut Printer,
) -> Result<Printed> {
    let (mut changes, mut start) = (Vec::new(), SystemTime::UNIX_EPOCH);
    let asked_for = SystemTime::now().checked_sub(period).unwrap_or(start);
    let queries = by_namespace(client, queries).await?;
    for (query, is_selected) in &queries {
        let past = match client.changes::<RawObject>(query.clone(), period).await {
            // The watch has warned that it leaves this namespace out.
            Err(error)
                if *is_selected
                    && matches!(error.reason(), Reason::Forbidden | Reason::GatewayForbidden) =>
            {
                continue;
            }
            Err(error) if error.reason() == Reason::Other => {
                return Err(error).context("the gateway is too old for --since");
            }
            past => past?,
        };
        start = start.max(past.start);
        changes.extend(past.items.into_iter().map(|change| (query, change)));
    }
    changes.sort_by_key(|(_, change)| change.time);
    let time = format!("{:.0}", Timestamp::try_from(start.max(asked_for))?);
    output::notice(&match start > asked_for + CLOCK_TOLERANCE {
        true => format!("The gateway's history starts at {time}; what came before is not known."),
        false => format!("Changes since {time}."),
    });

    let mut printed = Printed::default();
    for (query, change) in changes {
        // A kind without namespaces has answered for each of them.
        if identity(&change.event).is_some_and(|it| !printed.0.insert(it)) {
            continue;
        }
        change.before.into_iter().for_each(|before| printer.remember(before));
        if let Some(object) = object(&change.event) {
            printer.load_columns(client, query, object).await;
            printer.event(&change.event, change.time.try_into()?)?;
        }
    }
    Ok(printed)
}

/// The gateway gives history for one namespace, or for all. Each query says whether a selector chose it.
async fn by_namespace(client: &Client, queries: &[Query]) -> Result<Vec<(Query, bool)>> {
    // All queries of a command have the same namespaces.
    let Some(first) = queries.first().map(Query::as_proto) else { return Ok(Vec::new()) };
    let is_selected = !first.namespace_selector.is_empty();
    let namespaces: Vec<String> = if is_selected {
        let selected = Query::kind("v1", "Namespace").label_selector(&first.namespace_selector);
        let selected = client.list::<RawObject>(selected.view(View::Metadata)).await?;
        selected.items.iter().map(|namespace| namespace.name().into()).collect()
    } else {
        first.namespace.split(',').map(Into::into).collect()
    };
    let within =
        |query: &Query, namespace| query.clone().namespace_selector("").namespace(namespace);
    let each =
        |query| namespaces.iter().map(move |namespace| (within(query, namespace), is_selected));
    Ok(queries.iter().flat_map(each).collect())
}

fn object(event: &Event<RawObject>) -> Option<&RawObject> {
    match event {
        Event::Added(object) | Event::Modified(object) | Event::Deleted(object, _) => Some(object),
        _ => None,
    }
}

fn identity(event: &Event<RawObject>) -> Option<(String, String, bool)> {
    let (object, is_deletion) = (object(event)?, matches!(event, Event::Deleted(..)));
    Some((object.uid().into(), object.resource_version().into(), is_deletion))
}
