//! Which objects a wait still needs, given the events of its queries. It does no I/O.
//!
//! As in kubectl, objects take turns: the first that has not met the goals is judged, and once it
//! meets them it is reported and not judged again.

use std::collections::BTreeMap;

use serde_json::Value;
use watchgate_client::{DeletionCause, Event, Query, RawObject, State};

use super::goal::Goal;
use crate::{
    output::Summary,
    targets::{place, spans_namespaces},
};

const MAX_LISTED: usize = 10;

/// The index of a query, a namespace and a name.
pub type Key = (usize, String, String);

pub struct Awaited {
    goals: Vec<Goal>,
    sources: Vec<Source>,
    pending: BTreeMap<Key, Pending>,
    /// The UID of each object that has met the goals.
    met: BTreeMap<Key, String>,
    /// How many objects were deleted and have not been replaced.
    vacancies: usize,
}

/// A query, and the state of its watch.
struct Source {
    query: Query,
    synced: bool,
    /// Why the watch does not follow the cluster.
    error: Option<String>,
    /// Whether it has ever been current.
    started: bool,
}

impl Source {
    fn is_current(&self) -> bool {
        self.synced && self.error.is_none()
    }

    fn is_by_name(&self) -> bool {
        !self.query.as_proto().name.is_empty()
    }

    fn name(&self) -> String {
        let asked = self.query.as_proto();
        [&*asked.resource, &asked.name][..1 + usize::from(self.is_by_name())].join("/")
    }
}

struct Pending {
    name: String,
    uid: String,
    status: Status,
}

#[derive(PartialEq)]
enum Status {
    Met,
    Unmet(String),
    /// It left its query's watch, but may still exist.
    Unselected,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Unmet,
    Met,
    /// The objects that are left meet the goals, but a controller may be about to replace one.
    MetUnlessReplaced,
}

impl Awaited {
    pub fn new(goals: Vec<Goal>, queries: Vec<Query>) -> Self {
        let source = |query| Source { query, synced: false, error: None, started: false };
        let sources = queries.into_iter().map(source).collect();
        Self { goals, sources, pending: BTreeMap::new(), met: BTreeMap::new(), vacancies: 0 }
    }

    pub fn is_for_deletion(&self) -> bool {
        self.goals.contains(&Goal::Delete)
    }

    /// Whether every query's objects have been seen.
    pub fn has_started(&self) -> bool {
        self.sources.iter().all(|source| source.started)
    }

    pub fn apply(&mut self, index: usize, event: Event<RawObject>) {
        let key = |object: &RawObject| (index, object.namespace().into(), object.name().into());
        match event {
            Event::Added(object) | Event::Modified(object) => self.update(key(&object), &object),
            Event::Deleted(object, DeletionCause::Deleted | DeletionCause::Inferred) => {
                self.delete(&key(&object));
            }
            Event::Deleted(object, _) => {
                let pending = self.pending.get_mut(&key(&object));
                if let Some(pending) = pending.filter(|pending| pending.uid == object.uid()) {
                    pending.status = Status::Unselected;
                }
            }
            Event::Synced => self.sources[index].synced = true,
            Event::Condition(condition) => {
                let source = &mut self.sources[index];
                source.synced &= condition.state != State::Pending;
                source.error = (condition.state != State::Live).then_some(condition.message);
            }
            _ => {}
        }
        let source = &self.sources[index];
        if source.is_current() && !source.started {
            if self.is_for_deletion() && source.is_by_name() && !has_any(&self.pending, index) {
                let gone = Pending { name: source.name(), uid: String::new(), status: Status::Met };
                self.pending.insert((index, String::new(), String::new()), gone);
            }
            self.sources[index].started = true;
        }
    }

