//! Kubernetes objects, their versions and their kinds. Only this module reads inside a body.

mod body;
mod digest;
mod document;
mod field_mask;
mod json;
mod metadata;
pub(crate) mod names;
mod object;
pub(crate) mod protobuf;
mod resource;
mod resource_version;
mod rest_mapper;
#[cfg(test)]
pub(crate) mod testing;

/// The annotation of the bookmark that follows the objects of a watch-list.
pub(crate) const INITIAL_EVENTS_END: &str = "k8s.io/initial-events-end";

pub(crate) use body::{Body, Content, Encoded, Encoding, Field, View};
pub(crate) use digest::Digest;
pub(crate) use document::Document;
pub(crate) use field_mask::{FieldMask, Step};
pub(crate) use json::describe_error;
pub(crate) use object::{Key, Object};
pub(crate) use resource::{Resource, ResourceRef};
pub(crate) use resource_version::ResourceVersion;
pub(crate) use rest_mapper::{ApiResource, RestMapper};
