//! Turns kubectl's ways of naming objects into queries.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum, builder::NonEmptyStringValueParser};
use watchgate_client::{Client, Error, Query, Reason, View};
use watchgate_proto::v1 as pb;
use watchgate_server::jsonpath;

use crate::kubeconfig::Cluster;

#[derive(Args)]
pub struct Targets {
    /// KIND[,KIND...] [NAME...], or KIND/NAME...; except in wait, a KIND may be a category such as all
    #[arg(required = true, value_name = "TARGET")]
    words: Vec<String>,

    /// The namespace, or several such as shop,web [default: the context's, or "default"]
    #[arg(short, long)]
    namespace: Vec<String>,

    /// The namespaces that have these labels, such as team=shop
    #[arg(long, conflicts_with = "namespace", value_name = "SELECTOR")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    namespace_selector: Option<String>,

    /// All namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// A label selector, such as app=web
    #[arg(short = 'l', long, default_value = "", hide_default_value = true)]
    selector: String,

    /// A field selector, such as status.phase=Running
    #[arg(long, default_value = "", hide_default_value = true, value_name = "SELECTOR")]
    field_selector: String,
    /// Only objects that have an ownerReference to this UID
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), value_name = "UID")]
    owner_uid: Option<String>,
    /// A CEL expression, such as 'object.spec.replicas > 3'
    #[arg(long, default_value = "", hide_default_value = true, value_name = "CEL")]
    filter: String,
    /// Only these paths, and only changes to them, such as status.phase,spec.nodeName
    #[arg(long, value_name = "PATHS")]
    fields: Vec<String>,
    /// Only this part of each object, and only changes to it
    #[arg(long, default_value = "full", ignore_case = true)]
    view: ViewFlag,
    /// Only one part of the objects: 0/3, 1/3 and 2/3 together are all
    #[arg(long, value_parser = shard, value_name = "INDEX/COUNT")]
    shard: Option<(u32, u32)>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ViewFlag {
    Full,
    #[value(alias = "no_managed_fields")]
    NoManagedFields,
    Metadata,
}

impl Targets {
    /// At least one query.
    pub fn queries(&self, cluster: &Cluster) -> Result<Vec<Query>> {
        let namespace = self.namespace(cluster)?;
        let view = match self.view {
            ViewFlag::Full => View::Full,
            ViewFlag::NoManagedFields => View::NoManagedFields,
            ViewFlag::Metadata => View::Metadata,
        };
        let words = joined_at_commas(&self.words);
        let queries = kinds_and_names(&words)?.into_iter().map(|(kind, name)| {
            let query = Query::resource(kind)
                .namespace(&namespace)
                .namespace_selector(self.namespace_selector.as_deref().unwrap_or_default())
                .name(name)
                .owner_uid(self.owner_uid.as_deref().unwrap_or_default())
                .label_selector(&self.selector)
                .field_selector(&self.field_selector)
                .filter(&self.filter)
                .view(view)
                .fields(self.fields.iter().flat_map(|list| paths(list)));
            match self.shard {
                Some((index, count)) => query.shard(index, count),
                None => query,
            }
        });
        Ok(queries.collect())
    }

    /// The queries' namespace, as the API carries it.
    fn namespace(&self, cluster: &Cluster) -> Result<String> {
        let lists = self.namespace.iter().flat_map(|list| list.split(','));
        let names: Vec<_> = lists.map(str::trim).filter(|name| !name.is_empty()).collect();
        Ok(if self.namespace_selector.is_some() {
            String::new()
        } else if self.all_namespaces || names == ["*"] {
            "*".into()
        } else if self.namespace.iter().all(String::is_empty) {
            cluster.default_namespace()?
        } else {
            Query::new().namespaces(names)?.as_proto().namespace.clone()
        })
    }
}

/// Replaces each query for a category, such as `all`, by one for each of its kinds.
pub async fn expand_categories(client: &Client, queries: &[Query]) -> Result<Vec<Query>, Error> {
    let (mut categories, mut expanded) = (HashMap::new(), Vec::new());
    for query in queries.iter().map(Query::as_proto) {
        if !categories.contains_key(&query.resource) {
            categories.insert(&query.resource, kinds_of(client, &query.resource).await?);
        }
        let of_kind =
            |kind: &String| Query::from(pb::Query { resource: kind.clone(), ..query.clone() });
        expanded.extend(categories[&query.resource].iter().map(of_kind));
    }
    let mut seen = HashSet::new();
    expanded.retain(|query| seen.insert(query.clone()));
    Ok(expanded)
}

