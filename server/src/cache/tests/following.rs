//! One subscriber on one informer.

use std::sync::Arc;

use parking_lot::Mutex;

use super::ROOMY;
use crate::{
    cache::{testing::*, *},
    query::Selection,
};

#[test]
fn entering_and_leaving_a_selector_are_an_add_and_a_delete() {
    let cache = loaded(ROOMY, &[object("n/a", 1, "x=1"), object("n/b", 2, "")], 5);
    let mut client = Client::fresh(&cache, "x=1");
    assert_eq!(client.read(), "snapshot:Initial +n/a@1 synced@5");

    cache.lock().apply(object("n/b", 6, "x=1"));
    cache.lock().apply(object("n/b", 7, "x=1,y=1"));
    cache.lock().apply(object("n/a", 8, "x=2"));
    cache.lock().delete(object("n/a", 9, "x=2"));
    cache.lock().delete(object("n/b", 10, "x=1,y=1"));
    assert_eq!(client.read(), "+n/b@6 ~n/b@7 -n/a@8:Unselected -n/b@10:Deleted");
}

#[test]
fn a_deletion_from_after_a_restore_names_the_object_that_the_client_holds() {
    let cache = loaded(ROOMY, &[object("n/a#held", 1, "")], 5);
    let mut client = Client::fresh(&cache, "");
    client.read();
    cache.lock().delete(object("n/a#restored", 6, ""));
    assert_eq!(client.read(), "-n/a@1:Inferred");
}

#[test]
fn not_loaded_never_looks_empty() {
    let cache = Arc::new(Mutex::new(Cache::new(ROOMY)));
    let mut client = Client::fresh(&cache, "");
    assert_eq!(client.read(), "");
    cache.lock().report(outage());
    cache.lock().report(outage());
    assert_eq!(client.read(), "pending");
    relist(&cache, &[], 5);
    assert_eq!(client.read(), "snapshot:Initial loaded synced@5");
}

#[test]
fn a_relist_yields_its_net_differences() {
    let same = object("n/same", 1, "");
    let before = [
        same.clone(),
        object("n/edited", 2, ""),
        object("n/gone", 3, ""),
        object("n/reborn", 4, ""),
    ];
    let cache = loaded(ROOMY, &before, 5);
    let mut client = Client::fresh(&cache, "");
    client.read();

    cache.lock().report(outage());
    assert_eq!(client.read(), "stale");
    assert!(Client::fresh(&cache, "").read().ends_with("stale synced@5"));
    // The edit keeps its version, as after a new schema default.
    relist(&cache, &[same, object("n/edited", 2, "x=1"), object("n/reborn#2", 8, "")], 9);
    assert_eq!(
        client.read(),
        "-n/gone@3:Inferred ~n/edited@2 -n/reborn@4:Inferred +n/reborn@8 relisted"
    );
}

#[test]
fn only_a_subscriber_with_something_to_read_can_fall_behind() {
    let cache = loaded(2000, &[], 1);
    let (mut slow, mut unconcerned) = (Client::fresh(&cache, "x"), Client::fresh(&cache, "y=1"));
    slow.read();
    unconcerned.read();
    for version in 2..100 {
        cache.lock().apply(object("n/a", version, "x=1"));
    }
    assert_eq!(slow.wakes.0.lock().len(), 1);
    assert_eq!(slow.read(), "snapshot:FellBehind +n/a@99 synced@99");
    assert!(unconcerned.wakes.0.lock().is_empty());
    assert_eq!(unconcerned.read(), "");
    assert_eq!(unconcerned.cursor().checkpoint.version, version(99));
}

#[test]
fn an_unread_snapshot_is_given_up_and_frees_its_objects() {
    let objects: Vec<_> = (0..1000).map(|n| object(&format!("n/{n}"), 1, "")).collect();
    let cache = loaded(0, &objects, 1);
    let mut client = Client::fresh(&cache, "");
    assert!(matches!(client.step(), Step::Send(batch) if !batch.cursor.exact));
    relist(&cache, &[], 2);

    cache.lock().sweep_snapshots(1);
    assert!(Arc::strong_count(&objects[500]) > 1);
    cache.lock().sweep_snapshots(1);
    assert_eq!(Arc::strong_count(&objects[500]), 1);
    assert_eq!(client.read(), "snapshot:FellBehind synced@2");
}

#[test]
fn a_kind_that_goes_away_is_pending_and_then_empty() {
    let cache = loaded(ROOMY, &[object("n/a", 1, ""), object("n/b", 2, "")], 2);
    let mut client = Client::fresh(&cache, "");
    client.read();
    cache.lock().delete(object("n/a", 3, ""));
    cache.lock().close(StopReason::Unserved(outage().into()));
    assert_eq!(client.read(), "-n/a@3:Deleted pending -n/b@2:Unserved Detach(Unserved)");
    assert!(!client.cursor().exact);
}

#[test]
fn a_dead_informer_wakes_and_detaches_its_subscribers() {
    let cache = loaded(ROOMY, &[], 1);
    let mut client = Client::fresh(&cache, "");
    client.read();
    cache.lock().close(StopReason::Aborted);
    assert_eq!(client.wakes.0.lock().len(), 1);
    assert_eq!(client.read(), "Detach(Aborted)");
}

#[test]
fn a_name_or_namespace_does_not_match_by_prefix() {
    let objects = ["n/a", "n/ab", "n-x/a", "nn/a"].map(|key| object(key, 1, ""));
    let found = |namespace: &str, name: &str| {
        let selection =
            Selection { namespace: namespace.into(), name: name.into(), ..selecting("") };
        format!("{:?}", store(&objects).candidates(&selection, None).collect::<Vec<_>>())
    };
    assert_eq!(found("n", ""), "[n/a@1, n/ab@1]");
    assert_eq!(found("n", "a"), "[n/a@1]");
}
