//! The Rust SDK's tracker.

use std::time::Duration;

use futures::StreamExt;
use watchgate_client::{Observer, TrackEvent, Trigger, TriggerCause, Triggers};

use crate::{sdk::*, support::*};

async fn next_trigger(events: &mut Triggers) -> Trigger {
    loop {
        match soon(events.next()).await.unwrap() {
            TrackEvent::Trigger(trigger) => return trigger,
            TrackEvent::Failed(_, _, error) | TrackEvent::Error(error) => panic!("{error}"),
            _ => {}
        }
    }
}

async fn next_name(events: &mut Triggers) -> String {
    let Trigger { cause, name, .. } = next_trigger(events).await;
    format!("{cause:?} {name}")
}

#[tokio::test]
async fn references_can_be_tracked_read_replaced_and_forgotten() {
    let (gateway, kind) = setup(&[]).await;
    let ((tracker, mut events), observer) =
        (gateway.sdk().tracker(None), Observer::new("default", "o"));
    let [a, b] = ["a", "b"].map(|name| kind.query().name(name));
    assert_eq!(
        tracker.track(&observer, kind.query()).await.unwrap_err().reason(),
        Reason::InvalidQuery
    );
    tracker.track(&observer, a.clone()).await.unwrap();
    assert_eq!(next_name(&mut events).await, "CatchUp a");
    let tracked = tracker.tracked(&observer, a.clone()).unwrap();
    let mut watch = tracked.watch();
    until(&mut watch, "synced").await;
    kind.create("a").await;
    assert_eq!(next_name(&mut events).await, "Added a");
    assert_eq!(tracked.list::<RawObject>().await.unwrap().items.len(), 1);
    until(&mut watch, "added a").await;

    let refused = tracker.replace(&observer, [b.clone(), kind.query().name("a/b")]).await.unwrap();
    assert_eq!(Vec::from_iter(refused.iter().map(|(query, _)| &query.as_proto().name)), ["a/b"]);
    assert_eq!(next_name(&mut events).await, "CatchUp b");
    assert!(tracker.tracked(&observer, a.clone()).is_none());
    tracker.untrack(&observer, b).await.unwrap();
    tracker.track(&observer, a).await.unwrap();
    tracker.forget(&observer).await.unwrap();
    tracker.track(&Observer::new("default", "last"), kind.query().name("c")).await.unwrap();
    kind.create("b").await;
    kind.delete("a").await;
    kind.create("c").await;
    assert!(next_name(&mut events).await.ends_with(" c"));
}

#[tokio::test]
async fn a_bound_tracker_cannot_leave_its_namespace_and_a_lease_is_not_renewed_for_it() {
    let ((gateway, kind), namespace) = (setup(&[]).await, api().new_namespace().await);
    kind.create("a").await;
    let _loaded = gateway.synced(kind.wire()).await;
    let (tracker, mut events) = gateway.sdk().tracker(Some(Duration::from_secs(1)));
    let (bound, elsewhere) =
        (tracker.bind(Observer::new(&namespace, "o")), kind.query().namespace("default").name("a"));
    bound.track(elsewhere.clone()).await.unwrap();
    assert_eq!(next_trigger(&mut events).await.namespace, namespace);
    assert!(matches!(soon(events.next()).await, Some(TrackEvent::Expired(..))));
    assert_eq!(bound.begin().get::<RawObject>(elsewhere).await.unwrap().object, None);
}

#[tokio::test]
async fn references_reach_other_namespaces_unless_the_tracker_is_bound() {
    let ((gateway, kind), away) = (setup(&[]).await, api().new_namespace().await);
    kind.create("home").await;
    kind.create(&format!("{away}/away")).await;
    let ((tracker, mut events), observer) =
        (gateway.sdk().tracker(None), Observer::new("default", "o"));
    let selected = kind.query().namespace_selector(format!("team={away}"));
    tracker.track(&observer, selected.clone()).await.unwrap();
    next_trigger(&mut events).await;
    set_team(&away, &away).await;
    let Trigger { name, references, .. } = next_trigger(&mut events).await;
    assert_eq!((&*name, &references[..]), ("away", std::slice::from_ref(&selected)));

    let bound = tracker.bind(observer.clone());
    for query in [selected, kind.query().namespaces([&away, "kube-system"]).unwrap()] {
        for (reads, expected) in
            [(tracker.begin(observer.clone()), "away"), (bound.begin(), "home")]
        {
            let items = reads.list::<RawObject>(query.clone()).await.unwrap().items;
            assert_eq!(Vec::from_iter(items.iter().map(RawObject::name)), [expected]);
        }
    }
}

