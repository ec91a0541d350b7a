"""Runs a Deployment's containers as a kubelet would, but as processes on loopback."""

import base64
import json
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import requests
import yaml

from cluster import TIMEOUT, eventually, setting


class Pod(ExitStack):
    def __init__(self, namespace, deployment, folder):
        super().__init__()
        self.namespace, self.folder = namespace, folder
        self.spec = namespace.get("deployment", deployment)["spec"]["template"]["spec"]
        config = yaml.safe_load(Path(setting("KUBECONFIG")).read_text())
        config["users"][0]["user"] = {"token": namespace.token(self.spec["serviceAccountName"])}
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))
        for volume in self.spec.get("volumes", []):
            (folder / volume["name"]).mkdir()
            for path, text in self.files_of(volume).items():
                (folder / volume["name"] / path).write_text(text)

    def files_of(self, volume):
        if source := volume.get("secret"):
            encoded = self.namespace.get("secret", source["secretName"])["data"]
            data = {key: base64.b64decode(value).decode() for key, value in encoded.items()}
        elif source := volume.get("configMap"):
            data = self.namespace.get("configmap", source["name"])["data"]
        else:
            return {}
        return {item["path"]: data[item["key"]] for item in source["items"]}

    def start(self, name):
        containers = self.spec.get("initContainers", []) + self.spec["containers"]
        container = Container(self, next(c for c in containers if c["name"] == name))
        self.enter_context(container.process)
        self.callback(container.process.kill)
        return container


class Container:
    def __init__(self, pod, spec):
        self.pod, self.spec = pod, spec
        self.log = pod.folder / f"{spec['name']}.log"
        env = {entry["name"]: self.value_of(entry) for entry in spec.get("env", [])}
        arguments = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], word) for word in spec["args"]]
        command = [setting("BINARY"), *map(self.localize, arguments)]
        env["KUBECONFIG"] = str(pod.kubeconfig)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def value_of(self, variable):
        if "value" in variable:
            return self.localize(variable["value"])
        assert variable["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.namespace"
        return self.pod.namespace.name

    def localize(self, text):
        for mount in self.spec.get("volumeMounts", []):
            text = text.replace(mount["mountPath"], str(self.pod.folder / mount["name"]))
        text = re.sub(r"listen=(?!unix:).*", "listen=127.0.0.1:0", text)
        assert not text.endswith("listen"), (
            "an address in a word of its own would be bound as it is"
        )
        return text

    def printed(self, text):
        """Waits for a whole line with this text, and returns it."""

        def find():
            *lines, _ = self.log.read_text().split("\n")
            assert self.process.poll() is None, lines
            return next((line for line in lines if text in line), None)

        return eventually(find)

    def address(self, message="listening"):
        return json.loads(self.printed(f'"message":"{message}"'))["address"]

    def fetch(self, path):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(f"http://{self.address('admin listening')}{path}", timeout=TIMEOUT)

    def passes(self, probe):
        request = self.spec[probe]["httpGet"]
        port = next(p["containerPort"] for p in self.spec["ports"] if p["name"] == request["port"])
        assert f"--admin-listen=0.0.0.0:{port}" in self.spec["args"]
        return self.fetch(request["path"]).ok
