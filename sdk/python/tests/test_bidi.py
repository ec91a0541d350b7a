"""The tracker and the registrar."""

import asyncio

import pytest
from support import TIMEOUT, brief, changes

import watchgate
from watchgate import Observer, Query, _bidi, _buffer
from watchgate._transport import Transport


def trigger(tracker):
    while (event := tracker.next(TIMEOUT)).type != "TRIGGER":
        pass
    return event.cause, event.object["metadata"]["name"]


def until(registrar, last):
    seen = []
    while last not in seen:
        id, event = registrar.next(TIMEOUT)
        seen.append(f"{brief(event)} in {id}")
    return seen


def test_a_tracker_fires_for_what_is_tracked(api, client):
    tracker, observer = client.tracker(), Observer(api.namespace, "web")
    a, b, bad = Query("cm", name="a"), Query("cm", name="b"), Query("cm")
    refused = tracker.replace(observer, [a, bad, b])
    assert {query: error.reason for query, error in refused.items()} == {bad: "INVALID_QUERY"}
    assert {trigger(tracker), trigger(tracker)} == {("CATCH_UP", "a"), ("CATCH_UP", "b")}
    tracker.untrack(observer, a)
    assert tracker.tracked(observer) == {b}
    api.create("a"), api.create("b"), api.update("b", "2"), api.delete("b")
    while (fired := trigger(tracker)) != ("DELETED", "b"):
        assert fired in {("ADDED", "b"), ("MODIFIED", "b")}
    with pytest.raises(watchgate.Error, match="name"):
        tracker.track(observer, bad)
    tracker.forget(observer)
    assert tracker.tracked(observer) == set()


@pytest.mark.parametrize("bad", [Observer("n", ""), Observer("n", "é" * 513)], ids=["no", "long"])
def test_a_bad_observer_leaves_the_others_tracked(api, client, bad):
    tracker, observer = client.tracker(), Observer(api.namespace, "web")
    tracker.track(observer, "cm", name="a")
    assert trigger(tracker) == ("CATCH_UP", "a")
    with pytest.raises(watchgate.Error, match="observer"):
        tracker.track(bad, "cm", name="a")
    api.create("a")
    assert trigger(tracker) == ("ADDED", "a")


async def test_reads_give_up_a_version_that_the_cluster_cannot_reach(api, gateway, monkeypatch):
    written, observer, query = api.create("a"), Observer(api.namespace, "o"), Query("cm", name="a")
    monkeypatch.setattr(Transport, "retrying", lambda _, attempt: attempt())
    async with watchgate.AsyncClient(gateway.address) as client, client.tracker() as tracker:
        await tracker.track(observer, query)
        for version in "999999999999", written["metadata"]["resourceVersion"]:
            tracker._references._note_version(observer, query, version)
        async with tracker.reconciling(observer) as reads:
            with pytest.raises(watchgate.Error) as raised:
                await reads.get(query)
            assert raised.value.reason == "NOT_CAUGHT_UP"
            assert await reads.get(query) == written


def test_a_read_triggers_only_when_its_answer_changes(api, relay, connect):
    tracker, observer = connect(relay.address).tracker(), Observer(api.namespace, "web")
    version = api.create("a")["metadata"]["resourceVersion"]
    with tracker.reconciling(observer) as reads:
        assert reads.get("cm", name="a", min_resource_version=version, allow_stale=False)
        assert reads.list("secrets", min_resource_version="0", allow_stale=False) == []
        with pytest.raises(watchgate.Error, match="min_resource_version"):
            reads.list("secrets", min_resource_version="x")
    api.update("a", "2")
    assert trigger(tracker) == ("MODIFIED", "a")

    # A whole kind, which `track` would reject, can be kept and is restored.
    assert tracker.replace(observer, [Query("secrets", namespace=api.namespace)]) == {}
    relay.disconnect(), relay.mend()
    assert trigger(tracker) == ("CATCH_UP", "")
    api.create("key", "c2VjcmV0", "secrets")
    assert trigger(tracker) == ("ADDED", "key")


