//! Consistent, paged lists.

use std::time::Duration;

use kube::{client::Body, core::ListMeta};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Api,
    api::Failure,
    registry::{Scope, Upstream},
};
use crate::model::{Object, ResourceVersion};

const PAGE_SIZE: usize = 500;
/// A larger page is asked for again in smaller ones, as objects can be megabytes each.
const LARGE_PAGE_BYTES: usize = 64 << 20;
/// The apiserver gives up on a request after a minute.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
struct Page<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

/// Visits every object and returns the list's version. After a failure, what was visited is
/// no state of the cluster and must be thrown away.
#[tracing::instrument(parent = None, skip_all, fields(resource = %scope.resource, namespace = %scope.namespace))]
pub(super) async fn list(
    Upstream { api, budget, .. }: &Upstream,
    scope: &Scope,
    mut visit: impl FnMut(Object) -> Result<(), Failure>,
) -> Result<ResourceVersion, Failure> {
    let (mut token, mut page_size) = (String::new(), PAGE_SIZE);
    loop {
        let url = scope.url(&[("limit", &page_size.to_string()), ("continue", &token)]);
        let response = api.open(Api::get(&url).body(Body::empty()), HEAD_TIMEOUT).await?;
        // An aggregated server may ignore the page size.
        let max_bytes =
            if page_size > 1 { LARGE_PAGE_BYTES } else { budget.limit.max.max(LARGE_PAGE_BYTES) };
        let body = match api.read_all(response.into_body(), IDLE_TIMEOUT, max_bytes).await {
            Err(Failure::TooLong(_)) if page_size == 1 => return Err(Failure::OverBudget),
            Err(Failure::TooLong(_)) => {
                page_size = page_size.div_ceil(10);
                continue;
            }
            body => body?,
        };
        let Page { metadata, items } = serde_json::from_slice(&body)?;
        for item in items.unwrap_or_default() {
            visit(Object::parse(item.get(), &scope.resource).map_err(Failure::Malformed)?)?;
            tokio::task::consume_budget().await;
        }
        token = metadata.continue_.unwrap_or_default();
        if token.is_empty() {
            return Ok(ResourceVersion::new(&metadata.resource_version.unwrap_or_default()));
        }
    }
}
