//! A registrar's acknowledged entries, and their unread events.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use watchgate_proto::v1::{
    self as pb, event::Event as Case, replace_watches_response::Response as Reply,
};

use crate::{
    Error, Event, Object, Query,
    bidi::{Acknowledged, Backlog, Handler, InFlight},
    decode::Decoder,
    mirror::{Change, Mirror},
    transport::Stub,
    watch::BUFFER,
};

const MAX_UNREAD: usize = 1 << 16;

#[derive(Default)]
struct Entry {
    query: pb::Query,
    cursor: String,
    mirror: Mirror,
    decoder: Decoder,
    /// A request that removes it was sent and has released its lock, so `if_watching` must say no.
    leaving: bool,
}

pub(super) struct Entries<K> {
    registrar: String,
    entries: BTreeMap<String, Entry>,
    /// Entries that were being added when the connection was lost, kept to report their condition.
    unanswered: HashMap<String, Entry>,
    events: VecDeque<(String, Event<K>)>,
    retries_refusals: bool,
    /// The entries that were refused and have not synced since.
    refused: BTreeMap<String, Error>,
}

impl<K: Object> Entries<K> {
    pub fn new(registrar: &str, retries_refusals: bool) -> Self {
        Self {
            registrar: registrar.into(),
            entries: BTreeMap::new(),
            unanswered: HashMap::new(),
            events: VecDeque::new(),
            retries_refusals,
            refused: BTreeMap::new(),
        }
    }

    pub fn contains(&self, id: &str) -> bool {
        self.entries.get(id).is_some_and(|entry| !entry.leaving)
    }

    /// Whether an entry with this error stays, to be retried.
    pub fn retries(&self, error: &Error) -> bool {
        self.retries_refusals && error.is_refusal()
    }

    pub fn queries(&self) -> BTreeMap<String, Query> {
        self.entries.iter().map(|(id, entry)| (id.clone(), entry.query.clone().into())).collect()
    }

    fn apply(
        &mut self,
        Acknowledged { request, rejections, restoring }: Acknowledged<pb::ReplaceWatchesRequest>,
    ) {
        let (mode, mut rejections) = (request.mode(), HashMap::<_, _>::from_iter(rejections));
        let mut listed = HashSet::new();
        let mut removed = HashSet::new();
        for (index, pb::NamedWatch { id, query, .. }) in request.watches.into_iter().enumerate() {
            if !listed.insert(id.clone()) {
                continue;
            }
            let begun = self.unanswered.remove(&id).unwrap_or_default();
            match rejections.remove(&index) {
                Some(error) if restoring => self.fail(id, error),
                Some(error) if !self.retries(&error) => drop(removed.insert(id)),
                _ if mode == pb::Mode::Remove => drop(removed.insert(id)),
                refusal => {
                    let entry = self.entries.entry(id.clone()).or_insert(begun);
                    let query = query.unwrap_or_default();
                    if entry.query != query {
                        (entry.query, entry.cursor) = (query, String::new());
                        entry.mirror.expect(&entry.query);
                    }
                    if let Some(error) = refusal {
                        self.fail(id, error);
                    }
                }
            }
        }
        let stays = |id: &String| {
            !removed.contains(id) && (mode != pb::Mode::Replace || listed.contains(id))
        };
        // A reconnect adds each entry by a request of its own, so adding must not visit the others.
        match mode {
            pb::Mode::Replace => self.entries.retain(|id, _| stays(id)),
            _ => removed.iter().for_each(|id| drop(self.entries.remove(id))),
        }
        if mode == pb::Mode::Replace || !removed.is_empty() {
            self.events.retain(|(id, _)| stays(id));
            self.refused.retain(|id, _| stays(id));
        }
    }

    fn take_batch(&mut self, pb::Batch { id, events, cursor }: pb::Batch) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let (mut changes, mut failure) = (Vec::new(), None);
        for event in events {
            match event.event {
                Some(Case::Condition(condition)) if condition.state() == pb::State::Failed => {
                    failure = Some(Error::named(&condition.reason, condition.message));
                }
                Some(Case::Synced(_)) => {
                    self.refused.remove(&id);
                    entry.mirror.apply(event, &mut changes);
                }
                _ => entry.mirror.apply(event, &mut changes),
            }
        }
        entry.cursor = cursor;
        self.events.extend(entry.decode(&id, changes));
        if let Some(error) = failure {
            self.fail(id, error);
        }
    }

    fn fail(&mut self, id: String, error: Error) {
        if !self.retries(&error) {
            self.entries.remove(&id);
            self.refused.remove(&id);
            self.events.push_back((id, Event::Error(error)));
        } else if let Some(entry) = self.entries.get_mut(&id) {
            self.events.extend(entry.disconnect(&id, &error));
            self.refused.insert(id.clone(), error.about(format_args!("entry {id:?}")));
        }
    }
}

