//! A HorizontalPodAutoscaler's columns.

use serde_json::Value;

use super::{NONE, Row, UNKNOWN, items, number, or, text};

const MAX_METRICS: usize = 2;

pub fn autoscaler(row: &mut Row, object: &Value) {
    let (spec, status) = (&object["spec"], &object["status"]);
    let (target, metrics) = (&spec["scaleTargetRef"], items(&spec["metrics"]));
    let shown = (metrics.clone().take(MAX_METRICS).enumerate())
        .map(|(index, wanted)| metric(wanted, &status["currentMetrics"][index]));
    let mut targets = Vec::from_iter(shown).join(", ");
    if metrics.len() > MAX_METRICS {
        targets += &format!(" + {} more...", metrics.len() - MAX_METRICS);
    }
    row.name();
    row.add("REFERENCE", format!("{}/{}", text(&target["kind"]), text(&target["name"])));
    row.add("TARGETS", or(&targets, NONE));
    row.add("MINPODS", number(&spec["minReplicas"]));
    row.add("MAXPODS", number(&spec["maxReplicas"]));
    row.add("REPLICAS", number(&status["currentReplicas"]));
    row.age(object);
}

/// The current value and the target, such as `cpu: 40%/80%`.
fn metric(spec: &Value, status: &Value) -> String {
    let source = match text(&spec["type"]) {
        "Resource" => "resource",
        "ContainerResource" => "containerResource",
        "Pods" => "pods",
        "Object" => "object",
        "External" => "external",
        _ => return "<unknown type>".into(),
    };
    let (target, current) = (&spec[source]["target"], &status[source]["current"]);
    let resource = spec[source]["name"].as_str();
    let is_average = !target["averageValue"].is_null();
    let show = |values: &Value| match (is_average, resource) {
        (true, _) => values["averageValue"].as_str().map(String::from),
        (false, Some(_)) => values["averageUtilization"].as_i64().map(|it| format!("{it}%")),
        (false, None) => values["value"].as_str().map(String::from),
    };
    let (current, target) = (show(current), show(target));
    let both =
        [current.as_deref().unwrap_or(UNKNOWN), target.as_deref().unwrap_or("<auto>")].join("/");
    match resource {
        Some(resource) => format!("{resource}: {both}"),
        None if is_average && source != "pods" => format!("{both} (avg)"),
        None => both,
    }
}
