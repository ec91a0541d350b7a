"""Helm and kubectl, which know only the test's cluster."""

import json
import os
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[1]
CHART = DEPLOY / "helm/watchgate"
TIMEOUT = 60


class CommandError(Exception):
    """Its text is the program's standard error."""


def setting(name):
    assert f"WATCHGATE_TEST_{name}" in os.environ, "run this under with-cluster"
    return os.environ[f"WATCHGATE_TEST_{name}"]


def pki(name):
    return Path(setting("PKI"), name)


def eventually(check):
    deadline = time.monotonic() + TIMEOUT
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def run(program, *arguments, stdin=""):
    path = shutil.which(program)
    assert path, f"{program} is not on PATH"
    env = {"KUBECONFIG": setting("KUBECONFIG"), "HOME": str(pki("home"))}
    done = subprocess.run(
        [path, *arguments], input=stdin, env=env, text=True, capture_output=True, timeout=TIMEOUT
    )
    if done.returncode:
        raise CommandError(done.stderr)
    return done.stdout


def helm(*arguments, values):
    return run("helm", *arguments, "--values=-", stdin=json.dumps(values))


def render(values, *flags):
    values = {"image": {"repository": "watchgate"}, **values}
    text = helm("template", "watchgate", CHART, *flags, values=values)
    return [document for document in yaml.safe_load_all(text) if document]


class Namespace:
    """A new namespace that enforces the restricted Pod Security level."""

    def __init__(self):
        self.name = f"deploy-{uuid.uuid4().hex[:8]}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("Namespace", self.name, metadata={"name": self.name, "labels": labels})

    def kubectl(self, *arguments, stdin=""):
        return run("kubectl", "--namespace", self.name, *arguments, stdin=stdin)

    def create(self, kind, name, *flags, **fields):
        body = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "--filename=-", "--validate=strict", *flags, stdin=json.dumps(body))

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--output=json"))

    def admit(self, pod_spec):
        self.create("Pod", "trial", "--dry-run=server", spec=pod_spec)

    def token(self, account):
        return self.kubectl("create", "token", account).strip()

    def install(self, values, *flags):
        """Installs or upgrades the release `watchgate`, and returns what Helm says."""
        values = {"image": {"repository": "watchgate"}, **values}
        release = ["watchgate", CHART, "--namespace", self.name]
        return helm("upgrade", "--install", *release, *flags, values=values)

    def add_reader(self, name, resources):
        """Makes a service account that may read the resources everywhere, and returns its token."""
        role = f"{self.name}-{name}"
        self.kubectl("create", "serviceaccount", name)
        self.kubectl(
            "create", "clusterrole", role, "--verb=get,list,watch", "--resource", resources
        )
        account = f"--serviceaccount={self.name}:{name}"
        self.kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", account)
        return self.token(name)
