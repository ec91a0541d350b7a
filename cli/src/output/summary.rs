//! The few words about an object that fit a table row, whatever its kind.

use jiff::Timestamp;
use serde_json::Value;
use watchgate_client::RawObject;

pub struct Summary {
    /// As in `kubectl get -o name`: `deployment.apps/web`.
    pub qualified_name: String,
    pub status: String,
    pub age: String,
}

impl Summary {
    pub fn of(raw: &RawObject) -> Self {
        let object: Value = raw.decode().unwrap_or_default();
        let kind = object["kind"].as_str().unwrap_or_default().to_lowercase();
        let qualified_name =
            match object["apiVersion"].as_str().and_then(|text| text.split_once('/')) {
                Some((group, _)) => format!("{kind}.{group}/{}", raw.name()),
                None => format!("{kind}/{}", raw.name()),
            };
        let created = object["metadata"]["creationTimestamp"].as_str().and_then(|t| t.parse().ok());
        let seconds = created.map(|created| Timestamp::now().duration_since(created).as_secs());
        Self {
            qualified_name,
            status: status(&object).unwrap_or_else(|| "-".into()),
            age: seconds.map_or_else(|| "-".into(), age),
        }
    }
}

fn status(object: &Value) -> Option<String> {
    if object["metadata"]["deletionTimestamp"].is_string() {
        return Some("Terminating".into());
    }
    if let Some(phase) = object["status"]["phase"].as_str() {
        return Some(phase.into());
    }
    object["status"]["conditions"].as_array()?.iter().find_map(|condition| {
        let name = condition["type"].as_str()?;
        let prefix = if condition["status"] == "True" { "" } else { "Not" };
        ["Ready", "Available", "Established", "Complete"]
            .contains(&name)
            .then(|| format!("{prefix}{name}"))
    })
}

pub fn age(seconds: i64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds.max(0) / size)
}
