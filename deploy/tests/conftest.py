import pytest
import watchgate

from cluster import TIMEOUT, Namespace, eventually, run, setting
from pod import Pod


class Release:
    """The chart installed with a new certificate, a replica running, and a caller called `app`."""

    def __init__(self, folder):
        self.namespace = Namespace()
        app = {"kind": "ServiceAccount", "name": "app", "namespace": self.namespace.name}
        self.notes = self.namespace.install(
            {
                "warm": ["deployments.apps"],
                "rbac": {"statusReaders": [app]},
                "tls": {"extraNames": ["localhost"]},
                "kubeAPI": {"enabled": True},
            }
        )
        self.token = self.namespace.add_reader("app", "configmaps,secrets")
        self.ca = folder / "ca.crt"
        self.ca.write_text(self.namespace.get("configmap", "watchgate-ca")["data"]["ca.crt"])
        self.pod = Pod(self.namespace, "watchgate", folder)
        self.gateway = self.pod.start("watchgate")

    def client(self, token=None):
        address = self.gateway.address().replace("127.0.0.1", "localhost")
        return watchgate.Client(address, ca_file=str(self.ca), token=token or self.token)

    def command(self, *arguments, token=None, host=None):
        host = host or f"watchgate.{self.namespace.name}.svc"
        connection = [
            "--server",
            self.gateway.address(),
            "--ca",
            self.ca,
            "--tls-server-name",
            host,
        ]
        return run(setting("BINARY"), *arguments, *connection, "--token", token or self.token)

    def events(self, stream, last):
        """The types of a stream's events, up to and with the first of this type."""
        seen = []
        while last not in seen:
            seen.append(stream.next(TIMEOUT).type)
        return seen


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    installed = Release(tmp_path_factory.mktemp("release"))
    with installed.pod:
        eventually(lambda: installed.gateway.passes("readinessProbe"))
        yield installed


@pytest.fixture
def namespace():
    return Namespace()
