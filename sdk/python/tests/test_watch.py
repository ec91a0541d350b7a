import asyncio
import gc
import json
import weakref

import pytest
from support import TIMEOUT, brief, changes, eventually, until

import watchgate
from watchgate import _buffer, _transport


def test_a_watch_yields_the_objects_as_the_apiserver_has_them(api, client):
    first = api.create("a")
    watch = client.watch("configmaps", namespace=api.namespace)
    assert (next(watch).object, next(watch).type) == (first, "SYNCED")
    second = api.update("a", "2")
    api.delete("a")
    assert next(watch) == watchgate.Event("MODIFIED", second)
    deleted = next(watch)
    assert (brief(deleted), deleted.cause) == ("DELETED a", "DELETED")


def test_reads_see_a_write(api, client):
    a, b = api.create("a", labels={"app": "web"}), api.create("b")
    version = b["metadata"]["resourceVersion"]
    query = watchgate.Query(api_version="v1", kind="ConfigMap", namespace=api.namespace)
    assert client.get(query, name="b", min_resource_version=version, allow_stale=False) == b
    assert client.get(query, name="absent") is None
    listed = client.list(query)
    assert (listed, listed.stale) == ([a, b], False)
    assert int(listed.resource_version) >= int(version)
    assert client.list(query, label_selector="app=web") == [a]


def test_an_object_too_big_for_a_message_arrives_whole(api, client):
    watch = client.watch("cm", namespace=api.namespace)
    until(watch, "SYNCED")
    large = api.create("large", "<" * 1_000_000)  # JSON takes six bytes for each.
    assert next(watch).object == large
    assert client.get("cm", namespace=api.namespace, name="large") == large
    api.delete("large")
    assert next(watch).object["data"] == large["data"]


async def test_wait_until_sees_an_object_come_and_go(api, client, gateway):
    query = watchgate.Query("cm", namespace=api.namespace, name="a")
    with pytest.raises(TimeoutError):
        client.wait_until(query, bool, timeout=0.1)
    created = client.wait_until(query, lambda found: found or not api.create("a"))
    assert created["metadata"]["name"] == "a"
    for vague, missing in ({"name": ""}, "query.name: "), ({"namespace": ""}, "query.namespace: "):
        with pytest.raises(watchgate.Error, match=missing):
            client.wait_until(query, bool, **vague)
    async with watchgate.AsyncClient(gateway.address) as other:
        assert await other.wait_until(query, lambda found: not found or api.delete("a")) is None


def test_errors_name_their_cause(client):
    with pytest.raises(watchgate.Error, match="nonesuch") as raised:
        next(client.watch("nonesuch"))
    assert (raised.value.reason, raised.value.retry_after) == ("UNKNOWN_KIND", None)
    with pytest.raises(watchgate.Error, match="label_selector") as raised:
        client.list("pods", label_selector="a in (")
    assert raised.value.reason == "INVALID_QUERY"
    assert brief(next(client.watch("nonesuch", wait_for_kind=True))) == "PENDING UNKNOWN_KIND"


def test_a_lost_connection_resumes_without_a_gap(api, relay, connect):
    watch = connect(relay.address).watch("cm", namespace=api.namespace)
    until(watch, "SYNCED")
    relay.disconnect()
    assert until(watch, "STALE") == ["STALE DISCONNECTED"]
    api.create("a"), api.update("a", "2"), api.delete("a")
    relay.mend()
    seen = until(watch, "DELETED")
    assert changes(seen) == ["ADDED a", "MODIFIED a", "DELETED a"]
    assert "LIVE LOADED" in seen or until(watch, "LIVE") == ["LIVE LOADED"]


def test_a_restart_yields_exact_differences(api, start_gateway, connect):
    gateway = start_gateway()
    for name in "kept", "changed", "deleted", "recreated":
        api.create(name)
    watch = connect(gateway.address).watch("cm", namespace=api.namespace)
    until(watch, "SYNCED")
    gateway.kill()
    api.update("changed", "2"), api.delete("deleted"), api.delete("recreated")
    api.create("recreated")
    gateway.start()
    assert until(watch, "LIVE") == [
        "STALE DISCONNECTED",
        "MODIFIED changed",
        "DELETED recreated",
        "ADDED recreated",
        "DELETED deleted",
        "LIVE RESYNCED",
    ]


