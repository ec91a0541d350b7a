//! TokenReviews and SubjectAccessReviews, rate-limited so that callers cannot flood the apiserver.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use http::{Request, header};
use jiff::Timestamp;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec},
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use tracing::{Instrument, info_span};

use super::{Api, api::Failure, jwt, verdict};
use crate::{
    error::{Error, Reason},
    metrics::Metrics,
    quota::{FairLimiter, Limit, Limits, Seat, limit},
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a good `/readyz` is trusted. No apiserver restarts faster than this.
const READY_FOR: Duration = Duration::from_secs(1);
/// How many seconds' worth of bad tokens may come at once.
const BAD_TOKEN_BURST: Duration = Duration::from_secs(5);
/// With six seats to a queue, this allows a user 200 denials a second.
const DELAY_AFTER_DENIAL: Duration = Duration::from_millis(30);
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const MAX_FAILING_TOKENS: usize = 1 << 14;
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The reviews that authentication and authorization rest on. An error is no verdict.
pub(crate) trait Reviewer: Send + Sync {
    /// Fails while too many tokens have lately been bad.
    fn admit_new_token(&self) -> Result<(), Error>;

    /// `None` if the token is bad. A token `is_new` unless it has been accepted before.
    fn review_token<'a>(&'a self, token: &'a str, is_new: bool) -> Verdict<'a, Option<UserInfo>>;

    fn review_access(&self, spec: SubjectAccessReviewSpec) -> Verdict<'_, bool>;
}

type Verdict<'a, T> = BoxFuture<'a, Result<T, Error>>;

pub(crate) struct ApiReviewer {
    api: Arc<Api>,
    metrics: Arc<Metrics>,
    audiences: Vec<String>,
    bad_token_rate: Limit,
    limiter: FairLimiter<Queue>,
    failing_tokens: quick_cache::sync::Cache<blake3::Hash, ()>,
    state: Mutex<State>,
}

#[derive(PartialEq, Eq, Hash)]
enum Queue {
    NewTokens,
    KnownTokens,
    /// Those whose last review got no verdict. A hanging webhook holds up only these.
    FailingTokens,
    User(Option<String>),
}

#[derive(Default)]
struct State {
    ready_at: Option<Instant>,
    /// When the first review failed since the apiserver last answered one.
    failing_since: Option<Instant>,
    logged_at: Option<Instant>,
    /// A leaky bucket: each bad token moves this time further into the future.
    bad_tokens_drain_at: Option<Instant>,
}

impl Reviewer for ApiReviewer {
    fn admit_new_token(&self) -> Result<(), Error> {
        match self.state.lock().bad_tokens_drain_at > Some(Instant::now() + BAD_TOKEN_BURST) {
            true => Err(self.bad_token_rate.exhausted("the rate of bad tokens")),
            false => Ok(()),
        }
    }

    fn review_token<'a>(&'a self, token: &'a str, is_new: bool) -> Verdict<'a, Option<UserInfo>> {
        let review = async move {
            let hash = blake3::hash(token.as_bytes());
            let queue = match (self.failing_tokens.contains_key(&hash), is_new) {
                (true, _) => Queue::FailingTokens,
                (false, true) => Queue::NewTokens,
                (false, false) => Queue::KnownTokens,
            };
            let seat = self.seat(queue).await?;
            is_new.then(|| self.admit_new_token()).transpose()?;
            let user = self.user_of(token).await;
            match user {
                Err(Failure::Timeout | Failure::NoVerdict(_)) => {
                    self.failing_tokens.insert(hash, ())
                }
                _ => drop(self.failing_tokens.remove(&hash)),
            }
            if is_new && matches!(user, Ok(None) | Err(Failure::NoVerdict(_) | Failure::NotReady)) {
                let cost = Duration::from_secs(1).div_f64(self.bad_token_rate.max.max(1) as f64);
                let drain_at = &mut self.state.lock().bad_tokens_drain_at;
                *drain_at = (*drain_at).max(Some(Instant::now())).map(|at| at + cost);
            }
            user.map_err(|failure| self.failed(&failure, seat))
        };
        Box::pin(review.instrument(info_span!("token review")))
    }

    fn review_access(&self, spec: SubjectAccessReviewSpec) -> Verdict<'_, bool> {
        let review = async move {
            let seat = self.seat(Queue::User(spec.user.clone())).await?;
            let review = SubjectAccessReview { spec, ..Default::default() };
            let judge =
                |review: SubjectAccessReview| verdict::of_access(review.status.unwrap_or_default());
            match self.decide("access", &review, judge).await {
                Ok(Some(())) => return Ok(true),
                Ok(None) => seat.throttle_queue(DELAY_AFTER_DENIAL),
                Err(failure) => return Err(self.failed(&failure, seat)),
            }
            Ok(false)
        };
        Box::pin(review.instrument(info_span!("access review")))
    }
}

impl ApiReviewer {
    pub fn new(
        api: Arc<Api>,
        metrics: Arc<Metrics>,
        audiences: Vec<String>,
        limits: &Limits,
    ) -> Self {
        let bad_token_rate = limit!(limits.bad_tokens_per_second, "per second");
        let (limiter, state) = (FairLimiter::new(), Mutex::default());
        let failing_tokens = quick_cache::sync::Cache::new(MAX_FAILING_TOKENS);
        Self { api, metrics, audiences, bad_token_rate, limiter, failing_tokens, state }
    }

