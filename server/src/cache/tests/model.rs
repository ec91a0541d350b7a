//! A client that reads, stalls and hops between two lagging replicas at random.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    cache::{testing::*, *},
    model::{Key, Object},
};

type World = BTreeMap<Key, Arc<Object>>;

/// The cluster after each write, with the write. A version is an index into this.
fn random_history(rng: &mut fastrand::Rng) -> Vec<(World, Arc<Object>)> {
    let mut states = vec![(World::new(), object("n/none", 0, ""))];
    for version in 1..120 {
        let mut world = states[states.len() - 1].0.clone();
        let name = format!("n/{}", rng.u8(..5));
        let existing = world.values().find(|o| format!("n/{}", o.name()) == name).cloned();
        let uid = existing.as_ref().map_or(version.to_string(), |old| old.uid().into());
        let written = object(&format!("{name}#{uid}"), version, &format!("x={}", rng.u8(..3)));
        match existing {
            Some(old) if rng.u8(..3) == 0 => world.remove(old.key()),
            _ => world.insert(written.key().clone(), written.clone()),
        };
        states.push((world, written));
    }
    states
}

#[derive(Default)]
struct Mirror {
    held: World,
    unseen: Option<World>,
    newest: BTreeMap<Key, u64>,
}

impl Mirror {
    fn apply(&mut self, event: Event) {
        match event {
            Event::Snapshot(_) => self.unseen = Some(std::mem::take(&mut self.held)),
            Event::Synced(_) => self.unseen = None,
            Event::Added(object) => assert!(self.put(object).is_none(), "added while present"),
            Event::Modified(object) => {
                let old = self.put(object.clone()).expect("modified while absent");
                assert!(old.uid() == object.uid() && old.version() < object.version());
            }
            Event::Deleted(object, _) => assert!(self.held.remove(object.key()).is_some()),
            Event::Kept(_) => unreachable!("nothing was held"),
            Event::Condition(_) => {}
        }
    }

    fn put(&mut self, object: Arc<Object>) -> Option<Arc<Object>> {
        let version = object.version().as_str().parse().unwrap();
        let newest = self.newest.insert(object.key().clone(), version);
        assert!(newest <= Some(version), "{object:?} went back from {newest:?}");
        self.held.insert(object.key().clone(), object)
    }
}

#[test]
fn a_client_converges_and_never_goes_back() {
    for seed in 0..300 {
        println!("seed {seed}");
        let mut rng = fastrand::Rng::with_seed(seed);
        let states = random_history(&mut rng);
        let mut replicas = [0, 1].map(|_| (loaded(rng.usize(..20_000), &[], 0), 0));
        let (mut client, mut mirror) = (Client::fresh(&replicas[0].0, "x!=0"), Mirror::default());
        let mut cursor = Cursor::default();
        let mut step = |client: &mut Client, cursor: &mut Cursor| match client.step() {
            Step::Send(batch) => {
                batch.events.into_iter().for_each(|event| mirror.apply(event));
                *cursor = batch.cursor;
                true
            }
            _ => false,
        };

        while replicas.iter().any(|(_, at)| *at < states.len() - 1) {
            let newest = replicas[0].1.max(replicas[1].1);
            let (cache, at) = &mut replicas[rng.usize(..2)];
            match rng.u8(..20) {
                0 => client = Client::resuming(cache, "x!=0", &cursor),
                1 => {
                    *at = (newest + rng.usize(..8)).min(states.len() - 1);
                    relist(cache, &states[*at].0.values().cloned().collect::<Vec<_>>(), *at as u64);
                }
                2..10 => drop(step(&mut client, &mut cursor)),
                _ if *at + 1 < states.len() => {
                    *at += 1;
                    match &states[*at] {
                        (world, written) if world.contains_key(written.key()) => {
                            cache.lock().apply(written.clone())
                        }
                        (_, written) => cache.lock().delete(written.clone()),
                    }
                }
                _ => {}
            }
        }
        while step(&mut client, &mut cursor) {}

        let expected = states[states.len() - 1].0.values().filter(|o| o.label("x") != Some("0"));
        assert_eq!(
            format!("{:?}", Vec::from_iter(mirror.held.values())),
            format!("{:?}", Vec::from_iter(expected))
        );
        assert!(mirror.unseen.is_none());
    }
}
