//! A Track stream to the gateway.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, ensure};
use prost::Message;
use tokio::time::timeout;
use watchgate_proto::v1::{self as pb, track_event::Event};

use super::{
    Endpoint, Server, Write, pods,
    wire::{self, Messages},
};

pub const REFERENCES_PER_OBSERVER: usize = 10;
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Tracker(Messages);

impl Tracker {
    /// Returns once every reference has had its catch-up.
    pub async fn register(gateway: &Endpoint, references: &[pb::Query]) -> Result<Self> {
        let mut requests = Vec::new();
        for (number, references) in references.chunks(REFERENCES_PER_OBSERVER).enumerate() {
            let (namespace, name) = ("default".into(), format!("observer-{number:06}"));
            let request = pb::TrackRequest {
                observer: Some(pb::Observer { namespace, name, ..Default::default() }),
                references: references.into(),
                ..Default::default()
            };
            wire::frame(&request, &mut requests);
        }
        let connection = gateway.connect().await?;
        let body = connection.call("Track", requests).await?;
        let mut tracker = Self(Messages::new(Server::Gateway, body, connection));
        let mut caught_up = 0;
        while caught_up < references.len() {
            let triggers = tracker.triggers().await.context("registering")?;
            caught_up += triggers.iter().map(|trigger| trigger.references.len()).sum::<usize>();
        }
        Ok(tracker)
    }

    /// Triggers may merge, so each Pod needs one that is as new as its last write.
    pub async fn await_triggers(&mut self, writes: &[Write]) -> Result<()> {
        let mut due: HashMap<_, _> =
            writes.iter().map(|write| (pods::name(write.pod), write.version)).collect();
        while !due.is_empty() {
            for trigger in self.triggers().await.context("a write fired no trigger")? {
                let version: u64 = trigger.resource_version.parse()?;
                let name = trigger.object.unwrap_or_default().name;
                due.retain(|pod, last| *pod != name || *last > version);
            }
        }
        Ok(())
    }

    /// The next message that has any.
    async fn triggers(&mut self) -> Result<Vec<pb::Trigger>> {
        let read = async {
            let mut triggers = Vec::new();
            while triggers.is_empty() {
                for event in pb::TrackResponse::decode(self.0.next().await?)?.events {
                    match event.event {
                        Some(Event::Trigger(trigger)) => triggers.push(trigger),
                        Some(Event::Ack(ack)) => ensure!(ack.rejections.is_empty(), "{ack:?}"),
                        _ => {}
                    }
                }
            }
            Ok(triggers)
        };
        timeout(TIMEOUT, read).await?
    }
}
