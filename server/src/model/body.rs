//! An object's content, kept as the apiserver encoded it. Parts are read or copied out as text, so
//! numbers and strings never change on the way through.

use std::ops::Range;

use serde::Deserialize;
use serde_json::value::RawValue;
use smol_str::{SmolStr, ToSmolStr};

use super::{
    Digest, FieldMask, ResourceVersion,
    json::{self, retain_members},
    protobuf,
};

/// The members that an object with only its metadata has.
pub(super) const METADATA_MEMBERS: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// Filters and projections need JSON. A query that has one is never served from protobuf.
pub(crate) enum Body {
    Json {
        text: Box<str>,
        /// Where the resourceVersion is, quotes included. Empty if it has none.
        version_span: Range<usize>,
    },
    /// With its envelope.
    Protobuf(Box<[u8]>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Encoding {
    #[default]
    Json,
    Protobuf,
}

impl Encoding {
    pub const fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/vnd.kubernetes.protobuf",
        }
    }
}

/// An object on its way from the apiserver, or to a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoded<'a> {
    Json(&'a str),
    Protobuf(&'a [u8]),
}

impl<'a> Encoded<'a> {
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Json(text) => text.as_bytes(),
            Self::Protobuf(bytes) => bytes,
        }
    }
}

/// Whether an informer holds whole objects, or only their metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Content {
    Full,
    Metadata,
}

/// A standard part of a body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum View {
    #[default]
    Full,
    NoManagedFields,
    Metadata,
    /// The same part, but a change of the version alone counts as a change.
    PartialObjectMetadata,
}

impl View {
    /// Whether two states that differ only in their version count as the same.
    pub fn ignores_version(self) -> bool {
        self != Self::PartialObjectMetadata
    }
}

/// How the value of a selectable field is read from an object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Field {
    Name,
    Namespace,
    /// The scalar at a dotted path, or `absent`.
    Path {
        path: SmolStr,
        absent: &'static str,
        /// The same path in protobuf. Empty if it is not known.
        numbers: &'static [u32],
    },
    /// The first of two paths that is not empty.
    Either(&'static str, &'static str),
    /// The apiserver accepts the field, but never gives it a value.
    Blank,
}

impl Field {
    /// Where the value is, if it is in one place.
    pub fn path(&self) -> Option<&str> {
        match self {
            Self::Name => Some("metadata.name"),
            Self::Namespace => Some("metadata.namespace"),
            Self::Path { path, .. } => Some(path),
            Self::Either(..) | Self::Blank => None,
        }
    }

    pub fn is_metadata(&self) -> bool {
        matches!(self, Self::Name | Self::Namespace)
    }

    pub fn is_readable_in_protobuf(&self) -> bool {
        !matches!(self, Self::Either(..) | Self::Path { numbers: [], .. })
    }
}

impl Body {
    pub(super) fn new(json: String, version_span: Range<usize>) -> Self {
        let version_span = if version_span.is_empty() { 0..0 } else { version_span };
        Self::Json { text: json.into(), version_span }
    }

