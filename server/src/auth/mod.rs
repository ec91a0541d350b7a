//! Who is calling, and what the apiserver would let them see.
//!
//! Nothing here pushes. Each answer comes with a [`Grant`], and whoever holds one asks again before
//! it runs out, and sends no data without one.

mod access;
mod authority;
mod memo;
mod user;

use std::{sync::Arc, time::Duration};

pub(crate) use access::{Access, Verb};
pub(crate) use authority::Authority;
use tokio::time::{Instant, sleep, sleep_until};
pub(crate) use user::{Credentials, User};

use crate::{
    cache::Selection,
    error::{Error, Reason},
    kinds::Resource,
};

/// How soon to ask again after a review that went unanswered.
pub(crate) const RETRY: Duration = Duration::from_secs(1);

/// How long an answer of the apiserver may be relied on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    /// Asking again from here on gets a newer answer.
    pub renew_at: Instant,
    pub until: Instant,
}

impl Grant {
    fn and(self, other: Self) -> Self {
        Self { renew_at: self.renew_at.min(other.renew_at), until: self.until.min(other.until) }
    }
}

#[derive(Clone)]
pub(crate) enum Caller {
    /// The gateway itself, or anyone under `--auth none`.
    Trusted,
    Reviewed(Arc<Authority>, Arc<Credentials>),
}

impl Caller {
    /// `None` is a right that never runs out.
    pub async fn authorize(
        &self,
        verb: Verb,
        resource: &Arc<Resource>,
        selection: &Selection,
    ) -> Result<Option<Grant>, Error> {
        let Self::Reviewed(authority, credentials) = self else { return Ok(None) };
        let (user, known) = authority.identify(credentials, true).await?;
        let allowed = authority.authorize(&user, Access::ladder(verb, resource, selection)).await?;
        Ok(Some(known.and(allowed)))
    }

    pub async fn authorize_status(&self) -> Result<(), Error> {
        let Self::Reviewed(authority, credentials) = self else { return Ok(()) };
        let (user, _) = authority.identify(credentials, true).await?;
        let rule = r#": {apiGroups: ["watchgate"], resources: ["status"], verbs: ["get"]}"#;
        match authority.authorize(&user, vec![Access::status()]).await {
            Err(error) if error.reason == Reason::Forbidden => {
                Err(Error::new(error.reason, error.message + rule))
            }
            answer => answer.map(drop),
        }
    }

    /// Completes when the caller's credentials stop being valid, even on a stream without queries.
    pub async fn until_unknown(&self) -> Error {
        let Self::Reviewed(authority, credentials) = self else {
            return std::future::pending().await;
        };
        loop {
            match Box::pin(authority.identify(credentials, true)).await {
                Ok((_, grant)) => {
                    sleep_until(grant.renew_at.max(Instant::now() + RETRY / 10)).await
                }
                Err(error) if error.ends_stream() => return error,
                Err(_) => sleep(RETRY).await,
            }
        }
    }
}
