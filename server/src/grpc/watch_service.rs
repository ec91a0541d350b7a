//! `WatchService`. See [`super::framed`] for why this is not the generated server.

use std::{future::ready, sync::Arc};

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::Response;
use tonic::{Code, Status, Streaming, body::Body, codec::BufferSettings};
use tonic_prost::ProstDecoder;
use watchgate_proto::v1::{self as pb, replace_watches_response::Response as Case};

use super::{
    convert,
    framed::{self, Message},
    wire::{self, Envelope},
};
use crate::{
    cache::Batch,
    error::Error,
    quota::limit,
    service::{self, Call, RegistrarEvent, Rpc},
};

type Messages = BoxStream<'static, Result<Message, Error>>;

pub(super) async fn handle(call: Arc<Call>, body: Body) -> Response<Body> {
    match start(call.clone(), body).await {
        Ok(Some(messages)) => {
            framed::response(messages.map_err(move |error| call.record(error).into()))
        }
        Ok(None) => Status::unimplemented("no such method").into_http(),
        Err(error) => Status::from(call.record(error)).into_http(),
    }
}

/// `None` if the method is not one of this service's.
async fn start(call: Arc<Call>, body: Body) -> Result<Option<Messages>, Error> {
    Ok(Some(match call.rpc {
        Rpc::Watch => {
            let request = unary::<pb::WatchRequest>(&call, body).await?.into();
            encode(service::watch(call, &request)?, Envelope::Watch)
        }
        Rpc::List => {
            let request = unary::<pb::ListRequest>(&call, body).await?.into();
            encode(service::list(call, &request)?, Envelope::List)
        }
        Rpc::Get => {
            let request = unary::<pb::GetRequest>(&call, body).await?.into();
            stream::iter([Ok(wire::get_response(&service::get(call, &request).await?)?)]).boxed()
        }
        Rpc::Track => {
            let requests = requests(&call, body).and_then(|r| ready(convert::track_request(r)));
            let events =
                service::track(call, requests).map_ok(|events| events.into_iter().map(Into::into));
            events
                .map_ok(|events| Message::encode(&pb::TrackResponse { events: events.collect() }))
                .boxed()
        }
        Rpc::ReplaceWatches => {
            let requests = requests(&call, body).and_then(|r| ready(convert::registrar_request(r)));
            service::replace_watches(call, requests)
                .map_ok(registrar_messages)
                .try_flatten()
                .boxed()
        }
        Rpc::GetStatus | Rpc::ListReferences | Rpc::Other => return Ok(None),
    }))
}

fn requests<T: prost::Message + Default + 'static>(
    call: &Call,
    body: Body,
) -> impl Stream<Item = Result<T, Error>> + use<T> {
    let (limits, decoder) =
        (&call.gateway.limits, ProstDecoder::new(BufferSettings::new(1024, 1024)));
    let limit = limit!(limits.request_bytes, "bytes");
    let explain = move |status: Status| match status.code() {
        Code::OutOfRange => limit.exceeded("the request"),
        _ => Error::invalid("request", format!("cannot be read: {}", status.message())),
    };
    Streaming::new_request(decoder, body, None, Some(limit.max)).map_err(explain)
}

async fn unary<T: prost::Message + Default + 'static>(call: &Call, body: Body) -> Result<T, Error> {
    let mut requests = std::pin::pin!(requests(call, body));
    // Read to the end, or the server would reset a stream whose request is unfinished.
    match (requests.try_next().await?, requests.try_next().await?) {
        (Some(message), None) => Ok(message),
        _ => Err(Error::invalid("request", "must be exactly one message")),
    }
}

fn registrar_messages(event: RegistrarEvent) -> Messages {
    let response = match event {
        RegistrarEvent::Batch(id, batch) => {
            return encode(stream::iter([Ok(batch)]), Envelope::Entry(id));
        }
        RegistrarEvent::Ack(ack) => Some(Case::Ack(ack.into())),
        RegistrarEvent::Heartbeat => None,
    };
    stream::iter([Ok(Message::encode(&pb::ReplaceWatchesResponse { response }))]).boxed()
}

fn encode(
    batches: impl Stream<Item = Result<Batch, Error>> + Send + 'static,
    envelope: Envelope,
) -> Messages {
    let messages = move |batch| stream::iter(wire::messages(batch, envelope.clone()).map(Ok));
    batches.map_ok(messages).try_flatten().boxed()
}
