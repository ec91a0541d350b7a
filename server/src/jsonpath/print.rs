//! Values as Go prints them, so that a script gets the same bytes as from kubectl.

use std::borrow::Cow;

use serde_json::{Number, Value};

/// A value as `kubectl get -o jsonpath` prints it: a string bare, and a map or list as JSON.
pub fn text(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        Value::Number(value) => number(value, -4..6, 2).into(),
        _ => json(value).into(),
    }
}

/// Go sorts a map's keys, and escapes what HTML and JavaScript would interpret.
fn json(value: &Value) -> String {
    match value {
        Value::Null | Value::Bool(_) => value.to_string(),
        Value::Number(value) => number(value, -6..21, 1),
        Value::String(_) => ['<', '>', '&', '\u{2028}', '\u{2029}']
            .into_iter()
            .fold(value.to_string(), |text, c| text.replace(c, &format!("\\u{:04x}", c as u32))),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(json)).join(",")),
        Value::Object(members) => {
            let mut members = Vec::from_iter(members);
            members.sort_by_key(|(name, _)| *name);
            let members = members
                .into_iter()
                .map(|(name, value)| format!("{}:{}", json(&name.as_str().into()), json(value)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
    }
}

/// A float whose exponent is outside `plain` is written with it, in at least `width` digits.
fn number(number: &Number, plain: std::ops::Range<i32>, width: usize) -> String {
    let Some(float) = number.as_f64().filter(|_| !number.is_i64()) else {
        return number.to_string();
    };
    let scientific = format!("{float:e}");
    let parts = scientific.split_once('e').and_then(|(digits, e)| Some((digits, e.parse().ok()?)));
    match parts.filter(|(_, exponent)| !plain.contains(exponent)) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+0width$}", width = width + 1),
        None => float.to_string(),
    }
}
