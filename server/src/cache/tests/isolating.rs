//! What one caller's selectors, filters and snapshots cost the others.

use std::sync::Arc;

use super::ROOMY;
use crate::cache::{testing::*, *};

fn synced(cache: &SharedCache, caller: CallerId, labels: &str) -> Client {
    let start = ClientState::resuming("");
    let mut client = Client::of(caller, cache, selecting(labels), start);
    client.read();
    client
}

fn woken(clients: &[Client]) -> usize {
    clients.iter().filter(|client| !client.wakes.0.lock().is_empty()).count()
}

#[test]
fn the_writer_matches_a_few_slots_per_caller_and_callers_take_turns_for_the_rest() {
    let cache = loaded(ROOMY, &[], 1);
    let mut dispatcher = Dispatcher::new(cache.clone(), Arc::new(Wakes::default()));
    let greedy = Vec::from_iter((0..2000).map(|n| synced(&cache, 1, &format!("x!={n}"))));
    let mut modest = Vec::from_iter((0..20).map(|_| synced(&cache, 2, "")));
    cache.lock().apply(object("n/a", 2, "x=100"));
    assert_eq!((woken(&greedy), woken(&modest)), (8, 8));
    assert!(dispatcher.step() && dispatcher.step());
    assert!(woken(&greedy) < 200 && woken(&modest) == 20);
    while dispatcher.step() {}
    assert_eq!(woken(&greedy), 1999);
    assert_eq!(modest[19].read(), "+n/a@2");
}

#[test]
fn a_deferred_subscriber_misses_nothing_whenever_the_dispatcher_runs() {
    for seed in 0..100 {
        let (mut rng, cache) = (fastrand::Rng::with_seed(seed), loaded(ROOMY, &[], 1));
        let mut dispatcher = Dispatcher::new(cache.clone(), Arc::new(Wakes::default()));
        // The first is matched by the writer, and the last by the dispatcher.
        let mut clients = Vec::from_iter((0..9).map(|_| synced(&cache, 1, "x in (0,1)")));
        let mut received = Vec::new();
        let mut read_if_woken = |client: &mut Client| {
            if !std::mem::take(&mut *client.wakes.0.lock()).is_empty() {
                received.extend(client.read().split_whitespace().map(String::from));
            }
        };
        for version in 2..100 {
            let written =
                object(&format!("n/{}", rng.u8(..3)), version, &format!("x={}", rng.u8(..4)));
            match rng.u8(..12) {
                0 => relist(&cache, &[written], version),
                1..4 => drop(dispatcher.step()),
                4..7 => read_if_woken(&mut clients[8]),
                _ => cache.lock().apply(written),
            }
        }
        while dispatcher.step() {}
        read_if_woken(&mut clients[8]);
        assert_eq!(received.join(" "), clients[0].read(), "seed {seed}");
    }
}

#[test]
fn a_deferred_subscriber_gets_a_snapshot_if_the_history_outruns_the_dispatcher() {
    let cache = loaded(0, &[], 1);
    let mut dispatcher = Dispatcher::new(cache.clone(), Arc::new(Wakes::default()));
    let mut clients = Vec::from_iter((0..9).map(|_| synced(&cache, 1, "x")));
    cache.lock().apply(object("n/a", 2, "x=1"));
    cache.lock().apply(object("n/b", 3, ""));
    while dispatcher.step() {}
    assert_eq!(woken(&clients), 9);
    assert_eq!(clients[8].read(), "snapshot:FellBehind +n/a@2 synced@3");
}

#[test]
fn old_objects_count_once_and_readers_that_lose_a_snapshot_share_the_newest() {
    let all = |version| Vec::from_iter((0..400).map(|n| object(&format!("n/{n:03}"), version, "")));
    let (first, second) = (all(1), all(3));
    let (cache, copy) = (loaded(0, &first, 1), 400 * (first[0].size() + 1024));
    let begin = || {
        let mut client = Client::fresh(&cache, "");
        assert!(matches!(client.step(), Step::Send(batch) if !batch.cursor.exact));
        client
    };
    let pinned = || cache.lock().snapshots.pinned_bytes();
    let mut oldest = begin();
    cache.lock().apply(object("n/other", 2, ""));
    let middle = begin();
    relist(&cache, &second, 3);
    drop(middle);
    assert_eq!(pinned(), copy);
    let newest = begin();
    relist(&cache, &all(4), 4);
    assert_eq!(pinned(), 2 * copy);

    cache.lock().reclaim(1);
    assert_eq!((pinned(), Arc::strong_count(&first[300])), (copy, 1));
    let events = oldest.read();
    assert!(events.starts_with("snapshot:FellBehind +n/000@3") && events.contains("@3 synced@3"));
    assert!(events.ends_with("+n/399@4 synced@4"));
    drop(newest);
    assert_eq!(pinned(), 0);
}
