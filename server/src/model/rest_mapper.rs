//! Maps a caller's name for a kind to one of the resources that discovery reported.

use std::sync::Arc;

use indexmap::IndexSet;
use smol_str::SmolStr;

use super::{Resource, ResourceRef};
use crate::error::{Error, Quoted, Reason};

/// What the cluster served at one time.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct RestMapper {
    /// In discovery's order, which settles ambiguous names and puts preferred versions first.
    pub served: Vec<ApiResource>,
    /// The groups and versions whose aggregated server does not answer.
    pub unreachable: Vec<(SmolStr, SmolStr)>,
    /// The apiserver was not ready, so what is missing here may exist all the same.
    pub provisional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ApiResource {
    pub resource: Arc<Resource>,
    pub singular: SmolStr,
    pub short_names: Vec<SmolStr>,
    pub categories: Vec<SmolStr>,
    pub watchable: bool,
    /// Served by an aggregated server, as opposed to the apiserver or a CRD.
    pub aggregated: bool,
}

/// One interpretation of a [`ResourceRef`]. What is `None` matches anything.
#[derive(Clone, Copy)]
struct Pattern<'a> {
    name: &'a str,
    version: Option<&'a str>,
    group: Option<&'a str>,
}

impl RestMapper {
    /// Fails with `UNKNOWN_KIND` only when the kind is certainly not served.
    pub fn resolve(&self, reference: &ResourceRef) -> Result<Arc<Resource>, Error> {
        let served = self.find(reference).ok_or_else(|| self.explain_missing(reference))?;
        if !served.watchable {
            let message = format!("the cluster cannot list and watch {}", served.resource);
            return Err(Error::new(Reason::UnknownKind, message));
        }
        Ok(served.resource.clone())
    }

    /// Keeps the kinds of a server that has stopped answering, so that they do not look gone.
    pub fn retain_unreachable(mut self, earlier: &Self) -> Self {
        let is_lost = |ApiResource { resource, .. }: &&ApiResource| {
            self.unreachable.contains(&(resource.group.clone(), resource.version.clone()))
                && !self.served.iter().any(|served| served.resource == *resource)
        };
        let lost: Vec<_> = earlier.served.iter().filter(is_lost).cloned().collect();
        self.served.extend(lost);
        self
    }

    /// Whether this proves that the resource, with this kind and scope, is not served.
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

    pub fn find(&self, reference: &ResourceRef) -> Option<&ApiResource> {
        let mut patterns = patterns(reference).into_iter();
        if let ResourceRef::Manifest { .. } = reference {
            let pattern = patterns.next()?;
            return self.served.iter().find(|ApiResource { resource, .. }| {
                pattern.matches(&resource.group, &resource.version, false)
                    && resource.kind.eq_ignore_ascii_case(pattern.name)
            });
        }
        // A whole group name beats a prefix of one, and a full name beats a short one.
        patterns.find_map(|pattern| {
            [false, true].into_iter().find_map(|by_prefix| {
                let mut in_group = self.served.iter().filter(|ApiResource { resource, .. }| {
                    pattern.matches(&resource.group, &resource.version, by_prefix)
                });
                let by_full_name = in_group.clone().find(|served| {
                    served.full_names().iter().any(|name| name.eq_ignore_ascii_case(pattern.name))
                });
                by_full_name
                    .or_else(|| in_group.find(|s| s.short_names.iter().any(|n| n == pattern.name)))
            })
        })
    }

    /// The watchable resources of a category, each named once and without a version.
    pub fn category(&self, name: &str) -> Vec<String> {
        let is_member =
            |served: &&ApiResource| served.watchable && served.categories.iter().any(|c| c == name);
        let members = self.served.iter().filter(is_member).map(|it| it.resource.qualified_plural());
        Vec::from_iter(IndexSet::<_>::from_iter(members))
    }

    fn explain_missing(&self, reference: &ResourceRef) -> Error {
        if let ResourceRef::Kubectl(name) = reference
            && let Some(member) = self.category(name).first()
        {
            let message =
                format!("{} is a category; name one kind, such as {member}", Quoted(name));
            return Error::new(Reason::UnknownKind, message);
        }
        let patterns = patterns(reference);
        let by_prefix = matches!(reference, ResourceRef::Kubectl(_));
        let dead_group = self.unreachable.iter().find(|(group, version)| {
            let named = |r: &Pattern<'_>| r.group.is_some_and(|group| !group.is_empty());
            patterns.iter().any(|r| named(r) && r.matches(group, version, by_prefix))
        });
        if let Some((group, version)) = dead_group {
            let message = format!("the API server behind {group}/{version} does not answer");
            return Error::new(Reason::UpstreamUnavailable, message);
        }
        if self.provisional {
            let message = format!("the apiserver is not ready, and does not serve {reference} yet");
            return Error::new(Reason::UpstreamUnavailable, message);
        }
        let nearest = patterns.first().map(|r| self.nearest(r.name, reference)).unwrap_or_default();
        let hint = match nearest.as_slice() {
            [] => "see `kubectl api-resources`".to_owned(),
            names => format!("did you mean {}?", names.join(" or ")),
        };
        Error::new(Reason::UnknownKind, format!("the cluster serves no {reference}; {hint}"))
    }

