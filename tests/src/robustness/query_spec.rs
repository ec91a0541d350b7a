//! The queries that subscribers make, and what each should yield. It shares no code with the
//! gateway, so that the two can disagree.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};
use watchgate_proto::v1 as pb;

use super::{
    Informer, Scope,
    trace::{Object, Objects},
    writer::{JOINING_NAMESPACE, NAMESPACE_LABEL, NAMESPACES, STEADY_NAMESPACE},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum Projection {
    #[default]
    Whole,
    NoManagedFields,
    Metadata,
    /// Only the field `spec.size`.
    Size,
}

/// The default is every object, whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct QuerySpec {
    /// One, or several with commas between.
    pub namespace: Option<&'static str>,
    /// Whether it has a `namespace_selector` for the label that the writer moves.
    pub selects_namespaces: bool,
    pub name: Option<&'static str>,
    /// The value of the label `color`.
    pub color: Option<&'static str>,
    pub owner_uid: Option<&'static str>,
    /// A filter on `spec.size`.
    pub larger_than: Option<u64>,
    /// The index and the count.
    pub shard: Option<(u32, u32)>,
    pub projection: Projection,
}

impl QuerySpec {
    /// Narrows a query that names only a kind.
    pub fn query(&self, kind: &pb::Query) -> pb::Query {
        let view = match self.projection {
            Projection::NoManagedFields => pb::View::NoManagedFields,
            Projection::Metadata => pb::View::Metadata,
            Projection::Whole | Projection::Size => pb::View::Unspecified,
        };
        let filter = self.larger_than.map(|size| format!("object.spec.size > {size}"));
        let (namespace, namespace_selector) = match self.selects_namespaces {
            true => ("", NAMESPACE_LABEL),
            false => (self.namespace.unwrap_or("*"), ""),
        };
        pb::Query {
            namespace: namespace.into(),
            namespace_selector: namespace_selector.into(),
            owner_uid: self.owner_uid.unwrap_or_default().into(),
            name: self.name.unwrap_or_default().into(),
            label_selector: self.color.map(|color| format!("color={color}")).unwrap_or_default(),
            filter: filter.unwrap_or_default(),
            shard: self.shard.map(|(index, count)| pb::Shard { index, count }),
            view: view.into(),
            fields: Vec::from_iter(
                (self.projection == Projection::Size).then(|| "spec.size".into()),
            ),
            ..kind.clone()
        }
    }

    /// The same for Track, which needs a name, a selector, a filter or an owner.
    pub fn reference(&self, kind: &pb::Query) -> pb::Query {
        let mut query = self.query(kind);
        let parts = [&query.name, &query.label_selector, &query.filter, &query.owner_uid];
        if parts.iter().all(|part| part.is_empty()) {
            query.label_selector = "!no-such-label".into();
        }
        query
    }

    /// The narrowest informers that can serve it, as a watch or as a reference.
    pub fn needs(&self, resource: &str, is_reference: bool) -> Vec<Informer> {
        let has_bodies = self.larger_than.is_some()
            || match self.projection {
                Projection::Whole => !is_reference,
                Projection::NoManagedFields | Projection::Size => true,
                Projection::Metadata => false,
            };
        let within = |namespace: &str| {
            let name = self.name.unwrap_or_default().into();
            let scope = Scope { resource: resource.into(), namespace: namespace.into(), name };
            Informer { scope, has_bodies }
        };
        if !self.selects_namespaces {
            return self.namespace.unwrap_or_default().split(',').map(within).collect();
        }
        let namespaces = Informer { scope: Scope::cluster("namespaces"), has_bodies: false };
        NAMESPACES.into_iter().map(within).chain([namespaces]).collect()
    }

    /// Whether it has several namespaces, which need not advance in step.
    pub fn is_merged(&self) -> bool {
        self.selects_namespaces || self.namespace.is_some_and(|list| list.contains(','))
    }

