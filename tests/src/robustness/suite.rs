//! Runs rounds: subscribe, write and break things, let everything settle, and check the history.

use std::{fs, ops::Range, path::PathBuf, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use rustix::process::Signal;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tonic::transport::Endpoint;
use watchgate_client::{Client, RawObject};
use watchgate_proto::v1 as pb;

use super::{
    Access, Caller, Footprint, History, Informer, Object, QuerySpec, Scope, Subscriber, Trace,
    checks,
    greedy::GreedyLoads,
    plan::{
        self, ClientPlan, Fault, MIN_ROUNDS, REPLICAS, Role, TENANT_NAMESPACE, WHOLE_KIND_AT,
        WIDEN_AFTER, WRITES,
    },
    replica::Replica,
    writer::{NAMESPACES, Writer},
};
use crate::{Action, Api, Cluster, GreedyCaller, Kind, Process, eventually, waiting::now};

/// An apiserver that shuts down ends its watches cleanly, and answers new requests with a 429.
const APISERVER_FLAGS: [&str; 2] =
    ["--shutdown-watch-termination-grace-period=1s", "--shutdown-send-retry-after"];
const WRITE_PAUSE: Duration = Duration::from_millis(20);
const SETTLE_LIMIT: Duration = Duration::from_secs(90);
const POLL_PAUSE: Duration = Duration::from_millis(200);

/// Totals of the rounds so far.
#[derive(Debug, Default)]
pub struct Report {
    pub rounds: usize,
    pub changes: usize,
    pub faults: usize,
    pub steps: usize,
    pub greedy_loads: usize,
    /// The distinct informers for a namespace or a name, of each gateway process in each round.
    pub narrow_informers: usize,
    /// Those for the whole cluster that replaced narrow ones, as no query was for the whole kind.
    pub widenings: usize,
    /// How often a raw client's cursor brought the missed changes, and no snapshot.
    pub replays: usize,
    /// The objects that snapshots left out, as a raw client held them.
    pub kept: usize,
    /// Each gateway after each round.
    pub footprints: [Vec<Footprint>; REPLICAS],
}

/// Starts rounds for this long. The error has the seed, the violations and where the history is.
pub async fn run(
    seed: u64,
    duration: Duration,
    mut progress: impl FnMut(&Report),
) -> Result<Report, String> {
    let (mut suite, mut rng) = (Suite::start().await, Rng::with_seed(seed));
    let (started, mut report) = (Instant::now(), Report::default());
    while report.rounds < MIN_ROUNDS || started.elapsed() < duration {
        let history = suite.round(report.rounds, &mut rng).await;
        let violations = checks::violations(&history);
        if !violations.is_empty() {
            let lines = violations.iter().map(|(promise, how)| format!("{promise}: {how}\n"));
            let (lines, folder) = (lines.collect::<String>(), suite.keep(&history));
            let (round, folder) = (report.rounds + 1, folder.display());
            return Err(format!("seed {seed}, round {round}:\n{lines}the history is in {folder}"));
        }
        report.rounds += 1;
        report.changes += history.model.changes.len();
        report.faults += history.faults.len();
        report.greedy_loads += history.usage.greedy_loads;
        report.narrow_informers += history.narrow_informers();
        report.widenings += history.widenings();
        report.replays += history.traces.iter().map(Trace::replays).sum::<usize>();
        report.kept += history.traces.iter().map(Trace::kept).sum::<usize>();
        report.steps += history.traces.iter().map(|trace| trace.steps.len()).sum::<usize>();
        for (footprints, replica) in report.footprints.iter_mut().zip(&suite.replicas) {
            footprints.push(replica.footprint().await);
        }
        progress(&report);
    }
    Ok(report)
}

struct Suite {
    replicas: Vec<Replica>,
    cluster: Cluster,
    api: Api,
    kind: Kind,
    second_apiserver: Option<(Process, Api)>,
    restore: Option<Range<Duration>>,
}

impl Suite {
    async fn start() -> Self {
        let cluster = Cluster::start_with_flags(&APISERVER_FLAGS).await;
        let api = cluster.api();
        let kind = Kind::installed(&api).await;
        for name in NAMESPACES {
            api.create("/api/v1/namespaces", json!({ "metadata": { "name": name } })).await;
        }
        let mut replicas = Vec::new();
        for (n, widen_after) in WIDEN_AFTER.into_iter().enumerate() {
            let replica = Replica::start(&cluster, &kind, n == 0, widen_after).await;
            eventually(async || replica.gateway.is_ready().await).await;
            replicas.push(replica);
        }
        Self { replicas, cluster, api, kind, second_apiserver: None, restore: None }
    }

    async fn round(&mut self, number: usize, rng: &mut Rng) -> History {
        let (clients, mut plan) = (plan::clients(rng), plan::faults(rng, number));
        let ((tenant, _), (revoked, revoked_binding), (greedy_token, _)) = tokio::join!(
            self.new_caller(TENANT_NAMESPACE),
            self.new_caller(TENANT_NAMESPACE),
            self.new_caller(""),
        );
        let restores = plan.values().flatten().any(|fault| *fault == Fault::RestoreEtcd);
        let mut writer = Writer::start(&self.api, &self.kind, rng.fork()).await;
        let (began_at, mut needs) = (now(), Vec::new());
        let (mut subscribers, mut stalls, mut greedy) = (Vec::new(), Vec::new(), None);

        // How far back a restore goes decides whether later writes pass the old versions.
        let (back_up_at, mut backup) = (rng.usize(..WRITES / 4), String::new());
        let mut faults = Vec::new();
        for write in 0..WRITES {
            for client in clients.iter().filter(|client| client.starts_at == write) {
                let token = match client.role {
                    Role::Admin => &self.cluster.admin_token,
                    Role::Tenant => &tenant,
                    Role::RevokedTenant => &revoked,
                };
                needs.extend(self.needs(client).map(|informer| (now(), informer)));
                subscribers.push(self.subscribe(client, token));
                stalls.push(client.stalls_at);
            }
            if write == 0 {
                let is_served =
                    |trace: &Trace| trace.access == Access::Denied || trace.state().is_live();
                wait_for(async || traces(&subscribers).iter().all(is_served)).await;
            } else if write == WHOLE_KIND_AT {
                needs.push((now(), Informer::with_bodies(Scope::cluster(self.kind.plural))));
                greedy = Some(self.start_greedy(rng.usize(..REPLICAS), greedy_token.clone()));
            }
            let stalling = stalls.iter().zip(&subscribers);
            stalling.filter(|(at, _)| **at == Some(write)).for_each(|(_, it)| it.stall());
            if restores && write == back_up_at {
                backup = self.cluster.back_up();
            }
            for fault in plan.remove(&write).unwrap_or_default() {
                faults.push((now(), format!("{fault:?}")));
                self.inject(fault, &mut writer, &backup).await;
            }
            writer.write().await;
            sleep(WRITE_PAUSE).await;
        }
        self.second_apiserver = None;
        let revoked_at = now();
        self.api.delete(&revoked_binding).await;

        let mut history = History::new(writer.finish().await, traces(&subscribers));
        (history.faults, history.revoked_at) = (faults, revoked_at);
        (history.began_at, history.needs) = (began_at, needs);
        history.usage.widen_after = WIDEN_AFTER.into();
        self.settle(&mut history, &subscribers).await;
        history.usage.greedy_loads = greedy.unwrap().accepted();
        drop(subscribers);
        history.usage.unused_watches = self.await_idle().await;
        history.restore = self.restore.take();
        history.upstream = self.replicas.iter_mut().flat_map(Replica::take_logs).collect();
        let usage = &mut history.usage;
        usage.duration = now() - began_at;
        usage.grown_bytes = self.replicas.iter_mut().map(Replica::take_growth).max().unwrap();
        history
    }

    /// A new caller's token, and the binding that lets it watch one namespace, or with "" all.
    async fn new_caller(&self, namespace: &str) -> (String, String) {
        let (account, token) = self.api.new_account().await;
        let Kind { group, plural, .. } = &self.kind;
        let rule = json!({ "apiGroups": [group], "resources": [plural], "verbs": ["watch"] });
        (token, self.api.grant(&account, namespace, rule).await)
    }

    fn needs(&self, client: &ClientPlan) -> impl Iterator<Item = Informer> {
        let permitted = client.traces.iter().filter(|trace| trace.access != Access::Denied);
        permitted.flat_map(|trace| trace.spec.needs(self.kind.plural, trace.is_tracker()))
    }

    fn subscribe(&self, client: &ClientPlan, token: &str) -> Subscriber {
        let mut addresses: Vec<_> = self.replicas.iter().map(|r| r.downstream.address()).collect();
        addresses.rotate_left(client.first_replica);
        let caller = Caller { addresses, token: Some(token.into()) };
        // A custom kind has no protobuf, so those who ask for it must get JSON all the same.
        let mut kind = self.kind.wire();
        if client.first_replica == 0 {
            kind.set_encoding(pb::Encoding::Protobuf);
        }
        Subscriber::start(&caller, &kind, client.traces.clone())
    }

    fn start_greedy(&self, replica: usize, token: String) -> GreedyLoads {
        let url = format!("http://{}", self.replicas[replica].downstream.address());
        let endpoint = Endpoint::from_shared(url).unwrap();
        let kind = pb::Query { namespace: "*".into(), ..self.kind.wire() };
        GreedyLoads::start(&GreedyCaller { endpoint, token, kind, label: "color" })
    }

    async fn inject(&mut self, fault: Fault, writer: &mut Writer, backup: &str) {
        let (at, replicas) = (now(), &mut self.replicas);
        match fault {
            Fault::Upstream(n, flow) => replicas[n].set_upstream(flow),
            Fault::Downstream(n, flow) => replicas[n].downstream.set(flow),
            Fault::DisconnectUpstream(n) => replicas[n].disconnect_upstream(),
            Fault::DisconnectDownstream(n) => replicas[n].downstream.disconnect(),
            Fault::Throttle(n) => replicas[n].throttle(),
            Fault::DelayWatches(n) => replicas[n].delay_watches(),
            Fault::Forward(n) => replicas[n].proxy.set(|_| Action::Forward),
            Fault::Pause(n) => replicas[n].gateway.signal(Signal::STOP),
            Fault::Continue(n) => replicas[n].gateway.signal(Signal::CONT),
            Fault::Kill(n) => replicas[n].replace(Signal::KILL).await,
            Fault::Drain(n) => replicas[n].replace(Signal::TERM).await,
            Fault::RestartApiserver => {
                replicas.iter_mut().for_each(Replica::record_link_fault);
                self.cluster.kill_apiserver();
                self.cluster.start_apiserver().await;
                writer.reconnect(at, false).await;
            }
            Fault::RestoreEtcd => {
                replicas.iter_mut().for_each(Replica::record_link_fault);
                self.cluster.restore(backup).await;
                self.restore = Some(at..now());
                writer.reconnect(at, true).await;
            }
            Fault::StartSecondApiserver => {
                let (process, api) = self.cluster.start_second_apiserver().await;
                // It caches a custom kind only from the first request for it.
                eventually(async || api.request("GET", &self.kind.all(), None).await.0 == 200)
                    .await;
                self.second_apiserver = Some((process, api));
            }
            Fault::RollToSecondApiserver => {
                let (_, second) = self.second_apiserver.as_ref().unwrap();
                replicas.iter().for_each(|replica| replica.proxy.retarget(second.clone()));
                self.cluster.stop_apiserver().await;
                self.cluster.start_apiserver().await;
                writer.reconnect(at, false).await;
            }
            Fault::RollToFirstApiserver => {
                replicas.iter().for_each(|replica| replica.proxy.retarget(self.api.clone()));
                self.second_apiserver.as_ref().unwrap().0.signal(Signal::TERM);
            }
        }
    }

    /// Waits for those who read, then lets the stalled ones read and waits for them too.
    async fn settle(&self, history: &mut History, subscribers: &[Subscriber]) {
        let mut is_complete = |stalled_too: bool| {
            history.traces = traces(subscribers);
            let mut awaited = history.traces.iter().filter(|trace| stalled_too || !trace.stalled);
            awaited.all(|trace| checks::is_complete(history, trace))
        };
        wait_for(async || is_complete(false)).await;
        let released_at = now();
        subscribers.iter().for_each(Subscriber::release);
        wait_for(async || is_complete(true)).await;
        (history.released_at, history.ended_at) = (released_at, now());

        // The next round's model begins here, so no gateway may be behind.
        wait_for(async || self.gateways_agree(history).await).await;
        wait_for(async || {
            history.usage.watches = self.kind.upstream_watches().await;
            history.usage.watches <= history.usage.max_watches()
        })
        .await;
    }

    /// Waits for the informers to stop, so that the next round starts narrow again. Returns how
    /// many of the kind's watches are left, beyond those that `--warm` keeps.
    async fn await_idle(&self) -> usize {
        let warm = WIDEN_AFTER.into_iter().filter(|widen_after| *widen_after == 0).count();
        let mut unused = 0;
        wait_for(async || {
            let are_idle = join_all(self.replicas.iter().map(Replica::is_idle)).await;
            unused = self.kind.upstream_watches().await.saturating_sub(warm);
            unused == 0 && !are_idle.contains(&false)
        })
        .await;
        unused
    }

    async fn gateways_agree(&self, history: &History) -> bool {
        let expected = QuerySpec::default().select_all(&history.model.last);
        let parse = |item: &RawObject| Object::of(item.decode().unwrap());
        for Replica { gateway, .. } in &self.replicas {
            let client = Client::builder(&gateway.address).token(&self.cluster.admin_token);
            let listed = client.build().unwrap().list(self.kind.query()).await;
            if !listed
                .is_ok_and(|l| !l.stale && l.items.iter().map(parse).eq(expected.values().cloned()))
            {
                return false;
            }
        }
        true
    }

    /// Saves a history and the gateways' logs in a folder that outlives the run.
    fn keep(&self, history: &History) -> PathBuf {
        let folder =
            tempfile::Builder::new().prefix("watchgate-history-").tempdir().unwrap().keep();
        fs::write(folder.join("history.json"), serde_json::to_vec(history).unwrap()).unwrap();
        for (n, replica) in self.replicas.iter().enumerate() {
            fs::write(folder.join(format!("gateway-{n}.log")), replica.gateway.log()).unwrap();
        }
        folder
    }
}

/// Gives up quietly, as the checkers then say what is missing.
async fn wait_for(mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + SETTLE_LIMIT;
    while !holds().await && Instant::now() < deadline {
        sleep(POLL_PAUSE).await;
    }
}

fn traces(subscribers: &[Subscriber]) -> Vec<Trace> {
    subscribers.iter().flat_map(|subscriber| subscriber.traces().clone()).collect()
}
