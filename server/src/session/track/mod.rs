//! Track: many small references on one stream, in the same informers and index as watches.
//!
//! A reference has no task and no queue. A change marks it in the [`Inbox`], and it is looked at
//! only when the client is taking events, which is what merges the triggers of a slow one.

mod inbox;
mod outbox;
mod request;
mod table;
mod waiting;

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::{BoxFuture, OptionFuture},
    stream::{self, BoxStream},
};
use inbox::Inbox;
use outbox::{Outbox, Subject};
use request::{Item, Request};
use table::{Id, Key, Table};
use tokio::time::{Instant, sleep_until};
use waiting::Waiting;
use watchgate_proto::v1::{self as pb, track_event::Event as Case};

use super::{
    Admission, Gateway, HEARTBEAT,
    ack::{AckBuilder, Mode},
    informer_aborted,
};
use crate::{
    cache::{Condition, Dependency, Detach, News, Signal, Told, Version, Wake},
    error::{Error, Reason},
    upstream::{Answer, Handle},
};

/// A client that takes this long over a message is slow.
const SLOW_AFTER: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Reference {
    told: Told,
    attachment: Option<(Dependency, Handle)>,
}

type Readmitted = (Answer, Vec<(Id, Key, Result<Admission, Error>)>);

struct Tracker {
    gateway: Arc<Gateway>,
    requests: BoxStream<'static, Result<Request, Error>>,
    references: Table<Reference>,
    waiting: Waiting,
    readmitting: Option<BoxFuture<'static, Readmitted>>,
    inbox: Arc<Inbox>,
    /// Taken from the inbox, and not looked at yet.
    woken: Vec<Id>,
    outbox: Outbox,
    last_sent: Instant,
    /// The client was slow, and has not caught up since.
    merging: bool,
}

pub(crate) fn track(
    gateway: Arc<Gateway>,
    requests: impl Stream<Item = Result<pb::TrackRequest, Error>> + Send + 'static,
) -> impl Stream<Item = Result<pb::TrackResponse, Error>> + Send {
    let checker = gateway.clone();
    let tracker = Tracker {
        gateway,
        requests: requests
            .and_then(move |request| request::check(checker.clone(), request))
            .fuse()
            .boxed(),
        references: Table::new(),
        waiting: Waiting::default(),
        readmitting: None,
        inbox: Arc::default(),
        woken: Vec::new(),
        outbox: Outbox::default(),
        last_sent: Instant::now(),
        merging: false,
    };
    stream::try_unfold(Box::new(tracker), |mut tracker| async move {
        tracker.merging |= tracker.last_sent.elapsed() >= SLOW_AFTER;
        let response = tracker.next().await?;
        tracker.last_sent = Instant::now();
        Ok(Some((response, tracker)))
    })
}

impl Tracker {
    async fn next(&mut self) -> Result<pb::TrackResponse, Error> {
        loop {
            // Each source gets a turn before every message, so that none starves another.
            while !self.outbox.is_full() && self.take_input().now_or_never().transpose()?.is_some()
            {
            }
            self.expire_leases();
            self.look_at_woken().await?;
            if let Some(response) = self.outbox.take() {
                return Ok(response);
            }
            let (inbox, heartbeat) = (self.inbox.clone(), self.last_sent + HEARTBEAT);
            let expiry = self.references.next_expiry().map_or(heartbeat, |(at, _)| at);
            tokio::select! {
                taken = self.take_input() => taken?,
                () = inbox.arrival() => {}
                () = sleep_until(expiry.min(heartbeat)) => if heartbeat <= expiry {
                    return Ok(pb::TrackResponse::default());
                },
            }
        }
    }

    /// Applies one request, or one step for the references that wait. Cancel-safe.
    async fn take_input(&mut self) -> Result<(), Error> {
        if self.readmitting.is_none() && !self.waiting.untried.is_empty() {
            let ids = std::mem::take(&mut self.waiting.untried).into_iter();
            let keys = ids.filter_map(|id| Some((id, self.references.get_mut(id)?.0.clone())));
            self.readmitting = Some(request::readmit(self.gateway.clone(), keys.collect()).boxed());
        }
        tokio::select! {
            Some(request) = self.requests.next() => self.apply(request?),
            Some(results) = OptionFuture::from(self.readmitting.as_mut()) => self.place(results),
            () = self.waiting.until_due(&self.gateway.discovery) => {}
        }
        Ok(())
    }