    /// The queries for its parts that arrive in the cluster's order. A namespace that comes and
    /// goes is none of them: nothing says when, among its objects' changes, it should.
    pub fn ordered_parts(&self) -> Vec<Self> {
        let within = |one| Self { namespace: Some(one), selects_namespaces: false, ..self.clone() };
        match self.namespace {
            _ if self.selects_namespaces => vec![within(STEADY_NAMESPACE)],
            Some(list) => list.split(',').map(within).collect(),
            None => vec![self.clone()],
        }
    }

    /// Whether its `namespace` allows the object with this key.
    pub fn spans(&self, key: &str) -> bool {
        let namespace = key.split('/').next();
        self.namespace.is_none_or(|list| list.split(',').any(|one| Some(one) == namespace))
    }

    /// Whether an object can leave with its namespace, and come back unchanged.
    pub fn may_return(&self, key: &str) -> bool {
        self.selects_namespaces && key.split('/').next() != Some(STEADY_NAMESPACE)
    }

    /// The object as this query should deliver it, if it matches. A namespace is selected if it is
    /// so at the end of a round.
    pub fn select(&self, body: &Value) -> Option<Object> {
        let metadata = &body["metadata"];
        let is = |wanted: Option<&str>, field: &Value| wanted.is_none_or(|text| field == text);
        let uid = metadata["uid"].as_str().unwrap();
        let namespace = metadata["namespace"].as_str().unwrap();
        let matches = self.spans(namespace)
            && (!self.selects_namespaces
                || [STEADY_NAMESPACE, JOINING_NAMESPACE].contains(&namespace))
            && is(self.owner_uid, &metadata["ownerReferences"][0]["uid"])
            && is(self.name, &metadata["name"])
            && is(self.color, &metadata["labels"]["color"])
            && self.larger_than.is_none_or(|size| body["spec"]["size"].as_u64() > Some(size))
            && self.shard.is_none_or(|(index, count)| shard_of(uid, count) == index);
        matches.then(|| Object::of(self.project(body)))
    }

    pub fn select_all(&self, bodies: &[Value]) -> Objects {
        let selected = bodies.iter().filter_map(|body| self.select(body));
        selected.map(|object| (object.key.clone(), object)).collect()
    }

    /// A narrowed stream is not told of a change to the resourceVersion alone.
    pub fn same(&self, a: &Object, b: &Object) -> bool {
        a.content == b.content && (self.projection != Projection::Whole || a.version == b.version)
    }

    pub fn all_same(&self, a: &Objects, b: &Objects) -> bool {
        a.len() == b.len() && a.values().zip(b.values()).all(|(a, b)| self.same(a, b))
    }

    fn project(&self, body: &Value) -> Value {
        let (metadata, mut projected) = (&body["metadata"], body.clone());
        match self.projection {
            Projection::Whole => {}
            Projection::NoManagedFields => {
                projected["metadata"].as_object_mut().unwrap().remove("managedFields");
            }
            Projection::Metadata => drop(projected.as_object_mut().unwrap().remove("spec")),
            Projection::Size => {
                let identity = ["namespace", "name", "uid", "resourceVersion"];
                projected["metadata"] =
                    identity.iter().map(|f| (*f, metadata[f].clone())).collect();
                projected["spec"] = json!({ "size": body["spec"]["size"] });
            }
        }
        projected
    }
}

fn shard_of(uid: &str, count: u32) -> u32 {
    let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = uid.bytes().fold(0xcbf2_9ce4_8422_2325, fnv);
    ((u128::from(hash) * u128::from(count)) >> 64) as u32
}

impl fmt::Display for QuerySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = if self.selects_namespaces { "(by label)" } else { "*" };
        write!(f, "{}/{}", self.namespace.unwrap_or(all), self.name.unwrap_or("*"))?;
        self.owner_uid.iter().try_for_each(|uid| write!(f, " owner={uid}"))?;
        self.color.iter().try_for_each(|color| write!(f, " color={color}"))?;
        self.larger_than.iter().try_for_each(|size| write!(f, " size>{size}"))?;
        self.shard.iter().try_for_each(|(index, count)| write!(f, " shard {index}/{count}"))?;
        write!(f, " ({:?})", self.projection)
    }
}
