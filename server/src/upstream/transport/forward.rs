//! Carries callers' own requests to the apiserver, on connections that hold no credential of the
//! gateway's. A client certificate there would win over the caller's token.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, Uri, header, uri::PathAndQuery};
use http_body::Body;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use kube::config::AuthInfo;
use tokio::{sync::Semaphore, time::timeout};
use tower::BoxError;

use super::{
    dialer::{Dialer, Protocols},
    pool::{Lease, Pool, Settings, is_closing},
};
use crate::{error::root_cause, kubeconfig::uses_tls};

const STREAM_WINDOW: u32 = 128 << 10;
/// A body up to this size is read first, so that it can be sent again on another connection.
const MAX_BUFFERED_BYTES: u64 = 64 << 10;
/// The apiserver allows a request no longer.
const BUFFERING_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Forwarder {
    /// The apiserver's URL, without a final slash.
    server: String,
    requests: Arc<Settings>,
    upgrades: Arc<Settings>,
}

/// Why a request has no response.
pub(crate) struct Undelivered {
    pub cause: String,
    /// The apiserver is there, and has not acted on it.
    pub can_repeat: bool,
}

impl Forwarder {
    /// About the most that is held of one response.
    pub const BYTES_PER_RESPONSE: usize = STREAM_WINDOW as usize;

    /// It opens at most `max_connections`.
    pub fn new(cluster: &kube::Config, max_connections: usize) -> Result<Self, BoxError> {
        if !uses_tls(&cluster.cluster_url) {
            return Err(
                "--kube-listen needs an https apiserver, as it is sent callers' tokens".into()
            );
        }
        if !has_credentials(&cluster.auth_info) {
            return Err(
                "--kube-listen needs a kubeconfig with credentials; whatever else identifies \
                        the gateway would identify its callers' requests too"
                    .into(),
            );
        }
        let mut anonymous = cluster.clone();
        anonymous.auth_info = AuthInfo::default();
        let descriptors = Arc::new(Semaphore::new(max_connections.min(Semaphore::MAX_PERMITS)));
        let settings = |protocols| {
            let (dialer, descriptors) = (Dialer::new(&anonymous, protocols)?, descriptors.clone());
            Ok::<_, BoxError>(Settings { dialer, stream_window: STREAM_WINDOW, descriptors }.into())
        };
        Ok(Self {
            server: cluster.cluster_url.to_string().trim_end_matches('/').into(),
            requests: settings(Protocols::Both)?,
            upgrades: settings(Protocols::Http1Only)?,
        })
    }

    /// Give each client's connection its own. The apiserver closes a connection that brings it a bad
    /// token or resets many streams, and that must not reach other callers.
    pub fn pool(&self) -> Pool {
        Pool::new(self.requests.clone())
    }

    /// Sends the path, the query and the headers as they are.
    pub async fn send(
        &self,
        pool: &Pool,
        request: Request<Incoming>,
    ) -> Result<(Response<Incoming>, Lease), Undelivered> {
        let (mut head, body) = request.into_parts();
        let sent = async {
            let target = head.uri.path_and_query().map_or("/", PathAndQuery::as_str);
            head.uri = Uri::try_from(format!("{}{target}", self.server))?;
            let body = match body.size_hint().exact() {
                Some(..=MAX_BUFFERED_BYTES) => Either::Left(Full::new(
                    timeout(BUFFERING_TIMEOUT, body.collect()).await??.to_bytes(),
                )),
                _ => Either::Right(body),
            };
            match head.headers.contains_key(header::UPGRADE) {
                true => Pool::new(self.upgrades.clone()).send(head, body).await,
                false => pool.send(head, body).await,
            }
        };
        sent.await.map_err(|error| Undelivered {
            cause: root_cause(&*error),
            can_repeat: error.downcast_ref().is_some_and(is_closing),
        })
    }
}

fn has_credentials(user: &AuthInfo) -> bool {
    [&user.token_file, &user.username, &user.client_certificate, &user.client_certificate_data]
        .iter()
        .any(|field| field.is_some())
        || user.token.is_some()
        || user.exec.is_some()
        || user.auth_provider.is_some()
}
