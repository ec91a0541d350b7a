//! Fills the informer of a query that has a list of namespaces or a `namespace_selector`.
//!
//! Each namespace is a *member*, and gets an ordinary informer as its *source*; one for the whole
//! cluster can be the source of many. The merged informer shares the sources' objects, and has a
//! history of its own, in which namespaces come and go. So watches, reads and references use it like
//! any other.

mod members;
mod sources;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::OptionFuture};
use members::{Member, Members, State, is_refusal};
use smol_str::SmolStr;
use sources::{Source, Sources};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::Call;
use crate::{
    auth::{GrantStatus, Subject},
    cache::{Check, CheckProgress, Merge, News, StopReason},
    error::Error,
    model::{Content, Digest, Resource, ResourceVersion},
    query::{Namespaces, Selection},
    quota::Permit,
    upstream::{Demand, InformerHandle, Informers, Merged, MergedInformer, Scope},
};

/// More than a merged informer takes, because each also costs a little for every write.
const BYTES_PER_INFORMER: usize = 256 << 10;
/// About what these take.
const BYTES_PER_MEMBER: usize = 1024;
const BYTES_PER_OBJECT: usize = 64;
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const BUDGET_INTERVAL: Duration = Duration::from_secs(5);

/// With a `subject`, each namespace is authorized alone.
pub(super) fn acquire(
    call: &Call,
    mut scope: Scope,
    namespaces: Arc<Namespaces>,
    subject: Option<Subject>,
) -> Result<InformerHandle, Error> {
    let caller = subject.as_ref().map_or_else(|| Digest::of(&call.user), Subject::digest);
    let members = scope.clone();
    scope.merged = Some(Merged { namespaces: namespaces.clone(), caller });
    let informers = &call.gateway.informers;
    informers.acquire_merged(scope, || {
        let mut permit = call.quota.permit();
        permit.grow(BYTES_PER_INFORMER)?;
        let (informers, caller) = (informers.clone(), call.caller_id());
        Ok(move |informer| {
            let merger = Merger {
                informer,
                informers,
                grant_changes: subject.as_ref().map(Subject::grant_changes),
                members: Members::new(members.clone(), subject),
                scope: members,
                namespaces,
                sources: Sources::new(caller),
                departed: Vec::new(),
                left_out: BTreeMap::new(),
                is_settled: false,
                check: None,
                probed: None,
                permit,
            };
            merger.run().boxed()
        })
    })
}

struct Merger {
    informer: MergedInformer,
    informers: Arc<Informers>,
    /// What each member needs, but for its namespace.
    scope: Scope,
    namespaces: Arc<Namespaces>,
    members: Members,
    grant_changes: Option<watch::Receiver<()>>,
    sources: Sources,
    /// Former members whose objects have yet to be removed.
    departed: Vec<SmolStr>,
    /// A namespace stays here while it is tried again.
    left_out: BTreeMap<SmolStr, Arc<Error>>,
    /// Every member is following or refused, so a round need not go through them.
    is_settled: bool,
    /// Under way in the sources, for a client that is ahead.
    check: Option<Check>,
    /// The cluster's version, for the next namespaces that come or go.
    probed: Option<ResourceVersion>,
    permit: Permit,
}

impl Merger {
    async fn run(mut self) {
        let Err(reason) = self.follow().await;
        self.informer.cache().lock().close(reason);
    }

    async fn follow(&mut self) -> Result<Infallible, StopReason> {
        match &*self.namespaces {
            Namespaces::Listed(names) => drop(self.members.set(names.clone())),
            Namespaces::Selected(_) => {
                let scope = Scope::whole(Resource::namespaces().into(), Content::Metadata);
                let informer = self.informers.acquire(&demand(scope, &[])).map_err(failed)?;
                self.sources.namespaces = Some(self.sources.open(informer, Selection::default()));
            }
        }
        loop {
            self.round().await?;
            let grants = OptionFuture::from(self.grant_changes.as_mut().map(|it| it.changed()));
            let (concerns_members, is_check_wanted) = tokio::select! {
                () = self.sources.wakes.notified() => (false, false),
                () = self.members.next_attempt() => (true, false),
                Some(Ok(())) = grants => (true, false),
                () = self.informer.check_wanted() => (false, true),
                () = sleep(BUDGET_INTERVAL) => (false, false),
            };
            self.is_settled &= !concerns_members;
            if is_check_wanted {
                // The sources may have come far enough already, with changes to other objects.
                self.round().await?;
                self.request_check();
            }
        }
    }

