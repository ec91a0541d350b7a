//! The versions that each observer has written, which its reads must include.

use std::{collections::HashMap, time::Duration};

use serde::Serialize;
use tokio::time::Instant;
use watchgate_proto::v1 as pb;

use super::{Observer, references::newer};
use crate::{Error, Reason};

/// The gateway's limit for one read.
const MAX_KINDS: usize = 64;
/// A cache that has not reached a write after this long may be of a restored cluster.
const MAX_LAG: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Written {
    /// The highest version of each kind and when it was recorded, oldest first.
    observers: HashMap<Observer, Vec<(pb::KindVersion, Instant)>>,
    /// How many observers were left by the last `prune`.
    pruned_to: usize,
}

pub(super) fn version_of(object: &impl Serialize) -> Result<pb::KindVersion, Error> {
    let invalid = |problem: &str| Error::new(Reason::InvalidQuery, format!("wrote: {problem}"));
    let object = serde_json::to_value(object).map_err(|error| invalid(&error.to_string()))?;
    let [api_version, kind, resource_version] =
        [&object["apiVersion"], &object["kind"], &object["metadata"]["resourceVersion"]]
            .map(|member| member.as_str().unwrap_or_default().to_owned());
    if api_version.is_empty() || matches!(&*kind, "" | "PartialObjectMetadata") {
        return Err(invalid("the object needs its own apiVersion and kind"));
    }
    if resource_version.parse::<u64>().is_err() {
        return Err(invalid("the object needs a resourceVersion; pass the apiserver's answer"));
    }
    Ok(pb::KindVersion { api_version, kind, resource_version })
}

fn group_and_kind(version: &pb::KindVersion) -> (&str, &str) {
    (version.api_version.split_once('/').map_or("", |(group, _)| group), &version.kind)
}

impl Written {
    pub fn record(&mut self, observer: &Observer, version: pb::KindVersion) {
        let kinds = self.observers.entry(observer.clone()).or_default();
        match kinds.iter().position(|(old, _)| group_and_kind(old) == group_and_kind(&version)) {
            Some(index) => {
                let old = &kinds[index].0.resource_version;
                if newer(old, &version.resource_version) == old {
                    return;
                }
                kinds.remove(index);
            }
            None if kinds.len() == MAX_KINDS => drop(kinds.remove(0)),
            None => {}
        }
        kinds.push((version, Instant::now()));
    }

    pub fn versions(&self, observer: &Observer) -> Vec<pb::KindVersion> {
        self.observers.get(observer).into_iter().flatten().map(|(v, _)| v.clone()).collect()
    }

    /// Drops the versions that a restored cluster may never reach.
    pub fn drop_old(&mut self, observer: &Observer) {
        if let Some(kinds) = self.observers.get_mut(observer) {
            kinds.retain(|(_, at)| at.elapsed() <= MAX_LAG);
        }
    }

    pub fn forget(&mut self, observer: &Observer) {
        self.observers.remove(observer);
    }

    /// Drops the observers that have no references and wrote nothing for a whole lease, as nobody
    /// forgets the observers of a tracker with a lease. It does so once their number has doubled.
    pub fn prune(&mut self, lease: Duration, has_references: impl Fn(&Observer) -> bool) {
        if self.observers.len() > 2 * self.pruned_to {
            self.observers.retain(|observer, kinds| {
                has_references(observer)
                    || kinds.last().is_some_and(|(_, at)| at.elapsed() <= lease.max(MAX_LAG))
            });
            self.pruned_to = self.observers.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn version(api_version: &str, kind: &str, version: &str) -> Result<pb::KindVersion, Error> {
        let metadata = json!({ "resourceVersion": version });
        version_of(&json!({ "apiVersion": api_version, "kind": kind, "metadata": metadata }))
    }

    #[test]
    fn an_object_needs_a_kind_and_a_version() {
        assert!(version("v1", "Pod", "").is_err() && version("v1", "", "1").is_err());
        assert!(version("meta.k8s.io/v1", "PartialObjectMetadata", "1").is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn the_highest_version_of_each_kind_is_kept_within_bounds() {
        let (mut written, observer) = (Written::default(), Observer::new("n", "o"));
        let versions = |written: &Written| {
            Vec::from_iter(written.versions(&observer).into_iter().map(|v| v.resource_version))
        };
        for (api_version, number) in [("a/v1", "9"), ("a/v2", "10"), ("a/v1", "8")] {
            written.record(&observer, version(api_version, "K", number).unwrap());
        }
        tokio::time::advance(MAX_LAG * 2).await;
        written.record(&observer, version("v1", "K", "7").unwrap());
        assert_eq!(versions(&written), ["10", "7"]);
        written.drop_old(&observer);
        assert_eq!(versions(&written), ["7"]);

        (0..100).for_each(|n| {
            written.record(&observer, version("v1", &n.to_string(), "1").unwrap());
        });
        assert_eq!(versions(&written).len(), MAX_KINDS);
        tokio::time::advance(MAX_LAG * 2).await;
        written.prune(MAX_LAG, |_| false);
        assert!(versions(&written).is_empty());
    }
}
