//! Resolves a caller's spelling of a kind against what discovery reported.

use std::sync::Arc;

use smol_str::SmolStr;

use super::{Resource, Spelling};
use crate::error::{Error, Reason};

/// One answer from discovery.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Catalog {
    /// In discovery's order, which settles ambiguous names and puts preferred versions first.
    pub served: Vec<Served>,
    /// The groups and versions whose aggregated server does not answer.
    pub unreachable: Vec<(SmolStr, SmolStr)>,
    /// The apiserver was not ready, so what is missing here may exist all the same.
    pub provisional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Served {
    pub resource: Arc<Resource>,
    pub singular: SmolStr,
    pub short_names: Vec<SmolStr>,
    pub watchable: bool,
}

/// One way to read a spelling. What is `None` matches anything.
#[derive(Clone, Copy)]
struct Reading<'a> {
    name: &'a str,
    version: Option<&'a str>,
    group: Option<&'a str>,
}

impl Catalog {
    /// Fails with `UNKNOWN_KIND` only when the kind is certainly not served.
    pub fn resolve(&self, spelling: &Spelling) -> Result<Arc<Resource>, Error> {
        match self.find(spelling) {
            Some(served) if served.watchable => Ok(served.resource.clone()),
            Some(served) => Err(Error::new(
                Reason::UnknownKind,
                format!("the cluster cannot list and watch {}", served.resource),
            )),
            None => Err(self.explain_missing(spelling)),
        }
    }

    /// Keeps the kinds of a server that has stopped answering, so that they do not look gone.
    pub fn remembering(mut self, earlier: &Self) -> Self {
        let is_lost = |Served { resource, .. }: &&Served| {
            self.unreachable.contains(&(resource.group.clone(), resource.version.clone()))
                && !self.served.iter().any(|served| served.resource == *resource)
        };
        let lost: Vec<_> = earlier.served.iter().filter(is_lost).cloned().collect();
        self.served.extend(lost);
        self
    }

    /// Whether this answer proves that the resource is not served in this shape.
    pub fn rules_out(&self, resource: &Resource) -> bool {
        let unreachable = |(group, version): &(SmolStr, SmolStr)| {
            *group == resource.group && *version == resource.version
        };
        !self.provisional
            && !self.unreachable.iter().any(unreachable)
            && !self.served.iter().any(|served| *served.resource == *resource)
    }

    /// Whether the resource's URL now serves another kind or scope, as a recreated CRD's can.
    pub fn has_replaced(&self, resource: &Resource) -> bool {
        self.served.iter().map(|served| &*served.resource).any(|now| {
            (&now.group, &now.version, &now.plural)
                == (&resource.group, &resource.version, &resource.plural)
                && now != resource
        })
    }

    pub fn find(&self, spelling: &Spelling) -> Option<&Served> {
        let mut readings = readings(spelling).into_iter();
        if let Spelling::Manifest { .. } = spelling {
            let reading = readings.next()?;
            return self.served.iter().find(|Served { resource, .. }| {
                reading.admits(&resource.group, &resource.version, false)
                    && resource.kind.eq_ignore_ascii_case(reading.name)
            });
        }
        // A whole group name beats a prefix of one, and a full name beats a short one.
        readings.find_map(|reading| {
            [false, true].into_iter().find_map(|by_prefix| {
                let mut in_group = self.served.iter().filter(|Served { resource, .. }| {
                    reading.admits(&resource.group, &resource.version, by_prefix)
                });
                let by_full_name = in_group.clone().find(|served| {
                    served.full_names().iter().any(|name| name.eq_ignore_ascii_case(reading.name))
                });
                by_full_name
                    .or_else(|| in_group.find(|s| s.short_names.iter().any(|n| n == reading.name)))
            })
        })
    }

    fn explain_missing(&self, spelling: &Spelling) -> Error {
        let readings = readings(spelling);
        let by_prefix = matches!(spelling, Spelling::Kubectl(_));
        let dead_group = self.unreachable.iter().find(|(group, version)| {
            let named = |r: &Reading<'_>| r.group.is_some_and(|group| !group.is_empty());
            readings.iter().any(|r| named(r) && r.admits(group, version, by_prefix))
        });
        if let Some((group, version)) = dead_group {
            let message = format!("the API server behind {group}/{version} does not answer");
            return Error::new(Reason::UpstreamUnavailable, message);
        }
        if self.provisional {
            let message = format!("the apiserver is not ready, and does not serve {spelling} yet");
            return Error::new(Reason::UpstreamUnavailable, message);
        }
        let nearest = readings.first().map(|r| self.nearest(r.name, spelling)).unwrap_or_default();
        let hint = match nearest.as_slice() {
            [] => "see `kubectl api-resources`".to_owned(),
            names => format!("did you mean {}?", names.join(" or ")),
        };
        Error::new(Reason::UnknownKind, format!("the cluster serves no {spelling}; {hint}"))
    }

