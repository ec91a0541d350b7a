//! Divides the process's file descriptors, so that callers cannot take those that the probes and
//! the apiserver's client need.

use rustix::process::{Resource, getrlimit};

use crate::quota::Limits;

/// For listeners, files, discovery, reviews and lists.
const OTHER_USES: usize = 128;
const MAX_SMALL_SHARE: usize = 256;

/// How many connections of each kind may be open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptors {
    pub callers: usize,
    /// Accepted only to be told of the limit.
    pub over_limit: usize,
    pub admin: usize,
    /// To the apiserver, for the requests that are passed to it.
    pub passed: usize,
}

impl Descriptors {
    pub fn of_process(limits: &Limits, passes_requests: bool) -> Self {
        let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
        Self::divide(limit.unwrap_or(usize::MAX), limits, passes_requests)
    }

    fn divide(limit: usize, limits: &Limits, passes_requests: bool) -> Self {
        let small_share = (limit / 16).clamp(1, MAX_SMALL_SHARE);
        // Without HTTP/2, each informer has a connection of its own.
        let reserve = limits.informers.saturating_add(OTHER_USES).min(limit / 3);
        let rest = limit.saturating_sub(reserve + 2 * small_share);
        let callers = if passes_requests { rest / 2 } else { rest }.min(limits.connections);
        Self { callers, over_limit: small_share, admin: small_share, passed: rest - callers }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_get_what_the_reserves_leave() {
        let callers = |limit| Descriptors::divide(limit, &Limits::default(), false).callers;
        assert_eq!([256, 1024, 20_000, usize::MAX].map(callers), [139, 555, 18_360, 20_000]);
        let Descriptors { callers, passed, .. } =
            Descriptors::divide(1024, &Limits::default(), true);
        assert_eq!((callers, passed), (277, 278));
    }
}
