//! Puts objects into the apiserver's lists and watch events, without decoding them.
//!
//! A method returns `None` for an object in another encoding, as an apiserver may ignore a request
//! for protobuf. The numbers are those of Kubernetes' `generated.proto` files.

use http::StatusCode;
use serde_json::{Value, json};

use crate::{
    model::{
        Content, Encoding, INITIAL_EVENTS_END, Object, Resource, ResourceVersion,
        protobuf::{self, ENVELOPE_END, METADATA},
    },
    service::{Format, Reader},
};

/// The field of every list that has its items.
const ITEMS: u32 = 2;

pub(super) struct Encoder {
    pub format: Format,
    /// The kind that the client sees.
    kind: Resource,
    list_kind: String,
    /// How an object of that kind starts in JSON.
    json_type: String,
}

impl Encoder {
    pub fn of(Reader { resource, format, head, .. }: &Reader) -> Self {
        let (kind, list_kind) = match format.content {
            Content::Full => (Resource::clone(resource), head.kind.clone()),
            Content::Metadata => (
                meta_kind("meta.k8s.io", "PartialObjectMetadata"),
                "PartialObjectMetadataList".into(),
            ),
        };
        Self { format: *format, json_type: json_type(&kind.kind, &kind), kind, list_kind }
    }

    /// As a get returns it.
    pub fn object(&self, object: &Object, out: &mut Vec<u8>) -> Option<()> {
        self.with_object(object, |parts| append(parts, out))
    }

    pub fn event(&self, change: &str, object: &Object, out: &mut Vec<u8>) -> Option<()> {
        self.with_object(object, |parts| self.frame(change, parts, out))
    }

    pub fn bookmark(
        &self,
        version: &ResourceVersion,
        ends_initial_events: bool,
        out: &mut Vec<u8>,
    ) {
        let body = match self.format.encoding {
            Encoding::Json => {
                let mut metadata = json!({ "resourceVersion": version.as_str() });
                if ends_initial_events {
                    metadata["annotations"] = json!({ INITIAL_EVENTS_END: "true" });
                }
                format!(r#"{}"metadata":{metadata}}}"#, self.json_type).into_bytes()
            }
            Encoding::Protobuf => {
                let mut metadata = field(6, version.as_str());
                if ends_initial_events {
                    protobuf::write(
                        12,
                        &[field(1, INITIAL_EVENTS_END), field(2, "true")].concat(),
                        &mut metadata,
                    );
                }
                protobuf::wrap(&field(METADATA, metadata), &self.kind)
            }
        };
        self.frame("BOOKMARK", &[&body], out);
    }

    /// The event that has a client list again.
    pub fn expired(&self, version: &ResourceVersion, out: &mut Vec<u8>) {
        let (code, reason, message) =
            (StatusCode::GONE, "Expired", format!("too old resource version: {version}"));
        let body = match self.format.encoding {
            Encoding::Json => status(code, reason, &message).to_string().into_bytes(),
            Encoding::Protobuf => {
                let mut status =
                    [field(METADATA, ""), field(2, "Failure"), field(3, message), field(4, reason)]
                        .concat();
                protobuf::write_number(6, code.as_u16().into(), &mut status);
                protobuf::wrap(&status, &meta_kind("", "Status"))
            }
        };
        self.frame("ERROR", &[&body], out);
    }

    /// Protobuf needs `item_bytes`, the sum of each [`Encoder::item_len`].
    pub fn list_start(&self, version: &ResourceVersion, item_bytes: usize) -> Vec<u8> {
        match self.format.encoding {
            Encoding::Json => {
                let mut metadata = json!({ "resourceVersion": version.as_str() });
                if self.is_custom() {
                    metadata["continue"] = "".into();
                }
                format!(
                    r#"{}"metadata":{metadata},"items":"#,
                    json_type(&self.list_kind, &self.kind)
                )
                .into_bytes()
            }
            Encoding::Protobuf => {
                let metadata = field(
                    METADATA,
                    [field(1, ""), field(2, version.as_str()), field(3, "")].concat(),
                );
                let list = Resource { kind: (&self.list_kind).into(), ..self.kind.clone() };
                [protobuf::envelope_start(&list, metadata.len() + item_bytes), metadata].concat()
            }
        }
    }

    /// In protobuf.
    pub fn item_len(&self, object: &Object) -> usize {
        protobuf::written_len(ITEMS, self.without_type(object).map_or(0, <[u8]>::len))
    }

    pub fn item(&self, object: &Object, is_first: bool, out: &mut Vec<u8>) -> Option<()> {
        if self.format.encoding == Encoding::Protobuf {
            protobuf::write(ITEMS, self.without_type(object)?, out);
            return Some(());
        }
        out.push(if is_first { b'[' } else { b',' });
        if self.is_custom() || self.format.content == Content::Metadata {
            return self.object(object, out);
        }
        append(&[b"{", self.without_type(object)?], out);
        Some(())
    }

    pub fn list_end(&self, is_empty: bool) -> &'static [u8] {
        match (self.format.encoding, is_empty, self.format.content) {
            (Encoding::Protobuf, ..) => ENVELOPE_END,
            (Encoding::Json, false, _) => b"]}\n",
            (Encoding::Json, true, Content::Full) => b"[]}\n",
            (Encoding::Json, true, Content::Metadata) => b"null}\n",
        }
    }

