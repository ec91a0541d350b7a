"""Installs into a real apiserver, and runs what was installed."""

import base64
import copy
import stat

import pytest
import watchgate

from cluster import DEPLOY, TIMEOUT, CommandError, eventually, pki
from pod import Pod


def error_reason(call, *arguments, **options):
    with pytest.raises(watchgate.Error) as caught:
        call(*arguments, **options)
    return caught.value.reason


def test_the_pod_passes_the_restricted_level(release):
    release.namespace.admit(release.pod.spec)
    loose = copy.deepcopy(release.pod.spec)
    del loose["containers"][0]["securityContext"]
    with pytest.raises(CommandError, match='violates PodSecurity "restricted'):
        release.namespace.admit(loose)


def test_it_serves_an_authenticated_watch(release):
    assert release.gateway.passes("livenessProbe")
    with release.client() as client:
        watch = client.watch("configmaps", namespace=release.namespace.name, name="settings")
        release.events(watch, "SYNCED")
        release.namespace.create("ConfigMap", "settings", data={"value": "blue"})
        assert watch.next(TIMEOUT).object["data"] == {"value": "blue"}


def test_both_the_gateway_and_the_caller_need_the_right(release):
    with release.client() as client, release.client("no-such-token") as anonymous:
        assert error_reason(client.watch("secrets").next, TIMEOUT) == "GATEWAY_FORBIDDEN"
        assert error_reason(client.watch("pods").next, TIMEOUT) == "FORBIDDEN"
        assert error_reason(anonymous.list, "configmaps") == "UNAUTHENTICATED"


def test_status_needs_its_own_right_and_works_by_each_name_of_the_service(release):
    host = f"watchgate.{release.namespace.name}"
    assert f"https://{host}.svc:7443" in release.notes
    for name in ["watchgate", host, f"{host}.svc", f"{host}.svc.cluster.local"]:
        assert "apps/v1/deployments" in release.command("status", host=name)
    own = release.command("status", token=release.namespace.token("watchgate"))
    assert own == "Subscribers, furthest behind first: none\n\nReferences: none\n"


def test_an_upgrade_keeps_the_authority(release):
    def secret_after(values):
        release.namespace.install({"rbac": {"statusReaders": [app]}, **values})
        return release.namespace.get("secret", "watchgate-tls")["data"]

    app = {"kind": "ServiceAccount", "name": "app", "namespace": release.namespace.name}
    first = release.namespace.get("secret", "watchgate-tls")["data"]
    assert secret_after({"replicas": 3, "tls": {"extraNames": ["localhost"]}}) == first
    renamed = secret_after({})
    assert renamed["ca.crt"] == first["ca.crt"]
    assert renamed["tls.crt"] != first["tls.crt"]
    assert not (release.pod.folder / "tls/ca.key").exists()


def test_namespaced_rights_with_own_certificates_and_a_drain(namespace, tmp_path):
    keys = {n: base64.b64encode(pki(n).read_bytes()).decode() for n in ["tls.crt", "tls.key"]}
    namespace.create("Secret", "mine", data=keys)
    namespace.create("ConfigMap", "clients", data={"ca.crt": pki("ca.crt").read_text()})
    namespace.install(
        {
            "rbac": {"namespaces": [namespace.name], "clusterResources": ["nodes"]},
            "warm": ["nodes:protobuf", f"{namespace.name}/configmaps:metadata"],
            "tls": {"secretName": "mine", "clientCAConfigMap": "clients"},
            "auth": {"audiences": ["watchgate"]},
            "maxStreamAge": "1h30m",
            "maxCacheBytes": "0.5G",
            "extraArgs": ["--linger=5m"],
        }
    )
    files = {"ca_file": "ca.crt", "cert_file": "client.crt", "key_file": "client.key"}
    identity = {option: str(pki(name)) for option, name in files.items()}
    with Pod(namespace, "watchgate", tmp_path) as pod:
        gateway = pod.start("watchgate")
        eventually(lambda: gateway.passes("readinessProbe"))
        with watchgate.Client(gateway.address(), **identity) as admin:
            watch = admin.watch("configmaps", namespace=namespace.name)
            assert watch.next(TIMEOUT).object["metadata"]["name"] == "clients"
            assert (
                error_reason(admin.list, "configmaps", namespace="default") == "GATEWAY_FORBIDDEN"
            )
            assert error_reason(admin.list, "configmaps", namespace="*") == "GATEWAY_FORBIDDEN"
            gateway.process.terminate()
            assert gateway.process.wait(TIMEOUT) == 0


def test_the_sidecar(namespace, tmp_path):
    namespace.kubectl("apply", "--filename", DEPLOY / "sidecar.yaml")
    with Pod(namespace, "controller", tmp_path) as pod:
        namespace.admit(pod.spec)
        gateway = pod.start("watchgate")
        eventually(lambda: gateway.passes("startupProbe"))
        assert gateway.passes("livenessProbe")
        controller = pod.start("controller")
        namespace.create("ConfigMap", "settings")
        assert "ADDED" in controller.printed("settings")

        assert stat.S_IMODE((tmp_path / "socket/socket").stat().st_mode) == 0o600
        assert "runAsUser" in pod.spec["securityContext"]
        assert not [c for c in (gateway, controller) if "runAsUser" in c.spec["securityContext"]]
