//! One RPC: who makes it, and its place within the limits on streams.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::Ordering},
};

use parking_lot::Mutex;
use slab::Slab;
use smol_str::{SmolStr, ToSmolStr};
use tokio::{sync::watch, time::Instant};

use super::{Ack, Gateway, Peer, status::Activity};
use crate::{
    auth::{Caller, Credentials},
    error::{Error, Violations},
    query::{Query, RawQuery},
    quota::{Permit, Quota, limit},
};

/// How much of a client's requests its connection buffers for a stream that is not reading them.
pub(crate) const REQUEST_WINDOW: u32 = 64 << 10;
/// About what an idle call takes, apart from its headers and queries.
const BYTES_PER_CALL: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::VariantArray)]
pub(crate) enum Rpc {
    Watch,
    Track,
    ReplaceWatches,
    Get,
    List,
    ListChanges,
    GetCategory,
    GetPrinterColumns,
    GetStatus,
    ListSubscribers,
    ListReferences,
    GetCluster,
    /// Reflection, an unknown method, or the gateway's own call for `--warm`.
    Other,
}

impl Rpc {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The open calls.
#[derive(Default)]
pub(crate) struct Calls(Mutex<OpenCalls>);

#[derive(Default)]
struct OpenCalls {
    all: Slab<Weak<Call>>,
    per_user: HashMap<SmolStr, Usage>,
}

/// What one user has open.
#[derive(Default)]
struct Usage {
    calls: usize,
    /// The number of calls on each connection, by the address of its `Peer`.
    connections: HashMap<usize, usize>,
}

impl Calls {
    /// In the order of their keys.
    pub fn all(&self) -> Vec<Arc<Call>> {
        self.0.lock().all.iter().filter_map(|(_, call)| call.upgrade()).collect()
    }
}

pub(crate) struct Call {
    pub gateway: Arc<Gateway>,
    pub rpc: Rpc,
    pub peer: Arc<Peer>,
    /// `None` if it is not authenticated, and so may read all that the gateway may.
    pub caller: Option<Caller>,
    /// Without authentication, the caller's IP address.
    pub user: SmolStr,
    pub opened_at: Instant,
    pub quota: Arc<Quota>,
    pub(super) activity: Mutex<Activity>,
    /// Its key among the open calls.
    pub(super) key: usize,
    _permit: Permit,
}

impl Call {
    /// `header_bytes` is the size of the headers that the call keeps, its token included.
    pub async fn open(
        gateway: Arc<Gateway>,
        rpc: Rpc,
        peer: Arc<Peer>,
        credentials: Credentials,
        header_bytes: usize,
    ) -> Result<Arc<Self>, Error> {
        let limits = gateway.limits.clone();
        gateway.metrics.calls(rpc.as_str()).inc();
        if peer.is_over_limit {
            return Err(limit!(limits.connections, "connections").exhausted("this connection"));
        }
        let has_request_stream = matches!(rpc, Rpc::Track | Rpc::ReplaceWatches | Rpc::Other);
        let window = if has_request_stream { REQUEST_WINDOW as usize } else { 0 };
        let (caller, user) = match gateway.authorizer.clone() {
            None => (None, peer.host()),
            Some(authorizer) => {
                // Until the caller is known, its address pays.
                let mut permit = gateway.quotas.of(&peer.host()).request_permit();
                permit.grow(BYTES_PER_CALL + 2 * header_bytes)?;
                let (caller, user) = Caller::authenticate(authorizer, credentials).await?;
                (Some(caller), user.name.to_smolstr())
            }
        };
        let mut open = gateway.calls.0.lock();
        if peer.open_calls.load(Ordering::Relaxed) >= limits.streams_per_connection {
            return Err(
                limit!(limits.streams_per_connection, "streams").exhausted("the connection")
            );
        }
        if let Some(usage) = open.per_user.get(&user) {
            if usage.calls >= limits.streams_per_caller {
                return Err(limit!(limits.streams_per_caller, "streams").exhausted("the caller"));
            }
            // Only a connection without a call gives way to another, so one user may not occupy all.
            let is_new = caller.is_some() && !usage.connections.contains_key(&connection(&peer));
            if is_new && usage.connections.len() >= limits.connections - limits.connections / 8 {
                let subject = "the caller, with the room that it must leave for others,";
                return Err(limit!(limits.connections, "connections").exhausted(subject));
            }
        }
        let mut permit = gateway.quotas.of(&user).permit();
        // Like the limits on streams, this passes when another call ends.
        permit.grow(BYTES_PER_CALL + header_bytes + window).map_err(Error::retryable)?;
        Ok(open.insert(gateway.clone(), rpc, peer, caller, user, permit))
    }

