//! One stream's references, and what requests, changes and time do to them. It never waits.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use watchgate_proto::v1::{self as pb, track_event::Event as Case};

use super::{
    inbox::Inbox,
    outbox::{Outbox, Subject},
    request::{Attached, Item, Readmitted, Rechecked, Request},
    table::{Id, Key, Table},
    waiting::Waiting,
};
use crate::{
    Limits,
    auth::{self, Grant},
    cache::{Condition, Dependency, Detach, News, Signal, Told, Version, Wake},
    error::{Error, Reason},
    kinds::Spelling,
    limits::{self, Allowance, Held},
    session::{
        Admission, Gateway,
        ack::{AckBuilder, Mode},
        informer_aborted,
    },
    upstream::Handle,
};

#[derive(Default)]
struct Reference {
    told: Told,
    attachment: Option<(Dependency, Handle)>,
    /// Past this, nothing fires until the caller's right is confirmed.
    allowed_until: Option<Instant>,
    /// In seconds since the stream began, to keep a reference small.
    fired: Option<(u32, pb::TriggerCause)>,
}

/// One reference, for operators.
pub(crate) struct ReferenceStatus<'a> {
    pub key: &'a Key,
    pub attachment: Option<&'a (Dependency, Handle)>,
    pub trouble: Option<&'a Condition>,
    pub lease: Option<Duration>,
    /// How long ago, and why.
    pub fired: Option<(Duration, pb::TriggerCause)>,
}

pub(crate) struct References {
    began: Instant,
    logged_at: Option<Instant>,
    gateway: Arc<Gateway>,
    table: Table<Reference>,
    held: Held,
    inbox: Arc<Inbox>,
    pub(super) waiting: Waiting,
    pub(super) outbox: Outbox,
    /// When the first of the grants is due.
    pub recheck_at: Option<Instant>,
    /// Set after work that may have taken long.
    pub should_yield: bool,
}

impl References {
    pub(super) fn new(gateway: Arc<Gateway>, held: Held, inbox: Arc<Inbox>) -> Self {
        let outbox = Outbox::new(gateway.metrics.clone());
        Self {
            began: Instant::now(),
            logged_at: None,
            gateway,
            table: Table::new(),
            held,
            inbox,
            waiting: Waiting::default(),
            outbox,
            recheck_at: None,
            should_yield: false,
        }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// In the order of their observers.
    pub fn status(&self) -> impl Iterator<Item = ReferenceStatus<'_>> {
        let (now, age) = (Instant::now(), self.began.elapsed().as_secs());
        self.table.sorted().map(move |(key, expires, reference)| ReferenceStatus {
            key,
            attachment: reference.attachment.as_ref(),
            trouble: reference.told.trouble(),
            lease: expires.map(|at| at - now),
            fired: reference
                .fired
                .map(|(at, cause)| (Duration::from_secs(age.saturating_sub(at.into())), cause)),
        })
    }

    pub fn waiting_kinds(&self) -> impl Iterator<Item = Spelling> {
        self.waiting.all().filter_map(|id| Some(Spelling::of(&self.table.key(id)?.parts().1)))
    }

    pub(super) fn apply(&mut self, Request { id, observer, mode, lease, items }: Request) {
        let listed = items.iter().map(|item| &item.key);
        let dropped = match mode {
            Mode::Replace => self.table.all_except(&observer, &listed.collect()),
            Mode::Remove => listed.filter_map(|key| self.table.find(key)).collect(),
            Mode::Add => Vec::new(),
        };
        // Until the new references hold them, an informer without `--linger` could stop.
        let _informers: Vec<_> = dropped.into_iter().filter_map(|id| self.remove(id)).collect();
        let (mut ack, expires) = (AckBuilder::new(id), lease.map(|lease| Instant::now() + lease));
        for (index, Item { key, admitted }) in
            items.into_iter().enumerate().filter(|_| mode != Mode::Remove)
        {
            if let Err(error) = admitted.and_then(|admission| self.put(&key, expires, admission)) {
                self.table.find(&key).and_then(|id| self.remove(id));
                self.log_refusal(&key, &error);
                ack.reject(index, String::new(), Some(key.parts().1), error);
            }
        }
        self.outbox.push(Case::Ack(ack.finish(&self.gateway.metrics)));
    }

