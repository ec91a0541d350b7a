//! A cached object: its body as received, and the little that is parsed out of it.

use std::{
    borrow::Borrow,
    fmt,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use smol_str::SmolStr;

use super::{
    Body, Content, Digest, Field, FieldMask, Resource, ResourceVersion, View,
    json::{self, Members, Text, quote},
    protobuf::{self, text_at},
};

/// `namespace/name`, which sorts as the apiserver's lists do.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key(Arc<str>);

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Without the slash where there is no namespace.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.trim_start_matches('/'))
    }
}

pub(crate) struct Object {
    key: Key,
    namespace_len: usize,
    uid: Box<str>,
    version: ResourceVersion,
    body: Body,
    labels: Box<[(SmolStr, SmolStr)]>,
    /// The UIDs in its ownerReferences.
    owners: Box<[Box<str>]>,
    /// Selectable fields, each read on first use. A kind has about a dozen at most.
    fields: Mutex<Vec<(Field, SmolStr)>>,
    digest: Digest,
    metadata_digest: OnceLock<Digest>,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    kind: Option<IgnoredAny>,
    #[serde(rename = "apiVersion")]
    api_version: Option<IgnoredAny>,
    #[serde(borrow)]
    metadata: Metadata<'a>,
}

#[derive(Deserialize)]
struct Metadata<'a> {
    #[serde(borrow)]
    name: Text<'a>,
    #[serde(borrow, default)]
    namespace: Text<'a>,
    #[serde(borrow, default)]
    uid: Text<'a>,
    #[serde(borrow, rename = "resourceVersion")]
    version: Option<&'a RawValue>,
    #[serde(borrow)]
    labels: Option<Members<'a>>,
    #[serde(borrow, rename = "ownerReferences")]
    owners: Option<Vec<OwnerReference<'a>>>,
}

#[derive(Deserialize)]
struct OwnerReference<'a> {
    #[serde(borrow, default)]
    uid: Text<'a>,
}

