//! Checks a caller's query: first its syntax, then, once the kind is known, its meaning.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{
    Evaluator, Extensions, FieldPath, FieldSelector, Filter, LabelSelector, Namespaces, Projection,
    SelectableFields, Selection, Shard, namespaces,
};
use crate::{
    error::{Error, Quoted, Violations},
    model::{Encoding, Resource, ResourceRef, View, names},
    quota::{Limits, Permit, Quota, limit},
};

/// About what a subscriber takes, and what a byte of its query takes once parsed.
const BYTES_PER_QUERY: usize = 2048;
const BYTES_PER_BYTE: usize = 16;

/// A query as its caller wrote it. It has the fields of the API's `Query`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(crate) struct RawQuery {
    pub api_version: String,
    pub kind: String,
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub label_selector: String,
    pub field_selector: String,
    pub filter: String,
    /// The number that the API gives it.
    pub view: i32,
    pub fields: Vec<String>,
    /// Its index, and the number of shards.
    pub shard: Option<(u32, u32)>,
    pub namespace_selector: String,
    pub owner_uid: String,
    /// The number that the API gives it.
    pub encoding: i32,
}

impl RawQuery {
    pub const VIEW_METADATA: i32 = 3;
    pub const VIEW_PARTIAL_OBJECT_METADATA: i32 = 4;
    pub const ENCODING_PROTOBUF: i32 = 2;

    pub fn resource_ref(&self) -> ResourceRef {
        let Self { api_version, kind, resource, .. } = self;
        match resource.is_empty() {
            true => ResourceRef::Manifest { api_version: api_version.into(), kind: kind.into() },
            false => ResourceRef::Kubectl(resource.into()),
        }
    }

    /// At most what it takes in a request.
    pub fn size(&self) -> usize {
        let texts = [&self.api_version, &self.kind, &self.resource, &self.namespace, &self.name];
        let texts =
            texts.into_iter().chain([&self.label_selector, &self.field_selector, &self.filter]);
        let texts = texts.chain([&self.namespace_selector, &self.owner_uid]);
        texts.map(String::len).chain(self.fields.iter().map(|path| path.len() + 2)).sum()
    }
}

/// A well-formed query whose kind is not resolved yet.
pub(crate) struct Query {
    pub kind: ResourceRef,
    /// Set if the query must have a namespace when its kind is namespaced. It explains why.
    pub namespace_required: Option<&'static str>,
    pub fields: FieldSelector,
    /// All that does not depend on the kind.
    unbound: Selection,
    _permit: Option<Permit>,
}

impl Query {
    /// The result means something only if nothing was added to `violations`. The query grows
    /// `permit` and keeps it.
    pub fn parse(
        query: Option<&RawQuery>,
        limits: &Limits,
        evaluator: &Arc<Evaluator>,
        permit: Permit,
        violations: &mut Violations,
    ) -> Self {
        let invalid = || Self {
            kind: ResourceRef::Kubectl(SmolStr::default()),
            namespace_required: None,
            fields: FieldSelector::default(),
            unbound: Selection::default(),
            _permit: None,
        };
        let Some(query) = query else {
            violations.add("query", "is required");
            return invalid();
        };
        if !limit!(limits.query_bytes, "bytes").check("query", query.size(), violations) {
            return invalid();
        }
        check_kind(query, violations);
        let labels = ("query.label_selector", &*query.label_selector);
        let fields = ("query.field_selector", &*query.field_selector);
        let bytes = BYTES_PER_QUERY + BYTES_PER_BYTE * query.size();
        let (namespace, namespaces) = namespaces(query, limits, violations);
        let unbound = Selection {
            namespace,
            namespaces: namespaces.map(Arc::new),
            name: violations.check("query.name", name(&query.name)),
            labels: selector(labels, LabelSelector::parse, |s| s.terms(), limits, violations),
            fields: Box::default(),
            extensions: extensions(query, limits, evaluator, permit.quota(), violations),
            encoding: violations.check("query.encoding", encoding(query.encoding)),
            is_cut_by_sender: false,
        };
        let fields = selector(fields, FieldSelector::parse, |s| s.0.len(), limits, violations);
        let _permit = Some(charge(bytes, permit, violations));
        Self { kind: query.resource_ref(), namespace_required: None, fields, unbound, _permit }
    }

    /// Makes it match no object, as no name has a slash. It then only keeps its informer loaded.
    pub fn match_nothing(&mut self) {
        self.unbound.name = "/".into();
    }

    /// See [`Selection::is_cut_by_sender`].
    pub fn leave_cutting_to_sender(&mut self) {
        self.unbound.is_cut_by_sender = true;
    }

    /// `declared` holds the selectable fields from a custom kind's schema.
    pub fn select(&self, resource: &Resource, declared: &[SmolStr]) -> Result<Selection, Error> {
        let (mut selection, mut violations) = (self.unbound.clone(), Violations::default());
        let (kind, is_everywhere) =
            (&resource.kind, selection.namespace.is_empty() && selection.namespaces.is_none());
        if !resource.namespaced {
            selection.namespace = SmolStr::default();
            if let Some(Namespaces::Selected(_)) = selection.namespaces.take().as_deref() {
                let problem = format!("cannot be used on a {kind}, which has no namespace");
                violations.add("query.namespace_selector", problem);
            }
        } else if let Some(why) = self.namespace_required.filter(|_| is_everywhere) {
            violations.add("query.namespace", format!("is required for a {kind}, {why}"));
        }
        if !self.fields.0.is_empty() {
            let bound = SelectableFields::of(resource, declared).bind(&self.fields);
            selection.fields = violations.check("query.field_selector", bound);
        }
        // Of a custom kind, only the metadata has a protobuf form.
        if !(resource.is_built_in() || selection.is_cut_by_sender)
            || selection.is_expensive()
            || !selection.fields.iter().all(|term| term.field.is_readable_in_protobuf())
        {
            selection.encoding = Encoding::Json;
        }
        violations.finish(selection)
    }
}

