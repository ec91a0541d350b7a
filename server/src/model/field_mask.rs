//! A set of paths into an object, and the part of its JSON that they select.

use std::{
    collections::{BTreeMap, HashSet},
    ptr,
};

use serde_json::{Value, value::RawValue};

use super::{body::METADATA_MEMBERS, json::retain_members};

/// Cutting scans a text once for each level of the mask.
const MAX_DEPTH: usize = 32;

/// One step of a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    Member(String),
    Item(usize),
    /// Every item of a list, or every member of a map.
    Every,
}

/// Paths, merged into a tree.
#[derive(Clone, Default)]
pub(crate) struct FieldMask {
    /// A path ends here, which selects everything below.
    whole: bool,
    members: BTreeMap<String, FieldMask>,
    items: BTreeMap<usize, FieldMask>,
    every: Option<Box<FieldMask>>,
}

impl FieldMask {
    /// The fields that say which object this is, and which version of it.
    pub fn identity() -> Self {
        let mut mask = Self::default();
        ["apiVersion", "kind"].into_iter().for_each(|path| mask.insert_dotted(path));
        for field in ["namespace", "name", "uid", "resourceVersion"] {
            mask.insert_dotted(&format!("metadata.{field}"));
        }
        mask
    }

    pub fn insert(&mut self, steps: impl IntoIterator<Item = Step>) {
        let leaf = steps.into_iter().fold(self, |mask, step| match step {
            Step::Member(name) => mask.members.entry(name).or_default(),
            Step::Item(index) => mask.items.entry(index).or_default(),
            Step::Every => mask.every.get_or_insert_default(),
        });
        leaf.whole = true;
    }

    /// The mask that selects these parts of `root`, which are told apart by their addresses.
    pub fn selecting(root: &Value, parts: &[&Value]) -> Self {
        let parts = parts.iter().copied().map(ptr::from_ref).collect();
        Self::leading_to(&parts, root, 0).unwrap_or_default()
    }

    /// `None` if none of the parts is within `value`.
    fn leading_to(parts: &HashSet<*const Value>, value: &Value, depth: usize) -> Option<Self> {
        let whole = Self { whole: true, ..Self::default() };
        if parts.contains(&ptr::from_ref(value)) {
            return Some(whole);
        }
        let (mut mask, within) = (Self::default(), |v| Self::leading_to(parts, v, depth + 1));
        for (name, member) in value.as_object().into_iter().flatten() {
            mask.members.extend(within(member).map(|inner| (name.clone(), inner)));
        }
        for (index, item) in value.as_array().into_iter().flatten().enumerate() {
            mask.items.extend(within(item).map(|inner| (index, inner)));
        }
        let is_empty = mask.members.is_empty() && mask.items.is_empty();
        (!is_empty).then_some(if depth < MAX_DEPTH { mask } else { whole })
    }

    /// Also selects what `other` does.
    pub fn merge(&mut self, other: &Self) {
        self.whole |= other.whole;
        for (name, inner) in &other.members {
            self.members.entry(name.clone()).or_default().merge(inner);
        }
        for (index, inner) in &other.items {
            self.items.entry(*index).or_default().merge(inner);
        }
        if let Some(inner) = &other.every {
            self.every.get_or_insert_default().merge(inner);
        }
    }

    /// Whether it selects nothing but the kind and the metadata.
    pub fn is_within_metadata(&self) -> bool {
        !self.whole
            && self.every.is_none()
            && self.members.keys().all(|name| METADATA_MEMBERS.contains(&name.as_str()))
    }

    pub(super) fn insert_dotted(&mut self, path: &str) {
        self.insert(path.split('.').map(|name| Step::Member(name.into())));
    }

    pub(super) fn apply(&self, json: &str) -> String {
        cut(json, &[self], &[]).unwrap_or_else(|| "{}".into())
    }

    /// `None` if it selects everything.
    pub(super) fn named_members(&self) -> Option<impl Iterator<Item = (&str, &Self)>> {
        (!self.whole).then(|| self.members.iter().map(|(name, mask)| (name.as_str(), mask)))
    }
}

/// The part of `json` that any of the masks selects. `None` if that is nothing.
///
/// If `json` is an item, `of_list` has its list's masks. The members that those name count for each
/// item, so that `containers.name` means what it does in `kubectl explain`.
fn cut(json: &str, masks: &[&FieldMask], of_list: &[&FieldMask]) -> Option<String> {
    if masks.iter().any(|mask| mask.whole) {
        return Some(json.into());
    }
    let every = masks.iter().filter_map(|mask| mask.every.as_deref());
    let within = |json, masks: Vec<&FieldMask>, of_list: &[&FieldMask]| {
        if masks.is_empty() && of_list.is_empty() { None } else { cut(json, &masks, of_list) }
    };
    if json.starts_with('{') {
        let for_member = |name: &str| {
            let named = masks.iter().chain(of_list).filter_map(|mask| mask.members.get(name));
            named.chain(every.clone()).collect()
        };
        return retain_members(json, |name, value| within(value, for_member(name), &[]));
    }
    let for_item = |index| {
        masks.iter().filter_map(|mask| mask.items.get(&index)).chain(every.clone()).collect()
    };
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    let naming = Vec::from_iter(masks.iter().copied().filter(|mask| !mask.members.is_empty()));
    let kept = items.iter().enumerate().map(|(at, item)| within(item.get(), for_item(at), &naming));
    let kept = Vec::from_iter(kept);
    // An item of which nothing is kept leaves a placeholder, so that later ones keep their index.
    let placeholder = |item: &RawValue| if item.get().starts_with('{') { "{}" } else { "null" };
    let last = kept.iter().rposition(Option::is_some)?;
    let texts = kept[..=last]
        .iter()
        .zip(items)
        .map(|(kept, item)| kept.as_deref().unwrap_or(placeholder(item)));
    Some(format!("[{}]", Vec::from_iter(texts).join(",")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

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
        for (index, child) in items.iter().enumerate() {
            let rest = match step {
                Step::Member(_) if child.is_object() => steps,
                _ if [Step::Every, Step::Item(index)].contains(step) => rest,
                _ => continue,
            };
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
                .map(|_| Vec::from_iter((0..rng.u8(1..5)).map(|_| random_step(&mut rng))))
                .collect();
            let mut expected = None;
            paths.iter().for_each(|path| copy(&object, path, &mut expected));
            kept_something += usize::from(expected.is_some());
            let mut mask = FieldMask::default();
            paths.iter().for_each(|path| mask.insert(path.clone()));
            let actual: Value = serde_json::from_str(&mask.apply(&format!("{object:#}"))).unwrap();
            assert_eq!(actual, expected.unwrap_or(json!({})), "{paths:?} of {object}");
        }
        assert!(kept_something > 1000);
    }
}
