"""The official client and kopf, through --kube-listen and with no code of the SDK."""

import json

import kubernetes
import pytest
from support import eventually, pki, write_kubeconfig

OPERATOR = """
import kopf

@kopf.on.create("configmaps")
def created(name, **_):
    print("created", name)

@kopf.on.update("configmaps", field="data")
def updated(name, new, **_):
    print("updated", name, new["value"])
"""


@pytest.fixture
def front(start_gateway):
    keys = ["--tls-cert", pki("tls.crt"), "--tls-key", pki("tls.key")]
    return start_gateway("--kube-listen", "127.0.0.1:0", *keys)


@pytest.fixture
def kubeconfig(front, tmp_path):
    (address,) = [line["address"] for line in logged(front, "kube listening")]
    return str(write_kubeconfig(tmp_path / "kubeconfig", server=f"https://{address}"))


def logged(gateway, message):
    lines = map(json.loads, gateway.log.read_text().split("\n")[:-1])
    return [line for line in lines if line["message"] == message]


def hits(gateway):
    return {(line["verb"], line["resource"]) for line in logged(gateway, "answered from the cache")}


def test_the_official_client_writes_lists_and_watches(api, front, kubeconfig):
    core = kubernetes.client.CoreV1Api(kubernetes.config.new_client_from_config(kubeconfig))
    core.create_namespaced_config_map(api.namespace, {"metadata": {"name": "a"}})
    listed = core.list_namespaced_config_map(api.namespace)
    assert [item.metadata.name for item in listed.items] == ["a"]

    api.update("a", "2")
    core.delete_namespaced_config_map("a", api.namespace)
    events = kubernetes.watch.Watch().stream(
        core.list_namespaced_config_map,
        api.namespace,
        resource_version=listed.metadata.resource_version,
    )
    seen = [(event["type"], event["object"].data) for event in (next(events), next(events))]
    events.close()
    assert seen == [("MODIFIED", {"value": "2"}), ("DELETED", {"value": "2"})]
    assert hits(front) == {("list", "configmaps"), ("watch", "configmaps")}


def test_a_kopf_operator_runs(api, front, kubeconfig, python, tmp_path):
    (tmp_path / "handlers.py").write_text(OPERATOR)
    api.create("a")
    flags = ["--standalone", "--quiet", "--namespace", api.namespace]
    operator = python("-m", "kopf", "run", *flags, "handlers.py", KUBECONFIG=kubeconfig)
    assert operator.stdout.readline() == "created a\n"
    # A change before kopf has recorded the creation would count as part of that.
    eventually(lambda: "annotations" in api.call("GET", api.path("configmaps/a"))["metadata"])
    api.update("a", "2")
    assert operator.stdout.readline() == "updated a 2\n"
    assert {("list", "configmaps"), ("watch", "configmaps")} <= hits(front)
