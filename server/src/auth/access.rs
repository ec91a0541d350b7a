//! The permissions that a query needs, as the attributes of SubjectAccessReviews.

use std::{fmt, sync::Arc};

use k8s_openapi::{
    api::authorization::v1::{
        FieldSelectorAttributes, LabelSelectorAttributes, ResourceAttributes,
    },
    apimachinery::pkg::apis::meta::v1::FieldSelectorRequirement,
};
use smol_str::SmolStr;

use crate::{
    error::Quoted,
    model::Resource,
    query::{FieldTerm, LabelSelector, Selection},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Verb {
    Get,
    List,
    Watch,
}

impl Verb {
    fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    verb: Verb,
    resource: Arc<Resource>,
    namespace: SmolStr,
    name: SmolStr,
    /// RBAC ignores selectors, but the Node authorizer and webhooks do not.
    selectors: Option<(LabelSelector, Box<[FieldTerm]>)>,
}

impl Access {
    /// Any one of these permits the query. The widest comes first, as its result serves the most
    /// queries. The last is what the apiserver itself would check.
    pub fn alternatives(verb: Verb, resource: &Arc<Resource>, selection: &Selection) -> Vec<Self> {
        let (namespace, name) = (selection.namespace.clone(), selection.exact_name().clone());
        let everything = Self {
            verb,
            resource: resource.clone(),
            namespace: "".into(),
            name: "".into(),
            selectors: None,
        };
        let mut alternatives = vec![
            everything.clone(),
            Self { namespace: namespace.clone(), ..everything.clone() },
            Self { namespace, name: name.clone(), ..everything.clone() },
        ];
        if verb == Verb::Get && resource.group.is_empty() && resource.plural == "namespaces" {
            // The apiserver treats a Namespace as being inside itself.
            alternatives.push(Self { namespace: name.clone(), name, ..everything });
        } else if verb != Verb::Get
            && (selection.labels.terms() > 0 || !selection.fields.is_empty())
        {
            let selectors = Some((selection.labels.clone(), selection.fields.clone()));
            alternatives.push(Self { selectors, ..alternatives[2].clone() });
        }
        alternatives.dedup();
        alternatives
    }

    /// What must be allowed as well. A real `get` always has a name, so a webhook that denies some
    /// objects may still allow a `get` without one. That result is safe to use only for a caller
    /// who may also watch all those objects.
    pub fn prerequisite(&self) -> Option<Self> {
        (self.verb == Verb::Get && self.name.is_empty() && *self != Self::status())
            .then(|| Self { verb: Verb::Watch, ..self.clone() })
    }

    /// The permission for `AdminService`. RBAC takes rules for resources that the cluster does not serve.
    pub fn status() -> Self {
        let (group, version, kind, plural) =
            ("watchgate".into(), "v1".into(), "Status".into(), "status".into());
        let resource = Arc::new(Resource { group, version, kind, plural, namespaced: false });
        Self { verb: Verb::Get, resource, namespace: "".into(), name: "".into(), selectors: None }
    }

    pub fn group(&self) -> &str {
        &self.resource.group
    }

    /// The `resourceAttributes` of a SubjectAccessReview.
    pub fn attributes(&self) -> ResourceAttributes {
        let requirement = |term: &FieldTerm| {
            Some(FieldSelectorRequirement {
                key: term.field.path()?.into(),
                operator: if term.equal { "In" } else { "NotIn" }.into(),
                values: Some(vec![term.value.to_string()]),
            })
        };
        let (labels, fields) = self.selectors.clone().unwrap_or_default();
        let requirements: Vec<_> = fields.iter().filter_map(requirement).collect();
        ResourceAttributes {
            verb: Some(self.verb.as_str().into()),
            group: Some(self.resource.group.to_string()),
            version: Some(self.resource.version.to_string()),
            resource: Some(self.resource.plural.to_string()),
            subresource: None,
            namespace: Some(self.namespace.to_string()),
            name: Some(self.name.to_string()),
            label_selector: (labels.terms() > 0).then(|| LabelSelectorAttributes {
                raw_selector: Some(labels.to_string()),
                requirements: None,
            }),
            field_selector: (!requirements.is_empty()).then_some(FieldSelectorAttributes {
                raw_selector: None,
                requirements: Some(requirements),
            }),
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb.as_str(), self.resource.qualified_plural())?;
        if !self.name.is_empty() {
            write!(f, " named {}", Quoted(&self.name))?;
        }
        match self.namespace.as_str() {
            "" => write!(f, " across the cluster"),
            namespace => write!(f, " in the namespace {}", Quoted(namespace)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Field, testing::config_maps};

    fn scopes(selection: &Selection) -> Vec<String> {
        let alternatives = Access::alternatives(Verb::Watch, &config_maps().into(), selection);
        let scope = |a: &Access| {
            format!("{}/{}{}", a.namespace, a.name, a.selectors.as_ref().map_or("", |_| "?"))
        };
        alternatives.iter().map(scope).collect()
    }

    #[test]
    fn only_an_equality_on_the_name_narrows_the_review() {
        let selecting = |field, equal| Selection {
            namespace: "n".into(),
            fields: [FieldTerm { field, equal, value: "x".into() }].into(),
            ..Selection::default()
        };
        assert_eq!(scopes(&Selection::default()), ["/"]);
        assert_eq!(scopes(&selecting(Field::Name, true)), ["/", "n/", "n/x", "n/x?"]);
        assert_eq!(scopes(&selecting(Field::Name, false)), ["/", "n/", "n/?"]);
        assert_eq!(scopes(&selecting(Field::Namespace, true)), ["/", "n/", "n/?"]);
    }
}
