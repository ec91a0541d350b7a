//! Cursors and versions, across replicas and restores.

use super::ROOMY;
use crate::{
    cache::{testing::*, *},
    model::{Object, ResourceVersion},
    query::Selection,
    quota::{Limit, Quota},
};

fn cursor_of(cache: &SharedCache) -> Cursor {
    let mut client = Client::fresh(cache, "");
    client.read();
    client.cursor()
}

fn judge(cache: &SharedCache, objects: &[std::sync::Arc<Object>], at: u64) -> Verdict {
    let mut cache = cache.lock();
    let check = cache.begin_check();
    let mut comparison = cache.begin_comparison();
    assert!(objects.iter().all(|object| comparison.add(object)));
    let verdict = comparison.judge(&version(at), cache.store(), &cache.position());
    if verdict == Verdict::Agrees {
        cache.confirm(&check, version(at));
    }
    verdict
}

#[test]
fn a_stored_cursor_still_replays() {
    let text = r#"{"metadata":{"name":"a","namespace":"n","resourceVersion":"1"}}"#;
    let cache = loaded(ROOMY, &[Object::parse(text, &config_maps()).unwrap().into()], 5);
    cache.lock().apply(object("n/b", 6, "x=1"));
    let stored = Cursor::decode("AQFfHCm7bueY56n2QtQZopTZiHkePmoorg07XGK9gVQEKzU").unwrap();
    assert_eq!(Client::resuming(&cache, "x=1", &stored).read(), "+n/b@6 synced@6");
}

#[test]
fn a_cursor_replays_on_a_replica_that_came_another_way() {
    let (a, b) = (object("n/a", 1, ""), object("n/b", 6, ""));
    let (listed, watched) = (loaded(ROOMY, &[a.clone(), b.clone()], 7), loaded(ROOMY, &[a], 5));
    watched.lock().apply(b);
    watched.lock().apply(object("n/c", 8, ""));
    assert_eq!(Client::resuming(&watched, "", &cursor_of(&listed)).read(), "+n/c@8 synced@8");
}

#[test]
fn a_cursor_moves_between_a_narrow_cache_and_a_wide_one() {
    let many = |namespace| (0..1500).map(move |n| object(&format!("{namespace}/{n}"), 1, ""));
    let narrow = loaded(ROOMY, &Vec::from_iter(many("n")), 5);
    let wide = loaded(ROOMY, &Vec::from_iter(many("n").chain(many("other"))), 4);
    let client = |cache, cursor| {
        let selection = Selection { namespace: "n".into(), ..Selection::default() };
        Client::of(0, cache, selection, ClientState { cursor, ..ClientState::resuming("") })
    };
    let cursors = [&narrow, &wide].map(|cache| {
        let mut client = client(cache, Cursor::default());
        client.read();
        client.cursor()
    });
    assert_eq!(cursors[0].checkpoint.digest, cursors[1].checkpoint.digest);

    (6..200).for_each(|at| wide.lock().apply(object("other/0", at, "")));
    [&narrow, &wide].iter().for_each(|cache| cache.lock().apply(object("n/0", 200, "")));
    let mut moved = client(&wide, cursors[0].clone());
    assert_eq!(moved.read(), "~n/0@200 synced@200");
    wide.lock().apply(object("other/0", 201, ""));
    moved.read();
    assert_eq!(client(&narrow, moved.cursor()).read(), "synced@201");
}

#[test]
fn any_other_cursor_gets_a_snapshot() {
    let cache = loaded(ROOMY, &[object("n/a", 1, "")], 5);
    let good = cursor_of(&cache);
    let too_old = cursor_of(&loaded(ROOMY, &[], 4));
    let other_cluster = cursor_of(&loaded(ROOMY, &[object("n/a#2", 1, "")], 5));
    let inexact = Cursor { exact: false, ..good.clone() };
    for (labels, cursor) in [("!x", good), ("", too_old), ("", other_cluster), ("", inexact)] {
        let events = Client::resuming(&cache, labels, &cursor).read();
        assert_eq!(events, "snapshot:CursorUnusable +n/a@1 synced@5");
    }
}

