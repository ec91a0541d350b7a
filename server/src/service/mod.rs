//! Watch, Track, registrars, reads and status, in the server's own types. A front, `grpc` or `rest`,
//! converts its requests to these, and their results back.
//!
//! # Lock order
//!
//! A thread that holds one of the server's locks takes only those that come later here:
//!
//! 1. a call's `Activity`
//! 2. a Track stream's `References`
//! 3. the registry of informers, or that of merged ones
//! 4. a reflector's `Continuity`
//! 5. one informer's `Cache`; never two at once
//! 6. every other lock, such as a Track stream's `Inbox`, the memory budget or a `Grant`
//!
//! No lock is held across an `await`.

mod ack;
mod attachment;
mod batching;
mod call;
mod changes;
mod discovery;
mod jobs;
mod listing;
mod merger;
mod peer;
mod read;
mod registrar;
mod request;
mod rest;
mod status;
mod track;
mod warm;
mod watcher;

use std::{hash::RandomState, sync::Arc, time::Duration};

pub(crate) use ack::{Ack, Detail, Items, Mode, check_item_count};
use call::Calls;
pub(crate) use call::{Call, REQUEST_WINDOW, RESET_AFTER, Rpc, shutting_down};
pub(crate) use changes::{PastChanges, list_changes};
pub(crate) use discovery::{category, printer_columns};
pub(crate) use listing::{Listing, Page, Place, StreamFilter};
pub(crate) use peer::Peer;
pub(crate) use read::{Found, get, list};
pub(crate) use registrar::{NamedWatch, RegistrarEvent, RegistrarRequest, replace_watches};
pub(crate) use request::{KindVersion, ReadRequest, WatchRequest};
pub(crate) use rest::{Ended, Format, Reader, RestRequest, Semantics};
pub(crate) use status::WatcherStatus;
use strum::VariantArray;
pub(crate) use track::{
    Cause, Observer, ReferenceKey, ReferenceStatus, TrackEvent, TrackRequest, track,
};
pub(crate) use warm::{Warm, keep_warm};
pub(crate) use watcher::watch;

use crate::{
    auth::Authorizer,
    cache::SnapshotReason,
    metrics::Metrics,
    query::Evaluator,
    quota::{Limits, Quotas, Workers, limit},
    upstream::{
        Api, Cluster, ClusterIdentity, Discovery, Getter, Informers, ListHeads, PrinterColumns,
        Schemas,
    },
};

/// An idle stream gets an empty response this often.
const HEARTBEAT: Duration = Duration::from_secs(15);

pub(crate) struct Authorizers {
    pub grpc: Arc<Authorizer>,
    /// It takes no token that the apiserver would refuse, as one for another audience.
    pub rest: Arc<Authorizer>,
}

/// What all calls share.
pub(crate) struct Gateway {
    pub limits: Arc<Limits>,
    pub metrics: Arc<Metrics>,
    /// `None` if anyone may call.
    authorizers: Option<Authorizers>,
    pub calls: Calls,
    pub quotas: Arc<Quotas>,
    pub evaluator: Arc<Evaluator>,
    workers: Workers,
    /// Turns users into [`CallerId`](crate::cache::CallerId)s, which they cannot then choose.
    hasher: RandomState,
    discovery: Discovery,
    schemas: Schemas,
    printer_columns: PrinterColumns,
    getter: Getter,
    list_heads: ListHeads,
    pub cluster: Arc<Cluster>,
    pub informers: Arc<Informers>,
}

impl Gateway {
    #[expect(clippy::too_many_arguments, reason = "each is a part of its own type")]
    pub fn new(
        limits: Limits,
        metrics: Arc<Metrics>,
        evaluator: Arc<Evaluator>,
        authorizers: Option<Authorizers>,
        discovery: Discovery,
        api: Arc<Api>,
        identity: ClusterIdentity,
        informers: Arc<Informers>,
    ) -> Arc<Self> {
        Rpc::VARIANTS.iter().for_each(|rpc| drop(metrics.calls(rpc.as_str())));
        SnapshotReason::VARIANTS.iter().for_each(|reason| drop(metrics.snapshots(reason.into())));
        Arc::new(Self {
            quotas: Quotas::new(
                limit!(limits.bytes_per_caller, "bytes"),
                limit!(limits.total_caller_bytes, "bytes"),
            ),
            evaluator,
            workers: Workers::new(),
            hasher: RandomState::new(),
            limits: Arc::new(limits),
            metrics,
            authorizers,
            calls: Calls::default(),
            discovery,
            schemas: Schemas::new(api.clone()),
            printer_columns: PrinterColumns::new(api.clone()),
            getter: Getter::new(api.clone()),
            list_heads: ListHeads::new(api.clone()),
            cluster: Cluster::new(api, identity),
            informers,
        })
    }

    fn authorizer(&self, rpc: Rpc) -> Option<&Arc<Authorizer>> {
        self.authorizers.as_ref().map(|it| if rpc.is_rest() { &it.rest } else { &it.grpc })
    }
}
