//! Writes the filter that means what a field selector's term would, for any field.

use serde_json::Value;

use super::Filter;

/// The keys of these maps may have dots.
const MAPS: [&str; 5] = ["annotations", "data", "labels", "matchLabels", "nodeSelector"];
/// Other names that end in `s` are taken for lists, through which no one filter is sure to work.
const NOT_LISTS: [&str; 4] = ["limits", "requests", "resources", "status"];

/// `absent` is what the selector reads a missing field as. `None` if the path makes no sense.
pub(crate) fn equivalent_filter(
    path: &str,
    absent: &str,
    equal: bool,
    value: &str,
) -> Option<String> {
    let may_be_absent = equal == (value == absent);
    let optional = if may_be_absent { "?" } else { "" };
    let (mut field, mut rest) = (String::from("object"), Some(path.trim().trim_start_matches('.')));
    let mut is_map = false;
    while let Some(path) = rest {
        let step;
        (step, rest) = match path.split_once('.') {
            Some((step, rest)) if !is_map => (step, Some(rest)),
            _ => (path, None),
        };
        let (name, index) = match step.strip_suffix(']').and_then(|step| step.split_once('[')) {
            Some((name, index)) => (name, Some(index.parse::<u32>().ok()?)),
            None => (step, None),
        };
        if name.is_empty() || name.contains(['[', ']', '*', '{', '}', '$', '\\']) {
            return None;
        }
        let may_be_list = (name.ends_with('s') && !NOT_LISTS.contains(&name)) || name == "env";
        if index.is_none() && may_be_list && rest.is_some() && !MAPS.contains(&name) {
            return None;
        }
        field += &match is_identifier(name) {
            true => format!(".{optional}{name}"),
            false => format!("[{optional}{}]", Value::from(name)),
        };
        field.extend(index.map(|index| format!("[{optional}{index}]")));
        is_map = MAPS.contains(&name) && index.is_none();
    }
    if may_be_absent {
        field += &format!(".orValue({})", Value::from(absent));
    }
    let may_be_no_string = value.parse::<f64>().is_ok() || value.parse::<bool>().is_ok();
    let field = if may_be_no_string { format!("string({field})") } else { field };
    let filter = format!("{field} {} {}", if equal { "==" } else { "!=" }, Value::from(value));
    Filter::compile(&filter).is_ok().then_some(filter)
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && !matches!(name, "in" | "true" | "false" | "null")
}
