"""Runs the mock in a process of its own, so that it and its client never share an event loop."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection

import msgspec

from harness.devices.host import module_command
from harness.mock.behaviour import Behaviour, Served


class MockServer:
    def __init__(self, url: str, pid: int) -> None:
        self.url = url
        self.pid = pid

    def log(self) -> list[Served]:
        return msgspec.json.decode(self._call("GET", "/log"), type=list[Served])

    def behave(self, behaviour: Behaviour) -> None:
        """Change the behaviour and empty the log."""
        self._call("PUT", "/behaviour", msgspec.json.encode(behaviour))

    def _call(self, method: str, route: str, body: bytes | None = None) -> bytes:
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        try:
            connection.request(method, route, body)
            return connection.getresponse().read()
        finally:
            connection.close()


@contextmanager
def mock_server(behaviour: Behaviour | None = None) -> Iterator[MockServer]:
    command = [*module_command("harness.mock.__main__"), "--until-eof"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        try:
            assert process.stdout is not None
            url = process.stdout.readline().decode().strip()
            if not url:
                raise RuntimeError("The mock server did not start.")
            server = MockServer(url, process.pid)
            server.behave(behaviour or Behaviour())
            yield server
        finally:
            process.kill()
