//! Makes random writes, and learns from the apiserver's own watch what each one did.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use futures::{AsyncBufReadExt, StreamExt, stream::BoxStream};
use http::Request;
use serde_json::{Value, json};

use super::{
    model::{Change, Model},
    trace::{key_of, shorten},
};
use crate::{Api, Kind, eventually, soon, waiting::now};

pub const NAMESPACES: [&str; 3] = [STEADY_NAMESPACE, LEAVING_NAMESPACE, JOINING_NAMESPACE];
/// The steady namespace always has this label. The others gain and lose it at random, and at the
/// end of a round only the joining one has it.
pub const NAMESPACE_LABEL: &str = "selected";
pub const STEADY_NAMESPACE: &str = "one";
const LEAVING_NAMESPACE: &str = "two";
pub const JOINING_NAMESPACE: &str = "three";
/// An object has one of these owners, or none.
pub const OWNER_UIDS: [&str; 2] = ["uid-of-ann", "uid-of-bob"];
pub const COLORS: [&str; 2] = ["red", "blue"];
/// Few, so that objects are often changed again, and deleted and recreated.
pub const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// It must be the kind's only writer.
pub struct Writer {
    api: Api,
    kind: Kind,
    rng: Rng,
    objects: BTreeMap<String, Value>,
    direct_watch: BoxStream<'static, Value>,
    model: Model,
}

impl Writer {
    pub async fn start(api: &Api, kind: &Kind, rng: Rng) -> Self {
        let objects = list(api, kind).await;
        let model = Model { first: objects.values().cloned().collect(), ..Model::default() };
        let direct_watch = direct_watch(api, kind, objects.len()).await;
        for namespace in NAMESPACES {
            label(api, namespace, namespace != JOINING_NAMESPACE).await;
        }
        Self { api: api.clone(), kind: kind.clone(), rng, objects, direct_watch, model }
    }

    pub async fn write(&mut self) {
        let rng = &mut self.rng;
        if rng.u8(..12) == 0 {
            let namespace = rng.choice([LEAVING_NAMESPACE, JOINING_NAMESPACE]).unwrap();
            label(&self.api, namespace, rng.bool()).await;
        }
        let key = format!("{}/{}", rng.choice(NAMESPACES).unwrap(), rng.choice(NAMES).unwrap());
        let (at, color, size, note) = (now(), rng.choice(COLORS), rng.u8(..10), rng.u32(..));
        let patch = match rng.u8(..24) {
            _ if !self.objects.contains_key(&key) => {
                let (labels, spec) = (json!({ "color": color }), json!({ "size": size }));
                self.kind.create_with(&key, labels, spec).await;
                return self.record(at).await;
            }
            0..3 => {
                self.kind.delete(&key).await;
                return self.record(at).await;
            }
            3..5 => json!({ "spec": { "note": note, "filler": "x".repeat(rng.usize(..100_000)) } }),
            5..8 => json!({ "spec": { "note": note, "filler": null } }),
            8..14 => json!({ "spec": { "note": note, "size": size } }),
            14..19 => {
                let owner = |uid| json!([{ "apiVersion": "v1", "kind": "Pod", "name": "owner", "uid": uid }]);
                let owners = OWNER_UIDS.get(rng.usize(..=OWNER_UIDS.len())).map(owner);
                json!({ "metadata": { "ownerReferences": owners }, "spec": { "note": note } })
            }
            _ => json!({ "metadata": { "labels": { "color": color, "note": note.to_string() } } }),
        };
        self.kind.patch(&key, patch).await;
        self.record(at).await;
    }

    /// Goes on after the apiserver was down since `at`, and takes note of what a restore undid.
    pub async fn reconnect(&mut self, at: Duration, restored: bool) {
        let listed = list(&self.api, &self.kind).await;
        let old = std::mem::replace(&mut self.objects, listed);
        let uid = |body: &Value| body["metadata"]["uid"].clone();
        let gone =
            old.iter().filter(|(key, body)| self.objects.get(*key).map(uid) != Some(uid(body)));
        let changed = self.objects.iter().filter(|(key, body)| old.get(*key) != Some(body));
        let change = |deleted, body: &Value| Change { at, deleted, body: body.clone() };
        self.model.changes.extend(gone.map(|(_, body)| change(true, body)));
        self.model.changes.extend(changed.map(|(_, body)| change(false, body)));
        self.model.restored |= restored;
        self.direct_watch = direct_watch(&self.api, &self.kind, self.objects.len()).await;
    }

    pub async fn finish(self) -> Model {
        for namespace in NAMESPACES {
            label(&self.api, namespace, namespace != LEAVING_NAMESPACE).await;
        }
        let listed = list(&self.api, &self.kind).await;
        assert_eq!(listed, self.objects, "the apiserver's list and watch disagree");
        Model { last: listed.into_values().collect(), ..self.model }
    }

    async fn record(&mut self, at: Duration) {
        let mut event =
            soon(self.direct_watch.next()).await.expect("the apiserver ended its watch");
        assert_ne!(event["type"], "ERROR", "{event}");
        let (deleted, mut body) = (event["type"] == "DELETED", event["object"].take());
        shorten(&mut body);
        match deleted {
            true => self.objects.remove(&key_of(&body)),
            false => self.objects.insert(key_of(&body), body.clone()),
        };
        self.model.changes.push(Change { at, deleted, body });
    }
}

async fn label(api: &Api, namespace: &str, is_selected: bool) {
    let patch =
        json!({ "metadata": { "labels": { NAMESPACE_LABEL: is_selected.then_some("yes") } } });
    api.patch(&format!("/api/v1/namespaces/{namespace}"), patch).await;
}

async fn list(api: &Api, kind: &Kind) -> BTreeMap<String, Value> {
    let mut answer = (0, Value::Null);
    eventually(async || {
        answer = api.request("GET", &kind.all(), None).await;
        answer.0 == 200
    })
    .await;
    let mut items: Vec<Value> = serde_json::from_value(answer.1["items"].take()).unwrap();
    items.iter_mut().for_each(shorten);
    items.into_iter().map(|body| (key_of(&body), body)).collect()
}

/// A watch that has passed the objects that exist. A cold apiserver refuses the first attempts.
async fn direct_watch(api: &Api, kind: &Kind, existing: usize) -> BoxStream<'static, Value> {
    let (path, mut body) = (format!("{}?watch=true&resourceVersion=0", kind.all()), None);
    eventually(async || {
        body = api.0.request_stream(Request::get(&path).body(Vec::new()).unwrap()).await.ok();
        body.is_some()
    })
    .await;
    let events = body.unwrap().lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap());
    events.skip(existing).boxed()
}