impl Entry {
    /// The request that resumes it from its cursor.
    fn resume(&mut self, registrar: &str, id: &str) -> pb::ReplaceWatchesRequest {
        pb::ReplaceWatchesRequest {
            request_id: 0,
            registrar: registrar.into(),
            mode: pb::Mode::Add.into(),
            watches: vec![pb::NamedWatch {
                id: id.into(),
                query: Some(self.query.clone()),
                cursor: self.cursor.clone(),
                held: self.mirror.fingerprints(),
            }],
        }
    }

    fn disconnect<K: Object>(&mut self, id: &str, error: &Error) -> Vec<(String, Event<K>)> {
        let mut changes = Vec::new();
        self.mirror.disconnect(error, &mut changes);
        self.decode(id, changes).collect()
    }

    fn decode<K: Object>(
        &mut self,
        id: &str,
        changes: Vec<Change>,
    ) -> impl Iterator<Item = (String, Event<K>)> {
        changes
            .into_iter()
            .filter_map(move |change| Some((id.to_owned(), self.decoder.decode(change)?)))
    }
}

impl<K: Object> Handler for Entries<K> {
    type Request = pb::ReplaceWatchesRequest;
    type Response = pb::ReplaceWatchesResponse;
    type Event = (String, Event<K>);

    async fn call(
        mut stub: Stub,
        request: Request<ReceiverStream<Self::Request>>,
    ) -> Result<Response<Streaming<Self::Response>>, Status> {
        stub.replace_watches(request).await
    }

    fn restore(&mut self) -> Vec<Self::Request> {
        self.entries.iter_mut().map(|(id, entry)| entry.resume(&self.registrar, id)).collect()
    }

    fn drop_held(&mut self) -> bool {
        self.entries.values_mut().fold(false, |dropped, entry| entry.mirror.drop_held() | dropped)
    }

    fn receive(&mut self, response: Self::Response, in_flight: &mut InFlight<Self::Request>) {
        match response.response {
            Some(Reply::Ack(ack)) => {
                in_flight.acknowledge(ack).into_iter().for_each(|done| self.apply(done))
            }
            Some(Reply::Batch(batch)) => self.take_batch(batch),
            None => {}
        }
    }

    fn disconnected<'a>(
        &mut self,
        error: &Error,
        unanswered: impl Iterator<Item = &'a Self::Request>,
    ) {
        // An entry that is still being added is pending too.
        let adding = unanswered
            .filter(|request| request.mode() != pb::Mode::Remove)
            .flat_map(|request| &request.watches);
        for pb::NamedWatch { id, .. } in
            adding.filter(|watch| !self.entries.contains_key(&watch.id))
        {
            let entry = self.unanswered.entry(id.clone()).or_default();
            self.events.extend(entry.disconnect(id, error));
        }
        for (id, entry) in &mut self.entries {
            self.events.extend(entry.disconnect(id, error));
        }
    }

    fn abandoned(&mut self, request: &Self::Request) {
        let listed: HashSet<_> = request.watches.iter().map(|watch| &watch.id).collect();
        for (id, entry) in &mut self.entries {
            entry.leaving |= request.mode()
                == if listed.contains(id) { pb::Mode::Remove } else { pb::Mode::Replace };
        }
    }

    fn failed(&mut self, error: &Error) {
        let ids = std::mem::take(&mut self.entries).into_keys();
        self.events.extend(ids.map(|id| (id, Event::Error(error.clone()))));
    }

    fn next_event(&mut self) -> Option<Self::Event> {
        self.events.pop_front()
    }

    fn backlog(&self) -> Backlog {
        match self.events.len() {
            ..BUFFER => Backlog::Short,
            BUFFER..MAX_UNREAD => Backlog::Long,
            _ => Backlog::Full,
        }
    }

    fn retries_refusals(&self) -> bool {
        self.retries_refusals
    }

    fn refusal(&self) -> Option<&Error> {
        self.refused.values().next()
    }

    fn retry_refused(&mut self) -> Vec<Self::Request> {
        let resume = |id: &String| Some(self.entries.get_mut(id)?.resume(&self.registrar, id));
        self.refused.keys().filter_map(resume).collect()
    }

    fn health(&self) -> Result<(), Error> {
        self.entries.iter().try_for_each(|(id, entry)| {
            entry.mirror.health().map_err(|error| error.about(format_args!("entry {id:?}")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RawObject;

    /// Visiting every entry for each acknowledgement would take minutes.
    #[test]
    fn a_large_set_is_restored_one_entry_at_a_time() {
        let mut entries = Entries::<RawObject>::new("r", false);
        entries.entries.extend((0..50_000).map(|id| (id.to_string(), Entry::default())));
        entries.events.extend((0..50_000).map(|id| (id.to_string(), Event::Synced)));
        for request in entries.restore() {
            entries.apply(Acknowledged { request, rejections: Vec::new(), restoring: true });
        }
        assert_eq!((entries.entries.len(), entries.events.len()), (50_000, 50_000));
    }
}
