//! Clients of every type, which stay subscribed through faults and record what they are sent.

mod raw;
mod sdk;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use watchgate_proto::v1 as pb;

use super::{Object, Step, Trace, trace::Rpc};
use crate::waiting::now;

#[derive(Clone, Debug)]
pub struct Caller {
    /// Tried in turn.
    pub addresses: Vec<String>,
    pub token: Option<String>,
}

/// One client with one or more queries. Dropping it disconnects it.
pub struct Subscriber {
    session: Arc<Session>,
    _task: AbortOnDropHandle<()>,
}

/// Queries and traces go by the same index, which is also their id on the wire.
struct Session {
    caller: Caller,
    rpc: Rpc,
    queries: Vec<pb::Query>,
    traces: Mutex<Vec<Trace>>,
    stalled: watch::Sender<bool>,
}

impl Subscriber {
    /// Fills in empty traces, which must all be of one client type.
    pub fn start(caller: &Caller, kind: &pb::Query, traces: Vec<Trace>) -> Self {
        let client_type = traces[0].client_type;
        let query = |trace: &Trace| match client_type.rpc {
            Rpc::Track => trace.spec.reference(kind),
            Rpc::Watch | Rpc::ReplaceWatches => trace.spec.query(kind),
        };
        let session = Arc::new(Session {
            caller: caller.clone(),
            rpc: client_type.rpc,
            queries: traces.iter().map(query).collect(),
            traces: Mutex::new(traces),
            stalled: watch::Sender::new(false),
        });
        let task = match client_type.sdk {
            true => tokio::spawn(sdk::run(session.clone())),
            false => tokio::spawn(raw::run(session.clone())),
        };
        Self { session, _task: AbortOnDropHandle::new(task) }
    }

    pub fn traces(&self) -> MutexGuard<'_, Vec<Trace>> {
        self.session.traces.lock()
    }

    /// Stops reading, and leaves the connection open.
    pub fn stall(&self) {
        self.traces().iter_mut().for_each(|trace| trace.stalled = true);
        self.session.stalled.send_replace(true);
    }

    pub fn release(&self) {
        self.session.stalled.send_replace(false);
    }
}

impl Session {
    fn record(&self, index: usize, step: Step) {
        self.traces.lock()[index].steps.push((now(), step));
    }

    fn record_for_all(&self, step: &Step) {
        (0..self.queries.len()).for_each(|index| self.record(index, step.clone()));
    }

    async fn until_reading(&self) {
        self.stalled.subscribe().wait_for(|stalled| !stalled).await.unwrap();
    }
}

fn parse(json: &str) -> Object {
    Object::of(serde_json::from_str(json).unwrap())
}

fn trigger(is_catch_up: bool, namespace: &str, name: &str, version: &str) -> Step {
    let version = version.parse().unwrap();
    match is_catch_up {
        true => Step::CatchUp(version),
        false => Step::Triggered(format!("{namespace}/{name}"), version),
    }
}
