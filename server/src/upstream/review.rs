//! TokenReviews and SubjectAccessReviews, paced so that no crowd of callers floods the apiserver.

use std::{sync::Arc, time::Duration};

use http::{Request, header};
use kube::client::Body;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Api, api::Failure, backoff::Backoff};
use crate::{
    auth::User,
    error::{Error, Reason},
    metrics::Metrics,
    quota::{FairLimiter, Lane, Limit, Limits, Turn, limit},
};

const TOKEN_REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";
const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
const PATIENCE: Duration = Duration::from_secs(5);
/// No apiserver restarts faster than this.
const READY_FOR: Duration = Duration::from_secs(1);
/// How many seconds' worth of bad tokens may come at once.
const BURST: Duration = Duration::from_secs(5);

pub(crate) struct Reviewer {
    api: Arc<Api>,
    metrics: Arc<Metrics>,
    audiences: Vec<String>,
    bad_tokens_per_second: Limit,
    turns: FairLimiter,
    state: Mutex<State>,
}

struct State {
    ready_at: Option<Instant>,
    /// While the apiserver is in trouble, reviews fail at once until this time.
    outage: Option<(Failure, Instant)>,
    backoff: Backoff,
    /// Each bad token moves this further into the future.
    bad_tokens_paid_at: Instant,
}

