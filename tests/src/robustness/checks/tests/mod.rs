//! Each checker accepts good histories and rejects bad ones.

mod upstream;

use std::time::Duration;

use serde_json::{Value, json};

use super::violations;
use crate::robustness::{
    Access, ClientType, History, Object, Projection, QuerySpec, Rpc, Step, Trace,
    model::{Change, Model},
    trace::Cause,
};

const WHOLE: &str = "[ +a1 +b2 ]2 ~a3 +c4 -c5 -b6 ~a7";

/// From a name and a version, as in `a1`. Only `b` is in the namespace `two`.
fn body(word: &str) -> Value {
    let (name, version) = word.split_at(1);
    let namespace = if name == "b" { "two" } else { "one" };
    let metadata =
        json!({ "namespace": namespace, "name": name, "uid": name, "resourceVersion": version });
    json!({ "metadata": metadata, "spec": { "size": 1, "note": version } })
}

/// The cluster does what [`WHOLE`] shows, all at time zero.
fn model() -> Model {
    let change = |word: &str| Change {
        at: Duration::ZERO,
        deleted: word.starts_with('-'),
        body: body(&word[1..]),
    };
    Model {
        first: vec![body("a1"), body("b2")],
        changes: WHOLE.split(' ').skip(4).map(change).collect(),
        last: vec![body("a7")],
        restored: false,
    }
}

fn steps(word: &str, spec: &QuerySpec) -> Vec<Step> {
    let (sign, rest) = word.split_at(1);
    let projected = QuerySpec { projection: spec.projection, ..QuerySpec::default() };
    let object = || projected.select(&body(rest)).unwrap();
    vec![match (word, sign) {
        ("stale", _) => Step::Stale("UPSTREAM_UNAVAILABLE".into()),
        ("LOADED" | "RELISTED" | "RESYNCED", _) => Step::Live(word.into()),
        ("FORBIDDEN" | "EXPIRED", _) => Step::Failed(word.into()),
        ("UNKNOWN_KIND", _) => Step::Pending(word.into()),
        (_, "!") => return vec![Step::Disconnected(rest.into()), Step::Connected],
        (_, "[") => Step::Snapshot,
        (_, "]") => Step::Synced(rest.parse().ok()),
        (_, "+") => Step::Added(object()),
        ("=", _) => Step::Kept(None),
        (_, "=") => Step::Kept(Some(object())),
        (_, "~") => Step::Modified(object()),
        (_, "%") => Step::Modified(Object { uid: "other".into(), ..object() }),
        (_, "-") => Step::Deleted(object(), Cause::Deleted),
        (_, "?") => Step::Deleted(object(), Cause::Inferred),
        (_, "<") => Step::Deleted(object(), Cause::Unselected),
        (_, "^") => Step::CatchUp(rest.parse().unwrap()),
        (_, "*") => Step::Triggered(object().key, object().version),
        _ => panic!("unknown word {word}"),
    }]
}

/// One subscriber's history. Its steps come at one second, or at the last `@SECONDS`.
fn history_of(rpc: Rpc, spec: QuerySpec, script: &str) -> History {
    let mut trace = Trace::new(ClientType { rpc, sdk: false }, spec.clone());
    let mut at = Duration::from_secs(1);
    for word in script.split_whitespace() {
        match word.strip_prefix('@') {
            Some(seconds) => at = Duration::from_secs(seconds.parse().unwrap()),
            None => trace.steps.extend(steps(word, &spec).into_iter().map(|step| (at, step))),
        }
    }
    let mut history = History::new(model(), vec![trace]);
    (history.released_at, history.ended_at) = (at, at);
    history
}

fn watch(script: &str) -> History {
    history_of(Rpc::Watch, QuerySpec::default(), script)
}

fn track(script: &str) -> History {
    history_of(Rpc::Track, QuerySpec::default(), script)
}

fn changed(mut history: History, change: impl FnOnce(&mut History)) -> History {
    change(&mut history);
    history
}

