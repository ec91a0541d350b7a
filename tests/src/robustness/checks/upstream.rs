//! The promises about what the gateways ask of the apiserver.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use super::{Verdict, require};
use crate::{
    RecordedRequest,
    robustness::{
        History, UpstreamLog,
        replica::{MAX_CONCURRENT_LISTS, MAX_INFORMERS_PER_KIND},
    },
};

const RATE_WINDOW: Duration = Duration::from_secs(10);
/// A probe and a check each second, short watches, and a few bursts of retries.
const MAX_REQUESTS_PER_WINDOW: usize = 40;
/// How long a request or a response may be on its way between a gateway and its proxy.
const TRANSIT_TIME: Duration = Duration::from_millis(250);

/// The load for a kind has a fixed bound, whatever the number of subscribers. An informer has one
/// watch, and lists after a fault or, to check a cursor, at most once a second.
pub fn shared(history: &History) -> Verdict {
    let usage = &history.usage;
    let max_watches = usage.gateways * MAX_INFORMERS_PER_KIND;
    require(usage.watches <= max_watches, &format!("too many watches: {}", usage.watches))?;
    let seconds = usage.duration.as_secs() as usize;
    let max_lists = MAX_INFORMERS_PER_KIND * (seconds + history.faults.len());
    each_log(history, |log| {
        let lists = log.requests.iter().filter(|r| r.is_list() && !r.is_for_one_object());
        group_by(lists, RecordedRequest::resource).iter().try_for_each(|lists| {
            let (count, path) = (lists.len(), lists[0].path());
            require(count <= max_lists, &format!("too many lists: {count} of {path}"))
        })
    })
}

/// A gateway does not make the apiserver's trouble worse.
pub fn gentle(history: &History) -> Verdict {
    each_log(history, |log| {
        lists_bodies_once(log, history.restore.as_ref())?;
        limits_concurrent_lists(log)?;
        honours_retry_after(log)?;
        limits_its_rate(log)
    })
}

/// An informer that has loaded lists bodies again only after a 410 or a restore.
fn lists_bodies_once(log: &UpstreamLog, restore: Option<&Range<Duration>>) -> Verdict {
    let for_bodies =
        log.requests.iter().filter(|r| r.resource().is_some() && !r.is_metadata_only());
    for requests in group_by(for_bodies, scope) {
        let (mut is_loaded, mut listed_at) = (false, Duration::ZERO);
        for request in requests {
            if request.is_list() {
                let follows_restore =
                    restore.is_some_and(|at| listed_at < at.end && at.start < request.at);
                require(!is_loaded || follows_restore, &blame(request, "lists bodies again"))?;
                // That pages arrived shows only in the watch that follows them.
                is_loaded = request.is_watch() && log.delivered_list(request).is_some();
                listed_at = request.at;
            } else {
                is_loaded = true;
            }
            is_loaded &= !request.expired;
        }
    }
    Ok(())
}

fn limits_concurrent_lists(log: &UpstreamLog) -> Verdict {
    let lists = log.requests.iter().filter(|r| r.is_list() && !r.is_for_one_object());
    let spans: Vec<_> = lists.filter_map(|list| Some((list, log.delivered_list(list)?))).collect();
    spans.iter().try_for_each(|(list, _)| {
        let running = spans.iter().filter(|(_, span)| span.contains(&list.at)).count();
        let how = format!("makes {running} lists at once");
        require(running <= MAX_CONCURRENT_LISTS, &blame(list, &how))
    })
}

/// An informer and its checks each wait for as long as they were told to.
fn honours_retry_after(log: &UpstreamLog) -> Verdict {
    let of_informers = log.requests.iter().filter(|request| request.resource().is_some());
    for requests in group_by(of_informers, |r| (scope(r), r.is_metadata_only() && !r.is_watch())) {
        for (refused, retry) in requests.iter().zip(&requests[1..]) {
            let is_early = refused.retry_after.is_some_and(|wait| retry.at < refused.at + wait);
            let was_told = log.is_undisturbed(&(refused.at..refused.at));
            require(!(is_early && was_told), &blame(retry, "comes before its Retry-After"))?;
        }
    }
    Ok(())
}

/// For each kind and each discovery path. Reviews are left out, as they follow the callers.
fn limits_its_rate(log: &UpstreamLog) -> Verdict {
    let reads = log.requests.iter().filter(|request| request.method == "GET");
    let max = MAX_INFORMERS_PER_KIND * MAX_REQUESTS_PER_WINDOW;
    for requests in group_by(reads, |request| request.resource().unwrap_or(request.path())) {
        for (first, last) in requests.iter().zip(requests.iter().skip(max)) {
            let how = format!("follows {max} others within {RATE_WINDOW:?}");
            require(last.at >= first.at + RATE_WINDOW, &blame(last, &how))?;
        }
    }
    Ok(())
}

impl UpstreamLog {
    /// From a list's request to its end, if the gateway is sure to have had all of it.
    fn delivered_list(&self, list: &RecordedRequest) -> Option<Range<Duration>> {
        Some(list.at..list.listed_at?).filter(|span| self.is_undisturbed(span))
    }

    fn is_undisturbed(&self, span: &Range<Duration>) -> bool {
        let widened = span.start.saturating_sub(TRANSIT_TIME / 10)..span.end + TRANSIT_TIME;
        !self.link_faults.iter().any(|at| widened.contains(at))
    }
}

fn each_log(history: &History, check: impl Fn(&UpstreamLog) -> Verdict) -> Verdict {
    let mut logs = history.upstream.iter().enumerate();
    logs.try_for_each(|(n, log)| check(log).map_err(|how| format!("upstream log {n}: {how}")))
}

/// The objects that a list or a watch is for.
fn scope(request: &RecordedRequest) -> (&str, String) {
    (request.path(), request.parameter("fieldSelector"))
}

/// Each group keeps its order.
fn group_by<'a, K: Ord>(
    requests: impl Iterator<Item = &'a RecordedRequest>,
    key: impl Fn(&'a RecordedRequest) -> K,
) -> Vec<Vec<&'a RecordedRequest>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    requests.for_each(|request| groups.entry(key(request)).or_default().push(request));
    groups.into_values().collect()
}

fn blame(request: &RecordedRequest, how: &str) -> String {
    format!("the request at {:.3?} for {} {how}", request.at, request.url)
}
