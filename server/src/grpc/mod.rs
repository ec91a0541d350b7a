//! The gRPC front. It is the only module that knows the protobuf messages.

mod admin;
mod cluster;
mod convert;
mod decode;
mod framed;
mod head;
mod inbound;
mod methods;
mod outbound;
mod router;
mod status;
mod wire;

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::FutureExt;
use http::{Request, Response};
use tokio_util::sync::CancellationToken;
use tonic::{body::Body, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::util::BoxCloneSyncService;
use watchgate_proto::v1::watch_service_server::SERVICE_NAME;

use crate::service::Gateway;

pub(crate) type Services<B> = BoxCloneSyncService<Request<B>, Response<Body>, Infallible>;

/// Whether the gateway is ready, for gRPC health checks and `/readyz` alike.
#[derive(Clone)]
pub(crate) struct Health {
    reporter: HealthReporter,
    serving: Arc<AtomicBool>,
}

impl Health {
    pub fn is_serving(&self) -> bool {
        self.serving.load(Ordering::Relaxed)
    }

    pub async fn set_serving(&self, serving: bool) {
        self.serving.store(serving, Ordering::Relaxed);
        let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in ["", SERVICE_NAME] {
            self.reporter.set_service_status(service, status).await;
        }
    }
}

/// All services. Streams end with `DRAINING` once `draining` is cancelled.
pub(crate) async fn services<B>(
    gateway: Arc<Gateway>,
    max_stream_age: Option<Duration>,
    draining: CancellationToken,
) -> Result<(Services<B>, Health), tonic_reflection::server::Error>
where
    B: http_body::Body<Data = bytes::Bytes, Error: Into<tower::BoxError>> + Send + 'static,
{
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(watchgate_proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // Lets grpcurl print an error's details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health_service) = tonic_health::server::health_reporter();
    let health = Health { reporter, serving: Arc::default() };
    health.set_serving(false).await;
    let routes = Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let router =
        Arc::new(router::Router { gateway, generated: routes.prepare(), max_stream_age, draining });
    let handle = move |request: Request<B>| router.clone().handle(request.map(Body::new)).map(Ok);
    Ok((Services::new(tower::service_fn(handle)), health))
}
