//! Answers who a caller is and what they may do, from a cache or by a review. It fails closed.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use super::{Access, Credentials, Reuse, User, Validity, cache::ReviewCache};
use crate::{
    error::{Error, Quoted, Reason},
    upstream::Reviewer,
};

pub(crate) struct Authorizer {
    reviewer: Arc<dyn Reviewer>,
    users: ReviewCache<Arc<User>>,
    permissions: ReviewCache<()>,
    per_caller_groups: Vec<String>,
}

impl Authorizer {
    pub fn new(
        reviewer: impl Reviewer + 'static,
        recheck: Duration,
        per_caller_groups: Vec<String>,
    ) -> Self {
        let (users, permissions) = (ReviewCache::new(recheck), ReviewCache::new(recheck));
        Self { reviewer: Arc::new(reviewer), users, permissions, per_caller_groups }
    }

    /// Credentials that were `accepted_before` are exempt from the rate limit on bad tokens.
    pub async fn identify(
        &self,
        credentials: &Arc<Credentials>,
        accepted_before: bool,
        reuse: Reuse,
    ) -> Result<(Arc<User>, Validity), Error> {
        if credentials.token.is_none() && credentials.certificate.is_none() {
            let message = "send a Kubernetes token as \"authorization: Bearer TOKEN\", or a client certificate";
            return Err(Error::new(Reason::Unauthenticated, message));
        }
        let is_new = !accepted_before && !self.users.was_accepted(&credentials.fingerprint);
        if is_new && credentials.certificate.is_none() {
            // Before the cache, so that a flood of bad tokens cannot evict the good ones.
            self.reviewer.admit_new_token()?;
        }
        let review = || authenticate(self.reviewer.clone(), credentials.clone(), is_new);
        self.users.get(&credentials.fingerprint, reuse, review).await?.ok_or_else(|| {
            let message = match credentials.token {
                Some(_) => "the apiserver does not accept the token: it is wrong, expired or for another audience",
                None => "the client certificate has expired, is no longer trusted, or has no common name",
            };
            Error::new(Reason::Unauthenticated, message)
        })
    }

    /// Whom the credentials stood for when they were last reviewed. It says who pays, and no more.
    pub fn last_known(&self, credentials: &Credentials) -> Option<Arc<User>> {
        self.users.last_accepted(&credentials.fingerprint)
    }

    /// Returns one of the alternatives that the user is allowed.
    pub async fn authorize<'a>(
        &self,
        user: &Arc<User>,
        alternatives: &'a [Access],
        reuse: Reuse,
    ) -> Result<(&'a Access, Validity), Error> {
        alternatives.first().map_or(Ok(()), |access| self.check_shareable(access.group()))?;
        let mut ordered = Vec::from_iter(alternatives);
        ordered.sort_by_cached_key(|access| self.rank(user, access, reuse));
        let mut failure = None;
        for access in ordered {
            match self.review_with_prerequisite(user, access, reuse).await {
                Ok(Some(validity)) => return Ok((access, validity)),
                Ok(None) => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| {
            let wanted = alternatives.last().map(Access::to_string).unwrap_or_default();
            let user = Quoted(&user.name);
            let message =
                format!("the user {user} may not {wanted}; bind them to a role that allows it");
            Error::new(Reason::Forbidden, message)
        }))
    }

    /// What was allowed last time is tried first. For a read, what was denied is tried last. Not so
    /// for a stream, which should notice a new, wider permission: that needs only one grant.
    fn rank(&self, user: &Arc<User>, access: &Access, reuse: Reuse) -> u8 {
        let prerequisite = access.prerequisite();
        let keys =
            || std::iter::once(access).chain(&prerequisite).map(|it| fingerprint(&(user, it)));
        match reuse {
            _ if keys().all(|key| self.permissions.was_accepted(&key)) => 0,
            Reuse::UntilExpiry if keys().any(|key| self.permissions.was_denied(&key)) => 2,
            Reuse::UntilExpiry | Reuse::UntilRenewal => 1,
        }
    }

    fn check_shareable(&self, group: &str) -> Result<(), Error> {
        if !self.per_caller_groups.iter().any(|listed| listed == group) {
            return Ok(());
        }
        let message = format!(
            "the API group {} shows each caller different objects, which a shared cache cannot do \
             (--per-caller-groups); ask the apiserver directly",
            Quoted(group)
        );
        Err(Error::new(Reason::Forbidden, message))
    }

    async fn review_with_prerequisite(
        &self,
        user: &Arc<User>,
        access: &Access,
        reuse: Reuse,
    ) -> Result<Option<Validity>, Error> {
        match (self.review(user, access, reuse).await?, access.prerequisite()) {
            (Some(first), Some(also)) => {
                Ok(self.review(user, &also, reuse).await?.map(|v| v.and(first)))
            }
            (validity, _) => Ok(validity),
        }
    }

    async fn review(
        &self,
        user: &Arc<User>,
        access: &Access,
        reuse: Reuse,
    ) -> Result<Option<Validity>, Error> {
        let review = || {
            let (reviewer, spec) = (self.reviewer.clone(), user.review_of(access.attributes()));
            async move { Ok(reviewer.review_access(spec).await?.then_some(())) }
        };
        let outcome = self.permissions.get(&fingerprint(&(user, access)), reuse, review).await?;
        Ok(outcome.map(|((), validity)| validity))
    }
}

/// A cache key of fixed size, however long the names and selectors are.
pub(super) fn fingerprint(value: &impl Hash) -> blake3::Hash {
    struct Blake3(blake3::Hasher);

    impl Hasher for Blake3 {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        fn finish(&self) -> u64 {
            self.0.count()
        }
    }

    let mut hasher = Blake3(blake3::Hasher::new());
    value.hash(&mut hasher);
    hasher.0.finalize()
}

/// A certificate takes precedence over a token, as at the apiserver.
async fn authenticate(
    reviewer: Arc<dyn Reviewer>,
    credentials: Arc<Credentials>,
    is_new: bool,
) -> Result<Option<Arc<User>>, Error> {
    let certificate = credentials.certificate.as_ref().filter(|c| c.is_trusted());
    let user = match (certificate.and_then(|c| User::of_certificate(c.leaf())), &credentials.token)
    {
        (None, Some(token)) => reviewer.review_token(token, is_new).await?.map(User::from),
        (user, _) => user,
    };
    Ok(user.map(Arc::new))
}
