import json
import queue
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import TIMEOUT, Api, Relay, changes, eventually, pki, unique, until, write_kubeconfig

import watchgate


def tls_flags():
    return "--tls-cert", pki("tls.crt"), "--tls-key", pki("tls.key")


class Account:
    """A service account that may read its namespace's ConfigMaps."""

    def __init__(self, api):
        self.api, self.name = api, unique("reader")
        self.rbac = api.path("", "apis/rbac.authorization.k8s.io/v1")
        metadata = {"metadata": {"name": self.name}}
        rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch"]}
        binding = {
            "roleRef": {"kind": "Role", "name": self.name},
            "subjects": [{"kind": "ServiceAccount", "name": self.name}],
        }
        api.call("POST", api.path("serviceaccounts"), metadata)
        api.call("POST", f"{self.rbac}roles", metadata | {"rules": [rule]})
        self.binding = metadata | binding
        self.grant()
        path = api.path(f"serviceaccounts/{self.name}/token")
        self.token = api.call("POST", path, {"spec": {}})["status"]["token"]
        self._wait_until_allowed(namespace=api.namespace, resource="configmaps")

    def allow_namespaces(self):
        rbac, metadata = "/apis/rbac.authorization.k8s.io/v1", {"metadata": {"name": self.name}}
        rule = {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list", "watch"]}
        subject = {"kind": "ServiceAccount", "namespace": self.api.namespace, "name": self.name}
        binding = {"roleRef": {"kind": "ClusterRole", "name": self.name}, "subjects": [subject]}
        self.api.call("POST", f"{rbac}/clusterroles", metadata | {"rules": [rule]})
        self.api.call("POST", f"{rbac}/clusterrolebindings", metadata | binding)
        self._wait_until_allowed(resource="namespaces")

    def _wait_until_allowed(self, **attributes):
        review = {
            "user": f"system:serviceaccount:{self.api.namespace}:{self.name}",
            "resourceAttributes": {"verb": "watch", **attributes},
        }
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        eventually(lambda: self.api.call("POST", reviews, {"spec": review})["status"]["allowed"])

    def grant(self):
        self.api.call("POST", f"{self.rbac}rolebindings", self.binding)

    def revoke(self):
        self.api.call("DELETE", f"{self.rbac}rolebindings/{self.name}")


def test_tls_with_a_client_certificate_or_a_token(api, start_gateway, connect):
    gateway = start_gateway(*tls_flags(), "--client-ca", pki("ca.crt"), "--auth", "kubernetes")
    created = api.create("a")

    def read(address=gateway.address, **options):
        return connect(address, **options).list("cm", namespace=api.namespace)

    identity = {"cert_file": pki("client.crt"), "key_file": pki("client.key")}
    assert read(ca_file=pki("ca.crt"), **identity) == [created]
    assert read(ca_file=pki("ca.crt"), token=Path(pki("token")).read_text()) == [created]
    with pytest.raises(watchgate.Error) as raised:
        read(ca_file=pki("ca.crt"), token="wrong")
    assert raised.value.reason == "UNAUTHENTICATED"
    with pytest.raises(watchgate.Error, match=r"(?i)certificate"):
        read(f"https://{gateway.address}", **identity)


def test_a_kubeconfig_gives_its_token_plugin_or_certificate(api, start_gateway, connect, tmp_path):
    gateway = start_gateway(*tls_flags(), "--client-ca", pki("ca.crt"), "--auth", "kubernetes")
    token, token_file = Path(pki("token")).read_text(), tmp_path / "token"
    version = "client.authentication.k8s.io/v1"
    credential = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
    plugin = {"apiVersion": version, "command": "echo", "args": [json.dumps(credential)]}
    certificate = {"client-certificate": pki("client.crt"), "client-key": pki("client.key")}

    def client(user):
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", user=user)
        return connect(gateway.address, ca_file=pki("ca.crt"), kubeconfig=kubeconfig)

    for user in {"token": token}, {"exec": plugin}, certificate:
        assert client(user).get("ns", name=api.namespace)
    token_file.write_text("expired")
    rotating = client({"tokenFile": "token"})
    token_file.write_text(token)
    assert rotating.get("ns", name=api.namespace)

    # These follow kubectl's rules for empty fields, precedence and merging.
    for user in (
        {"token": "", "tokenFile": "token", "as": "", "client-certificate-data": ""},
        {"token": "stale", "tokenFile": "token"},
        {"token": token, "tokenFile": "absent", "client-key": pki("client.key")},
        {**certificate, "exec": {**plugin, "command": "false"}},
    ):
        assert client(user).get("ns", name=api.namespace)
    around = {
        "empty": "",
        "blank": "current-context: ''\nusers: [{}]",
        "last": "current-context: b",
    }
    for name, text in around.items():
        (tmp_path / name).write_text(text)
    merged = ":".join(str(tmp_path / name) for name in ("empty", "blank", "kubeconfig", "last"))
    assert connect(gateway.address, ca_file=pki("ca.crt"), kubeconfig=merged).get(
        "ns", name=api.namespace
    )

    with pytest.raises(watchgate.Error, match="impersonates"):
        client({"token": token, "as": "someone"})
    with pytest.raises(watchgate.Error, match="neither a token nor"):
        client({"username": "me", "password": "secret"})
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", user={"token": token})
    with pytest.raises(watchgate.Error, match="in plaintext"):
        watchgate.Client("gateway.invalid", kubeconfig=kubeconfig)
    with pytest.raises(watchgate.Error, match="nonesuch"):
        watchgate.Client(gateway.address, kubeconfig=kubeconfig, context="nonesuch")


def test_a_controller_outlasts_a_revoked_permission(api, start_gateway, connect, start, caplog):
    gateway = start_gateway("--auth", "kubernetes", "--auth-recheck", "1s")
    account, seen, deleted = Account(api), queue.Queue(), queue.Queue()
    api.create("owner", labels={"role": "owner"}), api.create("doomed", labels={"role": "owner"})

    def reconcile(owner, reads):
        seen.put((owner["data"], (reads.get("cm", name="settings") or {}).get("data")))

    client = connect(gateway.address, token=account.token)
    query = watchgate.Query("cm", namespace=api.namespace, label_selector="role=owner")
    controller = client.controller(query, reconcile, on_delete=deleted.put)
    assert controller.health().reason == "NOT_RUNNING"
    start(controller)
    seen.get(timeout=TIMEOUT), seen.get(timeout=TIMEOUT)
    assert controller.health()

    account.revoke()
    eventually(lambda: controller.health().message.startswith("the watch"))
    assert controller.health().reason == "FORBIDDEN"
    assert "the watch is refused, and will be retried" in caplog.text
    api.update("owner", "2"), api.create("settings", "3"), api.delete("doomed")
    account.grant()
    eventually(lambda: seen.get(timeout=TIMEOUT) == ({"value": "2"}, {"value": "3"}))
    assert deleted.get(timeout=TIMEOUT)["metadata"]["name"] == "doomed"
    eventually(controller.health)


def test_a_refused_read_is_retried_even_if_it_is_caught(api, client, start_gateway, connect, start):
    gateway = start_gateway("--auth", "kubernetes", "--auth-recheck", "1s")
    account, other, seen = Account(api), Api(client), queue.Queue()
    api.create("owner"), other.create("settings")

    def reconcile(owner, reads):
        with suppress(watchgate.Error):
            seen.put(reads.get("cm", namespace=other.namespace, name="settings"))

    client = connect(gateway.address, token=account.token)
    controller = start(client.controller("cm", reconcile, namespace=api.namespace))
    eventually(lambda: controller.health().reason == "FORBIDDEN")
    subject = {"kind": "ServiceAccount", "namespace": api.namespace, "name": account.name}
    binding = {"roleRef": {"kind": "ClusterRole", "name": "cluster-admin"}, "subjects": [subject]}
    path = other.path("rolebindings", "apis/rbac.authorization.k8s.io/v1")
    other.call("POST", path, {"metadata": {"name": "reader"}} | binding)
    assert seen.get(timeout=TIMEOUT)
    eventually(controller.health)


def test_a_controller_outlasts_a_refused_token(api, start_gateway, connect, start, tmp_path):
    token = tmp_path / "token"
    token.write_text("wrong")
    client = connect(start_gateway("--auth", "kubernetes").address, token_file=token)
    controller = start(client.controller("cm", print, namespace=api.namespace))
    eventually(lambda: client._client._transport._failovers >= 3)
    assert controller.health().reason == "UNAUTHENTICATED"
    token.write_text(Path(pki("token")).read_text())
    began = time.monotonic()
    eventually(controller.health)
    assert time.monotonic() - began < 12, "it waited for a heartbeat"


def test_refused_credentials_are_retried_on_a_new_connection(start_gateway, connect, cleanup):
    relay = Relay(start_gateway("--auth", "kubernetes").address)
    cleanup.callback(relay.close)
    with pytest.raises(watchgate.Error) as raised:
        connect(relay.address, token="wrong").list("cm")
    connections = len(relay.sockets) // 2
    assert (raised.value.reason, connections) == ("UNAUTHENTICATED", 2)


def test_a_rotated_token_is_used_from_the_next_stream(api, start_gateway, connect, tmp_path):
    gateway = start_gateway("--auth", "kubernetes", "--max-stream-age", "500ms")
    token = tmp_path / "token"
    token.write_text(Account(api).token + "\n")
    watch = connect(gateway.address, token_file=token).watch("cm", namespace=api.namespace)
    until(watch, "SYNCED")

    token.write_text("")  # Halfway through a rotation.
    until(watch, "STALE DRAINING")
    api.create("a")
    assert changes(until(watch, "ADDED")) == ["ADDED a"]

    token.write_text("wrong")
    with pytest.raises(watchgate.Error) as raised:
        list(watch)
    assert raised.value.reason == "UNAUTHENTICATED"


def test_a_revoked_right_ends_a_watch_an_entry_and_a_reference(api, start_gateway, connect):
    gateway = start_gateway("--auth", "kubernetes", "--auth-recheck", "1s")
    account, observer = Account(api), watchgate.Observer(api.namespace, "web")
    client = connect(gateway.address, token=account.token)
    query = watchgate.Query("cm", namespace=api.namespace, name="a")
    watch, tracker, registrar = client.watch(query), client.tracker(), client.registrar("test")
    tracker.track(observer, query)
    registrar.add("a", query)
    assert [next(watch).type, next(registrar)[1].type] == ["SYNCED", "SYNCED"]
    assert next(tracker).cause == "CATCH_UP"

    account.revoke()
    with pytest.raises(watchgate.Error) as raised:
        watch.next(TIMEOUT)
    errors = [raised.value, tracker.next(TIMEOUT).error, registrar.next(TIMEOUT)[1].error]
    assert [error.reason for error in errors] == ["FORBIDDEN"] * 3
    assert (tracker.tracked(observer), registrar.watched()) == (set(), {})
