//! Finds the fields in which two states of an object differ.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    hash::Hash,
    time::Duration,
};

use serde_json::{Map, Value};
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};
use tokio::time::Instant;

/// The fields that Kubernetes' lists most often identify their items by.
const LIST_KEYS: [&str; 2] = ["name", "type"];
/// After this long, a comparison of long texts settles for more edits than are needed.
const TIME_LIMIT: Duration = Duration::from_millis(200);

pub struct Change<'a> {
    pub path: Vec<Step<'a>>,
    /// `None` if the field was added.
    pub old: Option<&'a Value>,
    /// `None` if it was removed.
    pub new: Option<&'a Value>,
}

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Field(&'a str),
    /// An item of a list, and the field that identifies it, if there is one.
    Item {
        index: usize,
        value: &'a Value,
        key: Option<&'static str>,
    },
}

/// As JSONPath.
impl fmt::Display for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(name) => {
                let is_plain = |c: char| c.is_alphanumeric() || "-_/:".contains(c);
                f.write_str(".")?;
                name.chars()
                    .try_for_each(|c| write!(f, "{}{c}", if is_plain(c) { "" } else { r"\" }))
            }
            Self::Item { value, key: Some(key), .. } => write!(f, "[?(@.{key}=={})]", value[*key]),
            Self::Item { index, .. } => write!(f, "[{index}]"),
        }
    }
}

pub fn between<'a>(old: &'a Value, new: &'a Value) -> Vec<Change<'a>> {
    let mut comparison = Comparison::default();
    comparison.values(Some(old), Some(new));
    comparison.changes
}

/// The items to remove from `old` (false) and to add from `new` (true), by their indices there.
pub fn edits<T: Eq + Hash>(old: &[T], new: &[T]) -> Vec<(bool, usize)> {
    let deadline = (Instant::now() + TIME_LIMIT).into_std();
    let operations = capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(deadline));
    let edits = operations.iter().filter(|it| it.tag() != DiffTag::Equal).flat_map(|it| {
        it.old_range().map(|index| (false, index)).chain(it.new_range().map(|index| (true, index)))
    });
    edits.collect()
}

#[derive(Default)]
struct Comparison<'a> {
    path: Vec<Step<'a>>,
    changes: Vec<Change<'a>>,
}

impl<'a> Comparison<'a> {
    fn at(&mut self, step: Step<'a>, old: Option<&'a Value>, new: Option<&'a Value>) {
        self.path.push(step);
        self.values(old, new);
        self.path.pop();
    }

    fn values(&mut self, old: Option<&'a Value>, new: Option<&'a Value>) {
        // A map that comes or goes is shown field by field, but an item of a list in one line.
        let is_field = matches!(self.path.last(), Some(Step::Field(_)));
        match (old, new) {
            _ if old == new => {}
            (Some(Value::Array(old)), Some(Value::Array(new))) => self.lists(old, new),
            (Some(Value::Object(old)), Some(Value::Object(new))) => self.maps(Some(old), Some(new)),
            (Some(Value::Object(map)), None) | (None, Some(Value::Object(map)))
                if is_field && !map.is_empty() =>
            {
                self.maps(old.and(Some(map)), new.and(Some(map)));
            }
            _ => self.changes.push(Change { path: self.path.clone(), old, new }),
        }
    }

    fn maps(&mut self, old: Option<&'a Map<String, Value>>, new: Option<&'a Map<String, Value>>) {
        for (name, value) in old.into_iter().flatten() {
            self.at(Step::Field(name), Some(value), new.and_then(|new| new.get(name)));
        }
        for (name, value) in new.into_iter().flatten() {
            if !old.is_some_and(|old| old.contains_key(name)) {
                self.at(Step::Field(name), None, Some(value));
            }
        }
    }

    fn lists(&mut self, old: &'a [Value], new: &'a [Value]) {
        let found = self.changes.len();
        if let Some(key) = LIST_KEYS.into_iter().find(|key| is_key(old, key) && is_key(new, key)) {
            self.keyed_lists(old, new, key);
        }
        // If that found nothing, the items have no key, or have only changed places.
        if self.changes.len() > found {
            return;
        }
        let step = |index, value| Step::Item { index, value, key: None };
        if old.len() == new.len() {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                self.at(step(index, new), Some(old), Some(new));
            }
            return;
        }
        for (is_added, index) in edits(old, new) {
            match is_added {
                true => self.at(step(index, &new[index]), None, Some(&new[index])),
                false => self.at(step(index, &old[index]), Some(&old[index]), None),
            }
        }
    }

    fn keyed_lists(&mut self, old: &'a [Value], new: &'a [Value], key: &'static str) {
        let step = |index, value| Step::Item { index, value, key: Some(key) };
        let mut unmatched: HashMap<_, _> = new.iter().map(|item| (&item[key], item)).collect();
        for (index, item) in old.iter().enumerate() {
            let now = unmatched.remove(&item[key]);
            self.at(step(index, now.unwrap_or(item)), Some(item), now);
        }
        for (index, item) in new.iter().enumerate() {
            if unmatched.contains_key(&item[key]) {
                self.at(step(index, item), None, Some(item));
            }
        }
    }
}

fn is_key(items: &[Value], key: &str) -> bool {
    let mut seen = HashSet::new();
    items.iter().all(|item| item[key].as_str().is_some_and(|value| seen.insert(value)))
}
