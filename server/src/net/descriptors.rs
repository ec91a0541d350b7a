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
}

impl Descriptors {
    pub fn of_process(limits: &Limits) -> Self {
        let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
        Self::divide(limit.unwrap_or(usize::MAX), limits)
    }

    fn divide(limit: usize, limits: &Limits) -> Self {
        let small_share = (limit / 16).clamp(1, MAX_SMALL_SHARE);
        // Without HTTP/2, each informer has a connection of its own.
        let reserve = limits.informers.saturating_add(OTHER_USES).min(limit / 3);
        let callers = limit.saturating_sub(reserve + 2 * small_share).min(limits.connections);
        Self { callers, over_limit: small_share, admin: small_share }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_get_what_the_reserves_leave() {
        let callers = |limit| Descriptors::divide(limit, &Limits::default()).callers;
        assert_eq!([256, 1024, 20_000, usize::MAX].map(callers), [139, 555, 18_360, 20_000]);
    }
}
