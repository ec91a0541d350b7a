//! Learns a custom kind's `additionalPrinterColumns`, which discovery and OpenAPI leave out.

use std::{sync::Arc, time::Duration};

use http::{Request, header::ACCEPT};
use kube::client::Body;
use serde::{Deserialize, de::DeserializeOwned};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::{Api, Scope, Singleflight, api::Failure};
use crate::{
    error::{Error, Reason},
    model::{Content, Resource},
    query::Selection,
    quota::FairLimiter,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 16 << 20;
/// However many callers ask, the apiserver is asked about a kind at most this often.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// How long a request keeps its seat after the answer, which paces a caller who asks for many kinds.
const PAUSE: Duration = Duration::from_millis(200);
const AS_TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io,application/json";
/// In a Table, this and the path are the description of a column that has none of its own.
const DEFAULT_DESCRIPTION: &str = "Custom resource definition column (in JSONPath format): ";

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PrinterColumn {
    pub name: String,
    pub r#type: String,
    /// Empty if it is not known.
    pub json_path: String,
    pub priority: i32,
}

#[derive(Clone)]
struct Outcome {
    /// After a failure, the last good answer if there was one.
    columns: Result<Arc<[PrinterColumn]>, Failure>,
    /// Where it was asked for. A refusal says nothing of another scope.
    scope: Scope,
    expires: Instant,
}

pub(crate) struct PrinterColumns {
    api: Arc<Api>,
    cache: Singleflight<Arc<Resource>, Outcome>,
    /// A queue for each caller.
    limiter: FairLimiter<SmolStr>,
}

impl PrinterColumns {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, cache: Singleflight::new(1024), limiter: FairLimiter::new() }
    }

    /// The columns of the scope's kind. The gateway needs no permission beyond that scope.
    pub async fn get(&self, scope: Scope, caller: SmolStr) -> Result<Arc<[PrinterColumn]>, Error> {
        let resource = scope.resource.clone();
        if resource.is_built_in() {
            return Ok(Arc::default());
        }
        let is_refusal = |failure: &Failure| failure.code() == Some(403);
        let is_fresh = |Outcome { columns, scope: asked, expires }: &Outcome| {
            Instant::now() < *expires
                && (*asked == scope || !columns.as_ref().is_err_and(is_refusal))
        };
        let explain =
            |failure| if is_refusal(&failure) { scope.missing_rule() } else { failure.into() };
        if let Some(outcome) = self.cache.peek(&resource).filter(is_fresh) {
            return outcome.columns.map_err(explain);
        }
        let busy = || Error::new(Reason::UpstreamUnavailable, "too many CRDs are being fetched");
        let (seat, api) = (self.limiter.acquire(caller).await.ok_or_else(busy)?, self.api.clone());
        let scope = scope.clone();
        let load = |previous: Option<Outcome>| async move {
            let fetched = match from_crd(&api, &scope.resource).await {
                Err(Failure::Status { code: 403, .. }) => from_table(&api, &scope).await,
                fetched => fetched,
            };
            seat.hold(PAUSE);
            let delay = fetched.as_ref().err().and_then(Failure::retry_after).unwrap_or_default();
            let last_good = previous.and_then(|previous| previous.columns.ok());
            Outcome {
                columns: fetched.map(Arc::from).or_else(|failure| last_good.ok_or(failure)),
                scope,
                expires: Instant::now() + delay.max(FRESH_FOR),
            }
        };
        self.cache.get(&resource, is_fresh, load).await.columns.map_err(explain)
    }
}

/// By a list of one name, as `list` and `watch` are the verbs that a gateway is given.
async fn from_crd(api: &Api, resource: &Resource) -> Result<Vec<PrinterColumn>, Failure> {
    let named = Selection { name: resource.qualified_plural().into(), ..Selection::default() };
    let url = Scope::of(&Resource::crds().into(), &named, Content::Full).url(&[]);
    let CrdList { items } = fetch(api, Api::get(&url)).await?;
    let mut versions = items.into_iter().flat_map(|crd| crd.spec.versions);
    let version = versions.find(|version| version.name == resource.version);
    Ok(version.map(|version| version.additional_printer_columns).unwrap_or_default())
}

/// From the header of an empty Table. It has every column, but not every column's path.
async fn from_table(api: &Api, scope: &Scope) -> Result<Vec<PrinterColumn>, Failure> {
    let request = Request::get(scope.probe_url()).header(ACCEPT, AS_TABLE);
    let Table { column_definitions } = fetch(api, request).await?;
    // The apiserver puts the name first, and adds an age only if the CRD has no columns.
    let mut columns = Vec::from_iter(column_definitions.into_iter().skip(1));
    if matches!(&columns[..], [only] if only.is_age() && only.path().is_none()) {
        columns.clear();
    }
    let with_path = |definition: ColumnDefinition| {
        let usual = if definition.is_age() { ".metadata.creationTimestamp" } else { "" };
        let json_path = definition.path().unwrap_or(usual).into();
        PrinterColumn { json_path, ..definition.column }
    };
    Ok(columns.into_iter().map(with_path).collect())
}

async fn fetch<T: DeserializeOwned>(
    api: &Api,
    request: http::request::Builder,
) -> Result<T, Failure> {
    let response = api.open(request.body(Body::empty()), TIMEOUT).await?;
    let body = api.read_all(response.into_body(), TIMEOUT, MAX_DOCUMENT_BYTES).await?;
    Ok(serde_json::from_slice(&body)?)
}

#[derive(Deserialize)]
struct CrdList {
    items: Vec<Crd>,
}

#[derive(Deserialize)]
struct Crd {
    spec: CrdSpec,
}

#[derive(Deserialize)]
struct CrdSpec {
    versions: Vec<CrdVersion>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CrdVersion {
    name: String,
    #[serde(default)]
    additional_printer_columns: Vec<PrinterColumn>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table {
    #[serde(default)]
    column_definitions: Vec<ColumnDefinition>,
}

#[derive(Deserialize)]
struct ColumnDefinition {
    #[serde(flatten)]
    column: PrinterColumn,
    #[serde(default)]
    description: String,
}

impl ColumnDefinition {
    fn path(&self) -> Option<&str> {
        self.description.strip_prefix(DEFAULT_DESCRIPTION)
    }

    fn is_age(&self) -> bool {
        self.column.name.eq_ignore_ascii_case("age") && self.column.r#type == "date"
    }
}