    /// Brings the merged cache up to its sources.
    async fn round(&mut self) -> Result<(), StopReason> {
        // What passed its check before the sources are polled is in what they then give.
        let checked = self.check.is_some().then(|| self.sources.check_progress());
        self.select()?;
        if !self.is_settled {
            self.attach()?;
            self.probed = self.probe_for_reselection().await.or(self.probed.take());
        }
        let news = self.poll()?;
        self.merge_watched(&news);
        let mut error = None;
        if !self.is_settled {
            error = self.merge_namespaces(&news).await;
            self.sources.catch_up(self.members.by_name.values_mut());
        }
        self.publish(&news, error, checked);
        self.charge()
    }

    /// Follows the Namespaces' labels.
    fn select(&mut self) -> Result<(), StopReason> {
        let (Some(source), Namespaces::Selected(selector)) =
            (&mut self.sources.namespaces, &*self.namespaces)
        else {
            return Ok(());
        };
        let is_first = source.complete_to.is_none();
        let Some(News { entries, store, .. }) = source.poll()? else { return Ok(()) };
        if is_first || entries.is_none_or(|it| !it.is_empty()) {
            let matching = store.objects().filter(|it| selector.matches(|key| it.label(key)));
            self.departed.extend(self.members.set(matching.map(|it| it.name().into()).collect()));
            self.is_settled = false;
        }
        Ok(())
    }

    /// Gives a source to each member that is allowed, and lets go of those that none needs.
    fn attach(&mut self) -> Result<(), StopReason> {
        self.members.review_revoked();
        let allowed =
            self.members.by_name.iter().filter(|it| matches!(it.1.state, State::Allowed(_)));
        let allowed = Vec::from_iter(allowed.map(|(name, _)| name.clone()));
        for (at, name) in allowed.iter().enumerate() {
            let informer = self.informers.acquire(&demand(self.scope_of(name), &allowed[at + 1..]));
            self.set_source(name, informer)?;
        }
        let needed: HashSet<_> =
            self.members.by_name.values().filter_map(|member| member.state.source()).collect();
        // One stays while there are objects to remove, as `probe_for_reselection` needs it.
        self.sources.by_id.retain(|id, _| needed.contains(id) || !self.departed.is_empty());
        Ok(())
    }

    fn set_source(
        &mut self,
        name: &SmolStr,
        informer: Result<InformerHandle, Error>,
    ) -> Result<(), StopReason> {
        let can_leave_out = self.sources.namespaces.is_some();
        match informer {
            Ok(informer) => {
                let (id, is_loaded) = (informer.id(), self.informer.cache().lock().is_loaded());
                let floor = self.sources.add(informer, self.scope.selection());
                if let Some(member) = self.members.by_name.get_mut(name) {
                    member.state = State::Attached(member.state.grant().cloned(), id);
                    member.floor = floor.filter(|_| is_loaded);
                }
            }
            Err(error) if error.retry_after.is_some() || (can_leave_out && is_refusal(&error)) => {
                self.members.retry(name, error);
            }
            Err(error) => return Err(failed(error)),
        }
        Ok(())
    }

    /// A namespace comes or goes without a change to the kind. The cluster's version tells the states
    /// before and after apart, so that a watch from before gets the change.
    async fn probe_for_reselection(&mut self) -> Option<ResourceVersion> {
        let changes = |member: &Member| match member.state.source() {
            Some(id) if !member.is_merged && member.floor.is_none() => {
                self.sources.by_id.get(&id).is_some_and(Source::is_loaded)
            }
            Some(_) => false,
            None => member.is_merged && member.state.refusal().is_some(),
        };
        let is_due = match self.informer.cache().lock().is_loaded() {
            true => !self.departed.is_empty(),
            false if self.sources.namespaces.is_none() || self.probed.is_some() => return None,
            false => false,
        };
        (is_due || self.members.by_name.values().any(changes)).then_some(())?;
        let source = self.sources.by_id.values().find(|it| it.error.is_none() && it.is_loaded())?;
        timeout(PROBE_TIMEOUT, self.informers.probe(&source.informer, PROBE_INTERVAL)).await.ok()?
    }

