//! Queries.

use std::collections::BTreeSet;

use watchgate_proto::v1 as pb;

use crate::{Error, Object, Reason};

/// Selects objects of one kind. The gateway checks it, and reports all invalid fields at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Query {
    pub(crate) wire: pb::Query,
    pub(crate) wait_for_kind: bool,
    pub(crate) min_resource_version: String,
}

/// A predefined subset of an object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum View {
    /// The whole object.
    #[default]
    Full,
    /// All but `metadata.managedFields`.
    NoManagedFields,
    /// Only the kind and `metadata`, as kube's `PartialObjectMeta` takes them.
    Metadata,
}

impl Query {
    /// Every object, in all namespaces, of the type that it is used with.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every object of a typed resource.
    pub fn of<K: Object>() -> Self {
        Self::new().or_kind_of::<K>()
    }

    /// Every object of a kind as a manifest names it: `("apps/v1", "Deployment")`.
    pub fn kind(api_version: impl Into<String>, kind: impl Into<String>) -> Self {
        pb::Query { api_version: api_version.into(), kind: kind.into(), ..Default::default() }
            .into()
    }

    /// Every object of a kind as kubectl names it: `"deploy"`, `"deployments.v1.apps"`.
    pub fn resource(resource: impl Into<String>) -> Self {
        pb::Query { resource: resource.into(), ..Default::default() }.into()
    }

    /// Only this namespace; `"*"` is all of them. Ignored on a cluster-scoped kind.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.wire.namespace = namespace.into();
        self
    }

    /// Only these namespaces, in place of [`Query::namespace`]. Their order does not matter.
    ///
    /// It is an error if there are none, or if one is empty, is `"*"` or has a comma, so that a
    /// computed list never selects more than it names.
    pub fn namespaces(
        self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, Error> {
        let names: BTreeSet<String> = namespaces.into_iter().map(Into::into).collect();
        let is_invalid = |name: &&String| matches!(name.trim(), "" | "*") || name.contains(',');
        let problem = match names.iter().find(is_invalid) {
            Some(name) => format!("{name:?} is not the name of one namespace"),
            None if names.is_empty() => "the list is empty".into(),
            None => return Ok(self.namespace(Vec::from_iter(names).join(","))),
        };
        Err(Error::new(Reason::InvalidQuery, format!("namespaces: {problem}")))
    }

    /// Only the namespaces that match a label selector, such as `team=shop`, as they come and go.
    /// Not together with a namespace, nor on a cluster-scoped kind.
    pub fn namespace_selector(mut self, selector: impl Into<String>) -> Self {
        self.wire.namespace_selector = selector.into();
        self
    }

    /// Only objects that have an ownerReference to this UID.
    pub fn owner_uid(mut self, uid: impl Into<String>) -> Self {
        self.wire.owner_uid = uid.into();
        self
    }

    /// Only this name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.wire.name = name.into();
        self
    }

    /// Only objects that match a label selector, such as `app=web,tier in (a,b)`.
    pub fn label_selector(mut self, selector: impl Into<String>) -> Self {
        self.wire.label_selector = selector.into();
        self
    }

    /// Only objects that match a field selector, such as `spec.nodeName=node-1`.
    pub fn field_selector(mut self, selector: impl Into<String>) -> Self {
        self.wire.field_selector = selector.into();
        self
    }

    /// Only objects for which a CEL expression holds, such as `object.spec.replicas > 3`.
    pub fn filter(mut self, expression: impl Into<String>) -> Self {
        self.wire.filter = expression.into();
        self
    }

    /// Only a predefined subset of each object, and only the changes to that.
    pub fn view(mut self, view: View) -> Self {
        self.wire.set_view(match view {
            View::Full => pb::View::Unspecified,
            View::NoManagedFields => pb::View::NoManagedFields,
            View::Metadata => pb::View::Metadata,
        });
        self
    }

    /// Only these paths of each object, such as `status.phase`, and only the changes to them. The
    /// type that you decode into must do without the rest.
    pub fn fields(mut self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.wire.fields = paths.into_iter().map(Into::into).collect();
        self
    }

    /// Only part `index` of `count` disjoint parts, which together hold every object.
    pub fn shard(mut self, index: u32, count: u32) -> Self {
        self.wire.shard = Some(pb::Shard { index, count });
        self
    }

    /// For a watch: stay pending until the kind is served, rather than fail.
    pub fn wait_for_kind(mut self) -> Self {
        self.wait_for_kind = true;
        self
    }

    /// For `get` and `list`: answer with nothing older than this version, such as that of a write.
    pub fn min_resource_version(mut self, version: impl Into<String>) -> Self {
        self.min_resource_version = version.into();
        self
    }

    /// The query as the API carries it.
    pub fn as_proto(&self) -> &pb::Query {
        &self.wire
    }

    /// Replaces whatever the query says about namespaces.
    pub(crate) fn confined_to(self, namespace: &str) -> Self {
        self.namespace(namespace).namespace_selector("")
    }

    pub(crate) fn or_kind_of<K: Object>(mut self) -> Self {
        let wire = &mut self.wire;
        if let Some(kind) = K::kind().filter(|_| wire.resource.is_empty() && wire.kind.is_empty()) {
            (wire.api_version, wire.kind) = kind;
        }
        self
    }
}

/// Drops a preference for protobuf, as this SDK reads objects from JSON.
impl From<pb::Query> for Query {
    fn from(mut wire: pb::Query) -> Self {
        if wire.encoding() == pb::Encoding::Protobuf {
            wire.set_encoding(pb::Encoding::Unspecified);
        }
        Self { wire, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_never_asks_for_protobuf() {
        let wire = pb::Query { encoding: pb::Encoding::Protobuf.into(), ..Default::default() };
        assert_eq!(Query::from(wire), Query::new());
    }

    #[test]
    fn a_list_of_namespaces_never_selects_more_than_it_names() {
        let listed = |names: &[&str]| Query::new().namespaces(names.iter().copied());
        assert_eq!(listed(&["web", "shop", "web"]).unwrap().wire.namespace, "shop,web");
        for bad in [&[][..], &[""], &[" "], &["shop", "*"], &["shop,web"]] {
            assert_eq!(listed(bad).unwrap_err().reason(), Reason::InvalidQuery, "{bad:?}");
        }
    }
}
