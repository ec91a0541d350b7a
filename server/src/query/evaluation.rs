//! Filters and projections as a job that can run on another thread than its subscriber's.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::Selection;
use crate::{
    model::{Digest, Object},
    quota::Permit,
};

/// A job that waits for a thread keeps its objects alive, so it takes few.
const MAX_OBJECTS: usize = 64;
const MAX_BYTES: usize = 256 << 10;
/// A change has two states, and is of no use unless both are evaluated.
const MIN_OBJECTS: usize = 2;

/// The arguments of [`Selection::view`].
pub(crate) type ViewInput<'a> = (&'a Arc<Object>, &'a Arc<Object>);

pub(crate) struct Evaluation {
    selection: Arc<Selection>,
    objects: Vec<(Arc<Object>, Arc<Object>)>,
}

/// The results of an [`Evaluation`]. The shared cache has them too, but may drop them at any time.
#[derive(Default)]
pub(crate) struct Evaluated {
    results: Vec<([Digest; 2], Option<Arc<Object>>)>,
    _permit: Option<Permit>,
}

/// A filter or a projection has to run first.
pub(crate) struct NotEvaluated;

impl Evaluation {
    /// For the first few of the objects.
    pub fn new<'a>(
        selection: &Arc<Selection>,
        objects: impl Iterator<Item = ViewInput<'a>>,
    ) -> Self {
        let objects = objects.filter(|(tested, _)| selection.may_match(tested)).take(MAX_OBJECTS);
        let mut bytes = 0;
        let objects = objects.enumerate().take_while(|(count, (_, sent))| {
            bytes += sent.size();
            *count < MIN_OBJECTS || bytes <= MAX_BYTES
        });
        let objects = objects.map(|(_, (tested, sent))| (tested.clone(), sent.clone())).collect();
        Self { selection: selection.clone(), objects }
    }

    /// Whether other subscribers have done all of the work meanwhile.
    pub fn is_cached(&self) -> bool {
        self.objects.iter().all(|(tested, sent)| self.selection.cached_view(tested, sent).is_ok())
    }

    /// Leaves out the objects that it does not reach within the time slice, or that `permit` has no
    /// room for: a stream that is not being read keeps its results.
    pub fn run(self, time_slice: Duration, mut permit: Permit) -> Evaluated {
        let (deadline, mut results) = (Instant::now() + time_slice, Vec::new());
        for (tested, sent) in &self.objects {
            let view = self.selection.view(tested, sent);
            if view.as_ref().is_some_and(|view| permit.grow(view.size()).is_err()) {
                break;
            }
            results.push(([tested.digest(), sent.digest()], view));
            if results.len() >= MIN_OBJECTS && Instant::now() >= deadline {
                break;
            }
        }
        Evaluated { results, _permit: Some(permit) }
    }
}

impl Evaluated {
    /// [`Selection::view`], from these results or from the shared cache.
    pub fn view(
        &self,
        selection: &Selection,
        (tested, sent): ViewInput<'_>,
    ) -> Result<Option<Arc<Object>>, NotEvaluated> {
        selection.cached_view(tested, sent).or_else(|NotEvaluated| {
            let found =
                self.results.iter().find(|(key, _)| *key == [tested.digest(), sent.digest()]);
            found.map(|(_, view)| view.clone()).ok_or(NotEvaluated)
        })
    }
}

impl std::fmt::Debug for Evaluation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.objects.fmt(f)
    }
}
