//! Learns a custom kind's selectable fields from OpenAPI, which takes no permission to read CRDs.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::client::Body;
use serde::Deserialize;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep};

use super::{Api, Singleflight, api::Failure};
use crate::{error::Error, model::Resource};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 64 << 20;
const FRESH_FOR: Duration = Duration::from_millis(500);
/// How long a schema is used for selectors whose fields it has. A CRD seldom withdraws one.
const MAX_AGE: Duration = Duration::from_secs(300);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// A new CRD is served a second or so before its schema is published.
const PUBLICATION_DELAYS: [u64; 5] = [100, 200, 400, 800, 1500];

type Paths = Arc<[SmolStr]>;

#[derive(Clone)]
struct Outcome {
    /// After a failure, the last good answer if there was one.
    paths: Result<Paths, Failure>,
    expires: Instant,
}

pub(crate) struct Schemas {
    api: Arc<Api>,
    cache: Singleflight<Arc<Resource>, Outcome>,
}

impl Schemas {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, cache: Singleflight::new(4096) }
    }

    /// The paths in the kind's `selectableFields`. An older answer serves if it has all of `wanted`.
    pub async fn selectable_fields(
        &self,
        resource: &Arc<Resource>,
        wanted: &[SmolStr],
    ) -> Result<Paths, Error> {
        let is_fresh = |Outcome { paths, expires }: &Outcome| {
            let suffices =
                paths.as_ref().is_ok_and(|paths| wanted.iter().all(|w| paths.contains(w)));
            Instant::now() < if suffices { *expires + MAX_AGE } else { *expires }
        };
        let load = |previous: Option<Outcome>| {
            refresh(self.api.clone(), resource.clone(), previous.and_then(|p| p.paths.ok()))
        };
        Ok(self.cache.get(resource, is_fresh, load).await.paths?)
    }
}

async fn refresh(api: Arc<Api>, resource: Arc<Resource>, last_good: Option<Paths>) -> Outcome {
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
        Ok(paths) => Outcome { paths: Ok(paths.unwrap_or_default()), expires: now + FRESH_FOR },
        Err(failure) => Outcome { paths: last_good.ok_or(failure), expires: now + RETRY_AFTER },
    }
}

/// `None` if no schema is published for the kind.
async fn fetch(api: &Api, resource: &Resource) -> Result<Option<Paths>, Failure> {
    let path = format!("/openapi/v3/apis/{}", resource.api_version());
    let response = match api.open(Api::get(&path).body(Body::empty()), TIMEOUT).await {
        Err(failure) if failure.code() == Some(404) => return Ok(None),
        other => other?,
    };
    let body = api.read_all(response.into_body(), TIMEOUT, MAX_DOCUMENT_BYTES).await?;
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