def test_a_silent_connection_is_replaced(api, relay, connect, monkeypatch):
    watch = connect(relay.address).watch("cm", namespace=api.namespace)
    until(watch, "SYNCED")
    monkeypatch.setattr(_transport, "HEARTBEAT_TIMEOUT", 1)
    api.create("heard")
    until(watch, "ADDED heard")
    relay.blackhole()
    api.create("missed")
    assert "went silent" in next(watch).condition.message
    assert changes(until(watch, "ADDED")) == ["ADDED missed"]


def test_clients_fail_over_to_a_unix_socket(api, start_gateway, connect, tmp_path_factory):
    socket = tmp_path_factory.mktemp("s") / "a b%41.sock"
    first, _ = start_gateway(), start_gateway(listen=f"unix:{socket}")
    watcher, reader = (connect(f"{first.address},unix:{socket}") for _ in range(2))
    watch = watcher.watch("cm", namespace=api.namespace)
    until(watch, "SYNCED")
    first.kill()
    created = api.create("a")
    assert changes(until(watch, "ADDED")) == ["ADDED a"]
    assert reader.list("cm", namespace=api.namespace) == [created]


def test_a_read_gives_up_but_a_watch_is_pending(relay, connect):
    relay.disconnect()
    client = connect(relay.address)
    with pytest.raises(watchgate.Error, match=relay.address) as raised:
        client.get("namespace", name="default")
    assert raised.value.reason == "DISCONNECTED"
    assert brief(next(client.watch("pods"))) == "PENDING DISCONNECTED"


def test_an_unread_watch_stops_receiving_and_loses_nothing(api, client, monkeypatch):
    monkeypatch.setattr(_buffer, "CAPACITY", 1)
    unread, read = (client.watch("cm", namespace=api.namespace) for _ in range(2))
    until(unread, "SYNCED")
    for name in "abcde":
        api.create(name)
        until(read, f"ADDED {name}")
    assert len(unread._stream._buffer) < 5
    assert until(unread, "ADDED e") == [f"ADDED {name}" for name in "abcde"]


def test_streams_end_when_closed_or_dropped(api, client):
    closed, dropped, left = (client.watch("cm", namespace=api.namespace) for _ in range(3))
    closed.close()
    closed.close()
    assert list(closed) == []

    task = dropped._stream._task
    del dropped
    eventually(task.done)

    until(left, "SYNCED")
    with pytest.raises(TimeoutError):
        left.next(timeout=0)
    client.close()
    assert list(left) == []
    with pytest.raises(watchgate.Error, match="closed"):
        client.list("pods")


async def test_a_failed_stream_is_freed(gateway):
    async with watchgate.AsyncClient(gateway.address) as client:
        watch = client.watch("nonesuch")
        with pytest.raises(watchgate.Error, match="nonesuch"):
            await anext(watch)
        freed = weakref.ref(watch)
        del watch
    gc.collect()
    assert freed() is None


async def test_a_cancelled_wait_loses_nothing(api, gateway):
    async with (
        watchgate.AsyncClient(gateway.address) as client,
        client.watch("cm", namespace=api.namespace) as watch,
    ):
        assert (await anext(watch)).type == "SYNCED"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(watch), 0.01)
        created = api.create("a")
        assert (await asyncio.wait_for(anext(watch), TIMEOUT)).object == created
    # gRPC's own task for the cancelled call ends a moment later.
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    assert [event async for event in watch] == []


def test_queries_narrow(api, start_gateway, connect):
    gateway = start_gateway()
    client = connect(gateway.address)
    api.create("a", "yes"), api.create("b", "no")
    query = watchgate.Query("cm", namespace=api.namespace)
    [found] = client.list(query, filter="object.data.value == 'yes'", view="metadata")
    assert (found["metadata"]["name"], "data" in found) == ("a", False)
    shards = [client.list(query, shard=(index, 2)) for index in range(2)]
    assert sorted(item["metadata"]["name"] for shard in shards for item in shard) == ["a", "b"]

    watch = client.watch(query, fields="data.value")
    assert "managedFields" not in json.dumps(next(watch).object)
    until(watch, "SYNCED")
    gateway.kill()
    api.label("a", unseen="yes"), api.update("b", "maybe")
    gateway.start()
    assert changes(until(watch, "LIVE")) == ["MODIFIED b"]