/// The members of a category, and for any other name just that.
async fn kinds_of(client: &Client, name: &str) -> Result<Vec<String>, Error> {
    let members = match client.category(name).await {
        Err(error) if error.reason() != Reason::Other => return Err(error),
        Err(_) if name == "all" => {
            let message = "the gateway is too old to know categories such as all; name the kinds";
            return Err(Error::new(Reason::Other, message));
        }
        members => members.unwrap_or_default(),
    };
    Ok(if members.is_empty() { vec![name.into()] } else { members })
}

fn shard(text: &str) -> Result<(u32, u32), &'static str> {
    let parsed = text
        .split_once('/')
        .and_then(|(index, count)| Some((index.trim().parse().ok()?, count.trim().parse().ok()?)));
    parsed
        .filter(|(index, count)| index < count)
        .ok_or("expected INDEX/COUNT, such as 0/3, where INDEX counts from 0")
}

fn paths(list: &str) -> impl Iterator<Item = &str> {
    jsonpath::split(list, ',').into_iter().map(str::trim).filter(|path| !path.is_empty())
}

/// Completes only if a request fails, or any of its targets is rejected.
pub async fn first_rejection<T>(
    request: impl Future<Output = Result<Vec<(T, Error)>, Error>>,
) -> anyhow::Error {
    match request.await.map(|rejected| rejected.into_iter().next()) {
        Ok(None) => std::future::pending().await,
        Ok(Some((_, error))) | Err(error) => error.into(),
    }
}

/// A shell splits `pods, deploy` in two.
fn joined_at_commas(words: &[String]) -> Vec<String> {
    let mut joined: Vec<String> = Vec::new();
    for word in words {
        match &mut joined[..] {
            [kinds] if kinds.ends_with(',') || word.starts_with(',') => kinds.push_str(word),
            _ => joined.push(word.clone()),
        }
    }
    joined
}

/// Whether a query's objects can be in different namespaces.
pub fn spans_namespaces(query: &Query) -> bool {
    let namespace = query.as_proto().namespace.as_str();
    matches!(namespace, "" | "*") || namespace.contains(',')
}

/// Where a query looks, for a message.
pub fn place(query: &Query) -> String {
    let selector = &query.as_proto().namespace_selector;
    match query.as_proto().namespace.as_str() {
        _ if !selector.is_empty() => format!("in the namespaces that match {selector}"),
        "" | "*" => "in any namespace".into(),
        list if list.contains(',') => format!("in the namespaces {list}"),
        namespace => format!("in the namespace {namespace}"),
    }
}

/// An empty name stands for all objects of the kind.
fn kinds_and_names(words: &[String]) -> Result<Vec<(&str, &str)>> {
    let mut pairs = Vec::new();
    if words.iter().any(|word| word.contains('/')) {
        for word in words {
            match word.split_once('/') {
                Some((kind, name)) if !kind.is_empty() && !name.is_empty() => {
                    pairs.push((kind, name))
                }
                _ => bail!("{word:?} is not KIND/NAME; write every target that way, or none"),
            }
        }
    } else if let Some((kinds, names)) = words.split_first() {
        if names.iter().any(String::is_empty) {
            bail!("a name is empty");
        }
        for kind in kinds.split(',').map(str::trim).filter(|kind| !kind.is_empty()) {
            pairs.extend(names.iter().map(|name| (kind, name.as_str())));
            pairs.extend(names.is_empty().then_some((kind, "")));
        }
    }
    if pairs.is_empty() {
        bail!("name a kind, such as pods");
    }
    let mut seen = HashSet::new();
    pairs.retain(|pair| seen.insert(*pair));
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<String> {
        let words: Vec<String> = line.split(' ').map(Into::into).collect();
        let pairs =
            kinds_and_names(&words)?.into_iter().map(|(kind, name)| format!("{kind}/{name}"));
        Ok(pairs.collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_list_of_paths_splits_only_between_them() {
        assert_eq!(Vec::from_iter(paths(r"a.b, c['x,y'],d\,e,")), ["a.b", "c['x,y']", r"d\,e"]);
    }

    #[test]
    fn kubectl_s_forms_work() {
        assert_eq!(parse("po,cm,po,").unwrap(), "po/ cm/");
        assert_eq!(parse("po,cm a b").unwrap(), "po/a po/b cm/a cm/b");
        assert_eq!(parse("po/a clusterrole/system:view").unwrap(), "po/a clusterrole/system:view");
        for bad in ["po po/a", "po/", ",", "po "] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
