//! Cuts an object's JSON down to chosen paths. What is kept is copied as text, so numbers and
//! strings do not change.

use std::{collections::BTreeMap, fmt};

use serde_json::value::RawValue;

use super::path::{Path, Step};
use crate::{cache::Digest, json::Members};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum View {
    #[default]
    Full,
    NoManagedFields,
    Metadata,
}

pub(crate) struct Projection {
    view: View,
    /// `None` keeps the whole view.
    fields: Option<Tree>,
    text: String,
    digest: Digest,
    steps: usize,
}

/// Paths, merged.
#[derive(Default)]
pub(super) struct Tree {
    pub whole: bool,
    pub members: BTreeMap<String, Tree>,
    items: BTreeMap<usize, Tree>,
    every: Option<Box<Tree>>,
}

impl Tree {
    pub fn insert(&mut self, steps: impl IntoIterator<Item = Step>) {
        let leaf = steps.into_iter().fold(self, |tree, step| match step {
            Step::Member(name) => tree.members.entry(name).or_default(),
            Step::Item(index) => tree.items.entry(index).or_default(),
            Step::Every => tree.every.get_or_insert_default(),
        });
        leaf.whole = true;
    }
}

impl Projection {
    /// `None` if it would keep everything.
    pub fn new(view: View, mut paths: Vec<Path>) -> Option<Self> {
        paths.sort();
        paths.dedup();
        let name = match view {
            View::Full if paths.is_empty() => return None,
            View::Full => "full",
            View::NoManagedFields => "no-managed-fields",
            View::Metadata => "metadata",
        };
        let text = format!(
            "view[{name}] fields[{}]",
            Vec::from_iter(paths.iter().map(Path::to_string)).join(",")
        );
        let steps = paths.iter().map(|path| path.0.len()).sum();
        let fields = (!paths.is_empty()).then(|| {
            let mut tree = Tree::default();
            for path in [
                "apiVersion",
                "kind",
                "metadata.namespace",
                "metadata.name",
                "metadata.uid",
                "metadata.resourceVersion",
            ] {
                tree.insert(path.split('.').map(|name| Step::Member(name.into())));
            }
            paths.into_iter().for_each(|path| tree.insert(path.0));
            tree
        });
        Some(Self { view, fields, steps, digest: Digest::of(&text), text })
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// About what it takes in memory. Each step can be a node of a map.
    pub fn size(&self) -> usize {
        self.text.len() + self.fields.as_ref().map_or(0, |_| (self.steps + 2) * 1100)
    }

    pub fn apply(&self, json: &str) -> String {
        let viewed = match self.view {
            View::Full => None,
            View::Metadata => rebuild(json, |name, value| {
                matches!(name, "apiVersion" | "kind" | "metadata").then(|| value.into())
            }),
            View::NoManagedFields => rebuild(json, |name, value| match name {
                "metadata" => {
                    rebuild(value, |name, value| (name != "managedFields").then(|| value.into()))
                }
                _ => Some(value.into()),
            }),
        };
        match &self.fields {
            Some(tree) => {
                cut(viewed.as_deref().unwrap_or(json), &[tree]).unwrap_or_else(|| "{}".into())
            }
            None => viewed.unwrap_or_else(|| json.into()),
        }
    }
}

/// `None` if nothing is kept.
fn cut(json: &str, trees: &[&Tree]) -> Option<String> {
    if trees.iter().any(|tree| tree.whole) {
        return Some(json.into());
    }
    let every = trees.iter().filter_map(|tree| tree.every.as_deref());
    let within = |json, trees: Vec<&Tree>| if trees.is_empty() { None } else { cut(json, &trees) };
    if json.starts_with('{') {
        let for_member = |name: &str| {
            trees.iter().filter_map(|tree| tree.members.get(name)).chain(every.clone()).collect()
        };
        return rebuild(json, |name, value| within(value, for_member(name)));
    }
    let for_item = |index| {
        trees.iter().filter_map(|tree| tree.items.get(&index)).chain(every.clone()).collect()
    };
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    let kept: Vec<_> =
        items.iter().enumerate().map(|(index, item)| within(item.get(), for_item(index))).collect();
    // An item with nothing kept still holds the place of those after it.
    let placeholder = |item: &RawValue| if item.get().starts_with('{') { "{}" } else { "null" };
    let last = kept.iter().rposition(Option::is_some)?;
    let texts = kept[..=last]
        .iter()
        .zip(items)
        .map(|(kept, item)| kept.as_deref().unwrap_or(placeholder(item)));
    Some(format!("[{}]", Vec::from_iter(texts).join(",")))
}

/// A JSON object with the members that `keep` gives a value. `None` if there are none.
fn rebuild<'a>(json: &'a str, keep: impl Fn(&str, &'a str) -> Option<String>) -> Option<String> {
    let (Members(members), mut out) = (serde_json::from_str(json).ok()?, String::new());
    for (name, value) in members {
        if let Some(value) = keep(&name, value.get()) {
            let separator = if out.is_empty() { "{" } else { "," };
            out.extend([separator, &serde_json::to_string(&name).ok()?, ":", &value]);
        }
    }
    (!out.is_empty()).then(|| out + "}")
}

impl fmt::Display for Projection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn project(view: View, paths: &[&str], json: &str) -> String {
        Projection::new(view, paths.iter().map(|path| Path::parse(path).unwrap()).collect())
            .unwrap()
            .apply(json)
    }

