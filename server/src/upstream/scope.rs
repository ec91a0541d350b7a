//! What one informer covers, and which informers can serve a query. There is no I/O here.

use std::{fmt, sync::Arc};

use smol_str::SmolStr;

use crate::{
    error::{Error, Reason},
    model::{Content, Digest, Encoding, Field, Resource, names},
    query::{FieldTerm, Namespaces, Selection},
};

const NODE_NAME: &str = "spec.nodeName";
/// A longer name is left to a wider informer, so that no caller can make a URL too long.
const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub resource: Arc<Resource>,
    /// Empty for the whole cluster.
    pub namespace: SmolStr,
    /// One name, or the Pods of one node. No object ever leaves either, but by being deleted.
    pub term: Option<FieldTerm>,
    pub content: Content,
    pub encoding: Encoding,
    pub merged: Option<Merged>,
}

/// An informer that has no watch of its own, but merges those of several namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Merged {
    pub namespaces: Arc<Namespaces>,
    /// Each caller has its own, as it pays for it and may be refused some of the namespaces.
    pub caller: Digest,
}

/// What a query needs of an informer.
#[derive(Clone)]
pub(crate) struct Demand<'a> {
    /// The narrowest that will do.
    pub scope: Scope,
    /// Metadata will do as well, because the one body that it needs can be fetched.
    pub can_fetch: bool,
    /// The other namespaces for which the same query is about to ask.
    pub siblings: &'a [SmolStr],
}

impl Scope {
    pub fn whole(resource: Arc<Resource>, content: Content) -> Self {
        let (namespace, term, encoding, merged) = Default::default();
        Self { resource, namespace, term, content, encoding, merged }
    }

    /// The same objects, with only their metadata.
    pub(super) fn metadata_only(&self) -> Self {
        Self { content: Content::Metadata, encoding: Encoding::Json, ..self.clone() }
    }

