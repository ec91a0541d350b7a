//! Runs kube's `reflector` and `Controller` on a gateway.

use std::{collections::BTreeMap, time::Duration};

use futures::{Stream, StreamExt, stream};
use kube::{
    Resource, ResourceExt,
    core::Status,
    runtime::watcher::{self, Event as KubeEvent},
};
use tokio::time::Instant;

use crate::{Error, Event, Reason, State, Watch};

/// A `Controller` pauses all its triggers after each error item, and longer for each one in a row.
const MIN_ERROR_INTERVAL: Duration = Duration::from_secs(60);

impl<K: Resource> Watch<K> {
    /// The stream that [`kube::runtime::watcher()`] would give. It needs no backoff, and after the
    /// first `InitDone` it never starts over, so no deletion is lost. The watch
    /// [retries refusals](crate::Client::retry_refusals), and ends only for an invalid query.
    ///
    /// Every problem is logged. A `Controller` pauses after an error item, so stale data is never
    /// one, and a pending watch or an object that does not decode is one at most once a minute.
    ///
    /// ```no_run
    /// # use k8s_openapi::api::core::v1::Pod;
    /// # use kube::runtime::{Controller, WatchStreamExt, reflector};
    /// # use watchgate_client::Query;
    /// # fn run(client: watchgate_client::Client) {
    /// let (store, writer) = reflector::store();
    /// let pods = reflector(writer, client.watch::<Pod>(Query::new()).into_kube_events());
    /// let controller = Controller::for_stream(pods.applied_objects(), store);
    /// # }
    /// ```
    pub fn into_kube_events(self) -> impl Stream<Item = watcher::Result<KubeEvent<K>>> {
        // kube has no delete event before `InitDone`, so the initial list is buffered here.
        let mut first_list = Some(BTreeMap::new());
        let key = |object: &K| (object.namespace(), object.name_any());
        let mut last_error = None::<Instant>;
        let mut report = move |error: Error| {
            tracing::warn!(%error, "a watch is incomplete");
            if last_error.is_some_and(|at| at.elapsed() < MIN_ERROR_INTERVAL) {
                return Vec::new();
            }
            last_error = Some(Instant::now());
            vec![Err(to_kube(&error))]
        };
        self.retry_refusals().flat_map(move |event| {
            let events = match (event, &mut first_list) {
                (Event::Error(error), _) if error.reason() == Reason::Undecodable => report(error),
                (Event::Error(error), _) => {
                    tracing::error!(%error, "a watch has failed");
                    vec![Err(to_kube(&error))]
                }
                (Event::Condition(condition), _) if condition.state == State::Pending => {
                    report(condition.to_error())
                }
                (Event::Condition(condition), _) if condition.state == State::Stale => {
                    tracing::warn!(error = condition.message, "a watch is stale");
                    Vec::new()
                }
                (Event::Condition(condition), _) if condition.leaves_out_namespaces() => {
                    tracing::warn!(error = condition.message, "a watch leaves out namespaces");
                    Vec::new()
                }
                (Event::Added(object) | Event::Modified(object), Some(list)) => {
                    list.insert(key(&object), object);
                    Vec::new()
                }
                (Event::Deleted(object, _), Some(list)) => {
                    list.remove(&key(&object));
                    Vec::new()
                }
                (Event::Synced, list @ Some(_)) => {
                    let objects =
                        list.take().unwrap_or_default().into_values().map(KubeEvent::InitApply);
                    [KubeEvent::Init]
                        .into_iter()
                        .chain(objects)
                        .chain([KubeEvent::InitDone])
                        .map(Ok)
                        .collect()
                }
                (Event::Added(object) | Event::Modified(object), None) => {
                    vec![Ok(KubeEvent::Apply(object))]
                }
                (Event::Deleted(object, _), None) => vec![Ok(KubeEvent::Delete(object))],
                (Event::Synced | Event::Bookmark(_) | Event::Condition(_), _) => Vec::new(),
            };
            stream::iter(events)
        })
    }
}

fn to_kube(error: &Error) -> watcher::Error {
    let code = match error.reason() {
        Reason::InvalidQuery => 400,
        Reason::Unauthenticated => 401,
        Reason::Forbidden | Reason::GatewayForbidden => 403,
        Reason::UnknownKind => 404,
        _ => 500,
    };
    let status = Status::failure(&error.to_string(), error.reason().as_str()).with_code(code);
    watcher::Error::WatchError(status.boxed())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    fn pod(name: &str) -> Pod {
        let mut pod = Pod::default();
        pod.metadata.name = Some(name.into());
        pod
    }

    /// The items for these events and then `Synced`, with each error as its code.
    async fn items(events: impl IntoIterator<Item = Event<Pod>>) -> Vec<Result<(), u16>> {
        let (fake, watch) = crate::fake::watch();
        assert!(events.into_iter().chain([Event::Synced]).all(|event| fake.send(event)));
        drop(fake);
        let describe = |item| match item {
            Err(watcher::Error::WatchError(status)) => Err(status.code),
            _ => Ok(()),
        };
        watch.into_kube_events().map(describe).collect().await
    }

    #[tokio::test]
    async fn a_controller_is_not_paused_by_stale_data_nor_by_each_bad_object() {
        let condition = |state| Event::Condition(crate::Condition::new(state, "FORBIDDEN", ""));
        assert_eq!(items([condition(State::Stale)]).await, [Ok(()), Ok(())]);
        assert_eq!(items([condition(State::Pending)]).await, [Err(403), Ok(()), Ok(())]);

        let mut errors = vec![Reason::Undecodable; 100];
        errors.push(Reason::InvalidQuery);
        let errors = errors.into_iter().map(|reason| Event::Error(Error::new(reason, "")));
        assert_eq!(items(errors).await, [Err(500), Err(400), Ok(()), Ok(())]);
    }

    #[tokio::test]
    async fn a_deletion_before_the_first_sync_is_not_lost() {
        let (fake, watch) = crate::fake::watch();
        fake.add(pod("a"));
        fake.add(pod("b"));
        fake.delete(pod("a"));
        fake.synced();
        fake.delete(pod("b"));
        drop(fake);
        let events: Vec<_> = watch.into_kube_events().map(Result::unwrap).collect().await;
        use KubeEvent::*;
        assert!(
            matches!(&events[..], [Init, InitApply(b), InitDone, Delete(_)] if b.name_any() == "b")
        );
    }
}
