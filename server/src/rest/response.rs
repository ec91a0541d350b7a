//! The bodies that the gateway makes itself.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderValue, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::encode;
use crate::{
    model::Encoding,
    net,
    service::{Call, RESET_AFTER},
};

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A part of a body. `None` resets the stream, so that the client cannot take the body for whole.
pub(super) type Chunk = Option<Vec<u8>>;

/// Each chunk is made when the caller has room for it, and charged until it is written. When the call
/// is interrupted, `ending` is cancelled, and a body that goes on all the same is reset.
pub(super) fn cached(
    call: Arc<Call>,
    chunks: BoxStream<'static, Chunk>,
    max_age: Option<Duration>,
    draining: CancellationToken,
    ending: CancellationToken,
) -> Body {
    let (quota, dropped) = (call.quota.clone(), CancellationToken::new());
    let guard = dropped.clone().drop_guard();
    let interrupted = async move {
        if call.interruption(max_age, &draining).await.is_some() {
            ending.cancel();
            sleep(RESET_AFTER).await;
        }
    };
    net::reset_stream_when(async move {
        // On HTTP/1.1 this outlasts the response, and must not close the connection later.
        if dropped.run_until_cancelled(interrupted).await.is_none() {
            std::future::pending().await
        }
    });
    let frames = stream::unfold((chunks, quota, guard), |(mut chunks, quota, guard)| async {
        let frame = loop {
            if quota.is_backed_up() {
                Box::pin(quota.clone().room_for_response()).await;
            }
            match chunks.next().await? {
                Some(chunk) if chunk.is_empty() => {}
                Some(chunk) => break Ok(Frame::data(quota.charge_until_sent(chunk.into(), ()))),
                None => break Err(io::Error::other("the cache cannot finish the response")),
            }
        };
        Some((frame, (chunks, quota, guard)))
    });
    StreamBody::new(frames).boxed_unsync()
}

/// A `Status`. Kubernetes' reason for each code used here is HTTP's, without its spaces.
pub(super) fn failure(code: StatusCode, message: &str, should_retry: bool) -> Response<Body> {
    let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
    let mut status = encode::status(code, &reason, &format!("watchgate: {message}"));
    if should_retry {
        status["details"]["retryAfterSeconds"] = 1.into();
    }
    let mut response = in_json(&status);
    *response.status_mut() = code;
    response.headers_mut().extend(should_retry.then(|| (header::RETRY_AFTER, 1.into())));
    response
}

/// A watch whose only event has the client list again.
pub(super) fn expired_watch() -> Response<Body> {
    let status = encode::status(StatusCode::GONE, "Expired", "too old resource version");
    in_json(&json!({ "type": "ERROR", "object": status }))
}

/// Every client reads JSON, whatever it prefers.
fn in_json(value: &Value) -> Response<Body> {
    let mut response =
        Response::new(Full::from(format!("{value}\n")).map_err(io::Error::other).boxed_unsync());
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(Encoding::Json.media_type()));
    response
}
