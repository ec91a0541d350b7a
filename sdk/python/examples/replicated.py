"""An operator for several replicas: each ConfigMap with the label role=owner gets one child.

Run it with WATCHGATE_SERVER, NAMESPACE and a kubeconfig, or in a Pod. It needs get, list, watch
and create on ConfigMaps, and get, create and update on Leases. SIGTERM lets its runs finish.
"""

import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kubernetes

import watchgate


def reconcile(owner: watchgate.Object, reads: watchgate.Reads) -> None:
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    if not reads.list("configmaps", owner_uid=uid):
        metadata = {
            "generateName": f"{name}-",
            "labels": {"owner": name},
            "ownerReferences": [
                {"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": uid}
            ],
        }
        reads.wrote(core.create_namespaced_config_map(namespace, {"metadata": metadata}))


class Readiness(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        health = controller.health()
        self.send_response_only(200 if health else 503)
        self.end_headers()
        self.wfile.write(health.message.encode())


logging.basicConfig(level=logging.WARNING)
kubernetes.config.load_config()
core, namespace = kubernetes.client.CoreV1Api(), os.environ["NAMESPACE"]
with watchgate.Client() as gateway:
    controller = gateway.controller(
        watchgate.Query("configmaps", namespace=namespace, label_selector="role=owner"),
        reconcile,
        leader_election=watchgate.LeaderElection(namespace, "replicated", lease_duration=15),
    )
    probe = ThreadingHTTPServer(("", 8081), Readiness)
    threading.Thread(target=probe.serve_forever, daemon=True).start()
    controller.run()
