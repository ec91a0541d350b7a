//! Runs filters and projections, and caches their results by content, so that subscribers who ask
//! for the same share the work.
//!
//! Different filters share the reading of an object. And a filter does not run if one of its simple
//! terms rules the object out, or if it has lately run on the same values of the fields that it reads.

use std::{convert::Infallible, hash::Hash, sync::Arc};

use quick_cache::{Weighter, sync::Cache};

use super::{
    Filter, Projection,
    filter::{Input, Verdict},
};
use crate::{
    metrics::Metrics,
    model::{Digest, Document, Object},
    quota::Limits,
};

const FILTER_CACHE_BYTES: u64 = 16 << 20;
const DOCUMENT_CACHE_BYTES: u64 = 4 << 20;
const INPUT_CACHE_BYTES: u64 = 2 << 20;
/// About how much larger CEL's values are than their JSON.
const INPUT_BYTES_PER_JSON_BYTE: usize = 8;
const MAX_CACHED_VERDICTS: usize = 1 << 14;
/// Projections may take this fraction of `--max-cache-bytes`.
const PROJECTION_CACHE_DIVISOR: u64 = 16;

// The limits of `Evaluator::verdict_if_cheap`, which keep it to a fraction of a millisecond.
const CHEAP_COST: usize = 1000;
const CHEAP_FILTER_BYTES: usize = 1 << 10;
const CHEAP_INPUT_BYTES: usize = 8 << 10;
const CHEAP_OBJECT_BYTES: usize = 128 << 10;

/// The digests of a filter or projection, and of the object or the part of it that it ran on.
type Inputs = (Digest, Digest);

pub(crate) struct Evaluator {
    max_filter_cost: usize,
    metrics: Arc<Metrics>,
    filters: Cache<Digest, Arc<Filter>, BySize>,
    /// By digest and length, as an object's metadata alone may have the digest of the whole.
    documents: Cache<(Digest, usize), Arc<Document>, BySize>,
    /// Each with its size.
    inputs: Cache<Digest, (Arc<Input>, usize), BySize>,
    verdicts_by_object: Cache<Inputs, Verdict>,
    verdicts_by_input: Cache<Inputs, Verdict>,
    projections: Cache<Inputs, Arc<Object>, BySize>,
}

impl Evaluator {
    pub fn new(limits: &Limits, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            max_filter_cost: limits.filter_cost,
            metrics,
            filters: sized_cache(FILTER_CACHE_BYTES),
            documents: sized_cache(DOCUMENT_CACHE_BYTES),
            inputs: sized_cache(INPUT_CACHE_BYTES),
            verdicts_by_object: Cache::new(MAX_CACHED_VERDICTS),
            verdicts_by_input: Cache::new(MAX_CACHED_VERDICTS),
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

    /// Counts a failure, once for each state of an object.
    pub fn verdict(&self, filter: &Filter, object: &Object) -> Verdict {
        let inputs = (filter.digest(), object.digest());
        let Ok(verdict) = self.verdicts_by_object.get_or_insert_with(&inputs, || {
            let budget = self.max_filter_cost;
            let too_costly = || Err(format!("it costs over {budget} (--max-filter-cost)").into());
            let verdict =
                self.decide(filter, object, budget, usize::MAX).unwrap_or_else(too_costly);
            if let Err(problem) = &verdict {
                filter.record_failure(problem);
                self.metrics.filter_errors.inc();
            }
            Ok::<_, Infallible>(verdict)
        });
        verdict
    }

    /// `None` if it is work for a worker thread.
    pub(super) fn verdict_if_cheap(&self, filter: &Filter, object: &Object) -> Option<Verdict> {
        if filter.text().len() > CHEAP_FILTER_BYTES || object.size() > CHEAP_OBJECT_BYTES {
            return None;
        }
        let budget = CHEAP_COST.min(self.max_filter_cost);
        match self.decide(filter, object, budget, CHEAP_INPUT_BYTES)? {
            // This finds the failure again, and counts it unless that has been done.
            Err(_) => Some(self.verdict(filter, object)),
            verdict => Some(verdict),
        }
    }

    /// `None` if the filter costs more than the budget, or reads more than `max_bytes`.
    fn decide(
        &self,
        filter: &Filter,
        object: &Object,
        budget: usize,
        max_bytes: usize,
    ) -> Option<Verdict> {
        let body = object.body();
        let read = || Ok::<_, Infallible>(Arc::new(Document::new(body)));
        let Ok(document) =
            self.documents.get_or_insert_with(&(object.digest(), body.json().len()), read);
        if filter.rules_out(&document) {
            return Some(Ok(false));
        }
        let (digest, bytes) = document.summarize(filter.inputs());
        let known = self.verdicts_by_input.get(&(filter.digest(), digest));
        if known.is_some() || bytes > max_bytes {
            return known;
        }
        let Ok((input, _)) = self.inputs.get_or_insert_with(&digest, || {
            let input = Arc::new(Input::new(&document, filter.inputs()));
            Ok::<_, Infallible>((input, 1024 + bytes * INPUT_BYTES_PER_JSON_BYTE))
        });
        let verdict = filter.run(&input, budget);
        // An attempt on a smaller budget counts only if it comes to an end.
        if verdict.is_some() || budget == self.max_filter_cost {
            self.metrics.filter_evaluations.inc();
        }
        verdict.inspect(|it| self.verdicts_by_input.insert((filter.digest(), digest), it.clone()))
    }

    pub(super) fn cached_verdict(&self, filter: &Filter, object: &Object) -> Option<Verdict> {
        self.verdicts_by_object.get(&(filter.digest(), object.digest()))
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

impl Weighter<(Digest, usize), Arc<Document>> for BySize {
    fn weight(&self, _: &(Digest, usize), document: &Arc<Document>) -> u64 {
        document.size() as u64
    }
}

impl Weighter<Digest, (Arc<Input>, usize)> for BySize {
    fn weight(&self, _: &Digest, (_, size): &(Arc<Input>, usize)) -> u64 {
        *size as u64
    }
}
