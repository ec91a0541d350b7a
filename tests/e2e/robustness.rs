//! A short run of the robustness suite.

use std::time::Duration;

use watchgate_tests::robustness;

const SEED: u64 = 1;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_promise_holds_under_random_faults() {
    println!("seed {SEED}");
    let report = robustness::run(SEED, Duration::ZERO, |_| {}).await;
    let report = report.unwrap_or_else(|violations| panic!("{violations}"));
    assert!(report.faults > 10 && report.steps > 10 * report.changes, "{report:?}");
    assert!(report.greedy_loads > 10, "{report:?}");
    assert!(report.narrow_informers > 0 && report.replays > 0 && report.kept > 0, "{report:?}");
}
