//! How lists and watches ask for whole objects, or only for their metadata. An aggregated server that
//! cannot send only metadata sends whole objects, which are cut down.

use super::api::Failure;
use crate::model::{Content, Object, Resource};

impl Content {
    pub(super) fn accept_for_list(self) -> &'static str {
        match self {
            Self::Full => "application/json",
            Self::Metadata => {
                "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
            }
        }
    }

    pub(super) fn accept_for_watch(self) -> &'static str {
        match self {
            Self::Full => "application/json",
            Self::Metadata => {
                "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
            }
        }
    }

    pub(super) fn parse(self, text: &str, resource: &Resource) -> Result<Object, Failure> {
        let parsed = match self {
            Self::Full => Object::parse(text, resource),
            Self::Metadata => Object::parse_metadata(text, resource),
        };
        parsed.map_err(Failure::Malformed)
    }
}
