//! Answers a request from the cache, if that can be done.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use http::{HeaderValue, Response, header};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    Front, list,
    request::Parsed,
    response::{self, Body},
    watch,
};
use crate::{
    auth::Credentials,
    error::PassReason,
    model::Encoding,
    service::{Call, Peer, Reader, RestRequest, Rpc},
    upstream::InformerHandle,
};

/// Longer than an informer takes to report a slow list, and well within the apiserver's minute.
const MAX_WAIT: Duration = Duration::from_secs(25);
const PROTOBUF_WATCH: &str = "application/vnd.kubernetes.protobuf;stream=watch";

impl Front {
    /// See [`Reader::open`] for `tried`.
    pub(super) async fn answer(
        &self,
        parsed: Parsed,
        peer: Arc<Peer>,
        tried: &mut Option<InformerHandle>,
    ) -> Result<Response<Body>, PassReason> {
        let max_wait = parsed.request.max_wait.map_or(MAX_WAIT, |wait| wait.min(MAX_WAIT));
        let answer =
            self.draining.run_until_cancelled(timeout(max_wait, self.open(parsed, peer, tried)));
        answer.await.ok_or(PassReason::Draining)?.map_err(|_| PassReason::NotCurrent)?
    }

    async fn open(
        &self,
        parsed: Parsed,
        peer: Arc<Peer>,
        tried: &mut Option<InformerHandle>,
    ) -> Result<Response<Body>, PassReason> {
        let Parsed { rpc, request, authorization, bytes, watch: options } = parsed;
        let credentials = Credentials::new(Some(authorization.as_bytes()), None);
        let call = Call::open(self.gateway.clone(), rpc, peer, credentials, bytes).await?;
        let reader = Reader::open(call.clone(), &request, tried).await?;
        let (head, encoding, ending) =
            (reader.head.clone(), reader.format.encoding, CancellationToken::new());
        let chunks = match rpc {
            Rpc::RestGet => list::only_object(reader).await?.boxed(),
            Rpc::RestList => list::chunks(reader).await?.boxed(),
            _ => watch::chunks(reader, options, ending.clone()).boxed(),
        };
        log(&call, &request);
        // A read ends by itself, and has the whole of a drain for that.
        let (max_age, draining) = match rpc {
            Rpc::RestWatch => (self.max_stream_age, self.draining.child_token()),
            _ => Default::default(),
        };
        let mut response = Response::new(response::cached(call, chunks, max_age, draining, ending));
        let media_type = match (rpc, encoding) {
            (Rpc::RestWatch, Encoding::Protobuf) => PROTOBUF_WATCH,
            _ => encoding.media_type(),
        };
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
        head.warnings
            .iter()
            .for_each(|warning| _ = headers.append(header::WARNING, warning.clone()));
        Ok(response)
    }
}

/// The apiserver's audit log does not have these requests.
fn log(
    call: &Call,
    RestRequest { group, plural, namespace, name, field_selector, .. }: &RestRequest,
) {
    let verb = match call.rpc {
        Rpc::RestGet => "get",
        Rpc::RestList => "list",
        _ => "watch",
    };
    let (user, peer) = (call.user.as_str(), call.peer.host());
    let fields = &field_selector[..field_selector.floor_char_boundary(256)];
    tracing::info!(user, %peer, verb, group, resource = plural, namespace, name, fields, "answered from the cache");
}
