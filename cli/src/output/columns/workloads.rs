//! The columns of the kinds that run Pods.

use serde_json::Value;

use super::{
    NONE, Row, age, entries, has_condition, is_terminating, items, join, labels, number, or, text,
    time,
};

pub fn deployment(row: &mut Row, object: &Value) {
    let (spec, status) = (&object["spec"], &object["status"]);
    row.name();
    row.add("READY", ready(object));
    row.add("UP-TO-DATE", number(&status["updatedReplicas"]));
    row.add("AVAILABLE", number(&status["availableReplicas"]));
    row.age(object);
    containers(row, spec);
    row.wide("SELECTOR", selector(spec));
}

pub fn stateful_set(row: &mut Row, object: &Value) {
    row.name();
    row.add("READY", ready(object));
    row.age(object);
    containers(row, &object["spec"]);
}

pub fn replica_set(row: &mut Row, object: &Value) {
    replicas(row, object);
    row.wide("SELECTOR", selector(&object["spec"]));
}

pub fn replication_controller(row: &mut Row, object: &Value) {
    replicas(row, object);
    row.wide("SELECTOR", labels(&object["spec"]["selector"]));
}

pub fn daemon_set(row: &mut Row, object: &Value) {
    let (spec, status) = (&object["spec"], &object["status"]);
    row.name();
    row.add("DESIRED", number(&status["desiredNumberScheduled"]));
    row.add("CURRENT", number(&status["currentNumberScheduled"]));
    row.add("READY", number(&status["numberReady"]));
    row.add("UP-TO-DATE", number(&status["updatedNumberScheduled"]));
    row.add("AVAILABLE", number(&status["numberAvailable"]));
    row.add("NODE SELECTOR", labels(&spec["template"]["spec"]["nodeSelector"]));
    row.age(object);
    containers(row, spec);
    row.wide("SELECTOR", selector(spec));
}

pub fn job(row: &mut Row, object: &Value) {
    let (spec, status) = (&object["spec"], &object["status"]);
    let first_of =
        |names: &[&'static str]| names.iter().copied().find(|it| has_condition(object, it));
    let state = first_of(&["Complete", "Failed"])
        .or(is_terminating(object).then_some("Terminating"))
        .or(first_of(&["Suspended", "FailureTarget", "SuccessCriteriaMet"]));
    let wanted = match (spec["completions"].as_i64(), number(&spec["parallelism"])) {
        (Some(completions), _) => completions.to_string(),
        (None, parallelism @ 2..) => format!("1 of {parallelism}"),
        (None, _) => "1".into(),
    };
    let end = time(&status["completionTime"]).unwrap_or(row.now);
    let duration = time(&status["startTime"]).map(|start| age(end.duration_since(start).as_secs()));
    row.name();
    row.add("STATUS", state.unwrap_or("Running"));
    row.add("COMPLETIONS", format!("{}/{wanted}", number(&status["succeeded"])));
    row.add("DURATION", duration.unwrap_or_default());
    row.age(object);
    containers(row, spec);
    row.wide("SELECTOR", selector(spec));
}

pub fn cron_job(row: &mut Row, object: &Value) {
    let (spec, status) = (&object["spec"], &object["status"]);
    row.name();
    row.add("SCHEDULE", text(&spec["schedule"]));
    row.add("TIMEZONE", or(text(&spec["timeZone"]), NONE));
    row.add("SUSPEND", if spec["suspend"] == true { "True" } else { "False" });
    row.add("ACTIVE", items(&status["active"]).len());
    row.add("LAST SCHEDULE", row.since(&status["lastScheduleTime"]).unwrap_or(NONE.into()));
    row.age(object);
    containers(row, &spec["jobTemplate"]["spec"]);
    row.wide("SELECTOR", selector(&spec["jobTemplate"]["spec"]));
}

fn ready(object: &Value) -> String {
    format!(
        "{}/{}",
        number(&object["status"]["readyReplicas"]),
        number(&object["spec"]["replicas"])
    )
}

fn replicas(row: &mut Row, object: &Value) {
    row.name();
    row.add("DESIRED", number(&object["spec"]["replicas"]));
    row.add("CURRENT", number(&object["status"]["replicas"]));
    row.add("READY", number(&object["status"]["readyReplicas"]));
    row.age(object);
    containers(row, &object["spec"]);
}

fn containers(row: &mut Row, spec: &Value) {
    let containers = items(&spec["template"]["spec"]["containers"]);
    row.wide("CONTAINERS", join(containers.clone().map(|container| text(&container["name"]))));
    row.wide("IMAGES", join(containers.map(|container| text(&container["image"]))));
}

/// The spec's label selector, as `-l` takes it.
fn selector(spec: &Value) -> String {
    let equalities = entries(&spec["selector"]["matchLabels"])
        .map(|(key, value)| (key.as_str(), format!("{key}={}", text(value))));
    let expressions = items(&spec["selector"]["matchExpressions"]).map(|expression| {
        let key = text(&expression["key"]);
        let mut values = Vec::from_iter(items(&expression["values"]).map(text));
        values.sort_unstable();
        let term = match text(&expression["operator"]) {
            "Exists" => key.into(),
            "DoesNotExist" => format!("!{key}"),
            operator => format!("{key} {} ({})", operator.to_lowercase(), join(values)),
        };
        (key, term)
    });
    let mut terms = Vec::from_iter(equalities.chain(expressions));
    terms.sort_by_key(|(key, _)| *key);
    or(&join(terms.iter().map(|(_, term)| term)), NONE).into()
}
