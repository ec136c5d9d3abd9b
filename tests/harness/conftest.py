import pytest

from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server


@pytest.fixture(scope="package")
def two_servers():
    with mock_server() as first, mock_server() as second:
        yield first, second


@pytest.fixture
def servers(two_servers, monkeypatch):
    # On a busy machine the client's delays rival requests this short, and would spoil the cells.
    monkeypatch.setattr("harness.thresholds.LAG_FLOOR_MS", 1e9)
    monkeypatch.setattr("harness.thresholds.MIN_HELD_MS", 1e9)
    for server in two_servers:
        server.behave(Behaviour(ttft_ms=2, itl_ms=1))
    return two_servers


@pytest.fixture
def engines(servers):
    return [f"{label}={server.url}" for label, server in zip("ab", servers, strict=True)]
