//! The checkers of upstream requests accept good logs and reject bad ones.

use std::time::Duration;

use super::{WHOLE, assert_breaks, changed, violations, watch};
use crate::{
    RecordedRequest,
    robustness::{History, Informer, Scope, UpstreamLog},
};

/// Splits `[NAMESPACE/[NAME/]][metadata-]VERB@SECONDS`.
fn parse(word: &str) -> (Informer, &str, Duration) {
    let (path, seconds) = word.split_once('@').unwrap();
    let (place, verb) = path.rsplit_once('/').unwrap_or(("", path));
    let (namespace, name) = place.split_once('/').unwrap_or((place, ""));
    let scope = Scope { resource: "pods".into(), namespace: namespace.into(), name: name.into() };
    let has_bodies = !verb.starts_with("metadata-") && verb != "check";
    let at = Duration::from_secs_f64(seconds.parse().unwrap());
    (Informer { scope, has_bodies }, verb.trim_start_matches("metadata-"), at)
}

/// The requests of a gateway that keeps all Pods warm, as [`parse`] takes them, with `:410` or
/// `:429` if that was the answer. A list takes one second. A `cut` is a fault of the link, a `stop`
/// ends an informer, and a `need` is a caller's query.
fn upstream(script: &str) -> History {
    let warm = vec![Informer::with_bodies(Scope::cluster("pods"))];
    let (mut log, mut needs) = (UpstreamLog { warm, ..UpstreamLog::default() }, Vec::new());
    for word in script.split_whitespace() {
        let (word, code) = word.split_once(':').unwrap_or((word, "200"));
        let (informer, verb, at) = parse(word);
        match verb {
            "cut" => log.link_faults.push(at),
            "stop" => log.stops.push((at, informer)),
            "need" => needs.push((at, informer)),
            _ => log.requests.push(request(&informer, verb, at, code.parse().unwrap())),
        }
    }
    changed(watch(WHOLE), |history| {
        (history.upstream, history.needs) = (vec![log], needs);
        history.usage.duration = Duration::from_secs(10);
    })
}

fn request(informer: &Informer, verb: &str, at: Duration, status: u16) -> RecordedRequest {
    let Informer { scope: Scope { namespace, name, .. }, has_bodies } = informer;
    let within = if namespace.is_empty() { "" } else { "/namespaces/" };
    let selector = if name.is_empty() { "" } else { "fieldSelector=metadata.name%3D" };
    let pods = format!("/api/v1{within}{namespace}/pods?{selector}{name}");
    let url = match verb {
        "list" | "check" => format!("{pods}&limit=500"),
        "watch" => format!("{pods}&watch=true"),
        "watch-list" => format!("{pods}&watch=true&sendInitialEvents=true"),
        "discover" => "/apis".into(),
        _ => panic!("unknown verb {verb}"),
    };
    let second = Duration::from_secs(1);
    RecordedRequest {
        at,
        method: "GET".into(),
        url,
        accept: if *has_bodies { "" } else { "application/json;as=PartialObjectMetadata" }.into(),
        status,
        retry_after: (status == 429).then_some(second),
        listed_at: (status == 200 && verb != "watch").then_some(at + second),
        expired: status == 410,
        ..RecordedRequest::default()
    }
}

fn repeated(verb: &str, count: u32, interval: f64) -> String {
    (0..count).map(|n| format!("{verb}@{} ", f64::from(n) * interval)).collect()
}

#[test]
fn shared_rejects_upstream_requests_per_subscriber() {
    let watching = |watches| {
        changed(watch(WHOLE), |history| {
            (history.usage.widen_after, history.usage.watches) = (vec![3, 0], watches);
        })
    };
    assert_eq!(violations(&watching(7)), []);
    assert_breaks("Shared", watching(8), "too many watches");
    assert_eq!(violations(&upstream(&repeated("check", 10, 1.0))), []);
    assert_breaks("Shared", upstream(&repeated("check", 11, 0.9)), "too many lists");
    let in_namespaces = |names: &[&str]| {
        let checks = names.iter().map(|name| repeated(&format!("{name}/check"), 10, 1.0));
        upstream(&checks.collect::<String>())
    };
    assert_eq!(violations(&in_namespaces(&["one", "two"])), []);
    assert_breaks("Shared", in_namespaces(&["one", "two", "three"]), "too many lists");
}