    #[allow(
        clippy::useless_conversion,
        reason = "`token` is an Option in older k8s-openapi versions"
    )]
    async fn user_of(&self, token: &str) -> Result<Option<UserInfo>, Failure> {
        // The apiserver's own audience has no known name, so it takes a review that names none.
        let mut attempts = vec![None];
        if !self.audiences.is_empty() {
            let is_likelier = jwt::has_audience(token, &self.audiences);
            attempts.insert(if is_likelier { 0 } else { 1 }, Some(&*self.audiences));
        }
        let has_expired = || jwt::expiry(token).is_some_and(|expiry| expiry < Timestamp::now());
        let mut user = Ok(None);
        for audiences in attempts {
            let spec = TokenReviewSpec {
                token: token.to_owned().into(),
                audiences: audiences.map(Vec::from),
            };
            let judge = |review: TokenReview| {
                let verdict = verdict::of_token(review.status.unwrap_or_default(), audiences);
                // The error is logged, and a webhook may have quoted the token in it.
                verdict.map_err(|error| error.replace(token, "<token>"))
            };
            match self.decide("token", &TokenReview { spec, ..Default::default() }, judge).await {
                Ok(None) => {}
                Err(Failure::NoVerdict(_)) if has_expired() => {}
                Err(failure @ Failure::NoVerdict(_)) => user = Err(failure),
                decided => return decided,
            }
        }
        user
    }

    async fn seat(&self, queue: Queue) -> Result<Seat, Error> {
        self.limiter.acquire(queue).await.ok_or_else(|| no_verdict("too many reviews are waiting"))
    }

    /// A starting apiserver denies everything, and a denial ends a stream for good. So a denial
    /// counts only if `/readyz` was good just before; otherwise that is checked, and the review repeated.
    async fn decide<R: Review, T>(
        &self,
        kind: &'static str,
        review: &R,
        judge: impl Fn(R) -> Result<Option<T>, String>,
    ) -> Result<Option<T>, Failure> {
        let mut was_ready = self.state.lock().ready_at.is_some_and(|at| at.elapsed() < READY_FOR);
        loop {
            let verdict =
                self.post(review).await.and_then(|r| judge(r).map_err(Failure::NoVerdict));
            let (result, is_denial) = match &verdict {
                Ok(Some(_)) => ("accepted", false),
                Ok(None) => ("refused", true),
                Err(failure) => ("unanswered", failure.code() == Some(403)),
            };
            self.metrics.reviews(kind, result).inc();
            if was_ready || !is_denial {
                return verdict;
            }
            let asked_at = Instant::now();
            self.api.is_ready(TIMEOUT).await?.then_some(()).ok_or(Failure::NotReady)?;
            (self.state.lock().ready_at, was_ready) = (Some(asked_at), true);
        }
    }

    async fn post<R: Review>(&self, review: &R) -> Result<R, Failure> {
        let request = Request::post(format!("/apis/{}/{}", R::API_VERSION, R::URL_PATH_SEGMENT))
            .header(header::CONTENT_TYPE, "application/json")
            .body(serde_json::to_vec(review)?.into());
        let response = self.api.open(request, TIMEOUT).await?;
        let body = self.api.read_all(response.into_body(), TIMEOUT, 4 << 20).await?;
        self.state.lock().failing_since = None;
        Ok(serde_json::from_slice(&body)?)
    }

    /// A review that the apiserver failed keeps its seat for a while. So one failure delays no other
    /// caller, and many failures slow all reviews down.
    fn failed(&self, failure: &Failure, seat: Seat) -> Error {
        let mut state = self.state.lock();
        if state.logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            state.logged_at = Some(Instant::now());
            tracing::warn!(error = %failure, "a review went unanswered");
        }
        if let Failure::Transport(_) | Failure::Status { code: 401 | 429 | 500.., .. } = failure {
            let failing_for = state.failing_since.get_or_insert_with(Instant::now).elapsed();
            let backoff = failing_for.clamp(MIN_BACKOFF, MAX_BACKOFF);
            let delay = backoff.max(failure.retry_after().unwrap_or_default());
            seat.hold(delay);
            return Error { retry_after: Some(delay), ..no_verdict(failure) };
        }
        seat.throttle_queue(DELAY_AFTER_DENIAL);
        match failure {
            Failure::Status { code: 403, .. } => missing_role(),
            // The webhook's address and message are not for a caller who may be anybody.
            Failure::NoVerdict(_) => {
                no_verdict("an authenticator or authorizer of the apiserver failed")
            }
            _ => no_verdict(failure),
        }
    }
}

trait Review: k8s_openapi::Resource + Serialize + DeserializeOwned {}
impl Review for TokenReview {}
impl Review for SubjectAccessReview {}

fn no_verdict(cause: impl std::fmt::Display) -> Error {
    Error::new(Reason::UpstreamUnavailable, format!("cannot check the caller's rights: {cause}"))
}

fn missing_role() -> Error {
    let message =
        "the gateway may not review its callers; bind it to the ClusterRole system:auth-delegator";
    Error::new(Reason::GatewayForbidden, message)
}