    /// The closest few watchable kinds, named in the form that the caller used.
    fn nearest(&self, name: &str, reference: &ResourceRef) -> Vec<String> {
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
            .map(|(_, resource)| match reference {
                ResourceRef::Manifest { .. } => {
                    format!("{} {}", resource.api_version(), resource.kind)
                }
                ResourceRef::Kubectl(_) => resource.qualified_plural(),
            })
            .collect();
        names.dedup();
        names.truncate(3);
        names
    }
}

impl ApiResource {
    fn full_names(&self) -> [&SmolStr; 3] {
        [&self.resource.plural, &self.singular, &self.resource.kind]
    }
}

impl Pattern<'_> {
    fn matches(&self, group: &str, version: &str, by_prefix: bool) -> bool {
        self.version.is_none_or(|wanted| wanted == version)
            && self.group.is_none_or(|wanted| {
                let compared = if by_prefix { group.get(..wanted.len()) } else { Some(group) };
                compared.is_some_and(|group| group.eq_ignore_ascii_case(wanted))
            })
    }
}

/// The interpretations of a name, in the order that kubectl tries them.
fn patterns(reference: &ResourceRef) -> Vec<Pattern<'_>> {
    match reference {
        ResourceRef::Manifest { api_version, kind } => {
            let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
            vec![Pattern { name: kind, version: Some(version), group: Some(group) }]
        }
        ResourceRef::Kubectl(text) => {
            let Some((name, suffix)) = text.split_once('.') else {
                return vec![Pattern { name: text, version: None, group: None }];
            };
            let pattern = |version, group| Pattern { name, version, group: Some(group) };
            let versioned = suffix.split_once('.').map(|(v, group)| pattern(Some(v), group));
            versioned.into_iter().chain([pattern(None, suffix)]).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapper() -> RestMapper {
        let served = [
            ("", "v1", "Pod", "pods", "po"),
            ("apps", "v1", "Deployment", "deployments", "deploy"),
            ("example.com", "v2", "Po", "poes", "deploy"),
            ("example.com", "v1", "Po", "poes", "deploy"),
        ];
        let served = served.map(|(group, version, kind, plural, short)| ApiResource {
            resource: Arc::new(Resource {
                group: group.into(),
                version: version.into(),
                kind: kind.into(),
                plural: plural.into(),
                namespaced: true,
            }),
            singular: kind.to_lowercase().into(),
            short_names: vec![short.into()],
            categories: vec!["all".into()],
            watchable: true,
            aggregated: false,
        });
        let unreachable = vec![("dead.example.com".into(), "v1".into())];
        RestMapper { served: served.into(), unreachable, provisional: false }
    }

    fn resolve(mapper: &RestMapper, text: &str) -> Result<String, Error> {
        mapper.resolve(&ResourceRef::Kubectl(text.into())).map(|resource| resource.to_string())
    }

    #[test]
    fn a_bare_name_outlasts_its_server_s_silence_but_not_its_removal() {
        let name = ResourceRef::Kubectl("poes".into());
        let unreachable = vec![("example.com".into(), "v1".into())];
        let silent =
            RestMapper { unreachable, ..RestMapper::default() }.retain_unreachable(&mapper());
        assert_eq!(silent.resolve(&name).unwrap().version, "v1");
        assert_eq!(
            RestMapper::default().retain_unreachable(&silent).resolve(&name).unwrap_err().reason,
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
            assert_eq!(resolve(&mapper(), text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_category_has_each_resource_once_and_is_no_kind() {
        assert_eq!(mapper().category("all"), ["pods", "deployments.apps", "poes.example.com"]);
        assert!(resolve(&mapper(), "all").unwrap_err().message.contains("is a category"));
    }

    #[test]
    fn a_kind_is_unknown_only_when_discovery_proves_it() {
        let reason = |mapper, text| resolve(mapper, text).unwrap_err().reason;
        let (ready, starting) = (mapper(), RestMapper { provisional: true, ..mapper() });
        assert_eq!(reason(&ready, "things"), Reason::UnknownKind);
        assert_eq!(reason(&ready, "things.dead.example.com"), Reason::UpstreamUnavailable);
        assert_eq!(reason(&starting, "things"), Reason::UpstreamUnavailable);
    }

    #[test]
    fn a_changed_scope_rules_a_resource_out() {
        let pods = (*mapper().served[0].resource).clone();
        let rescoped = Resource { namespaced: false, ..pods.clone() };
        assert!(!mapper().rules_out(&pods));
        assert!(mapper().rules_out(&rescoped) && mapper().has_replaced(&rescoped));
        assert!(!RestMapper { provisional: true, ..mapper() }.rules_out(&rescoped));
    }
}
