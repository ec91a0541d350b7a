//! The authenticated caller of one RPC, and the grants that the RPC holds.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};

use super::{
    Access, Authorizer, Credentials, Grant, GrantStatus, Reuse, Subject, User, Validity, Verb,
};
use crate::{
    error::{Error, Reason},
    model::Resource,
    query::Selection,
};

pub(crate) struct Caller {
    authorizer: Arc<Authorizer>,
    credentials: Arc<Credentials>,
    user: Arc<User>,
    /// Says that the credentials are still accepted, even on a stream that has no queries.
    identity: Arc<Grant>,
    /// Queries that rely on the same permission share one grant.
    grants: Mutex<HashMap<Access, Weak<Grant>>>,
    changes: watch::Sender<()>,
}

impl Caller {
    pub async fn authenticate(
        authorizer: Arc<Authorizer>,
        credentials: Credentials,
    ) -> Result<(Self, Arc<User>), Error> {
        let (credentials, changes) = (Arc::new(credentials), watch::Sender::new(()));
        let (user, validity) = authorizer.identify(&credentials, false, Reuse::UntilExpiry).await?;
        let identity = grant(&authorizer, &credentials, None, validity, &changes);
        let grants = Mutex::default();
        Ok((Self { authorizer, credentials, user: user.clone(), identity, grants, changes }, user))
    }

    pub fn subject(&self) -> Subject {
        Subject::new(self.authorizer.clone(), self.user.clone())
    }

    pub async fn authorize(
        &self,
        verb: Verb,
        resource: &Arc<Resource>,
        selection: &Selection,
    ) -> Result<Arc<Grant>, Error> {
        let Self { authorizer, credentials, changes, .. } = self;
        let alternatives = Access::alternatives(verb, resource, selection);
        let reuse = if verb == Verb::Watch { Reuse::UntilRenewal } else { Reuse::UntilExpiry };
        let (access, validity) = review(authorizer, credentials, &alternatives, reuse).await?;
        let mut grants = self.grants.lock();
        let is_allowed = |grant: &Arc<Grant>| matches!(grant.status(), GrantStatus::Allowed);
        if let Some(shared) = grants.get(access).and_then(Weak::upgrade).filter(is_allowed) {
            return Ok(shared);
        }
        if grants.len() == grants.capacity() {
            grants.retain(|_, grant| grant.strong_count() > 0);
        }
        let new = grant(authorizer, credentials, Some(access.clone()), validity, changes);
        grants.insert(access.clone(), Arc::downgrade(&new));
        Ok(new)
    }

    pub async fn authorize_status(&self) -> Result<(), Error> {
        let rule = r#": {apiGroups: ["watchgate"], resources: ["status"], verbs: ["get"]}"#;
        match review(&self.authorizer, &self.credentials, &[Access::status()], Reuse::UntilExpiry)
            .await
        {
            Err(error) if error.reason == Reason::Forbidden => {
                Err(Error::new(error.reason, error.message + rule))
            }
            reviewed => reviewed.map(drop),
        }
    }

    /// Signals whenever one of the caller's grants changes its status.
    pub fn grant_changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Completes when the caller's credentials are no longer accepted.
    pub async fn revoked(&self) -> Error {
        let mut changes = self.grant_changes();
        loop {
            if let GrantStatus::Revoked(error) = self.identity.status() {
                return Error::clone(&error);
            }
            changes.changed().await.ok();
        }
    }

    /// Completes when a grant is still held this long after it was revoked. A stream drops such a
    /// grant as soon as it is polled, so this means that its client has stopped reading.
    pub async fn revoked_grant_held_for(&self, period: Duration) {
        let is_revoked = |grant: &&Weak<Grant>| {
            grant.upgrade().is_some_and(|grant| matches!(grant.status(), GrantStatus::Revoked(_)))
        };
        let mut changes = self.grant_changes();
        loop {
            changes.changed().await.ok();
            let revoked: Vec<_> = self.grants.lock().values().filter(is_revoked).cloned().collect();
            if !revoked.is_empty() {
                // Boxed, so that an idle stream does not carry a timer's size.
                Box::pin(sleep(period)).await;
            }
            if revoked.iter().any(|grant| grant.strong_count() > 0) {
                return;
            }
        }
    }
}

/// Returns one of the alternatives that the caller is allowed.
async fn review<'a>(
    authorizer: &Authorizer,
    credentials: &Arc<Credentials>,
    alternatives: &'a [Access],
    reuse: Reuse,
) -> Result<(&'a Access, Validity), Error> {
    let (user, authenticated) = authorizer.identify(credentials, true, reuse).await?;
    let (access, authorized) = authorizer.authorize(&user, alternatives, reuse).await?;
    Ok((access, authenticated.and(authorized)))
}

/// Without an `access`, the grant is for the credentials alone.
fn grant(
    authorizer: &Arc<Authorizer>,
    credentials: &Arc<Credentials>,
    access: Option<Access>,
    validity: Validity,
    changes: &watch::Sender<()>,
) -> Arc<Grant> {
    let question = Arc::new((authorizer.clone(), credentials.clone(), access));
    let renew = move || {
        let question = question.clone();
        async move {
            let ((authorizer, credentials, access), reuse) = (&*question, Reuse::UntilRenewal);
            Ok(match access {
                Some(_) => review(authorizer, credentials, access.as_slice(), reuse).await?.1,
                None => authorizer.identify(credentials, true, reuse).await?.1,
            })
        }
    };
    Grant::new(validity, renew, changes.clone())
}
