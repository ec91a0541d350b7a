//! Synthetic Pods of about 5 KB as the apiserver serves them.

use std::ops::Range;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, header};
use serde_json::{Value, json};
use watchgate_proto::v1 as pb;

use super::{Endpoint, wire};

pub const PATH: &str = "/api/v1/namespaces/default/pods";
/// No Pod ever has this number, or a higher one.
pub const ABSENT: usize = 900_000;

pub fn name(number: usize) -> String {
    format!("web-{number:06}")
}

pub fn path(number: usize) -> String {
    format!("{PATH}/{}", name(number))
}

/// All of them.
pub fn query() -> pb::Query {
    let (api_version, kind, namespace) = ("v1".into(), "Pod".into(), "default".into());
    pb::Query { api_version, kind, namespace, ..Default::default() }
}

fn pod(number: usize) -> Value {
    let variable =
        |n| json!({ "name": format!("SETTING_{n}"), "value": format!("value-{n}-of-{number:06}") });
    let container = |name: &str| {
        json!({
            "name": name,
            "image": format!("example.com/shop/{name}:1.42.7"),
            "env": (0..8).map(variable).collect::<Vec<_>>(),
            "ports": [{ "name": name, "containerPort": 8080 }],
            "resources": { "requests": { "cpu": "100m", "memory": "128Mi" }, "limits": { "memory": "512Mi" } },
            "readinessProbe": { "httpGet": { "path": "/ready", "port": 8080 } },
        })
    };
    json!({
        "metadata": {
            "name": name(number),
            "labels": { "app": "web", "instance": name(number) },
            "annotations": { "stamp": "00000000" },
        },
        "spec": { "nodeName": name(number), "containers": [container("web"), container("proxy")] },
    })
}

/// Returns once the apiserver's cache has them.
pub async fn create(apiserver: &Endpoint, numbers: Range<usize>) -> Result<()> {
    let connection = apiserver.connect().await?;
    let create = async |number| {
        let request = connection.protobuf(Method::POST, PATH);
        let request = request.header(header::CONTENT_TYPE, "application/json");
        wire::version_of(connection.fetch(request, pod(number).to_string().into()).await?)
    };
    let versions = stream::iter(numbers).map(create).buffer_unordered(16);
    let versions: Vec<u64> = versions.try_collect().await.context("creating Pods")?;
    let newest = versions.into_iter().max().unwrap_or_default();
    apiserver.get(&format!("{}?resourceVersion={newest}", path(0))).await.map(drop)
}

/// The first Pod as the apiserver serves it.
pub async fn sample(apiserver: &Endpoint) -> Result<String> {
    Ok(str::from_utf8(&apiserver.get(&path(0)).await?)?.trim_end().into())
}
