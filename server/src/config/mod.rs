//! The server's settings.

pub(crate) mod exposure;

use std::{num::NonZeroUsize, time::Duration};

use crate::{
    net::{Address, Tls},
    quota::Limits,
};

/// Settings for a [`Server`](crate::Server). Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// What the status calls the cluster.
    pub cluster_name: String,
    /// Where to serve gRPC.
    pub listen: Address,
    /// Where to serve Kubernetes' own API. It needs [`Config::tls`], and [`Auth::Kubernetes`].
    pub kube_listen: Option<Address>,
    /// Where to serve `/healthz`, `/readyz` and `/metrics`, over plain HTTP.
    pub admin_listen: Option<Address>,
    /// How many bytes of recent changes each informer keeps for replays and slow readers.
    pub history_bytes: usize,
    /// How long an unused informer stays up.
    pub linger: Duration,
    /// What to load before reporting ready, and to keep loaded: `[NAMESPACE/]KIND[:metadata|:protobuf]`,
    /// with the kind as kubectl spells it.
    pub warm: Vec<String>,
    /// How many narrow informers a kind may have before new queries get one for the whole cluster.
    /// Zero always loads the whole kind.
    pub widen_after: usize,
    /// The longest that one upstream watch request lasts. A silently dead connection is noticed
    /// at most five seconds after that.
    ///
    /// Zero, the default, leaves it to the connection: 5 to 10 minutes over HTTP/2, where pings show
    /// a dead connection sooner, and otherwise 20 seconds.
    pub watch_timeout: Duration,
    /// How many list requests the apiserver gets at once, for all kinds together.
    pub max_concurrent_lists: NonZeroUsize,
    /// How long a shutdown waits for connections to close.
    pub drain_timeout: Duration,
    /// Ends each stream with `DRAINING` after about this long, so that load spreads to new replicas.
    pub max_stream_age: Option<Duration>,
    /// Who may call. If unset: anyone on loopback or a Unix socket, unless there is a
    /// [`Config::kube_listen`], and otherwise [`Auth::Kubernetes`].
    pub auth: Option<Auth>,
    /// Token audiences to accept besides the apiserver's own.
    pub audiences: Vec<String>,
    /// How soon a caller who loses a permission loses the stream.
    pub auth_recheck: Duration,
    /// API groups whose lists depend on who asks. [`Auth::Kubernetes`] refuses queries for them.
    pub per_caller_groups: Vec<String>,
    /// Without it, the server speaks plaintext.
    pub tls: Option<Tls>,
    /// Allows plaintext beyond loopback, as behind a mesh that encrypts.
    pub allow_plaintext: bool,
    /// How much callers may ask for.
    pub limits: Limits,
}

/// Who may call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Auth {
    /// Whoever can connect may read all that the gateway may.
    None,
    /// A caller may read what the apiserver would let them.
    Kubernetes,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cluster_name: String::new(),
            listen: Address::Tcp("127.0.0.1".into(), 7443),
            kube_listen: None,
            admin_listen: None,
            history_bytes: 64 << 20,
            linger: Duration::from_secs(60),
            warm: Vec::new(),
            widen_after: 16,
            watch_timeout: Duration::ZERO,
            max_concurrent_lists: NonZeroUsize::MIN.saturating_add(3),
            drain_timeout: Duration::from_secs(10),
            max_stream_age: None,
            auth: None,
            audiences: Vec::new(),
            auth_recheck: Duration::from_secs(60),
            per_caller_groups: vec!["project.openshift.io".into(), "projectcalico.org".into()],
            tls: None,
            allow_plaintext: false,
            limits: Limits::default(),
        }
    }
}
