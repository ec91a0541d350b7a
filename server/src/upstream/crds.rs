//! Watches CustomResourceDefinitions while callers wait for a kind, so that discovery can be polled
//! rarely and still find a new kind at once. Without permission to, polling alone finds it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use smol_str::SmolStr;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::{
    api::Failure,
    backoff::Backoff,
    events::WatchEvent,
    list::probe,
    retry::{self, Next},
    scope::Scope,
    watch::Watcher,
};
use crate::model::{Content, Field, Key, Object, Resource, ResourceVersion};

const FORBIDDEN_PAUSE: Duration = Duration::from_secs(60);

/// A new or changed CRD is served after some updates of its status, which take up to this long.
const ESTABLISHING: Duration = Duration::from_secs(10);

/// Each CRD's generation, and when that was first seen.
#[derive(Default)]
struct Generations(HashMap<Key, (SmolStr, Instant)>);

impl Generations {
    /// Whether this state of a CRD can bring a new kind. A change to its labels cannot, for instance.
    fn may_bring_kind(&mut self, crd: &Object, now: Instant) -> bool {
        let generation = crd.field(&Field::Path {
            path: "metadata.generation".into(),
            absent: "",
            numbers: &[],
        });
        let known = self.0.entry(crd.key().clone()).or_insert((generation.clone(), now));
        if known.0 != generation {
            *known = (generation, now);
        }
        now < known.1 + ESTABLISHING
    }
}

/// Publishes the time of the latest change that can bring a kind, for as long as anybody is subscribed to it.
pub(super) async fn publish_changes(
    watcher: Watcher,
    changed_at: watch::Sender<Instant>,
    wanted: Arc<Notify>,
) {
    let scope = Scope::whole(Resource::crds().into(), Content::Metadata);
    let (mut position, mut backoff, mut seen) = (None, Backoff::default(), Generations::default());
    loop {
        while changed_at.receiver_count() == 0 {
            wanted.notified().await;
        }
        match watch_once(&watcher, &scope, &mut position, &mut seen, &changed_at).await {
            Ok(()) => backoff.reset(),
            Err(failure) => {
                tracing::debug!(error = %failure, "cannot watch CustomResourceDefinitions");
                if retry::after_watch(&failure) != Next::Resume && position.take().is_some() {
                    // The changes since then are lost, so there may have been one.
                    changed_at.send_replace(Instant::now());
                }
                let is_forbidden = failure.code() == Some(403);
                sleep(if is_forbidden { FORBIDDEN_PAUSE } else { backoff.after(&failure) }).await;
            }
        }
    }
}

async fn watch_once(
    watcher: &Watcher,
    scope: &Scope,
    position: &mut Option<ResourceVersion>,
    seen: &mut Generations,
    changed_at: &watch::Sender<Instant>,
) -> Result<(), Failure> {
    let position = match position {
        Some(position) => position,
        None => position.insert(match probe(&watcher.api, scope).await {
            // Without permission to list, the watch has to start with every CRD.
            Err(failure) if failure.code() == Some(403) => ResourceVersion::new("0"),
            probed => probed?,
        }),
    };
    let mut watch = watcher.resume(scope, Content::Metadata, position);
    while let Some(event) = watch.next().await? {
        let version = match event {
            WatchEvent::Added(crd) | WatchEvent::Modified(crd) => {
                if seen.may_bring_kind(&crd, Instant::now()) {
                    changed_at.send_replace(Instant::now());
                }
                crd.version().clone()
            }
            WatchEvent::Deleted(crd) => {
                seen.0.remove(crd.key());
                crd.version().clone()
            }
            WatchEvent::Bookmark(version) | WatchEvent::InitialEventsEnd(version) => version,
        };
        if *position < version {
            *position = version;
        }
    }
    watch.reached_timeout().then_some(()).ok_or(Failure::EndedEarly)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::config_maps;

    #[test]
    fn only_a_new_generation_and_what_soon_follows_it_can_bring_a_kind() {
        let (mut seen, start) = (Generations::default(), Instant::now());
        let events =
            [(1, 0), (1, 5), (1, 60), (2, 70), (2, 71), (2, 90)].map(|(generation, at)| {
                let text = format!(r#"{{"metadata":{{"name":"a","generation":{generation}}}}}"#);
                let crd = Object::parse(&text, &config_maps()).unwrap();
                seen.may_bring_kind(&crd, start + Duration::from_secs(at))
            });
        assert_eq!(events, [true, true, false, true, true, false]);
    }
}
