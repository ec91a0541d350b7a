//! How lists and watches ask for whole objects or their metadata, in JSON or in protobuf. A server
//! that lacks either answers with whole objects in JSON.

use http::{HeaderMap, header::CONTENT_TYPE};

use super::api::Failure;
use crate::model::{Content, Encoded, Encoding, Object, Resource};

const JSON: &str = Encoding::Json.media_type();
const PROTOBUF: &str = Encoding::Protobuf.media_type();

impl Encoding {
    pub(super) fn of_response(headers: &HeaderMap) -> Self {
        let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        if content_type.starts_with(PROTOBUF.as_bytes()) { Self::Protobuf } else { Self::Json }
    }
}

impl Content {
    pub(super) fn accept_for_list(self, encoding: Encoding) -> String {
        self.accept(encoding, "PartialObjectMetadataList")
    }

    pub(super) fn accept_for_watch(self, encoding: Encoding) -> String {
        self.accept(encoding, "PartialObjectMetadata")
    }

    fn accept(self, encoding: Encoding, partial: &str) -> String {
        let media_type = encoding.media_type();
        match (self, encoding) {
            (Self::Full, Encoding::Json) => JSON.into(),
            (Self::Full, Encoding::Protobuf) => format!("{PROTOBUF},{JSON}"),
            (Self::Metadata, _) => format!("{media_type};as={partial};g=meta.k8s.io;v=v1,{JSON}"),
        }
    }

    /// A protobuf item is a bare message.
    pub(super) fn parse(self, item: Encoded<'_>, resource: &Resource) -> Result<Object, Failure> {
        let parsed = match (item, self) {
            (Encoded::Json(text), Self::Full) => Object::parse(text, resource),
            (Encoded::Json(text), Self::Metadata) => Object::parse_metadata(text, resource),
            (Encoded::Protobuf(message), _) => Object::parse_protobuf(message, resource),
        };
        parsed.map_err(Failure::Malformed)
    }
}
