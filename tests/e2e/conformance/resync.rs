//! What a move to a replica without history costs.

use futures::future::join_all;

use super::{
    FEEDS,
    driver::{Drivers, programs},
};
use crate::support::*;

/// Their fingerprints alone are over the limit of the last gateway.
const OBJECTS: usize = 64;
const SMALL_REQUESTS: &str = "--max-request-bytes=500";

#[tokio::test]
async fn a_cold_replica_sends_only_what_the_client_lacks() {
    let ((first, kind), second, third, limited) = tokio::join!(
        setup(&[]),
        Gateway::start(&[]),
        Gateway::start(&[]),
        Gateway::start(&[SMALL_REQUESTS])
    );
    let names = Vec::from_iter((0..OBJECTS).map(|n| format!("o{n}")));
    join_all(names.iter().map(|name| kind.create(name))).await;
    let relay = Relay::to(first.port()).await;
    let mut drivers = Drivers::connect_with(programs(), json!({ "server": relay.address() })).await;
    for id in FEEDS {
        drivers.start(id, &json!({ "resource": kind.resource(), "namespace": "default" })).await;
        drivers.until(id, "synced").await;
    }
    let streams = drivers.0.len() * FEEDS.len();

    let changes = async { drop(tokio::join!(kind.edit("o0"), kind.delete("o1"))) };
    let differences = ["modified o0", "deleted o1"];
    move_after(changes, &mut drivers, &relay, &second, "RESYNCED", &differences).await;
    assert_eq!(second.metric("watchgate_kept_total", &[]).await, (streams * (OBJECTS - 2)) as f64);

    let changes = async { drop(kind.create("kube-system/unwatched").await) };
    move_after(changes, &mut drivers, &relay, &third, "RELISTED", &[]).await;
    assert_eq!(third.metric("watchgate_snapshots_total", &[]).await, 0.0);

    let changes = async { drop(tokio::join!(kind.edit("o0"), kind.delete("o2"))) };
    let differences = ["modified o0", "deleted o2"];
    move_after(changes, &mut drivers, &relay, &limited, "RESYNCED", &differences).await;
    assert_eq!(limited.metric("watchgate_kept_total", &[]).await, 0.0);

    let mut truth = truth(&api(), &kind.all()).await;
    truth.retain(|_, object| object["metadata"]["namespace"] == "default");
    FEEDS.iter().for_each(|id| drivers.assert_holds(id, &truth));
    drivers.finish().await;
}

/// Makes changes while the clients are disconnected, and asserts what they report at the next
/// gateway until they are live for this reason.
async fn move_after(
    changes: impl Future<Output = ()>,
    drivers: &mut Drivers,
    relay: &Relay,
    next: &Gateway,
    reason: &str,
    expected: &[&str],
) {
    relay.set(Flow::Refuse);
    for id in FEEDS {
        drivers.expect_until(id, "condition STALE", &[]).await;
    }
    changes.await;
    relay.retarget(next.port());
    relay.set(Flow::Pass);
    for id in FEEDS {
        drivers.expect_until(id, &format!("condition LIVE {reason}"), expected).await;
    }
}
