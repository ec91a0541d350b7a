//! What `--for` takes, with kubectl's syntax and meaning.

use std::str::FromStr;

use jsonpath_rust::JsonPath;
use serde_json::Value;
use watchgate_client::RawObject;

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    Create,
    Delete,
    Condition {
        name: String,
        status: String,
    },
    /// A standard JSONPath, and the value that it must have, if not just any.
    Path(String, Option<String>),
}

impl FromStr for Goal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (word, rest) = text.split_once('=').unwrap_or((text, ""));
        match (word.to_lowercase().as_str(), rest) {
            ("create", "") => Ok(Self::Create),
            ("delete", "") => Ok(Self::Delete),
            ("condition", _) if !rest.is_empty() => {
                let (name, status) = rest.split_once('=').unwrap_or((rest, "True"));
                Ok(Self::Condition { name: name.into(), status: status.into() })
            }
            ("jsonpath", _) if !rest.is_empty() => {
                let unquoted = |text: &'_ str| text.trim_matches(['\'', '"']).to_owned();
                let end = rest.rfind(['}', ']']).unwrap_or(0);
                let (path, value) = match rest[end..].find('=') {
                    Some(at) => (
                        &rest[..end + at],
                        Some(unquoted(rest[end + at..].trim_start_matches('='))),
                    ),
                    None => (rest, None),
                };
                let path = standard_path(unquoted(path).trim_matches(['{', '}']));
                Value::Null.query(&path).map_err(|_| "the JSONPath is malformed")?;
                Ok(Self::Path(path, value))
            }
            _ => {
                Err("expected create, delete, condition=NAME[=VALUE] or jsonpath={PATH}[=VALUE]"
                    .into())
            }
        }
    }
}

/// kubectl's names may hold `-`, `/` and `\.`, which the standard takes only in brackets.
fn standard_path(kubectl: &str) -> String {
    let (mut path, mut name, mut depth) = (String::from("$"), String::new(), 0_usize);
    let mut chars = kubectl.trim_start_matches('$').chars().chain(['.']).peekable();
    while let Some(c) = chars.next() {
        if depth == 0 && matches!(c, '.' | '[') && !name.is_empty() {
            let name = std::mem::take(&mut name);
            path += &if name == "*" { "[*]".into() } else { format!("[{}]", Value::from(name)) };
        }
        depth += usize::from(c == '[');
        match c {
            _ if depth > 0 => path.push(c),
            '\\' => name.extend(chars.next()),
            '.' => path.extend(chars.next_if_eq(&'.').map(|_| "..")),
            _ => name.push(c),
        }
        depth = depth.saturating_sub(usize::from(c == ']'));
    }
    path
}

impl Goal {
    /// `first` is the object when the wait began, and `now` is the one under that name now.
    pub fn is_met(&self, first: Option<&RawObject>, now: Option<&RawObject>) -> bool {
        let Some(now) = now else { return *self == Self::Delete };
        match self {
            Self::Delete => first.is_some_and(|first| first.uid() != now.uid()),
            _ => self.is_met_by(&now.decode().unwrap_or_default()),
        }
    }

    fn is_met_by(&self, object: &Value) -> bool {
        match self {
            Self::Create => true,
            Self::Delete => false,
            Self::Condition { name, status } => {
                let is = |value: &Value, text: &str| {
                    value.as_str().is_some_and(|v| v.eq_ignore_ascii_case(text))
                };
                let mut conditions =
                    object["status"]["conditions"].as_array().into_iter().flatten();
                conditions.find(|condition| is(&condition["type"], name)).is_some_and(|condition| {
                    // As in kubectl, a condition whose observedGeneration is behind does not count.
                    let observed =
                        [condition, &object["status"]].map(|at| at["observedGeneration"].as_i64());
                    let generation = object["metadata"]["generation"].as_i64();
                    is(&condition["status"], status)
                        && observed[0].or(observed[1]).is_none_or(|o| Some(o) >= generation)
                })
            }
            Self::Path(path, wanted) => {
                let found = object.query(path).unwrap_or_default();
                let text =
                    |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
                !found.is_empty()
                    && wanted.as_ref().is_none_or(|w| found.iter().all(|v| text(v) == *w))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn goals_mean_what_they_mean_to_kubectl() {
        let object = json!({
            "metadata": { "generation": 2, "labels": { "a.io/b-c": "x" } },
            "status": { "replicas": 3, "conditions": [
                { "type": "Ready", "status": "True" },
                { "type": "Old", "status": "True", "observedGeneration": 1 },
            ]},
        });
        for (goal, met) in [
            ("condition=ready", true),
            ("condition=Ready=false", false),
            ("condition=Old", false),
            ("jsonpath={.status.replicas}=3", true),
            ("jsonpath='{.status.replicas}'=4", false),
            ("jsonpath=.status.replicas=3", true),
            ("jsonpath={.status.phase}", false),
            ("jsonpath={..replicas}==3", true),
            ("jsonpath={.metadata.labels.*}=x", true),
            (r"jsonpath={.metadata.labels.a\.io/b-c}=x", true),
            (r#"jsonpath={.status.conditions[?(@.type=="Ready")].status}=True"#, true),
        ] {
            assert_eq!(goal.parse::<Goal>().unwrap().is_met_by(&object), met, "{goal}");
        }
        for bad in ["ready", "condition=", "jsonpath={.a[}"] {
            assert!(bad.parse::<Goal>().is_err(), "{bad}");
        }
    }
}