impl Object {
    /// Built-in list items lack `kind` and `apiVersion`. They are put where a watch event has
    /// them, so that an object has the same bytes, and digest, however it came.
    pub fn parse(text: &str, resource: &Resource) -> Result<Self, String> {
        let bad = |error| json::describe_error(&error);
        let members = text.strip_prefix('{').ok_or("not a JSON object")?;
        let Envelope { kind, api_version, metadata } = serde_json::from_str(text).map_err(bad)?;
        let string =
            |raw: &RawValue| serde_json::from_str(raw.get()).map(|Text(s)| SmolStr::from(s));

        let mut head = String::from("{");
        if kind.is_none() {
            head += &format!(r#""kind":{},"#, quote(&resource.kind));
        }
        if api_version.is_none() {
            head += &format!(r#""apiVersion":{},"#, quote(&resource.api_version()));
        }
        let json = [&head, members].concat();

        let version = metadata.version.map(string).transpose().map_err(bad)?.unwrap_or_default();
        let span = metadata.version.map(|raw| json::span(members, raw)).unwrap_or_default();
        let labels = (metadata.labels.unwrap_or_default().0.into_iter())
            .map(|(key, value)| Ok((key.into(), string(value)?)))
            .collect::<Result<_, _>>()
            .map_err(bad)?;
        Ok(Self {
            key: Key(format!("{}/{}", metadata.namespace.0, metadata.name.0).into()),
            namespace_len: metadata.namespace.0.len(),
            uid: metadata.uid.0.into(),
            version: ResourceVersion::new(&version),
            labels,
            owners: metadata.owners.into_iter().flatten().map(|it| it.uid.0.into()).collect(),
            fields: Mutex::default(),
            digest: Digest::of(&json),
            metadata_digest: OnceLock::new(),
            body: Body::new(json, head.len() + span.start..head.len() + span.end),
        })
    }

    /// An object with only its kind and its metadata, in canonical form. The text may be the whole
    /// object or its `PartialObjectMetadata`: the result has the same bytes.
    pub fn parse_metadata(text: &str, resource: &Resource) -> Result<Self, String> {
        let metadata = super::metadata::canonical(text).map_err(|e| json::describe_error(&e))?;
        let object = Self::parse(&format!(r#"{{"metadata":{metadata}}}"#), resource)?;
        Ok(Self { metadata_digest: Digest::of(&metadata).into(), ..object })
    }

    /// From a bare message, as a list has it. The body gets the envelope that a watch event has.
    pub fn parse_protobuf(message: &[u8], resource: &Resource) -> Result<Self, String> {
        let metadata = protobuf::bytes_at(message, &[protobuf::METADATA]);
        let is_whole = |message| protobuf::fields(message).all(|field| field.is_ok());
        // The numbers are those of `ObjectMeta`, of a map's entry and of `OwnerReference`.
        let [name, namespace, uid, version] = [1, 3, 5, 6].map(|it| text_at(metadata, &[it]));
        if name.is_empty() || !is_whole(message) || !is_whole(metadata) {
            return Err("not a protobuf object with a name".into());
        }
        let label = |entry| (text_at(entry, &[1]).into(), text_at(entry, &[2]).into());
        let body = protobuf::wrap(message, resource);
        Ok(Self {
            key: Key(format!("{namespace}/{name}").into()),
            namespace_len: namespace.len(),
            uid: uid.into(),
            version: ResourceVersion::new(&version),
            labels: protobuf::repeated(metadata, 11).map(label).collect(),
            owners: protobuf::repeated(metadata, 13).map(|it| text_at(it, &[4]).into()).collect(),
            fields: Mutex::default(),
            digest: Digest::of(&body),
            metadata_digest: OnceLock::new(),
            body: Body::Protobuf(body.into()),
        })
    }

    /// This state under a later version, as Kubernetes shows an object that left a selector.
    pub fn at_version(&self, version: &ResourceVersion) -> Self {
        Self { version: version.clone(), ..self.with_body(self.body.with_version(version)) }
    }

    /// This state with only a part of its body: the view, cut down to the mask if there is one.
    /// Its digest is that of the part.
    pub fn project(&self, view: View, mask: Option<&FieldMask>) -> Self {
        let body = self.body.project(view, mask);
        let digest = match view.ignores_version() {
            true => body.digest_without_version(),
            false => Digest::of(body.json()),
        };
        Self { digest, ..self.with_body(body) }
    }

    /// The same bytes, whether this is a whole object or only its metadata.
    pub fn metadata_only(&self) -> Self {
        let metadata = super::metadata::canonical(self.body.json()).unwrap_or_default();
        // Whoever needs this state also needs that digest, for a cursor.
        self.metadata_digest.get_or_init(|| Digest::of(&metadata));
        self.with_body(self.body.metadata_only(&metadata))
    }

    /// A copy to send to a subscriber. It has no labels or owners, and never goes back into a store.
    fn with_body(&self, body: Body) -> Self {
        Self {
            key: self.key.clone(),
            namespace_len: self.namespace_len,
            uid: self.uid.clone(),
            version: self.version.clone(),
            body,
            labels: Box::default(),
            owners: Box::default(),
            fields: Mutex::default(),
            digest: self.digest,
            metadata_digest: OnceLock::new(),
        }
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn namespace(&self) -> &str {
        &self.key.0[..self.namespace_len]
    }

    pub fn name(&self) -> &str {
        &self.key.0[self.namespace_len + 1..]
    }

    pub fn uid(&self) -> &str {
        &self.uid
    }

    pub fn version(&self) -> &ResourceVersion {
        &self.version
    }

    pub fn body(&self) -> &Body {
        &self.body
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// What a client knows this state by. Zero stands for none.
    pub fn fingerprint(&self) -> u64 {
        (self.digest.0 as u64).max(1)
    }

    /// The same for a whole object as for only its metadata. It is computed on first use.
    pub fn metadata_digest(&self) -> Digest {
        *self.metadata_digest.get_or_init(|| self.body.metadata_digest())
    }

    pub fn digest_of(&self, content: Content) -> Digest {
        match content {
            Content::Full => self.digest,
            Content::Metadata => self.metadata_digest(),
        }
    }

    /// About what the object takes in memory, and a little more than it takes on the wire.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + self.body.encoded().bytes().len()
            + self.key.0.len()
            + size_of_val(&*self.labels)
            + self.owners().map(|uid| size_of::<Box<str>>() + uid.len()).sum::<usize>()
    }

    pub fn owners(&self) -> impl Iterator<Item = &str> {
        self.owners.iter().map(|uid| &**uid)
    }

    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels().find(|label| label.0 == key).map(|label| label.1)
    }

    pub fn field(&self, field: &Field) -> SmolStr {
        match field {
            Field::Name => return self.name().into(),
            Field::Namespace => return self.namespace().into(),
            _ => {}
        }
        let mut known = self.fields.lock();
        if let Some((_, value)) = known.iter().find(|(known, _)| known == field) {
            return value.clone();
        }
        let value = self.body.field(field);
        known.reserve_exact(1);
        known.push((field.clone(), value.clone()));
        value
    }
}

/// Leaves the body out, so that it cannot reach a log.
impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.key.0, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{config_maps, message};

    const LISTED: &str = r#"{"metadata":{"name":"a\u003c","namespace":"n","resourceVersion":"7"},"data":{"resourceVersion":"7"}}"#;

    #[test]
    fn a_list_item_gets_the_bytes_of_its_watch_event() {
        let watched = LISTED.replacen('{', r#"{"kind":"ConfigMap","apiVersion":"v1","#, 1);
        for text in [LISTED, &watched] {
            let object = Object::parse(text, &config_maps()).unwrap();
            assert_eq!(
                (object.namespace(), object.name(), object.body().json()),
                ("n", "a<", &*watched)
            );
        }
    }

    #[test]
    fn a_later_version_changes_only_the_metadata() {
        let object = Object::parse(LISTED, &config_maps()).unwrap();
        let later = object.at_version(&ResourceVersion::new("100"));
        assert_eq!(later.body().json(), object.body().json().replacen(r#""7""#, r#""100""#, 1));
    }

    #[test]
    fn a_protobuf_object_is_read_and_takes_a_later_version() {
        let at = |version: &[u8]| {
            let (label, owner) = (message(&[(1, b"k"), (2, b"v")]), message(&[(4, b"o")]));
            let fields = [(1, &b"a"[..]), (3, b"n"), (6, version), (11, &label), (13, &owner)];
            Object::parse_protobuf(&message(&[(1, &message(&fields))]), &config_maps()).unwrap()
        };
        let object = at(b"7");
        assert_eq!(format!("{object:?}"), "n/a@7");
        assert_eq!((object.label("k"), object.owners().next()), (Some("v"), Some("o")));
        let later = object.at_version(&ResourceVersion::new("100"));
        assert_eq!(later.body().encoded(), at(b"100").body().encoded());
    }

    #[test]
    fn errors_do_not_quote_the_body() {
        let error = Object::parse(r#"{"metadata":"hunter2"}"#, &config_maps()).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
}
