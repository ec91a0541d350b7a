//! References that have no informer yet, and when to try them again.

use std::{collections::BTreeSet, time::Duration};

use futures::future::OptionFuture;
use tokio::time::{Instant, sleep_until};

use super::table::Id;
use crate::upstream::{Answer, Discovery};

/// For trouble that discovery would not show the end of.
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Waiting {
    pub untried: BTreeSet<Id>,
    tried: BTreeSet<Id>,
    /// The oldest answer from discovery that any of `tried` went by.
    known: Option<Answer>,
    retry_at: Option<Instant>,
}

impl Waiting {
    pub fn postpone(&mut self, id: Id, answer: &Answer, by_timer: bool) {
        self.tried.insert(id);
        self.known.get_or_insert_with(|| answer.clone());
        if by_timer {
            self.retry_at.get_or_insert_with(|| Instant::now() + RETRY);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Id> {
        self.untried.iter().chain(&self.tried).copied()
    }

    pub fn forget(&mut self, id: Id) {
        self.untried.remove(&id);
        self.tried.remove(&id);
    }

    /// Completes when it is time to [`Waiting::release`]. `None` if nothing waits.
    pub fn until_due(&self, discovery: &Discovery) -> Option<impl Future<Output = ()> + use<>> {
        let known = self.known.as_ref().filter(|_| !self.tried.is_empty())?.clone();
        let (discovery, retry) = (discovery.clone(), self.retry_at.map(sleep_until));
        Some(async move {
            tokio::select! {
                _ = discovery.change_from(&known) => {}
                Some(()) = OptionFuture::from(retry) => {}
            }
        })
    }

    pub fn release(&mut self) {
        self.untried.append(&mut self.tried);
        (self.known, self.retry_at) = (None, None);
    }
}