#[test]
fn gentle_rejects_a_list_of_bodies_without_a_410_or_a_restore() {
    let restored_at_5 = |script| {
        let restore = Duration::from_secs(5)..Duration::from_secs(6);
        changed(upstream(script), |history| history.restore = Some(restore))
    };
    for history in [
        upstream("list@0 list@1 watch@2 cut@3 watch@4 check@5"),
        upstream("watch@0:410 watch-list@1:429 watch-list@2 watch@9"),
        upstream("watch-list@0 cut@0.5 watch-list@2"),
        upstream("one/watch-list@0 one/a/watch-list@2 watch-list@4"),
        upstream("one/watch-list@0 one/stop@3 one/watch-list@4"),
        restored_at_5("list@0 watch@1 watch@7 check@8 list@9 watch@10"),
    ] {
        assert_eq!(violations(&history), []);
    }
    for history in [
        upstream("list@0 watch@1 cut@2 list@3"),
        upstream("watch-list@0 cut@2 watch-list@3"),
        upstream("watch@0:429 list@2"),
        upstream("one/a/watch-list@0 one/a/watch-list@2"),
        upstream("one/watch-list@0 two/stop@3 one/metadata-stop@3 one/watch-list@4"),
        upstream("one/watch-list@0 one/stop@3 one/watch-list@4 one/watch-list@6"),
        upstream("watch@0:410 list@1 watch@2 list@3"),
        restored_at_5("list@0 watch@1 list@2"),
        restored_at_5("watch@1 list@7 watch@8 list@9"),
    ] {
        assert_breaks("Gentle", history, "lists bodies again");
    }
}

#[test]
fn gentle_rejects_too_many_requests_and_early_ones() {
    assert_eq!(violations(&upstream("list@0 check@0.5 check@1 watch@2:429 watch@3")), []);
    assert_breaks("Gentle", upstream("list@0 check@0.5 check@0.9"), "3 lists at once");
    assert_breaks("Gentle", upstream("watch@0:429 watch@0.9"), "before its Retry-After");
    assert_breaks("Gentle", upstream("watch-list@0:429 list@0.1"), "before its Retry-After");
    let cold =
        |script| changed(upstream(script), |h| h.upstream[0].requests[0].cache_is_starting = true);
    assert_eq!(violations(&cold("watch-list@0:429 list@0.1")), []);
    assert_eq!(violations(&cold("watch-list@0:429 watch@0.1")), []);
    assert_breaks("Gentle", cold("watch-list@0:429 watch-list@0.1"), "before its Retry-After");
    assert_breaks("Gentle", upstream("check@0:429 check@0.1"), "before its Retry-After");
    let two_informers =
        "watch@0:429 metadata-watch@0.1:429 check@0.2:429 check@0.3:429 check@0.4:429";
    assert_eq!(violations(&upstream(two_informers)), []);
    assert_breaks("Gentle", upstream(&format!("{two_informers} check@0.5")), "Retry-After");
    for verb in ["watch", "discover"] {
        assert_eq!(violations(&upstream(&repeated(verb, 100, 0.25))), []);
        assert_breaks("Gentle", upstream(&repeated(verb, 41, 0.2)), "follows 40 others");
    }
}

#[test]
fn frugal_rejects_more_objects_or_bodies_than_were_asked_for() {
    let widening_after_2 = |script| {
        changed(upstream(script), |history| {
            (history.upstream[0].widen_after, history.upstream[0].warm) = (2, Vec::new());
        })
    };
    for script in [
        "one/need@0 one/list@0 one/watch@1 one/check@2",
        "one/need@0 one/a/watch@0 default/watchgate-probe/check@1",
        "one/a/metadata-need@0 one/a/metadata-watch@0 need@1 watch@1",
        "one/need@0 two/metadata-need@0 three/metadata-need@1 watch@1",
    ] {
        assert_eq!(violations(&widening_after_2(script)), [], "{script}");
    }
    let (too_wide, bodies) = ("wider than any query", "needless bodies");
    for (script, how) in [
        ("one/need@0 watch@0", too_wide),
        ("one/need@0 two/metadata-watch@0", too_wide),
        ("one/a/need@0 one/watch@0", too_wide),
        ("one/a/need@0 /a/watch@0", too_wide),
        ("one/need@0 two/need@0 two/need@0 watch@1 three/need@2", too_wide),
        ("one/a/need@0 one/b/need@0 one/c/need@0 one/watch@0", too_wide),
        ("one/metadata-need@0 two/need@0 one/watch@0", bodies),
        ("one/metadata-need@0 two/metadata-need@0 three/metadata-need@0 watch@0", bodies),
    ] {
        assert_breaks("Frugal", widening_after_2(script), how);
    }
    assert_breaks("Frugal", changed(watch(WHOLE), |h| h.usage.unused_watches = 1), "outlived");
}