    /// The closest few watchable kinds, spelled the way that the caller spells.
    fn nearest(&self, name: &str, spelling: &Spelling) -> Vec<String> {
        let name = name.to_ascii_lowercase();
        let tolerance = (name.len() / 3).clamp(1, 3);
        let mut near: Vec<(usize, &Resource)> = (self.served.iter())
            .filter(|served| served.watchable)
            .filter_map(|served| {
                let names = served.full_names().into_iter().chain(&served.short_names);
                let distance = names
                    .filter(|known| known.len().abs_diff(name.len()) <= tolerance)
                    .map(|known| strsim::osa_distance(&known.to_ascii_lowercase(), &name))
                    .min()?;
                (distance <= tolerance).then_some((distance, &*served.resource))
            })
            .collect();
        near.sort_by_key(|(distance, _)| *distance);
        let mut names: Vec<String> = (near.into_iter())
            .map(|(_, resource)| match spelling {
                Spelling::Manifest { .. } => {
                    format!("{} {}", resource.api_version(), resource.kind)
                }
                Spelling::Kubectl(_) => resource.qualified_plural(),
            })
            .collect();
        names.dedup();
        names.truncate(3);
        names
    }
}

impl Served {
    fn full_names(&self) -> [&SmolStr; 3] {
        [&self.resource.plural, &self.singular, &self.resource.kind]
    }
}

impl Reading<'_> {
    fn admits(&self, group: &str, version: &str, by_prefix: bool) -> bool {
        self.version.is_none_or(|wanted| wanted == version)
            && self.group.is_none_or(|wanted| {
                let compared = if by_prefix { group.get(..wanted.len()) } else { Some(group) };
                compared.is_some_and(|group| group.eq_ignore_ascii_case(wanted))
            })
    }
}

/// The ways to read a spelling, in the order that kubectl tries them.
fn readings(spelling: &Spelling) -> Vec<Reading<'_>> {
    match spelling {
        Spelling::Manifest { api_version, kind } => {
            let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
            vec![Reading { name: kind, version: Some(version), group: Some(group) }]
        }
        Spelling::Kubectl(text) => {
            let Some((name, suffix)) = text.split_once('.') else {
                return vec![Reading { name: text, version: None, group: None }];
            };
            let versioned = (suffix.split_once('.')).map(|(version, group)| Reading {
                name,
                version: Some(version),
                group: Some(group),
            });
            versioned
                .into_iter()
                .chain([Reading { name, version: None, group: Some(suffix) }])
                .collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn catalog() -> Catalog {
        let served = [
            ("", "v1", "Pod", "pods", "po"),
            ("apps", "v1", "Deployment", "deployments", "deploy"),
            ("example.com", "v2", "Po", "poes", "deploy"),
            ("example.com", "v1", "Po", "poes", "deploy"),
        ];
        let served = served.map(|(group, version, kind, plural, short)| Served {
            resource: Arc::new(Resource {
                group: group.into(),
                version: version.into(),
                kind: kind.into(),
                plural: plural.into(),
                namespaced: true,
            }),
            singular: kind.to_lowercase().into(),
            short_names: vec![short.into()],
            watchable: true,
        });
        let unreachable = vec![("dead.example.com".into(), "v1".into())];
        Catalog { served: served.into(), unreachable, provisional: false }
    }

    fn resolve(catalog: &Catalog, text: &str) -> Result<String, Error> {
        catalog.resolve(&Spelling::Kubectl(text.into())).map(|resource| resource.to_string())
    }

    #[test]
    fn a_bare_name_outlasts_its_server_s_silence_but_not_its_removal() {
        let name = Spelling::Kubectl("poes".into());
        let silent = Catalog {
            unreachable: vec![("example.com".into(), "v1".into())],
            ..Catalog::default()
        }
        .remembering(&catalog());
        assert_eq!(silent.resolve(&name).unwrap().version, "v1");
        assert_eq!(
            Catalog::default().remembering(&silent).resolve(&name).unwrap_err().reason,
            Reason::UnknownKind
        );
    }

    #[test]
    fn ambiguous_names_resolve_as_in_kubectl() {
        for (text, expected) in [
            ("po", "example.com/v2/poes"),
            ("deploy", "apps/v1/deployments"),
            ("deploy.example", "example.com/v2/poes"),
            ("poes.v1.example.com", "example.com/v1/poes"),
        ] {
            assert_eq!(resolve(&catalog(), text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_kind_is_unknown_only_when_discovery_proves_it() {
        let reason = |catalog, text| resolve(catalog, text).unwrap_err().reason;
        let (ready, starting) = (catalog(), Catalog { provisional: true, ..catalog() });
        assert_eq!(reason(&ready, "things"), Reason::UnknownKind);
        assert_eq!(reason(&ready, "things.dead.example.com"), Reason::UpstreamUnavailable);
        assert_eq!(reason(&starting, "things"), Reason::UpstreamUnavailable);
    }

    #[test]
    fn a_changed_scope_rules_a_resource_out() {
        let pods = (*catalog().served[0].resource).clone();
        let rescoped = Resource { namespaced: false, ..pods.clone() };
        assert!(!catalog().rules_out(&pods));
        assert!(catalog().rules_out(&rescoped) && catalog().has_replaced(&rescoped));
        assert!(!Catalog { provisional: true, ..catalog() }.rules_out(&rescoped));
    }
}
