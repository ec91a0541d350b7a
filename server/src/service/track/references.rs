//! One Track stream's references. A reference says that an *observer*, usually an object that the
//! client reconciles, depends on the objects that match a query. It lasts until it is removed or its
//! lease (a time to live) runs out. No method here awaits.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{runtime::Handle, time::Instant};

use super::{
    Cause, ReferenceKey, TrackEvent,
    inbox::Inbox,
    outbox::{ObjectChange, Outbox},
    request::{Attempts, CheckedRequest},
    table::{Id, Table},
};
use crate::{
    auth::GrantStatus,
    cache::{Condition, Dependency, Event, LastCondition, Seq, Signal, Update, Wake},
    error::Error,
    model::{Key, ResourceRef},
    query::Etag,
    quota::{Permit, TIME_SLICE, limit},
    service::{
        Call, Gateway, Mode,
        attachment::{Attachment, ResolvedQuery, Retry},
    },
};

/// Up to this many references are polled or dropped on the stream's own task, and more on a thread.
const MAX_INLINE: usize = 16;

#[derive(Default)]
struct Reference {
    condition: LastCondition,
    /// `None` while it waits for its kind or for a review.
    attached: Option<(Dependency, Attachment)>,
    /// What the client read before it made the reference, until that has been verified.
    read: Option<Box<Etag>>,
    /// When it last fired, in seconds since the call began, which keeps a reference small.
    fired: Option<(u32, Cause)>,
    /// The object whose change that was. Boxed, to keep a reference small.
    fired_by: Option<Box<Key>>,
}

/// One reference, for operators.
pub(crate) struct ReferenceStatus {
    pub key: ReferenceKey,
    /// `None` while it is loading.
    pub condition: Option<Condition>,
    pub lease: Option<Duration>,
    /// How long ago, and why.
    pub fired: Option<(Duration, Cause)>,
    pub fired_by: Option<Key>,
    pub is_behind: bool,
}

pub(in crate::service) struct References {
    call: Arc<Call>,
    table: Table<Reference>,
    permit: Permit,
    inbox: Arc<Inbox>,
    pub(super) outbox: Outbox,
    /// Those without an attachment, unless an attempt for them is under way.
    detached: BTreeSet<Id>,
    retry: Retry,
    logged_at: Option<Instant>,
}

