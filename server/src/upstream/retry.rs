//! What a reflector makes of a failure. There is no I/O here.

use std::time::Duration;

use super::{api::Failure, backoff::Backoff, continuity::HARMLESS_GAP, scope::Scope};
use crate::{
    error::{Error, Reason},
    model::RestMapper,
};

/// A new CRD answers 404 or 429 for a moment, which is not worth telling anyone.
const TRANSIENT_FAILURES: u32 = 2;
/// A watch that lasted this long resets the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(10);

/// How to get all objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// Where the watches are long enough and a permit is free, and otherwise in pages.
    WatchList,
    Pages,
    /// In pages, but only once a watch is allowed. The last list was wasted because it was not.
    PagesIfWatchable,
}

/// What to do after backing off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    List(Method),
    Resume,
}

/// A list is the apiserver's most expensive request, so it follows only a failure that another
/// watch from the same position would meet again.
pub(super) fn after_watch(failure: &Failure) -> Next {
    match failure {
        Failure::Status { code: 400 | 410 | 422, .. }
        | Failure::Malformed(_)
        | Failure::OutOfStep => Next::List(Method::WatchList),
        Failure::Status { message, .. } if message.contains("Too large resource version") => {
            Next::List(Method::WatchList)
        }
        _ => Next::Resume,
    }
}

/// `None` if the apiserver cannot serve watch-lists, and is to be asked for pages at once. It says
/// so with a 422 if the feature is off, and with a 500 if its etcd is too old.
pub(super) fn after_watch_list(failure: &Failure, is_first_list_of_crd: bool) -> Option<Next> {
    match failure {
        // The apiserver starts a CRD's watch cache on first use, and serves only pages until then.
        Failure::Status { code: 429, message, .. }
            if is_first_list_of_crd && message.contains("initializing") =>
        {
            None
        }
        Failure::Status { code: 401 | 403 | 404 | 429 | 502 | 503, .. } => {
            Some(Next::List(Method::WatchList))
        }
        Failure::Status { .. } | Failure::Malformed(_) => None,
        _ => Some(Next::List(Method::Pages)),
    }
}

/// Whether to ask discovery about the kind. Authorization comes first, so a 403 can hide a 404.
pub(super) fn may_be_unserved(failure: &Failure) -> bool {
    matches!(failure.code(), Some(403 | 404))
}

pub(super) struct Retry {
    pub delay: Duration,
    pub error: Error,
    /// Whether to tell subscribers that the cache is pending or stale.
    pub is_reported: bool,
}

#[derive(Default)]
pub(super) struct Retries {
    backoff: Backoff,
    /// The status code of the last failure, unless something has worked since.
    last_code: Option<u16>,
}

impl Retries {
    pub fn listed(&mut self) {
        self.last_code = None;
    }

    pub fn watched(&mut self, duration: Duration, reached_timeout: bool) {
        if reached_timeout || duration >= STABLE_AFTER {
            *self = Self::default();
        }
    }

    /// `mapper` is what discovery said just now, if it was asked and answered.
    pub fn after(
        &mut self,
        failure: Failure,
        scope: &Scope,
        mapper: Option<&RestMapper>,
        is_loaded: bool,
    ) -> Retry {
        // A starting apiserver forbids everything until it has loaded its RBAC rules. Discovery is
        // itself granted by a ClusterRoleBinding, so any answer to it shows that the cluster-wide
        // rules are in, whatever `/readyz` says.
        let knows_rules = mapper.is_some_and(|m| !m.provisional || scope.namespace.is_empty());
        let code = failure.code().filter(|code| *code != 403 || knows_rules);
        let is_repeated = std::mem::replace(&mut self.last_code, code) == code;
        let delay = self.backoff.after(&failure);
        let is_persistent = self.backoff.failures() > TRANSIENT_FAILURES;
        let (error, is_reported) = match code {
            Some(403) if is_repeated => (scope.missing_rule(), true),
            Some(410) => {
                let error = Error::new(Reason::Expired, format!("listing again, as {failure}"));
                (error, is_loaded || is_persistent)
            }
            Some(429) if !is_repeated && delay <= HARMLESS_GAP => (failure.into(), is_persistent),
            _ => (failure.into(), is_loaded || is_persistent),
        };
        Retry { delay, error, is_reported }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Content, testing::config_maps};

    fn status(code: u16) -> Failure {
        Failure::Status { code, message: String::new(), retry_after: Some(Duration::from_secs(1)) }
    }

    fn scope(namespace: &str) -> Scope {
        Scope { namespace: namespace.into(), ..Scope::whole(config_maps().into(), Content::Full) }
    }

    #[test]
    fn a_struggling_apiserver_is_not_asked_for_a_list() {
        let broken = [Failure::Timeout, Failure::EndedEarly, Failure::Transport(String::new())];
        for failure in [401, 403, 404, 429, 500, 503, 504].map(status).iter().chain(&broken) {
            assert_eq!(after_watch(failure), Next::Resume, "{failure}");
        }
        for failure in [status(410), Failure::OutOfStep] {
            assert_eq!(after_watch(&failure), Next::List(Method::WatchList));
        }
        assert_eq!(after_watch_list(&status(429), true), Some(Next::List(Method::WatchList)));
        assert_eq!([422, 500].map(|code| after_watch_list(&status(code), false)), [None, None]);
    }

    #[test]
    fn it_takes_two_403s_from_an_apiserver_that_knows_its_rules() {
        for (namespace, provisional, is_sure) in
            [("n", false, true), ("n", true, false), ("", true, true)]
        {
            let mapper = RestMapper { provisional, ..RestMapper::default() };
            let (mut retries, scope) = (Retries::default(), scope(namespace));
            let mut reason =
                |mapper| retries.after(status(403), &scope, mapper, false).error.reason;
            assert_eq!(
                [None, None, Some(&mapper)].map(&mut reason),
                [Reason::UpstreamUnavailable; 3]
            );
            assert_eq!(reason(Some(&mapper)) == Reason::GatewayForbidden, is_sure);
        }
    }

    #[test]
    fn one_short_429_does_not_make_a_cache_stale() {
        let mut retries = Retries::default();
        let mut is_reported = || retries.after(status(429), &scope(""), None, true).is_reported;
        assert_eq!([is_reported(), is_reported()], [false, true]);
    }
}
