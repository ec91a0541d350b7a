//! The workloads.

mod auth;
mod connect;
mod fields;
mod frugal;
mod gentle;
mod intake;
mod kube;
mod live;
mod memory;
mod noisy;
mod resync;
mod scale;
mod sdks;
mod snapshot;
mod track;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
pub use scale::STREAMS as MAX_CONNECTIONS;
use serde::{Deserialize, Serialize};

use crate::{load::Selection, report::Table, size::Size, testbed::Testbed};

/// Rows run in this order, in which the Pods only grow in number. So each row meets the same
/// cluster whether it runs alone or with the others. `frugal` reads no Pods, and comes last because
/// it leaves 2 GB of Secrets behind.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Row {
    /// The memory of an idle subscriber
    Idle,
    /// The latency of one subscriber
    Latency,
    /// 1,000 subscribers at 100 writes/s
    Fanout,
    /// 1,000 subscribers at 10 writes/s
    Trickle,
    /// `--kube-listen`: 1,000 watches at 100 writes/s
    Watches,
    /// `--kube-listen`: what it adds for one client
    Passing,
    /// Opening a stream on a new TLS connection
    Connect,
    /// Taking in a write with many selectors or filters
    Intake,
    /// Client CPU in Rust, Go and Python
    Sdks,
    /// What `--auth kubernetes` adds for 1,000 callers
    Auth,
    /// Track with 100,000 references
    Track,
    /// Ten times the objects and streams
    Scale,
    /// A bystander beside a greedy caller
    Noisy,
    /// 2,000 label selectors
    Labels,
    /// 2,000 selectors on metadata.name
    Names,
    /// 2,000 selectors on spec.nodeName
    Nodes,
    /// What `fields` saves
    Fields,
    /// Requests to an apiserver in trouble, beside client-go
    Gentle,
    /// The memory of 10,000 cached Pods
    Cache,
    /// 20 clients of 10,000 Pods move to a cold replica
    Resync,
    /// `--kube-listen`: 20 client-go informers start on 10,000 Pods
    Informers,
    /// 20 clients load 10,000 Pods at once
    Snapshot,
    /// Tracking some of 2,000 and of 20,000 large Secrets, beside client-go
    Frugal,
}

impl Row {
    /// The order of the docs, which keeps rows with the same columns together.
    pub const AS_PRESENTED: [Self; 23] = [
        Self::Resync,
        Self::Snapshot,
        Self::Labels,
        Self::Names,
        Self::Nodes,
        Self::Fanout,
        Self::Trickle,
        Self::Connect,
        Self::Latency,
        Self::Idle,
        Self::Informers,
        Self::Watches,
        Self::Passing,
        Self::Intake,
        Self::Cache,
        Self::Track,
        Self::Scale,
        Self::Sdks,
        Self::Auth,
        Self::Fields,
        Self::Frugal,
        Self::Gentle,
        Self::Noisy,
    ];

    pub fn pods(self, size: &Size) -> usize {
        let few = size.of(2_000).min(32);
        match self {
            Self::Idle | Self::Latency | Self::Fanout | Self::Trickle => few,
            Self::Watches | Self::Passing | Self::Connect | Self::Intake => few,
            Self::Sdks | Self::Auth | Self::Track | Self::Scale | Self::Noisy => few,
            Self::Labels | Self::Names | Self::Nodes | Self::Fields | Self::Gentle => {
                size.of(2_000)
            }
            Self::Cache | Self::Resync | Self::Informers | Self::Snapshot => size.of(10_000),
            Self::Frugal => 0,
        }
    }

    pub async fn run(self, testbed: &mut Testbed, table: &mut Table) -> Result<()> {
        match self {
            Self::Idle => memory::idle(testbed, table).await,
            Self::Latency => live::latency(testbed, table).await,
            Self::Fanout => live::broadcast(testbed, table, 100).await,
            Self::Trickle => live::broadcast(testbed, table, 10).await,
            Self::Watches => kube::watches(testbed, table).await,
            Self::Passing => kube::passing(testbed, table).await,
            Self::Informers => kube::informers(testbed, table).await,
            Self::Connect => connect::run(testbed, table).await,
            Self::Intake => intake::run(testbed, table).await,
            Self::Sdks => sdks::run(testbed, table).await,
            Self::Auth => auth::run(testbed, table).await,
            Self::Track => track::run(testbed, table).await,
            Self::Scale => scale::run(testbed, table).await,
            Self::Noisy => noisy::run(testbed, table).await,
            Self::Labels => {
                live::selectors(testbed, table, "label selectors", Selection::Label).await
            }
            Self::Names => {
                live::selectors(testbed, table, "selectors on a name", Selection::Name).await
            }
            Self::Nodes => {
                live::selectors(testbed, table, "selectors on a node", Selection::Node).await
            }
            Self::Fields => fields::run(testbed, table).await,
            Self::Gentle => gentle::run(testbed, table).await,
            Self::Cache => memory::cache(testbed, table).await,
            Self::Resync => resync::run(testbed, table).await,
            Self::Snapshot => snapshot::run(testbed, table).await,
            Self::Frugal => frugal::run(testbed, table).await,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