    fn update(&mut self, key: Key, object: &RawObject) {
        let (source, uid) = (&self.sources[key.0], object.uid());
        let pending = self.pending.get(&key);
        if self.is_for_deletion() && source.started && pending.is_none_or(|p| p.uid != uid) {
            // Only the objects that were there at the start have to go.
            return self.delete(&key);
        }
        if self.met.get(&key).is_some_and(|met| met == uid || source.is_by_name()) {
            return;
        }
        if pending.is_none() {
            self.vacancies = self.vacancies.saturating_sub(1);
        }
        let status = unmet_by(&self.goals, object).map_or(Status::Met, Status::Unmet);
        let name = Summary::of(object).qualified_name;
        self.pending.insert(key, Pending { name, uid: uid.into(), status });
    }

    fn delete(&mut self, key: &Key) {
        if self.is_for_deletion() {
            self.pending.entry(key.clone()).and_modify(|pending| pending.status = Status::Met);
            return;
        }
        self.pending.remove(key);
        if !self.sources[key.0].is_by_name() {
            self.met.remove(key);
            self.vacancies += 1;
        }
    }

    /// The object whose turn it is, if it has to be watched by name because it left its selector.
    pub fn unselected(&self) -> Option<&Key> {
        let (key, first) = self.pending.first_key_value()?;
        (first.status == Status::Unselected).then_some(key)
    }

    /// The query for an unselected object, and a test of whether a state of it ends its turn.
    pub fn follow(&self, key: &Key) -> (Query, impl Fn(Option<&RawObject>) -> bool + use<>) {
        let resource = &self.sources[key.0].query.as_proto().resource;
        let query = Query::resource(resource).namespace(&key.1).name(&key.2).wait_for_kind();
        let (goals, uid) = (self.goals.clone(), self.pending.get(key).map(|p| p.uid.clone()));
        let ends_turn = move |state: Option<&RawObject>| {
            let same = state.filter(|object| Some(object.uid()) == uid.as_deref());
            same.is_none_or(|object| unmet_by(&goals, object).is_none())
        };
        (query, ends_turn)
    }

    /// Takes the state that ended an unselected object's turn.
    pub fn followed(&mut self, key: Key, state: Option<RawObject>) {
        let uid = self.pending.get(&key).map(|pending| pending.uid.as_str());
        match state.filter(|object| Some(object.uid()) == uid) {
            Some(object) => self.update(key, &object),
            None => self.delete(&key),
        }
    }

    /// The name of the next object to report as having met the goals.
    pub fn next_met(&mut self) -> Option<String> {
        let (is_for_deletion, first) = (self.is_for_deletion(), self.pending.first_entry()?);
        let index = first.key().0;
        // A stale cache may show a state that is over, but a deletion is final.
        let is_certain = is_for_deletion || self.sources[index].is_current();
        let is_its_turn = self.sources[..=index].iter().all(|source| source.started);
        (is_certain && is_its_turn && first.get().status == Status::Met).then(|| {
            let (key, Pending { name, uid, .. }) = first.remove_entry();
            self.met.insert(key, uid);
            name
        })
    }

    pub fn verdict(&self) -> Verdict {
        if !self.pending.is_empty() || self.unmet_sources().next().is_some() {
            Verdict::Unmet
        } else if self.vacancies > 0 {
            Verdict::MetUnlessReplaced
        } else {
            Verdict::Met
        }
    }

    /// What is unmet and why, on one line.
    pub fn describe_unmet(&self) -> String {
        let objects = self.pending.iter().filter_map(|((index, namespace, _), pending)| {
            let why = match &pending.status {
                Status::Met => return None,
                Status::Unmet(why) => why,
                Status::Unselected => "it no longer matches, and has not met the goal",
            };
            let is_ambiguous =
                spans_namespaces(&self.sources[*index].query) && !namespace.is_empty();
            let place = if is_ambiguous { format!(" in {namespace}") } else { String::new() };
            Some(format!("{}{place} ({why})", pending.name))
        });
        let sources =
            self.unmet_sources().map(|(source, why)| format!("{} ({why})", source.name()));
        let mut unmet = sources.chain(objects);
        let listed = Vec::from_iter(unmet.by_ref().take(MAX_LISTED)).join(", ");
        match unmet.count() {
            0 => listed,
            more => format!("{listed} and {more} more"),
        }
    }