fn selector<S: Default>(
    (field, text): (&'static str, &str),
    parse: fn(&str) -> Result<S, String>,
    terms: fn(&S) -> usize,
    limits: &Limits,
    violations: &mut Violations,
) -> S {
    if !limit!(limits.selector_bytes, "bytes").check(field, text.len(), violations) {
        return S::default();
    }
    let selector = violations.check(field, parse(text));
    limit!(limits.selector_terms, "terms").check(field, terms(&selector), violations);
    selector
}

fn extensions(
    query: &RawQuery,
    limits: &Limits,
    evaluator: &Arc<Evaluator>,
    quota: &Arc<Quota>,
    violations: &mut Violations,
) -> Option<Arc<Extensions>> {
    let (field, text) = ("query.filter", &query.filter);
    let fits = limit!(limits.filter_bytes, "bytes").check(field, text.len(), violations);
    let filter = violations.check(field, if fits { evaluator.compile(text) } else { Ok(None) });
    let view = match query.view {
        0 | 1 => Ok(View::Full),
        2 => Ok(View::NoManagedFields),
        RawQuery::VIEW_METADATA => Ok(View::Metadata),
        RawQuery::VIEW_PARTIAL_OBJECT_METADATA => Ok(View::PartialObjectMetadata),
        other => Err(format!("{other} is unknown to this gateway")),
    };
    let projection = Projection::new(
        violations.check("query.view", view),
        violations.check("query.fields", FieldPath::parse_all(&query.fields)),
    );
    let shard = query.shard.map(|(index, count)| Shard::new(index, count));
    let shard = violations.check("query.shard", shard.transpose());
    let owner_uid = violations.check("query.owner_uid", owner_uid(&query.owner_uid));
    if filter.is_none() && projection.is_none() && shard.is_none() && owner_uid.is_none() {
        return None;
    }
    let bytes =
        filter.as_deref().map_or(0, Filter::size) + projection.as_ref().map_or(0, |p| p.size);
    let _permit = charge(bytes, quota.permit(), violations);
    let (evaluator, failure) = (evaluator.clone(), Default::default());
    Some(Arc::new(Extensions { evaluator, filter, projection, shard, owner_uid, failure, _permit }))
}

fn charge(bytes: usize, mut permit: Permit, violations: &mut Violations) -> Permit {
    if let Err(error) = permit.grow(bytes) {
        violations.add_over_quota("query", error);
    }
    permit
}

fn check_kind(
    RawQuery { api_version, kind, resource, .. }: &RawQuery,
    violations: &mut Violations,
) {
    if !resource.is_empty() {
        if !api_version.is_empty() || !kind.is_empty() {
            violations.add("query.resource", "cannot be combined with api_version and kind");
        } else if resource.contains(['/', ',']) {
            let problem = format!("{} must be one kind, without a name", Quoted(resource));
            violations.add("query.resource", problem);
        }
        return;
    }
    match (api_version.is_empty(), kind.is_empty()) {
        (true, true) => violations.add("query.resource", "is required, or api_version and kind"),
        (true, false) => violations.add("query.api_version", "is required with kind"),
        (false, true) => violations.add("query.kind", "is required with api_version"),
        (false, false) => {}
    }
    if api_version.matches('/').count() > 1 {
        let problem = format!("{} must be VERSION or GROUP/VERSION", Quoted(api_version));
        violations.add("query.api_version", problem);
    }
}

/// Either one namespace or several. With neither, it is all.
fn namespaces(
    query: &RawQuery,
    limits: &Limits,
    violations: &mut Violations,
) -> (SmolStr, Option<Namespaces>) {
    let (field, text) = ("query.namespace_selector", &*query.namespace_selector);
    let labels = selector((field, text), LabelSelector::parse, |s| s.terms(), limits, violations);
    let mut names = violations.check("query.namespace", namespaces::parse_list(&query.namespace));
    if !text.is_empty() && !names.is_empty() {
        violations.add(field, "cannot be combined with a namespace");
    }
    match names.len() {
        0 => (SmolStr::default(), (!text.is_empty()).then_some(Namespaces::Selected(labels))),
        1 => (names.pop_first().unwrap_or_default(), None),
        _ => (SmolStr::default(), Some(Namespaces::Listed(names))),
    }
}

fn encoding(number: i32) -> Result<Encoding, String> {
    match number {
        0 | 1 => Ok(Encoding::Json),
        RawQuery::ENCODING_PROTOBUF => Ok(Encoding::Protobuf),
        other => Err(format!("{other} is unknown to this gateway")),
    }
}

fn owner_uid(text: &str) -> Result<Option<SmolStr>, String> {
    match text.contains(|c: char| c.is_whitespace() || c.is_control() || "/[]".contains(c)) {
        true => Err(format!("{} is not a UID; use the owner's metadata.uid", Quoted(text))),
        false => Ok((!text.is_empty()).then(|| text.into())),
    }
}

fn name(text: &str) -> Result<SmolStr, String> {
    names::is_object_name(text).then(|| text.into()).ok_or_else(|| {
        format!("{} cannot be a name: none has '/' or '%', or is \".\" or \"..\"", Quoted(text))
    })
}
