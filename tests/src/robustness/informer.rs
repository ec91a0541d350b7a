//! What an upstream request is for, and the least that a query needs, in the same terms.

use serde::Serialize;

use crate::RecordedRequest;

/// A probe names this object and this namespace where its informer has none.
const PROBE_NAME: &str = "watchgate-probe";
const PROBE_NAMESPACE: &str = "default";

/// Some objects of one kind. An empty namespace or name stands for all.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Scope {
    /// The kind's plural name.
    pub resource: String,
    pub namespace: String,
    pub name: String,
}

impl Scope {
    pub fn cluster(resource: &str) -> Self {
        Self { resource: resource.into(), ..Self::default() }
    }

    /// That of the informer that made a list, a watch or a probe.
    pub fn of(request: &RecordedRequest) -> Option<Self> {
        let resource = request.resource()?.into();
        let within = request.path().split_once("/namespaces/").unwrap_or_default().1;
        let namespace = within.split_once('/').unwrap_or_default().0;
        let selector = request.parameter("fieldSelector");
        let name = selector.strip_prefix("metadata.name=").unwrap_or_default();
        let unless = |text: &str, placeholder| match request.is_probe() && text == placeholder {
            true => String::new(),
            false => text.into(),
        };
        let (namespace, name) = (unless(namespace, PROBE_NAMESPACE), unless(name, PROBE_NAME));
        Some(Self { resource, namespace, name })
    }

    pub fn is_narrow(&self) -> bool {
        !self.namespace.is_empty() || !self.name.is_empty()
    }

    fn covers(&self, other: &Self) -> bool {
        let includes = |ours: &str, theirs| ours.is_empty() || ours == theirs;
        self.resource == other.resource
            && includes(&self.namespace, &other.namespace)
            && includes(&self.name, &other.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Informer {
    pub scope: Scope,
    pub has_bodies: bool,
}

impl Informer {
    /// What a request pulls. A check pulls only metadata, whichever informer makes it.
    pub fn of(request: &RecordedRequest) -> Option<Self> {
        Some(Self { scope: Scope::of(request)?, has_bodies: !request.is_metadata_only() })
    }

    pub fn with_bodies(scope: Scope) -> Self {
        Self { scope, has_bodies: true }
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.scope.covers(&other.scope) && (self.has_bodies || !other.has_bodies)
    }
}