    /// The gateway's own call, for `--warm`.
    pub(super) fn internal(gateway: &Arc<Gateway>) -> Arc<Self> {
        let (mut open, user) = (gateway.calls.0.lock(), "--warm".into());
        let permit = gateway.quotas.of(&user).permit();
        open.insert(gateway.clone(), Rpc::Other, Arc::default(), None, user, permit)
    }

    /// Counts and logs an error on its way to the caller.
    pub fn record(&self, error: Error) -> Error {
        self.gateway.metrics.refusals(error.reason).inc();
        let (method, reason) = (self.rpc.as_str(), error.reason.as_str());
        tracing::debug!(method, user = ?self.user, reason, "refused");
        error
    }

    /// Orders and counts the rejections of an acknowledgement on its way to the caller.
    pub(super) fn record_rejections(&self, mut ack: Ack) -> Ack {
        ack.rejections.sort_unstable_by_key(|(index, _)| *index);
        for run in ack.rejections.chunk_by(|a, b| a.1 == b.1) {
            self.gateway.metrics.refusals(run[0].1).inc_by(run.len() as u64);
        }
        ack
    }

    pub(super) fn parse(&self, query: Option<&RawQuery>, violations: &mut Violations) -> Query {
        let Gateway { limits, evaluator, .. } = &*self.gateway;
        // A reference keeps its key and drops its query, so a caller at its limit can still renew one.
        let is_kept = self.rpc != Rpc::Track;
        let permit = if is_kept { self.quota.permit() } else { self.quota.request_permit() };
        Query::parse(query, limits, evaluator, permit, violations)
    }

    pub(super) fn grant_changes(&self) -> Option<watch::Receiver<()>> {
        self.caller.as_ref().map(Caller::grant_changes)
    }
}

impl OpenCalls {
    fn insert(
        &mut self,
        gateway: Arc<Gateway>,
        rpc: Rpc,
        peer: Arc<Peer>,
        caller: Option<Caller>,
        user: SmolStr,
        _permit: Permit,
    ) -> Arc<Call> {
        peer.open_calls.fetch_add(1, Ordering::Relaxed);
        let usage = self.per_user.entry(user.clone()).or_default();
        usage.calls += 1;
        *usage.connections.entry(connection(&peer)).or_default() += 1;
        let (quota, opened_at, activity) =
            (gateway.quotas.of(&user), Instant::now(), Mutex::default());
        Arc::new_cyclic(|this| {
            let key = self.all.insert(this.clone());
            Call { gateway, rpc, peer, caller, user, opened_at, quota, activity, key, _permit }
        })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut open = self.gateway.calls.0.lock();
        open.all.try_remove(self.key);
        self.peer.open_calls.fetch_sub(1, Ordering::Relaxed);
        *self.peer.last_used.lock() = Some(Instant::now());
        match open.per_user.get_mut(&self.user) {
            Some(Usage { calls: calls @ 2.., connections, .. }) => {
                *calls -= 1;
                match connections.get_mut(&connection(&self.peer)) {
                    Some(calls @ 2..) => *calls -= 1,
                    _ => drop(connections.remove(&connection(&self.peer))),
                }
            }
            _ => drop(open.per_user.remove(&self.user)),
        }
    }
}

fn connection(peer: &Arc<Peer>) -> usize {
    Arc::as_ptr(peer).addr()
}
