//! The part of each object that a query wants: a view, and paths within it.
//!
//! Most paths go into a mask, which cuts an object's text without building a tree of it. The
//! others, such as those with a filter, are looked up in each object to make a mask for it.

use std::fmt;

use serde_json::Value;

use super::FieldPath;
use crate::{
    jsonpath::{Path, Search},
    model::{Digest, Document, FieldMask, Object, View},
};

/// What all of a query's paths may spend on one object.
const SEARCH_BUDGET: usize = 100_000;
/// Each step can be a node of a map.
const BYTES_PER_MASK_STEP: usize = 1100;
/// About what a byte of a path's text takes once parsed.
const BYTES_PER_PATH_BYTE: usize = 128;

pub(crate) struct Projection {
    view: View,
    /// `None` keeps the whole view.
    mask: Option<FieldMask>,
    searched: SearchedPaths,
    text: String,
    pub(super) digest: Digest,
    /// About what it takes in memory.
    pub(super) size: usize,
}

#[derive(Default)]
struct SearchedPaths {
    /// Each path, and its form [within a list](FieldPath::within_list).
    paths: Vec<(Path, Option<Path>)>,
    /// The parts of an object that they can reach.
    inputs: FieldMask,
    /// What is kept of an object that is too large or too deep to search: more, never less.
    fallback: FieldMask,
}

impl Projection {
    /// `None` if it would keep everything.
    pub fn new(view: View, mut paths: Vec<FieldPath>) -> Option<Self> {
        // Cursors hash the text, so this order must not change.
        paths.sort_by_cached_key(|path| (path.mask_steps(), path.to_string()));
        paths.dedup();
        let name = match view {
            View::Full if paths.is_empty() => return None,
            View::Full => "full",
            View::NoManagedFields => "no-managed-fields",
            View::Metadata => "metadata",
            View::PartialObjectMetadata => "partial-object-metadata",
        };
        let listed = Vec::from_iter(paths.iter().map(FieldPath::to_string)).join(",");
        let text = format!("view[{name}] fields[{listed}]");
        let (mut mask, mut searched) = (None, SearchedPaths::default());
        let mut size = text.len() + if paths.is_empty() { 0 } else { 2 * BYTES_PER_MASK_STEP };
        for path in paths {
            let mask = mask.get_or_insert_with(FieldMask::identity);
            let steps = path.mask_steps();
            size += steps.len() * BYTES_PER_MASK_STEP;
            if path.fits_mask() {
                mask.insert(steps);
            } else {
                searched.fallback.insert(steps);
            }
            if let Some(root) = path.search_root() {
                size += root.len() * BYTES_PER_MASK_STEP;
                size += path.to_string().len() * BYTES_PER_PATH_BYTE;
                let within_list = path.within_list();
                if within_list.is_some() {
                    searched.fallback.insert([]);
                }
                searched.inputs.insert(root);
                searched.paths.push((path.0, within_list));
            }
        }
        Some(Self { view, mask, searched, size, digest: Digest::of(&text), text })
    }

    pub(super) fn keeps_only_metadata(&self) -> bool {
        matches!(self.view, View::Metadata | View::PartialObjectMetadata)
            || self.mask.as_ref().is_some_and(FieldMask::is_within_metadata)
                && self.searched.inputs.is_within_metadata()
    }

    pub(super) fn ignores_version(&self) -> bool {
        self.view.ignores_version()
    }

    pub fn apply(&self, object: &Object) -> Object {
        // A client gets the same bytes, whether the informer holds whole objects or metadata.
        let metadata = self.keeps_only_metadata().then(|| object.metadata_only());
        let object = metadata.as_ref().unwrap_or(object);
        match &self.mask {
            Some(fixed) if !self.searched.paths.is_empty() => {
                let found = self.searched.find_in(object);
                let mut mask = found.unwrap_or_else(|| self.searched.fallback.clone());
                mask.merge(fixed);
                object.project(self.view, Some(&mask))
            }
            mask => object.project(self.view, mask.as_ref()),
        }
    }
}

impl SearchedPaths {
    /// `None` if the object is too large or too deep.
    fn find_in(&self, object: &Object) -> Option<FieldMask> {
        let inputs = Document::new(object.body()).select(&self.inputs)?;
        let list = Value::from_iter([("items", vec![inputs])]);
        let object = &list["items"][0];
        let (mut search, mut found) = (Search::lenient(SEARCH_BUDGET), Vec::new());
        for (path, within_list) in &self.paths {
            let values = match within_list {
                Some(path) if object.get("items").is_none() => {
                    search.find_through_lists(path, &list)
                }
                _ => search.find_through_lists(path, object),
            };
            found.extend(values.ok()?);
        }
        // With what its filters read, a path finds the same in the part as in the whole.
        found.extend(search.operands);
        Some(FieldMask::selecting(object, &found))
    }
}

