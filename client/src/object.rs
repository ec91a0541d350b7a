//! The forms that objects can be asked for in: typed, dynamic and raw.

use std::{fmt, sync::Arc};

use kube::{Resource, core::ApiResource};
use serde::de::DeserializeOwned;
use watchgate_proto::v1 as pb;

use crate::{Error, Reason};

/// An object as the gateway sent it, not parsed. Cheap to clone.
#[derive(Clone)]
pub struct RawObject(pub(crate) Arc<pb::KubeObject>);

impl RawObject {
    /// Empty on a cluster-scoped kind.
    pub fn namespace(&self) -> &str {
        &self.0.namespace
    }

    /// The object's `metadata.name`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The object's `metadata.uid`.
    pub fn uid(&self) -> &str {
        &self.0.uid
    }

    /// The object's `metadata.resourceVersion`.
    pub fn resource_version(&self) -> &str {
        &self.0.resource_version
    }

    /// The whole object, with `apiVersion` and `kind`.
    pub fn json(&self) -> &str {
        &self.0.json
    }

    /// Parses the object. The error names it.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_str(self.json()).map_err(|error| {
            let target = std::any::type_name::<T>();
            Error::new(
                Reason::Undecodable,
                format!("{self:?} does not decode as {target}: {error}"),
            )
        })
    }

    /// Takes the fragments that came ahead of the object, if any did.
    pub(crate) fn joined(mut object: pb::KubeObject, fragments: &mut String) -> Self {
        if !fragments.is_empty() {
            object.json = std::mem::take(fragments);
        }
        object.into()
    }

    pub(crate) fn key(&self) -> String {
        [self.namespace(), "/", self.name()].concat()
    }
}

impl From<pb::KubeObject> for RawObject {
    fn from(object: pb::KubeObject) -> Self {
        Self(Arc::new(object))
    }
}

/// Leaves the fingerprint out, as a deletion has none.
impl PartialEq for RawObject {
    fn eq(&self, other: &Self) -> bool {
        let parts = [Self::namespace, Self::name, Self::uid, Self::resource_version, Self::json];
        parts.iter().all(|part| part(self) == part(other))
    }
}

/// Leaves the body out, so that a Secret cannot reach a log.
impl fmt::Debug for RawObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key();
        write!(f, "{}@{}", key.trim_start_matches('/').escape_debug(), self.resource_version())
    }
}

/// A type that objects can be asked for in: any kube [`Resource`], `DynamicObject` included, or
/// [`RawObject`].
pub trait Object: Sized + Send + 'static {
    /// The `apiVersion` and `kind` to use when a query names none.
    fn kind() -> Option<(String, String)>;

    /// Converts one object.
    fn from_raw(raw: &RawObject) -> Result<Self, Error>;
}

impl Object for RawObject {
    fn kind() -> Option<(String, String)> {
        None
    }

    fn from_raw(raw: &RawObject) -> Result<Self, Error> {
        Ok(raw.clone())
    }
}

impl<K> Object for K
where
    K: Resource<DynamicType: KindOf<K>> + DeserializeOwned + Send + 'static,
{
    fn kind() -> Option<(String, String)> {
        K::DynamicType::kind()
    }

    fn from_raw(raw: &RawObject) -> Result<Self, Error> {
        raw.decode()
    }
}

/// An object, or the error that names it if it does not fit `K`. A list of these does not fail for
/// one bad object.
#[derive(Clone, Debug, PartialEq)]
pub struct Decoded<K>(pub Result<K, Error>);

impl<K: Object> Object for Decoded<K> {
    fn kind() -> Option<(String, String)> {
        K::kind()
    }

    fn from_raw(raw: &RawObject) -> Result<Self, Error> {
        Ok(Self(K::from_raw(raw)))
    }
}

/// Tells typed resources, which know their kind, from dynamic ones, whose query must name it.
pub trait KindOf<K> {
    /// The `apiVersion` and `kind` of `K`, if the type alone says.
    fn kind() -> Option<(String, String)>;
}

impl<K: Resource<DynamicType = ()>> KindOf<K> for () {
    fn kind() -> Option<(String, String)> {
        Some((K::api_version(&()).into(), K::kind(&()).into()))
    }
}

impl<K> KindOf<K> for ApiResource {
    fn kind() -> Option<(String, String)> {
        None
    }
}
