"""Kubernetes' own API, as the chart serves it."""

import json

import pytest

from cluster import DEPLOY, CommandError, render, run, setting


def test_helm_installs_and_upgrades_through_it(release, namespace, tmp_path):
    host = f"watchgate.{release.namespace.name}.svc"
    assert f"https://{host}:6443" in release.notes
    server = ["--server", release.gateway.address("kube listening"), "--tls-server-name", host]
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(run(setting("BINARY"), "kubeconfig", *server, "--ca", release.ca))

    for replicas in [1, 3]:
        namespace.install({"replicas": replicas}, "--kubeconfig", kubeconfig)
        assert namespace.get("deployment", "watchgate")["spec"]["replicas"] == replicas
    listed = namespace.kubectl("get", "deploy", "--output=name", "--kubeconfig", kubeconfig)
    assert listed == "deployment.apps/watchgate\n"
    rows = json.loads(release.command("status", "--output=json"))["kubeRequests"]
    # Helm keeps its releases in Secrets, which this gateway may not read.
    assert {"", "METHOD", "GATEWAY_FORBIDDEN"} <= {row["reason"] for row in rows}


def test_its_port_is_in_the_service_and_the_policy():
    policy = {"enabled": True, "clients": [{"namespaceSelector": {}}]}
    values = {"kubeAPI": {"enabled": True}, "tls": {"secretName": "mine"}, "networkPolicy": policy}
    specs = {each["kind"]: each.get("spec") for each in render(values)}
    (container,) = specs["Deployment"]["template"]["spec"]["containers"]
    assert "--kube-listen=0.0.0.0:6443" in container["args"]
    assert {"name": "kube", "containerPort": 6443} in container["ports"]
    assert {port["targetPort"]: port["port"] for port in specs["Service"]["ports"]}["kube"] == 6443
    assert {"port": "kube"} in specs["NetworkPolicy"]["ingress"][0]["ports"]


@pytest.mark.parametrize("values", [{"tls": {"enabled": False}}, {"auth": {"mode": "none"}}])
def test_it_needs_tls_and_authentication(values):
    with pytest.raises(CommandError, match=r"kubeAPI\.enabled needs"):
        render({"kubeAPI": {"enabled": True}, **values})


def test_the_patch_points_a_deployment_at_it(namespace):
    namespace.kubectl("apply", "--filename", DEPLOY / "sidecar.yaml")
    patch = DEPLOY / "through-watchgate.yaml"
    namespace.kubectl("patch", "deployment", "controller", "--patch-file", patch)
    pod = namespace.get("deployment", "controller")["spec"]["template"]["spec"]
    namespace.admit(pod)
    (container,) = pod["containers"]
    assert {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"} in container["env"]
