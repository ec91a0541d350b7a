//! Turns one file into kube's types.
//!
//! Go does not tell an empty field from a missing one, and requires none. kube's types do both, so
//! the YAML is brought into their form first.

use std::{collections::HashSet, fs, path::Path};

use kube::config::Kubeconfig;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Options};

/// Each list of named entries, and the key of an entry's content.
const LISTS: [(&str, &str); 3] =
    [("clusters", "cluster"), ("contexts", "context"), ("users", "user")];
/// The fields that kube requires, each after the JSON pointer from an entry to its parent.
const REQUIRED: [(&str, &str); 3] =
    [("", "name"), ("/context", "cluster"), ("/user/auth-provider", "name")];
const PATHS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

pub(super) fn merge_into(mut merged: Kubeconfig, path: &Path) -> Result<Kubeconfig, String> {
    let bytes = fs::read(path).map_err(|error| error.to_string())?;
    let (mut reader, mut options) = (bytes.as_slice(), Options::default());
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    for document in serde_saphyr::read_with_options(&mut reader, options) {
        // The parsers' own messages quote the file, which holds tokens.
        let mut document: Value = document.map_err(|error| match error.location() {
            Some(at) => format!("unexpected YAML at line {}, column {}", at.line(), at.column()),
            None => "it is not YAML".into(),
        })?;
        normalize(&mut document, path.parent().unwrap_or(path))?;
        let next = serde_path_to_error::deserialize(document).map_err(|error| {
            match error.path().iter().next() {
                Some(_) => {
                    format!("{} has an unexpected value; text may need quotes", error.path())
                }
                None => "it is not the YAML of a kubeconfig".into(),
            }
        })?;
        merged = merged.merge(next).map_err(|error| error.to_string())?;
    }
    Ok(merged)
}

fn normalize(document: &mut Value, folder: &Path) -> Result<(), String> {
    clean_fields(document, folder);
    for (list, content) in LISTS {
        let Some(Value::Array(entries)) = document.get_mut(list) else { continue };
        entries.retain(|entry| !entry.is_null());
        let mut names = HashSet::new();
        for entry in entries {
            for (parent, field) in REQUIRED {
                if let Some(Value::Object(parent)) = entry.pointer_mut(parent) {
                    parent.entry(field).or_insert("".into());
                }
            }
            if let Some(name) = entry["name"].as_str().filter(|it| !names.insert(it.to_string())) {
                return Err(format!("more than one {content} is named {name:?}"));
            }
        }
    }
    Ok(())
}

/// Removes the empty ones, resolves paths against `folder`, and joins base64 that is wrapped.
fn clean_fields(value: &mut Value, folder: &Path) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| clean_fields(item, folder)),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null() && value != "");
            for (key, value) in fields {
                match (key.as_str(), value) {
                    // These belong to other programs, so their content stays as it is.
                    ("extensions", Value::Array(extensions)) => extensions
                        .retain(|it| it["name"].is_string() && it.get("extension").is_some()),
                    (key, Value::String(text)) if key.ends_with("-data") => {
                        text.retain(|c| c != '\r' && c != '\n');
                    }
                    // A command without a slash is looked up in $PATH.
                    (key, Value::String(path))
                        if PATHS.contains(&key) || key == "command" && path.contains('/') =>
                    {
                        *path = folder.join(&*path).to_string_lossy().into();
                    }
                    (_, value) => clean_fields(value, folder),
                }
            }
        }
        _ => {}
    }
}
