//! What must hold for any input to the gateway's own parsers. The targets in `fuzz/` explore these
//! with coverage, and a test there runs them on seeded mutations.

#![allow(missing_docs, clippy::unwrap_used, reason = "these are assertions, and no API")]

mod rpcs;

pub use rpcs::{METHODS, Rpcs};
use serde_json::Value;

use crate::{
    cache::Cursor,
    jsonpath::{Path, Search, Template},
    model::{
        ApiResource, Content, Encoded, Encoding, Field, Object, Resource, ResourceRef,
        ResourceVersion, RestMapper, View, protobuf,
    },
    query::{Evaluator, FieldPath, FieldSelector, LabelSelector, Projection},
    rest::Parsed,
    upstream::{Decoder, PageDecoder},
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

/// The input is a target, and after a line break an `Accept` header.
pub fn kube_requests(input: &[u8]) {
    let mut lines = input.splitn(2, |byte| *byte == b'\n');
    let request = http::Request::get(lines.next().unwrap()).header("authorization", "Bearer t");
    let request = request.header("accept", lines.next().unwrap_or(b"*/*"));
    let Ok(http) = request.body(String::new()) else { return };
    let Ok(Parsed { request, .. }) = Parsed::of(&http) else { return };
    // What is authorized has only one spelling, and it is the one that the apiserver would get.
    let [group, version, plural] =
        [&request.group, &request.version, &request.plural].map(Into::into);
    let collection = Resource { group, version, plural, ..resource() }.path(&request.namespace);
    assert_eq!(format!("{collection}/{}", request.name).trim_end_matches('/'), http.uri().path());
    assert!(!http.uri().path().contains(['%', ';']) && !request.formats.is_empty());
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
        categories: Vec::new(),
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
    let as_watch = |encoding, size: usize| {
        let mut decoder = Decoder::new(resource().into(), Content::Full, encoding);
        input.chunks(size).for_each(|chunk| decoder.push(chunk));
        Vec::from_iter(decoder.map(|event| format!("{event:?}")))
    };
    let as_list = |encoding, size: usize| {
        let (mut decoder, mut items) = (PageDecoder::new(encoding), Vec::new());
        let mut visit = |item: Encoded<'_>| {
            items.push(item.bytes().to_vec());
            Ok(())
        };
        for chunk in input.chunks(size) {
            decoder.push(chunk, &mut visit).and_then(|()| decoder.decode(&mut visit)).unwrap();
        }
        (format!("{:?}", decoder.finish(&mut visit)), items)
    };
    let (small, whole) = (1 + input.len() % 7, 1 + input.len());
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        assert_eq!(as_watch(encoding, small), as_watch(encoding, whole));
    }
    assert_eq!(as_list(Encoding::Protobuf, small), as_list(Encoding::Protobuf, whole));
}

pub fn protobuf_scanning(input: &[u8]) {
    let Ok(object) = Object::parse_protobuf(input, &resource()) else { return };
    assert!(object.size() <= 1024 + 32 * input.len());
    assert_eq!(protobuf::unwrap(object.body().encoded().bytes()), input);
    for absent in ["", "false", "0"] {
        object.field(&Field::Path { path: absent.into(), absent, numbers: &[2, 10] });
    }
    let later = object.at_version(&ResourceVersion::new("100"));
    let message = protobuf::unwrap(later.body().encoded().bytes());
    let later = Object::parse_protobuf(message, &resource()).unwrap();
    assert!(later.key() == object.key() && later.labels().eq(object.labels()));
    assert!(later.version().as_str() == "100" || object.version().as_str().is_empty());
}

pub fn object_scanning(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let Ok(object) = Object::parse(&text, &resource()) else { return };
    let reparse = |object: &Object| Object::parse(object.body().json(), &resource()).unwrap();
    object.field(&Field::Path { path: "spec.nodeName".into(), absent: "", numbers: &[] });
    assert_eq!(reparse(&object).digest(), object.digest());
    let later = reparse(&object.at_version(&ResourceVersion::new("100")));
    assert_eq!(later.key(), object.key());
    for view in [View::Full, View::Metadata, View::NoManagedFields] {
        let [a, b] = [&object, &later].map(|state| state.project(view, None).digest());
        assert!(a == b || view != View::Full);
    }
}

pub fn paths(input: &[u8]) {
    let text = String::from_utf8_lossy(input).into_owned();
    let object: Value = serde_json::from_str(OBJECT).unwrap();
    if let Ok(path) = text.parse::<Path>() {
        assert_eq!(path.to_string().parse().as_ref(), Ok(&path));
        if let Ok(found) = Search::strict(10_000).find(&path, &object) {
            assert_eq!(path.find_lenient(&object), Ok(found));
        }
    }
    // A longer one can multiply its results until it has spent the command line's large budget.
    if let Some(template) = text.parse::<Template>().ok().filter(|_| text.len() < 64) {
        assert_eq!(template.render(&object).is_ok(), template.find(&object).is_ok());
    }
    let Ok(paths) = FieldPath::parse_all(&[text]) else { return };
    let projection = Projection::new(View::Full, paths).unwrap();
    let part = projection.apply(&Object::parse(OBJECT, &resource()).unwrap());
    assert_eq!(serde_json::from_str::<Value>(part.body().json()).unwrap()["metadata"]["name"], "a");
}

pub fn filters(input: &[u8]) {
    let limits = crate::Limits { filter_cost: 10_000, ..Default::default() };
    let evaluator = Evaluator::new(&limits, Default::default());
    let object = Object::parse(OBJECT, &resource()).unwrap();
    match evaluator.compile(&String::from_utf8_lossy(input)) {
        Ok(filter) => drop(filter.map(|filter| evaluator.verdict(&filter, &object))),
        Err(problem) => assert!(!problem.contains(char::is_control)),
    }
}
