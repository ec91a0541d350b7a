//! Learns a custom kind's selectable fields from OpenAPI, which takes no right to read CRDs.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use kube::client::Body;
use parking_lot::Mutex;
use serde::Deserialize;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep};

use super::{Api, api::Failure};
use crate::{error::Error, model::Resource};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 64 << 20;
const FRESH_FOR: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const FORGET_AFTER: Duration = Duration::from_secs(3600);
/// A new CRD is served a second or so before its schema is published.
const PUBLICATION_DELAYS: [u64; 5] = [100, 200, 400, 800, 1500];

type Declared = Arc<[SmolStr]>;

#[derive(Clone)]
struct Outcome {
    /// After a failure, the last good answer if there was one.
    declared: Result<Declared, Failure>,
    expires: Instant,
}

pub(crate) struct Schemas {
    api: Arc<Api>,
    fetches: Mutex<HashMap<Arc<Resource>, Shared<BoxFuture<'static, Outcome>>>>,
}

impl Schemas {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, fetches: Mutex::default() }
    }

    /// The paths in the kind's `selectableFields`. Concurrent callers share one request.
    pub async fn selectable_fields(&self, resource: &Arc<Resource>) -> Result<Declared, Error> {
        Ok(self.current_fetch(resource).await.declared?)
    }

    fn current_fetch(&self, resource: &Arc<Resource>) -> Shared<BoxFuture<'static, Outcome>> {
        let mut fetches = self.fetches.lock();
        let previous = fetches.get(resource).map(|fetch| (fetch, fetch.clone().now_or_never()));
        let last_good = match previous {
            Some((_, Some(outcome))) if outcome.expires <= Instant::now() => outcome.declared.ok(),
            Some((fetch, _)) => return fetch.clone(),
            None => None,
        };
        // A task of its own, so that a caller that stops being polled holds up no other.
        let task = tokio::spawn(refresh(self.api.clone(), resource.clone(), last_good));
        let lost = |_| Outcome { declared: Err(Failure::Timeout), expires: Instant::now() };
        let fetch = task.map(move |joined| joined.unwrap_or_else(lost)).boxed().shared();
        fetches.retain(|_, old| old.peek().is_none_or(|old| old.expires.elapsed() < FORGET_AFTER));
        fetches.insert(resource.clone(), fetch.clone());
        fetch
    }
}

async fn refresh(api: Arc<Api>, resource: Arc<Resource>, last_good: Option<Declared>) -> Outcome {
    let mut found = fetch(&api, &resource).await;
    for delay in PUBLICATION_DELAYS {
        if !matches!(found, Ok(None)) {
            break;
        }
        sleep(Duration::from_millis(delay)).await;
        found = fetch(&api, &resource).await;
    }
    let now = Instant::now();
    match found {
        Ok(declared) => {
            Outcome { declared: Ok(declared.unwrap_or_default()), expires: now + FRESH_FOR }
        }
        Err(failure) => Outcome { declared: last_good.ok_or(failure), expires: now + RETRY_AFTER },
    }
}

/// `None` if no schema is published for the kind.
async fn fetch(api: &Api, resource: &Resource) -> Result<Option<Declared>, Failure> {
    let path = format!("/openapi/v3/apis/{}", resource.api_version());
    let response = match api.open(Api::get(&path).body(Body::empty()), PATIENCE).await {
        Err(failure) if failure.code() == Some(404) => return Ok(None),
        other => other?,
    };
    let body = api.read_all(response.into_body(), PATIENCE, MAX_DOCUMENT_BYTES).await?;
    let document: Document = serde_json::from_slice(&body)?;
    let describes_kind = |schema: &Schema| {
        schema.kinds.iter().any(|k| k.group == resource.group && k.kind == resource.kind)
    };
    let schema = document.components.schemas.into_values().find(describes_kind);
    Ok(schema
        .map(|schema| schema.selectable.iter().map(|field| (&field.field_path).into()).collect()))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    components: Components,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Components {
    schemas: HashMap<String, Schema>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Schema {
    #[serde(rename = "x-kubernetes-group-version-kind")]
    kinds: Vec<GroupKind>,
    #[serde(rename = "x-kubernetes-selectable-fields")]
    selectable: Vec<SelectableField>,
}

#[derive(Deserialize)]
struct GroupKind {
    group: String,
    kind: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SelectableField {
    field_path: String,
}
