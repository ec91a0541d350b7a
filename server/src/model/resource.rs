//! What a cluster serves, and how callers name it.

use std::fmt;

use smol_str::SmolStr;

use crate::error::Quoted;

/// One version of a resource type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Resource {
    pub group: SmolStr,
    pub version: SmolStr,
    pub kind: SmolStr,
    pub plural: SmolStr,
    pub namespaced: bool,
}

/// The built-in groups that end in `.k8s.io`, without that. CRDs and aggregated servers use others.
const BUILT_IN_GROUPS: &str = "admissionregistration apiextensions apiregistration certificates \
    coordination discovery events flowcontrol.apiserver internal.apiserver networking node \
    rbac.authorization resource scheduling storage storagemigration";

impl Resource {
    pub fn namespaces() -> Self {
        let (version, kind, plural) = ("v1".into(), "Namespace".into(), "namespaces".into());
        Self { group: "".into(), version, kind, plural, namespaced: false }
    }

    pub fn crds() -> Self {
        Self {
            group: "apiextensions.k8s.io".into(),
            version: "v1".into(),
            kind: "CustomResourceDefinition".into(),
            plural: "customresourcedefinitions".into(),
            namespaced: false,
        }
    }

    /// Whether the apiserver itself serves it. A group that is newer than this code counts as not.
    pub fn is_built_in(&self) -> bool {
        match self.group.strip_suffix(".k8s.io") {
            Some(prefix) => BUILT_IN_GROUPS.split(' ').any(|group| group == prefix),
            None => matches!(&*self.group, "" | "apps" | "autoscaling" | "batch" | "policy"),
        }
    }

    pub fn api_version(&self) -> String {
        match self.group.as_str() {
            "" => self.version.to_string(),
            group => format!("{group}/{}", self.version),
        }
    }

    /// The URL path of its objects in one namespace, or with an empty one in all.
    pub fn path(&self, namespace: &str) -> String {
        let root = if self.group.is_empty() { "api" } else { "apis" };
        let within = if namespace.is_empty() { "" } else { "/namespaces/" };
        format!("/{root}/{}{within}{namespace}/{}", self.api_version(), self.plural)
    }

    /// The name without a version, as kubectl prints it: `pods`, `deployments.apps`.
    pub fn qualified_plural(&self) -> String {
        match self.group.as_str() {
            "" => self.plural.to_string(),
            group => format!("{}.{group}", self.plural),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.api_version(), self.plural)
    }
}

/// A kind as a caller named it: as in a manifest, or as on kubectl's command line.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ResourceRef {
    Manifest { api_version: SmolStr, kind: SmolStr },
    Kubectl(SmolStr),
}

impl fmt::Display for ResourceRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manifest { api_version, kind } => {
                write!(f, "kind {} in {}", Quoted(kind), Quoted(api_version))
            }
            Self::Kubectl(resource) => write!(f, "resource {}", Quoted(resource)),
        }
    }
}
