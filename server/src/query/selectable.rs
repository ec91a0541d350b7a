//! The fields that a field selector may name. Discovery does not list them.

use smol_str::SmolStr;

use super::{FieldSelector, FieldTerm, filter::equivalent_filter};
use crate::{
    error::Quoted,
    model::{Field, Resource},
};

/// The selectable fields of one kind, by the name that selectors use.
pub(crate) struct SelectableFields(Vec<(SmolStr, Field)>);

impl SelectableFields {
    /// The selector's fields that only the kind's schema, which has to be fetched, can confirm.
    pub fn needing_schema(resource: &Resource, selector: &FieldSelector) -> Vec<SmolStr> {
        let fields = selector.0.iter().map(|term| term.field.clone());
        fields.filter(|field| !resource.is_built_in() && !field.starts_with("metadata.")).collect()
    }

    /// `declared` holds the paths that a custom kind's schema marks as selectable.
    pub fn of(resource: &Resource, declared: &[SmolStr]) -> Self {
        let mut fields = vec![("metadata.name".into(), Field::Name)];
        if takes_namespace(resource) {
            fields.push(("metadata.namespace".into(), Field::Namespace));
        }
        fields.extend(built_in_fields(resource));
        fields.extend(declared.iter().map(|path| plain(path)));
        Self(fields)
    }

    pub fn bind(&self, selector: &FieldSelector) -> Result<Box<[FieldTerm]>, String> {
        let bind = |term: &FieldTerm<SmolStr>| match self.0.iter().find(|f| f.0 == term.field) {
            Some((_, field)) => {
                Ok(FieldTerm { field: field.clone(), equal: term.equal, value: term.value.clone() })
            }
            None => {
                let names: Vec<&str> = self.0.iter().map(|(name, _)| name.as_str()).collect();
                let (field, names) = (Quoted(&term.field), names.join(", "));
                let filter = equivalent_filter(&term.field, term.equal, &term.value);
                let is_showable = filter.len() <= 300 && !filter.contains(char::is_control);
                let hint = if is_showable { &format!("the filter {filter}") } else { "a filter" };
                Err(format!("cannot select on {field}, only on {names}; use {hint}"))
            }
        };
        selector.0.iter().map(bind).collect()
    }
}

fn takes_namespace(resource: &Resource) -> bool {
    const REFUSING: [&str; 4] = ["Node", "Namespace", "CertificateSigningRequest", "ResourceSlice"];
    resource.namespaced || (resource.is_built_in() && !REFUSING.contains(&resource.kind.as_str()))
}

fn built_in_fields(resource: &Resource) -> Vec<(SmolStr, Field)> {
    match (resource.group.as_str(), resource.kind.as_str()) {
        ("", "Pod") => vec![
            plain("spec.nodeName"),
            aliased("spec.host", "spec.nodeName", ""),
            plain("spec.restartPolicy"),
            plain("spec.schedulerName"),
            plain("spec.serviceAccountName"),
            defaulted("spec.hostNetwork", "false"),
            plain("status.phase"),
            plain("status.nominatedNodeName"),
            plain("status.podIP"),
            ("status.podIPs".into(), Field::Blank),
        ],
        ("", "Event") => {
            let source = ("source".into(), Field::Either("source.component", "reportingComponent"));
            event_fields("involvedObject").chain([plain("reportingComponent"), source]).collect()
        }
        ("events.k8s.io", "Event") => {
            event_fields("regarding").chain([plain("reportingController")]).collect()
        }
        ("", "Secret") => vec![plain("type")],
        ("", "Service") => vec![plain("spec.clusterIP"), plain("spec.type")],
        ("", "ReplicationController") => vec![defaulted("status.replicas", "0")],
        ("", "Node") => vec![defaulted("spec.unschedulable", "false")],
        ("", "Namespace") => vec![plain("status.phase")],
        ("batch", "Job") => vec![aliased("status.successful", "status.succeeded", "0")],
        ("certificates.k8s.io", "CertificateSigningRequest" | "ClusterTrustBundle") => {
            vec![plain("spec.signerName")]
        }
        ("resource.k8s.io", "ResourceSlice") => vec![plain("spec.nodeName"), plain("spec.driver")],
        _ => Vec::new(),
    }
}

fn event_fields(subject: &str) -> impl Iterator<Item = (SmolStr, Field)> {
    ["kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath"]
        .map(|field| plain(&format!("{subject}.{field}")))
        .into_iter()
        .chain([plain("reason"), plain("type")])
}

fn plain(path: &str) -> (SmolStr, Field) {
    defaulted(path, "")
}

fn defaulted(path: &str, absent: &'static str) -> (SmolStr, Field) {
    aliased(path, path, absent)
}

fn aliased(name: &str, path: &str, absent: &'static str) -> (SmolStr, Field) {
    (name.into(), Field::Path { path: path.into(), absent })
}
