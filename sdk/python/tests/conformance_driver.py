"""The Python SDK's driver for the conformance suite, described in tests/conformance/README.md."""

import asyncio
import json
import sys

import watchgate


def emit(id, type, **members):
    print(json.dumps({"id": id, "type": type, **members}), flush=True)


def emit_event(id, event):
    if event.condition:
        emit(id, "CONDITION", state=event.condition.state, reason=event.condition.reason)
    elif event.error:
        emit(id, "ERROR", reason=event.error.reason)
    elif event.object:
        emit(id, event.type, object=event.object)
    else:
        emit(id, event.type)


def as_query(members):
    renamed = {"labelSelector": "label_selector"}
    return watchgate.Query(**{renamed.get(k, k): v for k, v in members.items()})


def query_of(command):
    return as_query(command["query"])


class Driver:
    def __init__(self, command, tasks):
        self.client = watchgate.AsyncClient(
            command["server"],
            ca_file=command.get("ca"),
            cert_file=command.get("cert"),
            key_file=command.get("key"),
            token_file=command.get("tokenFile"),
        )
        self.tasks = tasks
        self.watches = {}
        self.registrar, self.registered = None, set()
        # By lease: the tracker, and the ids of its observers.
        self.trackers = {}

    async def run(self, command):
        id = command["id"]
        try:
            await getattr(self, command["op"])(id, command)
        except watchgate.Error as error:
            if error.reason != "CLOSED":
                emit(id, "ERROR", reason=error.reason)

    async def watch(self, id, command):
        wait = command.get("waitForKind", False)
        self.watches[id] = self.client.watch(query_of(command), wait_for_kind=wait)
        async for event in self.watches[id]:
            emit_event(id, event)

    async def stop(self, id, command):
        await self.watches.pop(id).close()
        emit(id, "STOPPED")

    async def register(self, id, command):
        await self.the_registrar().add(id, query_of(command))
        self.registered.add(id)

    async def unregister(self, id, command):
        await self.the_registrar().remove(id)
        self.registered.discard(id)
        emit(id, "STOPPED")

    async def replaceWatches(self, id, command):  # noqa: N802
        watches = {entry: as_query(query) for entry, query in command["watches"].items()}
        rejected = await self.the_registrar().replace(watches)
        self.registered.clear()
        self.registered.update(watches.keys() - rejected.keys())
        for entry, error in rejected.items():
            emit(entry, "ERROR", reason=error.reason)
        emit(id, "REPLACED")

    async def track(self, id, command):
        tracker, ids = self.the_tracker(command.get("lease"))
        await tracker.track(watchgate.Observer("", id), query_of(command))
        ids.add(id)

    async def replace(self, id, command):
        tracker, ids = self.the_tracker(None)
        queries = map(as_query, command["queries"])
        for error in (await tracker.replace(watchgate.Observer("", id), queries)).values():
            emit(id, "ERROR", reason=error.reason)
        ids.add(id)
        emit(id, "REPLACED")

    async def reconcile(self, id, command):
        tracker, ids = self.the_tracker(None)
        observer = watchgate.Observer(command.get("namespace", ""), id)
        async with tracker.reconciling(observer, confined=command.get("confined", False)) as reads:
            if "wrote" in command:
                reads.wrote(command["wrote"])
            for read in command["reads"]:
                found = await getattr(reads, read["verb"])(query_of(read))
                for object in found if read["verb"] == "list" else filter(None, [found]):
                    emit(id, "ADDED", object=object)
        ids.add(id)
        emit(id, "SYNCED")

    async def control(self, id, command):
        async def reconcile(object, reads):
            emit(id, "RECONCILED", object=object)

        controller, last = self.client.controller(query_of(command), reconcile), None
        running = asyncio.create_task(controller.run())
        while not running.done():
            if (healthy := controller.health().healthy) != last:
                emit(id, "HEALTH", healthy=healthy)
            last = healthy
            await asyncio.wait([running], timeout=0.02)
        await running

    async def get(self, id, command):
        found = await self.client.get(query_of(command))
        self.print_objects(id, [found] if found else [])

    async def list(self, id, command):
        self.print_objects(id, await self.client.list(query_of(command)))

    listTyped = list  # noqa: N815

    def the_tracker(self, lease):
        if lease not in self.trackers:
            tracker, ids = self.trackers[lease] = self.client.tracker(lease=lease), set()
            self.tasks.create_task(self.follow(self.print_triggers(tracker), ids))
        return self.trackers[lease]

    def the_registrar(self):
        if not self.registrar:
            self.registrar = self.client.registrar("conformance")
            self.tasks.create_task(self.follow(self.print_entries(), self.registered))
        return self.registrar

    def print_objects(self, id, objects):
        for object in objects:
            emit(id, "ADDED", object=object)
        emit(id, "SYNCED")

    async def print_entries(self):
        async for id, event in self.registrar:
            emit_event(id, event)
            if event.error:
                self.registered.discard(id)

    async def print_triggers(self, tracker):
        async for event in tracker:
            if event.type == "TRIGGER":
                emit(event.observer.name, "TRIGGER", cause=event.cause)
            elif event.type == "EXPIRED":
                emit(event.observer.name, "EXPIRED")
            elif event.error:
                emit(event.observer.name, "ERROR", reason=event.error.reason)

    async def follow(self, printing, ids):
        """When a whole stream fails, so does each of its entries or references."""
        try:
            await printing
        except watchgate.Error as error:
            for id in sorted(ids):
                emit(id, "ERROR", reason=error.reason)


async def main():
    async with asyncio.TaskGroup() as tasks:
        driver = None
        while line := await asyncio.to_thread(sys.stdin.readline):
            command = json.loads(line)
            if command["op"] == "connect":
                driver = Driver(command, tasks)
            else:
                tasks.create_task(driver.run(command))
        if driver:
            await driver.client.close()


if __name__ == "__main__":
    asyncio.run(main())
