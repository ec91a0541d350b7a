//! Keeps an inventory of whichever kinds a ConfigMap lists, as Gatekeeper does for its policies.
//!
//! Run it as `syncer NAMESPACE NAME` with `WATCHGATE_SERVER` set. The ConfigMap's `kinds` key holds
//! kinds as kubectl names them, separated by spaces. Each change prints the count per kind.
//! Set `PROBE_ADDRESS` for a readiness probe.

mod observability;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail};
use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use watchgate_client::{Client, Event, Query, RawObject, Registrar};

/// The UIDs of the objects of each kind.
type Inventory = BTreeMap<String, BTreeSet<String>>;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, namespace, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: syncer NAMESPACE NAME");
    };
    let gateway = Client::new(&std::env::var("WATCHGATE_SERVER").context("WATCHGATE_SERVER")?)?;
    let gateway = gateway.retry_refusals();
    observability::start(&gateway).await?;
    let mut config = gateway.watch::<ConfigMap>(Query::new().namespace(namespace).name(name));
    let (registrar, mut events) = gateway.registrar::<RawObject>("syncer")?;
    let mut inventory = Inventory::new();
    loop {
        let changed = tokio::select! {
            event = config.next() => reconfigure(event, &registrar, &mut inventory).await?,
            event = events.next() => record(event.context("the registrar failed")?, &mut inventory),
        };
        if changed {
            let counts: BTreeMap<_, _> =
                inventory.iter().map(|(kind, uids)| (kind, uids.len())).collect();
            println!("{counts:?}");
        }
    }
}

/// Watches exactly the kinds that the ConfigMap lists. Returns false for an event without a list.
async fn reconfigure(
    event: Option<Event<ConfigMap>>,
    registrar: &Registrar,
    inventory: &mut Inventory,
) -> anyhow::Result<bool> {
    let kinds = match event.context("the watch of the ConfigMap ended")? {
        Event::Added(map) | Event::Modified(map) => map.data.unwrap_or_default().remove("kinds"),
        Event::Deleted(..) => None,
        Event::Error(error) => return Err(error.into()),
        _ => return Ok(false),
    };
    let kinds = BTreeSet::from_iter(kinds.iter().flat_map(|list| list.split_whitespace()));
    let watches = kinds.into_iter().map(|kind| (kind, Query::resource(kind)));
    for (kind, error) in registrar.replace_watches(watches).await? {
        eprintln!("cannot sync {kind}: {error}");
    }
    // No event of a removed kind arrives after `replace_watches`, so none can undo this.
    let watched = registrar.watched();
    inventory.retain(|kind, _| watched.contains_key(kind));
    Ok(true)
}

/// Returns false for an event that does not concern the inventory.
fn record((kind, event): (String, Event<RawObject>), inventory: &mut Inventory) -> bool {
    match event {
        Event::Added(object) => {
            inventory.entry(kind).or_default().insert(object.uid().into());
        }
        Event::Deleted(object, _) => {
            inventory.entry(kind).or_default().remove(object.uid());
        }
        Event::Error(error) => {
            eprintln!("cannot sync {kind}: {error}");
            inventory.remove(&kind);
        }
        _ => return false,
    }
    true
}
