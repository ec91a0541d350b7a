//! Diffs each new snapshot against what was delivered, as client-go's `DeltaFIFO.Replace` does,
//! so that the caller sees only real changes across reconnects.

use std::collections::{HashMap, HashSet};

use watchgate_proto::v1::{self as pb, event::Event as Case};

use crate::{Condition, DeletionCause, Error, RawObject, Reason, State, resync::Resync};

#[derive(Debug, PartialEq)]
pub(crate) enum Change {
    Added(RawObject),
    Modified { old: RawObject, new: RawObject },
    Deleted { old: RawObject, last: RawObject, cause: DeletionCause },
    Synced,
    Condition(Condition),
}

/// A local copy of the objects and the condition delivered to the caller.
#[derive(Default)]
pub(crate) struct Mirror {
    /// Each object, and the number of the last snapshot that had it.
    held: HashMap<String, (RawObject, u64)>,
    snapshots: u64,
    in_snapshot: bool,
    resync: Resync,
    /// The fingerprints that the current snapshot has kept so far.
    kept: HashSet<u64>,
    fragments: String,
    loaded: bool,
    /// The query keeps only part of each object, so a new version alone is no change.
    partial: bool,
    /// The last condition delivered to the caller, or `None` if that was live and complete.
    unhealthy: Option<Condition>,
    /// The gateway's last condition on this connection was not live.
    gateway_unhealthy: bool,
    /// The gateway's last condition on this connection, if it left out namespaces.
    left_out: Option<Condition>,
    /// A snapshot was diffed, and the caller has not had the reason `RESYNCED` yet.
    resync_unreported: bool,
}

impl Mirror {
    /// The `held` of the next request.
    pub fn fingerprints(&mut self) -> Vec<u64> {
        self.resync.held(self.held.values().map(|(object, _)| object.0.fingerprint))
    }

    /// See [`Resync::drop_held`].
    pub fn drop_held(&mut self) -> bool {
        self.resync.drop_held()
    }

    pub fn apply(&mut self, event: pb::Event, out: &mut Vec<Change>) {
        self.resync = Resync::Idle;
        match event.event {
            Some(Case::Snapshot(_)) => {
                (self.snapshots, self.in_snapshot) = (self.snapshots + 1, true);
                (self.kept, self.fragments) = Default::default();
            }
            Some(Case::Synced(_)) => self.sync(out),
            Some(Case::Added(object) | Case::Modified(object)) => {
                let object = RawObject::joined(object, &mut self.fragments);
                self.put(object, out);
            }
            Some(Case::Deleted(deletion)) => {
                let cause = DeletionCause::from_wire(deletion.cause());
                let last =
                    RawObject::joined(deletion.object.unwrap_or_default(), &mut self.fragments);
                if let Some((old, _)) = self.held.remove(&last.key()) {
                    out.push(Change::Deleted { old, last, cause });
                }
            }
            Some(Case::Condition(condition)) => {
                if let Some(condition) = Condition::from_wire(condition) {
                    self.gateway_unhealthy = condition.state != State::Live;
                    self.left_out = condition.leaves_out_namespaces().then(|| condition.clone());
                    // Live is held back during a snapshot, whose deletions are known at `synced`.
                    if self.gateway_unhealthy || !self.in_snapshot {
                        self.report(condition, out);
                    }
                }
            }
            Some(Case::Fragment(fragment)) => self.fragments.push_str(&fragment.json),
            Some(Case::Kept(kept)) => self.kept.extend(kept.fingerprints),
            None => {}
        }
    }

    /// The connection is gone, and the next will resume from the last cursor.
    pub fn disconnect(&mut self, error: &Error, out: &mut Vec<Change>) {
        (self.in_snapshot, self.gateway_unhealthy, self.fragments) = (false, false, String::new());
        self.left_out = None;
        self.report(Condition::from_error(State::Pending, error), out);
    }

    /// An error unless the objects are loaded and follow the cluster.
    pub fn health(&self) -> Result<(), Error> {
        match &self.unhealthy {
            Some(condition) if condition.state != State::Live => Err(condition.to_error()),
            _ if !self.loaded => Err(Error::new(Reason::NotCaughtUp, "a watch has not synced yet")),
            _ => Ok(()),
        }
    }

    /// Sets the query. The next snapshot counts as the initial one, and ends with `Synced`.
    pub fn expect(&mut self, query: &pb::Query) {
        self.partial = !query.fields.is_empty()
            || matches!(query.view(), pb::View::NoManagedFields | pb::View::Metadata);
        (self.loaded, self.in_snapshot, self.gateway_unhealthy) = (false, false, false);
        self.left_out = None;
    }

    fn put(&mut self, new: RawObject, out: &mut Vec<Change>) {
        match self.held.insert(new.key(), (new.clone(), self.snapshots)) {
            None => out.push(Change::Added(new)),
            Some((old, _)) if old.uid() != new.uid() => {
                // Before the first sync, the old object may be from an earlier query for another
                // kind, and still exist.
                let cause =
                    if self.loaded { DeletionCause::Inferred } else { DeletionCause::Missing };
                out.extend([removal(old, cause), Change::Added(new)]);
            }
            Some((old, _))
                if old.json() == new.json()
                    || (self.partial && differs_in_version_alone(&old, &new)) => {}
            Some((old, _)) => out.push(Change::Modified { old, new }),
        }
    }

