//! gRPC by hand over HTTP/2, for what a stock client cannot be made to send.

use std::{convert::Infallible, io::Write};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use futures::channel::mpsc;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    client::conn::http2,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

pub const WATCH: &str = "watchgate.v1.WatchService/Watch";
pub const GET: &str = "watchgate.v1.WatchService/Get";
pub const LIST: &str = "watchgate.v1.WatchService/List";
pub const TRACK: &str = "watchgate.v1.WatchService/Track";
pub const REPLACE_WATCHES: &str = "watchgate.v1.WatchService/ReplaceWatches";
pub const GET_STATUS: &str = "watchgate.v1.AdminService/GetStatus";
pub const LIST_REFERENCES: &str = "watchgate.v1.AdminService/ListReferences";
pub const HEALTH: &str = "grpc.health.v1.Health/Check";

type Chunk = Result<Frame<Bytes>, Infallible>;
/// The request stays unfinished until this is dropped.
pub type Sender = mpsc::UnboundedSender<Chunk>;

pub struct Connection {
    requests: http2::SendRequest<StreamBody<mpsc::UnboundedReceiver<Chunk>>>,
    _task: AbortOnDropHandle<hyper::Result<()>>,
}

pub struct Reply {
    pub http_status: u16,
    /// With the trailers.
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Connection {
    /// Each stream's window is 64 KiB.
    pub async fn to(gateway: &Gateway) -> Self {
        let socket = TokioIo::new(TcpStream::connect(&gateway.address).await.unwrap());
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(64 << 10).initial_connection_window_size(1 << 30);
        let (requests, connection) = builder.handshake(socket).await.unwrap();
        Self { requests, _task: AbortOnDropHandle::new(tokio::spawn(connection)) }
    }

    /// The header `:method` sets the method.
    pub fn start(
        &self,
        path: &str,
        headers: &[(&'static str, &str)],
        body: Bytes,
    ) -> (Sender, impl Future<Output = Response<Incoming>> + use<>) {
        let (sender, chunks) = mpsc::unbounded();
        sender.unbounded_send(Ok(Frame::data(body))).unwrap();
        let request = Request::post(format!("http://localhost/{path}"));
        let mut request = request.body(StreamBody::new(chunks)).unwrap();
        for &(name, value) in [("content-type", "application/grpc")].iter().chain(headers) {
            match name {
                ":method" => *request.method_mut() = value.parse().unwrap(),
                _ => drop(request.headers_mut().insert(name, value.parse().unwrap())),
            }
        }
        let response = self.requests.clone().send_request(request);
        (sender, async { soon(response).await.unwrap() })
    }

    /// Sends a whole request, and returns at the response's headers.
    pub async fn open(
        &self,
        path: &str,
        headers: &[(&'static str, &str)],
        body: Bytes,
    ) -> Response<Incoming> {
        let (sender, response) = self.start(path, headers, body);
        drop(sender);
        response.await
    }

    pub async fn call(&self, path: &str, headers: &[(&'static str, &str)], body: Bytes) -> Reply {
        read(self.open(path, headers, body).await).await.unwrap()
    }
}

/// An error is a reset.
pub async fn read(response: Response<Incoming>) -> hyper::Result<Reply> {
    let (mut head, body) = response.into_parts();
    let body = soon(body.collect()).await?;
    head.headers.extend(body.trailers().cloned().unwrap_or_default());
    Ok(Reply { http_status: head.status.as_u16(), headers: head.headers, body: body.to_bytes() })
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn status(&self) -> tonic::Status {
        tonic::Status::from_header_map(&self.headers).unwrap()
    }

    #[track_caller]
    pub fn assert_over(&self, limit: &str) {
        let status = self.status();
        assert_eq!(reason(&status), "ResourceExhausted LIMIT_EXCEEDED", "{status:?}");
        assert!(status.message().contains(limit), "{status:?}");
    }
}

pub fn prefix(is_compressed: bool, len: usize) -> Vec<u8> {
    [is_compressed.into()].into_iter().chain((len as u32).to_be_bytes()).collect()
}

pub fn framed(message: &[u8]) -> Bytes {
    [&prefix(false, message.len()), message].concat().into()
}

pub fn gzipped(message: &[u8]) -> Bytes {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(message).unwrap();
    let compressed = encoder.finish().unwrap();
    [prefix(true, compressed.len()), compressed].concat().into()
}

/// A string or a nested message, with its field number.
pub fn field(number: u32, content: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &content.to_vec(), &mut encoded);
    encoded
}
