//! Tells from `metadata.managedFields` who made a change.

use serde_json::Value;

use super::changes::{Change, Step};

/// The field managers that can have made the change, which is nearly always one. It is none if the
/// apiserver kept no record, as for a write that only removes fields. `old` is `None` for an object
/// that is new to the watch.
pub fn of_change(old: Option<&Value>, new: &Value, changes: &[Change<'_>]) -> Vec<String> {
    let is_same_write = |a: &Value, b: &Value| {
        ["manager", "operation", "subresource", "time"].iter().all(|field| a[field] == b[field])
    };
    let is_new = |entry: &&Value| {
        old.is_none_or(|old| !entries(old).any(|before| is_same_write(before, entry)))
    };
    let mut writers = Vec::from_iter(entries(new).filter(is_new));
    // Times are in seconds, so a second write within one leaves its entry as it was. The writer
    // still owns what it set.
    if writers.is_empty() {
        let set = changes.iter().filter(|change| change.new.is_some());
        let is_owner = |entry: &&Value| set.clone().any(|it| owns(&entry["fieldsV1"], &it.path));
        writers.extend(entries(new).filter(is_owner));
    }
    let latest = writers.iter().map(|entry| entry["time"].as_str()).max().flatten();
    // The entry of a write to `scale` has no time.
    writers.retain(|entry| {
        entry["time"].as_str() == latest || old.is_some() && entry["time"].is_null()
    });
    let name = |entry: &Value| match (entry["manager"].as_str(), entry["subresource"].as_str()) {
        (manager, None) => manager.unwrap_or("unknown").into(),
        (manager, Some(subresource)) => format!("{} ({subresource})", manager.unwrap_or("unknown")),
    };
    writers.into_iter().map(name).collect()
}

fn entries(object: &Value) -> impl Iterator<Item = &Value> {
    object["metadata"]["managedFields"].as_array().into_iter().flatten()
}

/// Whether a set of fields, in the format FieldsV1, has this path or a part of its value.
fn owns(fields: &Value, path: &[Step<'_>]) -> bool {
    let Some(members) = fields.as_object() else { return false };
    // A set that ends before the path does has the whole value, as for a list that is atomic.
    let Some((step, rest)) = path.split_first().filter(|_| !members.is_empty()) else {
        return true;
    };
    members.iter().any(|(member, inner)| names(member, step) && owns(inner, rest))
}

/// A member is `f:NAME` for a field, and `k:KEYS`, `v:VALUE` or `i:INDEX` for an item of a list.
fn names(member: &str, step: &Step<'_>) -> bool {
    let parse = |json| serde_json::from_str::<Value>(json).unwrap_or_default();
    match (member.split_once(':'), step) {
        (Some(("f", name)), Step::Field(field)) => name == *field,
        (Some(("k", keys)), Step::Item { value, .. }) => (parse(keys).as_object())
            .is_some_and(|keys| keys.iter().all(|(key, wanted)| value[key] == *wanted)),
        (Some(("v", json)), Step::Item { value, .. }) => parse(json) == **value,
        (Some(("i", number)), Step::Item { index, .. }) => number.parse() == Ok(*index),
        _ => false,
    }
}
