//! TokenReviews and SubjectAccessReviews, rate-limited so that callers cannot flood the apiserver.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use http::{Request, header};
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec},
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use tracing::{Instrument, info_span};

use super::{Api, api::Failure, backoff::Backoff};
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
    state: Mutex<State>,
}

#[derive(PartialEq, Eq, Hash)]
enum Queue {
    NewTokens,
    KnownTokens,
    User(Option<String>),
}

#[derive(Default)]
struct State {
    ready_at: Option<Instant>,
    /// After this failure of the apiserver, reviews fail without being sent until this time.
    outage: Option<(Failure, Instant)>,
    backoff: Backoff,
    /// A leaky bucket: each bad token moves this time further into the future.
    bad_tokens_drain_at: Option<Instant>,
}

impl State {
    fn outage(&self) -> Option<&Failure> {
        self.outage.as_ref().and_then(|(failure, end)| (Instant::now() < *end).then_some(failure))
    }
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
            let _seat =
                self.seat(if is_new { Queue::NewTokens } else { Queue::KnownTokens }).await?;
            is_new.then(|| self.admit_new_token()).transpose()?;
            let user = self.user_of(token).await;
            // During an outage the token was not sent, so it does not count against the limit.
            let (mut state, now) = (self.state.lock(), Instant::now());
            if is_new && !matches!(user, Ok(Some(_))) && state.outage().is_none() {
                let cost = Duration::from_secs(1).div_f64(self.bad_token_rate.max.max(1) as f64);
                state.bad_tokens_drain_at =
                    state.bad_tokens_drain_at.max(Some(now)).map(|at| at + cost);
            }
            user
        };
        Box::pin(review.instrument(info_span!("token review")))
    }

    fn review_access(&self, spec: SubjectAccessReviewSpec) -> Verdict<'_, bool> {
        let review = async move {
            let seat = self.seat(Queue::User(spec.user.clone())).await?;
            let review = SubjectAccessReview { spec, ..Default::default() };
            let accept = |review: SubjectAccessReview| review.status?.allowed.then_some(());
            let allowed = self.decide("access", &review, accept).await?.is_some();
            if !allowed {
                seat.throttle_queue(DELAY_AFTER_DENIAL);
            }
            Ok(allowed)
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
        Self { api, metrics, audiences, bad_token_rate, limiter, state }
    }

    #[allow(
        clippy::useless_conversion,
        reason = "`token` is an Option in older k8s-openapi versions"
    )]
    async fn user_of(&self, token: &str) -> Result<Option<UserInfo>, Error> {
        // The apiserver's own audience has no known name, so it takes a review that names none.
        let configured = Some(self.audiences.clone()).filter(|audiences| !audiences.is_empty());
        for audiences in std::iter::once(None).chain(configured.map(Some)) {
            let spec =
                TokenReviewSpec { token: token.to_owned().into(), audiences: audiences.clone() };
            let accept = |review: TokenReview| {
                let status = review.status.filter(|status| status.authenticated == Some(true))?;
                let actual = status.audiences.unwrap_or_default();
                let is_for_us =
                    audiences.as_ref().is_none_or(|a| a.iter().any(|a| actual.contains(a)));
                is_for_us.then(|| status.user.unwrap_or_default())
            };
            let review = TokenReview { spec, ..Default::default() };
            if let Some(user) = self.decide("token", &review, accept).await? {
                return Ok(Some(user));
            }
        }
        Ok(None)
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
        accept: impl Fn(R) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let mut was_ready = self.state.lock().ready_at.is_some_and(|at| at.elapsed() < READY_FOR);
        loop {
            if let Some(failure) = self.state.lock().outage() {
                return Err(no_verdict(failure));
            }
            let verdict = self.post(review).await.map(&accept);
            let label = |accepted: &Option<T>| accepted.as_ref().map_or("refused", |_| "accepted");
            self.metrics.reviews(kind, verdict.as_ref().map_or("unanswered", label)).inc();
            match verdict {
                Ok(accepted) if accepted.is_some() || was_ready => return Ok(accepted),
                Err(failure) if failure.code() != Some(403) => return Err(self.failed(&failure)),
                Err(_) if was_ready => return Err(missing_role()),
                _ => self.check_ready().await.map_err(|failure| self.failed(&failure))?,
            }
            was_ready = true;
        }
    }

    async fn post<R: Review>(&self, review: &R) -> Result<R, Failure> {
        let request = Request::post(format!("/apis/{}/{}", R::API_VERSION, R::URL_PATH_SEGMENT))
            .header(header::CONTENT_TYPE, "application/json")
            .body(serde_json::to_vec(review)?.into());
        let response = self.api.open(request, TIMEOUT).await?;
        let body = self.api.read_all(response.into_body(), TIMEOUT, 4 << 20).await?;
        self.state.lock().backoff.reset();
        Ok(serde_json::from_slice(&body)?)
    }

    async fn check_ready(&self) -> Result<(), Failure> {
        let asked_at = Instant::now();
        self.api.is_ready(TIMEOUT).await?.then_some(()).ok_or(Failure::NotReady)?;
        self.state.lock().ready_at = Some(asked_at);
        Ok(())
    }

    fn failed(&self, failure: &Failure) -> Error {
        let mut state = self.state.lock();
        // Any other failure concerns one review, and must not affect other callers.
        let is_outage = failure.code().is_none_or(|code| matches!(code, 401 | 429 | 500..))
            && *failure != Failure::NotReady;
        if is_outage && state.outage().is_none() {
            tracing::warn!(error = %failure, "a review went unanswered");
            let until = Instant::now() + state.backoff.next(failure.retry_after());
            state.outage = Some((failure.clone(), until));
        }
        no_verdict(failure)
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
