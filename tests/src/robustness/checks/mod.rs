//! One checker per promise. Each is a pure function of a recorded history.

mod events;
mod resync;
mod service;
#[cfg(test)]
mod tests;
mod upstream;

use std::time::Duration;

pub use events::{converges, gapless, ordered, resumable, triggered, well_formed};
pub use resync::kept;
pub use service::{authorized, honest, isolated};
pub use upstream::{frugal, gentle, shared};

use super::{Access, ClientState, History, Step, Trace, trace::Objects};

/// The first violation, if there is one.
pub type Verdict = Result<(), String>;
type Checker = fn(&History) -> Verdict;

const CHECKERS: [(&str, Checker); 13] = [
    ("Converges", converges),
    ("Well-formed", |history| each(history, |_| true, well_formed)),
    ("Ordered", |history| each(history, |_| !history.model.restored, ordered)),
    ("Gapless", gapless),
    ("Gapless for Track", triggered),
    ("Resumable", resumable),
    ("Resumable with held", |history| each(history, |_| true, kept)),
    ("Honest", honest),
    ("Isolated", isolated),
    ("Shared", shared),
    ("Gentle", gentle),
    ("Frugal", frugal),
    ("Authorized", authorized),
];

/// The promises that a history breaks, and how.
pub fn violations(history: &History) -> Vec<(&'static str, String)> {
    CHECKERS.iter().filter_map(|(promise, check)| Some((*promise, check(history).err()?))).collect()
}

/// Whether a subscriber has had all that is due to it, so that a round need not wait for it.
pub(super) fn is_complete(history: &History, trace: &Trace) -> bool {
    match trace.access {
        _ if failure(trace).is_some() => true,
        Access::Denied | Access::Revoked => false,
        Access::Granted if !trace.state().is_live() => false,
        Access::Granted if trace.is_tracker() => events::last_change_fired(history, trace).is_ok(),
        Access::Granted => {
            events::holds_the_listing(history, trace, &trace.state()).is_ok()
                && (history.model.restored || events::has_no_gap(history, trace).is_ok())
        }
    }
}

fn each(
    history: &History,
    applies: impl Fn(&Trace) -> bool,
    check: impl Fn(&Trace) -> Verdict,
) -> Verdict {
    let mut traces = history.traces.iter().enumerate().filter(|(_, trace)| applies(trace));
    traces
        .try_for_each(|(n, trace)| check(trace).map_err(|how| format!("trace {n}, {trace}: {how}")))
}

/// Checks each part of a trace that is in the cluster's order: all of it, or one namespace.
fn each_part(trace: &Trace, check: impl Fn(&Trace) -> Verdict) -> Verdict {
    if !trace.spec.is_merged() {
        return check(trace);
    }
    let check = |part: &Trace| check(part).map_err(|how| format!("in {}, {how}", part.spec));
    trace.ordered_parts().iter().try_for_each(check)
}

/// Visits each step with what the client held before it and after it.
fn walk(
    trace: &Trace,
    mut visit: impl FnMut(Duration, &Step, &ClientState, &ClientState) -> Verdict,
) -> Verdict {
    let (mut before, mut after) = (ClientState::default(), ClientState::default());
    for (n, (at, step)) in trace.steps.iter().enumerate() {
        after.apply(step);
        visit(*at, step, &before, &after).map_err(|how| format!("step {n}, {step:?}: {how}"))?;
        before.apply(step);
    }
    Ok(())
}

fn require(holds: bool, otherwise: &str) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn require_same(trace: &Trace, held: &Objects, expected: &Objects) -> Verdict {
    if trace.spec.all_same(held, expected) {
        return Ok(());
    }
    let only_in = |these: &Objects, those: &Objects| -> Vec<String> {
        let alone = these.values().filter(|object| {
            !those.get(&object.key).is_some_and(|other| trace.spec.same(object, other))
        });
        alone.map(|object| format!("{}@{}", object.key, object.version)).collect()
    };
    Err(format!("it holds {:?} and lacks {:?}", only_in(held, expected), only_in(expected, held)))
}

fn failure(trace: &Trace) -> Option<(Duration, &str)> {
    trace.steps.iter().find_map(|(at, step)| match step {
        Step::Failed(reason) => Some((*at, reason.as_str())),
        _ => None,
    })
}

/// Whether the version of a `synced` or a trigger names one state of the trace's objects.
fn has_exact_versions(history: &History, trace: &Trace) -> bool {
    !history.model.restored && !trace.spec.is_merged()
}

fn is_authorized_watcher(trace: &Trace) -> bool {
    trace.access == Access::Granted && !trace.is_tracker()
}
