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
    quota::{Quota, limit},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::VariantArray)]
pub(crate) enum Rpc {
    Watch,
    Track,
    ReplaceWatches,
    Get,
    List,
    GetStatus,
    ListReferences,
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
    /// How many calls each user has open, and the quota that those share.
    per_user: HashMap<SmolStr, (usize, Arc<Quota>)>,
}

impl Calls {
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
    pub(super) quota: Arc<Quota>,
    pub(super) activity: Mutex<Activity>,
    /// Its key among the open calls.
    key: usize,
}

impl Call {
    pub async fn open(
        gateway: Arc<Gateway>,
        rpc: Rpc,
        peer: Arc<Peer>,
        credentials: Credentials,
    ) -> Result<Arc<Self>, Error> {
        let limits = gateway.limits.clone();
        gateway.metrics.calls(rpc.as_str()).inc();
        if peer.is_over_limit {
            return Err(limit!(limits.connections, "connections").exhausted("this connection"));
        }
        let (caller, user) = match gateway.authorizer.clone() {
            None => {
                (None, peer.address.map_or("local".into(), |address| address.ip().to_smolstr()))
            }
            Some(authorizer) => {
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
        if open.per_user.get(&user).map_or(0, |(calls, _)| *calls) >= limits.streams_per_caller {
            return Err(limit!(limits.streams_per_caller, "streams").exhausted("the caller"));
        }
        Ok(open.insert(gateway.clone(), rpc, peer, caller, user))
    }

    /// The gateway's own call, for `--warm`.
    pub(super) fn internal(gateway: &Arc<Gateway>) -> Arc<Self> {
        let mut open = gateway.calls.0.lock();
        open.insert(gateway.clone(), Rpc::Other, Arc::default(), None, "--warm".into())
    }

    /// Counts and logs an error on its way to the caller.
    pub fn record(&self, error: Error) -> Error {
        self.gateway.metrics.refusals(error.reason).inc();
        let (method, reason) = (self.rpc.as_str(), error.reason.as_str());
        tracing::debug!(method, user = ?self.user, reason, "refused");
        error
    }

    /// Counts the rejections of an acknowledgement on its way to the caller.
    pub(super) fn record_rejections(&self, ack: Ack) -> Ack {
        for rejection in &ack.rejections {
            self.gateway.metrics.refusals(rejection.reason).inc();
        }
        ack
    }

    pub(super) fn parse(&self, query: Option<&RawQuery>, violations: &mut Violations) -> Query {
        let Gateway { limits, evaluator, .. } = &*self.gateway;
        Query::parse(query, limits, evaluator, &self.quota, violations)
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
    ) -> Arc<Call> {
        peer.open_calls.fetch_add(1, Ordering::Relaxed);
        let limits = &gateway.limits;
        let new_user = || (0, Quota::new(limit!(limits.bytes_per_caller, "bytes")));
        let (calls, quota) = self.per_user.entry(user.clone()).or_insert_with(new_user);
        *calls += 1;
        let (quota, opened_at, activity) = (quota.clone(), Instant::now(), Mutex::default());
        Arc::new_cyclic(|this| {
            let key = self.all.insert(this.clone());
            Call { gateway, rpc, peer, caller, user, opened_at, quota, activity, key }
        })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut open = self.gateway.calls.0.lock();
        open.all.try_remove(self.key);
        self.peer.open_calls.fetch_sub(1, Ordering::Relaxed);
        match open.per_user.get_mut(&self.user) {
            Some((calls @ 2.., _)) => *calls -= 1,
            _ => drop(open.per_user.remove(&self.user)),
        }
    }
}
