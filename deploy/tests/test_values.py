"""What the chart renders for each option, and what it refuses."""

import json
import re
import tomllib

import pytest
import yaml

from cluster import CHART, DEPLOY, CommandError, render

# Making keys takes most of a rendering's time.
OWN_SECRET = {"tls": {"secretName": "mine"}}


def only(objects, kind):
    (found,) = [each for each in objects if each["kind"] == kind]
    return found


def pod_of(objects):
    return only(objects, "Deployment")["spec"]["template"]["spec"]


def flags_of(objects):
    return pod_of(objects)["containers"][0]["args"]


def test_defaults():
    objects = render({})
    assert sorted(each["kind"] for each in objects) == [
        *["ClusterRole"] * 2,
        *["ClusterRoleBinding"] * 2,
        *["ConfigMap", "Deployment", "PodDisruptionBudget", "Secret", "Service", "ServiceAccount"],
    ]
    assert only(objects, "Deployment")["spec"]["replicas"] == 2
    assert {"--auth=kubernetes", "--max-cache-bytes=409Mi"} < set(flags_of(objects))
    template = only(objects, "Deployment")["spec"]["template"]
    assert (
        only(objects, "Service")["spec"]["selector"].items()
        < template["metadata"]["labels"].items()
    )
    ports = {
        port["name"]: port["containerPort"] for port in pod_of(objects)["containers"][0]["ports"]
    }
    assert {p["targetPort"]: p["port"] for p in only(objects, "Service")["spec"]["ports"]} == ports
    assert f"--listen=0.0.0.0:{ports['grpc']}" in flags_of(objects)
    granted = [name for o in objects for rule in o.get("rules", []) for name in rule["resources"]]
    assert "pods" in granted
    assert not {"secrets", "*"} & set(granted)


def test_the_default_limits_add_up_to_less_than_the_memory_as_the_manual_shows():
    objects = render(OWN_SECRET)
    flags = dict(flag.split("=") for flag in flags_of(objects) if "=" in flag)
    manual = (DEPLOY.parent / "docs/operations.md").read_text().split("## Sizing")[1]
    rows = re.findall(r"^\| (.+?) \|.*\| (\d+) \|$", manual, re.MULTILINE)
    shown = {name: int(mebibytes) for name, mebibytes in rows}
    assert f"{shown['`--max-cache-bytes`']}Mi" == flags["--max-cache-bytes"]
    assert f"{shown['`--max-total-caller-bytes`']}Mi" == flags["--max-total-caller-bytes"]
    assert shown["`--max-connections`"] == round(int(flags["--max-connections"]) * 64 / 1024)
    assert shown.pop("Total") == sum(shown.values()) < 1024
    assert pod_of(objects)["containers"][0]["resources"]["limits"]["memory"] == "1Gi"


def test_networking_placement_and_volumes(namespace):
    clients, scrapers = [{"namespaceSelector": {}}], [{"podSelector": {"matchLabels": {"a": "b"}}}]
    egress = [{"ports": [{"port": 6443}]}]
    by_zone = {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    by_rack = {**by_zone, "topologyKey": "rack", "labelSelector": {"matchLabels": {"a": "b"}}}
    values = {
        "tls": {"enabled": False},
        "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
        "networkPolicy": {
            "enabled": True,
            "clients": clients,
            "scrapers": scrapers,
            "egress": egress,
        },
        "topologySpreadConstraints": [by_zone, by_rack],
        "extraVolumes": [{"name": "ca", "configMap": {"name": "collector-ca"}}],
        "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/collector"}],
        "extraArgs": ["--max-connections=7"],
        "env": [{"name": "WATCHGATE_MAX_TOTAL_CALLER_BYTES", "value": "1Gi"}],
    }
    objects = render(values, "--namespace", namespace.name)
    pod, own_pods = pod_of(objects), only(objects, "Deployment")["spec"]["selector"]
    assert only(objects, "NetworkPolicy")["spec"] == {
        "podSelector": own_pods,
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [
            {"ports": [{"port": "grpc"}], "from": clients},
            {"ports": [{"port": "admin"}], "from": scrapers},
        ],
        "egress": egress,
    }
    services = {each["metadata"]["name"]: each for each in objects if each["kind"] == "Service"}
    assert services["watchgate"]["metadata"]["annotations"] == {"internal": "true"}
    assert {
        name: (service["spec"].get("type"), [port["name"] for port in service["spec"]["ports"]])
        for name, service in services.items()
    } == {"watchgate": ("LoadBalancer", ["grpc"]), "watchgate-admin": (None, ["admin"])}
    assert pod["topologySpreadConstraints"] == [{**by_zone, "labelSelector": own_pods}, by_rack]
    assert pod["volumes"] == values["extraVolumes"]
    assert pod["containers"][0]["volumeMounts"] == values["extraVolumeMounts"]
    limits = [flag for flag in flags_of(objects) if flag.startswith(("--max-con", "--max-total"))]
    assert limits == ["--max-connections=7"]
    namespace.kubectl("create", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(objects))


