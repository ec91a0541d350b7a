//! Reads single objects with the verb `get`, for a gateway that may not list and watch them.
//! Nothing would tell it of a change, so nothing is cached.

use std::{sync::Arc, time::Duration};

use kube::client::Body;
use smol_str::SmolStr;

use super::{Api, api::Failure};
use crate::{
    error::{Error, Reason},
    model::{Object, Resource},
    query::Selection,
    quota::FairLimiter,
};

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_OBJECT_BYTES: usize = 64 << 20;
/// How long a request keeps its seat after the answer. With six seats, a caller makes at most 30
/// requests a second.
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Getter {
    api: Arc<Api>,
    /// A queue for each caller.
    limiter: FairLimiter<SmolStr>,
}

impl Getter {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, limiter: FairLimiter::new() }
    }

    /// The object with the selection's namespace and name. Fails with `refusal` if the gateway may
    /// not get it either.
    pub async fn get(
        &self,
        resource: Arc<Resource>,
        selection: &Selection,
        caller: SmolStr,
        refusal: Error,
    ) -> Result<Option<Arc<Object>>, Error> {
        let busy = || Error::new(Reason::UpstreamUnavailable, "too many objects are being fetched");
        let seat = self.limiter.acquire(caller).await.ok_or_else(busy)?;
        let path = format!("{}/{}", resource.path(&selection.namespace), escape(&selection.name));
        let api = self.api.clone();
        // On a task, so that a caller cannot free its seat early by cancelling.
        let fetched = tokio::spawn(async move {
            let fetched = fetch(&api, &path, &resource).await;
            seat.hold(fetched.as_ref().err().and_then(Failure::retry_after).unwrap_or(PAUSE));
            fetched
        });
        let stopped = |_| Error::new(Reason::UpstreamUnavailable, "the fetch stopped; try again");
        match fetched.await.map_err(stopped)? {
            Ok(object) => Ok(Some(object.into())),
            Err(Failure::Status { code: 404, .. }) => Ok(None),
            Err(Failure::Status { code: 403, .. }) => Err(refusal),
            Err(failure) => Err(failure.into()),
        }
    }
}

async fn fetch(api: &Api, path: &str, resource: &Resource) -> Result<Object, Failure> {
    let response = api.open(Api::get(path).body(Body::empty()), TIMEOUT).await?;
    let body = api.read_all(response.into_body(), TIMEOUT, MAX_OBJECT_BYTES).await?;
    Object::parse(String::from_utf8_lossy(&body).trim(), resource).map_err(Failure::Malformed)
}

/// As one segment of a path, where a form's `+` would not stand for a space.
fn escape(name: &str) -> String {
    String::from_iter(form_urlencoded::byte_serialize(name.as_bytes())).replace('+', "%20")
}
