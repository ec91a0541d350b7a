"""The parts that do no I/O."""

import asyncio
import json

import pytest

from watchgate import Client, Condition, Error, Observer, Query, TrackEvent, fake
from watchgate._address import parse_addresses
from watchgate._buffer import MergingBuffer
from watchgate._mirror import Mirror
from watchgate._query import from_wire, to_wire
from watchgate._queue import WorkQueue
from watchgate._references import References, requests
from watchgate._retry import Retry
from watchgate._settings import Settings
from watchgate._writes import Writes, kind_version
from watchgate.v1 import event_pb2 as pb
from watchgate.v1.ack_pb2 import MODE_ADD
from watchgate.v1.track_pb2 import TrackResponse
from watchgate.v1.watch_service_pb2 import WatchRequest


def wire_event(word):
    if word in "[]":
        return pb.Event(snapshot={}) if word == "[" else pb.Event(synced={})
    if word.startswith("~"):
        return pb.Event(fragment={"json": word[1:]})
    if word.startswith("="):
        return pb.Event(kept={"fingerprints": [int(word[1:], 16)]})
    if ":" in word:
        state, reason = word.split(":")
        return pb.Event(condition={"state": getattr(pb, f"STATE_{state}", 99), "reason": reason})
    name, uid, version = word
    text = json.dumps({"metadata": {"name": name, "uid": uid, "resourceVersion": version}})
    return pb.Event(added={"name": name, "uid": uid, "json": text, "fingerprint": int(word, 16)})


def play(mirror, script):
    """`[ ]` is a snapshot, `a12` a name, UID and version, `=a12` that kept, `!` a disconnect."""
    events = []
    for word in script.split():
        if word == "!":
            events += mirror.disconnect(Error("DISCONNECTED"))
        else:
            events += mirror.apply([wire_event(word)], "")
    return " ".join(map(describe, events))


def describe(event):
    if event.condition:
        return f"{event.condition.state}:{event.condition.reason}"
    sign = {"ADDED": "+", "MODIFIED": "~", "DELETED": "-", "SYNCED": "synced"}[event.type]
    word = sign + "".join(event.object.get("metadata", {}).values())
    return f"{word}:{event.cause}" if event.cause else word


@pytest.mark.parametrize(
    ("held", "script", "expected"),
    [
        (
            "a11 b11 c11 d11",
            "[ a11 b12 d21 e11 ]",
            "~b12 -d11:INFERRED +d21 +e11 -c11:MISSING LIVE:RESYNCED",
        ),
        ("a11 b11", "[ a11 ! ! [ b11 ]", "STALE:DISCONNECTED -a11:MISSING LIVE:RESYNCED"),
        ("", "[ a11 [ ]", "+a11 -a11:MISSING LIVE:RESYNCED"),
        ("a11 b11 c11", "[ =a11 b12 ]", "~b12 -c11:MISSING LIVE:RESYNCED"),
        ("a11", "[ =a11 ! [ ]", "STALE:DISCONNECTED -a11:MISSING LIVE:RESYNCED"),
        ("a11", "! LIVE:RELISTED ]", "STALE:DISCONNECTED LIVE:RELISTED"),
        ("", "~x [ a11", "+a11"),
        ("", "~x ! a11", "STALE:DISCONNECTED +a11"),
        ("", "! ]", "STALE:DISCONNECTED LIVE:LOADED"),
        ("", "! STALE:X ]", "STALE:DISCONNECTED STALE:X"),
        ("a11", "! PENDING:X", "STALE:DISCONNECTED STALE:X"),
        ("", "NOVEL:X", ""),
        ("", "[ LIVE:FORBIDDEN ] LIVE:LOADED", "LIVE:RESYNCED LIVE:FORBIDDEN LIVE:LOADED"),
        ("", "LIVE:FORBIDDEN [ ]", "LIVE:FORBIDDEN LIVE:RESYNCED LIVE:FORBIDDEN"),
        ("", "! LIVE:FORBIDDEN ]", "STALE:DISCONNECTED LIVE:FORBIDDEN"),
        ("", "LIVE:FORBIDDEN ! ]", "LIVE:FORBIDDEN STALE:DISCONNECTED LIVE:LOADED"),
        ("a11", "[ a12 STALE:X ] LIVE:LOADED", "~a12 STALE:X LIVE:RESYNCED"),
        ("a11", "[ a12 STALE:X ] ! ]", "~a12 STALE:X STALE:DISCONNECTED LIVE:RESYNCED"),
        ("a11", "STALE:X [ LIVE:LOADED ]", "STALE:X -a11:MISSING LIVE:RESYNCED"),
        (
            "a11",
            "! PENDING:UNKNOWN_KIND [ LIVE:LOADED ]",
            "STALE:DISCONNECTED PENDING:UNKNOWN_KIND -a11:UNSERVED LIVE:LOADED synced",
        ),
    ],
)
def test_the_mirror_yields_exact_differences(held, script, expected):
    mirror = Mirror(Query())
    play(mirror, f"[ {held} ]")
    assert play(mirror, script) == expected