    fn put(
        &mut self,
        key: &Key,
        expires: Option<Instant>,
        admission: Option<Admission>,
    ) -> Result<(), Error> {
        let Limits { references_per_stream: most, bytes_per_caller, .. } = *self.gateway.limits;
        if self.table.find(key).is_none() {
            if self.table.len() >= most {
                return Err(limits::exceeded(
                    "the stream",
                    most,
                    "references",
                    "--max-references-per-stream",
                ));
            }
            if self.held.resize(self.held.bytes() + key.weight()) > bytes_per_caller {
                return Err(limits::exceeded(
                    "the caller",
                    bytes_per_caller,
                    "bytes",
                    Allowance::FLAG,
                ));
            }
        }
        match (self.table.put(key.clone(), expires, Reference::default), admission) {
            (Some(id), Some(admission)) => return self.attach(id, admission, false),
            (Some(id), None) => drop(self.waiting.untried.insert(id)),
            (None, _) => {}
        }
        Ok(())
    }

    pub(super) fn take_untried(&mut self) -> Option<Vec<(Id, Key)>> {
        let ids = std::mem::take(&mut self.waiting.untried);
        let keyed = |id| Some((id, self.table.key(id)?.clone()));
        (!ids.is_empty()).then(|| ids.into_iter().filter_map(keyed).collect())
    }

    pub(super) fn place(&mut self, (answer, results): Readmitted) -> Result<(), Error> {
        for (id, key, result) in results {
            // It may have been removed meanwhile, and its id reused.
            if !self
                .table
                .get_mut(id)
                .is_some_and(|(now, held)| *now == key && held.attachment.is_none())
            {
                continue;
            }
            match result.and_then(|admission| self.attach(id, admission, false)) {
                Ok(()) => {}
                Err(error) if error.is_worth_waiting_out() => {
                    self.waiting.postpone(id, &answer, error.reason != Reason::UnknownKind);
                    self.report(id, Condition::Pending(error.into()));
                }
                Err(error) => self.fail(id, error)?,
            }
        }
        Ok(())
    }

    fn attach(
        &mut self,
        id: Id,
        Admission { resource, selection, grant }: Admission,
        refused: bool,
    ) -> Result<(), Error> {
        self.waiting.forget(id);
        if let Some((_, reference)) = self.table.get_mut(id) {
            let informer =
                self.gateway.informers.acquire(&resource, &selection.namespace, refused)?;
            let dependency =
                Dependency::new(informer.cache().clone(), selection, self.inbox.clone(), id);
            reference.attachment = Some((dependency, informer));
            self.allow(id, grant);
            self.inbox.wake(id);
        }
        Ok(())
    }

    fn allow(&mut self, id: Id, grant: Option<Grant>) {
        let Some((grant, (_, reference))) = grant.zip(self.table.get_mut(id)) else { return };
        if reference.allowed_until.replace(grant.until).is_some_and(|old| old <= Instant::now()) {
            self.inbox.wake(id);
        }
        self.recheck_by(grant.renew_at);
    }

    fn recheck_by(&mut self, time: Instant) {
        self.recheck_at = Some(self.recheck_at.map_or(time, |earlier| earlier.min(time)));
    }

    pub(super) fn begin_recheck(&mut self) -> Vec<Attached> {
        self.recheck_at = None;
        let attached = self.table.iter().filter_map(|(id, _, reference)| {
            let (dependency, informer) = reference.attachment.as_ref()?;
            Some(Attached {
                id,
                resource: informer.resource().clone(),
                selection: dependency.selection(),
            })
        });
        attached.collect()
    }

    pub(super) fn renew_grants(&mut self, results: Rechecked) -> Result<(), Error> {
        for (Attached { id, selection, .. }, result) in results {
            // It may have been replaced meanwhile, by one that has a selection of its own.
            let is_same = |(dependency, _): &(Dependency, _)| {
                Arc::ptr_eq(&dependency.selection(), &selection)
            };
            let held = self
                .table
                .get_mut(id)
                .filter(|(_, held)| held.attachment.as_ref().is_some_and(is_same));
            let Some((_, reference)) = held else { continue };
            match result {
                Ok(grant) => self.allow(id, grant),
                Err(error) if error.is_worth_waiting_out() => {
                    reference.allowed_until = Some(Instant::now());
                    self.recheck_by(Instant::now() + auth::RETRY);
                    self.report(id, Condition::Stale(error.into()));
                }
                Err(error) => self.fail(id, error)?,
            }
        }
        Ok(())
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.table.next_expiry().map(|(at, _)| at)
    }

