import asyncio
import queue
import sys
import threading

import pytest
import requests
from support import SDK, TIMEOUT, Relay, eventually, write_kubeconfig

import watchgate
from watchgate import _watch, fake


def test_reads_become_dependencies_and_failures_are_retried(api, client, caplog):
    api.create("owner", "first", labels={"role": "owner"})
    seen, failures = queue.Queue(), [StopIteration(), KeyError("flaky")]

    def reconcile(owner, reads):
        target = owner.pop("data")["value"]
        if failures:
            raise failures.pop()
        seen.put((target, (reads.get("cm", name=target) or {}).get("data")))

    def sees(*expected):
        eventually(lambda: seen.get(timeout=TIMEOUT) == expected)

    query = watchgate.Query("cm", namespace=api.namespace, label_selector="role=owner")
    thread = threading.Thread(target=client.run_controller, args=(query, reconcile), daemon=True)
    thread.start()
    sees("first", None)
    assert caplog.text.count("failed; retrying") == 2
    api.create("first")
    sees("first", {"value": "1"})
    api.create("second"), api.update("owner", "second")
    sees("second", {"value": "1"})
    api.delete("second")
    sees("second", None)
    client.close()
    thread.join(TIMEOUT)
    assert not thread.is_alive()


async def test_nothing_runs_before_the_sync_and_deleted_objects_are_forgotten(
    api, gateway, monkeypatch
):
    watch, runs = fake.AsyncWatch(), asyncio.Queue()
    monkeypatch.setattr(_watch, "watch", lambda *_, **__: watch)
    early, owner = api.create("early"), api.create("owner")

    async def reconcile(object, reads):
        await reads.get("cm", name="dependency")
        runs.put_nowait((object, reads._tracker))

    async with watchgate.AsyncClient(gateway.address) as client:
        controller = client.controller("cm", reconcile)
        running = asyncio.create_task(controller.run())
        watch.add(early)
        await client.get("ns", name="default")  # A round trip, in which a worker could start.
        assert controller.health().reason == "NOT_SYNCED"
        watch.delete(early), watch.add(owner), watch.synced()
        object, tracker = await runs.get()
        assert object == owner
        assert tracker.tracked(watchgate.Observer.of(owner))

        watch.delete(owner)
        await asyncio.to_thread(
            eventually, lambda: not tracker.tracked(watchgate.Observer.of(owner))
        )
    await running


@pytest.mark.parametrize(("delay", "runs_again"), [(0, False), (0.02, False), (0.02, True)])
def test_20_owners_make_20_children(
    api, start_gateway, connect, start, cleanup, tmp_path, delay, runs_again
):
    relay = Relay(api.url.removeprefix("https://"), delay)
    cleanup.callback(relay.close)
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", f"https://{relay.address}")
    client, settled = connect(start_gateway(kubeconfig=kubeconfig).address), set()

    def reconcile(owner, reads):
        name = owner["metadata"]["name"]
        if reads.list("cm", label_selector=f"owner={name}"):
            settled.add(name)
        elif runs_again:
            # The next run comes at once, before the gateway has the child.
            reads.wrote(api.create_child(owner))
            return 0
        else:
            api.create_child(owner)
        return None

    start(client.controller("cm", reconcile, namespace=api.namespace, label_selector="role=owner"))
    # One at a time, as a long queue would give the gateway time to catch up between two runs.
    for count in range(1, 21):
        api.create(f"owner-{count}", labels={"role": "owner"})
        eventually(lambda count=count: len(settled) == count)
    assert len(api.children()) == 20


def test_a_run_knows_its_cause_and_only_chosen_changes_start_one(api, client, start):
    runs, failures = queue.Queue(), []
    owner = api.create("owner", labels={"role": "owner"})

    def reconcile(object, reads):
        if failures:
            raise failures.pop()
        runs.put((object, reads.cause))

    def next_run(*reasons):
        object, cause = runs.get(timeout=TIMEOUT)
        assert cause.reasons == set(reasons)
        return object, cause

    query = watchgate.Query("cm", namespace=api.namespace, label_selector="role=owner")
    start(client.controller(query, reconcile, owns=["cm"], trigger_on=["data"], workers=1))
    assert next_run("STARTUP")[1].old is None

    api.label("owner", stamp="1")
    other = api.create("other", labels={"role": "owner"})
    assert next_run("ADDED")[0] == other
    failures.append(KeyError("flaky"))
    updated = api.update("owner", "2")
    object, cause = next_run("MODIFIED", "RETRY")
    assert (object, cause.old) == (updated, owner)
    assert cause.diff == (
        watchgate.Change(("data", "value"), "1", "2"),
        watchgate.Change(("metadata", "labels", "stamp"), None, "1"),
    )

    child = api.create_child(owner)["metadata"]["name"]
    _, cause = next_run("DEPENDENCY")
    assert ([d["metadata"]["name"] for d in cause.dependencies], cause.diff) == ([child], ())
    api.delete(child)
    next_run("DEPENDENCY")

    api.call("PATCH", api.path("configmaps/owner"), {"metadata": {"finalizers": ["a.test/b"]}})
    api.delete("owner")
    assert next_run("MODIFIED")[0]["metadata"]["deletionTimestamp"]


