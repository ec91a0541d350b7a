//! References that have no informer yet, and when to try them again.

use std::{collections::BTreeSet, future::pending, time::Duration};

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

    pub fn forget(&mut self, id: Id) {
        self.untried.remove(&id);
        self.tried.remove(&id);
    }

    /// Completes when those that were tried are `untried` again. Cancel-safe.
    pub async fn until_due(&mut self, discovery: &Discovery) {
        let Some(known) = self.known.as_ref().filter(|_| !self.tried.is_empty()) else {
            return pending().await;
        };
        tokio::select! {
            _ = discovery.change_from(known) => {}
            () = sleep_until(self.retry_at.unwrap_or_else(Instant::now)), if self.retry_at.is_some() => {}
        }
        self.untried.append(&mut self.tried);
        (self.known, self.retry_at) = (None, None);
    }
}