@pytest.mark.parametrize("query", [Query(fields="data"), Query(view="metadata")])
def test_a_narrowed_snapshot_ignores_a_new_version_alone(query):
    assert play(Mirror(query), "[ a11 ] [ a12 ]") == "+a11 synced LIVE:RESYNCED"


def test_held_has_the_last_fingerprints_that_fit():
    mirror = Mirror(Query())
    mirror.apply([pb.Event(added={"name": "from an older gateway", "json": "{}"})], "")
    assert (mirror.fingerprints(), mirror.resync.drop_held()) == ([], False)
    play(mirror, "[ a11 ]")
    assert (mirror.fingerprints(), mirror.resync.drop_held()) == ([0xA11], True)
    assert (mirror.fingerprints(), mirror.resync.drop_held()) == ([], False)
    play(mirror, "[ a12 !")
    assert mirror.fingerprints() == [0xA12]
    request = WatchRequest(held=mirror.resync.held(range(1 << 20)))
    assert 3 << 20 < request.ByteSize() < (4 << 20) - (128 << 10)


def test_a_namesake_under_a_new_query_proves_no_deletion():
    mirror = Mirror(Query("cm"))
    play(mirror, "[ a11 ]")
    mirror.switch_to(Query("secrets"))
    assert play(mirror, "[ a21 ]") == "-a11:MISSING +a21 synced"


def test_a_query_survives_the_wire():
    query = Query("po", name="a", filter="true", view="metadata", fields="spec", shard=[0, 2])
    assert {from_wire(to_wire(query))} == {query}
    assert repr(Query("po", fields=["spec"])) == "Query(resource='po', fields=('spec',))"


def test_a_list_of_namespaces_never_selects_more_than_it_names():
    assert Query("po", namespaces=["web", "shop", "web"]) == Query("po", namespace="shop,web")
    for bad in [], "", [" "], ["shop", "*"], ["shop,web"]:
        with pytest.raises(Error, match="namespaces: "):
            Query("po", namespaces=bad)
    with pytest.raises(Error, match="together with namespace"):
        Query("po", namespace="shop", namespaces=["web"])


def test_a_mistyped_query_names_its_field():
    with pytest.raises(TypeError, match="label_selector takes a str, not dict"):
        Query("pods", label_selector={"app": "web"})
    with pytest.raises(Error, match="view: 'tiny'"):
        Query("pods", view="tiny")
    with pytest.raises(Error, match="shard"):
        Query("pods", shard=(-1, 2))


def test_addresses_parse_as_people_type_them():
    text = "gw, :1,http://gw:2/ ,https://gw:3,dns:///gw:4,[::1]:5,unix:///a.sock,"
    assert [(a.text, a.tls, a.local) for a in parse_addresses(text, tls=False)] == [
        ("gw:7443", False, False),
        ("localhost:1", False, True),
        ("gw:2", False, False),
        ("gw:3", True, False),
        ("gw:4", False, False),
        ("[::1]:5", False, True),
        ("unix:/a.sock", False, True),
    ]
    assert [a.tls for a in parse_addresses("gw,http://gw,unix:a", tls=True)] == [True, False, False]


@pytest.mark.parametrize("bad", ["", "gw:port", "gw:70000", "ftp://gw", "gw/a", "unix:", "me@gw"])
def test_a_bad_address_is_refused(bad):
    with pytest.raises(Error, match="is not a gateway address"):
        parse_addresses(bad, tls=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"token": "secret"}, "in plaintext"),
        ({"token": "secret\nwords"}, "one word"),
        ({"token": "secret", "token_file": __file__}, "not both"),
        ({"token_file": f"{__file__}.absent"}, "cannot read"),
        ({"ca_file": __file__}, "no PEM certificate"),
        ({"cert_file": __file__}, "both cert_file and key_file"),
        ({"cert_file": __file__, "key_file": __file__}, "not a PEM certificate and its key"),
    ],
)
def test_bad_settings_are_refused_before_connecting(options, cause):
    with pytest.raises(Error, match=cause) as raised:
        Client("gateway.invalid", **options)
    assert raised.value.reason == "INVALID_CONFIG"
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("token", ["t.1", "\ufefft.1\r\n", " Bearer t.1 "])
def test_tokens_work_as_editors_and_shells_leave_them(token):
    assert Settings("unix:a", token=token).metadata() == (("authorization", "Bearer t.1"),)


def test_delays_grow_and_follow_advice():
    retry = Retry()
    delays = [retry.delay_after(Error("DRAINING")) for _ in range(2000)]
    assert delays[0] <= 0.05
    assert max(delays) <= 5
    assert delays[-1] >= 2.5
    assert retry.delay_after(Error("LIMIT_EXCEEDED", retry_after=30)) > 30
    with pytest.raises(Error):
        retry.delay_after(Error("LIMIT_EXCEEDED"))


