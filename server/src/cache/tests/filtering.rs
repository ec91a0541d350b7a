//! The changes that the dispatcher rules out for a subscriber with a filter.

use std::{sync::Arc, time::Duration};

use super::ROOMY;
use crate::{
    cache::{testing::*, *},
    quota::{Limit, Quota},
};

fn filtering(cache: &SharedCache, labels: &str, filter: &str) -> Client {
    let selection = selecting(labels).with_filter(filter);
    let mut client = Client::of(1, cache, selection, ClientState::resuming(""));
    read(&mut client);
    client
}

/// Like [`Client::read`], but it runs the filter when asked to.
fn read(client: &mut Client) -> Vec<String> {
    let (quota, mut words) = (Quota::new(Limit { max: ROOMY, unit: "", field: "" }), Vec::new());
    client.wakes.0.lock().clear();
    loop {
        match client.step() {
            Step::Send(batch) => words.extend(batch.events.iter().map(describe)),
            Step::Evaluate(evaluation) => drop(evaluation.run(Duration::ZERO, quota.permit())),
            _ => return words,
        }
    }
}

fn is_woken(client: &Client) -> bool {
    !client.wakes.0.lock().is_empty()
}

#[test]
fn a_subscriber_is_woken_only_by_a_match_or_a_first_failure_and_needs_no_history_meanwhile() {
    let cache = loaded(0, &[], 1);
    let mut dispatcher = Dispatcher::new(cache.clone(), Arc::new(Wakes::default()));
    let mut client = filtering(&cache, "", "int(object.metadata.labels.x) % 10 == 0");
    for (version, labels, expected) in [
        (2, "x=1", ""),
        (3, "x=2", ""),
        (4, "", "filter-failed"),
        (5, "y=1", ""),
        (6, "x=3", ""),
        (7, "x=10", "+n/a@7"),
    ] {
        cache.lock().apply(object("n/a", version, labels));
        while dispatcher.step() {}
        assert_eq!(is_woken(&client), !expected.is_empty(), "{labels}");
        if is_woken(&client) {
            assert_eq!(read(&mut client).join(" "), expected);
        }
    }
}

#[test]
fn a_cursor_s_digest_leaves_the_filter_out_whenever_the_dispatcher_runs() {
    for seed in 0..40 {
        let (mut rng, cache) = (fastrand::Rng::with_seed(seed), loaded(ROOMY, &[], 1));
        let mut dispatcher = Dispatcher::new(cache.clone(), Arc::new(Wakes::default()));
        // The filter reads more than metadata, as the digest of a query without one does.
        let mut client =
            filtering(&cache, "x!=1", "object.metadata.labels.x == '0' && !has(object.data)");
        let [mut unfiltered, mut selected] = ["x!=1", "x=0"].map(|it| Client::fresh(&cache, it));
        let mut received = Vec::new();
        selected.read();
        for version in 2..100 {
            let written =
                object(&format!("n/{}", rng.u8(..3)), version, &format!("x={}", rng.u8(..6)));
            match rng.u8(..20) {
                0 => relist(&cache, &[written], version),
                1..8 => drop(dispatcher.step()),
                8..12 if is_woken(&client) => received.extend(read(&mut client)),
                // As for a heartbeat.
                12 => {
                    received.extend(read(&mut client));
                    unfiltered.read();
                    assert_eq!(
                        client.cursor().checkpoint,
                        unfiltered.cursor().checkpoint,
                        "{seed}"
                    );
                }
                _ => cache.lock().apply(written),
            }
        }
        while dispatcher.step() {}
        if is_woken(&client) {
            received.extend(read(&mut client));
        }
        assert_eq!(received.join(" "), selected.read(), "seed {seed}");
    }
}
