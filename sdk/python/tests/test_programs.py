"""The SDK in programs of their own."""

import json
import re
import signal
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support import SDK, TIMEOUT, pki, setting, unique

PRELUDE = """
import asyncio, signal, threading, watchgate
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
query = watchgate.Query("namespaces", name="default")
"""
# Each waits for ever, so exiting at all shows that Ctrl-C waits for nothing.
STUCK_PROGRAMS = {
    "watch": """
for event in watchgate.Client().watch(query):
    if event.type == "SYNCED":
        print("stuck")
""",
    "reconcile": """
def reconcile(namespace, reads):
    print("stuck")
    threading.Event().wait()
with watchgate.Client() as gateway:
    gateway.run_controller(query, reconcile)
""",
    "outage": """
with watchgate.Client("unix:absent.sock") as gateway, gateway.registrar("test") as registrar:
    print("stuck")
    registrar.add("id", query)
""",
    "asyncio": """
async def reconcile(namespace, reads):
    print("stuck")
    await asyncio.Event().wait()
async def main():
    async with watchgate.AsyncClient() as gateway:
        await gateway.run_controller(query, reconcile)
asyncio.run(main())
""",
}
SNIPPETS = re.findall(
    r"```python\n(.*?)```\n\n```text\n(.*?)```", (SDK / "../../docs/python.md").read_text(), re.S
)


@pytest.mark.parametrize("name", STUCK_PROGRAMS)
def test_ctrl_c_ends_a_program_that_waits(python, name):
    program = python("-c", PRELUDE + STUCK_PROGRAMS[name])
    assert program.stdout.readline() == "stuck\n", program.stderr.read()
    program.send_signal(signal.SIGINT)
    # Below the gateway's heartbeat, which could otherwise be what wakes it.
    _, errors = program.communicate(timeout=12)
    assert (program.returncode, errors.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")


FORKS = """
import os, sys
def fork(*calls):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    signal.alarm(20)
    for call in calls:
        try:
            print(bool(call()))
        except watchgate.Error as error:
            print(error.reason)
    client.close()
    sys.exit()
async def async_get():
    async with watchgate.AsyncClient() as other:
        return await other.get(query)
client = watchgate.Client()
fork(lambda: client.get(query))
watch = client.watch(query)
next(watch), next(watch)
fork(
    lambda: client.get(query),
    lambda: next(watch),
    lambda: watchgate.Client().get(query),
    lambda: asyncio.run(async_get()),
)
print(bool(client.get(query)))
"""


def test_a_fork_works_before_the_first_call_and_fails_at_once_after_it(python):
    output, errors = python("-c", PRELUDE + FORKS).communicate(timeout=TIMEOUT)
    assert output.split() == ["True", *["FORKED"] * 4, "True"], errors


def test_every_snippet_of_the_manual_has_its_output():
    assert len(SNIPPETS) == (SDK / "../../docs/python.md").read_text().count("```python")


@pytest.mark.parametrize(("code", "output"), SNIPPETS, ids=range(len(SNIPPETS)))
def test_the_manual_s_snippets_print_what_it_says(api, python, code, output):
    api.create("settings", "blue")
    api.create("web", "settings", labels={"app": "web"})
    program = python("-c", code.replace('"shop"', f'"{api.namespace}"'))
    for line in output.splitlines(keepends=True):
        assert (program.stdout.readline() or program.stderr.read()) == line


def test_the_wheel_works_in_a_new_venv(python, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    pip = sys.executable, "-m", "pip"
    status, output = run(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", SDK)
    assert status == 0, output
    [wheel] = tmp_path.glob("watchgate-*-py3-none-any.whl")
    assert "watchgate/v1/watch_service_pb2.pyi" in zipfile.ZipFile(wheel).namelist()
    venv.create(tmp_path / "venv", symlinks=True)
    interpreter, wheels = tmp_path / "venv/bin/python", Path(sys.prefix, "wheels")
    install = "install", "--no-index", "--no-compile", "--find-links", wheels, wheel
    status, output = run(*pip, "--python", interpreter, *install)
    assert status == 0, output

    (tmp_path / "app.py").write_text(
        "import watchgate\n"
        "found: int = watchgate.Client().get('ns', name='default')\n"
        "print(watchgate.__file__, watchgate.Observer.of(found).name)\n"
    )
    program = python("app.py", interpreter=interpreter)
    output, errors = program.communicate(timeout=TIMEOUT)
    assert (program.returncode, errors) == (0, "")
    assert output.startswith(str(tmp_path / "venv"))
    assert output.endswith(" default\n")
    _, output = run(sys.executable, "-m", "mypy", "--python-executable", interpreter, "app.py")
    assert 'has type "dict[str, Any] | None"' in output


def test_the_conformance_driver_answers(api, gateway, python):
    created = api.create("a")
    driver = python(SDK / "tests/conformance_driver.py")

    def send(**command):
        print(json.dumps(command), file=driver.stdin, flush=True)

    def types(count):
        lines = [json.loads(driver.stdout.readline()) for _ in range(count)]
        assert all(line.get("object", created) == created for line in lines)
        return [line["type"] for line in lines]

    query = {"resource": "cm", "namespace": api.namespace, "name": "a"}
    send(op="connect", server=gateway.address)
    for op in "watch", "register", "get", "list":
        send(op=op, id=op, query=query)
        assert types(2) == ["ADDED", "SYNCED"]
    send(op="track", id="track", query=query)
    assert types(1) == ["TRIGGER"]
    send(op="stop", id="watch"), send(op="unregister", id="register")
    assert types(2) == ["STOPPED", "STOPPED"]
    send(op="replace", id="track", queries=[])
    send(op="replaceWatches", id="none", watches={})
    assert types(2) == ["REPLACED", "REPLACED"]
    send(op="reconcile", id="run", reads=[{"verb": "get", "query": query}], wrote=created)
    assert types(2) == ["ADDED", "SYNCED"]
    send(op="control", id="control", query=query)
    assert sorted(types(3)) == ["HEALTH", "HEALTH", "RECONCILED"]
    send(op="watch", id="bad", query={"resource": "nonesuch"})
    assert types(1) == ["ERROR"]
    assert (driver.communicate(timeout=TIMEOUT), driver.returncode) == (("", ""), 0)


@pytest.mark.parametrize("mode", ["gateway", "direct"])
def test_the_benchmark_client_counts_modifications(api, start_gateway, python, mode):
    gateway = start_gateway("--tls-cert", pki("tls.crt"), "--tls-key", pki("tls.key"))
    pods, name = "/api/v1/namespaces/default/pods", unique("pod")
    spec = {"containers": [{"name": "web", "image": "web"}]}
    api.call("POST", pods, {"metadata": {"name": name}, "spec": spec})
    arguments = mode, setting("KUBECONFIG"), gateway.address, pki("ca.crt"), "2"
    program = python(SDK / "bench/client.py", *arguments)
    assert program.stdout.readline() == "synced\n", program.stderr.read()
    for value in "12":
        api.call("PATCH", f"{pods}/{name}", {"metadata": {"labels": {"step": value}}})
    assert (program.communicate(timeout=TIMEOUT)[0], program.returncode) == ("done\n", 0)
