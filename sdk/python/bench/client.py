"""A benchmark's subscriber: client.py gateway|direct KUBECONFIG ADDRESS CA_FILE COUNT

It watches the Pods of the namespace `default`, prints `synced` once it has them all and `done`
after COUNT modifications, and exits when its input closes. The caller measures its CPU time.
"""

import sys
from collections.abc import Iterator
from itertools import islice


def through_gateway(address: str, ca_file: str) -> Iterator[str]:
    import watchgate

    with watchgate.Client(address, ca_file=ca_file) as gateway:
        for event in gateway.watch("pods", namespace="default"):
            if event.type == "SYNCED":
                print("synced", flush=True)
            elif event.type == "MODIFIED":
                yield event.object["metadata"]["name"]


def direct(kubeconfig: str) -> Iterator[str]:
    from kubernetes import client, config, watch

    config.load_kube_config(kubeconfig)
    list_pods = client.CoreV1Api().list_namespaced_pod
    version = list_pods("default").metadata.resource_version
    print("synced", flush=True)
    for event in watch.Watch().stream(list_pods, "default", resource_version=version):
        if event["type"] == "MODIFIED":
            yield event["object"].metadata.name


def main() -> None:
    match sys.argv[1:]:
        case ["gateway", _, address, ca_file, count]:
            modified = through_gateway(address, ca_file)
        case ["direct", kubeconfig, _, _, count]:
            modified = direct(kubeconfig)
        case _:
            sys.exit(__doc__)
    if sum(1 for _ in islice(modified, int(count))) < int(count):
        sys.exit("the watch ended early")
    print("done", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
