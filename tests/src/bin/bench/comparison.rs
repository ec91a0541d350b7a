//! The same subscribers and writes on the apiserver, on the gateway and on the limit.

use anyhow::{Result, ensure};
use watchgate_tests::Gateway;

use crate::{
    limit::Limit,
    load::{Delivery, Endpoint, Load, Server, Subscribers, Subscription, Written},
    meter::{Stopwatch, settle},
    report::{Measure, Table},
    testbed::Testbed,
};

const LOST: Measure = Measure("Streams lost", "");

/// One window of writes. CPU is in microseconds.
pub struct Window {
    pub written: Written,
    pub delivery: Delivery,
    apiserver_cpu: f64,
    /// Of the gateway or the limit, if that had the subscribers.
    own_cpu: Option<f64>,
}

impl Window {
    /// The CPU of the server that had the subscribers. The apiserver's is less that of as many writes
    /// with no subscriber, so it is only good where subscribers cost far more than a write.
    pub fn cpu_for_subscribers(&self, baseline: &Self) -> f64 {
        let for_writes = baseline.apiserver_cpu / baseline.writes() * self.writes();
        self.own_cpu.unwrap_or(self.apiserver_cpu - for_writes)
    }

    /// All the CPU of both servers, the writes' own included. Nothing is subtracted.
    pub fn total_cpu(&self) -> f64 {
        self.apiserver_cpu + self.own_cpu.unwrap_or(0.0)
    }

    pub fn writes(&self) -> f64 {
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
        Self::with(testbed, testbed.gateway(&[]).await, subscriptions, load)
    }

    pub fn with(
        testbed: &'a Testbed,
        (gateway, endpoint): (Gateway, Endpoint),
        subscriptions: Vec<Subscription>,
        load: Load,
    ) -> Self {
        Self { testbed, gateway, endpoint, subscriptions, load }
    }

    /// Hands `record` each side's window, and the round's window with no subscriber.
    pub async fn run<const N: usize>(
        &self,
        servers: [Server; N],
        table: &mut Table,
        mut record: impl FnMut(&mut Table, Server, &Window, &Window),
    ) -> Result<()> {
        for servers in self.testbed.size.alternate(servers) {
            let baseline = self.window_with(Server::Apiserver, &[]).await?;
            for server in servers {
                let window = self.window(server).await?;
                record(table, server, &window, &baseline);
                table.record(LOST, server, window.delivery.lost as f64);
            }
        }
        Ok(())
    }

    pub async fn window(&self, server: Server) -> Result<Window> {
        let window = self.window_with(server, &self.subscriptions).await?;
        let Delivery { lost, latencies, .. } = &window.delivery;
        ensure!(!latencies.is_empty(), "{server:?} delivered nothing");
        ensure!(*lost == 0 || self.testbed.size.tolerates_loss(), "{server:?} lost {lost} streams");
        Ok(window)
    }

    async fn window_with(&self, server: Server, subscriptions: &[Subscription]) -> Result<Window> {
        let Self { testbed, gateway, endpoint, load, .. } = self;
        testbed.await_no_watches().await;
        let limit;
        let (to, pid) = match server {
            Server::Apiserver => (&testbed.apiserver, None),
            Server::Gateway => (endpoint, Some(gateway.id())),
            Server::Limit => {
                limit = Limit::start(testbed, endpoint, &testbed.keys(), &subscriptions[0]).await?;
                (&limit.endpoint, Some(limit.pid))
            }
        };
        let streams = Subscribers::connect(to, subscriptions).await?;
        testbed.collect_garbage().await?;
        settle(testbed.apiserver_pid()).await?;

        let mut apiserver_cpu = Stopwatch::start(testbed.apiserver_pid())?;
        let own_cpu = pid.map(Stopwatch::start).transpose()?;
        let written = load.write(testbed).await?;
        streams.await_delivery(&written.writes).await;
        let (apiserver_cpu, own_cpu) =
            (apiserver_cpu.lap()?, own_cpu.map(|mut cpu| cpu.lap()).transpose()?);
        Ok(Window { delivery: streams.check(&written.writes), written, apiserver_cpu, own_cpu })
    }
}
