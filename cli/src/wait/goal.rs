//! What `--for` takes, with kubectl's syntax and meaning.

use std::str::FromStr;

use serde_json::Value;
use watchgate_server::jsonpath::{self, Path};

/// Of a value in a message.
const MAX_SHOWN_BYTES: usize = 120;

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    Create,
    Delete,
    Condition(String, Comparison),
    /// Without a comparison, any value will do.
    Path(Path, Option<Comparison>),
}

/// `=VALUE` or `!=VALUE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    equal: bool,
    value: String,
}

impl Comparison {
    /// Splits `text`, which starts with `subject` and then ends or has an `=`.
    fn split<'a>(text: &'a str, subject: &'a str) -> (&'a str, Option<Self>) {
        let Some(value) = text[subject.len()..].strip_prefix('=') else { return (text, None) };
        let negated = subject.strip_suffix('!').filter(|subject| !subject.ends_with('\\'));
        let value = unquoted(value.trim_start_matches('=')).trim().into();
        (negated.unwrap_or(subject), Some(Self { equal: negated.is_none(), value }))
    }

    /// Whether it holds for a value as kubectl prints it, or as JSON.
    fn holds_for(&self, found: &Value) -> bool {
        let is_equal = jsonpath::text(found).trim() == self.value
            || found.is_null() && self.value == "<nil>"
            || !found.is_string()
                && serde_json::from_str(&self.value).is_ok_and(|v: Value| v == *found);
        is_equal == self.equal
    }
}

fn unquoted(text: &str) -> &str {
    text.trim_matches(['\'', '"'])
}

impl FromStr for Goal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (word, rest) = text.split_once('=').unwrap_or((text, ""));
        // As from a shell variable that is not set. It would be met at once.
        if rest.trim_end().ends_with("!=") {
            return Err("!= needs a value; write '' for the empty one".into());
        }
        match (word.to_lowercase().as_str(), rest) {
            ("create", "") => Ok(Self::Create),
            ("delete", "") => Ok(Self::Delete),
            ("condition", _) if !rest.is_empty() => {
                let (name, status) =
                    Comparison::split(rest, rest.split('=').next().unwrap_or(rest));
                let is_true = || Comparison { equal: true, value: "True".into() };
                Ok(Self::Condition(name.trim().into(), status.unwrap_or_else(is_true)))
            }
            ("jsonpath", _) if !rest.is_empty() => {
                let (path, value) = Comparison::split(rest, jsonpath::split(rest, '=')[0]);
                if ['<', '>'].iter().any(|sign| jsonpath::split(path, *sign).len() > 1) {
                    return Err("a value is compared only with = or !=".into());
                }
                Ok(Self::Path(unquoted(path).parse().map_err(|error| format!("{error}"))?, value))
            }
            _ => {
                Err("expected create, delete, condition=NAME[=VALUE] or jsonpath={PATH}[=VALUE]"
                    .into())
            }
        }
    }
}

impl Goal {
    /// Why an object that exists does not meet this goal. `None` if it does.
    pub fn unmet_by(&self, object: &Value) -> Option<String> {
        match self {
            Self::Create => None,
            Self::Delete => Some(match &object["metadata"]["finalizers"] {
                held @ Value::Array(_) if object["metadata"]["deletionTimestamp"].is_string() => {
                    format!("it is held by the finalizers {}", shown(held))
                }
                _ => "it still exists".into(),
            }),
            Self::Condition(name, status) => unmet_condition(object, name, status),
            Self::Path(path, wanted) => unmet_path(object, path, wanted.as_ref()),
        }
    }
}

