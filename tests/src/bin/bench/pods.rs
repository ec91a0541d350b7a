//! Synthetic Pods of about 5 KB as the apiserver serves them.

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use watchgate_tests::Api;

pub const PATH: &str = "/api/v1/namespaces/default/pods";

pub fn name(number: usize) -> String {
    format!("web-{number:06}")
}

pub fn pod(number: usize) -> Value {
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
        "metadata": { "name": name(number), "labels": { "app": "web", "instance": name(number) } },
        "spec": { "nodeName": name(number), "containers": [container("web"), container("proxy")] },
    })
}

pub async fn create(api: &Api, count: usize) {
    stream::iter(0..count)
        .for_each_concurrent(16, async |n| drop(api.create(PATH, pod(n)).await))
        .await;
}
