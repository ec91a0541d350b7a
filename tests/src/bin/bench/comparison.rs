//! The same subscribers and writes on the apiserver and on the gateway, less the writes' own cost.

use anyhow::{Result, ensure};
use watchgate_tests::Gateway;

use crate::{
    load::{Delivery, Endpoint, Load, Server, Subscribers, Subscription, Written},
    meter::{Stopwatch, settle},
    report::{Measure, Table, median},
    testbed::Testbed,
};

const LOST: Measure = Measure("Streams lost", "");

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

pub struct Comparison<'a> {
    testbed: &'a Testbed,
    gateway: Gateway,
    endpoint: Endpoint,
    subscriptions: Vec<Subscription>,
    load: Load,
}

impl<'a> Comparison<'a> {
    pub async fn new(testbed: &'a Testbed, subscriptions: Vec<Subscription>, load: Load) -> Self {
        let (gateway, endpoint) = testbed.gateway(&[]).await;
        Self { testbed, gateway, endpoint, subscriptions, load }
    }

    /// Hands `record` each side's window, and the baseline taken between the round's two sides.
    pub async fn run(
        &self,
        table: &mut Table,
        mut record: impl FnMut(&mut Table, Server, &Window, &Window),
    ) -> Result<()> {
        for [first, second] in self.testbed.size.alternate(Server::BOTH) {
            let before = self.window(first).await?;
            let baseline = self.window_with(&self.testbed.apiserver, &[]).await?;
            let after = self.window(second).await?;
            for (server, window) in [(first, before), (second, after)] {
                record(table, server, &window, &baseline);
                table.record(LOST, server, window.delivery.lost as f64);
            }
        }
        Ok(())
    }

    pub async fn window(&self, server: Server) -> Result<Window> {
        let endpoint = self.testbed.endpoint(server, &self.endpoint);
        let window = self.window_with(endpoint, &self.subscriptions).await?;
        let Delivery { lost, latencies, .. } = &window.delivery;
        ensure!(!latencies.is_empty(), "{server:?} delivered nothing");
        ensure!(*lost == 0 || self.testbed.size.tolerates_loss(), "{server:?} lost {lost} streams");
        Ok(window)
    }

    async fn window_with(&self, to: &Endpoint, subscriptions: &[Subscription]) -> Result<Window> {
        let Self { testbed, gateway, load, .. } = self;
        testbed.await_no_watches().await;
        let streams = Subscribers::connect(to, subscriptions).await?;
        testbed.collect_garbage().await?;
        settle(testbed.apiserver_pid()).await?;

        let mut apiserver_cpu = Stopwatch::start(testbed.apiserver_pid())?;
        let mut gateway_cpu = Stopwatch::start(gateway.id())?;
        let written = load.write(testbed).await?;
        streams.await_delivery(&written.writes).await;
        let (apiserver_cpu, gateway_cpu) = (apiserver_cpu.lap()?, gateway_cpu.lap()?);
        let gateway_cpu = if to.server == Server::Gateway { gateway_cpu } else { 0.0 };
        Ok(Window { delivery: streams.check(&written.writes), written, apiserver_cpu, gateway_cpu })
    }
}
