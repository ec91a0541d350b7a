//! The methods of `WatchService` and `AdminService`. See [`super::framed`] and [`super::decode`] for
//! why these are not the generated servers.

use std::sync::Arc;

use futures::{
    Stream, StreamExt, TryStreamExt,
    future::lazy,
    stream::{self, BoxStream},
};
use http::Response;
use tonic::{Status, body::Body};
use watchgate_proto::v1 as pb;

use super::{
    admin, cluster, convert,
    decode::{self, Flat},
    framed::{self, Message},
    inbound::Inbound,
    wire::{self, Envelope},
};
use crate::{
    cache::Batch,
    error::Error,
    quota::{Limit, Permit, limit},
    service::{self, Call, RegistrarEvent, Rpc},
};

type Messages = BoxStream<'static, Result<Message, Error>>;

pub(super) async fn handle(call: Arc<Call>, inbound: Inbound) -> Response<Body> {
    match start(call.clone(), inbound).await {
        Ok(messages) => framed::response(messages.map_err(move |error| call.record(error).into())),
        Err(error) => Status::from(call.record(error)).into_http(),
    }
}

/// Even a single response is made only when the stream is polled, so when the caller has room for it.
async fn start(call: Arc<Call>, inbound: Inbound) -> Result<Messages, Error> {
    let limits = &call.gateway.limits;
    let limit = limit!(limits.query_bytes, "bytes");
    Ok(match call.rpc {
        Rpc::Watch => {
            let (request, _permit) = unary::<pb::WatchRequest>(inbound, limit).await?;
            encode(service::watch(call, request.into()).await?, Envelope::Watch)
        }
        Rpc::List => {
            let (request, _permit) = unary::<pb::ListRequest>(inbound, limit).await?;
            encode(service::list(call, &request.into()).await?, Envelope::List)
        }
        Rpc::ListChanges => {
            let (request, _permit) = unary::<pb::ListChangesRequest>(inbound, limit).await?;
            // A negative period becomes zero, which is just as invalid.
            let period = request.since.and_then(|it| it.try_into().ok()).unwrap_or_default();
            let changes =
                service::list_changes(call, request.query.map(Into::into), period).await?;
            changes.map_ok(|page| wire::changes_response(&page)).boxed()
        }
        Rpc::Get => {
            let (request, _permit) = unary::<pb::GetRequest>(inbound, limit).await?;
            let any_size = request.any_size;
            let found = service::get(call, &request.into()).await?;
            stream::once(lazy(move |_| wire::get_response(&found, any_size))).boxed()
        }
        Rpc::GetCategory => {
            let (request, _permit) = unary::<pb::GetCategoryRequest>(inbound, limit).await?;
            let resources = service::category(&call, &request.name).await?;
            single(move || pb::GetCategoryResponse { resources })
        }
        Rpc::GetPrinterColumns => {
            let (request, _permit) = unary::<pb::GetPrinterColumnsRequest>(inbound, limit).await?;
            let columns = service::printer_columns(&call, request.query.map(Into::into)).await?;
            single(move || pb::GetPrinterColumnsResponse {
                columns: columns.iter().cloned().map(Into::into).collect(),
            })
        }
        Rpc::Track => {
            let requests = inbound.stream(move |payload| {
                convert::track_request(decode::request_with_items::<_, pb::Query, _>(
                    payload, limit,
                )?)
            });
            service::track(call, requests).map_ok(wire::track_response).boxed()
        }
        Rpc::ReplaceWatches => {
            let requests = inbound.stream(move |payload| {
                let request = decode::request_with_items::<_, pb::NamedWatch, _>(payload, limit)?;
                convert::registrar_request(request)
            });
            let events = service::replace_watches(call, requests);
            events.map_ok(registrar_messages).try_flatten().boxed()
        }
        Rpc::GetStatus => {
            unary::<pb::GetStatusRequest>(inbound, limit).await?;
            stream::once(admin::get_status(call)).boxed()
        }
        Rpc::ListSubscribers => {
            let (request, permit) = unary::<pb::ListSubscribersRequest>(inbound, limit).await?;
            stream::once(admin::list_subscribers(call, request, permit)).boxed()
        }
        Rpc::ListReferences => {
            let (request, permit) = unary::<pb::ListReferencesRequest>(inbound, limit).await?;
            stream::once(admin::list_references(call, request, permit)).boxed()
        }
        Rpc::GetCluster => {
            unary::<pb::GetClusterRequest>(inbound, limit).await?;
            stream::once(cluster::get(call)).boxed()
        }
        Rpc::RestGet | Rpc::RestList | Rpc::RestWatch | Rpc::RestPass | Rpc::Other => {
            return Err(Error::invalid("method", "is unknown to this gateway"));
        }
    })
}

async fn unary<M: Flat + 'static>(inbound: Inbound, limit: Limit) -> Result<(M, Permit), Error> {
    inbound.unary(move |payload| decode::request(payload, limit)).await
}

fn single<M: prost::Message>(response: impl FnOnce() -> M + Send + 'static) -> Messages {
    stream::once(lazy(move |_| Ok(Message::encode(&response())))).boxed()
}

fn registrar_messages(event: RegistrarEvent) -> Messages {
    let message = match event {
        RegistrarEvent::Batch(id, batch) => {
            return encode(stream::iter([Ok(batch)]), Envelope::Entry(id));
        }
        RegistrarEvent::Ack(ack) => wire::registrar_ack(&ack),
        RegistrarEvent::Heartbeat => Message::encode(&pb::ReplaceWatchesResponse::default()),
    };
    stream::iter([Ok(message)]).boxed()
}

fn encode(
    batches: impl Stream<Item = Result<Batch, Error>> + Send + 'static,
    envelope: Envelope,
) -> Messages {
    let messages = move |batch| stream::iter(wire::messages(batch, envelope.clone()).map(Ok));
    batches.map_ok(messages).try_flatten().boxed()
}
