//! An HTTP server on loopback that answers with a function, for proxies and mock services.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::Identity;

pub type ResponseBody = UnsyncBoxBody<Bytes, kube::Error>;

pub struct HttpServer {
    pub port: u16,
    pub url: String,
    /// Each open connection holds a clone.
    connections: Arc<()>,
    _task: AbortOnDropHandle<()>,
}

impl HttpServer {
    /// Speaks HTTP/1.1. With an identity it speaks TLS, and offers HTTP/2 with `max_streams`.
    /// A handler's error closes the connection, or on HTTP/2 resets the stream.
    pub async fn start<F>(
        identity: Option<Identity>,
        max_streams: u32,
        handle: impl Fn(Request<Bytes>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = anyhow::Result<Response<ResponseBody>>> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let url = format!("http{}://127.0.0.1:{port}", if identity.is_some() { "s" } else { "" });
        let (tls, connections) = (identity.map(acceptor), Arc::new(()));
        let service = service_fn(move |request: Request<Incoming>| {
            let handle = handle.clone();
            async move {
                let (head, body) = request.into_parts();
                handle(Request::from_parts(head, body.collect().await?.to_bytes())).await
            }
        });
        let counter = Arc::downgrade(&connections);
        let accept = async move {
            let mut tasks = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let (tls, service, open) = (tls.clone(), service.clone(), counter.upgrade());
                tasks.spawn(async move {
                    let (_open, http1) = (open, http1::Builder::new());
                    let Some(tls) = tls else {
                        return http1.serve_connection(TokioIo::new(stream), service).await.ok();
                    };
                    let stream = TokioIo::new(tls.accept(stream).await.ok()?);
                    if stream.inner().get_ref().1.alpn_protocol() != Some(b"h2") {
                        return http1.serve_connection(stream, service).await.ok();
                    }
                    let mut http2 = http2::Builder::new(TokioExecutor::new());
                    http2.max_concurrent_streams(max_streams);
                    http2.serve_connection(stream, service).await.ok()
                });
                while tasks.try_join_next().is_some() {}
            }
        };
        Self { port, url, connections, _task: AbortOnDropHandle::new(tokio::spawn(accept)) }
    }

    pub fn open_connections(&self) -> usize {
        Arc::strong_count(&self.connections) - 1
    }
}

/// A response whose whole body is at hand.
pub fn response(code: u16, body: impl Into<Bytes>) -> Response<ResponseBody> {
    let body = kube::client::Body::from(body.into()).boxed_unsync();
    Response::builder().status(code).body(body).unwrap()
}

fn acceptor(Identity { certificate, key }: Identity) -> TlsAcceptor {
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
    #[allow(deprecated, reason = "it picks the only provider that is linked")]
    let mut config =
        rustls::ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).unwrap();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Arc::new(config).into()
}
