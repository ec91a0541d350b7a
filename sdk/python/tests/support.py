"""The cluster's API, gateways and a faulty network, all on loopback."""

import json
import os
import socket
import subprocess
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import requests
import yaml

SDK = Path(__file__).parents[1]
TIMEOUT = 60


def setting(name):
    assert f"WATCHGATE_TEST_{name}" in os.environ, "run this under with-cluster"
    return os.environ[f"WATCHGATE_TEST_{name}"]


def pki(name):
    return str(Path(setting("PKI"), name))


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def eventually(check):
    deadline = time.monotonic() + TIMEOUT
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def brief(event):
    if event.condition:
        return f"{event.condition.state} {event.condition.reason}"
    return f"{event.type} {event.object['metadata']['name']}" if event.object else event.type


def until(stream, last):
    """The events of a watch in brief, up to the first that starts with `last`."""
    seen = []
    while not seen or not seen[-1].startswith(last):
        seen.append(brief(stream.next(TIMEOUT)))
    return seen


def changes(seen):
    return [word for word in seen if word.startswith(("ADDED", "MODIFIED", "DELETED"))]


def write_kubeconfig(path, server=None, user=None):
    """The cluster's kubeconfig, with another address or other credentials."""
    config = yaml.safe_load(Path(setting("KUBECONFIG")).read_text())
    if server:
        config["clusters"][0]["cluster"]["server"] = server
    if user is not None:
        config["users"][0]["user"] = user
    path.write_text(json.dumps(config))
    return path


class Api:
    """The apiserver, with a namespace of the test's own."""

    def __init__(self, shared_client):
        self.shared_client = shared_client
        config = yaml.safe_load(Path(setting("KUBECONFIG")).read_text())
        self.url = config["clusters"][0]["cluster"]["server"]
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.verify = pki("ca.crt")
        self.session.headers["authorization"] = f"Bearer {Path(pki('token')).read_text()}"
        self.namespace = unique("python")
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self.session.request(
            method, self.url + path, json=body, headers={"content-type": kind}, timeout=TIMEOUT
        )
        assert response.ok, response.text
        return response.json()

    def path(self, resource, group="api/v1"):
        return f"/{group}/namespaces/{self.namespace}/{resource}"

    def create(self, name, value="1", resource="configmaps", labels=None):
        body = {"metadata": {"name": name, "labels": labels}, "data": {"value": value}}
        created = self.call("POST", self.path(resource), body)
        # The shared gateway's cache is warm, so without this a new watch could start before it.
        version = created["metadata"]["resourceVersion"]
        self.shared_client.get(
            resource, namespace=self.namespace, name=name, min_resource_version=version
        )
        return created

    def create_child(self, owner):
        metadata = owner["metadata"]
        reference = {"apiVersion": "v1", "kind": "ConfigMap"}
        reference |= {"name": metadata["name"], "uid": metadata["uid"]}
        child = {"generateName": "child-", "labels": {"owner": metadata["name"]}}
        child["ownerReferences"] = [reference]
        return self.call("POST", self.path("configmaps"), {"metadata": child})

    def children(self):
        return self.call("GET", self.path("configmaps?labelSelector=owner"))["items"]

    def update(self, name, value, resource="configmaps"):
        return self.call("PATCH", self.path(f"{resource}/{name}"), {"data": {"value": value}})

    def label(self, name, **labels):
        return self.call("PATCH", self.path(f"configmaps/{name}"), {"metadata": {"labels": labels}})

    def delete(self, name, resource="configmaps"):
        self.call("DELETE", self.path(f"{resource}/{name}"))


class Gateway:
    def __init__(self, log, *flags, listen="127.0.0.1:0", kubeconfig=None):
        self.kubeconfig = kubeconfig or setting("KUBECONFIG")
        self.log, self.flags, self.address = log, flags, listen
        self.start()

    def start(self):
        command = [setting("BINARY"), "serve", "--kubeconfig", self.kubeconfig]
        command += ["--listen", self.address, "--log-format", "json", *self.flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env={})
        self.address = eventually(self._logged_address)

    def _logged_address(self):
        assert self.process.poll() is None, self.log.read_text()
        lines = map(json.loads, self.log.read_text().split("\n")[:-1])
        return next((line["address"] for line in lines if line["message"] == "listening"), None)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Relay:
    """Forwards TCP. It can blackhole its open connections, or drop them and refuse new ones."""

    def __init__(self, address, delay=0):
        self.delay = delay
        host, port = address.rsplit(":", 1)
        self.upstream = host, int(port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets, self.blackholed, self.refusing = [], set(), False
        threading.Thread(target=self._accept, daemon=True).start()

    def blackhole(self):
        self.blackholed.update(self.sockets)

    def disconnect(self):
        self.refusing = True
        for connection in self.sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.refusing = False

    def close(self):
        self.disconnect()
        self.listener.shutdown(socket.SHUT_RDWR)
        for connection in [self.listener, *self.sockets]:
            connection.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                if self.refusing:
                    near.close()
                    continue
                far = socket.create_connection(self.upstream)
                self.sockets += [near, far]
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                time.sleep(self.delay)
                if source not in self.blackholed:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
