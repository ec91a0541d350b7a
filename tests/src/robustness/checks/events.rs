//! The promises about which events arrive, and in what order.

use std::collections::{HashMap, HashSet};

use super::{
    Verdict, each, each_part, has_exact_versions, is_authorized_watcher, require, require_same,
    walk,
};
use crate::robustness::{Access, ClientState, History, Object, Step, Trace, trace::Cause};

/// In the end a subscriber holds what the apiserver lists, and knows that it does.
pub fn converges(history: &History) -> Verdict {
    each(history, is_authorized_watcher, |trace| {
        let state = trace.state();
        holds_the_listing(history, trace, &state)?;
        require(state.is_live(), "it never became live again")
    })
}

pub(super) fn holds_the_listing(history: &History, trace: &Trace, state: &ClientState) -> Verdict {
    require_same(trace, &state.objects, &history.timeline(trace).listed)
}

/// Each event fits what the client holds, and tells it something new.
pub fn well_formed(trace: &Trace) -> Verdict {
    walk(trace, |_, step, before, _| {
        let Some(object) = step.object() else { return Ok(()) };
        let held = before.snapshot.as_ref().unwrap_or(&before.objects).get(&object.key);
        match (step, held) {
            (Step::Added(_), held) => require(held.is_none(), "the key is already present"),
            _ if before.snapshot.is_some() => Err("a snapshot may only add".into()),
            (_, None) => Err("the key is absent".into()),
            (_, Some(held)) if held.uid != object.uid => Err("the key has another UID".into()),
            (Step::Modified(_), Some(held)) => {
                require(!trace.spec.same(held, object), "nothing changed")
            }
            _ => Ok(()),
        }
    })
}

/// No key goes back to an older version or returns as it was, and no `synced` predates an object.
pub fn ordered(trace: &Trace) -> Verdict {
    let (mut newest, mut floors) = (0, HashMap::new());
    let after_removal =
        |object: &Object| object.version + u64::from(!trace.spec.may_return(&object.key));
    walk(trace, |_, step, before, after| {
        if let Step::Synced(Some(version)) = step {
            require(*version >= newest, &format!("the client has seen version {newest}"))?;
            for gone in before.objects.values().filter(|o| !after.objects.contains_key(&o.key)) {
                floors.insert(gone.key.clone(), after_removal(gone));
            }
        }
        let Some(object) = step.object() else { return Ok(()) };
        let floor = floors.entry(object.key.clone()).or_insert(0);
        newest = newest.max(object.version);
        if let Step::Deleted(..) = step {
            *floor = (*floor).max(after_removal(object));
            return Ok(());
        }
        let least = std::mem::replace(floor, object.version);
        require(object.version >= least, &format!("the key had reached version {least}"))
    })
}

/// Every matching change arrives in order, unless the stream admits to a snapshot or to net
/// differences, and those add up to a state that the cluster was in.
pub fn gapless(history: &History) -> Verdict {
    each(history, |t| !t.is_tracker() && !history.model.restored, |t| has_no_gap(history, t))
}

pub(super) fn has_no_gap(history: &History, trace: &Trace) -> Verdict {
    each_part(trace, |part| follows_the_timeline(history, part))
}

fn follows_the_timeline(history: &History, trace: &Trace) -> Verdict {
    let timeline = history.timeline(trace);
    // Where in the timeline the client may be. Nowhere, while it is owed an admission.
    let mut positions = Vec::new();
    let mut differences = HashSet::new();
    walk(trace, |_, step, before, after| {
        let ends_snapshot =
            matches!(step, Step::Synced(version) if version.is_none() || before.snapshot.is_some());
        if ends_snapshot || step.ends_diff() {
            (positions, differences) = (timeline.positions_of(&after.objects), HashSet::new());
            return require(!positions.is_empty(), "the cluster was never in this state");
        }
        let unadmitted = "changes were skipped or reordered, and the stream did not say so";
        if let Step::Synced(_) = step {
            return require(!positions.is_empty(), unadmitted);
        }
        let Some(object) = step.object().filter(|_| before.snapshot.is_none()) else {
            return Ok(());
        };
        positions.retain(|at| timeline.events.get(*at).is_some_and(|next| is(step, &next.step)));
        positions.iter_mut().for_each(|at| *at += 1);
        // A later relist must not excuse a gap, so what follows one has to look like differences.
        // The SDK repeats a key when its snapshot restarts.
        let could_be_a_difference = |differences: &mut HashSet<_>| {
            !matches!(step, Step::Deleted(_, Cause::Deleted))
                && (differences.insert(object.uid.clone()) || trace.client_type.sdk)
        };
        // After a snapshot from a stale gateway, the SDK can admit it only once it is live.
        let may_admit_later = trace.client_type.sdk && !before.is_live();
        require(
            may_admit_later || !positions.is_empty() || could_be_a_difference(&mut differences),
            unadmitted,
        )
    })?;
    let is_whole = positions.contains(&timeline.events.len());
    require(is_whole || trace.access != Access::Granted, "some changes never arrived")
}

