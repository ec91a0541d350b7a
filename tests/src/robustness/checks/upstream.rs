//! The promises about what the gateways ask of the apiserver.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use super::{Verdict, require};
use crate::{
    RecordedRequest,
    robustness::{
        History, Informer, Scope, UpstreamLog, history::max_informers,
        replica::MAX_CONCURRENT_LISTS,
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
    require(usage.watches <= usage.max_watches(), &format!("too many watches: {}", usage.watches))?;
    let lists_per_informer = usage.duration.as_secs() as usize + history.faults.len();
    let limit = |lists: &[&RecordedRequest], informers: usize| {
        let how = format!("too many lists: {} like {}", lists.len(), lists[0].url);
        require(lists.len() <= informers * lists_per_informer, &how)
    };
    each_log(history, |log| {
        let lists = log.requests.iter().filter(|r| r.is_list() && !r.is_probe());
        for lists in group_by(lists.clone(), Scope::of) {
            limit(&lists, log.informers_beside(lists[0]))?;
        }
        let of_kinds = group_by(lists, RecordedRequest::resource);
        of_kinds.iter().try_for_each(|lists| limit(lists, max_informers(log.widen_after)))
    })
}

/// A gateway pulls no more objects than callers have asked for, unless they need more narrow
/// informers than it may have. It pulls bodies only where one needs them, and stops when they leave.
pub fn frugal(history: &History) -> Verdict {
    let unused = history.usage.unused_watches;
    require(unused == 0, &format!("{unused} watches outlived their subscribers"))?;
    each_log(history, |log| {
        let requests = log.requests.iter().filter(|r| r.at >= history.began_at && !r.is_probe());
        for (request, pulled) in requests.filter_map(|it| Some((it, Informer::of(it)?))) {
            let Scope { resource, .. } = &pulled.scope;
            if resource == "customresourcedefinitions" && !pulled.has_bodies {
                continue;
            }
            let needs = history.needs.iter().filter(|(since, _)| *since <= request.at);
            let needs = needs.map(|(_, need)| need).chain(&log.warm);
            let needs: BTreeSet<_> =
                needs.filter(|need| need.scope.resource == *resource).collect();
            let is_widened = !pulled.scope.is_narrow() && needs.len() > log.widen_after;
            let is_needed = |has_bodies| {
                let pulled = Informer { has_bodies, ..pulled.clone() };
                let is_served = |need: &Informer| is_widened && (need.has_bodies || !has_bodies);
                needs.iter().any(|need| need.covers(&pulled) || is_served(need))
            };
            require(is_needed(false), &blame(request, "is wider than any query"))?;
            require(is_needed(pulled.has_bodies), &blame(request, "pulls needless bodies"))?;
        }
        Ok(())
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

/// An informer that has loaded lists bodies again only after a 410 or a restore. One that has
/// stopped for lack of users starts over.
fn lists_bodies_once(log: &UpstreamLog, restore: Option<&Range<Duration>>) -> Verdict {
    let for_bodies =
        log.requests.iter().filter(|r| r.resource().is_some() && !r.is_metadata_only());
    for requests in group_by(for_bodies, Scope::of) {
        let (mut is_loaded, mut listed_at) = (false, Duration::ZERO);
        for request in requests {
            if request.is_list() {
                let follows_restore =
                    restore.is_some_and(|at| listed_at < at.end && at.start < request.at);
                let stopped = log.stopped(&(listed_at..request.at), request);
                let is_new = stopped.iter().any(|informer| informer.has_bodies);
                let is_excused = follows_restore || is_new;
                require(!is_loaded || is_excused, &blame(request, "lists bodies again"))?;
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
    let lists = log.requests.iter().filter(|r| r.is_list() && !r.is_probe());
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
    let is_like_a_check = |r: &RecordedRequest| r.is_metadata_only() && !r.is_watch();
    let sender = |r: &RecordedRequest| {
        (
            r.path().to_owned(),
            r.parameter("fieldSelector"),
            r.is_metadata_only(),
            is_like_a_check(r),
        )
    };
    for requests in group_by(of_informers, sender) {
        // The checks of a scope's two informers look the same, and so do the pages of the one
        // without bodies. Each of those senders may make one request in that time.
        let is_shared = is_like_a_check(requests[0]) && log.has_metadata_informer(requests[0]);
        let senders = if is_shared { 1 + log.informers_beside(requests[0]) } else { 1 };
        for run in requests.windows(senders + 1) {
            let (refused, retry) = (&run[..senders], run[senders]);
            let is_early = refused.iter().all(|refused| {
                let was_told = log.is_undisturbed(&(refused.at..refused.at));
                // A watch cache that is starting refuses a watch-list, but pages are served. Those
                // of metadata are in another group, so the watch after them comes next here.
                let is_watch_list = |it: &RecordedRequest| it.is_watch() && it.is_list();
                let is_fallback =
                    refused.cache_is_starting && is_watch_list(refused) && !is_watch_list(retry);
                was_told
                    && !is_fallback
                    && refused.retry_after.is_some_and(|wait| retry.at < refused.at + wait)
            });
            let is_new = !log.stopped(&(refused[0].at..retry.at), retry).is_empty();
            require(!is_early || is_new, &blame(retry, "comes before its Retry-After"))?;
        }
    }
    Ok(())
}

/// For each informer and each discovery path. Reviews are left out, as they follow the callers.
fn limits_its_rate(log: &UpstreamLog) -> Verdict {
    let reads = log.requests.iter().filter(|request| request.method == "GET");
    for requests in group_by(reads, |request| Scope::of(request).ok_or(request.path())) {
        let max = log.informers_beside(requests[0]) * MAX_REQUESTS_PER_WINDOW;
        for (first, last) in requests.iter().zip(requests.iter().skip(max)) {
            let how = format!("follows {max} others within {RATE_WINDOW:?}");
            require(last.at >= first.at + RATE_WINDOW, &blame(last, &how))?;
        }
    }
    Ok(())
}

impl UpstreamLog {
    /// Whether a request's scope has had an informer with bodies, and one without.
    fn bodies_beside(&self, request: &RecordedRequest) -> BTreeSet<bool> {
        let scope = Scope::of(request);
        let own = self.requests.iter().filter(|it| it.is_watch() || !it.is_metadata_only());
        let stopped = self.stops.iter().map(|(_, informer)| informer.clone());
        let informers = own.filter_map(Informer::of).chain(stopped);
        informers.filter(|it| Some(&it.scope) == scope.as_ref()).map(|it| it.has_bodies).collect()
    }

    /// How many informers have a request's scope: one or two.
    fn informers_beside(&self, request: &RecordedRequest) -> usize {
        self.bodies_beside(request).len().max(1)
    }

    fn has_metadata_informer(&self, request: &RecordedRequest) -> bool {
        self.bodies_beside(request).contains(&false)
    }

    /// The informers with a request's scope that stopped in this time.
    fn stopped(&self, span: &Range<Duration>, request: &RecordedRequest) -> Vec<&Informer> {
        let (scope, stops) = (Scope::of(request), self.stops.iter());
        let within = stops.filter(|(at, _)| span.contains(at)).map(|(_, informer)| informer);
        within.filter(|informer| Some(&informer.scope) == scope.as_ref()).collect()
    }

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
