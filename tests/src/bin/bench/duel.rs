//! The same subscribers and writes on the apiserver and on the gateway, less the writes' own cost.

use anyhow::{Result, ensure};
use watchgate_tests::Gateway;

use crate::{
    load::{Crowd, Delivery, Endpoint, Load, Server, Subscription, Written},
    meter::{Stopwatch, settle},
    report::{Measure, Table, Target, median},
    stage::Stage,
};

const LOST: Measure = Measure("Streams lost", "", Target::Zero);

/// One window of writes. CPU is in microseconds.
pub struct Window {
    pub written: Written,
    pub delivery: Delivery,
    apiserver_cpu: f64,
    gateway_cpu: f64,
}

impl Window {
    /// All the CPU of both servers, beyond that of as many writes with no subscriber.
    pub fn cpu_beyond(&self, baseline: &Self) -> f64 {
        let per_write = baseline.apiserver_cpu / baseline.writes();
        self.gateway_cpu + self.apiserver_cpu - per_write * self.writes()
    }

    /// The same per write, for costs smaller than the apiserver's background noise. Taking its
    /// median write leaves out its timers and its garbage collection. The gateway pays in full.
    pub fn cpu_per_write_beyond(&self, baseline: &Self) -> f64 {
        let typical = |window: &Self| median(&window.written.apiserver_laps);
        self.gateway_cpu / self.writes() + typical(self) - typical(baseline)
    }

    fn writes(&self) -> f64 {
        self.written.writes.len() as f64
    }
}

pub struct Duel<'a> {
    stage: &'a Stage,
    gateway: Gateway,
    endpoint: Endpoint,
    subscriptions: Vec<Subscription>,
    load: Load,
}

impl<'a> Duel<'a> {
    pub async fn new(stage: &'a Stage, subscriptions: Vec<Subscription>, load: Load) -> Self {
        let (gateway, endpoint) = stage.gateway(&[]).await;
        Self { stage, gateway, endpoint, subscriptions, load }
    }

    /// Hands `record` each side's window, and the baseline taken between the round's two sides.
    pub async fn run(
        &self,
        table: &mut Table,
        mut record: impl FnMut(&mut Table, Server, &Window, &Window),
    ) -> Result<()> {
        for [first, second] in self.stage.size.alternate(Server::BOTH) {
            let before = self.window(first).await?;
            let baseline = self.window_with(&self.stage.apiserver, &[]).await?;
            let after = self.window(second).await?;
            for (server, window) in [(first, before), (second, after)] {
                record(table, server, &window, &baseline);
                table.record(LOST, server, window.delivery.lost as f64);
            }
        }
        Ok(())
    }

    pub async fn window(&self, server: Server) -> Result<Window> {
        let endpoint = self.stage.endpoint(server, &self.endpoint);
        let window = self.window_with(endpoint, &self.subscriptions).await?;
        let Delivery { lost, latencies, .. } = &window.delivery;
        ensure!(!latencies.is_empty(), "{server:?} delivered nothing");
        ensure!(*lost == 0 || self.stage.size.tolerates_loss(), "{server:?} lost {lost} streams");
        Ok(window)
    }

    async fn window_with(&self, to: &Endpoint, subscriptions: &[Subscription]) -> Result<Window> {
        let Self { stage, gateway, load, .. } = self;
        stage.await_no_watches().await;
        let crowd = Crowd::gather(to, subscriptions).await?;
        stage.collect_garbage().await?;
        settle(stage.apiserver_pid()).await?;

        let mut apiserver_cpu = Stopwatch::start(stage.apiserver_pid())?;
        let mut gateway_cpu = Stopwatch::start(gateway.id())?;
        let written = load.write(stage).await?;
        crowd.await_delivery(&written.writes).await;
        let (apiserver_cpu, gateway_cpu) = (apiserver_cpu.lap()?, gateway_cpu.lap()?);
        let gateway_cpu = if to.server == Server::Gateway { gateway_cpu } else { 0.0 };
        Ok(Window { delivery: crowd.check(&written.writes), written, apiserver_cpu, gateway_cpu })
    }
}
