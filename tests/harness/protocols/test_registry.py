import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from aiohttp import web

import harness
from harness.protocols.registry import protocol_of, protocols_of
from harness.results.folder import load_results
from tests.harness.engines.fakes import listening
from tests.workloads.logs import AGENT, COMPLETION, EMBEDDING, RESPONSE, TOOLS, write_log
from tests.workloads.samples import load

NEW_PROTOCOL = """
import msgspec

from harness.protocols.base import ApiProtocol
from harness.protocols.chunks import Chunk
from harness.protocols.stream import Decoder


class WordsDecoder(Decoder):
    def take_event(self, payload, time_ns):
        event = msgspec.json.decode(payload)
        self.chunks.append(Chunk(time_ns, 0, event.get("word", ""), "read" in event, None))
        if "read" in event:
            self.usage = dict(input_tokens=event["read"], output_tokens=event["wrote"])
            self.finish("length", payload)

    def take_whole(self, body):
        self.take_event(body, 0)


class Words(ApiProtocol):
    name = "words"
    route = "/v1/words"
    decoder = WordsDecoder
    limit_fields = ("count",)
    key_env = "WORDS_KEY"

    def auth_headers(self, url, key):
        return {"X-Words-Key": key}

    def from_chat(self, fields):
        return {"say": " ".join(message["content"] for message in fields["messages"])}


PROTOCOL = Words()
"""


async def words_server(request):
    if request.headers.get("X-Words-Key") != "open-sesame":
        return web.Response(status=401)
    if request.path != "/v1/words":
        return web.Response(status=404)
    body = await request.json()
    last = {"read": len(body["say"].split()), "wrote": body["count"]}
    events = [*[{"word": " the"}] * body["count"], last]
    return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events))


def test_a_new_protocol_is_one_file(tmp_path):
    """A copy of the source gets the file, so that the load workers have to find it too."""
    root = Path(harness.__file__).parents[1]
    for package in ("tokendyno", "reports", "harness", "workloads"):
        shutil.copytree(root / package, tmp_path / package)
    (tmp_path / "harness/protocols/words.py").write_text(NEW_PROTOCOL)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{root}", "WORDS_KEY": "open-sesame"}

    async def bench():
        application = web.Application()
        application.router.add_route("*", "/{route:.*}", words_server)
        async with listening(application) as port:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "tokendyno", "bench", "--endpoint", "words"),
                *("--engine", f"http://127.0.0.1:{port}", "--input-len", "20", "--output-len", "5"),
                *("--concurrency", "2", "--requests", "4", "--repeats", "1", "--no-telemetry"),
                *("--out", "run"),
                cwd=tmp_path,
                env=env,
            )
            await process.wait()

    asyncio.run(bench())
    (cell,) = load_results(tmp_path / "run").cells
    assert (cell.requests_ok, cell.input_tokens, cell.output_tokens) == (4, 80, 20)
    assert cell.ttft_ms.count == 4


@pytest.mark.parametrize(
    ("endpoint", "setting", "expected"),
    [
        ("completions", "adapted", "messages chat completions completions responses embeddings"),
        ("chat", "adapted", "messages chat completions completions responses embeddings"),
        ("messages", "adapted", "messages messages messages completions responses embeddings"),
        ("responses", "adapted", "messages responses responses completions responses embeddings"),
        ("messages", "verbatim", "messages chat completions completions responses embeddings"),
    ],
)
def test_a_logged_body_leaves_its_route_only_when_asked(tmp_path, endpoint, setting, expected):
    log = [AGENT, TOOLS, COMPLETION, COMPLETION | {"prompt": [1, 2]}, RESPONSE, EMBEDDING]
    requests = load(write_log(tmp_path, log), bodies=setting).requests
    # The load is sent with the first protocol as its endpoint, which must choose the same routes.
    for chosen in (endpoint, protocols_of(requests, endpoint)[0].name):
        assert [protocol_of(request, chosen).name for request in requests] == expected.split()
