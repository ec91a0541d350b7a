//! Changes Pods at a steady rate.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, header};
use serde_json::json;
use tokio::time::sleep_until;

use super::{Endpoint, connection::Connection, pods, wire};
use crate::testbed::Testbed;

/// What each write changes.
pub const STAMP_PATH: &str = "metadata.annotations.stamp";
/// A starved apiserver gets no more than this many writes at once, so it sets the rate.
const MAX_IN_FLIGHT: usize = 16;

#[derive(Clone, Copy)]
pub struct Write {
    pub pod: usize,
    pub version: u64,
    pub sent: Instant,
}

pub struct Written {
    /// In the order of their versions.
    pub writes: Vec<Write>,
    /// Writes per second.
    pub rate: f64,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub count: usize,
    gap: Duration,
    /// When to stop, even if the apiserver has not taken all writes.
    cutoff: Duration,
    /// How many of the Pods it changes, at most.
    pods: usize,
}

impl Load {
    pub fn new(per_second: u32, window: Duration) -> Self {
        let gap = Duration::from_secs(1) / per_second;
        let count = (window.div_duration_f64(gap).round() as usize).max(3);
        Self { count, gap, cutoff: Duration::MAX, pods: usize::MAX }
    }

    pub fn to_first_pod(self) -> Self {
        Self { pods: 1, ..self }
    }

    /// As fast as the apiserver takes them.
    pub fn burst(count: usize) -> Self {
        Self { count, gap: Duration::ZERO, cutoff: Duration::MAX, pods: usize::MAX }
    }

    /// For a load that the apiserver may not keep up with.
    pub fn cut_off_on_time(self) -> Self {
        Self { cutoff: self.gap * self.count as u32 + Duration::from_millis(500), ..self }
    }

    /// When each write is due.
    fn schedule(self) -> impl Iterator<Item = Instant> {
        let start = Instant::now();
        (0..self.count as u32).map(move |n| start + self.gap * n)
    }

    /// Writes to the Pods in turn, from a thread that busy subscribers cannot hold up.
    pub async fn write(self, testbed: &Testbed) -> Result<Written> {
        let (endpoint, pods) = (testbed.apiserver.clone(), testbed.pods.min(self.pods));
        let write = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(self.write_to(&endpoint, pods))
        };
        tokio::task::spawn_blocking(write).await?.context("writing")
    }

    async fn write_to(self, apiserver: &Endpoint, pods: usize) -> Result<Written> {
        let connection = apiserver.connect().await?;
        let started = Instant::now();
        let mut writes: Vec<Write> = stream::iter(self.schedule())
            .then(|due| sleep_until(due.into()))
            .take_while(|()| std::future::ready(started.elapsed() < self.cutoff))
            .enumerate()
            .map(|(n, ())| stamp(&connection, n % pods))
            .buffer_unordered(MAX_IN_FLIGHT)
            .try_collect()
            .await?;
        let elapsed = started.elapsed().max(self.gap * writes.len() as u32);
        writes.sort_by_key(|write| write.version);
        Ok(Written { rate: writes.len() as f64 / elapsed.as_secs_f64(), writes })
    }
}

async fn stamp(connection: &Connection, pod: usize) -> Result<Write> {
    static STAMPS: AtomicU64 = AtomicU64::new(1);
    let stamp = format!("{:08}", STAMPS.fetch_add(1, Ordering::Relaxed));
    let patch = json!({ "metadata": { "annotations": { "stamp": stamp } } }).to_string();
    let request = (connection.protobuf(Method::PATCH, &pods::path(pod)))
        .header(header::CONTENT_TYPE, "application/merge-patch+json");
    let sent = Instant::now();
    let version = wire::version_of(connection.fetch(request, patch.into()).await?)?;
    Ok(Write { pod, version, sent })
}
