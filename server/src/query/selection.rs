//! A query that is bound to one kind, and so can be matched against its objects.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use smol_str::SmolStr;

use super::{
    Evaluator, FieldTerm, Filter, LabelSelector, Namespaces, NotEvaluated, Projection, Shard,
    filter::Verdict,
};
use crate::{
    error::Quoted,
    model::{Content, Encoding, Field, Object},
    quota::Permit,
};

#[derive(Clone, Default)]
pub(crate) struct Selection {
    /// Empty for all or several namespaces, and on a cluster-scoped kind.
    pub namespace: SmolStr,
    /// Matching leaves these out: they are served by an informer that holds no others.
    pub namespaces: Option<Arc<Namespaces>>,
    /// Empty for any name.
    pub name: SmolStr,
    pub labels: LabelSelector,
    pub fields: Box<[FieldTerm]>,
    pub extensions: Option<Arc<Extensions>>,
    /// Protobuf only if the kind and the rest of the selection allow it.
    pub encoding: Encoding,
    /// Whoever sends the objects cuts them down to their metadata, as no projection can in protobuf.
    pub is_cut_by_sender: bool,
}

/// What a query asks beyond Kubernetes' selectors. Most have none, so it is allocated apart.
pub(crate) struct Extensions {
    pub(super) evaluator: Arc<Evaluator>,
    pub(super) filter: Option<Arc<Filter>>,
    pub(super) projection: Option<Projection>,
    pub(super) shard: Option<Shard>,
    pub(super) owner_uid: Option<SmolStr>,
    pub(super) failure: FilterFailure,
    pub(super) _permit: Permit,
}

/// The first failure of one query's filter. Callers share a filter and its verdicts, but not this,
/// so it can only name an object that the rest of the caller's own query selects.
#[derive(Default)]
pub(super) struct FilterFailure {
    message: OnceLock<Arc<String>>,
    is_reported: AtomicBool,
}

impl FilterFailure {
    /// Whether the object matches. If the filter failed on it, it does not.
    fn check(&self, verdict: Verdict, object: &Object) -> bool {
        verdict.unwrap_or_else(|problem| {
            self.message.get_or_init(|| {
                let key = format!("{}/{}", object.namespace(), object.name());
                let key = Quoted(key.trim_start_matches('/'));
                let effect = "objects on which it fails do not match";
                format!("the filter failed on {key}: {problem}; {effect}").into()
            });
            false
        })
    }
}

impl Selection {
    /// The one name that every match has, also if a field selector gives it. Empty if there is none.
    pub fn exact_name(&self) -> &SmolStr {
        let by_field = self.fields.iter().find(|term| term.equal && term.field == Field::Name);
        by_field.filter(|_| self.name.is_empty()).map_or(&self.name, |term| &term.value)
    }

    pub fn owner_uid(&self) -> Option<&str> {
        self.extensions.as_ref()?.owner_uid.as_deref()
    }

    /// What it takes to send the matching objects.
    pub fn content(&self) -> Content {
        let is_cut = self.has_projection() || self.is_cut_by_sender;
        if is_cut { self.content_for_triggers() } else { Content::Full }
    }

    /// What it takes to tell that a matching object changed. Any write changes the metadata.
    pub fn content_for_triggers(&self) -> Content {
        let is_metadata = self.fields.iter().all(|term| term.field.is_metadata())
            && self.extensions.as_deref().is_none_or(
                |Extensions { filter, projection, .. }| {
                    filter.as_deref().is_none_or(Filter::reads_only_metadata)
                        && projection.as_ref().is_none_or(Projection::keeps_only_metadata)
                },
            );
        if is_metadata { Content::Metadata } else { Content::Full }
    }

    /// Checks everything but the filter, which is too slow to run under a lock.
    pub fn may_match(&self, object: &Object) -> bool {
        let shard = self.extensions.as_ref().and_then(|extensions| extensions.shard);
        (self.namespace.is_empty() || self.namespace == object.namespace())
            && (self.name.is_empty() || self.name == object.name())
            && self.labels.matches(|key| object.label(key))
            && self.fields.iter().all(|t| (object.field(&t.field) == t.value) == t.equal)
            && shard.is_none_or(|shard| shard.holds(object.uid()))
            && self.owner_uid().is_none_or(|owner| object.owners().any(|uid| uid == owner))
    }

    pub fn matches(&self, object: &Object) -> bool {
        self.may_match(object)
            && match self.extensions.as_deref() {
                Some(Extensions { evaluator, filter: Some(filter), failure, .. }) => {
                    failure.check(evaluator.verdict(filter, object), object)
                }
                _ => true,
            }
    }

