//! The columns of the core group's kinds that neither are nor run Pods.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{NONE, Row, UNKNOWN, condition, entries, items, join, labels, number, or, phase, text};

const UNSET: &str = "<unset>";
const ACCESS_MODES: [(&str, &str); 4] = [
    ("ReadWriteOnce", "RWO"),
    ("ReadOnlyMany", "ROX"),
    ("ReadWriteMany", "RWX"),
    ("ReadWriteOncePod", "RWOP"),
];

pub fn config_map(row: &mut Row, object: &Value) {
    row.name();
    row.add("DATA", entries(&object["data"]).chain(entries(&object["binaryData"])).count());
    row.age(object);
}

pub fn secret(row: &mut Row, object: &Value) {
    row.name();
    row.add("TYPE", text(&object["type"]));
    row.add("DATA", entries(&object["data"]).count());
    row.age(object);
}

pub fn namespace(row: &mut Row, object: &Value) {
    row.name();
    row.add("STATUS", phase(object));
    row.age(object);
}

pub fn node(row: &mut Row, object: &Value) {
    let readiness = match condition(object, "Ready") {
        Some(ready) if ready["status"] == "True" => "Ready",
        Some(_) => "NotReady",
        None => "Unknown",
    };
    let cordon = (object["spec"]["unschedulable"] == true).then_some("SchedulingDisabled");
    let roles = entries(&object["metadata"]["labels"]).filter_map(|(key, value)| match &**key {
        "kubernetes.io/role" => value.as_str(),
        _ => key.strip_prefix("node-role.kubernetes.io/"),
    });
    let roles = BTreeSet::from_iter(roles.filter(|role| !role.is_empty()));
    let address = |kind: &str| {
        let found = items(&object["status"]["addresses"]).find(|address| address["type"] == kind);
        found.map_or(NONE, |address| text(&address["address"]))
    };
    let info = &object["status"]["nodeInfo"];
    row.name();
    row.add("STATUS", join([readiness].into_iter().chain(cordon)));
    row.add("ROLES", or(&join(roles), NONE));
    row.age(object);
    row.add("VERSION", text(&info["kubeletVersion"]));
    row.wide("INTERNAL-IP", address("InternalIP"));
    row.wide("EXTERNAL-IP", address("ExternalIP"));
    row.wide("OS-IMAGE", or(text(&info["osImage"]), UNKNOWN));
    row.wide("KERNEL-VERSION", or(text(&info["kernelVersion"]), UNKNOWN));
    row.wide("CONTAINER-RUNTIME", or(text(&info["containerRuntimeVersion"]), UNKNOWN));
}

pub fn service(row: &mut Row, object: &Value) {
    let spec = &object["spec"];
    let external_ips = items(&spec["externalIPs"]).map(text);
    let (external, if_empty) = match text(&spec["type"]) {
        "ExternalName" => (text(&spec["externalName"]).into(), ""),
        "LoadBalancer" => {
            let balancers = items(&object["status"]["loadBalancer"]["ingress"])
                .map(|ingress| or(text(&ingress["ip"]), text(&ingress["hostname"])))
                .filter(|address| !address.is_empty());
            (join(BTreeSet::from_iter(balancers).into_iter().chain(external_ips)), "<pending>")
        }
        _ => (join(external_ips), NONE),
    };
    let ports = items(&spec["ports"]).map(|port| {
        let node_port = port["nodePort"].as_i64().map(|it| format!(":{it}")).unwrap_or_default();
        format!("{}{node_port}/{}", number(&port["port"]), text(&port["protocol"]))
    });
    row.name();
    row.add("TYPE", text(&spec["type"]));
    row.add("CLUSTER-IP", or(text(&spec["clusterIP"]), NONE));
    row.add("EXTERNAL-IP", or(&external, if_empty));
    row.add("PORT(S)", or(&join(ports), NONE));
    row.age(object);
    row.wide("SELECTOR", labels(&spec["selector"]));
}

pub fn claim(row: &mut Row, object: &Value) {
    let (spec, status) = (&object["spec"], &object["status"]);
    let volume = text(&spec["volumeName"]);
    let is_bound = !volume.is_empty();
    let modes = ACCESS_MODES
        .iter()
        .filter(|(mode, _)| is_bound && items(&status["accessModes"]).any(|has| has == mode));
    let beta_class = &object["metadata"]["annotations"]["volume.beta.kubernetes.io/storage-class"];
    row.name();
    row.add("STATUS", phase(object));
    row.add("VOLUME", volume);
    row.add("CAPACITY", if is_bound { or(text(&status["capacity"]["storage"]), "0") } else { "" });
    row.add("ACCESS MODES", join(modes.map(|(_, short)| short)));
    row.add("STORAGECLASS", beta_class.as_str().unwrap_or(text(&spec["storageClassName"])));
    row.add("VOLUMEATTRIBUTESCLASS", spec["volumeAttributesClassName"].as_str().unwrap_or(UNSET));
    row.age(object);
    row.wide("VOLUMEMODE", spec["volumeMode"].as_str().unwrap_or(UNSET));
}

pub fn event(row: &mut Row, object: &Value) {
    // The group events.k8s.io serves the same objects, with other names for some fields.
    let field = |core: &str, renamed: &str| object.get(core).unwrap_or(&object[renamed]);
    let (series, subject) = (&object["series"], field("involvedObject", "regarding"));
    let first_seen = (row.since(field("firstTimestamp", "deprecatedFirstTimestamp")))
        .or(row.since(&object["eventTime"]))
        .unwrap_or(UNKNOWN.into());
    let last_seen = (row.since(&series["lastObservedTime"]))
        .or(row.since(field("lastTimestamp", "deprecatedLastTimestamp")));
    let count = series["count"].as_i64().or(field("count", "deprecatedCount").as_i64());
    let source = field("source", "deprecatedSource");
    let reporter = text(field("reportingComponent", "reportingController"));
    let component = or(text(&source["component"]), reporter);
    let source = match or(text(&source["host"]), text(&object["reportingInstance"])) {
        "" => component.into(),
        instance => format!("{component}, {instance}"),
    };
    let target = format!("{}/{}", text(&subject["kind"]).to_lowercase(), text(&subject["name"]));
    row.add("LAST SEEN", last_seen.as_ref().unwrap_or(&first_seen));
    row.add("TYPE", text(&object["type"]));
    row.add("REASON", text(&object["reason"]));
    row.add("OBJECT", target.trim_end_matches('/'));
    row.wide("SUBOBJECT", text(&subject["fieldPath"]));
    row.wide("SOURCE", source);
    row.add("MESSAGE", text(field("message", "note")).trim());
    row.wide("FIRST SEEN", first_seen);
    row.wide("COUNT", count.unwrap_or(1));
    row.wide("NAME", row.name.clone());
}
