//! Runs filters and projections, and caches their results by content, so that subscribers who ask
//! for the same share the work.

use std::{convert::Infallible, hash::Hash, sync::Arc};

use quick_cache::{Weighter, sync::Cache};

use super::{Filter, Projection};
use crate::{
    metrics::Metrics,
    model::{Digest, Object},
    quota::Limits,
};

const FILTER_CACHE_BYTES: u64 = 16 << 20;
const MAX_CACHED_MATCHES: usize = 1 << 14;
/// Projections may take this fraction of `--max-cache-bytes`.
const PROJECTION_CACHE_DIVISOR: u64 = 16;

/// The digests of a filter or projection, and of the object that it ran on.
type Inputs = (Digest, Digest);

pub(crate) struct Evaluator {
    max_filter_cost: usize,
    metrics: Arc<Metrics>,
    filters: Cache<Digest, Arc<Filter>, BySize>,
    matches: Cache<Inputs, bool>,
    projections: Cache<Inputs, Arc<Object>, BySize>,
}

impl Evaluator {
    pub fn new(limits: &Limits, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            max_filter_cost: limits.filter_cost,
            metrics,
            filters: sized_cache(FILTER_CACHE_BYTES),
            matches: Cache::new(MAX_CACHED_MATCHES),
            projections: sized_cache(limits.cache_bytes as u64 / PROJECTION_CACHE_DIVISOR),
        })
    }

    pub fn recent_filters(&self) -> impl Iterator<Item = Arc<Filter>> {
        self.filters.iter().map(|(_, filter)| filter)
    }

    /// `None` for a blank text.
    pub fn compile(&self, text: &str) -> Result<Option<Arc<Filter>>, String> {
        if text.trim().is_empty() {
            return Ok(None);
        }
        let compile = || Filter::compile(text).map(Arc::new);
        self.filters.get_or_insert_with(&Digest::of(text), compile).map(Some)
    }

    /// An object on which the filter fails does not match.
    pub fn matches(&self, filter: &Filter, object: &Object) -> bool {
        let inputs = (filter.digest(), object.digest());
        let Ok(matches) = self.matches.get_or_insert_with(&inputs, || {
            let result = filter.evaluate(object.body(), self.max_filter_cost);
            self.metrics.filter_evaluations.inc();
            self.metrics.filter_errors.inc_by(result.is_none().into());
            Ok::<_, Infallible>(result.unwrap_or(false))
        });
        matches
    }

    pub(super) fn cached_match(&self, filter: &Filter, object: &Object) -> Option<bool> {
        self.matches.get(&(filter.digest(), object.digest()))
    }

    pub(super) fn cached_projection(
        &self,
        of: &Projection,
        object: &Object,
    ) -> Option<Arc<Object>> {
        self.projections.get(&(of.digest, object.digest()))
    }

    /// The size of the cached projections.
    pub fn cached_bytes(&self) -> usize {
        self.projections.weight() as usize
    }

    pub fn project(&self, projection: &Projection, object: &Object) -> Arc<Object> {
        let inputs = (projection.digest, object.digest());
        let Ok(projected) = self.projections.get_or_insert_with(&inputs, || {
            self.metrics.projections.inc();
            Ok::<_, Infallible>(Arc::new(projection.apply(object)))
        });
        projected
    }
}

/// It has one shard, because an entry that is larger than a shard is never cached.
fn sized_cache<K: Eq + Hash, V: Clone>(bytes: u64) -> Cache<K, V, BySize>
where
    BySize: Weighter<K, V>,
{
    // The crate picks the number of shards by this estimate of the entries.
    Cache::with_weighter(32, bytes, BySize)
}

#[derive(Clone)]
struct BySize;

impl Weighter<Digest, Arc<Filter>> for BySize {
    fn weight(&self, _: &Digest, filter: &Arc<Filter>) -> u64 {
        filter.size() as u64
    }
}

impl Weighter<Inputs, Arc<Object>> for BySize {
    fn weight(&self, _: &Inputs, object: &Arc<Object>) -> u64 {
        object.size() as u64
    }
}
