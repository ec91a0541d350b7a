//! What reaches the apiserver, and what comes back. The upstream is scripted, to see each byte, and as
//! there is no kubelet to upgrade a connection.

use std::sync::Arc;

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tokio_rustls::{TlsAcceptor, TlsStream};
use tokio_util::task::AbortOnDropHandle;

use super::{Cluster, Gateway, Identity, soon, tls_to};

struct Wire<T = TlsStream<TcpStream>>(BufReader<T>);

impl<T: AsyncRead + AsyncWrite + Unpin> Wire<T> {
    async fn send(&mut self, text: &str) {
        self.0.write_all(text.replace('\n', "\r\n").as_bytes()).await.unwrap();
        self.0.flush().await.unwrap();
    }

    /// The first line, and then the headers in lower case and sorted.
    async fn head(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        loop {
            let mut line = String::new();
            soon(self.0.read_line(&mut line)).await.ok();
            match line.trim_end() {
                "" => break,
                line if lines.is_empty() => lines.push(line.to_owned()),
                line if line.starts_with("date") || line.starts_with("host") => {}
                line => lines.push(line.to_lowercase()),
            }
        }
        lines.get_mut(1..).into_iter().for_each(<[_]>::sort);
        lines
    }

    async fn expect(&mut self, text: &str) {
        let mut read = vec![0; text.replace('\n', "\r\n").len()];
        soon(self.0.read_exact(&mut read)).await.unwrap();
        assert_eq!(String::from_utf8_lossy(&read).replace('\r', ""), text);
    }
}

struct Scripted {
    gateway: Gateway,
    /// Each connection that starts with a request under `/x`, and the head of that.
    passed: mpsc::Receiver<(Vec<String>, Wire)>,
    _accepting: AbortOnDropHandle<()>,
}

#[allow(deprecated, reason = "the builders pick the only provider that is linked")]
impl Scripted {
    async fn start() -> Self {
        let (cluster, listener) =
            (Cluster::shared(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let url = format!("https://{}/prefix/", listener.local_addr().unwrap());
        let Identity { certificate, key } = cluster.authority.server();
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
        let tls = TlsAcceptor::from(Arc::new(
            ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).unwrap(),
        ));
        let (sender, passed) = mpsc::channel(8);
        let accept = async move {
            while let Ok((stream, _)) = listener.accept().await {
                let Ok(stream) = tls.accept(stream).await else { continue };
                let mut wire = Wire(BufReader::new(stream.into()));
                let head = wire.head().await;
                if head.first().is_some_and(|line| line.contains(" /prefix/x")) {
                    sender.send((head, wire)).await.unwrap();
                }
            }
        };
        let _accepting = AbortOnDropHandle::new(tokio::spawn(accept));
        Self {
            gateway: Gateway::start_kube(cluster, &cluster.kubeconfig_via(&url), &[]).await,
            passed,
            _accepting,
        }
    }

    /// Returns the client's end, what the upstream got, and the upstream's end.
    async fn pass(&mut self, request: &str) -> (Wire, Vec<String>, Wire) {
        let stream = tls_to(Cluster::shared(), self.gateway.kube_port(), "http/1.1").await;
        let mut client = Wire(BufReader::new(stream));
        client.send(request).await;
        let (head, upstream) = soon(self.passed.recv()).await.unwrap();
        (client, head, upstream)
    }
}

#[tokio::test]
async fn a_request_keeps_its_target_loses_its_hop_by_hop_headers_and_streams_both_ways() {
    let mut scripted = Scripted::start().await;
    let headers = "Host: a\nConnection: x-hop, x-forwarded-for\nX-Hop: 1\nX-Kept: 1\nX-Forwarded-For: 192.0.2.1\nKeep-Alive: 5";
    let request = format!(
        "POST /x/../%2F//?a=1;a HTTP/1.1\n{headers}\nTransfer-Encoding: chunked\n\n2\nup\n"
    );
    let (mut client, head, mut upstream) = scripted.pass(&request).await;
    assert_eq!(
        head,
        [
            "POST /prefix/x/../%2F//?a=1;a HTTP/1.1",
            "transfer-encoding: chunked",
            "x-forwarded-for: 127.0.0.1",
            "x-kept: 1"
        ]
    );
    upstream.expect("2\nup\n").await;

    let headers = "Location: /x\nConnection: x-hop\nX-Hop: 1\nWatchgate-Cache: hit\nTransfer-Encoding: chunked";
    upstream.send(&format!("HTTP/1.1 307 Temporary Redirect\n{headers}\n\n4\ndown\n")).await;
    assert_eq!(
        client.head().await,
        [
            "HTTP/1.1 307 Temporary Redirect",
            "location: /x",
            "transfer-encoding: chunked",
            "watchgate-cache: pass"
        ]
    );
    client.expect("4\ndown\n").await;
    client.send("4\nmore\n").await;
    upstream.expect("4\nmore\n").await;
}

#[tokio::test]
async fn a_connection_is_spliced_only_after_a_101() {
    let mut scripted = Scripted::start().await;
    let request = "GET /x/exec HTTP/1.1\nHost: a\nAuthorization: Bearer t\nConnection: Upgrade\nUpgrade: SPDY/3.1\n\n";
    let (mut client, head, mut upstream) = scripted.pass(request).await;
    assert_eq!(
        head[1..],
        [
            "authorization: bearer t",
            "connection: upgrade",
            "upgrade: spdy/3.1",
            "x-forwarded-for: 127.0.0.1"
        ]
    );
    upstream
        .send("HTTP/1.1 101 Switching Protocols\nConnection: Upgrade\nUpgrade: SPDY/3.1\n\nhello")
        .await;
    assert_eq!(
        client.head().await,
        [
            "HTTP/1.1 101 Switching Protocols",
            "connection: upgrade",
            "upgrade: spdy/3.1",
            "watchgate-cache: pass"
        ]
    );
    client.expect("hello").await;
    client.send("stdin").await;
    upstream.expect("stdin").await;
    assert_eq!(scripted.gateway.metric("watchgate_streams", &["rpc=\"RestPass\""]).await, 1.0);
    drop(client);
    assert!(upstream.head().await.is_empty());

    // After a refusal, what follows is a request like any other, and not bytes for that connection.
    let (mut client, _, mut refusing) = scripted.pass(request).await;
    refusing.send("HTTP/1.1 403 Forbidden\nContent-Length: 0\n\n").await;
    assert_eq!(client.head().await[0], "HTTP/1.1 403 Forbidden");
    client.send("GET /x/next HTTP/1.1\nHost: a\n\n").await;
    assert_eq!(
        soon(scripted.passed.recv()).await.unwrap().0,
        ["GET /prefix/x/next HTTP/1.1", "x-forwarded-for: 127.0.0.1"]
    );
    assert!(refusing.head().await.is_empty());
}
