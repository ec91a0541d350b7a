//! Turns a response into a value that two servers can agree on. A watch becomes an array.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::HeaderMap;
use prost::Message;

use super::*;

/// Any of Kubernetes' messages that start with two strings or messages: an envelope, its type, a list,
/// a watch event, or a list's or an object's metadata.
#[derive(Message)]
struct Pair {
    #[prost(bytes = "vec", tag = "1")]
    first: Vec<u8>,
    #[prost(bytes = "vec", repeated, tag = "2")]
    second: Vec<Vec<u8>>,
}

fn pair(bytes: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let Pair { first, second } = Pair::decode(bytes).unwrap();
    (first, second.concat())
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn body(headers: &HeaderMap, mut bytes: &[u8]) -> Value {
    let content_type = headers.get("content-type").map_or("", |value| value.to_str().unwrap());
    if content_type == PROTOBUF && !bytes.is_empty() {
        return object(bytes);
    }
    if content_type.starts_with(PROTOBUF) {
        let mut events = Vec::new();
        while let Some((length, rest)) = bytes.split_first_chunk() {
            let frame;
            (frame, bytes) = rest.split_at(u32::from_be_bytes(*length) as usize);
            let (change, extension) = pair(frame);
            events.push(json!({ "type": text(&change), "object": object(&pair(&extension).0) }));
        }
        return events.into();
    }
    let values = serde_json::Deserializer::from_slice(bytes).into_iter();
    match values.collect::<Result<Vec<Value>, _>>() {
        Ok(mut values) if values.len() == 1 && values[0].get("object").is_none() => {
            values.remove(0)
        }
        Ok(events) => events.into(),
        Err(_) => text(bytes).into(),
    }
}

/// Objects stay bytes, but for what marks a bookmark.
fn object(body: &[u8]) -> Value {
    let (type_meta, message) = pair(body.strip_prefix(b"k8s\0").unwrap());
    let (api_version, kind) = pair(&type_meta);
    let mut value = json!({ "apiVersion": text(&api_version), "kind": text(&kind) });
    if kind.ends_with(b"List") {
        let Pair { first: metadata, second: items } = Pair::decode(&*message).unwrap();
        value["metadata"] = json!({ "resourceVersion": text(&pair(&metadata).1) });
        value["items"] = items.iter().map(|item| STANDARD.encode(item)).collect();
    } else if kind == b"Status" {
        value["message"] = text(&message).into();
    } else {
        value["bytes"] = STANDARD.encode(body).into();
        if text(&message).contains("k8s.io/initial-events-end") {
            value["metadata"]["annotations"] = json!({ "k8s.io/initial-events-end": "true" });
        }
    }
    value
}
