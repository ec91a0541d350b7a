import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
from support import TIMEOUT, Api, Gateway, Relay, setting, unique

import watchgate


@pytest.fixture
def api(gateway, connect):
    return Api(connect(gateway.address))


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    """For the tests that leave it running."""
    shared = Gateway(tmp_path_factory.mktemp("gateway") / "log")
    yield shared
    shared.kill()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_gateway(tmp_path, cleanup):
    def start(*flags, **options):
        started = Gateway(tmp_path / unique("log"), *flags, **options)
        cleanup.callback(started.kill)
        return started

    return start


@pytest.fixture
def relay(gateway, cleanup):
    started = Relay(gateway.address)
    cleanup.callback(started.close)
    return started


@pytest.fixture
def connect(cleanup):
    return lambda server, **options: cleanup.enter_context(watchgate.Client(server, **options))


@pytest.fixture
def client(gateway, connect):
    return connect(gateway.address)


@pytest.fixture
def start(cleanup):
    """Runs a controller in a thread."""

    def start(controller):
        thread = threading.Thread(target=controller.run, daemon=True)
        thread.start()
        cleanup.callback(thread.join, TIMEOUT)
        cleanup.callback(controller.stop)
        return controller

    return start


@pytest.fixture
def python(gateway, cleanup, tmp_path):
    """Starts a program that knows only the test's gateway and cluster."""

    def start(*arguments, interpreter=sys.executable, **variables):
        env = {"WATCHGATE_SERVER": gateway.address, "KUBECONFIG": setting("KUBECONFIG")}
        env |= variables
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [interpreter, "-u", *arguments]
        process = subprocess.Popen(command, env=env, cwd=tmp_path, text=True, **pipes)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start
