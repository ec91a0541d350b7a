//! Checks a caller's query: first its syntax, then, once the kind is known, its meaning.

use std::sync::Arc;

use prost::Message;
use smol_str::SmolStr;
use watchgate_proto::v1 as pb;

use crate::{
    Limits,
    cache::Selection,
    error::{Error, Quoted, Violations},
    kinds::{Resource, SelectableFields, Spelling},
    limits::{Allowance, Held},
    names,
    narrowing::{Filter, Narrowing, Narrowings, Path, Projection, Shard, View},
    selector::{FieldSelector, LabelSelector},
};

const MOST_FIELDS: usize = 256;
/// About what a subscriber takes, and what a byte of its query takes once parsed.
const BYTES_PER_QUERY: usize = 2048;
const BYTES_PER_BYTE: usize = 16;

/// A well-formed query whose kind is not resolved yet.
#[derive(Debug)]
pub(crate) struct Query {
    pub kind: Spelling,
    /// Empty for all namespaces.
    pub namespace: SmolStr,
    /// Why all namespaces will not do, should the kind be namespaced.
    pub namespace_required: Option<&'static str>,
    /// Empty for any name.
    pub name: SmolStr,
    pub labels: LabelSelector,
    pub fields: FieldSelector,
    pub narrowing: Option<Arc<Narrowing>>,
    _held: Option<Held>,
}

impl Query {
    /// The result means something only if nothing was added to `violations`.
    pub fn parse(
        query: Option<&pb::Query>,
        limits: &Limits,
        shared: &Arc<Narrowings>,
        allowance: &Arc<Allowance>,
        violations: &mut Violations,
    ) -> Self {
        let Some(query) = query else {
            violations.add("query", "is required");
            return Self::everything(Spelling::Kubectl(SmolStr::default()));
        };
        if !violations.limit(
            "query",
            query.encoded_len(),
            limits.query_bytes,
            "bytes",
            "--max-query-bytes",
        ) {
            return Self::everything(Spelling::Kubectl(SmolStr::default()));
        }
        let (labels, fields) = (&query.label_selector, &query.field_selector);
        Self {
            narrowing: narrowing(query, limits, shared, allowance, violations),
            _held: Some(hold(
                BYTES_PER_QUERY + BYTES_PER_BYTE * query.encoded_len(),
                allowance,
                violations,
            )),
            kind: spelling(query, violations),
            namespace: violations.check("query.namespace", namespace(&query.namespace)),
            namespace_required: None,
            name: violations.check("query.name", name(&query.name)),
            labels: selector(
                "query.label_selector",
                labels,
                LabelSelector::parse,
                LabelSelector::terms,
                limits,
                violations,
            ),
            fields: selector(
                "query.field_selector",
                fields,
                FieldSelector::parse,
                |fields| fields.0.len(),
                limits,
                violations,
            ),
        }
    }

    /// One that holds the kind's informer, and matches no object.
    pub fn nothing(kind: Spelling) -> Self {
        Self { name: "/".into(), ..Self::everything(kind) }
    }

    fn everything(kind: Spelling) -> Self {
        Self {
            kind,
            namespace: SmolStr::default(),
            namespace_required: None,
            name: SmolStr::default(),
            labels: LabelSelector::default(),
            fields: FieldSelector::default(),
            narrowing: None,
            _held: None,
        }
    }

    /// `declared` holds the selectable fields from a custom kind's schema.
    pub fn select(&self, resource: &Resource, declared: &[SmolStr]) -> Result<Selection, Error> {
        let mut violations = Violations::default();
        if let Some(why) =
            self.namespace_required.filter(|_| resource.namespaced && self.namespace.is_empty())
        {
            violations
                .add("query.namespace", format!("is required for a {}, {why}", resource.kind));
        }
        let fields = match self.fields.0.is_empty() {
            true => Box::default(),
            false => violations.check(
                "query.field_selector",
                SelectableFields::of(resource, declared).bind(&self.fields),
            ),
        };
        violations.finish(Selection {
            namespace: if resource.namespaced {
                self.namespace.clone()
            } else {
                SmolStr::default()
            },
            name: self.name.clone(),
            labels: self.labels.clone(),
            narrowing: self.narrowing.clone(),
            fields,
        })
    }
}

