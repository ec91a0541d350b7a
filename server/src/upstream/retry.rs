//! What a reflector makes of a failure. There is no I/O here.

use std::time::Duration;

use super::{api::Failure, backoff::Backoff, registry::Scope};
use crate::{
    error::{Error, Reason},
    model::{Resource, RestMapper},
};

/// A new CRD answers 404 or 429 for a moment, which is not worth telling anyone.
const TRANSIENT_FAILURES: u32 = 2;
/// A watch that lasted this long resets the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(10);

/// Whether discovery, together with the failure of a request, proves that the kind is gone.
pub(super) fn is_unserved(kind: &Resource, failure: Option<&Failure>, mapper: &RestMapper) -> bool {
    let is_missing = matches!(failure.and_then(Failure::code), Some(403 | 404));
    mapper.has_replaced(kind) || (is_missing && mapper.rules_out(kind))
}

pub(super) struct Retry {
    pub delay: Duration,
    pub error: Error,
    /// Whether to tell even the subscribers that are waiting for the first list.
    pub is_persistent: bool,
}

#[derive(Default)]
pub(super) struct Retries {
    backoff: Backoff,
    was_forbidden: bool,
}

impl Retries {
    pub fn watched_for(&mut self, duration: Duration) {
        if duration >= STABLE_AFTER {
            self.backoff.reset();
        }
    }

    pub fn after(&mut self, failure: Failure, scope: &Scope, mapper: Option<&RestMapper>) -> Retry {
        // A starting apiserver forbids everything, so it takes two 403s from a ready one to be sure.
        let is_forbidden = failure.code() == Some(403) && mapper.is_some_and(|m| !m.provisional);
        let is_sure = std::mem::replace(&mut self.was_forbidden, is_forbidden) && is_forbidden;
        let delay = self.backoff.next(failure.retry_after());
        let error = match failure.code() {
            _ if is_sure => scope.missing_rule(),
            Some(410) => Error::new(Reason::Expired, format!("listing again, as {failure}")),
            _ => failure.into(),
        };
        Retry {
            delay,
            error,
            is_persistent: is_sure || self.backoff.failures() > TRANSIENT_FAILURES,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::config_maps;

    fn status(code: u16) -> Failure {
        Failure::Status { code, message: String::new(), retry_after: None }
    }

    #[test]
    fn only_a_ready_apiserver_proves_a_kind_gone_or_forbidden() {
        let scope = Scope { resource: config_maps().into(), namespace: "n".into() };
        for provisional in [false, true] {
            let mapper = RestMapper { provisional, ..RestMapper::default() };
            assert_eq!(is_unserved(&scope.resource, Some(&status(404)), &mapper), !provisional);
            assert!(!is_unserved(&scope.resource, Some(&status(500)), &mapper));
            let mut retries = Retries::default();
            let mut reason = || retries.after(status(403), &scope, Some(&mapper)).error.reason;
            assert_eq!(reason(), Reason::UpstreamUnavailable);
            assert_eq!(reason() == Reason::GatewayForbidden, !provisional);
        }
    }
}
