//! What a snapshot may leave out, and must.

use super::{Verdict, require, walk};
use crate::robustness::{Step, Trace, trace::Objects};

/// How far a stream has come.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The client still has exactly what it sent as `held`.
    Opened,
    FirstSnapshot,
    Later,
}

/// A stream's first snapshot keeps every object that the client holds unchanged, once, and nothing
/// else is ever kept. Kept objects count as part of their snapshot, so [`super::honest`] and
/// [`super::converges`] find one that is out of date. This needs no versions, and so holds across a
/// restore.
pub fn kept(trace: &Trace) -> Verdict {
    let mut stage = Stage::Opened;
    walk(trace, |_, step, before, _| {
        match (step, stage) {
            (Step::Connected, _) => stage = Stage::Opened,
            (Step::Snapshot, Stage::Opened) => stage = Stage::FirstSnapshot,
            (Step::Kept(None), _) => return Err("the client did not hold it".into()),
            (Step::Kept(Some(object)), Stage::FirstSnapshot) => {
                let is_new = |snapshot: &Objects| !snapshot.contains_key(&object.key);
                require(
                    before.snapshot.as_ref().is_some_and(is_new),
                    "the key is already present",
                )?;
            }
            (Step::Kept(_), _) => return Err("only a stream's first snapshot may keep".into()),
            (Step::Added(object), Stage::FirstSnapshot) => {
                let held = before.objects.get(&object.key);
                let is_unchanged = held.is_some_and(|held| trace.spec.same(held, object));
                require(!is_unchanged, "the client held it, and was sent it again")?;
            }
            (Step::Pending(_) | Step::Stale(_) | Step::Live(_), _) => {}
            _ => stage = Stage::Later,
        }
        Ok(())
    })
}
