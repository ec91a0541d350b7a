//! Single bodies, for reads whose informer has only metadata, or another encoding. Each is fetched
//! once per version, however many callers read it.

use std::{sync::Arc, time::Duration};

use quick_cache::{Weighter, sync::Cache};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::{Scope, api::Failure, informer::Informer, list::Lister};
use crate::{
    error::{Error, Reason},
    model::{Content, Digest, Encoding, Field, Key, Object, ResourceVersion},
    query::FieldTerm,
    quota::FairLimiter,
};

/// Bodies may take this fraction of `--max-cache-bytes`.
const CACHE_DIVISOR: usize = 8;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The informer's id, and the object's key and encoding.
type BodyKey = (u64, Key, Encoding);

pub(super) struct Bodies {
    cache: Cache<BodyKey, Arc<Fetched>, BySize>,
    /// A queue for each caller.
    limiter: FairLimiter<SmolStr>,
}

struct Fetched {
    /// `None` if it had been deleted.
    object: Option<Arc<Object>>,
    /// The cluster's version at the time, and the metadata that the informer had.
    at: ResourceVersion,
    asked_for: Digest,
    /// How often the informer had listed. A restore or a new schema default can change a body and
    /// leave its metadata, but not without a relist.
    lists: u32,
}

impl Fetched {
    fn serves(&self, metadata: &Object, lists: u32) -> bool {
        self.lists == lists
            && (self.asked_for == metadata.metadata_digest() || self.at >= *metadata.version())
    }
}

impl Bodies {
    pub fn new(cache_bytes: usize) -> Self {
        // With so low an estimate of the entries it has one shard, which takes the largest objects.
        let cache = Cache::with_weighter(32, (cache_bytes / CACHE_DIVISOR) as u64, BySize);
        Self { cache, limiter: FairLimiter::new() }
    }

    pub fn bytes(&self) -> usize {
        self.cache.weight() as usize
    }

    pub fn forget(&self, informer: &Informer) {
        self.cache.retain(|(id, ..), _| *id != informer.id);
    }

    /// The object, at least as new as the metadata that the informer has of it.
    pub async fn get(
        &self,
        lister: &Lister,
        informer: &Informer,
        metadata: &Object,
        encoding: Encoding,
        caller: SmolStr,
    ) -> Result<Option<Arc<Object>>, Error> {
        let key = (informer.id, metadata.key().clone(), encoding);
        let lists = informer.cache.lock().lists();
        if let Some(held) = self.cache.get(&key).filter(|held| held.serves(metadata, lists)) {
            return Ok(held.object.clone());
        }
        let busy = || Error::new(Reason::UpstreamUnavailable, "too many bodies are being fetched");
        let _seat = self.limiter.acquire(caller).await.ok_or_else(busy)?;
        let guard = loop {
            match self.cache.get_value_or_guard_async(&key).await {
                Ok(held) if held.serves(metadata, lists) => return Ok(held.object.clone()),
                Ok(old) => drop(self.cache.remove_if(&key, |now| Arc::ptr_eq(now, &old))),
                Err(guard) => break guard,
            }
        };
        let failed = informer.failed_fetch.lock().clone();
        if let Some((error, _)) = failed.filter(|(_, until)| Instant::now() < *until) {
            return Err(error);
        }
        let scope = Scope { encoding, ..informer.scope.clone() };
        let (object, at) = fetch(lister, scope, metadata).await.map_err(|failure| {
            let until = Instant::now() + failure.retry_after().unwrap_or(PAUSE_AFTER_FAILURE);
            let error = Error::from(failure);
            *informer.failed_fetch.lock() = Some((error.clone(), until));
            error
        })?;
        let asked_for = metadata.metadata_digest();
        guard.insert(Arc::new(Fetched { object: object.clone(), at, asked_for, lists })).ok();
        Ok(object)
    }
}

/// By a list of one name, which needs no permission that the informer lacks.
async fn fetch(
    lister: &Lister,
    scope: Scope,
    metadata: &Object,
) -> Result<(Option<Arc<Object>>, ResourceVersion), Failure> {
    let term = FieldTerm { field: Field::Name, equal: true, value: metadata.name().into() };
    let scope = Scope { namespace: metadata.namespace().into(), term: Some(term), ..scope };
    let mut found = None;
    let keep = |object: Object| {
        if object.key() == metadata.key() {
            found = Some(Arc::new(object));
        }
        Ok(())
    };
    let version = lister.list(&scope, Content::Full, keep).await?;
    Ok((found, version))
}

#[derive(Clone)]
struct BySize;

impl Weighter<BodyKey, Arc<Fetched>> for BySize {
    fn weight(&self, _: &BodyKey, fetched: &Arc<Fetched>) -> u64 {
        (size_of::<Fetched>() + fetched.object.as_ref().map_or(0, |object| object.size())) as u64
    }
}
