//! The namespaces of a merged informer, and whether its caller may see each.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use smol_str::SmolStr;
use tokio::{sync::Semaphore, task::JoinSet, time::sleep};

use crate::{
    auth::{self, Grant, GrantStatus, Subject},
    cache::Floor,
    error::{Error, Reason},
    upstream::Scope,
};

const MAX_CONCURRENT_REVIEWS: usize = 4;
/// A namespace that is refused is tried again less and less often, down to this.
const MAX_RETRY: Duration = Duration::from_secs(60);
const MAX_NAMED: usize = 10;

pub(super) struct Member {
    pub state: State,
    /// Whether the merged cache holds its objects, however old they are.
    pub is_merged: bool,
    /// While it is attached: what its source must reach before its objects are taken. A client may have
    /// seen them on another source or replica, and would otherwise see them go back in time.
    pub floor: Option<Floor>,
    retry: Duration,
}

pub(super) enum State {
    /// For a review, or for its next turn after this error.
    Waiting(Attempt, Option<Arc<Error>>),
    /// It needs a source.
    Allowed(Option<Arc<Grant>>),
    /// Its objects have yet to be taken from the source with this id.
    Attached(Option<Arc<Grant>>, u64),
    /// It takes that source's changes.
    Following(Option<Arc<Grant>>, u64),
}

/// Dropping it cancels the review.
pub(super) struct Attempt(tokio::task::AbortHandle);

impl Drop for Attempt {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Member {
    pub fn follows(&self, source: u64) -> bool {
        matches!(self.state, State::Following(_, id) if id == source)
    }

    /// It has missed changes of this source, if it follows that.
    pub fn fall_behind(&mut self, source: u64) {
        if self.follows(source) {
            self.state = State::Attached(self.state.grant().cloned(), source);
        }
    }
}

impl State {
    pub fn source(&self) -> Option<u64> {
        match self {
            Self::Attached(_, source) | Self::Following(_, source) => Some(*source),
            Self::Waiting(..) | Self::Allowed(_) => None,
        }
    }

    pub fn grant(&self) -> Option<&Arc<Grant>> {
        match self {
            Self::Allowed(grant) | Self::Attached(grant, _) | Self::Following(grant, _) => {
                grant.as_ref()
            }
            Self::Waiting(..) => None,
        }
    }

    pub fn grant_status(&self) -> GrantStatus {
        self.grant().map_or(GrantStatus::Allowed, |grant| grant.status())
    }

    /// Why it is left out, if it is.
    pub fn refusal(&self) -> Option<&Arc<Error>> {
        match self {
            Self::Waiting(_, error) => error.as_ref().filter(|error| is_refusal(error)),
            _ => None,
        }
    }
}

pub(super) fn is_refusal(error: &Error) -> bool {
    matches!(error.reason, Reason::Forbidden | Reason::GatewayForbidden)
}

pub(super) struct Members {
    pub by_name: BTreeMap<SmolStr, Member>,
    reviews: Reviews,
}

type Reviewed = Result<Option<Arc<Grant>>, Error>;

struct Reviews {
    /// The merged informer's.
    scope: Scope,
    /// `None` if the caller may see every namespace.
    subject: Option<Subject>,
    running: JoinSet<(SmolStr, Reviewed)>,
    permits: Arc<Semaphore>,
}

impl Members {
    pub fn new(scope: Scope, subject: Option<Subject>) -> Self {
        let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_REVIEWS));
        let reviews = Reviews { scope, subject, running: JoinSet::new(), permits };
        Self { by_name: BTreeMap::new(), reviews }
    }

    /// Makes these the members. Returns the former ones whose objects are still merged.
    pub fn set(&mut self, names: BTreeSet<SmolStr>) -> Vec<SmolStr> {
        let gone = self.by_name.extract_if(.., |name, _| !names.contains(name));
        let gone = gone.filter(|(_, member)| member.is_merged).map(|(name, _)| name).collect();
        for name in names {
            self.by_name.entry(name).or_insert_with_key(|name| {
                let state = match self.reviews.subject {
                    Some(_) => State::Waiting(self.reviews.start(name, Duration::ZERO), None),
                    None => State::Allowed(None),
                };
                Member { state, is_merged: false, floor: None, retry: auth::RETRY }
            });
        }
        gone
    }

    /// Has a member start over after a while, because of this error.
    pub fn retry(&mut self, name: &SmolStr, error: Error) {
        let Some(member) = self.by_name.get_mut(name) else { return };
        member.state = State::Waiting(self.reviews.start(name, member.retry), Some(error.into()));
        member.retry = MAX_RETRY.min(2 * member.retry);
    }

    /// A user who has lost one permission may have another that covers the namespace.
    pub fn review_revoked(&mut self) {
        for (name, member) in &mut self.by_name {
            if let GrantStatus::Revoked(_) = member.state.grant_status() {
                member.state = State::Waiting(self.reviews.start(name, Duration::ZERO), None);
            }
        }
    }

    /// Waits for an attempt, and takes its result. Cancel-safe.
    pub async fn next_attempt(&mut self) {
        let finished = match self.reviews.running.join_next_with_id().await {
            Some(finished) => finished,
            None => std::future::pending().await,
        };
        let mut next = Some(finished);
        while let Some(finished) = next {
            if let Ok((id, (name, result))) = finished
                && let Some(Member { state, .. }) = self.by_name.get_mut(&name)
                && matches!(state, State::Waiting(attempt, _) if attempt.0.id() == id)
            {
                match result {
                    Ok(grant) => *state = State::Allowed(grant),
                    Err(error) => self.retry(&name, error),
                }
            }
            next = self.reviews.running.try_join_next_with_id();
        }
    }
}

impl Reviews {
    fn start(&mut self, name: &SmolStr, delay: Duration) -> Attempt {
        let scope = Scope { namespace: name.clone(), ..self.scope.clone() };
        let (subject, permits) = (self.subject.clone(), self.permits.clone());
        Attempt(self.running.spawn(async move {
            sleep(delay).await;
            let _permit = permits.acquire().await;
            let grant = match subject {
                Some(it) => it.authorize_watch(&scope.resource, &scope.selection()).await.map(Some),
                None => Ok(None),
            };
            (scope.namespace, grant)
        }))
    }
}

/// Names the first few of the namespaces that are left out, and says why the first is.
pub(super) fn describe(left_out: &BTreeMap<SmolStr, Arc<Error>>) -> Option<Error> {
    let first = left_out.values().next()?;
    let names = Vec::from_iter(left_out.keys().take(MAX_NAMED).cloned()).join(", ");
    let more = match left_out.len().saturating_sub(MAX_NAMED) {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let message = format!("namespaces that are left out: {names}{more}; {}", first.message);
    Some(Error::new(first.reason, message))
}
