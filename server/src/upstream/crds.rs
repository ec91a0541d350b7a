//! Watches CustomResourceDefinitions while callers wait for a kind, so that discovery can be polled
//! rarely and still find a new kind at once. Without permission to, polling alone finds it.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::{
    api::Failure,
    backoff::Backoff,
    content::Content,
    list::probe,
    registry::Scope,
    retry::{self, Next},
    watch::{WatchEvent, Watcher},
};
use crate::model::{Resource, ResourceVersion};

const FORBIDDEN_PAUSE: Duration = Duration::from_secs(60);

/// Publishes the time of the latest change, for as long as anybody is subscribed to it.
pub(super) async fn publish_changes(
    watcher: Watcher,
    changed_at: watch::Sender<Instant>,
    wanted: Arc<Notify>,
) {
    let resource = Arc::new(Resource {
        group: "apiextensions.k8s.io".into(),
        version: "v1".into(),
        kind: "CustomResourceDefinition".into(),
        plural: "customresourcedefinitions".into(),
        namespaced: false,
    });
    let scope = Scope { resource, namespace: Default::default() };
    let (mut position, mut backoff) = (None, Backoff::default());
    loop {
        while changed_at.receiver_count() == 0 {
            wanted.notified().await;
        }
        match watch_once(&watcher, &scope, &mut position, &changed_at).await {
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
            WatchEvent::Added(crd) | WatchEvent::Modified(crd) | WatchEvent::Deleted(crd) => {
                changed_at.send_replace(Instant::now());
                crd.version().clone()
            }
            WatchEvent::Bookmark(version) | WatchEvent::InitialEventsEnd(version) => version,
        };
        if *position < version {
            *position = version;
        }
    }
    watch.has_expired().then_some(()).ok_or(Failure::EndedEarly)
}