#[track_caller]
fn assert_breaks(promise: &str, history: History, how: &str) {
    let found = violations(&history);
    assert!(found.iter().any(|(p, text)| *p == promise && text.contains(how)), "{found:?}");
}

#[test]
fn good_histories_pass() {
    let sizes = QuerySpec { projection: Projection::Size, ..QuerySpec::default() };
    for history in [
        watch(WHOLE),
        watch("[ +a1 +b2 ]2 ~a3 ! +c4 -c5 ]5 -b6 ~a7"),
        watch("[ +a1 ! [ +a3 +b2 +c4 ]4 -c5 [ +a7 ]7"),
        watch("[ +a1 +b2 ]2 ! [ =b2 ! [ +a3 =b2 ]3 [ +a3 +b2 ]5 -b6 ~a7"),
        watch("[ +a1 +b2 ]2 ~a3 ! RELISTED ]5 -b6 ~a7"),
        watch("[ +a1 +b2 ]2 stale @60 ?b2 ~a7 RELISTED"),
        watch("[ +a1 +b2 ]2 ~a3 RELISTED +c4 -c5 -b6 ~a7"),
        history_of(Rpc::Watch, sizes, "[ +a1 +b2 ]2 +c4 -c5 -b6"),
        changed(watch("[ +a3 +b2 ]3 stale ~a1 RELISTED -b6 ~a7"), |h| h.model.restored = true),
        track("^2 *a7"),
        history_of(
            Rpc::Track,
            QuerySpec { name: Some("c"), ..QuerySpec::default() },
            "^2 RELISTED",
        ),
        changed(watch("FORBIDDEN"), |history| history.traces[0].access = Access::Denied),
    ] {
        assert_eq!(violations(&history), [], "{:?}", history.traces[0].steps);
    }
}