#[test]
fn a_cursor_from_before_the_history_resumes_if_its_objects_are_the_same() {
    let mut old = Client::fresh(&loaded(ROOMY, &[object("n/a", 1, "x=1")], 2), "x");
    old.read();
    let cache = loaded(ROOMY, &[object("n/a", 1, "x=1"), object("n/other", 4, "")], 5);
    let mut client = Client::resuming(&cache, "x", &old.cursor());
    assert_eq!(client.read(), "relisted synced@5");
    cache.lock().report(outage());
    let unsure = Client::resuming(&cache, "x", &old.cursor()).read();
    assert_eq!(unsure, "snapshot:CursorUnusable +n/a@1 stale synced@5");
    cache.lock().recover();
    cache.lock().apply(object("n/a", 6, "x=2"));
    assert_eq!(client.read(), "~n/a@6");
    let late = Client::resuming(&cache, "x", &old.cursor()).read();
    assert_eq!(late, "snapshot:CursorUnusable +n/a@6 synced@6");
}

#[test]
fn only_a_first_snapshot_leaves_out_what_the_client_holds() {
    let [a, b, c, gone] = ["a", "b", "c", "gone"].map(|name| object(&format!("n/{name}"), 1, ""));
    let fingerprints = [&gone, &c, &b, &a].map(|object| object.fingerprint()).to_vec();
    let quota = Quota::new(Limit { max: 1 << 20, unit: "", field: "" });
    assert!(Held::new(vec![0; 1 << 17], quota.permit()).is_none());
    let held = Held::new(fingerprints, quota.permit()).map(Into::into);
    let cache = loaded(0, &[a, b, object("n/c", 2, "")], 5);
    let state = ClientState { held, ..ClientState::resuming("") };
    let mut client = Client::of(0, &cache, selecting(""), state);
    assert_eq!(client.read(), "snapshot:Initial kept:2 +n/c@2 synced@5");
    (6..9).for_each(|at| cache.lock().apply(object("n/c", at, "")));
    assert_eq!(client.read(), "snapshot:FellBehind +n/a@1 +n/b@1 +n/c@8 synced@8");
}

#[test]
fn a_lagging_replica_waits_rather_than_go_back() {
    let (old, new) = (object("n/a", 1, ""), object("n/a", 6, ""));
    let ahead = cursor_of(&loaded(ROOMY, std::slice::from_ref(&new), 6));
    for (exact, expected) in
        [(true, "synced@6"), (false, "snapshot:CursorUnusable +n/a@6 synced@6")]
    {
        let lagging = loaded(ROOMY, std::slice::from_ref(&old), 5);
        let mut client = Client::resuming(&lagging, "", &Cursor { exact, ..ahead.clone() });
        assert_eq!(client.read(), "Behind");
        assert_eq!(judge(&lagging, std::slice::from_ref(&new), 6), Verdict::Lagging);
        lagging.lock().apply(new.clone());
        assert_eq!(client.wakes.0.lock().len(), 1);
        assert_eq!(client.read(), expected);
    }
}

#[test]
fn a_replica_behind_a_cursor_stays_stale_while_the_upstream_is_down() {
    let lagging = loaded(ROOMY, &[], 5);
    lagging.lock().report(outage());
    let ahead = cursor_of(&loaded(ROOMY, &[object("n/a", 6, "")], 6));
    assert_eq!(Client::resuming(&lagging, "", &ahead).read(), "stale Behind");
}

#[test]
fn equal_digests_resume_at_once_and_seen_changes_are_not_repeated() {
    let lagging = loaded(ROOMY, &[], 5);
    let mut client = Client::resuming(&lagging, "", &cursor_of(&loaded(ROOMY, &[], 9)));
    assert_eq!(client.read(), "synced@9");
    lagging.lock().apply(object("n/brief", 6, ""));
    assert_eq!(client.read(), "Behind");
    lagging.lock().delete(object("n/brief", 7, ""));
    assert_eq!(client.read(), "");
    assert_eq!(client.cursor().checkpoint.version, version(9));
    lagging.lock().apply(object("n/new", 10, ""));
    assert_eq!(client.read(), "+n/new@10");
}

#[test]
fn a_write_after_a_restore_is_not_mistaken_for_one_already_seen() {
    let restored = loaded(ROOMY, &[], 5);
    let mut client = Client::resuming(&restored, "", &cursor_of(&loaded(ROOMY, &[], 9)));
    client.read();
    let written = object("n/a", 6, "");
    restored.lock().apply(written.clone());
    assert_eq!(client.read(), "Behind");
    assert_eq!(judge(&restored, &[written], 6), Verdict::Agrees);
    assert_eq!(client.read(), "snapshot:CursorUnusable +n/a@6 synced@6");
}

