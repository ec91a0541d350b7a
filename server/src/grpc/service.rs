//! Routes calls to their sessions. See [`super::framed`] for why this is not the
//! generated server.

use std::{
    convert::Infallible,
    iter::once,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{
    Stream, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use http::{Request, Response};
use tonic::{Code, Status, Streaming, body::Body, codec::BufferSettings, server::NamedService};
use tonic_prost::ProstDecoder;
use watchgate_proto::v1::{self as pb, admin_service_server, watch_service_server};

use super::{
    framed::{self, Message},
    wire::{self, Envelope},
};
use crate::{
    cache::Batch,
    error::Error,
    limits,
    session::{self, Call, Feed, Reply, Rpc},
};

type Messages = BoxStream<'static, Result<Message, Error>>;

/// Both services, as the gate has told the methods apart already. A router wants a type for each.
#[derive(Clone)]
pub(super) struct Methods<const ADMIN: bool>;

impl<const ADMIN: bool> NamedService for Methods<ADMIN> {
    const NAME: &str =
        if ADMIN { admin_service_server::SERVICE_NAME } else { watch_service_server::SERVICE_NAME };
}

impl<const ADMIN: bool> tower::Service<Request<Body>> for Methods<ADMIN> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        Box::pin(async move {
            let Some(call) =
                head.extensions.remove::<Arc<Call>>().filter(|call| call.rpc != Rpc::Other)
            else {
                return Ok(Status::unimplemented("no such method").into_http());
            };
            Ok(match start(call.clone(), body).await {
                Ok(messages) => {
                    framed::response(messages.map_err(move |error| call.refuse(error).into()))
                }
                Err(error) => Status::from(call.refuse(error)).into_http(),
            })
        })
    }
}

async fn start(call: Arc<Call>, body: Body) -> Result<Messages, Error> {
    let max_bytes = call.gateway.limits.request_bytes;
    Ok(match call.rpc {
        Rpc::Watch => {
            let subscription =
                session::watch_request(&only_message(body, max_bytes).await?, &call)?;
            encode(Feed::new(call, subscription).into_stream(), Envelope::Watch)
        }
        Rpc::Track => session::track(call, requests(body, max_bytes))
            .map_ok(|response| Message::encode(&response))
            .boxed(),
        Rpc::ReplaceWatches => {
            let replies = session::replace_watches(call, requests(body, max_bytes));
            replies
                .map_ok(|reply| stream::iter(reply_messages(reply).map(Ok)))
                .try_flatten()
                .boxed()
        }
        Rpc::List => {
            let subscription = session::list_request(&only_message(body, max_bytes).await?, &call)?;
            encode(session::list(call, subscription), Envelope::List)
        }
        Rpc::Get => {
            let subscription = session::get_request(&only_message(body, max_bytes).await?, &call)?;
            one(wire::get_response(&session::get(call, subscription).await?)?)
        }
        Rpc::GetStatus => {
            let pb::GetStatusRequest {} = only_message(body, max_bytes).await?;
            one(Message::encode(&session::get_status(call).await?))
        }
        Rpc::ListReferences => {
            let request = only_message(body, max_bytes).await?;
            one(Message::encode(&session::list_references(call, request).await?))
        }
        Rpc::Other => stream::empty().boxed(),
    })
}

fn one(message: Message) -> Messages {
    stream::iter([Ok(message)]).boxed()
}

fn requests<T: prost::Message + Default + 'static>(
    body: Body,
    max_bytes: usize,
) -> impl Stream<Item = Result<T, Error>> {
    let decoder = ProstDecoder::new(BufferSettings::new(1024, 1024));
    Streaming::new_request(decoder, body, None, Some(max_bytes)).map_err(move |status| match status
        .code()
    {
        Code::OutOfRange => {
            limits::exceeded("the request", max_bytes, "bytes", "--max-request-bytes")
        }
        _ => Error::invalid("request", format!("cannot be read: {}", status.message())),
    })
}

async fn only_message<T: prost::Message + Default + 'static>(
    body: Body,
    max_bytes: usize,
) -> Result<T, Error> {
    let mut requests = std::pin::pin!(requests(body, max_bytes));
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
    batches.map_ok(messages).try_flatten().boxed()
}
