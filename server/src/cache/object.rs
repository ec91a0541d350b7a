//! A cached object: its JSON as received, and the little that is parsed out of it.

use std::{borrow::Borrow, fmt, ops::Range, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use smol_str::SmolStr;

use super::{Digest, Version};
use crate::{
    json::{self, Members, Text},
    kinds::Resource,
    selector::Field,
};

/// `namespace/name`, which sorts as the apiserver's lists do.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key(Arc<str>);

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

pub(crate) struct Object {
    key: Key,
    namespace_len: usize,
    uid: Box<str>,
    version: Version,
    json: Box<str>,
    /// Where `json` has the resourceVersion, quotes included.
    version_span: Option<Range<usize>>,
    labels: Box<[(SmolStr, SmolStr)]>,
    /// Selectable fields, each read on first use. A kind has about a dozen at most.
    fields: Mutex<Vec<(Field, SmolStr)>>,
    digest: Digest,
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
}

impl Object {
    /// Built-in list items lack `kind` and `apiVersion`. They are put where a watch event has
    /// them, so that an object has the same bytes, and digest, however it came.
    pub fn parse(text: &str, resource: &Resource) -> Result<Self, String> {
        let bad = |error| json::describe(&error);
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
        let json: Box<str> = [&head, members].concat().into();

        let version = metadata.version.map(string).transpose().map_err(bad)?.unwrap_or_default();
        let version_span = metadata.version.map(|raw| {
            let start = head.len() + (raw.get().as_ptr().addr() - members.as_ptr().addr());
            start..start + raw.get().len()
        });
        let labels = (metadata.labels.unwrap_or_default().0.into_iter())
            .map(|(key, value)| Ok((key.into(), string(value)?)))
            .collect::<Result<_, _>>()
            .map_err(bad)?;
        Ok(Self {
            key: Key(format!("{}/{}", metadata.namespace.0, metadata.name.0).into()),
            namespace_len: metadata.namespace.0.len(),
            uid: metadata.uid.0.into(),
            version: Version::new(&version),
            version_span,
            labels,
            fields: Mutex::default(),
            digest: Digest::of(&json),
            json,
        })
    }

    /// This state under a later version, as Kubernetes shows an object that left a selector.
    pub fn at_version(&self, version: &Version) -> Self {
        let mut json = self.json.to_string();
        if let Some(span) = self.version_span.clone() {
            json.replace_range(span, &quote(version.as_str()));
        }
        Self { version: version.clone(), ..self.with_json(json) }
    }

    /// This state with only part of its JSON, which keeps the resourceVersion.
    pub fn part(&self, json: String) -> Self {
        let version = serde_json::from_str(&json)
            .ok()
            .and_then(|envelope: Envelope<'_>| envelope.metadata.version);
        let start = |raw: &RawValue| raw.get().as_ptr().addr() - json.as_ptr().addr();
        Self {
            version_span: version.map(|raw| start(raw)..start(raw) + raw.get().len()),
            ..self.with_json(json)
        }
    }

    pub fn differs_only_in_version(&self, other: &Self) -> bool {
        fn around(object: &Object) -> (&str, &str) {
            let span = object.version_span.clone().unwrap_or_default();
            (&object.json[..span.start], &object.json[span.end..])
        }
        around(self) == around(other)
    }

    /// A copy to send to a subscriber. It has no labels and never goes back into a store.
    fn with_json(&self, json: String) -> Self {
        Self {
            key: self.key.clone(),
            namespace_len: self.namespace_len,
            uid: self.uid.clone(),
            version: self.version.clone(),
            json: json.into(),
            version_span: None,
            labels: Box::default(),
            fields: Mutex::default(),
            digest: self.digest,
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

    pub fn version(&self) -> &Version {
        &self.version
    }

    pub fn json(&self) -> &str {
        &self.json
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// About what the object takes in memory, and a little more than it takes on the wire.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.json.len() + self.key.0.len() + size_of_val(&*self.labels)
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
        let value = field.read(&self.json);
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

fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::testing::config_maps;

    const LISTED: &str = r#"{"metadata":{"name":"a\u003c","namespace":"n","resourceVersion":"7"},"data":{"resourceVersion":"7"}}"#;

    #[test]
    fn a_list_item_gets_the_bytes_of_its_watch_event() {
        let watched = LISTED.replacen('{', r#"{"kind":"ConfigMap","apiVersion":"v1","#, 1);
        for text in [LISTED, &watched] {
            let object = Object::parse(text, &config_maps()).unwrap();
            assert_eq!((object.namespace(), object.name(), object.json()), ("n", "a<", &*watched));
        }
    }

    #[test]
    fn a_later_version_changes_only_the_metadata() {
        let object = Object::parse(LISTED, &config_maps()).unwrap();
        let later = object.at_version(&Version::new("100"));
        assert_eq!(later.json(), object.json().replacen(r#""7""#, r#""100""#, 1));
    }

    #[test]
    fn errors_do_not_quote_the_body() {
        let error = Object::parse(r#"{"metadata":"hunter2"}"#, &config_maps()).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
}
