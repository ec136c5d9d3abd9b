"""Starts and recognises `transformers serve`, with continuous batching."""

import json
import shutil
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harness.engines.adapter import Adapter, Launch, settings
from harness.engines.client import Client, Identity, Json, as_object
from harness.engines.limits import round_up
from harness.engines.process import HOST, package_version
from harness.engines.running import RunningServer
from harness.load.target import Target
from harness.verdict.diagnosis import Advice
from tokendyno_errors import install_command
from workloads.workload import Workload

BLOCK_TOKENS = 256  # Its default, and the least that its flash attention reads in place.
SERVING_PACKAGES = ("fastapi", "uvicorn", "openai", "torch")
NO_END_TOKEN = json.dumps({"eos_token_id": -1})
DEFAULT_ENV = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


class Transformers(Adapter):
    program = ("transformers",)
    package = "transformers"
    how_to_install = f"Run {install_command('transformers')}, and put its bin/ on PATH."
    memory_flags = ("--cb-num-blocks", "--cb-max-memory-percent")
    context_flag = "--max-model-len"
    advice = Advice(kv_capacity="Raise --cb-num-blocks.")

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        routes = as_object((await client.get("/openapi.json")).json.get("paths"))
        return Identity() if {"/load_model", "/v1/responses"} <= routes.keys() else None

    @classmethod
    def adapt(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        """Leave out the fields that OpenAI's API lacks, to which the server answers 422."""
        fields: dict[str, Any] = {"ignore_eos": None, "priority": None}
        if workload.ignore_eos:
            fields["generation_config"] = NO_END_TOKEN
        if workload.temperature:
            engine.note("It samples, or does not, as the model's generation_config.json says.")
        return replace(target, defaults=fields)

    @classmethod
    def installed(cls) -> bool:
        """Return whether both the library and its server's dependencies are installed."""
        program = shutil.which(cls.program[0])
        if program is None or package_version(cls.package, program) is None:
            return program is not None
        return all(package_version(each, program) for each in SERVING_PACKAGES)

    def refusal(self) -> str | None:
        if self.model.gguf:
            return f"transformers would widen the weights of {self.model.name}. Give a checkpoint."
        return None

    @property
    def block_tokens(self) -> int:
        return self.flags().number("--cb-block-size") or BLOCK_TOKENS

    def launch(self, weights: Path, port: int) -> Launch:
        flags = self.flags()
        flags.offer("--host", HOST)
        flags.offer("--port", port)
        flags.offer("--continuous-batching")
        if not self.limits.other_device:
            flags.offer("--device", "cuda:0" if self.on_gpu else "cpu")
        self.offer_dtype(flags)
        flags.offer("--max-model-len", self.limits.context)
        block_bytes = self.block_tokens * (self.kv_bytes_per_token or 0)
        if self.limits.kv_bytes and block_bytes and not self.sizes_itself:
            flags.offer(
                "--cb-num-blocks", round_up(self.limits.kv_bytes, block_bytes) // block_bytes
            )
        return Launch(
            command=(*self.serve_command(), str(weights), *flags.words),
            port=flags.number("--port") or port,
            env=DEFAULT_ENV,
            settings=settings(
                dtype=self.quantisation or self.dtype,
                context=flags.value("--max-model-len"),
                slots=self.slots,
                kv_bytes=(flags.number("--cb-num-blocks") or 0) * block_bytes,
                prefix_cache=True,
            ),
            notes=() if self.limits.prefix_cache else ("Its prefix cache cannot be switched off.",),
        )
