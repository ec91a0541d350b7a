//! The limit: a bare server with the gateway's TLS and HTTP/2 libraries, which only writes prepared
//! frames. It has no cache, selectors, cursors or quotas, so no gateway on this stack can cost less.
//!
//! It gets its frames by passing its first call to a real gateway. Every later call is sent that
//! call's snapshot, and then whatever the gateway sends from then on.

use std::{convert::Infallible, fs, process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::{Body, Frame, Incoming},
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
    process::{Child, Command},
    sync::{OnceCell, broadcast},
    time::{Instant, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use watchgate_tests::command;

use crate::{
    load::{
        Endpoint, Server, Subscribers, Subscription,
        wire::{self, Event, Messages},
    },
    testbed::{Keys, Testbed},
};

/// As long as the gateway gathers changes for 1,000 subscribers.
const PACE: Duration = Duration::from_millis(90);
const MAX_UNSENT: usize = 1024;

/// A child process, so that its CPU is its own. It ends when this is dropped.
pub struct Limit {
    pub endpoint: Endpoint,
    pub pid: u32,
    _child: Child,
}

impl Limit {
    /// Returns once it has the frames of this subscription.
    pub async fn start(
        testbed: &Testbed,
        gateway: &Endpoint,
        keys: &Keys,
        subscription: &Subscription,
    ) -> Result<Self> {
        let (authority, port) = (testbed.cluster.scratch.path("ca.crt"), gateway.port.to_string());
        let mut program = Command::from(command(std::env::current_exe()?));
        program.args(["--limit", &authority, &keys.certificate, &keys.key, &port]);
        let mut child =
            program.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        let port = lines.next_line().await?.context("the bare server did not start")?.parse()?;
        let endpoint = Endpoint { server: Server::Limit, ..gateway.gateway_at(port) };
        Subscribers::connect(&endpoint, std::slice::from_ref(subscription)).await?;
        Ok(Self { endpoint, pid: child.id().context("no id")?, _child: child })
    }
}

struct Frames {
    gateway: Endpoint,
    snapshot: OnceCell<Arc<[Bytes]>>,
    changes: broadcast::Sender<Bytes>,
}

/// Takes `CA_FILE CERTIFICATE KEY GATEWAY_PORT`, and prints its own port.
pub async fn serve(arguments: &[String]) -> Result<()> {
    let [authority, certificate, key, port] = arguments else { bail!("it takes four arguments") };
    let gateway = Endpoint::new(Server::Gateway, &fs::read(authority)?, port.parse()?)?;
    // With more than one, rustls would not take the client's choice.
    let mut provider = CryptoProvider::clone(gateway.tls.config().crypto_provider());
    provider.kx_groups.truncate(1);
    let builder = ServerConfig::builder_with_provider(provider.into());
    let mut config =
        builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(
            vec![CertificateDer::from_pem_file(certificate)?],
            PrivateKeyDer::from_pem_file(key)?,
        )?;
    config.alpn_protocols = vec![b"h2".into()];
    let (tls, listener) =
        (TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await?);
    let changes = broadcast::Sender::new(MAX_UNSENT);
    let frames = Arc::new(Frames { gateway, snapshot: OnceCell::new(), changes });
    println!("{}", listener.local_addr()?.port());
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let (handshake, frames) = (tls.accept(stream), frames.clone());
        tokio::spawn(async move {
            let service = service_fn(|request| answer(frames.clone(), request));
            let stream = TokioIo::new(handshake.await?);
            anyhow::Ok(
                http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await?,
            )
        });
    }
}

async fn answer(
    frames: Arc<Frames>,
    request: Request<Incoming>,
) -> Result<Response<impl Body<Data = Bytes, Error = Infallible>>> {
    let request = request.into_body().collect().await?.to_bytes();
    let snapshot = frames.snapshot.get_or_try_init(|| record(&frames, request)).await?.clone();
    let snapshot = stream::iter((0..snapshot.len()).map(move |index| snapshot[index].clone()));
    let changes = stream::unfold(frames.changes.subscribe(), |mut changes| async {
        Some((changes.recv().await.ok()?, changes))
    });
    Ok(Response::new(StreamBody::new(snapshot.chain(changes).map(|it| Ok(Frame::data(it))))))
}

/// Returns the snapshot, and goes on to pass the changes along.
async fn record(frames: &Frames, request: Bytes) -> Result<Arc<[Bytes]>> {
    let connection = frames.gateway.connect().await?;
    let body = connection.call("Watch", request.into()).await?;
    let mut messages = Messages::new(Server::Gateway, body, connection);
    let (mut snapshot, mut is_synced) = (Vec::new(), false);
    while !is_synced {
        let message = messages.next().await?;
        snapshot.push(framed(&message).into());
        wire::events(Server::Gateway, message, |event| {
            is_synced |= matches!(event, Event::Synced)
        })?;
    }
    tokio::spawn(pass_along(messages, frames.changes.clone()));
    Ok(snapshot.into())
}

async fn pass_along(mut messages: Messages, changes: broadcast::Sender<Bytes>) -> Result<()> {
    let mut not_before = Instant::now();
    loop {
        let mut gathered = framed(&messages.next().await?);
        while Instant::now() < not_before
            && let Ok(message) = timeout_at(not_before, messages.next()).await
        {
            gathered.extend(framed(&message?));
        }
        not_before = Instant::now() + PACE;
        changes.send(gathered.into()).ok();
    }
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}