    /// The version to record whole namespaces under.
    fn newest(&mut self, news: &HashMap<u64, News>) -> Option<ResourceVersion> {
        let probed = self.probed.take();
        let versions = news.values().map(|it| &it.position).chain(&probed);
        versions.max_by_key(|version| version.sort_key()).cloned()
    }

    /// The news of each source that is loaded.
    fn poll(&mut self) -> Result<HashMap<u64, News>, StopReason> {
        let (mut all, mut refused) = (HashMap::new(), Vec::new());
        for (id, source) in &mut self.sources.by_id {
            match source.poll() {
                Ok(news) => all.extend(news.map(|news| (*id, news))),
                Err(StopReason::Failed(error)) => refused.push((*id, error)),
                Err(other) => return Err(other),
            }
        }
        let reached = all.values().map(|news| &news.complete_to).chain(&self.sources.furthest);
        self.sources.furthest = reached.max_by_key(|version| version.sort_key()).cloned();
        for (id, error) in refused {
            let Some(source) = self.sources.by_id.remove(&id) else { continue };
            let users = self.members.by_name.iter().filter(|it| it.1.state.source() == Some(id));
            for name in Vec::from_iter(users.map(|(name, _)| name.clone())) {
                let (failed, demand) = ((&source.informer, error.clone()), self.scope_of(&name));
                let informer = self.informers.acquire_instead(failed, &self::demand(demand, &[]));
                self.set_source(&name, informer)?;
            }
            self.is_settled = false;
            self.sources.wakes.notify_one();
        }
        Ok(all)
    }

    /// Takes the changes of the members that are following, in the order of their versions.
    fn merge_watched(&mut self, news: &HashMap<u64, News>) {
        let (selection, mut watched) = (self.scope.selection(), Vec::new());
        for (id, News { entries, .. }) in news {
            let Some(entries) = entries else {
                self.members.by_name.values_mut().for_each(|member| member.fall_behind(*id));
                self.is_settled = false;
                continue;
            };
            for (entry, change) in entries.iter().filter_map(|it| Some((it, it.change()?))) {
                let object = change.states().find(|object| selection.may_match(object));
                let member = object.and_then(|it| self.members.by_name.get_mut(it.namespace()));
                let Some(member) = member.filter(|member| member.follows(*id)) else { continue };
                if let GrantStatus::Allowed = member.state.grant_status() {
                    watched.push((change, &entry.checkpoint.version));
                } else {
                    member.fall_behind(*id);
                    self.is_settled = false;
                }
            }
        }
        watched.sort_by_key(|(_, version)| version.sort_key());
        for (change, version) in watched {
            self.informer.cache().lock().merge_watched(change, version);
        }
    }

    /// Adds, removes and compares whole namespaces. Returns why a member cannot be followed, if so.
    async fn merge_namespaces(&mut self, news: &HashMap<u64, News>) -> Option<Arc<Error>> {
        let held = self.informer.cache().lock().store().clone();
        let (mut merge, mut error) = (Merge::default(), None);
        let selection =
            |name: &SmolStr| Selection { namespace: name.clone(), ..self.scope.selection() };
        self.left_out.retain(|name, _| self.members.by_name.contains_key(name));
        // A source that was kept for them can go in the next round.
        self.is_settled = self.departed.is_empty();
        for name in std::mem::take(&mut self.departed) {
            match self.members.by_name.get_mut(&name) {
                // It has come back before its objects were removed.
                Some(member) => member.is_merged = true,
                None => merge.remove(&held, &selection(&name)),
            }
        }
        for (name, member) in &mut self.members.by_name {
            match (&member.state, member.state.grant_status()) {
                (State::Following(..), GrantStatus::Allowed) => continue,
                (State::Attached(grant, id), GrantStatus::Allowed)
                    if news.contains_key(id) && member.floor.is_none() =>
                {
                    match std::mem::replace(&mut member.is_merged, true) {
                        true => merge.relist(&held, &news[id].store, &selection(name)),
                        false => merge.add(&news[id].store, &selection(name)),
                    }
                    member.state = State::Following(grant.clone(), *id);
                    self.left_out.remove(name);
                    tokio::task::consume_budget().await;
                    continue;
                }
                (State::Waiting(_, Some(refusal)), _) if is_refusal(refusal) => {
                    if std::mem::take(&mut member.is_merged) {
                        merge.remove(&held, &selection(name));
                    }
                    self.left_out.insert(name.clone(), refusal.clone());
                    continue;
                }
                (State::Waiting(_, failure), _) => error = error.or(failure.clone()),
                (_, GrantStatus::Suspended(failure)) => error = error.or(failure),
                _ => {}
            }
            self.is_settled = false;
        }
        let cache = self.informer.cache().clone();
        let is_loaded = cache.lock().is_loaded();
        let version = is_loaded.then(|| self.newest(news)).flatten();
        if !merge.is_empty() {
            let version = version.unwrap_or_else(|| cache.lock().position());
            tokio::task::spawn_blocking(move || cache.lock().merge(merge, &version)).await.ok();
        }
        error
    }

