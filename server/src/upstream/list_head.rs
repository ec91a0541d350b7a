//! What only a list's own response says of a kind.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, header::WARNING};
use kube::client::Body;
use serde::Deserialize;

use super::{Api, InformerHandle, Singleflight, api::Failure, events::MAX_OBJECT_BYTES};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub(crate) struct ListHead {
    /// A CRD chooses it freely.
    pub kind: String,
    /// Such as that the version is deprecated.
    #[serde(skip)]
    pub warnings: Vec<HeaderValue>,
}

pub(crate) struct ListHeads {
    api: Arc<Api>,
    /// By informer, and the number of its relists. A change to a CRD or to the apiserver causes one.
    known: Singleflight<(u64, u32), Option<Arc<ListHead>>>,
}

impl ListHeads {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, known: Singleflight::new(4096) }
    }

    /// `None` if the apiserver fails to say.
    pub async fn of(&self, informer: &InformerHandle) -> Option<Arc<ListHead>> {
        let key = (informer.id(), informer.cache().lock().lists());
        let load = |_| {
            let (api, url) = (self.api.clone(), informer.scope().probe_url());
            async move { fetch(&api, &url).await.ok().map(Arc::new) }
        };
        self.known.get(&key, Option::is_some, load).await
    }
}

async fn fetch(api: &Api, url: &str) -> Result<ListHead, Failure> {
    let (head, body) = api.open(Api::get(url).body(Body::empty()), TIMEOUT).await?.into_parts();
    let warnings = head.headers.get_all(WARNING).iter().cloned().collect();
    let body = api.read_all(body, TIMEOUT, MAX_OBJECT_BYTES).await?;
    Ok(ListHead { warnings, ..serde_json::from_slice(&body)? })
}
