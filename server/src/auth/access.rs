//! The questions that a query puts to the apiserver's authorizer.

use std::{fmt, sync::Arc};

use serde_json::{Value, json};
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
    /// Any one of these is enough. The widest comes first, as its answer serves the most queries;
    /// the last is what the apiserver would ask.
    pub fn ladder(verb: Verb, resource: &Arc<Resource>, selection: &Selection) -> Vec<Self> {
        let (namespace, name) = (selection.namespace.clone(), selection.exact_name().clone());
        let everything = Self {
            verb,
            resource: resource.clone(),
            namespace: "".into(),
            name: "".into(),
            selectors: None,
        };
        let mut ladder = vec![
            everything.clone(),
            Self { namespace: namespace.clone(), ..everything.clone() },
            Self { namespace, name: name.clone(), ..everything.clone() },
        ];
        if verb == Verb::Get && resource.group.is_empty() && resource.plural == "namespaces" {
            // The apiserver takes a Namespace's own URL to be within it.
            ladder.push(Self { namespace: name.clone(), name, ..everything });
        } else if verb != Verb::Get
            && (selection.labels.terms() > 0 || !selection.fields.is_empty())
        {
            let selectors = Some((selection.labels.clone(), selection.fields.clone()));
            ladder.push(Self { selectors, ..ladder[2].clone() });
        }
        ladder.dedup();
        ladder
    }

    /// What must be allowed as well. No real `get` lacks a name, so a yes to such a question may
    /// have passed a webhook that denies some objects; one who may watch them all loses nothing by that.
    pub fn companion(&self) -> Option<Self> {
        (self.verb == Verb::Get && self.name.is_empty() && *self != Self::status())
            .then(|| Self { verb: Verb::Watch, ..self.clone() })
    }

    /// The right to `AdminService`. RBAC takes rules for resources that the cluster does not serve.
    pub fn status() -> Self {
        let (group, version, kind, plural) =
            ("watchgate".into(), "v1".into(), "Status".into(), "status".into());
        let resource = Arc::new(Resource { group, version, kind, plural, namespaced: false });
        Self { verb: Verb::Get, resource, namespace: "".into(), name: "".into(), selectors: None }
    }

    /// The `resourceAttributes` of a SubjectAccessReview.
    pub fn attributes(&self) -> Value {
        let Resource { group, version, plural, .. } = &*self.resource;
        let mut attributes = json!({
            "verb": self.verb.as_str(),
            "group": group.as_str(),
            "version": version.as_str(),
            "resource": plural.as_str(),
            "namespace": self.namespace.as_str(),
            "name": self.name.as_str(),
        });
        let Some((labels, fields)) = &self.selectors else { return attributes };
        if labels.terms() > 0 {
            attributes["labelSelector"] = json!({ "rawSelector": labels.to_string() });
        }
        let requirement = |term: &FieldTerm| {
            let operator = if term.equal { "In" } else { "NotIn" };
            Some(
                json!({ "key": term.field.path()?, "operator": operator, "values": [term.value.as_str()] }),
            )
        };
        let requirements: Vec<_> = fields.iter().filter_map(requirement).collect();
        if !requirements.is_empty() {
            attributes["fieldSelector"] = json!({ "requirements": requirements });
        }
        attributes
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

    fn rungs(selection: &Selection) -> Vec<String> {
        let ladder = Access::ladder(Verb::Watch, &config_maps().into(), selection);
        let rung = |a: &Access| {
            format!("{}/{}{}", a.namespace, a.name, a.selectors.as_ref().map_or("", |_| "?"))
        };
        ladder.iter().map(rung).collect()
    }

    #[test]
    fn only_an_equality_on_the_name_narrows_the_question() {
        let selecting = |field, equal| Selection {
            namespace: "n".into(),
            fields: [FieldTerm { field, equal, value: "x".into() }].into(),
            ..Selection::default()
        };
        assert_eq!(rungs(&Selection::default()), ["/"]);
        assert_eq!(rungs(&selecting(Field::Name, true)), ["/", "n/", "n/x", "n/x?"]);
        assert_eq!(rungs(&selecting(Field::Name, false)), ["/", "n/", "n/?"]);
        assert_eq!(rungs(&selecting(Field::Namespace, true)), ["/", "n/", "n/?"]);
    }
}
