import pytest

from engine_ref.serve.inputs import InputProcessor
from harness.models.resolve import resolve
from tests.engine_ref.serve.servers import ScriptedServer


@pytest.fixture(scope="session")
def tiny():
    return resolve("synthetic:tiny").folder


@pytest.fixture(scope="session")
def inputs(tiny):
    return InputProcessor(tiny)


@pytest.fixture
def start_server(inputs):
    servers = []

    def start(inputs=inputs, **options):
        servers.append(ScriptedServer(inputs, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def server(start_server):
    return start_server()
