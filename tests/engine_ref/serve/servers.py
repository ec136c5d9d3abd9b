"""Two ways to get a server: the real command, and the real code round a model with a script."""

import asyncio
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from engine_ref.config import EngineConfig
from engine_ref.core.loop import Engine
from engine_ref.core.messages import Scores
from engine_ref.core.plan import Capacity, Paused, Result
from engine_ref.serve.app import Api
from engine_ref.serve.channel import Channel, ToCore
from engine_ref.serve.client import CoreClient
from engine_ref.serve.options import ServerOptions
from engine_ref.serve.profiler import Profiler
from engine_ref.serve.server import start_site
from engine_ref.serve.worker import Worker

ROOT = Path(__file__).parents[3]
EOS, RIVAL = 2, 400
CONTEXT, VOCAB = 100_000, 4096
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def eventually(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def next_event(response):
    """The next event's data: parsed, "[DONE]", or None at the end of the stream."""
    while line := response.readline():
        if line.startswith(b"data: "):
            return "[DONE]" if line == b"data: [DONE]\n" else json.loads(line[6:])
    return None


def events_of(response):
    return list(iter(lambda: next_event(response), None))


class Client:
    port: int

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the reply still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()

    def ok(self, path, **body):
        status, reply = self.call(path, body)
        assert status == 200, reply
        return reply

    @contextmanager
    def open(self, path, **body):
        connection = self.send(path, {**body, "stream": True})
        with closing(connection), connection.getresponse() as response:
            assert response.status == 200, response.read()
            yield response

    def stream(self, path, **body):
        with self.open(path, **body) as response:
            *events, last = events_of(response)
        assert last == "[DONE]"
        return events

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        names = [
            " ".join([each.name.removeprefix("ref:"), *each.labels.values()]) for each in samples
        ]
        return {name: sample.value for name, sample in zip(names, samples, strict=True)}

    def wait_until_empty(self):
        held = ("blocks_used", "running", "waiting", "open_sequences")
        eventually(lambda: not any(map(self.metrics().get, held)))


class Command(Client):
    """`tokendyno serve` in a process group of its own."""

    def __init__(self, log, *arguments):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tokendyno", "serve", "--port", "0", *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | {"OMP_NUM_THREADS": "1"},  # More only spin on a busy machine.
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        ready = re.compile(r"Serving .* at http://127.0.0.1:(\d+)\n")
        eventually(
            lambda: ready.search(self.log.read_text()) or self.process.poll() is not None, 300
        )
        assert self.process.poll() is None, self.log.read_text()
        self.port = int(ready.search(self.log.read_text())[1])
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class ScriptedModel:
    """Says its script over and over. With `gate` set, it takes a step only when let."""

    def __init__(self):
        self.script = [300]
        self.gate = None
        self.step_s = 0.0
        self.sampling = {}

    def submit(self, plan):
        self.sampling |= {each.row: each.sampling for each in plan.updates if each.sampling}
        ends = list(zip(plan.decode_rows, plan.decode_positions, strict=True))
        ends += [(each.row, each.start + each.count - 1) for each in plan.chunks if each.samples]
        result = Result([])
        for row, position in ends:
            sampling = self.sampling[row]
            token = self.script[(position + 1 - sampling.prompt_len) % len(self.script)]
            if sampling.params.scores_output:
                top = [(token, -0.5), (RIVAL, -1.5)]
                result.scores[len(result.tokens)] = Scores(-0.5, top, [])
            result.tokens.append(token)

        def wait():
            if gate := self.gate:
                gate.acquire()
            if self.step_s:
                time.sleep(self.step_s)
            return result

        return wait

    def submit_paused(self, plan):
        """Where a mask forbids the script's token, it says the lowest that is allowed."""
        wait = self.submit(plan)

        def resume(masks):
            result = wait()
            bits = np.unpackbits(np.frombuffer(masks.bits, np.uint8), bitorder="little")
            for draw, allowed in zip(masks.draws, bits.reshape(-1, VOCAB), strict=True):
                if not allowed[result.tokens[draw]]:
                    result.tokens[draw] = int(allowed.argmax())
            return lambda: result

        return Paused(resume)

    def open_gate(self):
        gate, self.gate = self.gate, None
        if gate:
            gate.release()


class ScriptedServer(Client):
    """The HTTP side and the core each run in a thread, joined by their real channel."""

    def __init__(self, inputs, max_num_seqs=8, loaded=True, **options):
        self.model = ScriptedModel()
        self.tokenizer = inputs.tokenizer
        capacity = Capacity(
            vocab_size=VOCAB,
            eos_ids=(EOS,),
            max_model_len=CONTEXT,
            max_num_seqs=max_num_seqs,
            token_budget=512,
            num_blocks=CONTEXT // 8,
            depth=2,
        )
        self.engine = Engine(
            EngineConfig(model=str(inputs.folder)), self.model, capacity, time.monotonic
        )
        front_end, self.core_end = socket.socketpair()
        worker = Worker(self.engine, Channel(self.core_end, ToCore), Profiler(Path()))
        self.core_thread = threading.Thread(target=worker.run, daemon=True)
        if loaded:
            self.core_thread.start()

        self.loop = uvloop.new_event_loop()
        self.errors = []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self.http_thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.http_thread.start()
        self._run(self._start(front_end, inputs, ServerOptions(name="tiny", **options), loaded))

    def say(self, text, then=()):
        self.model.script = [*self.tokenizer.encode(text), *then]
        return self.model.script

    def close(self):
        self.model.open_gate()
        self._run(self._stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.http_thread.join()
        self.loop.close()
        eventually(lambda: not self.core_thread.is_alive())
        self.core_end.close()
        assert not self.errors

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    async def _start(self, end, inputs, options, loaded):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Quick to fill.
        self.port = listener.getsockname()[1]
        self.api = Api(CoreClient(end), inputs, options)
        self.runner = await start_site(self.api, listener)
        if loaded:
            await self.api.core.ready

    async def _stop(self):
        self.api.core.close("The test is over.")
        await self.runner.cleanup()