    /// The queries that hold up the wait, apart from their objects, and why.
    fn unmet_sources(&self) -> impl Iterator<Item = (&Source, String)> {
        self.sources.iter().enumerate().filter_map(|(index, source)| {
            let has_pending = has_any(&self.pending, index);
            let is_finished = match (self.is_for_deletion(), source.is_by_name()) {
                (true, _) => source.started && !has_pending,
                (false, by_name) => by_name && has_any(&self.met, index) && !has_pending,
            };
            let why = match &source.error {
                _ if is_finished => return None,
                Some(error) => error.clone(),
                None if !source.synced => "the gateway has not listed it yet".into(),
                None if has_pending => return None,
                None if source.is_by_name() => format!("not found {}", place(&source.query)),
                None if self.met.is_empty() && self.pending.is_empty() => {
                    format!("no objects match {}", place(&source.query))
                }
                None => return None,
            };
            Some((source, why))
        })
    }
}

fn unmet_by(goals: &[Goal], object: &RawObject) -> Option<String> {
    let object: Value = object.decode().unwrap_or_default();
    let reasons = Vec::from_iter(goals.iter().filter_map(|goal| goal.unmet_by(&object)));
    (!reasons.is_empty()).then(|| reasons.join("; "))
}

/// Whether any of the objects is of the query with this index.
fn has_any<T>(objects: &BTreeMap<Key, T>, index: usize) -> bool {
    let first = objects.range((index, String::new(), String::new())..).next();
    first.is_some_and(|(key, _)| key.0 == index)
}

#[cfg(test)]
mod tests {
    use watchgate_client::Condition;
    use watchgate_proto::v1::KubeObject;

    use super::*;

    /// `+a1` is Pod `a` with UID 1 that is up, `?a1` one that is not, and `-a1` its deletion.
    fn play(goal: &str, script: &str) -> (String, Verdict) {
        let mut awaited = Awaited::new(vec![goal.parse().unwrap()], vec![Query::resource("pods")]);
        let mut met = Vec::new();
        for word in script.split(' ') {
            let (name, uid) = (word[1..2].into(), word[2..].into());
            let json =
                format!(r#"{{"apiVersion":"v1","kind":"Pod","up":{}}}"#, word.starts_with('+'));
            let object = RawObject::from(KubeObject { name, uid, json, ..Default::default() });
            let event = match word {
                "synced" => Event::Synced,
                "stale" => Event::Condition(Condition::new(State::Stale, "", "")),
                "live" => Event::Condition(Condition::new(State::Live, "", "")),
                _ if word.starts_with('-') => Event::Deleted(object, DeletionCause::Deleted),
                _ => Event::Added(object),
            };
            awaited.apply(0, event);
            met.extend(std::iter::from_fn(|| awaited.next_met()));
        }
        (met.join(" "), awaited.verdict())
    }

    #[test]
    fn only_a_current_and_complete_set_of_objects_ends_a_wait() {
        let up = "jsonpath={.up}=true";
        for (goal, script, met, verdict) in [
            (up, "+a1", "", Verdict::Unmet),
            (up, "stale +a1 synced", "", Verdict::Unmet),
            (up, "stale +a1 synced live", "pod/a", Verdict::Met),
            (up, "?a1 synced -a1", "", Verdict::Unmet),
            (up, "+a1 ?b1 synced -b1", "pod/a", Verdict::MetUnlessReplaced),
            (up, "+a1 ?b1 synced -b1 +b2", "pod/a pod/b", Verdict::Met),
            (up, "+a1 ?b1 synced -a1 ?a2 +b1", "pod/a", Verdict::Unmet),
            ("delete", "stale synced", "", Verdict::Unmet),
            ("delete", "+a1 +b1 synced -b1 +b2 +c1 -a1", "pod/a pod/b", Verdict::Met),
        ] {
            assert_eq!(play(goal, script), (met.into(), verdict), "{goal}: {script}");
        }
    }
}
