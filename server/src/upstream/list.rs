//! Consistent, paged lists.

use std::time::Duration;

use kube::client::Body;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Api, api::Failure, registry::Scope};
use crate::cache::{Object, Version};

const PAGE_SIZE: &str = "500";
const MAX_PAGE_BYTES: usize = 4 << 30;
/// The apiserver gives up on a request after a minute.
const HEAD_PATIENCE: Duration = Duration::from_secs(60);
const BODY_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
}

/// Visits every object and returns the list's version. After a failure, what was visited is
/// no state of the cluster and must be thrown away.
pub(super) async fn list(
    api: &Api,
    scope: &Scope,
    mut visit: impl FnMut(Object),
) -> Result<Version, Failure> {
    let mut token = String::new();
    loop {
        let url = scope.url(&[("limit", PAGE_SIZE), ("continue", &token)]);
        let response = api.open(Api::get(&url).body(Body::empty()), HEAD_PATIENCE).await?;
        let body = api.read_all(response.into_body(), BODY_PATIENCE, MAX_PAGE_BYTES).await?;
        let Page { metadata, items } = serde_json::from_slice(&body)?;
        for item in items.unwrap_or_default() {
            visit(Object::parse(item.get(), &scope.resource).map_err(Failure::Malformed)?);
            tokio::task::consume_budget().await;
        }
        if metadata.r#continue.is_empty() {
            return Ok(Version::new(&metadata.resource_version));
        }
        token = metadata.r#continue;
    }
}
