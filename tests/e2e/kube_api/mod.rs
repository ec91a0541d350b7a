//! `--kube-listen`.

mod decode;
mod differential;
mod faults;
mod identity;
mod limits;
mod passing;
mod programs;

use std::sync::Arc;

use bytes::Bytes;
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, stream::BoxStream};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::client::Body;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, TlsStream};

use crate::support::*;

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// Sends requests to one server, with no header but those that it is given.
#[derive(Clone)]
struct Caller {
    api: Api,
    headers: Vec<(&'static str, String)>,
}

impl Caller {
    fn anonymous(cluster: &Cluster, port: u16) -> Self {
        Self { api: cluster.api_at(port, json!({})), headers: Vec::new() }
    }

    fn admin(cluster: &Cluster, port: u16) -> Self {
        Self::anonymous(cluster, port).with_token(&cluster.admin_token)
    }

    fn with_token(&self, token: &str) -> Self {
        self.with("authorization", &format!("Bearer {token}"))
    }

    fn with(&self, name: &'static str, value: &str) -> Self {
        let mut caller = self.clone();
        caller.headers.retain(|header| header.0 != name);
        caller.headers.push((name, value.into()));
        caller
    }

    async fn open(&self, method: &str, target: &str, body: &str) -> Response<Body> {
        let request = Request::builder().method(method).uri(target);
        let request =
            self.headers.iter().fold(request, |it, (name, value)| it.header(*name, value));
        soon(self.api.0.send(request.body(body.as_bytes().to_vec().into()).unwrap())).await.unwrap()
    }

    async fn send(&self, method: &str, target: &str, body: &str) -> Answer {
        Answer::of(self.open(method, target, body).await).await
    }

    async fn get(&self, target: &str) -> Answer {
        self.send("GET", target, "").await
    }

    /// Whether the cache answers it, and its events in JSON.
    async fn watch(&self, target: &str) -> (bool, BoxStream<'static, Value>) {
        let (head, body) = self.open("GET", target, "").await.into_parts();
        assert_eq!(head.status, 200, "{target}");
        let lines =
            body.into_data_stream().map_err(std::io::Error::other).into_async_read().lines();
        let events = lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap());
        (is_hit(&head.headers), events.boxed())
    }

    /// A watch that the cache answers. A kind that has just been installed can take a few tries.
    async fn cached_watch(&self, target: &str) -> BoxStream<'static, Value> {
        let mut found = None;
        eventually(async || found.insert(self.watch(target).await).0).await;
        found.unwrap().1
    }
}

#[derive(Debug)]
struct Answer {
    code: u16,
    headers: HeaderMap,
    body: Value,
}

impl Answer {
    async fn of(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let body = decode::body(&head.headers, &soon(body.collect_bytes()).await.unwrap());
        Self { code: head.status.as_u16(), headers: head.headers, body }
    }

    fn is_hit(&self) -> bool {
        is_hit(&self.headers)
    }

    fn names(&self) -> Vec<&str> {
        let items = self.body["items"].as_array().unwrap_or_else(|| panic!("{self:?}"));
        items.iter().map(|item| item["metadata"]["name"].as_str().unwrap()).collect()
    }
}

fn is_hit(headers: &HeaderMap) -> bool {
    headers.get("watchgate-cache").is_some_and(|result| result == "hit")
}

#[allow(deprecated, reason = "the builder picks the only provider that is linked")]
async fn tls_to(cluster: &Cluster, port: u16, protocol: &str) -> TlsStream<TcpStream> {
    let authority = CertificateDer::from_pem_slice(cluster.authority.certificate().as_bytes());
    let mut roots = RootCertStore::empty();
    roots.add(authority.unwrap()).unwrap();
    let mut config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    let stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    connector.connect("localhost".try_into().unwrap(), stream).await.unwrap().into()
}

/// A [`Caller`] speaks only HTTP/1.1.
async fn http2_to(cluster: &Cluster, port: u16) -> http2::SendRequest<Full<Bytes>> {
    let stream = TokioIo::new(tls_to(cluster, port, "h2").await);
    let (requests, connection) = http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    requests
}

/// A gateway on the shared cluster, its administrator, and the path of a new namespace's ConfigMaps.
async fn start(flags: &[&str]) -> (Gateway, Caller, String) {
    let cluster = Cluster::shared();
    let gateway = Gateway::start_kube(cluster, &cluster.kubeconfig(), flags).await;
    let admin = Caller::admin(cluster, gateway.kube_port());
    (gateway, admin, config_maps(&api().new_namespace().await))
}

fn config_maps(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/configmaps")
}

fn named(name: &str) -> Value {
    json!({ "metadata": { "name": name } })
}

fn reading(resource: &str) -> Value {
    json!({ "apiGroups": [""], "resources": [resource], "verbs": ["list", "get", "watch"] })
}

async fn passes(gateway: &Gateway, reason: &str) -> f64 {
    gateway.metric("watchgate_kube_requests_total", &[&format!("reason=\"{reason}\"")]).await
}
