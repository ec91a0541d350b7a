//! An object's metadata in a canonical form. A custom resource and its `PartialObjectMetadata`
//! order their keys differently, and both come out the same here.

use super::json::{Members, quote};

/// Deeper values are copied as they are, so that no object can exhaust the stack.
const MAX_DEPTH: usize = 64;

/// The `metadata` of an object, with keys sorted and no whitespace. Scalars keep their text.
pub(super) fn canonical(object: &str) -> serde_json::Result<String> {
    let (Members(members), mut out) = (serde_json::from_str(object)?, String::new());
    let metadata = members.iter().find(|(name, _)| name == "metadata");
    write(metadata.map_or("null", |(_, value)| value.get()), MAX_DEPTH, &mut out)?;
    Ok(out)
}

fn write(value: &str, depth: usize, out: &mut String) -> serde_json::Result<()> {
    let separator = |index| if index == 0 { "" } else { "," };
    match value.as_bytes().first() {
        Some(b'{') if depth > 0 => {
            let Members(mut members) = serde_json::from_str(value)?;
            members.sort_by(|(a, _), (b, _)| a.cmp(b));
            out.push('{');
            for (index, (name, value)) in members.iter().enumerate() {
                out.extend([separator(index), &quote(name), ":"]);
                write(value.get(), depth - 1, out)?;
            }
            out.push('}');
        }
        Some(b'[') if depth > 0 => {
            let items: Vec<&serde_json::value::RawValue> = serde_json::from_str(value)?;
            out.push('[');
            for (index, item) in items.iter().enumerate() {
                out.push_str(separator(index));
                write(item.get(), depth - 1, out)?;
            }
            out.push(']');
        }
        _ => out.push_str(value),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::model::{Object, testing::config_maps};

    #[test]
    fn a_whole_object_and_its_partial_metadata_agree() {
        let whole = r#"{"data":{"a":"b"},"metadata":{"f":[{"a":1.10,"b":"\u003c"}],"name":"a"}}"#;
        let partial = r#"{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/v1",
            "metadata":{"name":"a", "f":[ {"b":"\u003c","a":1.10} ]}}"#;
        let expected = r#"{"kind":"ConfigMap","apiVersion":"v1","metadata":{"f":[{"a":1.10,"b":"\u003c"}],"name":"a"}}"#;
        let digest = |text: &str| Object::parse(text, &config_maps()).unwrap().metadata_digest();
        for text in [whole, partial] {
            let object = Object::parse_metadata(text, &config_maps()).unwrap();
            assert_eq!(object.body().json(), expected);
            assert_eq!(object.metadata_digest(), digest(whole));
        }
        assert_ne!(digest(&whole.replace("1.10", "1.1")), digest(whole));
    }

    #[test]
    fn deep_nesting_does_not_exhaust_the_stack() {
        let (open, close) = ("[".repeat(20_000), "]".repeat(20_000));
        let text = format!(r#"{{"metadata":{{"f":{open}{close},"name":"a"}}}}"#);
        let object = Object::parse_metadata(&text, &config_maps()).unwrap();
        assert!(object.body().json().ends_with(&text[1..]));
    }
}
