//! One RPC: who makes it, and what it may be served.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::Ordering},
};

use parking_lot::Mutex;
use slab::Slab;
use smol_str::{SmolStr, ToSmolStr};
use tokio::time::Instant;
use watchgate_proto::v1::{self as pb, admin_service_server, watch_service_server};

use super::{Gateway, status::Activity};
use crate::{
    auth::{Caller, Credentials, Grant, Verb},
    cache::Selection,
    error::{Error, Violations},
    kinds::{Resource, SelectableFields},
    limits::{self, Allowance},
    net::Peer,
    query::Query,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rpc {
    Watch,
    Track,
    ReplaceWatches,
    Get,
    List,
    GetStatus,
    ListReferences,
    Other,
}

impl Rpc {
    pub const ALL: [Self; 8] = [
        Self::Watch,
        Self::Track,
        Self::ReplaceWatches,
        Self::Get,
        Self::List,
        Self::GetStatus,
        Self::ListReferences,
        Self::Other,
    ];

    pub fn of_path(path: &str) -> Self {
        let called = path.strip_prefix('/').and_then(|path| path.split_once('/'));
        Self::ALL
            .into_iter()
            .find(|rpc| called == Some((rpc.service(), rpc.as_str())))
            .unwrap_or(Self::Other)
    }

    fn service(self) -> &'static str {
        match self {
            Self::GetStatus | Self::ListReferences => admin_service_server::SERVICE_NAME,
            _ => watch_service_server::SERVICE_NAME,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Watch => "Watch",
            Self::Track => "Track",
            Self::ReplaceWatches => "ReplaceWatches",
            Self::Get => "Get",
            Self::List => "List",
            Self::GetStatus => "GetStatus",
            Self::ListReferences => "ListReferences",
            Self::Other => "Other",
        }
    }
}

/// The open calls.
#[derive(Default)]
pub(super) struct Calls(Mutex<OpenCalls>);

#[derive(Default)]
struct OpenCalls {
    all: Slab<Weak<Call>>,
    /// Their number, and what they hold.
    per_user: HashMap<SmolStr, (usize, Arc<Allowance>)>,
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
    pub caller: Caller,
    /// Without authentication, the caller's IP address.
    pub user: SmolStr,
    pub(super) allowance: Arc<Allowance>,
    pub(super) opened_at: Instant,
    pub(super) activity: Mutex<Activity>,
    /// Its place among the open calls.
    place: usize,
}

/// A query that may be served.
pub(super) struct Admission {
    pub resource: Arc<Resource>,
    pub selection: Arc<Selection>,
    pub grant: Option<Grant>,
}

impl Call {
    pub async fn open(
        gateway: Arc<Gateway>,
        rpc: Rpc,
        peer: Arc<Peer>,
        credentials: Credentials,
    ) -> Result<Arc<Self>, Error> {
        let limits = &gateway.limits;
        gateway.metrics.count_call(rpc.as_str());
        if peer.is_surplus {
            return Err(limits::crowded(
                "this connection",
                limits.connections,
                "connections",
                "--max-connections",
            ));
        }
        let (caller, user) = match &gateway.authority {
            None => (
                Caller::Trusted,
                peer.address.map_or("local".into(), |address| address.ip().to_smolstr()),
            ),
            Some(authority) => {
                let credentials = Arc::new(credentials);
                let (user, _) = authority.identify(&credentials, false).await?;
                (Caller::Reviewed(authority.clone(), credentials), user.name.to_smolstr())
            }
        };
        let mut open = gateway.calls.0.lock();
        if peer.open_calls.load(Ordering::Relaxed) >= limits.streams_per_connection {
            let flag = "--max-streams-per-connection";
            return Err(limits::crowded(
                "the connection",
                limits.streams_per_connection,
                "streams",
                flag,
            ));
        }
        if open.per_user.get(&user).map_or(0, |(calls, _)| *calls) >= limits.streams_per_caller {
            return Err(limits::crowded(
                "the caller",
                limits.streams_per_caller,
                "streams",
                "--max-streams-per-caller",
            ));
        }
        Ok(Self::register(&gateway, &mut open, rpc, peer, caller, user))
    }

