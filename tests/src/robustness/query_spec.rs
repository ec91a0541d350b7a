//! The queries that subscribers make, and what each should yield. It shares no code with the
//! gateway, so that the two can disagree.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};
use watchgate_proto::v1 as pb;

use super::trace::{Object, Objects};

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
    pub namespace: Option<&'static str>,
    pub name: Option<&'static str>,
    /// The value of the label `color`.
    pub color: Option<&'static str>,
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
        pb::Query {
            namespace: self.namespace.unwrap_or("*").into(),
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

    /// The same for Track, which needs a name, a selector or a filter.
    pub fn reference(&self, kind: &pb::Query) -> pb::Query {
        let mut query = self.query(kind);
        if [&query.name, &query.label_selector, &query.filter].iter().all(|part| part.is_empty()) {
            query.label_selector = "!no-such-label".into();
        }
        query
    }

    /// The object as this query should deliver it, if it matches.
    pub fn select(&self, body: &Value) -> Option<Object> {
        let metadata = &body["metadata"];
        let is = |wanted: Option<&str>, field: &Value| wanted.is_none_or(|text| field == text);
        let uid = metadata["uid"].as_str().unwrap();
        let matches = is(self.namespace, &metadata["namespace"])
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
        write!(f, "{}/{}", self.namespace.unwrap_or("*"), self.name.unwrap_or("*"))?;
        self.color.iter().try_for_each(|color| write!(f, " color={color}"))?;
        self.larger_than.iter().try_for_each(|size| write!(f, " size>{size}"))?;
        self.shard.iter().try_for_each(|(index, count)| write!(f, " shard {index}/{count}"))?;
        write!(f, " ({:?})", self.projection)
    }
}