    /// What to send to a client.
    pub fn encoded(&self) -> Encoded<'_> {
        match self {
            Self::Json { text, .. } => Encoded::Json(text),
            Self::Protobuf(bytes) => Encoded::Protobuf(bytes),
        }
    }

    pub fn encoding(&self) -> Encoding {
        if let Self::Json { .. } = self { Encoding::Json } else { Encoding::Protobuf }
    }

    /// Empty for protobuf.
    pub fn json(&self) -> &str {
        if let Self::Json { text, .. } = self { text } else { "" }
    }

    /// All that follows the kind and the apiVersion, which a built-in list's items lack. Of protobuf
    /// it can keep just the metadata. `None` for JSON that starts otherwise, as a custom resource does.
    pub fn without_type(&self, content: Content) -> Option<&[u8]> {
        match (self, content) {
            (Self::Json { text, .. }, _) => {
                let (_, rest) = text.strip_prefix(r#"{"kind":""#)?.split_once('"')?;
                let (_, rest) = rest.strip_prefix(r#","apiVersion":""#)?.split_once('"')?;
                Some(rest.strip_prefix(',')?.as_bytes())
            }
            (Self::Protobuf(body), Content::Full) => Some(protobuf::unwrap(body)),
            (Self::Protobuf(body), Content::Metadata) => {
                let message = protobuf::unwrap(body);
                let mut fields = protobuf::fields(message).flatten();
                message.get(fields.find(|field| field.number == protobuf::METADATA)?.whole)
            }
        }
    }

    pub(super) fn field(&self, field: &Field) -> SmolStr {
        let at = |path| json::scalar_at(self.json(), path).filter(|value| !value.is_empty());
        let value = match (self, field) {
            (Self::Protobuf(body), Field::Path { absent, numbers, .. }) => {
                let message = protobuf::unwrap(body);
                return match (*absent, protobuf::number_at(message, numbers).unwrap_or(0)) {
                    ("false", number) => (number != 0).to_smolstr(),
                    ("0", number) => number.to_smolstr(),
                    _ => protobuf::text_at(message, numbers).into(),
                };
            }
            (_, Field::Path { path, absent, .. }) => at(path).or(Some((*absent).into())),
            (_, Field::Either(first, second)) => at(first).or_else(|| at(second)),
            (_, other) => other.path().and_then(at),
        };
        value.unwrap_or_default().into()
    }

    pub(super) fn with_version(&self, version: &ResourceVersion) -> Self {
        let quoted = match self {
            Self::Protobuf(body) => {
                let path = [&[protobuf::RAW][..], &protobuf::RESOURCE_VERSION].concat();
                let unknown = body.strip_prefix(protobuf::MAGIC).unwrap_or_default();
                let unknown = protobuf::replace(unknown, &path, version.as_str().as_bytes());
                return Self::Protobuf([protobuf::MAGIC, &unknown].concat().into());
            }
            Self::Json { version_span, .. } if version_span.is_empty() => String::new(),
            Self::Json { .. } => json::quote(version.as_str()),
        };
        let (before, after) = self.around_version();
        Self::new([before, &quoted, after].concat(), before.len()..before.len() + quoted.len())
    }

    pub(super) fn digest_without_version(&self) -> Digest {
        let (before, after) = self.around_version();
        Digest::of([before, after].concat())
    }

    fn around_version(&self) -> (&str, &str) {
        let Self::Json { text, version_span } = self else { return ("", "") };
        (&text[..version_span.start], &text[version_span.end..])
    }

    /// The same for a whole object as for its `PartialObjectMetadata`, within one encoding.
    pub(super) fn metadata_digest(&self) -> Digest {
        match self {
            Self::Json { text, .. } => {
                Digest::of(super::metadata::canonical(text).unwrap_or_default())
            }
            Self::Protobuf(body) => {
                Digest::of(protobuf::bytes_at(protobuf::unwrap(body), &[protobuf::METADATA]))
            }
        }
    }

    /// Only the kind and the metadata, as [`Object::parse_metadata`](super::Object::parse_metadata)
    /// writes them.
    pub(super) fn metadata_only(&self, canonical_metadata: &str) -> Self {
        let [kind, api_version] = ["kind", "apiVersion"]
            .map(|name| json::quote(&json::scalar_at(self.json(), name).unwrap_or_default()));
        let json = format!(
            r#"{{"kind":{kind},"apiVersion":{api_version},"metadata":{canonical_metadata}}}"#
        );
        let version_span = find_version(&json).unwrap_or_default();
        Self::new(json, version_span)
    }

    /// The view, cut down to the mask if there is one.
    pub(super) fn project(&self, view: View, mask: Option<&FieldMask>) -> Self {
        let viewed = match view {
            View::Full => None,
            View::Metadata | View::PartialObjectMetadata => {
                retain_members(self.json(), |name, value| {
                    METADATA_MEMBERS.contains(&name).then(|| value.into())
                })
            }
            View::NoManagedFields => retain_members(self.json(), |name, value| match name {
                "metadata" => retain_members(value, |name, value| {
                    (name != "managedFields").then(|| value.into())
                }),
                _ => Some(value.into()),
            }),
        };
        let json = match mask {
            Some(mask) => mask.apply(viewed.as_deref().unwrap_or(self.json())),
            None => viewed.unwrap_or_else(|| self.json().into()),
        };
        let version_span = find_version(&json).unwrap_or_default();
        Self::new(json, version_span)
    }
}

fn find_version(text: &str) -> Option<Range<usize>> {
    #[derive(Deserialize)]
    struct Versioned<'a> {
        #[serde(borrow)]
        metadata: Metadata<'a>,
    }
    #[derive(Deserialize)]
    struct Metadata<'a> {
        #[serde(borrow, rename = "resourceVersion")]
        version: &'a RawValue,
    }
    let Versioned { metadata } = serde_json::from_str(text).ok()?;
    Some(json::span(text, metadata.version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_strings_keep_their_text_and_fields_stay_within_the_view() {
        let json = r#"{"kind":"K","metadata":{"name":"a","managedFields":[1]},"n":[1.10,1e400,9007199254740993],"s":"\u003c"}"#;
        let project = |view, paths: &[&str]| {
            let mut mask = FieldMask::identity();
            paths.iter().for_each(|path| mask.insert_dotted(path));
            let body = Body::new(json.into(), 0..0);
            body.project(view, (!paths.is_empty()).then_some(&mask)).json().to_owned()
        };
        let unmanaged = json.replace(r#","managedFields":[1]"#, "");
        assert_eq!(*project(View::Full, &["n", "s"]), unmanaged);
        assert_eq!(*project(View::NoManagedFields, &[]), unmanaged);
        assert_eq!(
            &*project(View::Metadata, &[]),
            r#"{"kind":"K","metadata":{"name":"a","managedFields":[1]}}"#
        );
        assert_eq!(&*project(View::Metadata, &["s"]), r#"{"kind":"K","metadata":{"name":"a"}}"#);
    }
}