def test_a_refused_token_is_retried_once_per_stream_that_worked():
    retry, refused = Retry(), Error("UNAUTHENTICATED")
    retry.delay_after(refused)
    retry.worked()
    retry.delay_after(refused)
    with pytest.raises(Error):
        retry.delay_after(refused)


def test_a_reconnect_restores_what_is_left_of_each_lease():
    now = 0
    references, observer = References(clock=lambda: now), Observer("n", "o")
    for name, lease in ("short", 2), ("long", 10):
        [request] = requests(observer, MODE_ADD, [Query(name=name)], lease)
        references.apply(request, {}, restoring=False)
    now = 3
    [request] = references.restore()
    assert ([r.name for r in request.references], request.lease.seconds) == (["long"], 7)
    assert references.buffer.pop() == TrackEvent("EXPIRED", observer, (Query(name="short"),))


def test_reads_need_the_highest_version_until_a_relist():
    references, observer, query = References(), Observer("n", "o"), Query("cm", name="a")
    [request] = requests(observer, MODE_ADD, [query], 60)
    references.apply(request, {}, restoring=False)

    def needed_after(version, reason=""):
        news = {"observer": request.observer, "resource_version": version}
        event = {"trigger": news | {"references": request.references}}
        if reason:
            live = {"state": pb.STATE_LIVE, "reason": reason}
            event = {"condition": news | {"reference": to_wire(query), "condition": live}}
        references.receive(TrackResponse(events=[event]), None)
        return references.version_for(observer, query)

    assert [needed_after(version) for version in ("99", "100", "98")] == ["99", "100", "100"]
    assert needed_after("97", "LOADED") == "100"
    assert needed_after("50", "RELISTED") == "50"


def test_writes_keep_the_highest_version_of_64_kinds_and_old_ones_can_be_dropped():
    now, observer = 0, Observer("n", "o")
    writes = Writes(clock=lambda: now)

    def record(kind, version):
        object = {"apiVersion": "v1", "kind": kind, "metadata": {"resourceVersion": version}}
        writes.record(observer, kind_version(object))

    for n in range(100):
        record(f"Kind{n}", "1")
    assert len(writes.of(observer)) == 64
    now = 61
    record("Pod", "100"), record("Pod", "99")
    writes.drop_old(observer)
    assert [(w.kind, w.resource_version) for w in writes.of(observer)] == [("Pod", "100")]


def test_a_controller_backs_off_from_a_refusal_but_not_from_a_wrong_query():
    retry = Retry(retry_refusals=True)
    delays = [retry.delay_after(Error("FORBIDDEN")) for _ in range(20)]
    assert 0.4 <= delays[0] <= 0.8
    assert 15 <= delays[-1] <= 30
    with pytest.raises(Error):
        retry.delay_after(Error("INVALID_QUERY"))


async def test_the_fakes_need_no_gateway():
    watch, blocking, object = fake.AsyncWatch(), fake.Watch(), {"metadata": {"name": "a"}}
    for one in watch, blocking:
        one.add(object), one.synced(), one.end()
    assert [event.type async for event in watch] == ["ADDED", "SYNCED"]
    with blocking:
        assert [event.type for event in blocking] == ["ADDED", "SYNCED"]
    assert blocking.closed

    reads = fake.AsyncReads({Query("cm"): [object], Query("cm", name="b"): []})
    assert (await reads.list("cm"), await reads.get("cm", name="b")) == ([object], None)
    with pytest.raises(AssertionError, match="secrets"):
        await reads.list("secrets")


def test_unread_tracker_events_merge_to_the_newest():
    buffer, observers = MergingBuffer(), [Observer("", name) for name in "abc"]

    def event(observer, n):
        return TrackEvent("CONDITION", observer, condition=Condition("LIVE", str(n)))

    buffer.put(event(observer, n) for n in range(3000) for observer in observers)
    buffer.forget(observers[1])
    read = list(iter(buffer.pop, None))
    assert len(read) < 1024
    assert read[-2:] == [event(observers[2], 2999), event(observers[0], 2999)]
    assert observers[1] not in {event.observer for event in read}


async def test_the_queue_deduplicates_and_never_shares_a_key():
    queue = WorkQueue()
    for key in "aaba":
        queue.add(key)
    assert await queue.take() == "a"
    for key in "aac":
        queue.add(key)
    assert [await queue.take(), await queue.take()] == ["b", "c"]
    queue.succeeded("a")
    queue.add("d")
    assert [await queue.take(), await queue.take()] == ["a", "d"]


async def test_the_queue_backs_off_until_a_success():
    queue, delays = WorkQueue(), []
    for _ in range(20):
        queue.add("a")
        delays.append(queue.failed(await queue.take()))
    assert delays[0] < delays[2] < delays[4] < 150 <= delays[-1] <= 300
    queue.add_after("a", 0)
    queue.succeeded(await asyncio.wait_for(queue.take(), 60))
    queue.add("a")
    assert queue.failed(await queue.take()) <= 0.05