impl References {
    pub(super) fn new(call: Arc<Call>, inbox: Arc<Inbox>) -> Self {
        Self {
            table: Table::new(),
            permit: call.quota.permit(),
            inbox,
            outbox: Outbox::new(call.gateway.metrics.clone()),
            detached: BTreeSet::new(),
            retry: Retry::default(),
            logged_at: None,
            call,
        }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// From the `first` on, by observer: each reference for which `select` returns something, as its
    /// number, that, and its status.
    pub fn status<T>(
        &self,
        first: usize,
        select: impl Fn(&ReferenceKey, Option<&Attachment>) -> Option<T>,
    ) -> impl Iterator<Item = (usize, T, ReferenceStatus)> {
        let (now, age) = (Instant::now(), self.call.opened_at.elapsed().as_secs());
        self.table.sorted().enumerate().skip(first).filter_map(
            move |(number, (key, expires, reference))| {
                let (dependency, attachment) =
                    reference.attached.as_ref().map(|(d, a)| (d, a)).unzip();
                let selected = select(key, attachment)?;
                let informer_condition = || attachment?.informer.cache().lock().condition();
                let ago = |at: u32| Duration::from_secs(age.saturating_sub(at.into()));
                let status = ReferenceStatus {
                    key: key.clone(),
                    condition: reference.condition.get().cloned().or_else(informer_condition),
                    lease: expires.map(|at| at - now),
                    fired: reference.fired.map(|(at, cause)| (ago(at), cause)),
                    fired_by: reference.fired_by.as_deref().cloned(),
                    is_behind: dependency.is_some_and(Dependency::is_behind),
                };
                Some((number, selected, status))
            },
        )
    }

    pub fn awaited_kinds(&self) -> impl Iterator<Item = ResourceRef> {
        self.detached.iter().filter_map(|id| Some(self.table.key(*id)?.query().resource_ref()))
    }

    pub(super) fn apply(&mut self, request: CheckedRequest) {
        let CheckedRequest { mut ack, observer, mode, lease, etag, accepted, removed, .. } =
            request;
        // From here on, each reference is charged for itself.
        drop(request.permit);
        if let Some((key, error)) = request.first_rejection {
            self.log_rejection(&key, &error);
        }
        let listed = accepted.iter().map(|(_, key, _)| key);
        let dropped = match mode {
            Mode::Replace => self.table.all_except(&observer, &listed.collect()),
            Mode::Add | Mode::Remove => {
                removed.iter().filter_map(|key| self.table.find(key)).collect()
            }
        };
        // The old references are dropped last. With `--linger=0`, an informer that both old and new
        // ones use would otherwise stop and start again.
        let _old: Vec<_> = dropped.into_iter().filter_map(|id| self.remove(id)).collect();
        let expires = lease.map(|lease| Instant::now() + lease);
        for (index, key, resolved) in accepted {
            if let Err(error) = self.put(&key, expires, etag, resolved) {
                // A rejected item is absent from the set, even if it was there before.
                if let Some(id) = self.table.find(&key) {
                    self.remove(id);
                }
                self.log_rejection(&key, &error);
                ack.reject(index, String::new(), Some(key.query()), error);
            }
        }
        self.outbox.push(TrackEvent::Ack(self.call.record_rejections(ack)));
    }

    /// Adds a reference, or renews its lease.
    fn put(
        &mut self,
        key: &ReferenceKey,
        expires: Option<Instant>,
        read: Option<Etag>,
        resolved: Option<ResolvedQuery>,
    ) -> Result<(), Error> {
        let Gateway { limits, .. } = &*self.call.gateway;
        let limit = limit!(limits.references_per_stream, "references");
        if self.table.find(key).is_none() {
            (self.table.len() < limit.max)
                .then_some(())
                .ok_or_else(|| limit.exceeded("the stream"))?;
            self.permit.grow(key.weight())?;
        }
        // One that the observer already has keeps its attachment.
        if let Some(id) = self.table.put(key.clone(), expires) {
            self.table.get_mut(id).into_iter().for_each(|(_, new)| new.read = read.map(Box::new));
            let attachment = resolved.map(|query| query.attach(&self.call)).transpose()?;
            self.set_attachment(id, attachment);
        }
        Ok(())
    }

    /// With `None`, the reference starts over from its query.
    fn set_attachment(&mut self, id: Id, attachment: Option<Attachment>) {
        let Some((_, reference)) = self.table.get_mut(id) else { return };
        reference.attached = attachment.map(|attachment| {
            let (cache, selection) =
                (attachment.informer.cache().clone(), attachment.selection.clone());
            (Dependency::new(cache, selection, self.call.owner(self.inbox.clone(), id)), attachment)
        });
        if reference.attached.is_some() {
            self.detached.remove(&id);
            self.inbox.wake(id);
        } else {
            self.detached.insert(id);
            self.retry.merge(Retry::now());
        }
    }

    /// When to call [`References::take_detached`].
    pub(super) fn retry(&self) -> Retry {
        if self.detached.is_empty() { Retry::default() } else { self.retry.clone() }
    }

    pub(super) fn take_detached(&mut self) -> Vec<(Id, ReferenceKey)> {
        self.retry = Retry::default();
        let ids = std::mem::take(&mut self.detached);
        ids.into_iter().filter_map(|id| Some((id, self.table.key(id)?.clone()))).collect()
    }

    pub(super) fn finish_attaching(&mut self, (attempts, retry): Attempts) -> Result<(), Error> {
        self.retry.merge(retry);
        for (id, key, attached) in attempts {
            // The reference may have been removed during the attempt, and its id given to another.
            let current = self.table.get_mut(id);
            if !current.is_some_and(|(now, reference)| *now == key && reference.attached.is_none())
            {
                continue;
            }
            match attached {
                Ok(attachment) => self.set_attachment(id, Some(attachment)),
                Err(error) if error.is_transient() || error.retry_after.is_some() => {
                    self.detached.insert(id);
                    self.report(id, Condition::Pending(error.into()));
                }
                Err(error) => self.fail(id, error)?,
            }
        }
        Ok(())
    }

    /// Has every reference polled, so that each sees what became of its grant.
    pub(super) fn wake_all(&self) {
        self.table.iter().for_each(|(id, _)| self.inbox.wake(id));
    }

    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.table.next_expiry().map(|(at, _)| at)
    }

    /// Whether polling these takes so little time that it needs no worker thread.
    pub(super) fn can_poll_inline(&mut self, ids: &[Id]) -> bool {
        let has_expired = self.next_expiry().is_some_and(|at| at <= Instant::now());
        let mut is_expensive = |id: &Id| {
            let attached = self.table.get_mut(*id).and_then(|(_, it)| it.attached.as_ref());
            attached.is_some_and(|(_, attachment)| attachment.selection.is_expensive())
        };
        ids.len() <= MAX_INLINE && !has_expired && !ids.iter().any(&mut is_expensive)
    }

    /// Expires leases and polls references, until a message is full or the time slice is over.
    pub(super) fn poll_some(&mut self, ids: &mut Vec<Id>, merge: bool) -> Result<(), Error> {
        let deadline = Instant::now() + TIME_SLICE;
        while !self.outbox.is_full() && Instant::now() < deadline {
            if !self.expire_one() {
                let Some(id) = ids.pop() else { break };
                self.poll(id, merge)?;
            }
        }
        Ok(())
    }

    /// Removes one reference whose lease has run out. Returns whether there was one.
    fn expire_one(&mut self) -> bool {
        let expired = self.table.next_expiry().filter(|(at, _)| *at <= Instant::now());
        let Some((_, id)) = expired else { return false };
        // Changes from before the expiry still fire. An error here concerns the whole stream, so
        // polling any other reference reports it too.
        self.poll(id, true).ok();
        if let Some((key, _)) = self.remove(id) {
            self.call.gateway.metrics.expiries.inc();
            self.outbox.push(TrackEvent::Expired(key));
        }
        true
    }

