//! What a seed decides about a round: who subscribes to what, and which faults come when.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{
    Access, Interest, Shape, Sort, Trace,
    writer::{COLORS, NAMES, NAMESPACES},
};
use crate::Flow;

pub const REPLICAS: usize = 2;
/// Time in a plan is counted in writes.
pub const WRITES: usize = 240;
/// The only namespace that a tenant may read.
pub const TENANT_NAMESPACE: &str = NAMESPACES[0];

/// A number is a replica. Its front is its link to the clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Upstream(usize, Flow),
    Front(usize, Flow),
    CutUpstream(usize),
    CutFront(usize),
    Pause(usize),
    Continue(usize),
    Kill(usize),
    Drain(usize),
    RestartApiserver,
    RestoreEtcd,
}

/// The faults to inject before each write. All of them have ended before the last.
pub fn faults(rng: &mut Rng, round: usize) -> BTreeMap<usize, Vec<Fault>> {
    let mut plan = BTreeMap::<_, Vec<_>>::new();
    let mut add = |at, fault| plan.entry(at).or_default().push(fault);
    // Each replica has one fault at a time, so those of different replicas overlap.
    for replica in 0..REPLICAS {
        let mut at = rng.usize(5..30);
        while at < WRITES - 50 {
            let flow = rng.choice([Flow::Hold, Flow::Refuse, Flow::Swallow]).unwrap();
            let (fault, mends) = match rng.u8(..10) {
                0..3 => {
                    (Fault::Upstream(replica, flow), vec![Fault::Upstream(replica, Flow::Pass)])
                }
                // A client would take longer than a round to give up a swallowed connection.
                3..5 => (
                    Fault::Front(replica, flow),
                    vec![Fault::Front(replica, Flow::Pass), Fault::CutFront(replica)],
                ),
                5 => (Fault::CutUpstream(replica), vec![]),
                6 => (Fault::Pause(replica), vec![Fault::Continue(replica)]),
                // The first replica lives through the whole run, so that a leak can show.
                7 if replica > 0 => (Fault::Kill(replica), vec![]),
                8 if replica > 0 => (Fault::Drain(replica), vec![]),
                _ => (Fault::CutFront(replica), vec![]),
            };
            add(at, fault);
            at += rng.usize(5..45);
            mends.into_iter().for_each(|mend| add(at, mend));
            at += rng.usize(1..30);
        }
    }
    let at = rng.usize(WRITES / 4..WRITES * 3 / 4);
    match round % 4 {
        0 => add(at, Fault::RestartApiserver),
        1 => add(at, Fault::RestoreEtcd),
        _ => {}
    }
    plan
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    Tenant,
    /// A tenant who loses the right when the faults are over.
    Leaver,
}

pub struct Member {
    pub role: Role,
    pub first_replica: usize,
    /// Before which write it stops reading, for the rest of the faults.
    pub stalls_at: Option<usize>,
    pub traces: Vec<Trace>,
}

/// For every sort: an administrator who reads and one who stalls, a tenant and a leaver.
pub fn members(rng: &mut Rng) -> Vec<Member> {
    let everything = Interest::default();
    let home = Interest { namespace: Some(TENANT_NAMESPACE), ..Interest::default() };
    let away = Interest { namespace: Some(NAMESPACES[1]), ..Interest::default() };
    let mut members = Vec::new();
    for sort in Sort::all() {
        let trace =
            |interest: &Interest, access| Trace { access, ..Trace::new(sort, interest.clone()) };
        let [a, b, c, d] = std::array::from_fn(|_| narrow(rng));
        let granted = |interests: &[&Interest]| -> Vec<Trace> {
            interests.iter().map(|interest| trace(interest, Access::Granted)).collect()
        };
        let mut tenant = granted(&[&Interest { namespace: home.namespace, ..d }]);
        tenant.extend([&everything, &away].map(|interest| trace(interest, Access::Denied)));
        for (role, stalls, traces) in [
            (Role::Admin, false, granted(&[&everything, &a, &b])),
            (Role::Admin, true, granted(&[&everything, &c])),
            (Role::Tenant, false, tenant),
            (Role::Leaver, false, vec![trace(&home, Access::Revoked)]),
        ] {
            let stalls_at = stalls.then(|| rng.usize(..WRITES / 2));
            members.push(Member { role, first_replica: rng.usize(..REPLICAS), stalls_at, traces });
        }
    }
    members
}

fn narrow(rng: &mut Rng) -> Interest {
    let shapes = [Shape::Whole, Shape::NoManagedFields, Shape::Metadata, Shape::Size];
    let mut interest = Interest { shape: rng.choice(shapes).unwrap(), ..Interest::default() };
    for _ in 0..rng.u8(1..=2) {
        match rng.u8(..5) {
            0 => interest.namespace = rng.choice(NAMESPACES),
            1 => interest.name = rng.choice(NAMES),
            2 => interest.color = rng.choice(COLORS),
            3 => interest.larger_than = Some(rng.u64(2..7)),
            _ => interest.shard = Some((rng.u32(..3), 3)),
        }
    }
    interest
}
