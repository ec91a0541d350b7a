//! What has happened lately, from the gateway's history.

use std::time::{Duration, SystemTime};

use watchgate_proto::v1 as pb;

use crate::{Client, DeletionCause, Error, Event, Object, Query, transport::Stub};

/// A change has two states, of up to 64 MiB each.
const MAX_RESPONSE_BYTES: usize = 130 << 20;

/// The answer to [`Client::changes`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Changes<K> {
    /// Oldest first.
    pub items: Vec<Change<K>>,
    /// They are complete from this time on. It is later than was asked for if the history does not
    /// reach back that far.
    pub start: SystemTime,
    /// The gateway has lost the apiserver, so the newest changes may be missing.
    pub stale: bool,
}

/// One change in the past.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Change<K> {
    /// When the gateway learned of it.
    pub time: SystemTime,
    /// `Added`, `Modified` or `Deleted`, as a watch would have yielded it.
    pub event: Event<K>,
    /// The state before a modification.
    pub before: Option<K>,
}

impl Client {
    /// The matching changes of the last `period` that the gateway still holds. An informer has
    /// history only from when it started. The query takes one namespace, or all. It retries
    /// as [`Client::get`] does.
    pub async fn changes<K: Object>(
        &self,
        query: Query,
        period: Duration,
    ) -> Result<Changes<K>, Error> {
        let since = period.min(Duration::from_secs(u32::MAX.into())).try_into().ok();
        let request = pb::ListChangesRequest { query: Some(query.or_kind_of::<K>().wire), since };
        self.retrying(|| self.changes_once(request.clone())).await
    }

    async fn changes_once<K: Object>(
        &self,
        request: pb::ListChangesRequest,
    ) -> Result<Changes<K>, Error> {
        let list = |stub: Stub, request| async move {
            stub.max_decoding_message_size(MAX_RESPONSE_BYTES).list_changes(request).await
        };
        let (mut responses, mut items) = (self.transport.open(request, list).await?, Vec::new());
        loop {
            let pb::ListChangesResponse { changes, start, done, stale } = responses.next().await?;
            for change in changes {
                let (time, cause) = (time(change.time), DeletionCause::from_wire(change.cause()));
                let decode =
                    |object: Option<pb::KubeObject>| object.map(|it| K::from_raw(&it.into()));
                let (event, before) = match (decode(change.before), decode(change.after)) {
                    (before @ Some(_), Some(after)) => {
                        (Event::Modified(after?), before.transpose()?)
                    }
                    (None, Some(after)) => (Event::Added(after?), None),
                    (Some(last), None) => (Event::Deleted(last?, cause), None),
                    (None, None) => continue,
                };
                items.push(Change { time, event, before });
            }
            if done {
                responses.finish().await;
                return Ok(Changes { items, start: time(start), stale });
            }
        }
    }
}

fn time(timestamp: Option<prost_types::Timestamp>) -> SystemTime {
    timestamp.and_then(|it| it.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}