#[test]
fn a_probe_refuses_a_version_from_the_future_without_a_list() {
    let cache = loaded(ROOMY, &[], 5);
    let at_least = |at| Client::new(&cache, "", Start::AtLeast(version(at)), Cursor::default());
    let probe = |at| {
        let check = cache.lock().begin_check();
        cache.lock().probed(&check, version(at))
    };
    let mut future = at_least(10);
    assert_eq!(future.read(), "Behind");
    assert!(!probe(9));
    assert_eq!(future.read(), r#"Detach(FutureVersion(ResourceVersion("10")))"#);
    // That probe says nothing about a version that a later caller brings.
    let mut later = at_least(10);
    assert_eq!(later.read(), "Behind");
    assert!(probe(10));
}

#[test]
fn a_relist_without_differences_expires_only_versions_that_it_cannot_vouch_for() {
    let objects = [object("n/a", 1, "")];
    let cache = loaded(ROOMY, &objects, 5);
    let after = |at| Client::new(&cache, "", Start::After(version(at)), Cursor::default());
    let mut following = after(5);
    following.read();
    relist(&cache, &objects, 9);
    assert_eq!(following.read(), "relisted");
    assert_eq!([5, 9].map(|at| after(at).read()), ["relisted synced@9", "synced@9"]);
    assert_eq!(after(7).read(), "Detach(Expired)");
    relist(&cache, &objects, 8);
    assert_eq!(following.read(), "Detach(Expired)");
}

#[test]
fn a_check_lets_a_quiet_kind_reach_a_version_and_disturbs_nobody() {
    let objects = [object("n/a", 1, "")];
    let cache = loaded(ROOMY, &objects, 5);
    let mut bystander = Client::fresh(&cache, "");
    bystander.read();
    let mut read = Client::new(&cache, "", Start::AtLeast(version(8)), Cursor::default());
    assert_eq!(read.read(), "Behind");
    assert_eq!(judge(&cache, &objects, 9), Verdict::Agrees);
    assert_eq!(read.read(), "snapshot:Initial +n/a@1 synced@9");
    assert!(bystander.wakes.0.lock().is_empty());
}

#[test]
fn a_version_follows_kubernetes_rules() {
    let cache = loaded(ROOMY, &[], 5);
    cache.lock().apply(object("n/a", 6, ""));
    let after =
        |text| Client::new(&cache, "", Start::After(ResourceVersion::new(text)), Cursor::default());
    assert_eq!(after("4").read(), "Detach(Expired)");
    assert_eq!(after("x").read(), r#"Detach(BadVersion("resource_version"))"#);
    let (mut covered, mut future) = (after("5"), after("7"));
    assert_eq!(covered.read(), "+n/a@6 synced@6");
    assert_eq!(future.read(), "synced@7");

    cache.lock().apply(object("n/a", 7, ""));
    cache.lock().apply(object("n/a", 8, ""));
    relist(&cache, &[], 9);
    assert_eq!(covered.read(), "~n/a@7 ~n/a@8 Detach(Expired)");
    assert_eq!(future.read(), "~n/a@8 Detach(Expired)");
}

#[test]
fn what_a_client_holds_counts_until_it_has_been_sent_a_change() {
    let kept = object("n/a", 1, "");
    for (changes_read, expected) in [(0, "kept:1 "), (1, "+n/a@1 ")] {
        let cache = loaded(ROOMY, std::slice::from_ref(&kept), 5);
        let quota = Quota::new(Limit { max: 1 << 20, unit: "bytes", field: "" });
        let held = Held::new(vec![kept.fingerprint()], quota.permit()).map(Into::into);
        let state = ClientState { held, ..ClientState::resuming(&cursor_of(&cache).encode()) };
        cache.lock().apply(object("n/b", 6, ""));
        let mut client = Client::of(0, &cache, selecting(""), state);
        while client.subscriber.client.stage == Stage::Waiting {
            client.step();
        }
        (0..changes_read).for_each(|_| drop(client.step()));
        // Its replay has begun, and now loses the history.
        (7..9).for_each(|at| cache.lock().apply(object("n/b", at, "")));
        cache.lock().reclaim(usize::MAX);
        assert_eq!(client.read(), format!("snapshot:FellBehind {expected}+n/b@8 synced@8"));
    }
}
