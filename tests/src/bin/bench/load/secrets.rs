//! Large Secrets of random bytes, which no compression shrinks.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, header};
use prost::Message;
use watchgate_proto::v1 as pb;

use super::{
    Endpoint, Server,
    wire::{self, Messages},
};

pub const BYTES: usize = 100 << 10;
const PATH: &str = "/api/v1/namespaces/default/secrets";
const LABEL: (&str, &str) = ("app", "web");

pub fn name(number: usize) -> String {
    format!("secret-{number:06}")
}

pub fn by_name(number: usize) -> pb::Query {
    pb::Query { name: name(number), ..query() }
}

/// It selects all of them.
pub fn by_label() -> pb::Query {
    pb::Query { label_selector: format!("{}={}", LABEL.0, LABEL.1), ..query() }
}

fn query() -> pb::Query {
    let (api_version, kind, namespace) = ("v1".into(), "Secret".into(), "default".into());
    pb::Query { api_version, kind, namespace, ..Default::default() }
}

/// Returns once the apiserver's cache has them.
pub async fn create(apiserver: &Endpoint, numbers: Range<usize>) -> Result<()> {
    let connection = apiserver.connect().await?;
    let mut content = vec![0; BYTES];
    fastrand::fill(&mut content);
    let create = async |number| {
        let request = connection.protobuf(Method::POST, PATH);
        let request = request.header(header::CONTENT_TYPE, "application/vnd.kubernetes.protobuf");
        wire::version_of(connection.fetch(request, encode(number, &content)).await?)
    };
    let versions = stream::iter(numbers).map(create).buffer_unordered(16);
    let versions: Vec<u64> = versions.try_collect().await.context("creating Secrets")?;
    let newest = versions.into_iter().max().unwrap_or_default();
    apiserver.get(&format!("{PATH}/{}?resourceVersion={newest}", name(0))).await.map(drop)
}

/// Gets one from the gateway, and makes sure that it is whole.
pub async fn read(gateway: &Endpoint, number: usize) -> Result<()> {
    let (connection, mut request) = (gateway.connect().await?, Vec::new());
    wire::frame(
        &pb::GetRequest { query: Some(by_name(number)), ..Default::default() },
        &mut request,
    );
    let body = connection.call("Get", request).await?;
    let response = Messages::new(Server::Gateway, body, connection).next().await?;
    let object = pb::GetResponse::decode(response)?.object.unwrap_or_default();
    ensure!(object.json.len() > BYTES, "{} came without its data", name(number));
    Ok(())
}

/// In Kubernetes' protobuf, which the apiserver takes in much faster than base64 in JSON.
fn encode(number: usize, content: &[u8]) -> Vec<u8> {
    let entry = |key: &str, value: &[u8]| Entry { key: key.into(), value: value.into() };
    let metadata = Metadata { name: name(number), label: Some(entry(LABEL.0, LABEL.1.as_bytes())) };
    let secret = Secret { metadata: Some(metadata), data: Some(entry("content", content)) };
    let type_meta = TypeMeta { api_version: "v1".into(), kind: "Secret".into() };
    let envelope = Envelope { type_meta: Some(type_meta), raw: secret.encode_to_vec() };
    [wire::MAGIC, &envelope.encode_to_vec()].concat()
}

#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = "1")]
    type_meta: Option<TypeMeta>,
    #[prost(bytes = "vec", tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = "1")]
    api_version: String,
    #[prost(string, tag = "2")]
    kind: String,
}

#[derive(Message)]
struct Secret {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(message, optional, tag = "2")]
    data: Option<Entry>,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "11")]
    label: Option<Entry>,
}

/// One entry of a map.
#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}