fn unmet_condition(object: &Value, name: &str, status: &Comparison) -> Option<String> {
    let is = |value: &Value, text: &str| {
        value.as_str().is_some_and(|value| value.to_lowercase() == text.to_lowercase())
    };
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    let Some(condition) = conditions.find(|c| is(&c["type"], name) && c["status"].is_string())
    else {
        return Some(format!("it has no condition {name}"));
    };
    // As in kubectl, a condition whose observedGeneration is behind does not count.
    let observed = [condition, &object["status"]].map(|at| at["observedGeneration"].as_i64());
    let generations = observed[0].or(observed[1]).zip(object["metadata"]["generation"].as_i64());
    if let Some((observed, current)) = generations.filter(|(observed, current)| observed < current)
    {
        return Some(format!("{name} is from generation {observed}, not {current}"));
    }
    (is(&condition["status"], &status.value) != status.equal).then(|| {
        let details = ["status", "reason", "message"].map(|key| shown(&condition[key]));
        let details = details.into_iter().filter(|text| !matches!(text.as_str(), "" | "null"));
        format!("{name} is {}", Vec::from_iter(details).join(": "))
    })
}

fn unmet_path(object: &Value, path: &Path, wanted: Option<&Comparison>) -> Option<String> {
    // kubectl gives up on a list that is too short, but that list may be about to grow.
    let found = path.find_lenient(object).unwrap_or_default();
    if found.is_empty() {
        let cause = path.find(object).err().map(|error| format!(": {error}"));
        return Some(format!("{path} is not set{}", cause.unwrap_or_default()));
    }
    let wanted = wanted?;
    let wrong = found.into_iter().find(|value| !wanted.holds_for(value))?;
    Some(match object["kind"] == "Secret" {
        true => format!("{path} is not as wanted"),
        false => format!("{path} is {}", shown(wrong)),
    })
}

fn shown(value: &Value) -> String {
    let text = jsonpath::text(value);
    let (start, rest) = text.split_at(text.floor_char_boundary(MAX_SHOWN_BYTES));
    format!("{start}{}", if rest.is_empty() { "" } else { "..." })
}

/// `tests/e2e/wait.rs` compares goals with kubectl. These are the ones that kubectl does not take.
#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_unmet_goal_says_why() {
        let object = json!({
            "metadata": { "generation": 2, "labels": { "a.io/b": "x=y" } },
            "status": { "replicas": 3, "ips": ["a", "a"], "conditions": [
                { "type": "Ready", "status": "False", "reason": "Pulling" },
                { "type": "Old", "status": "True", "observedGeneration": 1 },
            ]},
        });
        for (goal, expected) in [
            ("condition=Ready", "Ready is False: Pulling"),
            ("condition=Ready != true", ""),
            ("jsonpath={.status.conditions[?(@.observedGeneration>0)].type}=Old", ""),
            ("condition=Ready!=false", "Ready is False: Pulling"),
            ("condition=New!=True", "it has no condition New"),
            ("condition=Old", "Old is from generation 1, not 2"),
            ("jsonpath='{.status.replicas}'=4", ".status.replicas is 3"),
            ("jsonpath={..replicas}==3", ""),
            ("jsonpath={.status.replicas}!=0", ""),
            ("jsonpath=.status.replicas!=3", ".status.replicas is 3"),
            ("jsonpath={.status.phase}!=Pending", ".status.phase is not set"),
            ("jsonpath={.status.ips[*]}=a", ""),
            (r#"jsonpath={.status.ips}=["a", "a"]"#, ""),
            (
                "jsonpath={.status.ips[2]}",
                ".status.ips[2] is not set: index 2 is outside a list of 2",
            ),
            ("jsonpath={.metadata.labels['a.io/b']}=x=y", ""),
        ] {
            let unmet = goal.parse::<Goal>().unwrap().unmet_by(&object);
            assert_eq!(unmet.unwrap_or_default(), expected, "{goal}");
        }
        let unfinished =
            ["ready", "condition=", "condition=Ready!=", "jsonpath={.a}!=", "jsonpath={.a[}"];
        let unsupported =
            ["jsonpath=.a>=1", "jsonpath={.a}>1", "jsonpath=.a>2", "jsonpath=.a.length()=1"];
        for bad in unfinished.into_iter().chain(unsupported) {
            assert!(bad.parse::<Goal>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_secret_s_value_is_not_shown() {
        let secret = json!({ "kind": "Secret", "data": { "key": "aHVudGVyMg==" } });
        let unmet = "jsonpath={.data.key}=x".parse::<Goal>().unwrap().unmet_by(&secret);
        assert_eq!(unmet.unwrap(), ".data.key is not as wanted");
    }
}
