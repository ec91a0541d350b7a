//! A user without their credentials, for an informer that outlasts the call that started it. Each
//! call that reads the informer still has its own credentials checked.

use std::sync::Arc;

use tokio::sync::watch;

use super::{Access, Authorizer, Grant, Reuse, User, Verb, authorizer::fingerprint};
use crate::{
    error::Error,
    model::{Digest, Resource},
    query::Selection,
};

#[derive(Clone)]
pub(crate) struct Subject {
    authorizer: Arc<Authorizer>,
    user: Arc<User>,
    changes: watch::Sender<()>,
}

impl Subject {
    pub(super) fn new(authorizer: Arc<Authorizer>, user: Arc<User>) -> Self {
        Self { authorizer, user, changes: watch::Sender::new(()) }
    }

    /// Equal only for users whom the apiserver cannot tell apart.
    pub fn digest(&self) -> Digest {
        Digest::of(fingerprint(&self.user).as_bytes())
    }

    pub async fn authorize_watch(
        &self,
        resource: &Arc<Resource>,
        selection: &Selection,
    ) -> Result<Arc<Grant>, Error> {
        let (alternatives, reuse) =
            (Access::alternatives(Verb::Watch, resource, selection), Reuse::UntilRenewal);
        let (access, validity) =
            self.authorizer.authorize(&self.user, &alternatives, reuse).await?;
        let question = Arc::new((self.authorizer.clone(), self.user.clone(), [access.clone()]));
        let renew = move || {
            let question = question.clone();
            async move {
                let (authorizer, user, access) = &*question;
                Ok(authorizer.authorize(user, access, reuse).await?.1)
            }
        };
        Ok(Grant::new(validity, renew, self.changes.clone()))
    }

    /// Signals whenever one of its grants changes its status.
    pub fn grant_changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }
}
