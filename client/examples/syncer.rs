//! Keeps an inventory of whichever kinds a ConfigMap lists, as Gatekeeper does for its policies.
//!
//! Run it as `syncer NAMESPACE NAME` with `WATCHGATE_SERVER` set. The ConfigMap's `kinds` key holds
//! kinds as kubectl spells them, separated by spaces. Each change prints the count per kind.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail};
use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use watchgate_client::{Client, Event, Query, RawObject};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, namespace, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: syncer NAMESPACE NAME");
    };
    let gateway = Client::new(&std::env::var("WATCHGATE_SERVER").context("WATCHGATE_SERVER")?)?;
    let mut config = gateway.watch::<ConfigMap>(Query::new().namespace(namespace).name(name));
    let (registrar, mut events) = gateway.registrar::<RawObject>("syncer")?;
    let mut inventory = BTreeMap::<String, BTreeSet<String>>::new();
    loop {
        tokio::select! {
            event = config.next() => {
                let kinds = match event.context("the watch of the ConfigMap ended")? {
                    Event::Added(map) | Event::Modified(map) => map.data.unwrap_or_default().remove("kinds"),
                    Event::Deleted(..) => None,
                    Event::Error(error) => return Err(error.into()),
                    _ => continue,
                };
                let kinds = BTreeSet::from_iter(kinds.iter().flat_map(|list| list.split_whitespace()));
                let watches = kinds.into_iter().map(|kind| (kind, Query::resource(kind)));
                for (kind, error) in registrar.replace_watches(watches).await? {
                    eprintln!("cannot sync {kind}: {error}");
                }
                // No event of a removed kind can arrive now, so none can undo this.
                let watched = registrar.watched();
                inventory.retain(|kind, _| watched.contains_key(kind));
            }
            event = events.next() => match event.context("the registrar failed")? {
                (kind, Event::Added(object)) => drop(inventory.entry(kind).or_default().insert(object.uid().into())),
                (kind, Event::Deleted(object, _)) => drop(inventory.entry(kind).or_default().remove(object.uid())),
                (kind, Event::Error(error)) => {
                    eprintln!("cannot sync {kind}: {error}");
                    inventory.remove(&kind);
                }
                _ => continue,
            },
        }
        let counts: BTreeMap<_, _> =
            inventory.iter().map(|(kind, uids)| (kind, uids.len())).collect();
        println!("{counts:?}");
    }
}
