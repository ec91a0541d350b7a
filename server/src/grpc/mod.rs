//! The gRPC face of the gateway.

mod framed;
mod gate;
mod service;
mod status;
mod wire;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::Layer;
use watchgate_proto::v1::watch_service_server::SERVICE_NAME;

use crate::session::Gateway;

/// The limit for health and reflection, whose requests hold one name.
const SMALL_REQUEST: usize = 4096;

pub(crate) type Services = gate::Gate<Routes>;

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
pub(crate) async fn services(
    gateway: Arc<Gateway>,
    max_stream_age: Option<Duration>,
    draining: CancellationToken,
) -> Result<(Services, Health), tonic_reflection::server::Error> {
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
    let routes = Routes::new(service::Methods::<false>)
        .add_service(service::Methods::<true>)
        .add_service(health_service.max_decoding_message_size(SMALL_REQUEST))
        .add_service(reflection().build_v1()?.max_decoding_message_size(SMALL_REQUEST))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(SMALL_REQUEST));
    Ok((gate::GateLayer { gateway, max_stream_age, draining }.layer(routes.prepare()), health))
}