    /// Says how far the merged cache has come, and how healthy it is.
    fn publish(
        &mut self,
        news: &HashMap<u64, News>,
        error: Option<Arc<Error>>,
        checked: Option<CheckProgress>,
    ) {
        let is_left_out = |id: &u64| {
            let mut users =
                self.members.by_name.iter().filter(|it| it.1.state.source() == Some(*id));
            !self.is_settled && users.all(|(name, _)| self.left_out.contains_key(name))
        };
        let failing =
            self.sources.by_id.iter().filter(|(id, it)| it.error.is_some() && !is_left_out(id));
        let mut failing = failing.map(|(_, it)| it).chain(&self.sources.namespaces);
        let error = failing.find_map(|source| source.error.clone()).or(error);
        let is_complete = self.is_settled
            || (self.members.by_name.iter()).all(|(name, member)| {
                matches!(member.state, State::Following(..)) || self.left_out.contains_key(name)
            });
        let cache = self.informer.cache().clone();
        let mut cache = cache.lock();
        cache.leave_out(members::describe(&self.left_out));
        match error {
            Some(error) => cache.report(Arc::unwrap_or_clone(error)),
            None => cache.recover(),
        }
        let selected_at = self.sources.namespaces.as_ref().map(|it| it.complete_to.clone());
        if !is_complete || selected_at == Some(None) {
            return;
        }
        let oldest = self.sources.complete_to().cloned();
        // Namespaces may be in another etcd than the kind, so their version is never its position.
        let position = if cache.is_loaded() { oldest.clone() } else { self.newest(news) };
        let reached = Vec::from_iter(oldest.into_iter().chain(selected_at.flatten()));
        let complete_to =
            reached.iter().min_by_key(|it| it.sort_key()).cloned().unwrap_or_default();
        cache.merged_to(&position.unwrap_or(ResourceVersion::new("1")), complete_to);
        match (checked, self.check.take()) {
            (Some(CheckProgress::Passed), Some(check)) => {
                cache.sources_confirmed(&check, reached.into_iter().next().unwrap_or_default());
            }
            (Some(CheckProgress::InFuture(now)), Some(check)) => drop(cache.probed(&check, now)),
            (_, check) => self.check = check,
        }
    }

    /// Passes a client's wish for a check on to the sources.
    fn request_check(&mut self) {
        let mut cache = self.informer.cache().lock();
        let Some(at_least) = cache.sought() else { return };
        let is_new = self.check.is_none();
        self.check.get_or_insert_with(|| cache.begin_check());
        drop(cache);
        if is_new {
            self.sources.await_checks(at_least);
        }
        self.sources.request_checks();
    }

    fn charge(&mut self) -> Result<(), StopReason> {
        self.informer.fit_budget();
        let bytes = BYTES_PER_INFORMER
            + BYTES_PER_MEMBER * self.members.by_name.len()
            + BYTES_PER_OBJECT * self.informer.cache().lock().store().len();
        self.permit.shrink(self.permit.bytes().saturating_sub(bytes));
        match bytes - self.permit.bytes() {
            0 => Ok(()),
            more => self.permit.grow(more).map_err(failed),
        }
    }

    fn scope_of(&self, name: &SmolStr) -> Scope {
        Scope { namespace: name.clone(), ..self.scope.clone() }
    }
}

fn demand(scope: Scope, siblings: &[SmolStr]) -> Demand<'_> {
    Demand { scope, can_fetch: false, siblings }
}

fn failed(error: Error) -> StopReason {
    StopReason::Failed(error.into())
}
