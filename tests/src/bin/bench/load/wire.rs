//! Reads of both servers' messages just what shows that an event arrived, and skips the bodies.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prost::Message;

use super::{Server, connection::Connection};

/// An object in Kubernetes' protobuf starts with this.
pub const MAGIC: &[u8] = b"k8s\0";

pub enum Event {
    /// With the length of the object's encoding, and from the gateway its fingerprint.
    Added(usize, u64),
    /// With the number of objects.
    Kept(usize),
    /// With the object's resourceVersion.
    Modified(u64),
    Synced,
}

/// Splits a stream into messages. Both servers put a length in front, and gRPC a flag before that.
pub struct Messages {
    body: Incoming,
    buffer: BytesMut,
    head: usize,
    /// How many bytes have been read.
    pub received: usize,
    _connection: Connection,
}

impl Messages {
    pub fn new(server: Server, body: Incoming, connection: Connection) -> Self {
        let head = if server == Server::Apiserver { 4 } else { 5 };
        Self { body, buffer: BytesMut::new(), head, received: 0, _connection: connection }
    }

    /// No stream is asked to end, so its end is an error.
    pub async fn next(&mut self) -> Result<Bytes> {
        loop {
            let length = self.buffer.get(self.head - 4..self.head).map(|mut head| head.get_u32());
            if let Some(end) = length.map(|length| self.head + length as usize)
                && end <= self.buffer.len()
            {
                self.received += end;
                return Ok(self.buffer.split_to(end).freeze().slice(self.head..));
            }
            match self.body.frame().await.context("the stream ended")??.into_data() {
                Ok(data) => self.buffer.extend_from_slice(&data),
                Err(trailers) => bail!("the stream ended with {:?}", trailers.trailers_ref()),
            }
        }
    }
}

/// Appends a gRPC message.
pub fn frame(message: &impl Message, into: &mut Vec<u8>) {
    into.push(0);
    into.extend((message.encoded_len() as u32).to_be_bytes());
    into.extend(message.encode_to_vec());
}

pub fn events(server: Server, message: Bytes, mut visit: impl FnMut(Event)) -> Result<()> {
    if server == Server::Apiserver {
        let WatchEvent { r#type, object } = WatchEvent::decode(message)?;
        let object = object.unwrap_or_default().raw;
        match &r#type[..] {
            b"ADDED" => visit(Event::Added(object.len(), 0)),
            b"BOOKMARK" => visit(Event::Synced),
            b"MODIFIED" => visit(Event::Modified(version_of(object)?)),
            b"ERROR" => bail!("the apiserver ended the watch: {object:?}"),
            _ => {}
        }
        return Ok(());
    }
    for event in WatchResponse::decode(message)?.events {
        match event {
            GatewayEvent { added: Some(object), .. } => {
                visit(Event::Added(object.json.len() + object.protobuf.len(), object.fingerprint));
            }
            GatewayEvent { kept: Some(kept), .. } => visit(Event::Kept(kept.fingerprints.len())),
            GatewayEvent { modified: Some(object), .. } => {
                visit(Event::Modified(number(&object.resource_version)?));
            }
            GatewayEvent { synced: Some(_), .. } => visit(Event::Synced),
            _ => {}
        }
    }
    Ok(())
}

/// The resourceVersion of an object in Kubernetes' protobuf.
pub fn version_of(object: Bytes) -> Result<u64> {
    number(&Object::decode(unwrap(object)?)?.metadata.unwrap_or_default().resource_version)
}

/// The number of items of a list in Kubernetes' protobuf.
pub fn length_of(list: Bytes) -> Result<usize> {
    Ok(List::decode(unwrap(list)?)?.items.len())
}

fn unwrap(mut encoded: Bytes) -> Result<Bytes> {
    ensure!(encoded.starts_with(MAGIC), "the apiserver did not answer in protobuf");
    encoded.advance(MAGIC.len());
    Ok(Envelope::decode(encoded)?.raw)
}

fn number(digits: &[u8]) -> Result<u64> {
    Ok(str::from_utf8(digits)?.parse()?)
}

#[derive(Message)]
struct WatchEvent {
    #[prost(bytes = "bytes", tag = "1")]
    r#type: Bytes,
    #[prost(message, optional, tag = "2")]
    object: Option<RawExtension>,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "bytes", tag = "1")]
    raw: Bytes,
}

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    raw: Bytes,
}

#[derive(Message)]
struct List {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    items: Vec<Bytes>,
}

#[derive(Message)]
struct Object {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Metadata {
    #[prost(bytes = "bytes", tag = "6")]
    resource_version: Bytes,
}

#[derive(Message)]
struct WatchResponse {
    #[prost(message, repeated, tag = "1")]
    events: Vec<GatewayEvent>,
}

#[derive(Message)]
struct GatewayEvent {
    #[prost(bytes = "bytes", optional, tag = "2")]
    synced: Option<Bytes>,
    #[prost(message, optional, tag = "3")]
    added: Option<KubeObject>,
    #[prost(message, optional, tag = "4")]
    modified: Option<KubeObject>,
    #[prost(message, optional, tag = "8")]
    kept: Option<watchgate_proto::v1::Kept>,
}

#[derive(Message)]
struct KubeObject {
    #[prost(bytes = "bytes", tag = "4")]
    resource_version: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    json: Bytes,
    #[prost(bytes = "bytes", tag = "6")]
    protobuf: Bytes,
    #[prost(fixed64, tag = "7")]
    fingerprint: u64,
}