def test_a_failed_read_is_a_dependency_too(api, client):
    tracker, observer = client.tracker(), Observer(api.namespace, "web")
    with tracker.reconciling(observer) as reads, pytest.raises(watchgate.Error, match="nonesuch"):
        reads.list("nonesuch")
    assert tracker.tracked(observer) == {Query("nonesuch", namespace=api.namespace)}


def test_a_write_is_remembered_until_its_observer_is_forgotten(api, client):
    tracker, observer, written = client.tracker(), Observer(api.namespace, "web"), api.create("a")
    with tracker.reconciling(observer) as reads:
        reads.wrote(written)
        for bad in None, {"kind": "Status", "metadata": {}}, {"metadata": written["metadata"]}:
            with pytest.raises(watchgate.Error, match="wrote: "):
                reads.wrote(bad)
    assert len(tracker._tracker._writes.of(observer)) == 1
    tracker.forget(observer)
    assert tracker._tracker._writes.of(observer) == []


def test_a_confined_reference_stays_in_the_observer_s_namespace(api, client):
    tracker, observer = client.tracker(), Observer(api.namespace, "web")
    foreign = Query("cm", namespace="kube-system", name="a")
    tracker.track(observer, foreign, confined=True)
    assert tracker.replace(observer, [foreign], confined=True) == {}
    assert tracker.tracked(observer) == {Query("cm", namespace=api.namespace, name="a")}
    tracker.untrack(observer, foreign, confined=True)
    assert tracker.tracked(observer) == set()


async def test_if_watching_and_changes_exclude_each_other(api, gateway):
    async with watchgate.AsyncClient(gateway.address) as client:
        registrar = client.registrar("test")
        adding = asyncio.create_task(registrar.add("a", "cm", namespace=api.namespace))
        await asyncio.sleep(0)
        adding.cancel()  # It applies all the same.
        async with registrar.if_watching("a") as watching:
            removing = asyncio.create_task(registrar.remove("a"))
            await client.get("ns", name="default")
            assert (watching, removing.done(), [*registrar.watched()]) == (True, False, ["a"])
        async with registrar.if_watching("a") as watching:
            assert not watching


def test_a_registrar_s_name_is_taken_while_it_runs(client):
    with client.registrar("test") as registrar:
        with pytest.raises(watchgate.Error, match="'test' is already running"):
            client.registrar("test")
        with registrar.if_watching("a") as watching:
            assert not watching
        registrar.remove("a")
    client.registrar("test")
    client.registrar("test")


def test_a_replacement_too_large_for_one_request_renews_without_firing(api, client):
    tracker, observer = client.tracker(), Observer(api.namespace, "web")
    many = [Query("cm", name=f"{n}{'n' * 60_000}") for n in range(80)]
    assert tracker.replace(observer, many) == {}
    assert len({trigger(tracker) for _ in many}) == len(many)
    kept = [*many[1:], Query("cm", name="new")]
    assert tracker.replace(observer, kept) == {}
    assert trigger(tracker) == ("CATCH_UP", "new")
    assert tracker.tracked(observer) == set(kept)


def test_a_lease_expires(api, client):
    tracker, observer = client.tracker(lease=0.1), Observer(api.namespace, "web")
    tracker.track(observer, "cm", name="a")
    expired = next(event for event in tracker if event.type == "EXPIRED")
    assert (expired.observer, expired.references) == (observer, (Query("cm", name="a"),))
    assert tracker.tracked(observer) == set()


