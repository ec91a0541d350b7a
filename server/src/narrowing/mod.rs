//! What a query can ask beyond selectors: a filter, a part of each object, and a shard.
//!
//! Filters and projections run on the subscriber's task, never the informer's. Their results are
//! kept by content in [`Narrowings`], so subscribers that share one share its work.

mod filter;
mod memo;
mod path;
mod projection;
mod shard;

use std::{fmt, sync::Arc};

pub(crate) use filter::{Filter, equivalent_filter};
use lru::LruCache;
use memo::Memo;
use parking_lot::Mutex;
pub(crate) use path::Path;
pub(crate) use projection::{Projection, View};
use prometheus_client::{metrics::counter::Counter, registry::Registry};
pub(crate) use shard::Shard;

use crate::{cache::Object, limits::Held};

const FILTER_BYTES: usize = 16 << 20;
const VERDICTS: usize = 1 << 14;
/// Counted by the size of the whole objects, so the parts take less.
const PART_BYTES: usize = 8 << 20;

struct RecentFilters {
    by_text: LruCache<Box<str>, Arc<Filter>>,
    bytes: usize,
}

/// What all narrowed queries of a gateway share.
pub(crate) struct Narrowings {
    filter_cost: usize,
    filters: Mutex<RecentFilters>,
    verdicts: Memo<bool>,
    parts: Memo<Arc<Object>>,
    evaluations: Counter,
    evaluation_errors: Counter,
    projections: Counter,
}

impl Narrowings {
    pub fn new(filter_cost: usize) -> Arc<Self> {
        Arc::new(Self {
            filter_cost,
            filters: Mutex::new(RecentFilters { by_text: LruCache::unbounded(), bytes: 0 }),
            verdicts: Memo::new(VERDICTS),
            parts: Memo::new(PART_BYTES),
            evaluations: Counter::default(),
            evaluation_errors: Counter::default(),
            projections: Counter::default(),
        })
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "filter_evaluations",
            "Filters run on an object",
            self.evaluations.clone(),
        );
        registry.register(
            "filter_errors",
            "Filters that failed on an object",
            self.evaluation_errors.clone(),
        );
        registry.register(
            "projections",
            "Objects cut down to fields or a view",
            self.projections.clone(),
        );
    }

    pub fn recent_filters(&self) -> Vec<Arc<Filter>> {
        self.filters.lock().by_text.iter().map(|(_, filter)| filter.clone()).collect()
    }

    /// `None` for a blank text.
    pub fn compile(&self, text: &str) -> Result<Option<Arc<Filter>>, String> {
        if text.trim().is_empty() {
            return Ok(None);
        }
        if let Some(known) = self.filters.lock().by_text.get(text) {
            return Ok(Some(known.clone()));
        }
        let filter = Arc::new(Filter::compile(text)?);
        let mut recent = self.filters.lock();
        if recent.by_text.put(text.into(), filter.clone()).is_none() {
            recent.bytes += filter.size();
        }
        while recent.bytes > FILTER_BYTES
            && let Some((_, oldest)) = recent.by_text.pop_lru()
        {
            recent.bytes -= oldest.size();
        }
        Ok(Some(filter))
    }
}

pub(crate) struct Narrowing {
    pub shared: Arc<Narrowings>,
    pub filter: Option<Arc<Filter>>,
    pub projection: Option<Projection>,
    pub shard: Option<Shard>,
    pub _held: Held,
}

impl Narrowing {
    /// Whether looking at an object takes more than comparing a few strings.
    pub fn is_costly(&self) -> bool {
        self.filter.is_some() || self.projection.is_some()
    }

    pub fn passes_filter(&self, object: &Object) -> bool {
        let (Some(filter), shared) = (&self.filter, &self.shared) else { return true };
        shared.verdicts.get(filter.digest(), object.digest(), 1, || {
            shared.evaluations.inc();
            filter.evaluate(object.json(), shared.filter_cost).unwrap_or_else(|| {
                shared.evaluation_errors.inc();
                false
            })
        })
    }

    /// What the subscriber is sent of the object.
    pub fn part_of(&self, object: &Arc<Object>) -> Arc<Object> {
        let (Some(projection), shared) = (&self.projection, &self.shared) else {
            return object.clone();
        };
        shared.parts.get(projection.digest(), object.digest(), object.size(), || {
            shared.projections.inc();
            Arc::new(object.part(projection.apply(object.json())))
        })
    }
}

/// The same text for equal narrowings. Cursors hold a hash of it, so it must not change.
impl fmt::Display for Narrowing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(filter) = &self.filter {
            write!(f, " filter[{}]", serde_json::Value::from(filter.text()))?;
        }
        if let Some(projection) = &self.projection {
            write!(f, " {projection}")?;
        }
        self.shard.iter().try_for_each(|shard| write!(f, " shard[{shard}]"))
    }
}

impl fmt::Debug for Narrowing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
