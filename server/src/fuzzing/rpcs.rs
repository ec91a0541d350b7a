//! The gRPC services, without a socket before them or a cluster behind them.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use tokio::{net::TcpListener, runtime::Runtime};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::{
    Auth, Config, grpc, metrics::Metrics, net, server::start_gateway, service::Gateway,
    upstream::Api,
};

pub const METHODS: [&str; 14] = [
    "/watchgate.v1.WatchService/Watch",
    "/watchgate.v1.WatchService/Get",
    "/watchgate.v1.WatchService/List",
    "/watchgate.v1.WatchService/Track",
    "/watchgate.v1.WatchService/ReplaceWatches",
    "/watchgate.v1.WatchService/GetCategory",
    "/watchgate.v1.WatchService/GetPrinterColumns",
    "/watchgate.v1.AdminService/GetStatus",
    "/watchgate.v1.AdminService/ListReferences",
    "/grpc.health.v1.Health/Check",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/watchgate.v1.WatchService/ListChanges",
    "/watchgate.v1.AdminService/ListSubscribers",
    "/watchgate.v1.AdminService/GetCluster",
];

pub struct Rpcs {
    gateway: Arc<Gateway>,
    services: grpc::Services<Full<Bytes>>,
    runtime: Runtime,
}

impl Rpcs {
    pub fn start() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (gateway, services) = runtime.block_on(async {
            // In the apiserver's place, a listener that closes each connection.
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
            tokio::spawn(async move { while listener.accept().await.is_ok() {} });
            let (metrics, never) = (Arc::<Metrics>::default(), CancellationToken::new());
            let api = Api::new(kube::Config::new(url), metrics.clone()).await.unwrap().into();
            let gateway =
                start_gateway(api, <_>::default(), metrics, &Config::default(), Auth::None, &never);
            (gateway.clone(), grpc::services(gateway, None, never).await.unwrap().0)
        });
        Self { gateway, services, runtime }
    }

    /// Reads the response up to its first message, and checks that the call gives back its quota.
    pub fn call(&self, method: &str, body: Vec<u8>) {
        let request = http::Request::post(method).header("content-type", "application/grpc");
        let response = self.services.clone().oneshot(request.body(body.into()).unwrap());
        self.runtime.block_on(async {
            net::resettable(async { response.await.unwrap().into_body().frame().await }).await;
            // tonic ends a reflection call in a task of its own.
            tokio::task::yield_now().await;
        });
        assert_eq!(self.gateway.quotas.used(), 0, "{method}");
    }
}
