//! One RPC: who makes it, and its place within the limits on streams.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use futures::future::OptionFuture;
use parking_lot::Mutex;
use slab::Slab;
use smol_str::{SmolStr, ToSmolStr};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{Ack, Gateway, Peer, status::Activity};
use crate::{
    auth::{Caller, Credentials},
    error::{Error, Reason, Violations},
    query::{Query, RawQuery},
    quota::{Permit, Quota, limit},
};

/// How much of a client's requests its connection buffers for a stream that is not reading them.
pub(crate) const REQUEST_WINDOW: u32 = 64 << 10;
/// About what an idle call takes, apart from its headers and queries.
const BYTES_PER_CALL: usize = 8 << 10;
/// The end of a stream comes behind its unread messages. A client that has not read that far after
/// this long has its stream reset.
pub(crate) const RESET_AFTER: Duration = Duration::from_secs(2);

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
    RestGet,
    RestList,
    RestWatch,
    /// A request of Kubernetes' own API on its way to the apiserver.
    RestPass,
    /// Reflection, an unknown method, or the gateway's own call for `--warm`.
    Other,
}

impl Rpc {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether it is of Kubernetes' own API, rather than of gRPC.
    pub fn is_rest(self) -> bool {
        matches!(self, Self::RestGet | Self::RestList | Self::RestWatch | Self::RestPass)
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
    /// `None` if it is not authenticated. It then reads all that the gateway may, or is passed on.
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
        count(&gateway, rpc, &peer)?;
        let has_request_stream = matches!(rpc, Rpc::Track | Rpc::ReplaceWatches | Rpc::Other);
        let window = if has_request_stream { REQUEST_WINDOW as usize } else { 0 };
        let (caller, user) = match gateway.authorizer(rpc).cloned() {
            None => (None, peer.host()),
            Some(authorizer) => {
                // Until the caller is known, its address pays.
                let mut permit = gateway.quotas.of(&peer.host()).request_permit();
                permit.grow(BYTES_PER_CALL + 2 * header_bytes)?;
                let (caller, user) = Caller::authenticate(authorizer, credentials).await?;
                (Some(caller), user.name.to_smolstr())
            }
        };
        let permit = gateway.quotas.of(&user).permit();
        let call = Self::admit(gateway, rpc, peer, caller, user, permit, header_bytes + window)?;
        call.peer.is_authenticated.store(true, Ordering::Relaxed);
        Ok(call)
    }

    /// For a request that the apiserver will authenticate, and which holds so many bytes. It must not
    /// wait for a review, so its address pays unless its token is known.
    pub fn open_to_pass(
        gateway: Arc<Gateway>,
        peer: Arc<Peer>,
        credentials: &Credentials,
        bytes: usize,
        is_long_running: bool,
    ) -> Result<Arc<Self>, Error> {
        let rpc = Rpc::RestPass;
        count(&gateway, rpc, &peer)?;
        let known = gateway.authorizer(rpc).and_then(|it| it.last_known(credentials));
        let user = known.map_or_else(|| peer.host(), |user| user.name.to_smolstr());
        // However many watches a caller has, they leave room for its writes.
        let quota = gateway.quotas.of(&user);
        let permit = if is_long_running { quota.permit() } else { quota.request_permit() };
        Self::admit(gateway, rpc, peer, None, user, permit, bytes)
    }

    fn admit(
        gateway: Arc<Gateway>,
        rpc: Rpc,
        peer: Arc<Peer>,
        caller: Option<Caller>,
        user: SmolStr,
        mut permit: Permit,
        bytes: usize,
    ) -> Result<Arc<Self>, Error> {
        let (limits, mut open) = (&gateway.limits, gateway.calls.0.lock());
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
            let is_new = gateway.authorizer(rpc).is_some()
                && !usage.connections.contains_key(&connection(&peer));
            if is_new && usage.connections.len() >= limits.connections - limits.connections / 8 {
                let subject = "the caller, with the room that it must leave for others,";
                return Err(limit!(limits.connections, "connections").exhausted(subject));
            }
        }
        // Like the limits on streams, this passes when another call ends.
        permit.grow(BYTES_PER_CALL + bytes).map_err(Error::retryable)?;
        Ok(open.insert(gateway.clone(), rpc, peer, caller, user, permit))
    }

    /// The gateway's own call, for `--warm`.
    pub(super) fn internal(gateway: &Arc<Gateway>) -> Arc<Self> {
        let (mut open, user) = (gateway.calls.0.lock(), "--warm".into());
        let permit = gateway.quotas.of(&user).permit();
        open.insert(gateway.clone(), Rpc::Other, Arc::default(), None, user, permit)
    }

    /// Completes when the call must end, whatever it is doing; with `None` if it is blocked.
    pub async fn interruption(
        &self,
        max_age: Option<Duration>,
        draining: &CancellationToken,
    ) -> Option<Error> {
        let aged = max_age.map(|age| sleep(age.mul_f64(0.75 + fastrand::f64() / 4.0)));
        let blocked = self.caller.as_ref().map(|caller| caller.revoked_grant_held_for(RESET_AFTER));
        let error = tokio::select! {
            () = draining.cancelled() => shutting_down(),
            Some(error) = OptionFuture::from(self.caller.as_ref().map(Caller::revoked)) => error,
            Some(()) = OptionFuture::from(aged) => {
                self.peer.go_away.cancel();
                let message = "the stream has reached --max-stream-age; reconnect with your cursor";
                Error::new(Reason::Draining, message)
            }
            Some(()) = OptionFuture::from(blocked) => return None,
        };
        Some(self.record(error))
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

fn count(Gateway { metrics, limits, .. }: &Gateway, rpc: Rpc, peer: &Peer) -> Result<(), Error> {
    metrics.calls(rpc.as_str()).inc();
    if peer.is_over_limit {
        return Err(limit!(limits.connections, "connections").exhausted("this connection"));
    }
    Ok(())
}

pub(crate) fn shutting_down() -> Error {
    Error::new(Reason::Draining, "the gateway is shutting down; reconnect with your cursor")
}

fn connection(peer: &Arc<Peer>) -> usize {
    Arc::as_ptr(peer).addr()
}
