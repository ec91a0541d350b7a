//! The promises about what a stream claims, whom it delays and who gets it.

use std::{ops::Range, time::Duration};

use super::{
    Verdict, each, each_part, events::holds_the_listing, failure, has_exact_versions,
    is_authorized_watcher, require, require_same, walk,
};
use crate::robustness::{Access, ClientState, History, Step, Trace};

const MAX_UNREPORTED_STALENESS: Duration = Duration::from_secs(30);
const AT_ONCE: Duration = Duration::from_millis(250);
const MAX_REVOCATION_DELAY: Duration = Duration::from_secs(30);
/// The history limit, the streams' buffers and a cold gateway's first use of its code.
const MAX_GROWTH_BYTES: usize = 64 << 20;

/// A snapshot is whole, upstream errors end no stream, and none looks live while long behind.
pub fn honest(history: &History) -> Verdict {
    let is_authorized = |trace: &Trace| trace.access == Access::Granted;
    each(history, is_authorized, |trace| {
        let mut has_delivered = false;
        walk(trace, |_, step, before, after| {
            let was_serving = std::mem::replace(&mut has_delivered, !is_transport(step));
            match step {
                Step::Failed(_) => Err("the stream ended for good".into()),
                Step::Disconnected(reason) if reason == "UPSTREAM_UNAVAILABLE" => {
                    require(!was_serving, "an upstream error ended the stream")
                }
                Step::Pending(reason) => require(reason != "UNKNOWN_KIND", "the kind is served"),
                Step::Synced(Some(version))
                    if before.snapshot.is_some() && has_exact_versions(history, trace) =>
                {
                    require_same(trace, &after.objects, history.timeline(trace).state_at(*version))
                }
                _ => Ok(()),
            }
        })?;
        each_part(trace, |part| {
            let mut diff_ended_at = None;
            walk(part, |at, step, before, _| {
                // Only `STATE_LIVE` can admit one namespace's relist. If another is still stale, the
                // stream has to say so at once.
                let previous =
                    std::mem::replace(&mut diff_ended_at, step.ends_diff().then_some(at));
                let is_prompt = previous.is_some_and(|previous| at < previous + AT_ONCE);
                if trace.spec.is_merged() && is_prompt && matches!(step, Step::Stale(_)) {
                    return Ok(());
                }
                is_not_falsely_live(history, part, before, at)
            })?;
            is_not_falsely_live(history, part, &part.state(), history.ended_at)
        })
    })
}

fn is_transport(step: &Step) -> bool {
    matches!(step, Step::Connected | Step::Disconnected(_))
}

fn is_not_falsely_live(
    history: &History,
    trace: &Trace,
    held: &ClientState,
    at: Duration,
) -> Verdict {
    // After a restore, a stream looks live until a check finds it, so the time starts over.
    let grace = |restore: &Range<Duration>| restore.end..restore.end + MAX_UNREPORTED_STALENESS;
    if history.restore.as_ref().is_some_and(|restore| grace(restore).contains(&at)) {
        return Ok(());
    }
    let timeline = history.timeline(trace);
    let overdue = timeline.events.partition_point(|event| event.at + MAX_UNREPORTED_STALENESS < at);
    if overdue == 0 || trace.stalled || trace.is_tracker() || !held.is_live() {
        return Ok(());
    }
    let is_behind = timeline.positions_of(&held.objects).last().is_some_and(|at| *at < overdue);
    require(!is_behind, "it looked live while it lacked a change that was over 30 s old")
}

/// Subscribers converge while others are greedy or not reading, and those cost little memory.
pub fn isolated(history: &History) -> Verdict {
    let is_reading = |trace: &Trace| is_authorized_watcher(trace) && !trace.stalled;
    each(history, is_reading, |trace| {
        holds_the_listing(history, trace, &trace.state_at(history.released_at))
            .map_err(|how| format!("until the stalled subscribers read again, {how}"))
    })?;
    let grown = history.usage.grown_bytes;
    require(grown <= MAX_GROWTH_BYTES, &format!("a gateway grew by {grown} bytes"))
}

/// A caller learns nothing beyond its permissions, and its stream ends soon after they are revoked.
pub fn authorized(history: &History) -> Verdict {
    let check = |trace: &Trace| {
        walk(trace, |_, step, _, _| {
            let key = match step {
                Step::Triggered(key, _) => key,
                step => match step.object() {
                    Some(object) => &object.key,
                    None => return Ok(()),
                },
            };
            let may_know = trace.access != Access::Denied && trace.spec.spans(key);
            require(may_know, "the caller may not know of this object")
        })?;
        match (trace.access, failure(trace)) {
            (Access::Granted, _) | (Access::Denied, Some((_, "FORBIDDEN"))) => Ok(()),
            (Access::Revoked, Some((at, "FORBIDDEN"))) => {
                require(at >= history.revoked_at, "it was refused while it had permission")?;
                require(at <= history.revoked_at + MAX_REVOCATION_DELAY, "it was refused too late")
            }
            (_, ending) => Err(format!("it should have ended as FORBIDDEN, not {ending:?}")),
        }
    };
    each(history, |_| true, check)
}
