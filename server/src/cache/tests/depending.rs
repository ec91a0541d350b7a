//! Tracked references.

use std::sync::Arc;

use super::ROOMY;
use crate::{
    cache::{testing::*, *},
    query::Etag,
};

fn caught_up(cache: &SharedCache, labels: &str) -> Dependency {
    let owner = Owner { caller: 0, waker: Arc::new(Wakes::default()), token: 0 };
    let mut dependency = Dependency::new(cache.clone(), selecting(labels).into(), owner);
    assert_eq!(poll(&mut dependency, false), "catch-up");
    dependency
}

fn poll(dependency: &mut Dependency, merge: bool) -> String {
    let words =
        dependency.poll(merge, &mut None).unwrap().signals.into_iter().map(|signal| match signal {
            Signal::CatchUp => "catch-up".into(),
            Signal::Changed(event, _) => describe(&event),
        });
    words.collect::<Vec<_>>().join(" ")
}

#[test]
fn every_change_fires_unless_the_reader_is_slow() {
    let cache = loaded(ROOMY, &[], 1);
    let (mut fast, mut slow) = (caught_up(&cache, "x=1"), caught_up(&cache, "x=1"));
    cache.lock().apply(object("n/a", 2, "x=1"));
    cache.lock().apply(object("n/a", 3, "x=2"));
    cache.lock().apply(object("n/a", 4, "x=3"));
    assert_eq!(poll(&mut fast, false), "+n/a@2 -n/a@3:Unselected");
    assert_eq!(poll(&mut slow, true), "-n/a@3:Unselected");
    assert_eq!(poll(&mut slow, true), "");
}

#[test]
fn falling_out_of_history_never_loses_the_trigger() {
    let cache = loaded(2000, &[], 1);
    let (mut early, mut busy, mut idle) =
        (caught_up(&cache, "x=1"), caught_up(&cache, "x=2"), caught_up(&cache, "x=3"));
    cache.lock().apply(object("n/a", 2, "x=1"));
    for version in 3..100 {
        cache.lock().apply(object("n/b", version, "x=2"));
    }
    assert_eq!(
        [&mut early, &mut busy, &mut idle].map(|d| poll(d, false)),
        ["catch-up", "~n/b@99", ""]
    );
}

#[test]
fn a_relist_fires_only_what_it_changed() {
    let same = object("n/same", 1, "x=1");
    let cache = loaded(0, &[same.clone(), object("n/gone", 1, "x=2")], 1);
    let (mut unchanged, mut changed) = (caught_up(&cache, "x=1"), caught_up(&cache, "x=2"));
    relist(&cache, &[same], 2);
    let update = unchanged.poll(false, &mut None).unwrap();
    assert!(update.signals.is_empty() && update.condition == Some(Condition::Relisted));
    assert_eq!(poll(&mut changed, false), "catch-up");
}

#[test]
fn a_kind_that_goes_away_fires_those_that_still_matched() {
    let cache = loaded(ROOMY, &[object("n/a", 1, "x=1")], 1);
    let (mut matched, mut unmatched) = (caught_up(&cache, "x=1"), caught_up(&cache, "x=2"));
    cache.lock().close(StopReason::Unserved(outage().into()));
    assert_eq!([&mut matched, &mut unmatched].map(|d| poll(d, false)), ["-n/a@1:Unserved", ""]);
}

#[test]
fn a_change_during_the_verification_of_a_read_still_fires() {
    let objects = Vec::from_iter((0..2000).map(|n| object(&format!("n/{n}"), 1, "")));
    let (cache, selection, mut read) = (loaded(ROOMY, &objects, 1), selecting(""), Etag::default());
    objects.iter().for_each(|object| read.add(&selection, object));
    let owner = Owner { caller: 0, waker: Arc::new(Wakes::default()), token: 0 };
    let mut dependency = Dependency::new(cache.clone(), selection.into(), owner);
    assert!(dependency.poll(false, &mut Some(read.into())).unwrap().signals.is_empty());
    cache.lock().apply(object("n/999", 2, ""));
    assert_eq!(String::from_iter((0..10).map(|_| poll(&mut dependency, false))), "~n/999@2");
    assert_eq!(cache.lock().summary().pinned_bytes, 0);
}

#[test]
fn a_relist_is_reported_even_if_the_cache_is_stale_when_it_is_first_seen() {
    let cache = loaded(ROOMY, &[], 1);
    let mut dependency = caught_up(&cache, "");
    let mut condition = || dependency.poll(false, &mut None).unwrap().condition.unwrap();
    relist(&cache, &[], 2);
    cache.lock().report(outage());
    assert!(matches!(condition(), Condition::Stale(_)));
    cache.lock().recover();
    assert_eq!([condition(), condition()], [Condition::Relisted, Condition::Loaded]);
}
