//! Routes `WatchService` calls to their sessions. See [`super::framed`] for why this is not the
//! generated server.

use std::{
    convert::Infallible,
    iter::once,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use http::{Request, Response};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming, body::Body, codec::BufferSettings, server::NamedService};
use tonic_prost::ProstDecoder;
use watchgate_proto::v1::{self as pb, watch_service_server::SERVICE_NAME};

use super::{
    framed::{self, Message},
    wire::{self, Envelope},
};
use crate::{
    cache::Batch,
    error::{Error, Reason},
    session::{self, Feed, Gateway, Reply},
};

type Messages = BoxStream<'static, Result<Message, Status>>;

#[derive(Clone)]
pub(super) struct WatchService {
    pub gateway: Arc<Gateway>,
    pub draining: CancellationToken,
}

impl NamedService for WatchService {
    const NAME: &str = SERVICE_NAME;
}

impl tower::Service<Request<Body>> for WatchService {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self { gateway, draining } = self.clone();
        // A token of its own, so that polling it does not contend with other streams.
        let draining = draining.child_token();
        Box::pin(async move {
            let started = draining.run_until_cancelled(start(gateway, request)).await;
            Ok(match started.unwrap_or_else(|| Err(draining_status())) {
                Ok(messages) => framed::response(until_draining(messages, draining)),
                Err(status) => status.into_http(),
            })
        })
    }
}

async fn start(gateway: Arc<Gateway>, request: Request<Body>) -> Result<Messages, Status> {
    let (head, body) = request.into_parts();
    Ok(match head.uri.path().rsplit('/').next().unwrap_or_default() {
        "Watch" => {
            let subscription = session::watch_request(&only_message(body).await?)?;
            encode(Feed::new(gateway, subscription).into_stream(), Envelope::Watch)
        }
        "Track" => {
            let responses = session::track(gateway, requests(body));
            responses.map_ok(|response| Message::encode(&response)).err_into().boxed()
        }
        "ReplaceWatches" => {
            let replies = session::replace_watches(gateway, requests(body));
            replies
                .err_into::<Status>()
                .map_ok(|reply| stream::iter(reply_messages(reply).map(Ok)))
                .try_flatten()
                .boxed()
        }
        "List" => {
            let subscription = session::list_request(&only_message(body).await?)?;
            encode(session::list(gateway, subscription), Envelope::List)
        }
        "Get" => {
            let subscription = session::get_request(&only_message(body).await?)?;
            let response = wire::get_response(&session::get(gateway, subscription).await?)?;
            stream::iter([Ok(response)]).boxed()
        }
        _ => return Err(Status::unimplemented("no such method")),
    })
}

fn requests<T: prost::Message + Default + 'static>(
    body: Body,
) -> impl Stream<Item = Result<T, Error>> {
    let decoder = ProstDecoder::new(BufferSettings::new(1024, 1024));
    Streaming::new_request(decoder, body, None, None).map_err(|status| match status.code() {
        Code::OutOfRange => {
            Error::new(Reason::LimitExceeded, "the request is over the limit of 4 MiB")
        }
        _ => Error::invalid("request", format!("cannot be read: {}", status.message())),
    })
}

async fn only_message<T: prost::Message + Default + 'static>(body: Body) -> Result<T, Error> {
    let mut requests = std::pin::pin!(requests(body));
    // Read to the end, or the server would reset a stream whose request is unfinished.
    match (requests.try_next().await?, requests.try_next().await?) {
        (Some(message), None) => Ok(message),
        _ => Err(Error::invalid("request", "must be exactly one message")),
    }
}

fn reply_messages(reply: Reply) -> Box<dyn Iterator<Item = Message> + Send> {
    let small =
        |response| Box::new(once(Message::encode(&pb::ReplaceWatchesResponse { response })));
    match reply {
        Reply::Batch(id, batch) => Box::new(wire::messages(batch, Envelope::Entry(id))),
        Reply::Ack(ack) => small(Some(pb::replace_watches_response::Response::Ack(ack))),
        Reply::Heartbeat => small(None),
    }
}

fn encode(
    batches: impl Stream<Item = Result<Batch, Error>> + Send + 'static,
    envelope: Envelope,
) -> Messages {
    let messages = move |batch| stream::iter(wire::messages(batch, envelope.clone()).map(Ok));
    batches.err_into::<Status>().map_ok(messages).try_flatten().boxed()
}

fn until_draining(
    mut messages: Messages,
    draining: CancellationToken,
) -> impl Stream<Item = Result<Message, Status>> {
    let mut draining = draining.cancelled_owned().boxed();
    stream::poll_fn(move |cx| match draining.poll_unpin(cx) {
        Poll::Ready(()) => Poll::Ready(Some(Err(draining_status()))),
        Poll::Pending => messages.poll_next_unpin(cx),
    })
}

fn draining_status() -> Status {
    Error::new(Reason::Draining, "the gateway is shutting down; reconnect with your cursor").into()
}
