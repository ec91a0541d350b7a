//! A cache that merges namespaces of others.

use std::sync::Arc;

use parking_lot::Mutex;

use super::ROOMY;
use crate::{
    cache::{testing::*, *},
    query::Selection,
};

fn merged_at(at: u64) -> SharedCache {
    let mut cache = Cache::merging(ROOMY);
    cache.merged_to(&version(at), version(at));
    Arc::new(Mutex::new(cache))
}

fn watched(cache: &SharedCache, key: &str, at: u64) {
    cache.lock().merge_watched(&Change::Added(object(key, at, "")), &version(at));
}

#[test]
fn a_cursor_replays_the_coming_and_going_of_a_namespace() {
    let (cache, namespace) = (merged_at(5), Selection { namespace: "n".into(), ..<_>::default() });
    let source = store(&[object("n/a", 1, "x=1"), object("n/b", 2, ""), object("o/c", 3, "x=1")]);
    let mut client = Client::fresh(&cache, "x=1");
    client.read();
    let before = client.cursor();

    let mut merge = Merge::default();
    merge.add(&source, &namespace);
    cache.lock().merge(merge, &version(6));
    assert_eq!(Client::resuming(&cache, "x=1", &before).read(), "+n/a@1 synced@6");
    assert_eq!(client.read(), "+n/a@1");

    let mut merge = Merge::default();
    merge.remove(cache.lock().store(), &namespace);
    cache.lock().merge(merge, &version(7));
    let events = Client::resuming(&cache, "x=1", &client.cursor()).read();
    assert_eq!(events, "-n/a@1:Unselected synced@7");
}

#[test]
fn a_change_that_comes_late_is_never_lost() {
    let cache = merged_at(5);
    watched(&cache, "early/a", 7);
    let mut listed = Client::fresh(&cache, "");
    assert_eq!(listed.read(), "snapshot:Initial +early/a@7 synced@7");
    watched(&cache, "late/b", 6);
    let mut by_version = Client::new(&cache, "", Start::After(version(7)), Cursor::default());
    assert_eq!(by_version.read(), "+late/b@6 synced@7");
    cache.lock().merged_to(&version(7), version(7));
    assert!(Client::resuming(&cache, "", &listed.cursor()).read().contains("+late/b@6"));
}

#[test]
fn a_read_waits_for_the_slowest_source() {
    let cache = merged_at(5);
    watched(&cache, "early/a", 7);
    let mut read = Client::new(&cache, "", Start::AtLeast(version(7)), Cursor::default());
    assert_eq!((read.read(), cache.lock().sought()), ("Behind".into(), Some(Some(version(7)))));
    cache.lock().merged_to(&version(7), version(7));
    assert_eq!(read.read(), "snapshot:Initial +early/a@7 synced@7");
}

#[test]
fn a_feed_reaches_each_floor_by_its_version_or_by_a_later_check() {
    let cache = merged_at(5);
    let wakes = Arc::new(Wakes::default());
    let owner = Owner { caller: 0, waker: wakes.clone(), token: 0 };
    let mut feed = Feed::new(cache.clone(), Arc::default(), owner);
    assert!(feed.floor(&version(5)).is_none());

    // A restore has undone the second version.
    let earlier = cache.lock().begin_check();
    let [near, undone] = [6, 900].map(|at| feed.floor(&version(at)).unwrap());
    feed.poll().unwrap();
    wakes.0.lock().clear();
    assert!(!feed.has_reached(&near));
    cache.lock().merged_to(&version(6), version(6));
    assert_eq!(*wakes.0.lock(), [0]);
    cache.lock().confirm(&earlier, version(6));
    assert!(feed.has_reached(&near) && !feed.has_reached(&undone));

    let later = cache.lock().begin_check();
    cache.lock().confirm(&later, version(6));
    assert!(feed.has_reached(&undone));
    feed.stop_catching_up();
    assert!(cache.lock().sought().is_none());
}
