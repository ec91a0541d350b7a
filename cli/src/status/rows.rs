//! A gateway's status as flat rows, which are both its tables and its JSON.

use serde_json::{Map, Value, json};
use watchgate_proto::v1 as pb;

type Row = Map<String, Value>;

pub struct Section {
    pub key: &'static str,
    pub title: &'static str,
    pub rows: Vec<Row>,
}

fn section(key: &'static str, title: &'static str, rows: impl Iterator<Item = Value>) -> Section {
    Section { key, title, rows: rows.map(row).collect() }
}

fn row(value: Value) -> Row {
    serde_json::from_value(value).unwrap_or_default()
}

pub fn totals(status: &pb::GetStatusResponse) -> Row {
    let cluster = status.cluster.clone().unwrap_or_default();
    row(
        json!({ "cluster": cluster.name, "apiserver": cluster.server, "clusterUid": cluster.uid, "version": status.version, "subscriberCount": status.subscriber_count, "referenceCount": status.reference_count }),
    )
}

pub fn summary(status: &pb::GetStatusResponse, subscribers: Section) -> Vec<Section> {
    let informers = status.informers.iter().map(|informer| {
        json!({
            "resource": informer.resource,
            "namespace": if informer.namespace.is_empty() { "*" } else { &informer.namespace },
            "scope": scope(informer),
            "selector": selector(informer),
            "body": match (informer.metadata_only, informer.protobuf) {
                (true, _) => "metadata",
                (_, true) => "protobuf",
                _ => "full",
            },
            "state": state(informer.condition.as_ref().map(pb::Condition::state)),
            "users": informer.users,
            "objects": informer.objects,
            "sizeBytes": informer.bytes,
            "historyBytes": informer.history_bytes,
            "relists": informer.relists,
            "version": informer.resource_version,
            "silentSeconds": seconds(informer.since_answer),
            "trouble": error_message(informer.condition.as_ref()),
        })
    });
    let entries = status.registrars.iter().flat_map(|registrar| {
        let none = registrar.entries.is_empty().then_some(None);
        registrar.entries.iter().map(Some).chain(none).map(|entry| {
            json!({
                "registrar": registrar.name,
                "user": registrar.stream.as_ref().map(|stream| &stream.user),
                "peer": registrar.stream.as_ref().map(|stream| &stream.peer),
                "entry": entry.map(|entry| &entry.id),
                "state": state(entry.map(pb::SubscriberStatus::state)),
                "behind": entry.map(|entry| entry.behind),
                "query": entry.map(|entry| &entry.query),
            })
        })
    });
    let filters = status
        .failing_filters
        .iter()
        .map(|f| json!({ "errors": f.errors, "lastError": f.last_error, "filter": f.filter }));
    let kube_requests =
        status.kube_requests.iter().map(|pb::KubeRequests { pass_reason, count }| {
            let result = if pass_reason.is_empty() { "hit" } else { "pass" };
            json!({ "result": result, "reason": pass_reason, "count": count })
        });
    let kube_requests = section("kubeRequests", "Kubernetes API requests", kube_requests);
    let mut sections = vec![
        section("informers", "Informers", informers),
        section("registrars", "Registrars", entries),
        subscribers,
        section("failingFilters", "Failing filters", filters),
    ];
    sections.extend(Some(kube_requests).filter(|section| !section.rows.is_empty()));
    sections
}

pub fn subscribers(mut subscribers: Vec<pb::SubscriberStatus>) -> Section {
    subscribers.sort_by_key(|subscriber| std::cmp::Reverse(subscriber.behind));
    let rows = subscribers.iter().map(|subscriber| {
        let stream = subscriber.stream.clone().unwrap_or_default();
        json!({
            "behind": subscriber.behind,
            "rpc": stream.rpc,
            "user": stream.user,
            "peer": stream.peer,
            "ageSeconds": seconds(stream.age),
            "state": state(Some(subscriber.state())),
            "entry": subscriber.id,
            "query": subscriber.query,
        })
    });
    section("subscribers", "Subscribers, furthest behind first", rows)
}

fn scope(informer: &pb::InformerStatus) -> &'static str {
    let scopes = [
        (!informer.namespace_selector.is_empty() || informer.namespace.contains(','), "merged"),
        (!informer.name.is_empty(), "name"),
        (!informer.node_name.is_empty(), "node"),
        (!informer.namespace.is_empty(), "namespace"),
    ];
    scopes.into_iter().find(|(applies, _)| *applies).map_or("cluster", |(_, scope)| scope)
}

/// What narrows an informer, apart from its namespace.
fn selector(informer: &pb::InformerStatus) -> String {
    let terms = [
        ("", &informer.namespace_selector),
        ("metadata.name=", &informer.name),
        ("spec.nodeName=", &informer.node_name),
    ];
    let terms = terms.into_iter().filter(|(_, value)| !value.is_empty());
    Vec::from_iter(terms.map(|(field, value)| format!("{field}{value}"))).join(" ")
}

pub fn references(references: &[pb::ReferenceStatus]) -> Section {
    let rows = references.iter().map(|status| {
        let pb::Observer { namespace, name, kind } = status.observer.clone().unwrap_or_default();
        let cause = status
            .since_fired
            .map(|_| status.last_cause().as_str_name().trim_start_matches("TRIGGER_CAUSE_"));
        json!({
            "observer": watchgate_client::Observer::new(namespace, name).to_string(),
            "kind": kind,
            "reference": status.reference.as_ref().map(describe),
            "state": state(status.condition.as_ref().map(pb::Condition::state)),
            "sinceFiredSeconds": seconds(status.since_fired),
            "cause": cause,
            "firedBy": status.last_object,
            "waiting": status.waiting,
            "leaseSeconds": seconds(status.lease),
            "user": status.stream.as_ref().map(|stream| &stream.user),
            "peer": status.stream.as_ref().map(|stream| &stream.peer),
            "trouble": error_message(status.condition.as_ref()),
        })
    });
    section("references", "References", rows)
}

/// A query in the syntax of the command line.
fn describe(query: &pb::Query) -> String {
    let view = (query.view != 0)
        .then(|| query.view().as_str_name().trim_start_matches("VIEW_").to_lowercase());
    let parts = [
        ("", format!("{}{}", query.resource, query.kind)),
        ("/", query.name.clone()),
        (" -n ", query.namespace.clone()),
        (" --namespace-selector ", query.namespace_selector.clone()),
        (" --owner-uid ", query.owner_uid.clone()),
        (" -l ", query.label_selector.clone()),
        (" --field-selector ", query.field_selector.clone()),
        (" --filter ", query.filter.clone()),
        (" --fields ", query.fields.join(",")),
        (" --view ", view.unwrap_or_default()),
        (
            " --shard ",
            query.shard.map(|shard| format!("{}/{}", shard.index, shard.count)).unwrap_or_default(),
        ),
    ];
    parts
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(flag, value)| format!("{flag}{value}"))
        .collect()
}

fn state(state: Option<pb::State>) -> Option<&'static str> {
    state.map(|state| state.as_str_name().trim_start_matches("STATE_"))
}

fn error_message(condition: Option<&pb::Condition>) -> Option<&str> {
    // FORBIDDEN and GATEWAY_FORBIDDEN also come with live data that leaves out namespaces.
    condition
        .filter(|c| c.state() != pb::State::Live || c.reason.ends_with("FORBIDDEN"))
        .map(|condition| &*condition.message)
}

fn seconds(duration: Option<prost_types::Duration>) -> Option<i64> {
    duration.map(|duration| duration.seconds)
}
