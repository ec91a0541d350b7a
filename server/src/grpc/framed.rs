//! A gRPC response body made of messages that are already encoded.
//!
//! tonic's encoder is bypassed for two reasons. It needs owned messages, which would copy every
//! object twice. And its buffer never shrinks, so each stream would keep its largest message for
//! life; here a message's memory is freed as soon as it is written.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream::BoxStream};
use http::{HeaderMap, HeaderValue, header};
use http_body::Frame;
use tonic::Status;

/// A flag for compression, and the length.
pub(super) const PREFIX_BYTES: usize = 5;

/// One message with its gRPC prefix.
pub(super) struct Message(Bytes);

impl Message {
    /// `write` appends the message, which takes about `capacity` bytes.
    pub fn build(capacity: usize, write: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut buffer = Vec::with_capacity(PREFIX_BYTES + capacity);
        buffer.extend([0; PREFIX_BYTES]);
        write(&mut buffer);
        let len = (buffer.len() - PREFIX_BYTES) as u32;
        buffer[1..PREFIX_BYTES].copy_from_slice(&len.to_be_bytes());
        Self(buffer.into())
    }

    pub fn encode(message: &impl prost::Message) -> Self {
        Self::build(message.encoded_len(), |buffer| message.encode_raw(buffer))
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    #[cfg(test)]
    pub fn payload(&self) -> &[u8] {
        &self.0[PREFIX_BYTES..]
    }
}

pub(super) fn response(
    messages: impl Stream<Item = Result<Message, Status>> + Send + 'static,
) -> http::Response<tonic::body::Body> {
    let mut response = http::Response::new(tonic::body::Body::new(Body(Some(messages.boxed()))));
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

struct Body(Option<BoxStream<'static, Result<Message, Status>>>);

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(messages) = &mut self.0 else { return Poll::Ready(None) };
        let status = match ready!(messages.poll_next_unpin(cx)) {
            Some(Ok(Message(bytes))) => return Poll::Ready(Some(Ok(Frame::data(bytes)))),
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        self.0 = None;
        Poll::Ready(Some(Ok(Frame::trailers(trailers(&status)))))
    }
}

pub(super) fn trailers(status: &Status) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    // This fails only after it has set the code, which is the part that matters.
    status.add_header(&mut trailers).ok();
    trailers
}