    pub fn expire_leases(&mut self) {
        let now = Instant::now();
        while let Some((_, id)) = self.table.next_expiry().filter(|(at, _)| *at <= now) {
            // What fired while the lease ran is still owed. A failure here recurs for the others.
            self.look_at(id, true).ok();
            if let Some((key, _)) = self.remove(id) {
                self.outbox.expired(&key);
            }
            if self.outbox.is_full() || self.should_yield {
                break;
            }
        }
    }

    /// Turns what happened to a reference into events. With `merge`, only the newest change counts.
    pub fn look_at(&mut self, id: Id, merge: bool) -> Result<(), Error> {
        let Some((
            key,
            Reference { told, attachment: Some((dependency, informer)), allowed_until, fired },
        )) = self.table.get_mut(id)
        else {
            return Ok(());
        };
        if allowed_until.is_some_and(|until| until <= Instant::now()) {
            return Ok(());
        }
        let News { was_costly, condition, signals, position, detach } = dependency.look(merge);
        self.should_yield |= was_costly;
        if let Some(condition) = condition.and_then(|condition| told.update(condition)) {
            self.outbox.condition(key, &condition, &position);
        }
        let resource = informer.resource();
        for signal in signals {
            let (subject, seq) = match signal {
                Signal::Changed(event, seq) => (Subject::of_change(&event, resource), seq),
                Signal::CatchUp => {
                    let (cause, selection) = (pb::TriggerCause::CatchUp, dependency.selection());
                    (
                        Some(Subject::new(cause, resource, &selection.namespace, &selection.name)),
                        None,
                    )
                }
            };
            if let Some(subject) = subject {
                *fired = Some((self.began.elapsed().as_secs() as u32, subject.cause));
                self.outbox.trigger(key, subject, seq, &position);
            }
        }
        match detach {
            None => Ok(()),
            Some(Detach::Refused(error)) => match dependency.selection() {
                selection if informer.is_cluster_wide() && !selection.namespace.is_empty() => {
                    let admission =
                        Admission { resource: resource.clone(), selection, grant: None };
                    self.attach(id, admission, true).or_else(|error| self.fail(id, error))
                }
                _ => self.fail(id, Arc::unwrap_or_clone(error)),
            },
            Some(Detach::Unserved) => {
                self.table.get_mut(id).map(|(_, reference)| reference.attachment.take());
                self.waiting.untried.insert(id);
                Ok(())
            }
            Some(_) => Err(informer_aborted()),
        }
    }

    fn fail(&mut self, id: Id, error: Error) -> Result<(), Error> {
        if error.ends_stream() {
            return Err(error);
        }
        self.gateway.metrics.count_refusal(error.reason);
        self.report(id, Condition::Failed(error.clone().into()));
        if let Some((key, _)) = self.remove(id) {
            self.log_refusal(&key, &error);
        }
        Ok(())
    }

    /// A refused reference leaves no other trace. A stream logs one a second at most.
    fn log_refusal(&mut self, key: &Key, error: &Error) {
        if self.logged_at.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            self.logged_at = Some(Instant::now());
            let pb::Observer { namespace, name, .. } = key.parts().0;
            let (observer, reason) = (format!("{namespace}/{name}"), error.reason.as_str());
            tracing::info!(observer, reason, error = error.message, "refused a reference");
        }
    }

    fn report(&mut self, id: Id, condition: Condition) {
        if let Some((key, reference)) = self.table.get_mut(id)
            && let Some(news) = reference.told.update(condition)
        {
            self.outbox.condition(key, &news, &Version::default());
        }
    }

    fn remove(&mut self, id: Id) -> Option<(Key, Reference)> {
        self.waiting.forget(id);
        self.table.remove(id).inspect(|(key, _)| {
            self.held.resize(self.held.bytes() - key.weight());
        })
    }
}
