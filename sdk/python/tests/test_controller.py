import asyncio
import queue
import sys
import threading

import pytest
from support import SDK, TIMEOUT, eventually

import watchgate
from watchgate._controller import Controller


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


async def test_nothing_runs_before_the_sync_and_deleted_objects_are_forgotten(api, gateway):
    events, runs = asyncio.Queue(), asyncio.Queue()
    early, owner = api.create("early"), api.create("owner")

    async def watch():
        while True:
            yield await events.get()
            events.task_done()

    async def reconcile(object, reads):
        await reads.get("cm", name="dependency")
        runs.put_nowait(object)

    async with watchgate.AsyncClient(gateway.address) as client, client.tracker() as tracker:
        running = asyncio.create_task(Controller(watch(), tracker, reconcile, False).run(1))
        events.put_nowait(watchgate.Event("ADDED", early))
        await events.join()
        await tracker.forget(watchgate.Observer("", "a round trip, in which a worker could start"))
        for type, object in ("DELETED", early), ("ADDED", owner), ("SYNCED", {}):
            events.put_nowait(watchgate.Event(type, object))
        assert await runs.get() == owner
        assert tracker.tracked(watchgate.Observer.of(owner))

        events.put_nowait(watchgate.Event("DELETED", owner))
        await asyncio.to_thread(
            eventually, lambda: not tracker.tracked(watchgate.Observer.of(owner))
        )
        running.cancel()


def test_a_returned_delay_requeues_and_an_exit_reaches_the_caller(api, client):
    api.create("a")
    runs = []

    def reconcile(object, reads):
        runs.append(object)
        return 0.01 if len(runs) < 3 else sys.exit(7)

    with pytest.raises(SystemExit, match="7"):
        client.run_controller("cm", reconcile, namespace=api.namespace)
    assert client.list("cm", namespace=api.namespace) * 3 == runs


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
