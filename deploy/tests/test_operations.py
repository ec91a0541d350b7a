"""Holds the operator's manual and the alerts to what a running gateway shows."""

import re

import pytest
import watchgate
import yaml

from cluster import DEPLOY, TIMEOUT

MANUAL = DEPLOY.parent / "docs/operations.md"
RULES = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def busy(release):
    """The release, with one of each thing that a gateway reports on."""
    here = release.namespace.name
    release.namespace.create("ConfigMap", "theme", data={"value": "blue"})
    with (
        release.client() as client,
        client.tracker() as tracker,
        client.registrar("shop") as entries,
    ):
        tracker.track(watchgate.Observer(here, "web"), "configmap", name="theme")
        tracker.next(TIMEOUT)
        entries.add("maps", "configmaps", namespace=here)
        client.list("configmaps", namespace=here, filter="object.data.size > 1")
        with pytest.raises(watchgate.Error):
            client.list("secrets")
        yield release


@pytest.fixture(scope="module")
def metrics(busy):
    """The type and the label names of each metric."""
    text = busy.gateway.fetch("/metrics").text
    found = {}
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", text, re.MULTILINE):
        name += "_total" if kind == "counter" else ""
        labels = " ".join(re.findall(rf"^{name}\{{(.*)\}}", text, re.MULTILINE))
        found[name] = (kind, set(re.findall(r'(\w+)="', labels)))
    return found


def test_the_table_of_metrics_is_exact(metrics):
    rows = re.findall(r"^\| `(watchgate_\w+)` \| (\w+) \|(.*?)\|", MANUAL.read_text(), re.MULTILINE)
    assert {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows} == metrics
    assert set(re.findall(r"watchgate_\w+", MANUAL.read_text())) == set(metrics)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_uses_real_metrics_and_is_in_the_manual(rule, metrics):
    assert f"`{rule['alert']}`" in MANUAL.read_text()
    available = {"instance", "job"}
    for name in re.findall(r"watchgate_\w+", rule["expr"]):
        available |= metrics[name][1]
    matched = re.findall(r'(\w+)=~?"', rule["expr"])
    quoted = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
    assert {*matched, *quoted} <= available


def test_the_manual_shows_the_real_columns_of_status(busy):
    def headings(text):
        return {tuple(line.split()) for line in re.findall(r"^[A-Z][A-Z -]+$", text, re.MULTILINE)}

    here = busy.namespace.name
    by_observer = busy.command("status", "--observer", f"{here}/web")
    by_object = busy.command("status", "--object", "configmap/theme", "-n", here)
    assert "configmap/theme" in by_observer
    assert f"{here}/web" in by_object
    front = ["--server", f"https://{busy.gateway.address('kube listening')}"]
    trust = ["--certificate-authority", busy.ca, "--tls-server-name=localhost"]
    busy.namespace.kubectl("get", "--raw=/version", *front, *trust)
    assert headings(busy.command("status") + by_observer) == headings(MANUAL.read_text())