    fn sync(&mut self, out: &mut Vec<Change>) {
        let ends_snapshot = std::mem::take(&mut self.in_snapshot);
        let (snapshot, kept) = (self.snapshots, std::mem::take(&mut self.kept));
        if ends_snapshot {
            let is_missing =
                |object: &RawObject, seen| seen < snapshot && !kept.contains(&object.0.fingerprint);
            self.remove_if(is_missing, DeletionCause::Missing, out);
        }
        self.resync_unreported |= ends_snapshot && self.loaded;
        if !self.gateway_unhealthy {
            if let Some(left_out) = self.left_out.clone() {
                self.report(left_out, out);
            } else if self.resync_unreported {
                self.report(resynced(), out);
            } else if self.unhealthy.is_some() {
                self.report(Condition::new(State::Live, "LOADED", "following the cluster"), out);
            }
        }
        if !std::mem::replace(&mut self.loaded, true) {
            out.push(Change::Synced);
        }
    }

    fn report(&mut self, mut condition: Condition, out: &mut Vec<Change>) {
        let left_out = condition.leaves_out_namespaces();
        if left_out && self.resync_unreported {
            self.report(resynced(), out);
        }
        let unserved = condition.reason == Reason::UnknownKind.as_str();
        // A replica that has not loaded the kind says pending, but the caller has data: it is stale.
        if condition.state == State::Pending && self.loaded && !unserved {
            condition.state = State::Stale;
        }
        let resynced =
            condition.state == State::Live && std::mem::take(&mut self.resync_unreported);
        if resynced && condition.reason == "LOADED" {
            condition.reason = "RESYNCED".into();
        }
        let repeats = |old: &Condition| {
            (old.state, &old.reason) == (condition.state, &condition.reason)
                && (!left_out || old.message == condition.message)
        };
        if !self.unhealthy.as_ref().is_some_and(repeats) {
            self.unhealthy =
                (condition.state != State::Live || left_out).then(|| condition.clone());
            out.push(Change::Condition(condition));
        }
        if unserved {
            self.loaded = false;
            self.remove_if(|_, _| true, DeletionCause::Unserved, out);
        }
    }

    fn remove_if(
        &mut self,
        is_gone: impl Fn(&RawObject, u64) -> bool,
        cause: DeletionCause,
        out: &mut Vec<Change>,
    ) {
        let mut gone: Vec<_> =
            self.held.extract_if(|_, (object, seen)| is_gone(object, *seen)).collect();
        gone.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        out.extend(gone.into_iter().map(|(_, (old, _))| removal(old, cause)));
    }
}

fn resynced() -> Condition {
    Condition::new(State::Live, "RESYNCED", "took a new snapshot and sent the differences")
}