fn is(step: &Step, expected: &Step) -> bool {
    match (step, expected) {
        // The body of a deletion is not what the client keeps.
        (Step::Deleted(a, a_cause), Step::Deleted(b, b_cause)) => {
            (&a.uid, a.version, a_cause) == (&b.uid, b.version, b_cause)
        }
        _ => step == expected,
    }
}

/// The last change to a referenced object is followed by a trigger, unless a relist found that the
/// changes since the last trigger had cancelled out.
pub fn triggered(history: &History) -> Verdict {
    let applies = |trace: &Trace| trace.is_tracker() && trace.access == Access::Granted;
    each(history, applies, |trace| last_change_fired(history, trace))
}

pub(super) fn last_change_fired(history: &History, trace: &Trace) -> Verdict {
    each_part(trace, |part| ends_with_a_trigger(history, part, has_exact_versions(history, trace)))
}

fn ends_with_a_trigger(history: &History, trace: &Trace, has_exact_versions: bool) -> Verdict {
    let timeline = history.timeline(trace);
    let steps = trace.steps.iter().enumerate();
    let mut triggers = steps.filter_map(|(n, (at, step))| Some((n, *at, step.trigger_version()?)));
    let (n, at, version) = triggers.next_back().ok_or("it never fired")?;
    if history.model.restored {
        // Versions were reused, so only the clock can tell.
        let first_like_the_last = timeline.positions_of(&timeline.listed)[0];
        let due = timeline.events[..first_like_the_last].last().map(|event| event.at);
        return require(Some(at) > due, "its last trigger came before the last change");
    }
    let Some(last) = timeline.events.last().filter(|last| last.version > version) else {
        return Ok(());
    };
    // The version of several namespaces is that of the newest, so this one may have been behind it.
    let newest = timeline.position_at(version);
    let held = &timeline.states[if has_exact_versions { newest } else { 0 }..=newest];
    let cancelled_out = trace.steps[n..].iter().any(|(_, step)| step.ends_diff())
        && held.iter().any(|state| trace.spec.all_same(state, &timeline.listed));
    require(cancelled_out, &format!("no trigger followed {:?}", last.step))
}

/// A cursor is never refused, and what it brings is a snapshot or exactly what was missed, whichever
/// informer serves it. No version names the state of several namespaces, so [`gapless`] checks
/// their replays, one namespace at a time.
pub fn resumable(history: &History) -> Verdict {
    each(history, is_authorized_watcher, |trace| {
        let (mut resumed, mut needs_snapshot) = (false, true);
        walk(trace, |_, step, before, after| {
            match step {
                Step::Disconnected(_) => {
                    resumed = true;
                    needs_snapshot |= before.snapshot.is_some();
                }
                Step::Snapshot => needs_snapshot = false,
                Step::Failed(_) if resumed => return Err("a resume was refused".into()),
                Step::Synced(Some(version)) if before.snapshot.is_none() => {
                    require(!needs_snapshot, "a replay cannot finish a snapshot")?;
                    if has_exact_versions(history, trace) {
                        let expected = history.timeline(trace).state_at(*version);
                        require_same(trace, &after.objects, expected)?;
                    }
                }
                _ => {}
            }
            Ok(())
        })
    })
}
