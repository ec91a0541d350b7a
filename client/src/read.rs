//! Reads from the gateway's cache.

use std::time::Duration;

use tokio::time::sleep;
use watchgate_proto::v1::{self as pb, event::Event as Case};

use crate::{Client, Condition, Error, Object, Query, RawObject, retry::Retry, transport::Stub};

/// A `Get` has no heartbeat, and may have to wait for a first list.
const GET_TIMEOUT: Duration = Duration::from_secs(40);
/// The most that the gateway answers to a `Get` with `any_size`.
const MAX_GET_BYTES: usize = 65 << 20;
/// A read tries each address once, and then this many more times.
const EXTRA_ATTEMPTS: usize = 2;

/// The answer to [`Client::get`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Found<K> {
    /// `None` if the object does not exist.
    pub object: Option<K>,
    /// The gateway has lost the apiserver, so the answer may be old.
    pub stale: bool,
    /// A message that says why the query's filter failed on the object, which so does not match.
    pub filter_failure: Option<String>,
}

/// The answer to [`Client::list`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct List<K> {
    /// Sorted as the apiserver sorts them.
    pub items: Vec<K>,
    /// The version of the cluster that the items are from.
    pub resource_version: String,
    /// The gateway has lost the apiserver, so the answer may be old.
    pub stale: bool,
    /// A message that names the namespaces of a namespace selector that the items lack, because
    /// the caller or the gateway may not read them.
    pub left_out: Option<String>,
    /// A message that names the first object on which the query's filter failed, and the cause. The
    /// items lack all such objects.
    pub filter_failure: Option<String>,
}

impl Client {
    /// Reads one object, of any size. The query needs a name, and a namespace if the kind has them.
    /// With several namespaces or a namespace selector, a match in more than one is an error.
    ///
    /// A transient error is retried a few times, on each address, and then returned.
    pub async fn get<K: Object>(&self, query: Query) -> Result<Found<K>, Error> {
        Ok(self.get_with_etag(query, Vec::new()).await?.0)
    }

    /// Reads every matching object. It retries as [`Client::get`] does, and fails if any object does
    /// not decode, so that a partial list is never taken for a whole one. List
    /// [`Decoded<K>`](crate::Decoded) to get the other objects too.
    pub async fn list<K: Object>(&self, query: Query) -> Result<List<K>, Error> {
        Ok(self.list_with_etag(query, Vec::new()).await?.0)
    }

    pub(crate) async fn get_with_etag<K: Object>(
        &self,
        query: Query,
        written: Vec<pb::KindVersion>,
    ) -> Result<(Found<K>, String), Error> {
        let Query { wire, min_resource_version, .. } = query.or_kind_of::<K>();
        let request =
            pb::GetRequest { query: Some(wire), min_resource_version, written, any_size: true };
        let get = |stub: Stub, request| async move {
            stub.max_decoding_message_size(MAX_GET_BYTES).get(request).await
        };
        let (pb::GetResponse { object, stale, etag, filter_failure }, _) =
            self.retrying(|| self.transport.call(request.clone(), GET_TIMEOUT, get)).await?;
        let object = object.map(|o| K::from_raw(&o.into())).transpose()?;
        let filter_failure = Some(filter_failure).filter(|message| !message.is_empty());
        Ok((Found { object, stale, filter_failure }, etag))
    }

    pub(crate) async fn list_with_etag<K: Object>(
        &self,
        query: Query,
        written: Vec<pb::KindVersion>,
    ) -> Result<(List<K>, String), Error> {
        let Query { wire, min_resource_version, .. } = query.or_kind_of::<K>();
        let request = pb::ListRequest { query: Some(wire), min_resource_version, written };
        self.retrying(|| self.list_once(request.clone())).await
    }

    async fn list_once<K: Object>(
        &self,
        request: pb::ListRequest,
    ) -> Result<(List<K>, String), Error> {
        let list = |mut stub: Stub, request| async move { stub.list(request).await };
        let mut responses = self.transport.open(request, list).await?;
        let (mut items, mut fragments, mut stale) = (Vec::new(), String::new(), false);
        let (mut left_out, mut filter_failure) = (None, None);
        loop {
            let pb::ListResponse { events, etag, .. } = responses.next().await?;
            for event in events {
                match event.event {
                    Some(Case::Snapshot(_)) => (items, fragments) = Default::default(),
                    Some(Case::Fragment(fragment)) => fragments.push_str(&fragment.json),
                    Some(Case::Added(object)) => {
                        items.push(K::from_raw(&RawObject::joined(object, &mut fragments))?);
                    }
                    Some(Case::Condition(condition)) => {
                        stale = condition.state() == pb::State::Stale;
                        match Condition::from_wire(condition) {
                            Some(it) if it.leaves_out_namespaces() => left_out = Some(it.message),
                            Some(it) if it.is_filter_failure() => filter_failure = Some(it.message),
                            _ => {}
                        }
                    }
                    Some(Case::Synced(pb::Synced { resource_version })) => {
                        responses.finish().await;
                        let list =
                            List { items, resource_version, stale, left_out, filter_failure };
                        return Ok((list, etag));
                    }
                    _ => {}
                }
            }
        }
    }

    pub(crate) async fn retrying<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut retry = Retry::new();
        for _ in 1..self.transport.target_count() + EXTRA_ATTEMPTS {
            let error = match attempt().await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            sleep(retry.delay_after(&error).ok_or(error)?).await;
        }
        attempt().await
    }
}
