"""Servers in dialects that no test machine has, and other things that these tests share."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web

from harness.engines.engine import SHOWN_PORT, start
from harness.engines.limits import Limits
from harness.engines.process import free_port
from harness.engines.spec import EngineSpec
from harness.models.synthetic import SHAPES, write_checkpoint
from workloads.request import Request
from workloads.workload import Workload

END_ID = 2
MOCK = (sys.executable, "-m", "harness.mock", "--port", "{port}", "--ttft-ms", "1", "--itl-ms", "1")


def workload(input_tokens=32, output_tokens=8, text=None, **settings):
    request = Request(input_tokens=input_tokens, output_tokens=output_tokens, text=text)
    return Workload(name="small", requests=(request,), **settings)


@dataclass
class FakeServer:
    """It counts a word as a token, and `refuse` says which bodies get a 400."""

    routes: dict = field(default_factory=dict)
    card: dict = field(default_factory=dict)
    refuse: Callable = lambda body: None
    key: str | None = None
    finish: str = "length"
    overhead: int = 0
    base: str = "/v1"
    length_field: str = "max_tokens"
    limited: int = 0  # So many requests get a 429 first.
    retry_after: str | None = None

    def __post_init__(self):
        self.routes = {"/v1/models": {"data": [{"id": "served"} | self.card]}} | self.routes
        self.headers, self.bodies = [], []

    async def handle(self, request):
        self.headers.append(request.headers)
        given = request.headers.get("Authorization")
        if self.key and given != f"Bearer {self.key}":
            return web.json_response({"error": f"Incorrect key: {given}"}, status=401)
        routes = {path.replace("/v1", self.base): answer for path, answer in self.routes.items()}
        if request.path in routes:
            return web.json_response(routes[request.path])
        if request.path not in (f"{self.base}/completions", f"{self.base}/chat/completions"):
            return web.Response(status=404)
        if self.limited:
            self.limited -= 1
            headers = {"Retry-After": self.retry_after} if self.retry_after else {}
            return web.Response(status=429, headers=headers)
        return self.complete(await request.json())

    def complete(self, body):
        self.bodies.append(body)
        if reason := self.refuse(body) if body else "empty":
            return web.json_response({"error": reason}, status=400)
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        length = len(prompt.split()) + self.overhead if isinstance(prompt, str) else len(prompt)
        events = [{"choices": [{"text": "a"}]} for _ in range(body.get(self.length_field, 20))]
        events[-1]["choices"][0]["finish_reason"] = self.finish
        if "stream_options" in body:
            events[-1]["usage"] = {"prompt_tokens": length}
        lines = [*map(json.dumps, events), "[DONE]"]
        return web.Response(text="".join(f"data: {line}\n\n" for line in lines))


@asynccontextmanager
async def listening(application, **site):
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, **site).start()
    try:
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def attached(server, use=None, model=None, path="/v1/", **spec):
    """Attach to `server`, and return what `use` makes of the engine, or else the engine."""

    async def run():
        application = web.Application()
        application.router.add_route("*", "/{route:.*}", server.handle)
        async with listening(application) as port:
            url = f"http://127.0.0.1:{port}{path}"
            engine = await start(EngineSpec(url=url, **spec), Limits(model=model), None)
            return await use(engine) if use else engine

    return asyncio.run(run())


@asynccontextmanager
async def running(spec, limits, folder):
    engine = await start(spec, limits, folder / f"{spec.label}.log")
    try:
        yield engine
    finally:
        await engine.stop()


def eager_to_end(folder):
    """A model whose every other token is its end token."""
    from safetensors.torch import load_file, save_file

    write_checkpoint(SHAPES["tiny"], folder)
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        if (embeddings := tensors.get("model.embed_tokens.weight")) is not None:
            embeddings[:, 1], embeddings[END_ID, 1] = 100, -100
        if (head := tensors.get("lm_head.weight")) is not None:
            head[END_ID, 1] = 100
        save_file(tensors, file, metadata={"format": "pt"})
    return folder


def transformers_greedy(folder, prompts, count):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # In one batch, since a step costs the reading of the weights whatever its size.
    rows = [torch.tensor(ids) for ids in prompts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
    options = {"attention_mask": tokens >= 0, "max_new_tokens": count, "do_sample": False}
    return model.generate(tokens.clamp(0), **options)[:, tokens.shape[1] :].tolist()


@contextmanager
def in_a_shell(printed, log):
    """Run a printed line at a free port, and yield its URL once it serves."""
    port = free_port()
    line = re.sub(rf"(?<=[ :]){SHOWN_PORT}\b", str(port), printed)
    with log.open("w") as output:
        shell = subprocess.Popen(
            line, shell=True, stdout=output, stderr=output, start_new_session=True
        )
    try:
        for _ in range(1200):
            assert shell.poll() is None, log.read_text()
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models"):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
