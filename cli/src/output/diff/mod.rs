//! `watch -o diff`: what changed, when, and who did it.

mod changes;
mod managers;

use std::collections::HashMap;

use anyhow::Result;
use changes::{Change, Step};
use jiff::Timestamp;
use serde_json::Value;
use watchgate_client::RawObject;

use super::{Summary, printable};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const MASK: &str = "***";

/// The codes of a terminal's styles.
const BOLD: u8 = 1;
const RED: u8 = 31;
const GREEN: u8 = 32;

pub struct Diff {
    /// The last state of each object, by its `title`.
    previous: HashMap<String, RawObject>,
    has_colour: bool,
}

impl Diff {
    pub fn new(has_colour: bool) -> Self {
        Self { previous: HashMap::new(), has_colour }
    }

    pub fn remember(&mut self, object: RawObject) {
        self.previous.insert(title(&object), object);
    }

    /// The lines for an object that was added or modified.
    pub fn changed(&mut self, event: &str, raw: &RawObject, at: Timestamp) -> Result<Vec<String>> {
        let (title, new) = (title(raw), raw.decode::<Value>()?);
        // What it remembers of an object that was added in the past is from later.
        let old = self.previous.insert(title.clone(), raw.clone()).filter(|_| event != "ADDED");
        let old: Option<Value> = old.map(|old| old.decode()).transpose()?;
        let is_secret = new["apiVersion"] == "v1" && new["kind"] == "Secret";
        let mut changes = old.as_ref().map(|old| changes::between(old, &new)).unwrap_or_default();
        changes.retain(|change| !is_bookkeeping(&change.path));

        let mut heading = format!("{at:.3} {event} {title}");
        let managers = managers::of_change(old.as_ref(), &new, &changes);
        if !managers.is_empty() {
            heading += &format!(" by {}", managers.join(" or "));
        }
        let mut lines = vec![self.paint(BOLD, &heading)];
        for change in &changes {
            let is_masked = is_secret && may_hold_secret(&change.path);
            lines.extend(
                describe(change, is_masked).iter().map(|(style, it)| self.paint(*style, it)),
            );
        }
        Ok(lines)
    }

    /// The line for an object that left the watch. Nothing records who deleted it.
    pub fn left(&mut self, event: &str, object: &RawObject, at: Timestamp) -> Vec<String> {
        let title = title(object);
        self.previous.remove(&title);
        vec![self.paint(BOLD, &format!("{at:.3} {event} {title}"))]
    }

    fn paint(&self, style: u8, text: &str) -> String {
        let text = printable(text);
        if self.has_colour { format!("\x1b[{style}m{text}\x1b[0m") } else { text }
    }
}

fn title(object: &RawObject) -> String {
    let name = Summary::of(object).qualified_name;
    if object.namespace().is_empty() { name } else { format!("{name} in {}", object.namespace()) }
}

/// These change with every write, or repeat what the other changes say.
fn is_bookkeeping(path: &[Step<'_>]) -> bool {
    use Step::Field;
    matches!(
        path,
        [Field("metadata"), Field("managedFields" | "resourceVersion" | "generation"), ..]
            | [Field("metadata"), Field("annotations"), Field(LAST_APPLIED)]
    )
}

/// Tools copy a Secret's data to annotations of their own, some of them encoded or compressed, so
/// no annotation is safe to show.
fn may_hold_secret(path: &[Step<'_>]) -> bool {
    match path {
        [Step::Field("metadata"), Step::Field("annotations"), ..] => true,
        [Step::Field("metadata" | "type" | "immutable"), ..] => false,
        _ => true,
    }
}

/// Each line with its style.
fn describe(Change { path, old, new }: &Change<'_>, is_masked: bool) -> Vec<(u8, String)> {
    let path = String::from_iter(path.iter().map(Step::to_string));
    let line = |is_added: bool, place: &str, value: &str| match is_added {
        true => (GREEN, format!("  + {path}{place}: {value}")),
        false => (RED, format!("  - {path}{place}: {value}")),
    };
    let texts = old.and_then(Value::as_str).zip(new.and_then(Value::as_str));
    // Of a file in a ConfigMap, only the lines that changed.
    if let Some((old, new)) = texts.filter(|(old, _)| !is_masked && old.trim_end().contains('\n')) {
        let [old, new] = [old, new].map(|text| Vec::from_iter(text.split('\n')));
        let edits = changes::edits(&old, &new).into_iter().map(|(is_added, index)| {
            let text = if is_added { new[index] } else { old[index] };
            line(is_added, &format!(", line {}", index + 1), text)
        });
        return edits.collect();
    }
    let show = |value: &Value| if is_masked { MASK.into() } else { value.to_string() };
    let sides = [(false, *old), (true, *new)].into_iter();
    sides.filter_map(|(is_added, value)| Some(line(is_added, "", &show(value?)))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use watchgate_proto::v1::KubeObject;

    use super::*;

    fn diff(old: Value, new: Value, has_colour: bool) -> Vec<String> {
        let raw = |spec: Value| {
            let json = json!({ "apiVersion": "v1", "kind": "Pod", "spec": spec }).to_string();
            RawObject::from(KubeObject { name: "a".into(), json, ..KubeObject::default() })
        };
        let mut diff = Diff::new(has_colour);
        diff.remember(raw(old));
        diff.changed("MODIFIED", &raw(new), Timestamp::UNIX_EPOCH).unwrap()
    }

    #[test]
    fn an_insertion_does_not_change_the_items_or_lines_after_it() {
        let (a, b) = (json!({ "name": "a", "n": 1 }), json!({ "name": "b", "n": 1 }));
        let old = json!({ "named": [b], "args": ["x", "z"], "a.b": "1\n3\n" });
        let new = json!({ "named": [a, { "name": "b", "n": 2 }], "args": ["x", "y", "z"], "a.b": "1\n2\n3\n" });
        assert_eq!(
            diff(old, new, false),
            [
                "1970-01-01T00:00:00.000Z MODIFIED pod/a",
                r#"  - .spec.named[?(@.name=="b")].n: 1"#,
                r#"  + .spec.named[?(@.name=="b")].n: 2"#,
                r#"  + .spec.named[?(@.name=="a")]: {"name":"a","n":1}"#,
                r#"  + .spec.args[1]: "y""#,
                r"  + .spec.a\.b, line 2: 2",
            ]
        );
    }

    #[test]
    fn a_new_order_and_an_empty_value_are_changes() {
        let (a, b) = (json!({ "name": "a" }), json!({ "name": "b" }));
        assert!(diff(json!([a, b]), json!([b, a]), false).len() > 1);
        assert_eq!(diff(json!({}), json!({ "x": {} }), false)[1..], ["  + .spec.x: {}"]);
    }

    #[test]
    fn only_our_own_colours_reach_the_terminal() {
        let lines = diff(json!("a\nb"), json!("a\n\x1b[2J"), true);
        assert_eq!(lines[2], "\x1b[32m  + .spec, line 2: \\u{1b}[2J\x1b[0m");
    }
}
