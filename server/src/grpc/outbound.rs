//! What every response body goes through. Its messages are charged to the caller until they are
//! written, and it can be ended from outside, even if the client has stopped reading.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Response};
use http_body::Frame;
use tokio::{sync::oneshot, time::sleep};
use tokio_util::task::TaskTracker;
use tonic::{Status, body::Body};
use tracing::Span;

use super::framed;
use crate::{net, quota::Quota, service::RESET_AFTER};

/// The response, cut short once `end` completes: with its status, or without one by a reset.
pub(super) async fn respond(
    response: impl Future<Output = Response<Body>>,
    end: impl Future<Output = Option<Status>> + Send + 'static,
    quota: Arc<Quota>,
) -> Response<Body> {
    let (sender, mut interruption) = oneshot::channel();
    net::reset_stream_when(async move {
        if let Some(status) = end.await {
            sender.send(Box::new(status)).ok();
            sleep(RESET_AFTER).await;
        }
    });
    let response = tokio::select! {
        response = response => response,
        status = &mut interruption => status.map_or_else(reset, |status| *status).into_http(),
    };
    if response.headers().contains_key(Status::GRPC_STATUS) {
        return response;
    }
    response.map(|body| {
        let open = Open { body, interruption, quota, room: None, set_up: Span::current() };
        Body::new(Outbound { state: State::Open(open), unsent: TaskTracker::new() })
    })
}

fn reset(_: oneshot::error::RecvError) -> Status {
    Status::cancelled("the stream was reset")
}

struct Outbound {
    state: State,
    /// Counts the messages that the connection has not written yet.
    unsent: TaskTracker,
}

enum State {
    Open(Open),
    /// Yields the trailers of an error, once all messages are written. Handing them over sooner
    /// would leave those messages to the connection, where nothing could discard them.
    Closing(BoxFuture<'static, HeaderMap>),
    Closed,
}

struct Open {
    body: Body,
    interruption: oneshot::Receiver<Box<Status>>,
    quota: Arc<Quota>,
    /// While the caller has too many unread messages.
    room: Option<BoxFuture<'static, ()>>,
    /// The call's span, until its first message.
    set_up: Span,
}

impl Open {
    /// The next message, or as an error the trailers.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, HeaderMap>> {
        if let Poll::Ready(status) = self.interruption.poll_unpin(cx) {
            return Poll::Ready(Err(framed::trailers(
                &status.map_or_else(reset, |status| *status),
            )));
        }
        if self.room.is_none() && self.quota.is_backed_up() {
            self.room = Some(self.quota.clone().room_for_response().boxed());
        }
        if let Some(room) = &mut self.room {
            ready!(room.poll_unpin(cx));
            self.room = None;
        }
        let Self { body, set_up, .. } = self;
        let frame = ready!(set_up.in_scope(|| http_body::Body::poll_frame(Pin::new(body), cx)));
        *set_up = Span::none();
        Poll::Ready(match frame {
            Some(Ok(frame)) => frame.into_data().map_err(|f| f.into_trailers().unwrap_or_default()),
            Some(Err(status)) => Err(framed::trailers(&status)),
            None => Err(framed::trailers(&Status::ok(""))),
        })
    }
}

impl http_body::Body for Outbound {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { state, unsent } = &mut *self;
        let trailers = loop {
            match state {
                State::Open(open) => match ready!(open.poll(cx)) {
                    Ok(message) => {
                        let message = open.quota.charge_until_sent(message, unsent.token());
                        return Poll::Ready(Some(Ok(Frame::data(message))));
                    }
                    Err(trailers) if is_ok(&trailers) => break trailers,
                    Err(trailers) => {
                        net::reset_stream_when(sleep(RESET_AFTER));
                        *state = State::Closing(once_sent(unsent.clone(), trailers).boxed());
                    }
                },
                State::Closing(trailers) => break ready!(trailers.poll_unpin(cx)),
                State::Closed => return Poll::Ready(None),
            }
        };
        *state = State::Closed;
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }
}

fn is_ok(trailers: &HeaderMap) -> bool {
    trailers.get(Status::GRPC_STATUS).is_some_and(|code| code == "0")
}

async fn once_sent(unsent: TaskTracker, trailers: HeaderMap) -> HeaderMap {
    unsent.close();
    unsent.wait().await;
    trailers
}