    /// Turns what happened to a reference into events. With `merge`, only the newest change counts.
    fn poll(&mut self, id: Id, merge: bool) -> Result<(), Error> {
        let Some((key, reference)) = self.table.get_mut(id) else { return Ok(()) };
        let Some((dependency, attachment)) = &mut reference.attached else { return Ok(()) };
        match attachment.grant_status() {
            GrantStatus::Allowed => {}
            GrantStatus::Suspended(None) => return Ok(()),
            GrantStatus::Suspended(Some(error)) => {
                self.report(id, Condition::Stale(error));
                return Ok(());
            }
            GrantStatus::Revoked(_) => {
                self.set_attachment(id, None);
                return Ok(());
            }
        }
        match dependency.poll(merge, &mut reference.read) {
            Ok(Update { condition, signals, is_unchanged, position }) => {
                if let Some(changed) = condition.and_then(|now| reference.condition.update(now)) {
                    self.outbox.push(TrackEvent::Condition(key.clone(), changed, position.clone()));
                }
                // Any other condition has told the client the version already.
                if is_unchanged && reference.condition.get().is_none() {
                    self.outbox.push(TrackEvent::Unchanged(key.clone(), position.clone()));
                }
                for signal in signals {
                    reference.fired_by = match &signal {
                        Signal::Changed(event, _) => {
                            event.object().map(|it| it.key().clone().into())
                        }
                        Signal::CatchUp => None,
                    };
                    let (change, seq) = change(signal, attachment);
                    reference.fired =
                        Some((self.call.opened_at.elapsed().as_secs() as u32, change.cause));
                    self.outbox.trigger(key, change, seq, &position);
                }
                for it in reference.condition.filter_failure_if_live(&attachment.selection) {
                    self.outbox.push(TrackEvent::Condition(key.clone(), it, Default::default()));
                }
            }
            Err(why) => match attachment.reattach(why, &self.call) {
                Ok(next) => self.set_attachment(id, next),
                Err(error) => self.fail(id, error)?,
            },
        }
        Ok(())
    }

    /// Ends the reference, or the stream if the client should reconnect and send it again.
    fn fail(&mut self, id: Id, error: Error) -> Result<(), Error> {
        if error.ends_stream() || error.is_transient() {
            return Err(error);
        }
        self.call.gateway.metrics.refusals(error.reason).inc();
        self.report(id, Condition::Failed(error.clone().into()));
        if let Some((key, _)) = self.remove(id) {
            self.log_rejection(&key, &error);
        }
        Ok(())
    }

    /// `status` does not show a rejected reference, so it is logged, at most once a second.
    fn log_rejection(&mut self, ReferenceKey { observer, .. }: &ReferenceKey, error: &Error) {
        if self.logged_at.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            self.logged_at = Some(Instant::now());
            let observer = format!("{:.1024}/{:.1024}", observer.namespace, observer.name);
            let reason = error.reason.as_str();
            tracing::info!(observer, reason, error = error.message, "refused a reference");
        }
    }

    fn report(&mut self, id: Id, condition: Condition) {
        if let Some((key, reference)) = self.table.get_mut(id)
            && let Some(changed) = reference.condition.update(condition)
        {
            self.outbox.push(TrackEvent::Condition(key.clone(), changed, Default::default()));
        }
    }

    fn remove(&mut self, id: Id) -> Option<(ReferenceKey, Reference)> {
        self.detached.remove(&id);
        self.table.remove(id).inspect(|(key, _)| self.permit.shrink(key.weight()))
    }
}

impl Drop for References {
    fn drop(&mut self) {
        // Each reference has to leave its cache's index, and there may be a great many.
        if let Some(runtime) = Handle::try_current().ok().filter(|_| self.table.len() > MAX_INLINE)
        {
            let table = std::mem::replace(&mut self.table, Table::new());
            let permit = std::mem::replace(&mut self.permit, self.call.quota.permit());
            runtime.spawn_blocking(move || drop((table, permit)));
        }
    }
}

fn change(signal: Signal, attachment: &Attachment) -> (ObjectChange, Option<Seq>) {
    let Attachment { informer, selection, .. } = attachment;
    let (cause, object, seq) = match &signal {
        Signal::CatchUp => (Cause::CatchUp, None, None),
        Signal::Changed(Event::Added(object), seq) => (Cause::Added, Some(object), *seq),
        Signal::Changed(Event::Modified(object), seq) => (Cause::Modified, Some(object), *seq),
        Signal::Changed(event, seq) => (Cause::Deleted, event.object(), *seq),
    };
    let namespace = object.map_or(&*selection.namespace, |object| object.namespace()).into();
    let name = object.map_or(&*selection.name, |object| object.name()).into();
    (ObjectChange { cause, resource: informer.resource().clone(), namespace, name }, seq)
}