#[test]
fn converges_rejects_a_wrong_or_stale_end() {
    assert_breaks("Converges", watch("[ +a1 +b2 ]2 ~a7 RELISTED"), r#"holds ["two/b@2"]"#);
    assert_breaks("Converges", watch("[ +a3 ]6"), r#"lacks ["one/a@7"]"#);
    assert_breaks("Converges", watch("[ +a7 ]7 stale"), "never became live");
}

#[test]
fn well_formed_rejects_events_that_do_not_fit() {
    for (script, how) in [
        ("[ +a1 ]2 +a3", "already present"),
        ("[ +a1 +a1", "already present"),
        ("[ ]2 ~a3", "absent"),
        ("[ +b2 ]2 -b6 -b6", "absent"),
        ("[ +a1 ]2 %a3", "another UID"),
        ("[ +a1 ]2 ~a3 ~a3", "nothing changed"),
        ("[ +a1 ~a3", "may only add"),
    ] {
        assert_breaks("Well-formed", watch(script), how);
    }
    let sizes = QuerySpec { projection: Projection::Size, ..QuerySpec::default() };
    assert_breaks("Well-formed", history_of(Rpc::Watch, sizes, "[ +a1 ]2 ~a3"), "nothing changed");
}

#[test]
fn ordered_rejects_a_step_back() {
    assert_breaks("Ordered", watch("[ +a3 +b2 ]3 ! [ +a1"), "had reached version 3");
    assert_breaks("Ordered", watch("[ +a3 +b2 ]3 ?b2 +b2"), "had reached version 3");
    assert_breaks("Ordered", watch("[ +a3 +b2 ]3 [ +a3 ]6 +b2"), "had reached version 3");
    assert_breaks("Ordered", watch("[ +a3 +b2 +c4 ]4 ! [ +a3 +b2 ]3"), "has seen version 4");
}

#[test]
fn gapless_rejects_a_gap_that_is_not_admitted() {
    for (script, how) in [
        ("[ +a1 +b2 ]2 ~a3 -b6 ~a7", "did not say so"),
        ("[ +a1 +b2 ]2 +c4 ~a3 -c5 -b6 ~a7", "did not say so"),
        ("[ +a1 +b2 ]2 +c4 ~a3 ~a7 ?b2 ?c4 RELISTED", "did not say so"),
        ("[ +a1 +b2 ]2 ! ?b2 ~a7 ]7", "did not say so"),
        ("[ +a1 +b2 ]2 stale ?b2 ~a7 LOADED", "never arrived"),
        ("[ +a1 +b2 ]2 stale ?a1 RELISTED", "never in this state"),
    ] {
        assert_breaks("Gapless", watch(script), how);
    }
}

#[test]
fn triggered_rejects_a_last_change_without_a_trigger() {
    assert_breaks("Gapless for Track", track(""), "never fired");
    assert_breaks("Gapless for Track", track("^2 *b6"), "no trigger followed");
    assert_breaks("Gapless for Track", track("^2 *b6 RELISTED"), "no trigger followed");
    let early = changed(track("@0 ^9"), |history| history.model.restored = true);
    assert_breaks("Gapless for Track", early, "came before");
}

#[test]
fn only_a_trigger_of_several_namespaces_may_have_a_version_that_one_has_not_reached() {
    let track = |namespace, name, script| {
        let (namespace, name) = (Some(namespace), Some(name));
        history_of(Rpc::Track, QuerySpec { namespace, name, ..QuerySpec::default() }, script)
    };
    assert_eq!(violations(&track("one,two", "c", "^4 RELISTED")), []);
    for history in [
        track("one", "c", "^4 RELISTED"),
        track("one,two", "c", "^4"),
        track("one,two", "a", "^4 RELISTED"),
    ] {
        assert_breaks("Gapless for Track", history, "no trigger followed");
    }
}

#[test]
fn resumable_rejects_an_error_or_a_wrong_replay() {
    assert_breaks("Resumable", watch("[ +a1 +b2 ]2 ! EXPIRED"), "refused");
    assert_breaks("Resumable", watch("[ +a1 +b2 ]2 ! ]3"), r#"lacks ["one/a@3"]"#);
    assert_breaks("Resumable", watch("[ +a1 ! +b2 ]2"), "cannot finish a snapshot");
}

#[test]
fn resumable_rejects_a_resume_that_hides_a_change() {
    assert_breaks("Resumable", watch("[ +a1 +b2 ]2 ! RELISTED ]3"), r#"lacks ["one/a@3"]"#);
    assert_breaks("Gapless", watch("[ +a1 +b2 ]2 ~a3 ! ]5 -b6 ~a7"), "did not say so");
}

#[test]
fn kept_rejects_keeping_too_much_or_too_little() {
    for (script, how) in [
        ("[ +a1 +b2 ]2 ! [ =", "did not hold it"),
        ("[ +a1 +b2 ]2 ! [ =a1 =a1", "already present"),
        ("[ +a1 +b2 ]2 ! [ +a3 =a1", "already present"),
        ("[ +a1 +b2 ]2 ! =a1", "first snapshot"),
        ("[ +a1 +b2 ]2 ! [ [ =a1", "first snapshot"),
        ("[ +a1 +b2 ]2 ! ~a3 [ =b2", "first snapshot"),
        ("[ +a1 +b2 ]2 ! [ =a1 +b2", "sent it again"),
    ] {
        assert_breaks("Resumable with held", watch(script), how);
    }
    assert_breaks("Honest", watch("[ +a1 +b2 ]2 ! [ =a1 =b2 ]3"), r#"lacks ["one/a@3"]"#);
    let restored = changed(watch("[ +a3 ]3 ! [ =a3 ]7"), |history| history.model.restored = true);
    assert_breaks("Converges", restored, r#"holds ["one/a@3"]"#);
}

#[test]
fn honest_rejects_false_emptiness_unreported_staleness_and_an_ended_stream() {
    assert_breaks("Honest", watch("[ ]2"), "lacks");
    assert_breaks("Honest", watch("[ +a1 +b2 ]2 @31 stale"), "looked live");
    assert_breaks("Honest", watch("[ +a1 +b2 ]2 @31"), "looked live");
    assert_breaks("Honest", watch("[ +a1 +b2 ]2 !UPSTREAM_UNAVAILABLE"), "ended the stream");
    let restored_until = |seconds| {
        changed(watch("[ +a1 +b2 ]2 stale @40 LOADED @45 stale ?b2 ~a7 RELISTED"), |history| {
            history.restore = Some(Duration::ZERO..Duration::from_secs(seconds));
        })
    };
    assert_eq!(violations(&restored_until(20)), []);
    assert_breaks("Honest", restored_until(10), "looked live");
    assert_breaks("Honest", watch("UNKNOWN_KIND"), "the kind is served");
    assert_breaks("Honest", track("^2 FORBIDDEN"), "ended for good");
}

#[test]
fn isolated_rejects_waiting_for_others_and_growth() {
    let waited = watch("[ +a1 +b2 ]2 @5 ~a3 +c4 -c5 -b6 ~a7");
    let waited = changed(waited, |history| history.released_at = Duration::from_secs(4));
    assert_breaks("Isolated", waited, "until the stalled");
    assert_breaks("Isolated", changed(watch(WHOLE), |h| h.usage.grown_bytes = 1 << 30), "grew");
}

#[test]
fn several_namespaces_keep_their_order_only_within_each() {
    let both = |script| {
        let spec = QuerySpec { namespace: Some("one,two"), ..QuerySpec::default() };
        history_of(Rpc::Watch, spec, script)
    };
    assert_eq!(violations(&both("[ +a1 +b2 ]2 -b6 ! ]6 ~a3 +c4 -c5 ~a7")), []);
    assert_eq!(violations(&both("[ +a1 ]6 ~a3 +c4 -c5 ~a7")), []);
    assert_breaks("Gapless", both("[ +a1 +b2 ]2 -b6 +c4 ~a3 -c5 ~a7"), "did not say so");
    assert_breaks("Gapless", both("[ +a1 +b2 ]2 -b6 ! ~a7 ]7"), "did not say so");
    assert_breaks("Gapless", both("[ +b2 ]2"), "never in this state");
    assert_breaks("Honest", both("[ +a7 +b2 ]7 @31"), "looked live");
    assert_eq!(violations(&both("[ +a1 +b2 ]2 stale @31 ~a7 RELISTED stale -b6 LOADED")), []);
    assert_breaks("Honest", both("[ +a1 +b2 ]2 stale @31 ~a7 RELISTED @32 stale"), "looked live");
    assert_breaks("Ordered", both("[ +a1 +b2 ]2 <b2 +b2"), "had reached version 3");
}

#[test]
fn only_an_object_whose_namespace_left_a_selector_may_return_as_it_was() {
    let selected = |script| {
        let spec = QuerySpec { selects_namespaces: true, ..QuerySpec::default() };
        history_of(Rpc::Watch, spec, script)
    };
    assert_eq!(violations(&selected("[ +a1 +b2 ]2 <b2 ~a3 +b2 +c4 -c5 ~a7 <b2")), []);
    assert_breaks("Converges", selected("[ +a7 +b2 ]7"), r#"holds ["two/b@2"]"#);
    assert_breaks("Ordered", selected("[ +a1 ]2 <a1 +a1"), "had reached version 2");
    assert_breaks("Gapless", selected("[ +a1 ]2 ~a7"), "never arrived");
}

#[test]
fn authorized_rejects_a_leak_and_a_stream_that_outlives_its_permission() {
    let with = |access, history| {
        changed(history, |history| {
            (history.traces[0].access, history.revoked_at) = (access, Duration::from_secs(5));
        })
    };
    let elsewhere = QuerySpec { namespace: Some("two"), ..QuerySpec::default() };
    for (history, how) in [
        (with(Access::Denied, watch("[ +a1 FORBIDDEN")), "may not know"),
        (with(Access::Denied, track("*a3 FORBIDDEN")), "may not know"),
        (history_of(Rpc::Watch, elsewhere, "[ +a1"), "may not know"),
        (with(Access::Revoked, watch(WHOLE)), "should have ended"),
        (with(Access::Revoked, watch("@40 FORBIDDEN")), "too late"),
        (with(Access::Revoked, watch("FORBIDDEN")), "while it had permission"),
    ] {
        assert_breaks("Authorized", history, how);
    }
}
