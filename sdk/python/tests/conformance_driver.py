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


def query_of(command):
    renamed = {"labelSelector": "label_selector"}
    return watchgate.Query(**{renamed.get(k, k): v for k, v in command["query"].items()})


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
        self.registrar = self.tracker = None
        self.registered, self.tracked = set(), set()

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

    async def track(self, id, command):
        if not self.tracker:
            self.tracker = self.client.tracker()
            self.tasks.create_task(self.follow(self.print_triggers(), self.tracked))
        await self.tracker.track(watchgate.Observer("", id), query_of(command))
        self.tracked.add(id)

    async def get(self, id, command):
        found = await self.client.get(query_of(command))
        self.print_objects(id, [found] if found else [])

    async def list(self, id, command):
        self.print_objects(id, await self.client.list(query_of(command)))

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

    async def print_triggers(self):
        async for event in self.tracker:
            if event.type == "TRIGGER":
                emit(event.observer.name, "TRIGGER", cause=event.cause)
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