def test_a_cluster_scoped_object_owns_objects_of_any_scope(api, client, start):
    runs, owner = queue.Queue(), client.wait_until("ns", bool, name=api.namespace)["metadata"]
    owns = ["cm", "clusterroles"]
    start(client.controller("ns", lambda _, r: runs.put(r.cause), name=api.namespace, owns=owns))
    runs.get(timeout=TIMEOUT)
    reference = {
        "apiVersion": "v1",
        "kind": "Namespace",
        "name": owner["name"],
        "uid": owner["uid"],
    }
    child = {"metadata": {"name": api.namespace, "ownerReferences": [reference]}}
    for path in api.path("configmaps"), "/apis/rbac.authorization.k8s.io/v1/clusterroles":
        kind = api.call("POST", path, child)["kind"]
        assert [d["kind"] for d in runs.get(timeout=TIMEOUT).dependencies] == [kind]


def test_on_delete_is_for_deletions_only_also_across_an_outage(api, start_gateway, connect, start):
    gateway, calls, failures = start_gateway(), queue.Queue(), [KeyError("flaky")]
    for name in "left", "gone", "left-unseen", "gone-unseen", "reborn":
        api.create(name, labels={"role": "owner"})

    def on_delete(object):
        if failures:
            raise failures.pop()
        calls.put(f"deleted {object['metadata']['name']}")

    def reconcile(object, reads):
        calls.put(object["metadata"]["name"])

    def take(count):
        return [calls.get(timeout=TIMEOUT) for _ in range(count)]

    query = watchgate.Query("cm", namespace=api.namespace, label_selector="role=owner")
    client = connect(gateway.address)
    controller = start(client.controller(query, reconcile, on_delete=on_delete, workers=1))
    take(5)
    api.label("left", role=None), api.delete("gone")
    assert take(1) == ["deleted gone"]

    gateway.kill()
    eventually(lambda: controller.health().reason == "DISCONNECTED")
    api.label("left-unseen", role=None), api.delete("gone-unseen"), api.delete("reborn")
    api.create("reborn", labels={"role": "owner"})
    gateway.start()
    assert take(3) == ["deleted reborn", "reborn", "deleted gone-unseen"]
    api.create("last", labels={"role": "owner"})
    assert take(1) == ["last"]


def test_sigterm_lets_the_run_in_progress_finish_and_starts_no_other(api, python):
    api.create("a"), api.create("b")
    code = f"""
import signal, time, watchgate
def reconcile(object, reads):
    signal.raise_signal(signal.SIGTERM)  # The kernel may pick any thread, as this does.
    while not controller._controller._stop_requested:
        time.sleep(0.01)
    print("finished with", len(reads.list("cm")))
controller = watchgate.Client().controller("cm", reconcile, namespace="{api.namespace}", workers=1)
controller.run()
"""
    program = python("-c", code)
    assert program.communicate(timeout=TIMEOUT) == ("finished with 2\n", "")
    assert program.returncode == 0


async def test_a_stop_waits_no_longer_than_the_grace_period(gateway, caplog):
    async def reconcile(object, reads):
        controller.stop()
        await asyncio.Event().wait()

    async with watchgate.AsyncClient(gateway.address) as client:
        controller = client.controller("ns", reconcile, name="default", grace_period=0.05)
        await controller.run()
    assert "abandoning 1 runs" in caplog.text
    assert controller.health().reason == "NOT_RUNNING"


@pytest.mark.parametrize(
    "options",
    [
        {"trigger_on": ["spec..size"]},
        {"trigger_on": ["metadata.labels.example.com/tier"]},
        {"owns": [watchgate.Query("cm", owner_uid="1")]},
        {"grace_period": -1},
    ],
)
def test_a_bad_option_is_named(client, options):
    with pytest.raises(watchgate.Error, match=next(iter(options))):
        client.controller("cm", print, **options)


