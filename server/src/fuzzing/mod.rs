//! What must hold for any input to the gateway's own parsers. The targets in `fuzz/` explore these
//! with coverage, and a test there runs them on seeded mutations.

#![allow(missing_docs, clippy::unwrap_used, reason = "these are assertions, and no API")]

mod rpcs;

pub use rpcs::{METHODS, Rpcs};
use serde_json::Value;

use crate::{
    cache::Cursor,
    model::{
        ApiResource, Content, Field, Object, Resource, ResourceRef, ResourceVersion, RestMapper,
        View,
    },
    query::{Evaluator, FieldSelector, LabelSelector, Path, Projection},
    upstream::Decoder,
};

const OBJECT: &str = r#"{"metadata":{"name":"a","resourceVersion":"7"},"a":[{"b":1.50},2,null,[]],"s":"é<","t":"2026-01-02T03:04:05Z"}"#;

fn resource() -> Resource {
    let [group, version, kind, plural] = ["a.example.com", "v1", "Mouse", "mice"].map(Into::into);
    Resource { group, version, kind, plural, namespaced: true }
}

pub fn selectors(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(labels) = LabelSelector::parse(&text) {
        assert_eq!(LabelSelector::parse(&labels.to_string()), Ok(labels));
    }
    if let Ok(fields) = FieldSelector::parse(&text) {
        assert!(fields.0.len() <= text.matches('=').count());
    }
}

pub fn cursors(input: &[u8]) {
    if let Some(cursor) = Cursor::decode(&String::from_utf8_lossy(input)) {
        assert_eq!(cursor.encode().as_bytes(), input);
    }
}

pub fn resource_names(input: &[u8]) {
    let served = ApiResource {
        resource: resource().into(),
        singular: "mouse".into(),
        short_names: vec!["ms".into()],
        watchable: true,
        aggregated: false,
    };
    let unreachable = vec![("dead.example.com".into(), "v1".into())];
    let mapper = RestMapper { served: vec![served], unreachable, provisional: false };
    let text = String::from_utf8_lossy(input);
    let (api_version, kind) = text.split_once(' ').unwrap_or_default();
    for (reference, name) in [
        (ResourceRef::Kubectl((&*text).into()), text.split('.').next().unwrap()),
        (ResourceRef::Manifest { api_version: api_version.into(), kind: kind.into() }, kind),
    ] {
        match mapper.resolve(&reference) {
            Ok(_) => assert!(["mice", "mouse", "ms"].contains(&&*name.to_lowercase())),
            Err(error) => assert!(!error.message.contains(char::is_control)),
        }
    }
}

pub fn upstream_framing(input: &[u8]) {
    let decode = |size: usize| {
        let mut decoder = Decoder::new(resource().into(), Content::Full);
        input.chunks(size).for_each(|chunk| decoder.push(chunk));
        Vec::from_iter(decoder.map(|event| format!("{event:?}")))
    };
    assert_eq!(decode(1 + input.len() % 7), decode(1 + input.len()));
}

pub fn object_scanning(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let Ok(object) = Object::parse(&text, &resource()) else { return };
    let reparse = |object: &Object| Object::parse(object.body().encoded(), &resource()).unwrap();
    object.field(&Field::Path { path: "spec.nodeName".into(), absent: "" });
    assert_eq!(reparse(&object).digest(), object.digest());
    let later = reparse(&object.at_version(&ResourceVersion::new("100")));
    assert!(later.body().differs_only_in_version(object.body()) && later.key() == object.key());
    for view in [View::Metadata, View::NoManagedFields] {
        object.project(view, None);
    }
}

pub fn paths(input: &[u8]) {
    let Ok(path) = Path::parse(&String::from_utf8_lossy(input)) else { return };
    assert_eq!(Path::parse(&path.to_string()).as_ref(), Ok(&path));
    let projection = Projection::new(View::Full, vec![path]).unwrap();
    let part = projection.apply(&Object::parse(OBJECT, &resource()).unwrap());
    assert_eq!(
        serde_json::from_str::<Value>(part.body().encoded()).unwrap()["metadata"]["name"],
        "a"
    );
}

pub fn filters(input: &[u8]) {
    let limits = crate::Limits { filter_cost: 10_000, ..Default::default() };
    let evaluator = Evaluator::new(&limits, Default::default());
    let object = Object::parse(OBJECT, &resource()).unwrap();
    match evaluator.compile(&String::from_utf8_lossy(input)) {
        Ok(filter) => drop(filter.map(|filter| evaluator.matches(&filter, &object))),
        Err(problem) => assert!(!problem.contains(char::is_control)),
    }
}