    #[test]
    fn numbers_and_strings_keep_their_text_and_fields_stay_within_the_view() {
        let json = r#"{"kind":"K","metadata":{"name":"a","managedFields":[1]},"n":[1.10,1e400,9007199254740993],"s":"\u003c"}"#;
        assert_eq!(
            project(View::Full, &["n", "s"], json),
            json.replace(r#","managedFields":[1]"#, "")
        );
        assert_eq!(
            project(View::NoManagedFields, &[], json),
            json.replace(r#","managedFields":[1]"#, "")
        );
        assert_eq!(
            project(View::Metadata, &[], json),
            r#"{"kind":"K","metadata":{"name":"a","managedFields":[1]}}"#
        );
        assert_eq!(
            project(View::Metadata, &["s"], json),
            r#"{"kind":"K","metadata":{"name":"a"}}"#
        );
    }

    fn random_value(rng: &mut fastrand::Rng, depth: u8) -> Value {
        match rng.u8(..if depth == 0 { 3 } else { 9 }) {
            0 => json!(rng.i64(..)),
            1 => json!(rng.choice(["", "\"{", "é\n"]).unwrap()),
            2 => Value::Null,
            3..6 => (0..rng.u8(..4)).map(|_| random_value(rng, depth - 1)).collect(),
            _ => {
                (0..rng.u8(..4)).map(|_| (random_key(rng), random_value(rng, depth - 1))).collect()
            }
        }
    }

    fn random_key(rng: &mut fastrand::Rng) -> &'static str {
        rng.choice(["a", "b", "c.\"d"]).unwrap()
    }

    /// Copies one path from a tree of values into another, with no regard for speed.
    fn copy(from: &Value, steps: &[Step], to: &mut Option<Value>) {
        let Some((step, rest)) = steps.split_first() else { return *to = Some(from.clone()) };
        for (name, child) in from.as_object().into_iter().flatten() {
            let mut kept = to.as_ref().and_then(|to| to.get(name)).cloned();
            if [Step::Every, Step::Member(name.clone())].contains(step) {
                copy(child, rest, &mut kept);
            }
            kept.into_iter().for_each(|kept| to.get_or_insert(json!({}))[name] = kept);
        }
        let items = from.as_array().map_or(&[][..], Vec::as_slice);
        for (index, child) in items
            .iter()
            .enumerate()
            .filter(|(index, _)| [Step::Every, Step::Item(*index)].contains(step))
        {
            let mut kept =
                to.as_ref().and_then(|to| to.get(index)).filter(|kept| !kept.is_null()).cloned();
            copy(child, rest, &mut kept);
            if let Some(kept) = kept {
                let list = to.get_or_insert(json!([])).as_array_mut().unwrap();
                let placeholders = items[..=index]
                    .iter()
                    .map(|item| if item.is_object() { json!({}) } else { Value::Null });
                list.extend(Vec::from_iter(placeholders.skip(list.len())));
                list[index] = kept;
            }
        }
    }

    #[test]
    fn random_paths_agree_with_a_plain_implementation() {
        let (mut rng, mut kept_something) = (fastrand::Rng::with_seed(6), 0);
        for _ in 0..5000 {
            let object = json!({ "a": random_value(&mut rng, 4), "b": random_value(&mut rng, 4) });
            let random_step = |rng: &mut fastrand::Rng| match rng.u8(..4) {
                0 => Step::Every,
                1 => Step::Item(rng.usize(..3)),
                _ => Step::Member(random_key(rng).into()),
            };
            let paths: Vec<_> = (0..rng.u8(1..5))
                .map(|_| Path((0..rng.u8(1..5)).map(|_| random_step(&mut rng)).collect()))
                .collect();
            let mut expected = None;
            paths.iter().for_each(|path| copy(&object, &path.0, &mut expected));
            kept_something += usize::from(expected.is_some());
            let projection = Projection::new(View::Full, paths).unwrap();
            let actual: Value =
                serde_json::from_str(&projection.apply(&format!("{object:#}"))).unwrap();
            assert_eq!(actual, expected.unwrap_or(json!({})), "{projection} of {object}");
        }
        assert!(kept_something > 1000);
    }
}
