//! Runs kube's `reflector` and `Controller` on a gateway.

use std::collections::BTreeMap;

use futures::{Stream, StreamExt, stream};
use kube::{
    Resource, ResourceExt,
    core::Status,
    runtime::watcher::{self, Event as KubeEvent},
};

use crate::{Error, Event, Reason, State, Watch};

impl<K: Resource> Watch<K> {
    /// The stream that [`kube::runtime::watcher()`] would give. It needs no backoff, and after the
    /// first `InitDone` it never starts over, so no deletion is lost. A failure is an error item, as
    /// with kube, and the stream goes on unless retrying is of no use.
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
        self.flat_map(move |event| {
            let events = match (event, &mut first_list) {
                (Event::Error(error), _) => vec![Err(to_kube(&error))],
                (Event::Condition(condition), _) if condition.state != State::Live => {
                    vec![Err(to_kube(&Error::new(
                        Reason::parse(&condition.reason),
                        condition.message,
                    )))]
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

    #[tokio::test]
    async fn a_stale_condition_is_an_error_that_ends_nothing() {
        let (fake, watch) = crate::fake::watch::<Pod>();
        fake.send(Event::Condition(crate::Condition::new(State::Pending, "DISCONNECTED", "lost")));
        fake.synced();
        drop(fake);
        assert_eq!(
            watch.into_kube_events().map(|item| item.is_ok()).collect::<Vec<_>>().await,
            [false, true, true]
        );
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
