//! The columns that kubectl shows for each kind. kubectl has the apiserver make its tables; these
//! are made from the gateway's cached objects instead.

mod autoscaler;
mod core;
mod custom;
mod pod;
mod workloads;

use std::fmt::Display;

use anyhow::Result;
pub use custom::CustomColumn;
use custom::PrinterColumn;
use jiff::Timestamp;
use kube::core::TypeMeta;
use serde_json::Value;
use watchgate_proto::v1 as pb;

use super::age;

const NONE: &str = "<none>";
const UNKNOWN: &str = "<unknown>";

pub enum Columns {
    BuiltIn(fn(&mut Row, &Value)),
    Printer(Vec<PrinterColumn>),
    Custom(Vec<CustomColumn>),
}

impl Columns {
    /// For a kind whose own columns are not known.
    pub const GENERIC: Self = Self::BuiltIn(generic);

    /// `None` for a group that a CRD could define.
    pub fn built_in(TypeMeta { api_version, kind }: &TypeMeta) -> Option<Self> {
        Some(Self::BuiltIn(match (api_version.as_str(), kind.as_str()) {
            ("v1", "ConfigMap") => core::config_map,
            ("v1" | "events.k8s.io/v1", "Event") => core::event,
            ("v1", "Namespace") => core::namespace,
            ("v1", "Node") => core::node,
            ("v1", "PersistentVolumeClaim") => core::claim,
            ("v1", "Pod") => pod::pod,
            ("v1", "ReplicationController") => workloads::replication_controller,
            ("v1", "Secret") => core::secret,
            ("v1", "Service") => core::service,
            ("apps/v1", "DaemonSet") => workloads::daemon_set,
            ("apps/v1", "Deployment") => workloads::deployment,
            ("apps/v1", "ReplicaSet") => workloads::replica_set,
            ("apps/v1", "StatefulSet") => workloads::stateful_set,
            ("autoscaling/v2", "HorizontalPodAutoscaler") => autoscaler::autoscaler,
            ("batch/v1", "CronJob") => workloads::cron_job,
            ("batch/v1", "Job") => workloads::job,
            _ if api_version.contains('.') => return None,
            _ => generic,
        }))
    }

    /// Also returns why any of the columns cannot be shown.
    pub fn of_crd(definitions: Vec<pb::PrinterColumn>) -> (Self, Vec<String>) {
        let (mut columns, mut problems) = (Vec::new(), Vec::new());
        for definition in definitions {
            match PrinterColumn::new(definition) {
                Ok(column) => columns.push(column),
                Err(problem) => problems.push(format!("{problem:#}")),
            }
        }
        (if columns.is_empty() { Self::GENERIC } else { Self::Printer(columns) }, problems)
    }

    pub fn fill(&self, row: &mut Row, object: &Value) -> Result<()> {
        match self {
            Self::BuiltIn(fill) => fill(row, object),
            Self::Printer(columns) => {
                row.name();
                columns.iter().for_each(|column| column.fill(row, object));
            }
            Self::Custom(columns) => columns.iter().try_for_each(|it| it.fill(row, object))?,
        }
        Ok(())
    }
}

/// One object's cells. Every object of a kind gives the same headers.
pub struct Row {
    /// Each with its header.
    pub cells: Vec<(String, String)>,
    name: String,
    is_wide: bool,
    now: Timestamp,
}

impl Row {
    pub fn new(name: String, is_wide: bool, now: Timestamp) -> Self {
        Self { cells: Vec::new(), name, is_wide, now }
    }

    /// Keeps only the cell's first line.
    pub fn add(&mut self, header: &str, cell: impl Display) {
        let mut cell = cell.to_string();
        if let Some(end) = cell.find(['\n', '\r', '\x0c']) {
            cell.replace_range(end.., "...");
        }
        self.cells.push((header.into(), cell));
    }

    /// A column of `-o wide`.
    fn wide(&mut self, header: &str, cell: impl Display) {
        if self.is_wide {
            self.add(header, cell);
        }
    }

    fn name(&mut self) {
        self.add("NAME", self.name.clone());
    }

    fn age(&mut self, object: &Value) {
        let age = self.since(&object["metadata"]["creationTimestamp"]);
        self.add("AGE", age.as_deref().unwrap_or(UNKNOWN));
    }

    /// `None` if it is not a time.
    fn since(&self, then: &Value) -> Option<String> {
        Some(age(self.now.duration_since(time(then)?).as_secs()))
    }
}

fn generic(row: &mut Row, object: &Value) {
    let by_condition = items(&object["status"]["conditions"]).find_map(|condition| {
        let name = text(&condition["type"]);
        let prefix = if condition["status"] == "True" { "" } else { "Not" };
        ["Ready", "Available", "Established", "Complete"]
            .contains(&name)
            .then(|| format!("{prefix}{name}"))
    });
    let status = or(phase(object), by_condition.as_deref().unwrap_or("-"));
    row.name();
    row.add("STATUS", status);
    row.age(object);
    row.add("VERSION", text(&object["metadata"]["resourceVersion"]));
}

// Kubernetes leaves out a field that has its zero value, so these read a missing one as that.

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or_default()
}

fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

fn or<'a>(text: &'a str, fallback: &'a str) -> &'a str {
    if text.is_empty() { fallback } else { text }
}

fn join(parts: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(parts.into_iter().map(|part| part.to_string())).join(",")
}

/// As `a=b,c=d`.
pub fn labels(map: &Value) -> String {
    let mut pairs = Vec::from_iter(entries(map));
    pairs.sort_by_key(|(key, _)| *key);
    or(&join(pairs.iter().map(|(key, value)| format!("{key}={}", text(value)))), NONE).into()
}

fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

fn phase(object: &Value) -> &str {
    if is_terminating(object) { "Terminating" } else { text(&object["status"]["phase"]) }
}

fn condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == name)
}

fn has_condition(object: &Value, name: &str) -> bool {
    condition(object, name).is_some_and(|condition| condition["status"] == "True")
}
