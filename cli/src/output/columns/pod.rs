//! A Pod's columns, which sum up its containers.

use serde_json::Value;

use super::{NONE, Row, condition, has_condition, is_terminating, items, number, or, text, time};

pub fn pod(row: &mut Row, pod: &Value) {
    let (spec, status) = (&pod["spec"], &pod["status"]);
    let sidecars = Vec::from_iter(
        items(&spec["initContainers"])
            .filter(|container| container["restartPolicy"] == "Always")
            .map(|container| &container["name"]),
    );
    let is_sidecar = |container: &Value| sidecars.contains(&&container["name"]);
    let has_succeeded = |container: &Value| container["state"]["terminated"]["exitCode"] == 0;
    let is_done = |it: &Value| has_succeeded(it) || is_sidecar(it) && it["started"] == true;

    // Init containers start in order, so the first that is not done holds up the rest.
    let inits = items(&status["initContainerStatuses"]).as_slice();
    let done = inits.iter().take_while(|container| is_done(container)).count();
    let (blocking, reached) = (inits.get(done), inits.iter().take(done + 1));
    let is_initialized = blocking.is_none() || has_condition(pod, "Initialized");
    let (main, counted): (&[Value], Vec<_>) = if is_initialized {
        let main = items(&status["containerStatuses"]).as_slice();
        (main, reached.filter(|container| is_sidecar(container)).chain(main).collect())
    } else {
        (&[], reached.collect())
    };
    let ready = inits[..done].iter().filter(|it| !has_succeeded(it) && it["ready"] == true).count()
        + main.iter().filter(|container| is_ready(container)).count();
    let init_status = blocking.map(|container| match reason(container) {
        Some(reason) if reason != "PodInitializing" => format!("Init:{reason}"),
        _ => format!("Init:{done}/{}", items(&spec["initContainers"]).len()),
    });

    row.name();
    row.add("READY", format!("{ready}/{}", items(&spec["containers"]).len() + sidecars.len()));
    row.add("STATUS", summary(pod, main, init_status));
    row.add("RESTARTS", restarts(row, &counted));
    row.age(pod);
    row.wide("IP", or(text(&status["podIP"]), NONE));
    row.wide("NODE", or(text(&spec["nodeName"]), NONE));
    row.wide("NOMINATED NODE", or(text(&status["nominatedNodeName"]), NONE));
    let gates = items(&spec["readinessGates"]);
    let passed = gates.clone().filter(|gate| has_condition(pod, text(&gate["conditionType"])));
    match gates.len() {
        0 => row.wide("READINESS GATES", NONE),
        all => row.wide("READINESS GATES", format!("{}/{all}", passed.count())),
    }
}

/// The most specific word there is for the Pod's state.
fn summary(pod: &Value, containers: &[Value], init_status: Option<String>) -> String {
    let (phase, pod_reason) = (text(&pod["status"]["phase"]), text(&pod["status"]["reason"]));
    if is_terminating(pod) && pod_reason == "NodeLost" {
        return "Unknown".into();
    }
    if is_terminating(pod) && !matches!(phase, "Succeeded" | "Failed") {
        return "Terminating".into();
    }
    let is_gated =
        condition(pod, "PodScheduled").is_some_and(|it| it["reason"] == "SchedulingGated");
    let of_pod = if is_gated { "SchedulingGated" } else { or(pod_reason, phase) };
    let summary = containers.iter().find_map(reason).or(init_status).unwrap_or(of_pod.into());
    // One container may have completed while another still runs.
    if summary == "Completed" && containers.iter().any(is_ready) {
        return if has_condition(pod, "Ready") { "Running" } else { "NotReady" }.into();
    }
    summary
}

fn is_ready(container: &Value) -> bool {
    container["ready"] == true && container["state"]["running"].is_object()
}

/// Why a container is not running, if it says.
fn reason(container: &Value) -> Option<String> {
    let (waiting, ended) = (&container["state"]["waiting"], &container["state"]["terminated"]);
    match (or(text(&waiting["reason"]), text(&ended["reason"])), number(&ended["signal"])) {
        ("", _) if ended.is_null() => None,
        ("", 0) => Some(format!("ExitCode:{}", number(&ended["exitCode"]))),
        ("", signal) => Some(format!("Signal:{signal}")),
        (reason, _) => Some(reason.into()),
    }
}

fn restarts(row: &Row, containers: &[&Value]) -> String {
    let count: i64 = containers.iter().map(|container| number(&container["restartCount"])).sum();
    let ends =
        containers.iter().map(|container| &container["lastState"]["terminated"]["finishedAt"]);
    match ends.max_by_key(|end| time(end)).and_then(|last| row.since(last)) {
        Some(age) if count > 0 => format!("{count} ({age} ago)"),
        _ => count.to_string(),
    }
}
