//! What a seed decides about a round: who subscribes to what, and which faults come when.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::{
    Access, ClientType, Projection, QuerySpec, Rpc, Trace,
    writer::{COLORS, NAMES, NAMESPACES, OWNER_UIDS},
};
use crate::Flow;

pub const REPLICAS: usize = 2;
/// Each replica's `--widen-after`.
pub const WIDEN_AFTER: [usize; REPLICAS] = [6, 0];
const NARROW_REPLICA: usize = 0;
const WIDE_REPLICA: usize = 1;
/// Enough for one rolling restart of the apiservers and one restore.
pub const MIN_ROUNDS: usize = 2;
/// Time in a plan is counted in writes.
pub const WRITES: usize = 300;
/// Before this write, the queries need no more informers than the narrow replica may have.
const WIDENING_AT: usize = 60;
/// Before this write, no query with permission is for the whole kind.
pub const WHOLE_KIND_AT: usize = 120;
/// The only namespace that a tenant may read.
pub const TENANT_NAMESPACE: &str = NAMESPACES[0];
const NAMESPACE_LISTS: [&str; 3] = ["one,two", "three,one", "two,three"];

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
    // The first clients take their cursors to the wide replica, and back to narrow informers.
    add(WIDENING_AT / 4, Fault::DisconnectDownstream(NARROW_REPLICA));
    add(WIDENING_AT * 3 / 4, Fault::DisconnectDownstream(WIDE_REPLICA));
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
    /// Before which write it subscribes.
    pub starts_at: usize,
    /// Before which write it stops reading, for the rest of the faults.
    pub stalls_at: Option<usize>,
    pub traces: Vec<Trace>,
}

/// For every type: a tenant, a revoked one, two administrators with narrow queries, and two with the
/// whole kind, of whom one stalls. They come in stages, as a wide informer serves all later queries.
pub fn clients(rng: &mut Rng) -> Vec<ClientPlan> {
    let everything = QuerySpec::default();
    let within = |namespace| QuerySpec { namespace: Some(namespace), ..QuerySpec::default() };
    let home = within(TENANT_NAMESPACE);
    let denied = [everything.clone(), within(NAMESPACES[1]), within(NAMESPACE_LISTS[0])];
    // The tenants need their namespace, with and without bodies.
    let mut first_informers =
        BTreeSet::from_iter([false, true].map(|it| home.needs("", it)).concat());
    let mut clients = Vec::new();
    for (client_type, name) in ClientType::all().zip(NAMES.into_iter().cycle()) {
        let trace =
            |spec: &QuerySpec, access| Trace { access, ..Trace::new(client_type, spec.clone()) };
        let granted = |specs: &[&QuerySpec]| -> Vec<Trace> {
            specs.iter().map(|spec| trace(spec, Access::Granted)).collect()
        };
        let is_reference = client_type.rpc == Rpc::Track;
        let mut fits = |spec: &QuerySpec| {
            let mut informers = first_informers.clone();
            informers
                .extend(spec.needs("", is_reference).into_iter().filter(|it| it.scope.is_narrow()));
            (informers.len() <= WIDEN_AFTER[NARROW_REPLICA])
                .then(|| first_informers = informers)
                .is_some()
        };
        let [a, b] = std::array::from_fn(|_| {
            std::iter::repeat_with(|| narrow(rng)).find(&mut fits).unwrap()
        });
        let [c, d, e] = std::array::from_fn(|_| if rng.bool() { narrow(rng) } else { any(rng) });
        let (late, by_name) = (narrow(rng), QuerySpec { name: Some(name), ..any(rng) });
        let by_label = QuerySpec { selects_namespaces: true, ..any(rng) };
        let mut tenant = granted(&[&QuerySpec { namespace: home.namespace, ..any(rng) }]);
        tenant.extend(denied.iter().map(|spec| trace(spec, Access::Denied)));
        for (role, starts_at, stalls, traces) in [
            (Role::Admin, 0, false, granted(&[&a, &b])),
            (Role::Tenant, 0, false, tenant),
            (Role::RevokedTenant, 0, false, vec![trace(&home, Access::Revoked)]),
            (Role::Admin, WIDENING_AT, false, granted(&[&by_label, &by_name, &late])),
            (Role::Admin, WHOLE_KIND_AT, false, granted(&[&everything, &c, &d])),
            (Role::Admin, WHOLE_KIND_AT, true, granted(&[&everything, &e])),
        ] {
            let stalls_at = stalls.then(|| starts_at + rng.usize(..WRITES / 4));
            let is_narrow = role == Role::Admin && starts_at < WHOLE_KIND_AT;
            let first_replica = if is_narrow { NARROW_REPLICA } else { rng.usize(..REPLICAS) };
            clients.push(ClientPlan { role, first_replica, starts_at, stalls_at, traces });
        }
    }
    clients
}

/// A query for some namespaces, for one name, or for both.
fn narrow(rng: &mut Rng) -> QuerySpec {
    let mut spec = any(rng);
    match rng.u8(..8) {
        0..3 => spec.namespace = rng.choice(NAMESPACES),
        3..6 => spec.namespace = rng.choice(NAMESPACE_LISTS),
        6 => spec.selects_namespaces = true,
        _ => spec.name = rng.choice(NAMES),
    }
    if rng.u8(..4) == 0 {
        spec.name = rng.choice(NAMES);
    }
    spec
}

/// A query for all namespaces and names.
fn any(rng: &mut Rng) -> QuerySpec {
    let projections =
        [Projection::Whole, Projection::NoManagedFields, Projection::Metadata, Projection::Size];
    let mut spec =
        QuerySpec { projection: rng.choice(projections).unwrap(), ..QuerySpec::default() };
    for _ in 0..rng.u8(..=2) {
        match rng.u8(..4) {
            0 => spec.owner_uid = rng.choice(OWNER_UIDS),
            1 => spec.color = rng.choice(COLORS),
            2 => spec.larger_than = Some(rng.u64(2..7)),
            _ => spec.shard = Some((rng.u32(..3), 3)),
        }
    }
    spec
}
