//! What a seed decides about a round: who subscribes to what, and which faults come when.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{
    Access, ClientType, Projection, QuerySpec, Trace,
    writer::{COLORS, NAMES, NAMESPACES},
};
use crate::Flow;

pub const REPLICAS: usize = 2;
/// Enough for one rolling restart of the apiservers and one restore.
pub const MIN_ROUNDS: usize = 2;
/// Time in a plan is counted in writes.
pub const WRITES: usize = 240;
/// The only namespace that a tenant may read.
pub const TENANT_NAMESPACE: &str = NAMESPACES[0];

/// A number is a replica. Downstream is its link to the clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Upstream(usize, Flow),
    Downstream(usize, Flow),
    DisconnectUpstream(usize),
    DisconnectDownstream(usize),
    /// Every upstream request gets a 429 with `Retry-After`.
    Throttle(usize),
    /// Every upstream watch is slow to open.
    DelayWatches(usize),
    /// Ends either of those two.
    Forward(usize),
    Pause(usize),
    Continue(usize),
    Kill(usize),
    Drain(usize),
    RestartApiserver,
    RestoreEtcd,
    /// A rolling restart has these three steps. Writes always go to the first apiserver.
    StartSecondApiserver,
    RollToSecondApiserver,
    RollToFirstApiserver,
}

/// The faults to inject before each write. All of them have ended before the last.
pub fn faults(rng: &mut Rng, round: usize) -> BTreeMap<usize, Vec<Fault>> {
    let mut plan = BTreeMap::<_, Vec<_>>::new();
    let mut add = |at, fault| plan.entry(at).or_default().push(fault);
    // Each replica has one fault at a time, so those of different replicas overlap.
    for replica in 0..REPLICAS {
        let mut at = rng.usize(5..30);
        while at < WRITES - 50 {
            let flow = rng.choice([Flow::Pause, Flow::Refuse, Flow::Blackhole]).unwrap();
            let (fault, recoveries) = match rng.u8(..14) {
                // Pings take longer than a round to find a dead connection. Long runs have the time.
                0..3 if flow == Flow::Blackhole && round < MIN_ROUNDS => (
                    Fault::Upstream(replica, flow),
                    vec![Fault::Upstream(replica, Flow::Pass), Fault::DisconnectUpstream(replica)],
                ),
                0..3 => {
                    (Fault::Upstream(replica, flow), vec![Fault::Upstream(replica, Flow::Pass)])
                }
                // A client would take longer than a round to give up a blackholed connection.
                3..5 => (
                    Fault::Downstream(replica, flow),
                    vec![
                        Fault::Downstream(replica, Flow::Pass),
                        Fault::DisconnectDownstream(replica),
                    ],
                ),
                5 => (Fault::DisconnectUpstream(replica), vec![]),
                6 => (Fault::Pause(replica), vec![Fault::Continue(replica)]),
                // The first replica lives through the whole run, so that a leak can show.
                7 if replica > 0 => (Fault::Kill(replica), vec![]),
                8 if replica > 0 => (Fault::Drain(replica), vec![]),
                10..12 => (Fault::Throttle(replica), vec![Fault::Forward(replica)]),
                12..14 => (Fault::DelayWatches(replica), vec![Fault::Forward(replica)]),
                _ => (Fault::DisconnectDownstream(replica), vec![]),
            };
            add(at, fault);
            at += rng.usize(5..45);
            recoveries.into_iter().for_each(|recovery| add(at, recovery));
            at += rng.usize(1..30);
        }
    }
    let at = rng.usize(WRITES / 4..WRITES * 3 / 4);
    match round % 4 {
        0 => {
            add(at - rng.usize(1..30), Fault::StartSecondApiserver);
            add(at, Fault::RollToSecondApiserver);
            add(at + rng.usize(1..30), Fault::RollToFirstApiserver);
        }
        1 => add(at, Fault::RestoreEtcd),
        2 => add(at, Fault::RestartApiserver),
        _ => {}
    }
    plan
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    Tenant,
    /// A tenant that loses its permission when the faults are over.
    RevokedTenant,
}

pub struct ClientPlan {
    pub role: Role,
    pub first_replica: usize,
    /// Before which write it stops reading, for the rest of the faults.
    pub stalls_at: Option<usize>,
    pub traces: Vec<Trace>,
}

/// For every type: an administrator who reads and one who stalls, a tenant and a revoked one.
pub fn clients(rng: &mut Rng) -> Vec<ClientPlan> {
    let everything = QuerySpec::default();
    let home = QuerySpec { namespace: Some(TENANT_NAMESPACE), ..QuerySpec::default() };
    let away = QuerySpec { namespace: Some(NAMESPACES[1]), ..QuerySpec::default() };
    let mut clients = Vec::new();
    for client_type in ClientType::all() {
        let trace =
            |spec: &QuerySpec, access| Trace { access, ..Trace::new(client_type, spec.clone()) };
        let [a, b, c, d] = std::array::from_fn(|_| narrow(rng));
        let granted = |specs: &[&QuerySpec]| -> Vec<Trace> {
            specs.iter().map(|spec| trace(spec, Access::Granted)).collect()
        };
        let mut tenant = granted(&[&QuerySpec { namespace: home.namespace, ..d }]);
        tenant.extend([&everything, &away].map(|spec| trace(spec, Access::Denied)));
        for (role, stalls, traces) in [
            (Role::Admin, false, granted(&[&everything, &a, &b])),
            (Role::Admin, true, granted(&[&everything, &c])),
            (Role::Tenant, false, tenant),
            (Role::RevokedTenant, false, vec![trace(&home, Access::Revoked)]),
        ] {
            let stalls_at = stalls.then(|| rng.usize(..WRITES / 2));
            clients.push(ClientPlan {
                role,
                first_replica: rng.usize(..REPLICAS),
                stalls_at,
                traces,
            });
        }
    }
    clients
}

fn narrow(rng: &mut Rng) -> QuerySpec {
    let projections =
        [Projection::Whole, Projection::NoManagedFields, Projection::Metadata, Projection::Size];
    let mut spec =
        QuerySpec { projection: rng.choice(projections).unwrap(), ..QuerySpec::default() };
    for _ in 0..rng.u8(1..=2) {
        match rng.u8(..5) {
            0 => spec.namespace = rng.choice(NAMESPACES),
            1 => spec.name = rng.choice(NAMES),
            2 => spec.color = rng.choice(COLORS),
            3 => spec.larger_than = Some(rng.u64(2..7)),
            _ => spec.shard = Some((rng.u32(..3), 3)),
        }
    }
    spec
}
