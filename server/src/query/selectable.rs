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
        let field = |path: &SmolStr| Field::Path { path: path.clone(), absent: "", numbers: &[] };
        fields.extend(declared.iter().map(|path| (path.clone(), field(path))));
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
                let filter = self.equivalent_filter(selector);
                let filter = filter.filter(|it| it.len() <= 400 && !it.contains(char::is_control));
                let hint = filter.map_or("a filter".into(), |it| format!("the filter {it}"));
                Err(format!("cannot select on {field}, only on {names}; use {hint}"))
            }
        };
        selector.0.iter().map(bind).collect()
    }

    /// The filter that can take the place of the whole selector.
    fn equivalent_filter(&self, selector: &FieldSelector) -> Option<String> {
        let terms = selector.0.iter().map(|term| {
            let (path, absent) = match self.0.iter().find(|(name, _)| *name == term.field) {
                Some((_, Field::Path { path, absent, .. })) => (path.as_str(), *absent),
                Some((_, field)) => (field.path()?, ""),
                None => (term.field.as_str(), ""),
            };
            equivalent_filter(path, absent, term.equal, &term.value)
        });
        Some(terms.collect::<Option<Vec<_>>>()?.join(" && "))
    }
}

fn takes_namespace(resource: &Resource) -> bool {
    const REFUSING: [&str; 4] = ["Node", "Namespace", "CertificateSigningRequest", "ResourceSlice"];
    resource.namespaced || (resource.is_built_in() && !REFUSING.contains(&resource.kind.as_str()))
}

/// Each has its field numbers, which hold for `v1` of its group.
fn built_in_fields(resource: &Resource) -> Vec<(SmolStr, Field)> {
    let aliased = |name: &str, path: &str, absent, numbers: &'static [u32]| {
        let numbers = if resource.version == "v1" { numbers } else { &[] };
        (name.into(), Field::Path { path: path.into(), absent, numbers })
    };
    let defaulted = |path: &str, absent, numbers| aliased(path, path, absent, numbers);
    let plain = |path: &str, numbers| defaulted(path, "", numbers);
    match (resource.group.as_str(), resource.kind.as_str()) {
        ("", "Pod") => vec![
            plain("spec.nodeName", &[2, 10]),
            aliased("spec.host", "spec.nodeName", "", &[2, 10]),
            plain("spec.restartPolicy", &[2, 3]),
            plain("spec.schedulerName", &[2, 19]),
            plain("spec.serviceAccountName", &[2, 8]),
            defaulted("spec.hostNetwork", "false", &[2, 11]),
            plain("status.phase", &[3, 1]),
            plain("status.nominatedNodeName", &[3, 11]),
            plain("status.podIP", &[3, 6]),
            ("status.podIPs".into(), Field::Blank),
        ],
        ("", "Event") => vec![
            plain("involvedObject.kind", &[2, 1]),
            plain("involvedObject.namespace", &[2, 2]),
            plain("involvedObject.name", &[2, 3]),
            plain("involvedObject.uid", &[2, 4]),
            plain("involvedObject.apiVersion", &[2, 5]),
            plain("involvedObject.resourceVersion", &[2, 6]),
            plain("involvedObject.fieldPath", &[2, 7]),
            plain("reason", &[3]),
            plain("type", &[9]),
            plain("reportingComponent", &[14]),
            ("source".into(), Field::Either("source.component", "reportingComponent")),
        ],
        ("events.k8s.io", "Event") => vec![
            plain("regarding.kind", &[8, 1]),
            plain("regarding.namespace", &[8, 2]),
            plain("regarding.name", &[8, 3]),
            plain("regarding.uid", &[8, 4]),
            plain("regarding.apiVersion", &[8, 5]),
            plain("regarding.resourceVersion", &[8, 6]),
            plain("regarding.fieldPath", &[8, 7]),
            plain("reason", &[7]),
            plain("type", &[11]),
            plain("reportingController", &[4]),
        ],
        ("", "Secret") => vec![plain("type", &[3])],
        ("", "Service") => vec![plain("spec.clusterIP", &[2, 3]), plain("spec.type", &[2, 4])],
        ("", "ReplicationController") => vec![defaulted("status.replicas", "0", &[3, 1])],
        ("", "Node") => vec![defaulted("spec.unschedulable", "false", &[2, 4])],
        ("", "Namespace") => vec![plain("status.phase", &[3, 1])],
        ("batch", "Job") => vec![aliased("status.successful", "status.succeeded", "0", &[3, 5])],
        ("certificates.k8s.io", "CertificateSigningRequest") => {
            vec![plain("spec.signerName", &[2, 7])]
        }
        ("certificates.k8s.io", "ClusterTrustBundle") => vec![plain("spec.signerName", &[2, 1])],
        ("resource.k8s.io", "ResourceSlice") => {
            vec![plain("spec.nodeName", &[2, 3]), plain("spec.driver", &[2, 1])]
        }
        _ => Vec::new(),
    }
}
