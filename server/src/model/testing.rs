//! Objects for tests.

use std::sync::Arc;

use serde_json::json;

use super::*;

pub fn config_maps() -> Resource {
    let (version, kind, plural) = ("v1".into(), "ConfigMap".into(), "configmaps".into());
    Resource { group: "".into(), version, kind, plural, namespaced: true }
}

/// `key` is `namespace/name`, optionally followed by `#uid`; `labels` is `k=v,k=v`.
pub fn object(key: &str, version: u64, labels: &str) -> Arc<Object> {
    let (key, uid) = key.split_once('#').unwrap_or((key, "1"));
    let (namespace, name) = key.split_once('/').unwrap();
    let labels = labels.split(',').filter_map(|label| label.split_once('='));
    let labels = serde_json::Value::from_iter(labels);
    let metadata = json!({
        "namespace": namespace, "name": name, "uid": uid,
        "resourceVersion": version.to_string(), "labels": labels,
    });
    Arc::new(Object::parse(&json!({ "metadata": metadata }).to_string(), &config_maps()).unwrap())
}

pub fn version(number: u64) -> ResourceVersion {
    ResourceVersion::new(&number.to_string())
}

/// A protobuf message of strings and nested messages.
pub fn message(fields: &[(u32, &[u8])]) -> Vec<u8> {
    let mut out = Vec::new();
    fields.iter().for_each(|(number, bytes)| protobuf::write(*number, bytes, &mut out));
    out
}