def test_the_other_options_render_and_the_apiserver_takes_them(namespace):
    placement = {
        "affinity": {"podAntiAffinity": {}},
        "imagePullSecrets": [{"name": "pull"}],
        "nodeSelector": {"pool": "system"},
        "priorityClassName": "system-cluster-critical",
        "tolerations": [{"operator": "Exists"}],
    }
    values = {
        "image": {"repository": "localhost:5000/watchgate", "digest": f"sha256:{'0' * 64}"},
        "rbac": {"create": False},
        "tls": {"certManager": {"issuerRef": {"name": "ca"}}, "extraNames": ["gateway.test"]},
        "resources": {"limits": {"memory": "2.5Gi"}},
        "autoscaling": {"enabled": True},
        "podDisruptionBudget": {"maxUnavailable": "25%"},
        "drainTimeoutSeconds": 60,
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "env": [{"name": "OTEL_SERVICE_NAME", "value": "gateway"}],
        "ipv6": True,
        "runAsUser": 1_000_000_000,
        "podAnnotations": {"note": "a: b"},
        "podLabels": {"team": "platform", "app.kubernetes.io/name": "ignored"},
        **placement,
    }
    objects = render(values, "--namespace", namespace.name)
    pod, certificate = pod_of(objects), only(objects, "Certificate")["spec"]
    assert placement.items() < pod.items()
    assert pod["containers"][0]["image"] == f"localhost:5000/watchgate@sha256:{'0' * 64}"
    assert pod["containers"][0]["env"] == values["env"]
    assert pod["securityContext"]["runAsUser"] == 1_000_000_000
    assert pod["terminationGracePeriodSeconds"] == 70
    assert {
        "--listen=[::]:7443",
        "--max-cache-bytes=1024Mi",
        "--max-stream-age=30m",
        "--drain-timeout=60s",
    } < set(flags_of(objects))
    assert "replicas" not in only(objects, "Deployment")["spec"]
    assert only(objects, "HorizontalPodAutoscaler")["spec"]["maxReplicas"] == 6
    assert certificate["secretName"] == pod["volumes"][0]["secret"]["secretName"]
    assert {f"watchgate.{namespace.name}.svc", "gateway.test"} < set(certificate["dnsNames"])
    monitor, service = only(objects, "ServiceMonitor"), only(objects, "Service")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() < service["metadata"]["labels"].items()
    )
    assert not [each for each in objects if "Role" in each["kind"] or each["kind"] == "Secret"]

    built_in = [each for each in objects if each["kind"] not in ("Certificate", "ServiceMonitor")]
    namespace.kubectl("create", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(built_in))
    namespace.admit(pod)


def test_options_can_be_turned_off():
    values = {
        "tls": {"enabled": False},
        "auth": {"mode": "none"},
        "rbac": {"resources": ["*.example.com"]},
        "warm": ["widgets.example.com", "shop/gadgets.example.com:metadata"],
        "autoscaling": {"enabled": True},
        "maxStreamAge": 0,
        "maxCacheBytes": "512Mi",
        "podDisruptionBudget": {"enabled": False},
        "runAsUser": None,
    }
    objects = render(values)
    expected = {"--allow-plaintext", "--auth=none", "--max-stream-age=0", "--max-cache-bytes=512Mi"}
    assert expected < set(flags_of(objects))
    assert only(objects, "ClusterRole")["rules"] == [
        {"apiGroups": ["example.com"], "resources": ["*"], "verbs": ["list", "watch"]},
        {
            "apiGroups": [""],
            "resources": ["namespaces"],
            "resourceNames": ["kube-system"],
            "verbs": ["get"],
        },
    ]
    assert only(objects, "ClusterRoleBinding")["roleRef"]["name"].endswith(":read")
    assert "runAsUser" not in pod_of(objects)["securityContext"]
    assert not {"Secret", "PodDisruptionBudget"} & {each["kind"] for each in objects}


