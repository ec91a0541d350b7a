import logging
import queue
import threading

from support import TIMEOUT, Api, eventually, until
from test_security import Account

import watchgate


def set_team(api, team):
    api.call("PATCH", f"/api/v1/namespaces/{api.namespace}", {"metadata": {"labels": {"t": team}}})


def names(objects):
    return sorted(object["metadata"]["name"] for object in objects)


def test_a_namespace_takes_its_objects_away_and_brings_them_back(api, client):
    created, query = api.create("a"), watchgate.Query("cm", namespace_selector=f"t={api.namespace}")
    watch, tracker = client.watch(query), client.tracker()
    observer = watchgate.Observer("default", "o")
    assert until(watch, "SYNCED") == ["SYNCED"]
    tracker.track(observer, query)
    assert tracker.next(TIMEOUT).cause == "CATCH_UP"

    for team, type in (api.namespace, "ADDED"), ("other", "DELETED"), (api.namespace, "ADDED"):
        set_team(api, team)
        event, trigger = watch.next(TIMEOUT), tracker.next(TIMEOUT)
        assert (event.type, event.object) == (type, created)
        assert (trigger.cause, trigger.references) == (type, (query,))
    with tracker.reconciling(observer) as reads:
        assert reads.list(query) == [created]


async def test_a_list_and_an_owner_select_but_do_not_escape_confinement(api, client, gateway):
    away, home = Api(client), Api(client)
    owner = api.create("owner")["metadata"]
    away.create("owned"), home.create("home"), set_team(away, away.namespace)
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["uid"]}
    patch = {"metadata": {"ownerReferences": [reference]}}
    version = away.call("PATCH", away.path("configmaps/owned"), patch)["metadata"]
    both, observer = [api.namespace, away.namespace], watchgate.Observer(home.namespace, "o")
    owned = watchgate.Query("cm", namespaces=both, owner_uid=owner["uid"])
    assert names(client.list(owned, min_resource_version=version["resourceVersion"])) == ["owned"]

    async with watchgate.AsyncClient(gateway.address) as client, client.tracker() as tracker:
        async with tracker.reconciling(observer) as reads:
            assert names(await reads.list("cm", namespaces=both)) == ["owned", "owner"]
            assert names(await reads.list(owned)) == ["owned"]
        async with tracker.reconciling(observer, confined=True) as reads:
            assert names(await reads.list("cm", namespaces=both)) == ["home"]
            assert names(await reads.list("cm", namespace_selector="t")) == ["home"]


def test_a_controller_warns_of_a_refused_namespace(api, client, start_gateway, connect, caplog):
    closed, account = Api(client), Account(api)
    for tenant in api, closed:
        tenant.create("a"), set_team(tenant, api.namespace)
    account.allow_namespaces()
    client = connect(start_gateway("--auth", "kubernetes").address, token=account.token)
    query, seen = watchgate.Query("cm", namespace_selector=f"t={api.namespace}"), queue.Queue()
    assert closed.namespace in client.list(query).left_out

    arguments = query, lambda object, _: seen.put(object["metadata"]["namespace"])
    threading.Thread(target=client.run_controller, args=arguments, daemon=True).start()
    assert seen.get(timeout=TIMEOUT) == api.namespace
    [(_, level, message)] = eventually(lambda: caplog.record_tuples)
    assert (level, closed.namespace in message) == (logging.WARNING, True)
