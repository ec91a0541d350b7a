//! Answers who a caller is and what they may do, from a cache or from the apiserver. It fails closed.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use super::{Access, Credentials, User, Validity, memo::Memo};
use crate::{
    error::{Error, Quoted, Reason},
    upstream::Reviewer,
};

pub(crate) struct Authorizer {
    reviewer: Arc<Reviewer>,
    users: Memo<Arc<User>>,
    rights: Memo<()>,
}

impl Authorizer {
    pub fn new(reviewer: Reviewer, recheck: Duration) -> Self {
        Self { reviewer: reviewer.into(), users: Memo::new(recheck), rights: Memo::new(recheck) }
    }

    /// Credentials that were `accepted_before` are reviewed even in a flood of bad tokens.
    pub async fn identify(
        &self,
        credentials: &Arc<Credentials>,
        accepted_before: bool,
    ) -> Result<(Arc<User>, Validity), Error> {
        if credentials.token.is_none() && credentials.certificate.is_none() {
            let message = "send a Kubernetes token as \"authorization: Bearer TOKEN\", or a client certificate";
            return Err(Error::new(Reason::Unauthenticated, message));
        }
        let stranger = !accepted_before && !self.users.has_accepted(&credentials.fingerprint);
        if stranger && credentials.certificate.is_none() {
            // Refused here, a flood cannot push good tokens out of the cache either.
            self.reviewer.admit_stranger()?;
        }
        let ask = || identify(self.reviewer.clone(), credentials.clone(), stranger);
        self.users.get(credentials.fingerprint, ask).await?.ok_or_else(|| {
            let message = match credentials.token {
                Some(_) => "the apiserver does not accept the token: it is wrong, expired or for another audience",
                None => "the client certificate has expired, is no longer trusted, or has no common name",
            };
            Error::new(Reason::Unauthenticated, message)
        })
    }

    /// Returns the first of the alternatives that the user is allowed.
    pub async fn authorize<'a>(
        &self,
        user: &Arc<User>,
        ladder: &'a [Access],
    ) -> Result<(&'a Access, Validity), Error> {
        let mut unanswered = None;
        for access in ladder {
            let answer = async {
                let Some(grant) = self.ask(user, access).await? else { return Ok(None) };
                match access.companion() {
                    Some(companion) => {
                        Ok(self.ask(user, &companion).await?.map(|also| grant.and(also)))
                    }
                    None => Ok(Some(grant)),
                }
            };
            match answer.await {
                Ok(Some(grant)) => return Ok((access, grant)),
                Ok(None) => {}
                Err(error) => unanswered = Some(error),
            }
        }
        Err(unanswered.unwrap_or_else(|| {
            let wanted = ladder.last().map(Access::to_string).unwrap_or_default();
            let message = format!(
                "the user {} may not {wanted}; bind them to a role that allows it",
                Quoted(&user.name)
            );
            Error::new(Reason::Forbidden, message)
        }))
    }

    async fn ask(&self, user: &Arc<User>, access: &Access) -> Result<Option<Validity>, Error> {
        let ask = || {
            let (reviewer, user, attributes) =
                (self.reviewer.clone(), user.clone(), access.attributes());
            async move { reviewer.access(&user, attributes).await }
        };
        Ok(self.rights.get(fingerprint(&(user, access)), ask).await?.map(|((), grant)| grant))
    }
}

/// A key of fixed size, however long the names and selectors are.
fn fingerprint(question: &impl Hash) -> blake3::Hash {
    struct Strong(blake3::Hasher);

    impl Hasher for Strong {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        fn finish(&self) -> u64 {
            self.0.count()
        }
    }

    let mut hasher = Strong(blake3::Hasher::new());
    question.hash(&mut hasher);
    hasher.0.finalize()
}

/// A certificate counts before a token, as at the apiserver.
async fn identify(
    reviewer: Arc<Reviewer>,
    credentials: Arc<Credentials>,
    stranger: bool,
) -> Result<Option<Arc<User>>, Error> {
    let certificate =
        credentials.certificate.as_ref().filter(|certificate| certificate.is_trusted());
    let user = match (
        certificate.and_then(|certificate| User::of_certificate(certificate.leaf())),
        &credentials.token,
    ) {
        (None, Some(token)) => reviewer.token(token, stranger).await?,
        (user, _) => user,
    };
    Ok(user.map(Arc::new))
}