    fn apply(&mut self, Request { id, observer, mode, lease, items }: Request) {
        let listed = items.iter().map(|item| &item.key);
        let dropped = match mode {
            Mode::Replace => self.references.all_except(&observer, &listed.collect()),
            Mode::Remove => listed.filter_map(|key| self.references.find(key)).collect(),
            Mode::Add => Vec::new(),
        };
        // Until the new references hold them, an informer without `--linger` could stop.
        let _informers: Vec<_> = dropped.into_iter().filter_map(|id| self.remove(id)).collect();

        let (mut ack, expires) = (AckBuilder::new(id), lease.map(|lease| Instant::now() + lease));
        for (index, Item { key, admitted }) in
            items.into_iter().enumerate().filter(|_| mode != Mode::Remove)
        {
            match admitted {
                Ok(admission) => {
                    match (self.references.put(key, expires, Reference::default), admission) {
                        (Some(id), Some(admission)) => self.attach(id, admission, false),
                        (Some(id), None) => drop(self.waiting.untried.insert(id)),
                        (None, _) => {}
                    }
                }
                Err(error) => {
                    self.references.find(&key).and_then(|id| self.remove(id));
                    ack.reject(index, String::new(), Some(key.parts().1), error);
                }
            }
        }
        self.outbox.push(Case::Ack(ack.finish()));
    }

    fn place(&mut self, (answer, results): Readmitted) {
        self.readmitting = None;
        for (id, key, result) in results {
            // It may have been removed meanwhile, and its id reused.
            if !self
                .references
                .get_mut(id)
                .is_some_and(|(now, held)| *now == key && held.attachment.is_none())
            {
                continue;
            }
            match result {
                Ok(admission) => self.attach(id, admission, false),
                Err(error) if error.is_worth_waiting_out() => {
                    self.waiting.postpone(id, &answer, error.reason != Reason::UnknownKind);
                    self.report(id, Condition::Pending(error.into()), &Version::default());
                }
                Err(error) => self.fail(id, error),
            }
        }
    }

    fn attach(&mut self, id: Id, Admission { resource, selection }: Admission, refused: bool) {
        self.waiting.forget(id);
        if let Some((_, reference)) = self.references.get_mut(id) {
            let informer = self.gateway.informers.acquire(&resource, &selection.namespace, refused);
            let dependency =
                Dependency::new(informer.cache().clone(), selection, self.inbox.clone(), id);
            reference.attachment = Some((dependency, informer));
            self.inbox.wake(id);
        }
    }

    fn expire_leases(&mut self) {
        let now = Instant::now();
        while let Some((_, id)) = self.references.next_expiry().filter(|(at, _)| *at <= now) {
            // What fired while the lease ran is still owed. A failure here recurs for the others.
            self.look_at(id).ok();
            if let Some((key, _)) = self.remove(id) {
                self.outbox.expired(&key);
            }
            if self.outbox.is_full() {
                break;
            }
        }
    }

    async fn look_at_woken(&mut self) -> Result<(), Error> {
        loop {
            if self.woken.is_empty() {
                self.woken = self.inbox.take();
            }
            let Some(id) = self.woken.pop() else {
                self.merging = false;
                return Ok(());
            };
            self.look_at(id)?;
            if self.outbox.is_full() {
                return Ok(());
            }
            tokio::task::consume_budget().await;
        }
    }

    fn look_at(&mut self, id: Id) -> Result<(), Error> {
        let Some((key, Reference { told, attachment: Some((dependency, informer)) })) =
            self.references.get_mut(id)
        else {
            return Ok(());
        };
        let News { condition, signals, position, detach } = dependency.look(self.merging);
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
            subject
                .into_iter()
                .for_each(|subject| self.outbox.trigger(key, subject, seq, &position));
        }
        match detach {
            None => {}
            Some(Detach::Refused(error)) => match dependency.selection() {
                selection if informer.is_cluster_wide() && !selection.namespace.is_empty() => {
                    let admission = Admission { resource: resource.clone(), selection };
                    self.attach(id, admission, true);
                }
                _ => self.fail(id, Arc::unwrap_or_clone(error)),
            },
            Some(Detach::Unserved) => {
                self.references.get_mut(id).map(|(_, reference)| reference.attachment.take());
                self.waiting.untried.insert(id);
            }
            Some(_) => return Err(informer_aborted()),
        }
        Ok(())
    }

    fn fail(&mut self, id: Id, error: Error) {
        self.report(id, Condition::Failed(error.into()), &Version::default());
        self.remove(id);
    }

    fn report(&mut self, id: Id, condition: Condition, position: &Version) {
        if let Some((key, reference)) = self.references.get_mut(id)
            && let Some(news) = reference.told.update(condition)
        {
            self.outbox.condition(key, &news, position);
        }
    }

    fn remove(&mut self, id: Id) -> Option<(Key, Reference)> {
        self.waiting.forget(id);
        self.references.remove(id)
    }
}
