"""Restarts a Deployment when a ConfigMap or Secret that it refers to changes.

It stamps a hash of them on the Pod template. Run it with WATCHGATE_SERVER and a kubeconfig.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import kubernetes

import watchgate

# Business logic.

SOURCE_KINDS = {
    **dict.fromkeys(["configMap", "configMapRef", "configMapKeyRef"], "ConfigMap"),
    **dict.fromkeys(["secret", "secretRef", "secretKeyRef"], "Secret"),
}


def sources(value: Any) -> Iterator[tuple[str, str]]:
    """Looks through volumes, `env` and `envFrom`, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from sources(item)
    elif isinstance(value, dict):
        for key, child in value.items():
            is_source = key in SOURCE_KINDS and isinstance(child, dict)
            if is_source and (name := child.get("name") or child.get("secretName")):
                yield SOURCE_KINDS[key], name
            yield from sources(child)


def reconcile(deployment: watchgate.Object, reads: watchgate.Reads) -> None:
    metadata, template = deployment["metadata"], deployment["spec"]["template"]
    contents = []
    for kind, name in sorted(set(sources(template["spec"]))):
        source = reads.get(api_version="v1", kind=kind, name=name) or {}
        contents.append([source.get("data"), source.get("binaryData")])
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
    if contents and template["metadata"].get("annotations", {}).get("config-hash") != digest:
        patch = {"spec": {"template": {"metadata": {"annotations": {"config-hash": digest}}}}}
        apps.patch_namespaced_deployment(metadata["name"], metadata["namespace"], patch)


# Wiring.

kubernetes.config.load_config()
apps = kubernetes.client.AppsV1Api()
with watchgate.Client() as gateway:
    gateway.run_controller("deployments.apps", reconcile)