def test_two_replicas_make_20_children_and_the_second_takes_over(api, python, cleanup, tmp_path):
    relay = Relay(api.url.removeprefix("https://"))
    cleanup.callback(relay.close)
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", f"https://{relay.address}")
    code = (SDK / "examples/replicated.py").read_text()
    code = code.replace("lease_duration=15", "lease_duration=6").replace(
        '("", 8081)', '("127.0.0.1", 0)'
    )
    code = code.replace("controller.run()", "print(probe.server_port); controller.run()")

    def replica(**variables):
        program = python("-c", code, NAMESPACE=api.namespace, **variables)
        port = program.stdout.readline().strip()
        assert port, program.stderr.read()
        session = requests.Session()
        session.trust_env = False
        eventually(lambda: session.get(f"http://127.0.0.1:{port}/readyz", timeout=TIMEOUT).ok)
        return program

    leader, standby = replica(KUBECONFIG=kubeconfig), replica()
    for n in range(20):
        api.create(f"owner-{n}", labels={"role": "owner"})
    eventually(lambda: len(api.children()) >= 20)

    relay.disconnect()
    assert "could not renew the Lease" in leader.communicate(timeout=TIMEOUT)[1]
    api.create("late", labels={"role": "owner"})
    eventually(lambda: any(c["metadata"]["labels"]["owner"] == "late" for c in api.children()))
    standby.terminate()
    assert standby.wait(TIMEOUT) == 0
    assert len(api.children()) == 21


def test_a_returned_delay_requeues_and_an_exit_reaches_the_caller(api, client):
    api.create("a")
    runs = []

    def reconcile(object, reads):
        runs.append(object)
        return 0.01 if len(runs) < 3 else sys.exit(7)

    with pytest.raises(SystemExit, match="7"):
        client.run_controller("cm", reconcile, namespace=api.namespace)
    assert client.list("cm", namespace=api.namespace) * 3 == runs


@pytest.mark.parametrize("owned", ["secerts", watchgate.Query("cm", label_selector="a b c")])
def test_a_mistake_in_owns_ends_the_controller(api, client, owned):
    api.create("owner")
    with pytest.raises(watchgate.Error, match="owns: "):
        client.controller("cm", print, namespace=api.namespace, owns=[owned]).run()


def test_an_object_that_is_recreated_during_on_delete_runs_once(api, client, start):
    runs, added = queue.Queue(), threading.Event()
    api.create("owner")

    def on_delete(_):
        api.create("owner"), api.create("fence")
        assert added.wait(TIMEOUT)

    def reconcile(object, reads):
        if object["metadata"]["name"] == "fence":
            added.set()
        else:
            runs.put(reads.cause.reasons)

    start(client.controller("cm", reconcile, namespace=api.namespace, on_delete=on_delete))
    assert runs.get(timeout=TIMEOUT) == {"STARTUP"}
    api.delete("owner")
    assert runs.get(timeout=TIMEOUT) == {"ADDED"}
    api.update("owner", "2")
    assert runs.get(timeout=TIMEOUT) == {"MODIFIED"}


def test_a_refusal_in_on_delete_shows_in_the_health(api, client, start):
    runs, refusals = queue.Queue(), [watchgate.Error("FORBIDDEN", "no")]
    api.create("owner")

    def on_delete(_):
        if refusals:
            raise refusals[0]

    query = watchgate.Query("cm", namespace=api.namespace)
    controller = start(client.controller(query, lambda *_: runs.put(1), on_delete=on_delete))
    runs.get(timeout=TIMEOUT)
    api.delete("owner")
    eventually(lambda: controller.health().reason == "FORBIDDEN")
    refusals.clear()
    eventually(lambda: controller.health().healthy)


def test_an_error_that_will_not_pass_ends_the_controller(client):
    with pytest.raises(watchgate.Error, match="nonesuch"):
        client.run_controller("nonesuch", print)


def test_the_reloader_stamps_a_deployment_when_its_sources_change(api, python):
    api.create("settings")
    container = {"name": "web", "image": "web", "envFrom": [{"configMapRef": {"name": "settings"}}]}
    pod = {"containers": [container], "volumes": [{"name": "v", "secret": {"secretName": "key"}}]}
    labels = {"app": "web"}
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    path = api.path("deployments", "apis/apps/v1")
    api.call("POST", path, {"metadata": {"name": "web"}, "spec": spec})
    reloader = python(SDK / "examples/reloader.py")

    def stamp():
        assert reloader.poll() is None, reloader.stderr.read()
        return api.call("GET", f"{path}/web")["spec"]["template"]["metadata"].get("annotations")

    original = eventually(stamp)
    api.update("settings", "2")
    updated = eventually(lambda: (now := stamp()) != original and now)
    api.create("key", "c2VjcmV0", "secrets")
    eventually(lambda: stamp() != updated)
    api.delete("key", "secrets"), api.update("settings", "1")
    eventually(lambda: stamp() == original)


def test_the_reloader_needs_at_most_15_lines_beyond_its_business_logic():
    text = (SDK / "examples/reloader.py").read_text()
    around = text.split("# Business logic.")[0] + text.split("# Wiring.")[1]
    assert len([line for line in around.splitlines() if line]) <= 15