    /// What it holds of each object, for a log or a metric.
    pub fn body(&self) -> &'static str {
        match (self.content, self.encoding) {
            (Content::Metadata, _) => "metadata",
            (Content::Full, Encoding::Json) => "full",
            (Content::Full, Encoding::Protobuf) => "protobuf",
        }
    }

    /// The narrowest that has all that the selection may match, apart from its several namespaces.
    pub fn of(resource: &Arc<Resource>, selection: &Selection, content: Content) -> Self {
        let is_pods = resource.group.is_empty() && resource.plural == "pods";
        let is_node = |term: &&FieldTerm| is_pods && term.field.path() == Some(NODE_NAME);
        let name =
            FieldTerm { field: Field::Name, equal: true, value: selection.exact_name().clone() };
        let is_usable = |FieldTerm { equal, value, .. }: &&FieldTerm| {
            *equal && (1..=MAX_NAME_BYTES).contains(&value.len()) && names::is_object_name(value)
        };
        let mut terms = [&name].into_iter().chain(selection.fields.iter().filter(is_node));
        let (namespace, term) = (selection.namespace.clone(), terms.find(is_usable).cloned());
        Self { namespace, term, ..Self::whole(resource.clone(), content) }
    }

    /// Matches just what it covers.
    pub fn selection(&self) -> Selection {
        let fields = self.term.iter().cloned().collect();
        Selection { namespace: self.namespace.clone(), fields, ..Selection::default() }
    }

    pub fn name(&self) -> Option<&SmolStr> {
        self.term.as_ref().filter(|term| term.field == Field::Name).map(|term| &term.value)
    }

    pub fn node_name(&self) -> Option<&SmolStr> {
        self.term.as_ref().filter(|term| term.field != Field::Name).map(|term| &term.value)
    }

    /// Whether it counts towards `--widen-after`.
    pub(super) fn is_narrow(&self) -> bool {
        self.merged.is_none() && (self.term.is_some() || !self.namespace.is_empty())
    }

    /// This and every other scope that covers it, some of them twice.
    pub(super) fn covering(&self) -> impl Iterator<Item = Self> {
        let contents = [Content::Full].into_iter();
        let contents = contents.chain(Some(self.content).filter(|it| *it != Content::Full));
        contents.flat_map(move |content| {
            let this = Self { content, ..self.clone() };
            let everywhere = Self { namespace: SmolStr::default(), ..this.clone() };
            let [cluster, namespace] = this.wider();
            [this, everywhere, namespace, cluster]
        })
    }

    /// The whole cluster, and for a gateway that may not read that, the whole namespace.
    pub(super) fn wider(&self) -> [Self; 2] {
        let namespace = Self { term: None, ..self.clone() };
        [Self { namespace: SmolStr::default(), merged: None, ..namespace.clone() }, namespace]
    }

    /// Leaves out parameters that are empty.
    pub(super) fn url(&self, parameters: &[(&str, &str)]) -> String {
        self.url_with(&self.namespace, &self.field_selector(), parameters)
    }

    /// A list that reads one key of etcd, and needs no permission that the informer lacks. It takes
    /// one namespace and one name, whether or not they exist.
    pub(super) fn probe_url(&self) -> String {
        let is_everywhere = self.resource.namespaced && self.namespace.is_empty();
        let selector = match (self.name(), self.field_selector()) {
            (Some(_), selector) => selector,
            (None, node) if node.is_empty() => "metadata.name=watchgate-probe".into(),
            (None, node) => format!("metadata.name=watchgate-probe,{node}"),
        };
        let namespace = if is_everywhere { "default" } else { &self.namespace };
        self.url_with(namespace, &selector, &[])
    }

    fn field_selector(&self) -> String {
        let Some(FieldTerm { field, value, .. }) = &self.term else { return String::new() };
        let value = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        format!("{}={value}", field.path().unwrap_or_default())
    }

    fn url_with(&self, namespace: &str, selector: &str, parameters: &[(&str, &str)]) -> String {
        let parameters = parameters.iter().copied().chain([("fieldSelector", selector)]);
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(parameters.filter(|(_, value)| !value.is_empty()))
            .finish();
        format!("{}?{query}", self.resource.path(namespace))
    }

    pub(super) fn missing_rule(&self) -> Error {
        let Resource { group, plural, .. } = &*self.resource;
        let (place, role) = match self.namespace.as_str() {
            "" => ("across the cluster".to_owned(), "ClusterRole"),
            namespace => (format!("in the namespace {namespace}"), "Role there"),
        };
        let message = format!(
            "the gateway may not list and watch {} {place}; bind it to a {role} with the rule \
             {{apiGroups: [\"{group}\"], resources: [\"{plural}\"], verbs: [\"list\", \"watch\"]}}",
            self.resource.qualified_plural(),
        );
        Error::new(Reason::GatewayForbidden, message)
    }
}

/// What it covers of its kind and namespace, for a log.
impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.body())?;
        self.term.iter().try_for_each(|term| write!(f, " {term}"))?;
        self.merged
            .iter()
            .try_for_each(|merged| write!(f, " namespaces[{:.200}]", merged.namespaces))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::config_maps;

    fn named(name: &str) -> Scope {
        let selection = Selection { namespace: "n".into(), name: name.into(), ..<_>::default() };
        Scope::of(&config_maps().into(), &selection, Content::Full)
    }

    #[test]
    fn a_name_stays_one_value_of_one_parameter() {
        let expected =
            "/api/v1/namespaces/n/configmaps?fieldSelector=metadata.name%3Da%5C%3Db%26c%5C%2C";
        assert_eq!([named("a=b&c,").url(&[]), named("a=b&c,").probe_url()], [expected; 2]);
        assert_eq!(named(&"a".repeat(MAX_NAME_BYTES + 1)), named(""));
    }

    #[test]
    fn bodies_cover_metadata_but_not_the_other_way_round() {
        let protobuf = Scope { encoding: Encoding::Protobuf, ..named("a") };
        assert!(protobuf.covering().all(|scope| scope.body() == "protobuf"));
        assert!(protobuf.metadata_only().covering().all(|scope| scope.body() != "protobuf"));
        assert!(named("a").metadata_only().covering().any(|scope| scope == named("")));
        assert!(named("a").covering().all(|scope| scope.content == Content::Full));
        assert!(named("").covering().all(|scope| scope.term.is_none()));
    }
}