impl State {
    fn outage(&self) -> Option<&Failure> {
        self.outage
            .as_ref()
            .filter(|(_, until)| Instant::now() < *until)
            .map(|(failure, _)| failure)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Review {
    status: Verdict,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Verdict {
    allowed: bool,
    authenticated: bool,
    user: User,
    audiences: Vec<String>,
}

impl Reviewer {
    pub fn new(
        api: Arc<Api>,
        metrics: Arc<Metrics>,
        audiences: Vec<String>,
        limits: &Limits,
    ) -> Self {
        let state = State {
            ready_at: None,
            outage: None,
            backoff: Backoff::default(),
            bad_tokens_paid_at: Instant::now(),
        };
        Self {
            api,
            metrics,
            audiences,
            bad_tokens_per_second: limit!(limits.bad_tokens_per_second, "per second"),
            turns: FairLimiter::new(),
            state: Mutex::new(state),
        }
    }

    /// Fails while too many tokens have lately been bad.
    pub fn admit_stranger(&self) -> Result<(), Error> {
        if self.state.lock().bad_tokens_paid_at <= Instant::now() + BURST {
            return Ok(());
        }
        Err(self.bad_tokens_per_second.exhausted("the rate of bad tokens"))
    }

    #[tracing::instrument(name = "token review", skip_all)]
    pub async fn token(&self, token: &str, stranger: bool) -> Result<Option<User>, Error> {
        let _turn = self.turn(if stranger { Lane::NewTokens } else { Lane::KnownTokens }).await?;
        if stranger {
            self.admit_stranger()?;
        }
        let answer = self.user_of(token).await;
        // An apiserver that is not ready is asked too, but one in an outage is not.
        let mut state = self.state.lock();
        if stranger && !matches!(answer, Ok(Some(_))) && state.outage().is_none() {
            let price =
                Duration::from_secs(1).div_f64(self.bad_tokens_per_second.max.max(1) as f64);
            state.bad_tokens_paid_at = Instant::now().max(state.bad_tokens_paid_at) + price;
        }
        answer
    }

    async fn user_of(&self, token: &str) -> Result<Option<User>, Error> {
        // The apiserver's own audience has no known name, so it takes a review of its own.
        let own = std::iter::once(&[][..]);
        for audiences in own.chain((!self.audiences.is_empty()).then_some(&*self.audiences)) {
            let review = json!({ "spec": { "token": token, "audiences": audiences } });
            let is_addressed = |verdict: &Verdict| {
                audiences.is_empty() || verdict.audiences.iter().any(|a| audiences.contains(a))
            };
            let accepts = |verdict: &Verdict| verdict.authenticated && is_addressed(verdict);
            match self.decide("token", TOKEN_REVIEWS, &review, accepts).await {
                Ok(None) => {}
                answer => return Ok(answer?.map(|verdict| verdict.user)),
            }
        }
        Ok(None)
    }

    #[tracing::instrument(name = "access review", skip_all)]
    pub async fn access(&self, user: &User, attributes: Value) -> Result<Option<()>, Error> {
        let turn = self.turn(Lane::User(user.name.clone())).await?;
        let mut spec = json!(user);
        spec["resourceAttributes"] = attributes;
        let verdict = self
            .decide("access", ACCESS_REVIEWS, &json!({ "spec": spec }), |verdict| verdict.allowed)
            .await?;
        if verdict.is_none() {
            turn.end_in_refusal();
        }
        Ok(verdict.map(drop))
    }

    async fn turn(&self, lane: Lane) -> Result<Turn, Error> {
        let crowded = || {
            Error::new(
                Reason::UpstreamUnavailable,
                "cannot check the caller's rights: too many reviews are waiting",
            )
        };
        self.turns.take(lane).await.ok_or_else(crowded)
    }

    /// A starting apiserver refuses everything, and a refusal ends a stream for good. So one counts
    /// only if the apiserver was ready just before.
    async fn decide(
        &self,
        kind: &'static str,
        path: &str,
        review: &Value,
        accepts: impl Fn(&Verdict) -> bool,
    ) -> Result<Option<Verdict>, Error> {
        let mut was_ready = self.state.lock().ready_at.is_some_and(|at| at.elapsed() < READY_FOR);
        loop {
            if let Some(failure) = self.state.lock().outage() {
                return Err(unanswered(failure));
            }
            let answer =
                self.post(path, review).await.map(|verdict| Some(verdict).filter(&accepts));
            let result = answer.as_ref().map_or("unanswered", |verdict| {
                if verdict.is_some() { "accepted" } else { "refused" }
            });
            self.metrics.reviews(kind, result).inc();
            match answer {
                Ok(Some(verdict)) => return Ok(Some(verdict)),
                Ok(None) if was_ready => return Ok(None),
                Err(failure) if failure.code() == Some(403) && was_ready => {
                    return Err(missing_rule());
                }
                Err(failure) if failure.code() != Some(403) => return Err(self.failed(&failure)),
                _ => self.check_ready().await.map_err(|failure| self.failed(&failure))?,
            }
            was_ready = true;
        }
    }

    async fn post(&self, path: &str, review: &Value) -> Result<Verdict, Failure> {
        let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
        let response = self
            .api
            .open(request.body(Body::from(review.to_string().into_bytes())), PATIENCE)
            .await?;
        let body = self.api.read_all(response.into_body(), PATIENCE, 4 << 20).await?;
        self.state.lock().backoff.reset();
        Ok(serde_json::from_slice::<Review>(&body)?.status)
    }

    async fn check_ready(&self) -> Result<(), Failure> {
        let asked = Instant::now();
        if !self.api.is_ready(PATIENCE).await? {
            return Err(Failure::NotReady);
        }
        self.state.lock().ready_at = Some(asked);
        Ok(())
    }

    fn failed(&self, failure: &Failure) -> Error {
        let mut state = self.state.lock();
        // Other failures are about one review, which must not cost the other callers theirs.
        let is_outage = failure.code().is_none_or(|code| matches!(code, 401 | 429 | 500..))
            && *failure != Failure::NotReady;
        if is_outage && state.outage().is_none() {
            tracing::warn!(error = %failure, "a review went unanswered");
            let until = Instant::now() + state.backoff.next(failure.retry_after());
            state.outage = Some((failure.clone(), until));
        }
        unanswered(failure)
    }
}

fn unanswered(failure: &Failure) -> Error {
    Error::new(Reason::UpstreamUnavailable, format!("cannot check the caller's rights: {failure}"))
}

fn missing_rule() -> Error {
    let message =
        "the gateway may not review its callers; bind it to the ClusterRole system:auth-delegator";
    Error::new(Reason::GatewayForbidden, message)
}