def test_only_a_finished_reconcile_drops_references(api, client):
    tracker, observer = client.tracker(), Observer(api.namespace, "web")
    with tracker.reconciling(observer) as reads:
        assert reads.get("cm", name="a") is None
    with pytest.raises(TypeError), tracker.reconciling(observer) as reads:
        reads.get("cm", name="b")["data"]
    assert {query.name for query in tracker.tracked(observer)} == {"a", "b"}
    with tracker.reconciling(observer, confined=True) as reads:
        assert reads.list("cm", namespace="kube-system") == []
    assert [query.namespace for query in tracker.tracked(observer)] == [api.namespace]


def test_both_register_again_after_a_restart(api, start_gateway, connect):
    gateway = start_gateway()
    client, observer = connect(gateway.address), Observer(api.namespace, "web")
    tracker, registrar = client.tracker(), client.registrar("test")
    api.create("kept"), api.create("doomed")
    tracker.track(observer, "cm", name="new")
    registrar.add("maps", "cm", namespace=api.namespace)
    assert trigger(tracker) == ("CATCH_UP", "new")
    until(registrar, "SYNCED in maps")

    gateway.kill()
    api.delete("doomed")
    gateway.start()
    assert [next(tracker).condition.state for _ in range(2)] == ["STALE", "LIVE"]
    assert trigger(tracker) == ("CATCH_UP", "new")
    api.create("new")
    assert trigger(tracker) == ("ADDED", "new")
    seen = until(registrar, "LIVE RESYNCED in maps")
    seen += [] if "ADDED new in maps" in seen else until(registrar, "ADDED new in maps")
    assert sorted(changes(seen)) == ["ADDED new in maps", "DELETED doomed in maps"]


def test_a_request_made_in_an_outage_applies_after_it(api, relay, connect):
    relay.disconnect()
    registrar = connect(relay.address).registrar("test", timeout=0.2)
    with pytest.raises(TimeoutError):
        registrar.add("maps", "cm", namespace=api.namespace)
    relay.mend()
    assert until(registrar, "SYNCED in maps") == ["SYNCED in maps"]


def test_a_registrar_changes_its_set(api, client):
    api.create("a"), api.create("b")
    a, b = (Query("cm", namespace=api.namespace, name=name) for name in "ab")
    registrar = client.registrar("test")
    refused = registrar.replace({"x": a, "bad": Query("cm", label_selector="(")})
    assert {id: error.reason for id, error in refused.items()} == {"bad": "INVALID_QUERY"}
    assert changes(until(registrar, "SYNCED in x"))[-1] == "ADDED a in x"

    registrar.add("gone", a)
    registrar.remove("gone")
    registrar.add("x", b)
    seen = until(registrar, "SYNCED in x")
    assert changes(seen)[-2:] == ["ADDED b in x", "DELETED a in x"]
    assert not any(word.endswith("gone") for word in seen)

    assert registrar.replace({"x": b, "y": a}) == {}
    assert until(registrar, "SYNCED in y") == ["ADDED a in y", "SYNCED in y"]
    assert registrar.watched() == {"x": b, "y": a}


def test_unread_events_delay_no_answer_until_there_are_too_many(api, client, monkeypatch):
    monkeypatch.setattr(_buffer, "CAPACITY", 1)
    monkeypatch.setattr(_bidi, "_MAX_UNREAD", 5)
    registrar = client.registrar("test", timeout=TIMEOUT)

    def add_until_refused():
        for id in range(10_000):
            registrar.add(str(id), "cm", namespace=api.namespace)

    with pytest.raises(watchgate.Error, match="unread events"):
        add_until_refused()
    answered = len(registrar.watched())
    assert answered >= 5
    until(registrar, f"SYNCED in {answered}")


async def test_closing_releases_every_caller(relay):
    relay.disconnect()
    async with watchgate.AsyncClient(relay.address) as client:
        tracker = client.tracker()
        forgets = (tracker.forget(Observer("", str(n))) for n in range(2000))
        calls = asyncio.gather(*forgets, return_exceptions=True)
        assert (await anext(tracker)).condition.state == "STALE"
    assert {error.reason for error in await calls} == {"CLOSED"}