    /// The gateway's own, for `--warm`.
    pub(super) fn internal(gateway: &Arc<Gateway>) -> Arc<Self> {
        Self::register(
            gateway,
            &mut gateway.calls.0.lock(),
            Rpc::Other,
            Arc::default(),
            Caller::Trusted,
            "--warm".into(),
        )
    }

    fn register(
        gateway: &Arc<Gateway>,
        open: &mut OpenCalls,
        rpc: Rpc,
        peer: Arc<Peer>,
        caller: Caller,
        user: SmolStr,
    ) -> Arc<Self> {
        peer.open_calls.fetch_add(1, Ordering::Relaxed);
        let (calls, allowance) = open
            .per_user
            .entry(user.clone())
            .or_insert_with(|| (0, Allowance::new(gateway.limits.bytes_per_caller)));
        *calls += 1;
        let allowance = allowance.clone();
        Arc::new_cyclic(|this| Self {
            gateway: gateway.clone(),
            rpc,
            peer,
            caller,
            user,
            allowance,
            opened_at: Instant::now(),
            activity: Mutex::default(),
            place: open.all.insert(this.clone()),
        })
    }

    /// Records an error on its way to the caller.
    pub fn refuse(&self, error: Error) -> Error {
        self.gateway.metrics.count_refusal(error.reason);
        tracing::debug!(method = self.rpc.as_str(), user = ?self.user, reason = error.reason.as_str(), "refused");
        error
    }

    pub(super) fn parse(&self, query: Option<&pb::Query>, violations: &mut Violations) -> Query {
        Query::parse(
            query,
            &self.gateway.limits,
            &self.gateway.narrowings,
            &self.allowance,
            violations,
        )
    }

    /// Checks a query against the kind that it resolved to, and against the caller's rights. No
    /// informer starts before this.
    pub(super) async fn admit(
        &self,
        query: &Query,
        resource: Arc<Resource>,
    ) -> Result<Admission, Error> {
        let declared = match SelectableFields::need_schema(&resource, &query.fields) {
            true => self.gateway.schemas.selectable_fields(&resource).await?,
            false => Arc::default(),
        };
        let selection = Arc::new(query.select(&resource, &declared)?);
        Ok(Admission { grant: self.authorize(&resource, &selection).await?, resource, selection })
    }

    /// For an answer that cannot wait for the kind. `None` if it is too early to tell.
    pub(super) async fn admit_if_known(&self, query: &Query) -> Result<Option<Admission>, Error> {
        let discovery = &self.gateway.discovery;
        let resource = match discovery.latest().find(&query.kind) {
            None => discovery.recent().await.find(&query.kind),
            found => found,
        };
        let Some(resource) = resource else { return Ok(None) };
        match self.admit(query, resource).await {
            Err(error) if error.is_worth_waiting_out() => Ok(None),
            admitted => admitted.map(Some),
        }
    }

    pub(super) async fn authorize(
        &self,
        resource: &Arc<Resource>,
        selection: &Selection,
    ) -> Result<Option<Grant>, Error> {
        let verb = match self.rpc {
            Rpc::Get => Verb::Get,
            Rpc::List => Verb::List,
            _ => Verb::Watch,
        };
        self.caller.authorize(verb, resource, selection).await
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut open = self.gateway.calls.0.lock();
        open.all.try_remove(self.place);
        self.peer.open_calls.fetch_sub(1, Ordering::Relaxed);
        match open.per_user.get_mut(&self.user) {
            Some((calls @ 2.., _)) => *calls -= 1,
            _ => drop(open.per_user.remove(&self.user)),
        }
    }
}