    fn is_custom(&self) -> bool {
        self.format.content == Content::Full && !self.kind.is_built_in()
    }

    fn without_type<'a>(&self, object: &'a Object) -> Option<&'a [u8]> {
        (object.body().encoding() == self.format.encoding).then_some(())?;
        object.body().without_type(self.format.content)
    }

    /// Hands over the object's whole body, in parts, so that it is copied only once.
    fn with_object(&self, object: &Object, take: impl FnOnce(&[&[u8]])) -> Option<()> {
        match (self.format.content, object.body().encoding()) {
            (_, encoding) if encoding != self.format.encoding => return None,
            (Content::Full, _) => take(&[object.body().encoded().bytes()]),
            (Content::Metadata, Encoding::Json) => {
                take(&[self.json_type.as_bytes(), self.without_type(object)?])
            }
            (Content::Metadata, Encoding::Protobuf) => {
                take(&[&protobuf::wrap(self.without_type(object)?, &self.kind)])
            }
        }
        Some(())
    }

    /// A line of JSON, or a `WatchEvent` behind its length.
    fn frame(&self, change: &str, body: &[&[u8]], out: &mut Vec<u8>) {
        if self.format.encoding == Encoding::Json {
            append(&[br#"{"type":""#, change.as_bytes(), br#"","object":"#], out);
            append(body, out);
            return out.extend_from_slice(b"}\n");
        }
        let length = body.iter().map(|part| part.len()).sum();
        let extension = protobuf::written_len(1, length);
        let event = protobuf::written_len(1, change.len()) + protobuf::written_len(2, extension);
        out.extend_from_slice(&(event as u32).to_be_bytes());
        protobuf::write(1, change.as_bytes(), out);
        protobuf::write_head(2, extension, out);
        protobuf::write_head(1, length, out);
        append(body, out);
    }
}

pub(super) fn status(code: StatusCode, reason: &str, message: &str) -> Value {
    json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
        "message": message, "reason": reason, "code": code.as_u16(),
    })
}

/// One that has no URL.
fn meta_kind(group: &str, kind: &str) -> Resource {
    Resource {
        group: group.into(),
        version: "v1".into(),
        kind: kind.into(),
        plural: "".into(),
        namespaced: false,
    }
}

fn json_type(kind: &str, within: &Resource) -> String {
    format!(r#"{{"kind":{},"apiVersion":{},"#, Value::from(kind), Value::from(within.api_version()))
}

fn field(number: u32, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = Vec::new();
    protobuf::write(number, bytes.as_ref(), &mut field);
    field
}

fn append(parts: &[&[u8]], out: &mut Vec<u8>) {
    parts.iter().for_each(|part| out.extend_from_slice(part));
}