#[tokio::test]
async fn a_hundred_thousand_references_survive_a_new_gateway() {
    const OBSERVERS: usize = 100;
    const EACH: usize = 1000;
    let (gateway, kind) = setup(&[]).await;
    let relay = Relay::to(gateway.port()).await;
    let (tracker, mut events) =
        Client::new(&relay.address()).unwrap().tracker(Some(Duration::from_secs(3600)));
    for observer in 0..OBSERVERS {
        let references = (0..EACH).map(|n| kind.query().name(format!("m{}", observer * EACH + n)));
        assert!(
            tracker
                .replace(&Observer::new("default", observer.to_string()), references)
                .await
                .unwrap()
                .is_empty()
        );
    }
    for _ in 0..OBSERVERS * EACH {
        next_trigger(&mut events).await;
    }
    let second = Gateway::start(&[]).await;
    relay.retarget(second.port());
    drop(gateway);
    let mut caught_up = std::collections::HashSet::new();
    while caught_up.len() < OBSERVERS * EACH {
        let trigger = next_trigger(&mut events).await;
        assert!(trigger.cause == TriggerCause::CatchUp && caught_up.insert(trigger.name));
    }
    kind.create("m99999").await;
    assert_eq!(next_trigger(&mut events).await.observer.name, "99");
}

#[tokio::test]
async fn reads_become_the_dependencies_unless_the_reconcile_fails() {
    let (gateway, kind) = setup(&[]).await;
    let ((tracker, _events), observer) =
        (gateway.sdk().tracker(None), Observer::new("default", "o"));
    let [a, b, labelled] =
        [kind.query().name("a"), kind.query().name("b"), kind.query().label_selector("x")];
    let tracked =
        || [&a, &b, &labelled].map(|query| tracker.tracked(&observer, query.clone()).is_some());
    let first = tracker.begin(observer.clone());
    first.get::<RawObject>(a.clone()).await.unwrap();
    first.list::<RawObject>(labelled.clone()).await.unwrap();
    first.finish().await.unwrap();
    assert_eq!(tracked(), [true, false, true]);

    tracker.begin(observer.clone()).get::<RawObject>(b.clone()).await.unwrap();
    assert_eq!(tracked(), [true, true, true]);
    let third = tracker.begin(observer.clone());
    third.get::<RawObject>(b.clone()).await.unwrap();
    third.finish().await.unwrap();
    assert_eq!(tracked(), [false, true, false]);
}

#[tokio::test]
async fn the_observers_of_refused_references_come_back_with_the_permission() {
    let (_secured, kind, client, binding) = authorized().await;
    let ((tracker, triggers), a) = (client.tracker(None), kind.query().name("a"));
    let mut observers = triggers.observers();
    let [early, late, gone] = ["early", "late", "gone"].map(|name| Observer::new("default", name));
    tracker.begin(early.clone()).get::<RawObject>(a.clone()).await.unwrap();
    assert_eq!(client.health(), Ok(()));

    let restore = revoke(&binding).await;
    until_health(&client, Err(Reason::Forbidden)).await;
    for observer in [&late, &gone] {
        // A reconcile may handle the refusal, and so succeed.
        let reads = tracker.begin(observer.clone());
        reads.get::<RawObject>(a.clone()).await.unwrap_err();
        reads.finish().await.unwrap();
    }
    tracker.forget(&gone).await.unwrap();
    restore.await;
    until_health(&client, Ok(())).await;
    let mut waiting = vec![early, late.clone()];
    while !waiting.is_empty() {
        let observer = soon(observers.next()).await.unwrap();
        assert_ne!(observer, gone);
        waiting.retain(|other| *other != observer);
    }
    assert!(tracker.tracked(&late, a.clone()).is_some() && tracker.tracked(&gone, a).is_none());
}

#[tokio::test]
async fn a_read_on_a_lagging_replica_is_never_older_than_the_trigger() {
    let (cluster, (current, kind)) = (Cluster::shared(), setup(&[]).await);
    let upstream = Relay::to(cluster.port).await;
    let lagging = Gateway::start_with(&cluster.kubeconfig_via(&upstream.https()), &[]).await;
    let (_loaded, relay) = (lagging.synced(kind.wire()).await, Relay::to(current.port()).await);
    let (tracker, mut events) = Client::new(&relay.address()).unwrap().tracker(None);
    let (observer, a) = (Observer::new("default", "o"), kind.query().name("a"));
    tracker.track(&observer, a.clone()).await.unwrap();
    next_trigger(&mut events).await;
    upstream.set(Flow::Pause);
    kind.create("a").await;
    assert_eq!(next_name(&mut events).await, "Added a");

    relay.retarget(lagging.port());
    relay.disconnect();
    assert_eq!(next_name(&mut events).await, "CatchUp a");
    let reconcile = tracker.begin(observer);
    let (found, ()) = tokio::join!(reconcile.get::<RawObject>(a), async {
        eventually(async || lagging.metric("watchgate_calls_total", &["Get"]).await > 0.0).await;
        upstream.set(Flow::Pass);
    });
    assert!(found.unwrap().object.is_some());
}

#[tokio::test]
async fn a_replacement_that_takes_several_requests_renews_without_firing() {
    let (gateway, kind) = setup(&[]).await;
    let ((tracker, mut events), observer) =
        (gateway.sdk().tracker(None), Observer::new("default", "o"));
    let reference = |n: usize| kind.query().name(format!("{n:030000}"));
    tracker.replace(&observer, (0..100).map(reference)).await.unwrap();
    for _ in 0..100 {
        next_trigger(&mut events).await;
    }
    tracker
        .replace(&observer, (1..100).map(reference).chain([kind.query().name("new")]))
        .await
        .unwrap();
    assert!(next_name(&mut events).await == "CatchUp new");
    assert!(tracker.tracked(&observer, reference(0)).is_none());
}
