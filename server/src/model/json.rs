//! Reads parts of a JSON text without building a tree of it.

use std::{borrow::Cow, fmt, ops::Range};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// A string that borrows from the input unless it has escapes.
#[derive(Debug, Default, Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The members of a JSON object in their order, each value still as text.
#[derive(Debug, Default)]
pub(super) struct Members<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct MembersVisitor;

        impl<'de> Visitor<'de> for MembersVisitor {
            type Value = Members<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut members = Vec::new();
                while let Some((Text(name), value)) = map.next_entry()? {
                    members.push((name, value));
                }
                Ok(Members(members))
            }
        }

        deserializer.deserialize_map(MembersVisitor)
    }
}

/// The string, number or boolean at a dotted path, as a field selector reads it.
pub(super) fn scalar_at<'a>(json: &'a str, path: &str) -> Option<Cow<'a, str>> {
    let mut value = json;
    for step in path.split('.') {
        let Members(members) = serde_json::from_str(value).ok()?;
        value = members.into_iter().find(|(name, _)| name == step)?.1.get();
    }
    match value.as_bytes().first()? {
        b'"' => serde_json::from_str(value).ok().map(|Text(text)| text),
        b'{' | b'[' | b'n' => None,
        _ => Some(value.into()),
    }
}

/// A JSON object with the members for which `keep` returns a value. `None` if there are none.
pub(super) fn retain_members<'a>(
    json: &'a str,
    keep: impl Fn(&str, &'a str) -> Option<String>,
) -> Option<String> {
    let (Members(members), mut out) = (serde_json::from_str(json).ok()?, String::new());
    for (name, value) in members {
        if let Some(value) = keep(&name, value.get()) {
            let separator = if out.is_empty() { "{" } else { "," };
            out.extend([separator, &serde_json::to_string(&name).ok()?, ":", &value]);
        }
    }
    (!out.is_empty()).then(|| out + "}")
}

/// Where in `text` a value is that was parsed out of it.
pub(super) fn span(text: &str, value: &RawValue) -> Range<usize> {
    let start = value.get().as_ptr().addr() - text.as_ptr().addr();
    start..start + value.get().len()
}

pub(super) fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Describes a parse failure. serde's own message can quote the input, which may be a Secret.
pub(crate) fn describe_error(error: &serde_json::Error) -> String {
    format!("unexpected JSON at line {}, column {}", error.line(), error.column())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_read_as_the_apiserver_prints_them() {
        let json = r#"{"a": {"s": "x\u003cy", "n": 7, "b": true, "z": null, "o": {}}}"#;
        let read = |path| scalar_at(json, path).map(Cow::into_owned);
        assert_eq!(read("a.s").as_deref(), Some("x<y"));
        assert_eq!(read("a.n").as_deref(), Some("7"));
        assert_eq!(read("a.b").as_deref(), Some("true"));
        for absent in ["a.z", "a.o", "a.s.deeper", "b", ""] {
            assert_eq!(read(absent), None, "{absent}");
        }
    }
}
