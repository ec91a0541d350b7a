//! The workloads.

mod auth;
mod fields;
mod live;
mod memory;
mod scale;
mod sdks;
mod snapshot;
mod track;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
pub use scale::STREAMS as MOST_CONNECTIONS;
use serde::{Deserialize, Serialize};

use crate::{load::Selection, report::Table, size::Size, stage::Stage};

/// Rows run in this order, in which the Pods only grow in number. So each row meets the same
/// cluster whether it runs alone or with the others.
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
    /// Client CPU in Rust, Go and Python
    Sdks,
    /// What `--auth kubernetes` adds for 1,000 callers
    Auth,
    /// Track with 100,000 references
    Track,
    /// Ten times the objects and streams
    Scale,
    /// 2,000 label selectors
    Labels,
    /// 2,000 selectors on metadata.name
    Names,
    /// 2,000 selectors on spec.nodeName
    Nodes,
    /// What `fields` saves
    Fields,
    /// The memory of 10,000 cached Pods
    Cache,
    /// 20 clients load 10,000 Pods at once
    Snapshot,
}

impl Row {
    /// The order of the docs, which keeps rows with the same columns together.
    pub const AS_PRESENTED: [Self; 14] = [
        Self::Snapshot,
        Self::Labels,
        Self::Names,
        Self::Nodes,
        Self::Fanout,
        Self::Trickle,
        Self::Latency,
        Self::Idle,
        Self::Cache,
        Self::Track,
        Self::Scale,
        Self::Sdks,
        Self::Auth,
        Self::Fields,
    ];

    pub fn pods(self, size: &Size) -> usize {
        let few = size.of(2_000).min(32);
        match self {
            Self::Idle | Self::Latency | Self::Fanout | Self::Trickle => few,
            Self::Sdks | Self::Auth | Self::Track | Self::Scale => few,
            Self::Labels | Self::Names | Self::Nodes | Self::Fields => size.of(2_000),
            Self::Cache | Self::Snapshot => size.of(10_000),
        }
    }

    pub async fn run(self, stage: &mut Stage, table: &mut Table) -> Result<()> {
        match self {
            Self::Idle => memory::idle(stage, table).await,
            Self::Latency => live::latency(stage, table).await,
            Self::Fanout => live::fanout(stage, table).await,
            Self::Trickle => live::trickle(stage, table).await,
            Self::Sdks => sdks::run(stage, table).await,
            Self::Auth => auth::run(stage, table).await,
            Self::Track => track::run(stage, table).await,
            Self::Scale => scale::run(stage, table).await,
            Self::Labels => live::labels(stage, table).await,
            Self::Names => live::indexed(stage, table, "metadata.name", Selection::Name).await,
            Self::Nodes => live::indexed(stage, table, "spec.nodeName", Selection::Node).await,
            Self::Fields => fields::run(stage, table).await,
            Self::Cache => memory::cache(stage, table).await,
            Self::Snapshot => snapshot::run(stage, table).await,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