def test_the_schema_names_every_mistake_at_once():
    mistakes = {
        "replica=3": "'replica' not allowed",
        "tls.secretname=mine": "'secretname' not allowed",
        "resources.limit.memory=1Gi": "'limit' not allowed",
        "replicas=-1": "/replicas",
        "image.repository=watchgate:1": "/image/repository",
        "auth.mode=off": "/auth/mode",
        "rbac.resources={*}": "/rbac/resources/0",
        "rbac.clusterResources={Node}": "/rbac/clusterResources/0",
        "tls.certManager.issuerRef.kind=Issuer": "/tls/certManager/issuerRef",
        "resources.limits.memory=512m": "/resources/limits/memory",
        "maxStreamAge=30": "/maxStreamAge",
        "drainTimeoutSeconds=10s": "/drainTimeoutSeconds",
        "service.type=ExternalName": "/service/type",
        "networkPolicy.clients[0].namespace=a": "'namespace' not allowed",
        "topologySpreadConstraints[0].maxSkew=1": "/topologySpreadConstraints/0",
        "extraVolumeMounts[0].name=a": "/extraVolumeMounts/0",
        "extraArgs={linger=5m}": "/extraArgs/0",
    }
    with pytest.raises(CommandError) as raised:
        render({}, *[f"--set={mistake}" for mistake in mistakes])
    assert [text for text in mistakes.values() if text not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("image.repository=", "set image.repository"),
        ("rbac.resources={deployments}", "is not a core resource"),
        ("rbac.resources={deployments.v1.apps}", "has a version"),
        ("rbac.resources={nodes},rbac.namespaces={a}", "move it to rbac.clusterResources"),
        ("warm={secrets}", "no replica would get ready"),
        ("warm={b/pods},rbac.namespaces={a}", "no replica would get ready"),
        ("warm={pods},rbac.namespaces={a}", "no replica would get ready"),
        ("tls.certManager.issuerRef.name=ca", "set only one of"),
        ("tls.extraNames={a}", "cannot change the certificate"),
        ("tls.enabled=false", "must be empty"),
        ("auth.mode=none,auth.audiences={a}", "needs auth.mode=kubernetes"),
        ("resources.limits.memory=1Mi", "is too little"),
        ("maxCacheBytes=0.6Gi", "more than half of resources.limits.memory (1Gi)"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=7", "is more than"),
        ("autoscaling.enabled=true,resources.requests=null", "needs resources.requests.cpu"),
        ("networkPolicy.enabled=true", "no client could connect"),
        ("networkPolicy.clients[0].ipBlock.cidr=10.0.0.0/8", "networkPolicy.enabled is false"),
        ("extraVolumes[0].name=tls", "is taken"),
        ("extraVolumeMounts[0].name=a,extraVolumeMounts[0].mountPath=/a", "is not among"),
        ("extraArgs={--max-cache-bytes=4Gi}", "repeats --max-cache-bytes=409Mi"),
    ],
)
def test_values_that_would_not_work_are_refused(settings, message):
    with pytest.raises(CommandError, match=re.escape(message)):
        render(OWN_SECRET, f"--set={settings}")


def test_the_schema_and_the_manual_have_every_value():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]) == {"global", *values}
    manual = (DEPLOY.parent / "docs/deploy.md").read_text()
    assert [name for name in values if not re.search(rf"`{name}[`.]", manual)] == []


def test_versions_follow_the_workspace():
    package = tomllib.loads((DEPLOY.parent / "Cargo.toml").read_text())["workspace"]["package"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == package["version"]
    assert f"FROM rust:{package['rust-version']}-" in (DEPLOY / "Dockerfile").read_text()