impl fmt::Display for Projection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Resource;

    fn projection(paths: &[&str]) -> Result<Projection, String> {
        let paths = FieldPath::parse_all(&Vec::from_iter(paths.iter().map(|path| (*path).into())))?;
        Ok(Projection::new(View::Full, paths).unwrap())
    }

    /// What a path keeps of an object with these members, apart from its identity.
    fn kept(path: &str, mut object: Value) -> Value {
        let [group, version, kind, plural] = ["g", "v1", "K", "ks"].map(Into::into);
        let resource = Resource { group, version, kind, plural, namespaced: false };
        object["metadata"] = json!({ "name": "a", "resourceVersion": "1" });
        let object = Object::parse(&object.to_string(), &resource).unwrap();
        let part = projection(&[path]).unwrap().apply(&object);
        let mut part: Value = serde_json::from_str(part.body().json()).unwrap();
        let is_identity = |name: &str| ["apiVersion", "kind", "metadata"].contains(&name);
        part.as_object_mut().unwrap().retain(|name, _| !is_identity(name));
        part
    }

    #[test]
    fn released_paths_keep_the_text_that_cursors_hash() {
        let paths = [
            "m[]",
            "m.*",
            "m[10]",
            "m[ +2 ]",
            r"m.a\.b/c",
            "m['a.b/c']",
            "m.b",
            "m.a",
            r"m.\*",
            "{$.m.a@b}",
            r#"m["it's"]"#,
            "$x",
            "m[18446744073709551615]",
            "items[0].a",
        ];
        assert_eq!(
            projection(&paths).unwrap().to_string(),
            "view[full] fields[['$x'],.items[0].a,.m['*'],.m.a,.m['a.b/c'],.m['a@b'],.m.b,\
             .m['it\\'s'],.m[2],.m[10],.m[18446744073709551615],.m[*]]"
        );
    }

    #[test]
    fn a_path_keeps_what_it_names_and_what_its_filter_reads() {
        let list = json!([{ "k": "x", "v": 1, "w": 1 }, { "k": "y", "v": 2, "w": 2 }]);
        let object = json!({ "l": list, "a.b": 1, "a": { "b": 2, "c": 3 } });
        for (path, expected) in [
            ("l[?(@.k=='y')].v", json!({ "l": [{}, { "k": "y", "v": 2 }] })),
            ("l[-1].v", json!({ "l": [{}, { "v": 2 }] })),
            ("l[0:9]['v','z']", json!({ "l": [{ "v": 1 }, { "v": 2 }] })),
            ("l.v", json!({ "l": [{ "v": 1 }, { "v": 2 }] })),
            ("l['v','z']", json!({ "l": [{ "v": 1 }, { "v": 2 }] })),
            (".items[*].l.v", json!({ "l": [{ "v": 1 }, { "v": 2 }] })),
            ("..c", json!({ "a": { "c": 3 } })),
            ("['a.b']", json!({ "a.b": 1 })),
            ("['a.c']", json!({ "a": { "c": 3 } })),
            (".items[3].a.c", json!({ "a": { "c": 3 } })),
            (".items[?(@.a.b==9)].l", json!({})),
            ("{range .l[*]}{.k}{'\\n'}{end}", json!({ "l": [{ "k": "x" }, { "k": "y" }] })),
            ("a[?(@.b)]", json!({})),
            ("@", object.clone()),
        ] {
            assert_eq!(kept(path, object.clone()), expected, "{path}");
        }
        let own_items = json!({ "items": [{ "a": 1, "b": 2 }], "a": 3 });
        assert_eq!(kept("items[*].a", own_items), json!({ "items": [{ "a": 1 }] }));
    }

    #[test]
    fn an_object_that_is_too_large_to_search_keeps_more() {
        let large = json!({ "l": vec![0; SEARCH_BUDGET], "x": 1 });
        assert_eq!(kept("a..x", json!({ "a": large, "b": 1 })), json!({ "a": large }));
    }

    #[test]
    fn only_a_search_outside_the_metadata_needs_whole_objects() {
        let is_metadata = |path| projection(&[path]).unwrap().keeps_only_metadata();
        assert!(is_metadata("metadata.ownerReferences[?(@.controller==true)].name"));
        assert!(!is_metadata("..name") && !is_metadata("spec.l[-1]") && !is_metadata("@"));
    }

    #[test]
    fn what_could_keep_nothing_or_is_too_much_is_refused() {
        for (path, cause) in [
            ("l[2:1]", "always empty"),
            ("{'a'}{'b'}", "prints no path"),
            ("{range .l[*]}", "range"),
            (&"{@}".repeat(257), "256 paths"),
            (&"{.a}".repeat(257), "1024 bytes"),
        ] {
            let error = projection(&[path]).err().unwrap();
            assert!(error.contains(cause), "{error}");
        }
    }
}