fn selector<S: Default>(
    field: &'static str,
    text: &str,
    parse: fn(&str) -> Result<S, String>,
    terms: fn(&S) -> usize,
    limits: &Limits,
    violations: &mut Violations,
) -> S {
    if !violations.limit(field, text.len(), limits.selector_bytes, "bytes", "--max-selector-bytes")
    {
        return S::default();
    }
    let selector = violations.check(field, parse(text));
    violations.limit(
        field,
        terms(&selector),
        limits.selector_terms,
        "terms",
        "--max-selector-terms",
    );
    selector
}

fn narrowing(
    query: &pb::Query,
    limits: &Limits,
    shared: &Arc<Narrowings>,
    allowance: &Arc<Allowance>,
    violations: &mut Violations,
) -> Option<Arc<Narrowing>> {
    let fits = violations.limit(
        "query.filter",
        query.filter.len(),
        limits.filter_bytes,
        "bytes",
        "--max-filter-bytes",
    );
    let filter = violations
        .check("query.filter", if fits { shared.compile(&query.filter) } else { Ok(None) });
    let view = match pb::View::try_from(query.view) {
        Ok(pb::View::Unspecified | pb::View::Full) => Ok(View::Full),
        Ok(pb::View::NoManagedFields) => Ok(View::NoManagedFields),
        Ok(pb::View::Metadata) => Ok(View::Metadata),
        Err(_) => Err(format!("{} is unknown to this gateway", query.view)),
    };
    let paths = match query.fields.len() {
        0..=MOST_FIELDS => query.fields.iter().map(|path| Path::parse(path)).collect(),
        _ => Err(format!("takes at most {MOST_FIELDS} paths")),
    };
    let projection = Projection::new(
        violations.check("query.view", view),
        violations.check("query.fields", paths),
    );
    let shard = violations.check(
        "query.shard",
        query.shard.map(|shard| Shard::new(shard.index, shard.count)).transpose(),
    );
    let narrows = filter.is_some() || projection.is_some() || shard.is_some();
    let bytes =
        filter.as_deref().map_or(0, Filter::size) + projection.as_ref().map_or(0, Projection::size);
    narrows.then(|| {
        Arc::new(Narrowing {
            shared: shared.clone(),
            filter,
            projection,
            shard,
            _held: hold(bytes, allowance, violations),
        })
    })
}

fn hold(bytes: usize, allowance: &Arc<Allowance>, violations: &mut Violations) -> Held {
    let mut held = allowance.nothing();
    violations.limit(
        "query",
        held.resize(bytes),
        allowance.limit,
        "bytes for all the caller's queries",
        Allowance::FLAG,
    );
    held
}

fn spelling(query: &pb::Query, violations: &mut Violations) -> Spelling {
    let pb::Query { api_version, kind, resource, .. } = query;
    if !resource.is_empty() {
        if !api_version.is_empty() || !kind.is_empty() {
            violations.add("query.resource", "cannot be combined with api_version and kind");
        } else if resource.contains(['/', ',']) {
            let problem = format!("{} must be one kind, without a name", Quoted(resource));
            violations.add("query.resource", problem);
        }
        return Spelling::of(query);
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
    Spelling::of(query)
}

fn namespace(text: &str) -> Result<SmolStr, String> {
    match text {
        "" | "*" => Ok(SmolStr::default()),
        _ if names::is_dns_label(text) => Ok(text.into()),
        _ => Err(format!(
            "{} is not a namespace: use at most 63 lowercase letters, digits and inner '-'",
            Quoted(text)
        )),
    }
}

fn name(text: &str) -> Result<SmolStr, String> {
    names::is_object_name(text).then(|| text.into()).ok_or_else(|| {
        format!("{} cannot be a name: none has '/' or '%', or is \".\" or \"..\"", Quoted(text))
    })
}