fn differs_in_version_alone(old: &RawObject, new: &RawObject) -> bool {
    let member =
        |object: &RawObject| format!(r#""resourceVersion":"{}""#, object.resource_version());
    old.json()
        .split_once(&member(old))
        .is_some_and(|rest| Some(rest) == new.json().split_once(&member(new)))
}

fn removal(old: RawObject, cause: DeletionCause) -> Change {
    Change::Deleted { last: old.clone(), old, cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens are `[`, `]` for snapshot and synced, `NAME UID VERSION` run together for an object,
    /// `=OBJECT` for kept, `~TEXT` for a fragment, `!` for a lost connection and `STATE:REASON` for
    /// a condition.
    fn play(mirror: &mut Mirror, script: &str) -> String {
        let mut out = Vec::new();
        for token in script.split_whitespace() {
            let case = match (token, token.split_once(':')) {
                ("!", _) => {
                    mirror.disconnect(&Error::new(Reason::Disconnected, ""), &mut out);
                    continue;
                }
                ("[", _) => Case::Snapshot(Default::default()),
                ("]", _) => Case::Synced(Default::default()),
                (_, Some((state, reason))) => Case::Condition(pb::Condition {
                    state: pb::State::from_str_name(&format!("STATE_{state}"))
                        .map_or(99, Into::into),
                    reason: reason.into(),
                    ..Default::default()
                }),
                _ if token.starts_with('=') => {
                    Case::Kept(pb::Kept { fingerprints: vec![fingerprint(&token[1..])] })
                }
                _ if token.starts_with('~') => {
                    Case::Fragment(pb::Fragment { json: token[1..].into(), ..Default::default() })
                }
                _ => Case::Added(pb::KubeObject {
                    name: token[..1].into(),
                    uid: token[1..2].into(),
                    json: token.into(),
                    fingerprint: fingerprint(token),
                    ..Default::default()
                }),
            };
            mirror.apply(pb::Event { event: Some(case) }, &mut out);
        }
        let events = out.iter().map(|change| match change {
            Change::Added(new) => format!("+{}", new.json()),
            Change::Modified { new, .. } => format!("~{}", new.json()),
            Change::Deleted { last, cause, .. } => format!("-{}:{cause:?}", last.json()),
            Change::Synced => "synced".into(),
            Change::Condition(condition) => format!("{:?}:{}", condition.state, condition.reason),
        });
        events.collect::<Vec<_>>().join(" ")
    }

    fn fingerprint(object: &str) -> u64 {
        u64::from_str_radix(object, 16).unwrap()
    }

    fn holding(objects: &str) -> Mirror {
        let mut mirror = Mirror::default();
        play(&mut mirror, &format!("[ {objects} ]"));
        mirror
    }

    #[test]
    fn a_later_snapshot_becomes_exact_differences() {
        assert_eq!(
            play(&mut holding("a11 b11 c11 d11"), "[ a11 b12 d21 e11 ]"),
            "~b12 -d11:Inferred +d21 +e11 -c11:Missing Live:RESYNCED"
        );
    }

    #[test]
    fn an_interrupted_snapshot_neither_loses_nor_invents_a_deletion() {
        assert_eq!(
            play(&mut holding("a11 b11"), "[ a11 ! ! [ b11 ]"),
            "Stale:DISCONNECTED -a11:Missing Live:RESYNCED"
        );
    }

    #[test]
    fn what_is_kept_stays_but_only_for_its_own_snapshot() {
        assert_eq!(
            play(&mut holding("a11 b11 c11"), "[ =a11 b12 ]"),
            "~b12 -c11:Missing Live:RESYNCED"
        );
        assert_eq!(
            play(&mut holding("a11 b11"), "[ =a11 ! [ =b11 [ ]"),
            "Stale:DISCONNECTED -a11:Missing -b11:Missing Live:RESYNCED"
        );
    }

    #[test]
    fn held_has_what_an_interrupted_snapshot_brought_and_returns_after_a_refusal() {
        let mut mirror = holding("a11");
        assert!(mirror.fingerprints() == [0xa11] && mirror.drop_held());
        play(&mut mirror, "!");
        assert!(mirror.fingerprints().is_empty());
        play(&mut mirror, "[ a12 !");
        assert_eq!(mirror.fingerprints(), [0xa12]);
    }

    #[test]
    fn a_snapshot_from_a_stale_gateway_is_reported_once_live() {
        for recovery in ["! STALE:X ! ]", "LIVE:LOADED"] {
            let events = play(&mut holding("a11"), &format!("! [ a12 STALE:X ] {recovery}"));
            assert!(events.ends_with("Live:RESYNCED"), "{events}");
        }
    }

    #[test]
    fn the_caller_is_not_live_before_a_snapshot_s_deletions() {
        assert_eq!(
            play(&mut holding("a11"), "! STALE:X [ LIVE:LOADED ]"),
            "Stale:DISCONNECTED Stale:X -a11:Missing Live:RESYNCED"
        );
    }

    #[test]
    fn namespaces_that_are_left_out_are_reported_until_they_are_loaded() {
        for (script, expected) in [
            ("[ LIVE:FORBIDDEN ] LIVE:LOADED", "Live:RESYNCED Live:FORBIDDEN Live:LOADED"),
            ("LIVE:FORBIDDEN [ ]", "Live:FORBIDDEN Live:RESYNCED Live:FORBIDDEN"),
            ("! LIVE:FORBIDDEN ]", "Stale:DISCONNECTED Live:FORBIDDEN"),
            ("LIVE:FORBIDDEN ! ]", "Live:FORBIDDEN Stale:DISCONNECTED Live:LOADED"),
        ] {
            assert_eq!(play(&mut holding(""), script), expected);
        }
    }

    #[test]
    fn fragments_join_and_do_not_outlive_their_connection_or_snapshot() {
        assert_eq!(play(&mut holding(""), "~x ~y a11"), "+xy");
        assert_eq!(play(&mut holding(""), "~x [ ~z a11"), "+z");
        assert_eq!(play(&mut holding(""), "~x ! ~z a11"), "Stale:DISCONNECTED +z");
    }

    #[test]
    fn a_resumed_stream_is_live_only_if_the_gateway_is() {
        assert_eq!(play(&mut holding(""), "! ]"), "Stale:DISCONNECTED Live:LOADED");
        assert_eq!(play(&mut holding(""), "! STALE:X ]"), "Stale:DISCONNECTED Stale:X");
        assert_eq!(play(&mut holding("a11"), "! PENDING:X"), "Stale:DISCONNECTED Stale:X");
        assert_eq!(
            play(&mut holding("a11"), "! LIVE:RELISTED ]"),
            "Stale:DISCONNECTED Live:RELISTED"
        );
        assert_eq!(play(&mut holding(""), "NOVEL:X"), "");
    }

    #[test]
    fn a_kind_that_went_away_meanwhile_takes_its_objects_along() {
        assert_eq!(
            play(&mut holding("a11"), "! PENDING:UNKNOWN_KIND [ LIVE:LOADED ]"),
            "Stale:DISCONNECTED Pending:UNKNOWN_KIND -a11:Unserved Live:LOADED synced"
        );
    }
}