    /// Whether little work shows that the object does not match, and that there is no failure to
    /// report. This may run the filter, so call it without a lock.
    pub fn is_quickly_ruled_out(&self, object: &Object) -> bool {
        !self.may_match(object)
            || match self.extensions.as_deref() {
                Some(Extensions { evaluator, filter: Some(filter), failure, .. }) => {
                    match evaluator.verdict_if_cheap(filter, object) {
                        Some(Ok(matches)) => !matches,
                        Some(Err(_)) => failure.is_reported.load(Ordering::Relaxed),
                        None => false,
                    }
                }
                _ => false,
            }
    }

    /// What to tell the caller, if the filter has failed on an object. It is returned only once.
    pub fn take_filter_failure(&self) -> Option<Arc<String>> {
        let FilterFailure { message, is_reported } = &self.extensions.as_ref()?.failure;
        message.get().filter(|_| !is_reported.swap(true, Ordering::Relaxed)).cloned()
    }

    pub fn has_filter(&self) -> bool {
        self.extensions.as_ref().is_some_and(|extensions| extensions.filter.is_some())
    }

    pub fn has_projection(&self) -> bool {
        self.extensions.as_ref().is_some_and(|extensions| extensions.projection.is_some())
    }

    /// Whether it takes two views of an object that differ only in their version for the same.
    pub fn ignores_version(&self) -> bool {
        let projection = self.extensions.as_ref().and_then(|it| it.projection.as_ref());
        projection.is_some_and(Projection::ignores_version)
    }

    /// Whether handling an object means parsing its body, rather than comparing a few strings.
    pub fn is_expensive(&self) -> bool {
        self.has_filter() || self.has_projection()
    }

    /// If `tested` matches, the part of `sent` that the subscriber gets. The two differ only for a
    /// deletion, which matches by the object's last stored state.
    pub fn view(&self, tested: &Object, sent: &Arc<Object>) -> Option<Arc<Object>> {
        self.matches(tested).then(|| match self.extensions.as_deref() {
            Some(Extensions { evaluator, projection: Some(p), .. }) => evaluator.project(p, sent),
            _ => sent.clone(),
        })
    }

    /// [`Selection::view`], if that can be had without running a filter or a projection.
    pub(super) fn cached_view(
        &self,
        tested: &Object,
        sent: &Arc<Object>,
    ) -> Result<Option<Arc<Object>>, NotEvaluated> {
        let view = self.may_match(tested).then(|| sent.clone());
        let (Some(_), Some(extensions)) = (&view, &self.extensions) else { return Ok(view) };
        let Extensions { evaluator, filter, projection, failure, .. } = &**extensions;
        if let Some(filter) = filter
            && !failure.check(evaluator.cached_verdict(filter, tested).ok_or(NotEvaluated)?, tested)
        {
            return Ok(None);
        }
        match projection {
            Some(p) => evaluator.cached_projection(p, sent).map(Some).ok_or(NotEvaluated),
            None => Ok(view),
        }
    }
}

#[cfg(test)]
impl Selection {
    pub fn with_filter(self, text: &str) -> Self {
        use crate::quota::{Limit, Limits, Quota};
        let evaluator = Evaluator::new(&Limits::default(), Arc::default());
        let extensions = Extensions {
            filter: evaluator.compile(text).unwrap(),
            evaluator,
            projection: None,
            shard: None,
            owner_uid: None,
            failure: FilterFailure::default(),
            _permit: Quota::new(Limit { max: 0, unit: "", field: "" }).permit(),
        };
        Self { extensions: Some(extensions.into()), ..self }
    }
}

/// The same text for equal selections. Cursors hold a hash of it, so it must not change.
impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} labels[{}]", self.namespace, self.name, self.labels)?;
        self.fields.iter().try_for_each(|term| write!(f, " field[{term}]"))?;
        self.extensions.iter().try_for_each(|extensions| write!(f, "{extensions}"))?;
        if self.encoding == Encoding::Protobuf {
            f.write_str(" encoding[protobuf]")?;
        }
        match self.namespaces.as_deref() {
            Some(listed @ Namespaces::Listed(_)) => write!(f, " namespaces[{listed}]"),
            Some(selected) => write!(f, " namespace-labels[{selected}]"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Extensions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(filter) = &self.filter {
            write!(f, " filter[{}]", serde_json::Value::from(filter.text()))?;
        }
        if let Some(projection) = &self.projection {
            write!(f, " {projection}")?;
        }
        self.owner_uid.iter().try_for_each(|uid| write!(f, " owner[{uid}]"))?;
        self.shard.iter().try_for_each(|shard| write!(f, " shard[{shard}]"))
    }
}
