"""Starts and recognises the reference engine, like any other server."""

import os
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from harness import CHECKOUT
from harness.devices.host import GIB
from harness.devices.nvidia import gpus
from harness.engines.adapter import Adapter, Launch, settings
from harness.engines.client import Client, Identity, Json, as_count, as_text
from harness.engines.flags import as_float
from harness.engines.logprobs import PromptLogprobs
from harness.engines.process import output_of
from harness.engines.prometheus_names import Dialect, Traffic
from harness.engines.search_space import Dimension, either, numbers
from harness.models.loaded import LoadedModel, as_loaded
from harness.results.doctor import Check, State
from harness.verdict.diagnosis import Advice
from tokendyno_errors import install_command

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
MAX_DRAFTS = 7
ASK_TORCH = "import torch; print(torch.__version__, torch.cuda.is_available())"


class Ref(Adapter):
    # -P keeps the working directory off the path, so that a plan's PYTHONPATH picks the checkout.
    program = (sys.executable, "-P", "-m", "tokendyno")
    how_to_install = f"It needs torch: {install_command('engine')}"
    position = 0
    api_key_env = "TOKENDYNO_SERVE_API_KEY"
    overhead_bytes = 3 * GIB
    uses_other_devices = False
    memory_flags = ("--kv-cache-bytes", "--gpu-memory-utilization")
    speculation_flags = ("--speculative",)
    pins_acceptance = True
    context_flag = "--max-model-len"
    weight_formats = ("fp8",)
    kv_flags: ClassVar = {"fp8": ("--kv-cache-dtype", "fp8")}

    takes_token_ids = takes_cache_salt = has_profile_routes = True
    predictor = PromptLogprobs
    tokenize_route = "/tokenize"
    reset_route = "/reset_prefix_cache"
    dialect = Dialect(
        running="ref:running",
        waiting="ref:waiting",
        kv_blocks_used="ref:blocks_used",
        kv_blocks="ref:blocks_total",
        preemptions="ref:preemptions_total",
        cached_tokens="ref:cached_tokens_total",
        prompt_tokens="ref:prompt_tokens_total",
        profiling="ref:profiling",
        steps="ref:steps_total",
        batch_sum="ref:batch_sum_total",
        drafts="ref:spec_decode_num_drafts_total",
        drafted_tokens="ref:spec_decode_num_draft_tokens_total",
        accepted_tokens="ref:spec_decode_num_accepted_tokens_total",
        counter_prefix="ref:",
        traffic=Traffic(
            input_tokens="ref:prompt_tokens_total",
            output_tokens="ref:generated_tokens_total",
            unfinished=("ref:request_unfinished_total", "ref:rejected_total"),
            input_len="ref:request_prompt_tokens",
            output_len="ref:request_generation_tokens",
            ttft="ref:time_to_first_token_seconds",
            tpot="ref:request_time_per_output_token_seconds",
            itl="ref:inter_token_latency_seconds",
            e2e="ref:e2e_request_latency_seconds",
        ),
    )
    advice = Advice(
        host="Try a faster CPU.",
        kv_capacity="Raise --kv-cache-bytes.",
        batch_limit="Raise --max-num-seqs.",
        prefix_cache="Start it with --prefix-cache, in place of --no-prefix-cache.",
        long_prompts="Start it with --chunked-prefill, in place of --no-chunked-prefill, or else "
        "lower --max-num-batched-tokens.",
        rate_limit="Raise --max-queue, or the limit of a gateway in front of it.",
        static_batches="Use --batching continuous.",
        harmful_flags={
            "host": "--no-graphs|--no-overlap",
            "kv_capacity": r"--kv[= ]contiguous\S*",
        },
    )
    prefill_chunk = 512

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        told = (await client.get("/version")).json
        if told.get("engine") != "tokendyno-ref":
            return None
        return Identity(
            version=as_text(told.get("version")),
            context=as_count(card.get("max_model_len")),
            dtype=as_text(told.get("dtype")),
            source=as_text(card.get("root")),
            device=as_text(told.get("device")),
        )

    @classmethod
    def installed(cls) -> bool:
        return find_spec("torch") is not None

    @classmethod
    def examine(cls, kind: str) -> Check:
        words = output_of(sys.executable, "-c", ASK_TORCH).split()[-2:]
        if len(words) != 2:
            return Check(kind, State.MISSING, "torch does not import", cls.how_to_install)
        version, has_cuda = words[0], words[1] == "True"
        detail = f"torch {version}, on the {'GPU' if has_cuda else 'CPU'}"
        if gpus() and not has_cuda:
            return Check(kind, State.WEAK, detail, "Install a CUDA build of torch for this driver.")
        return Check(kind, State.FOUND, detail)

    def refusal(self) -> str | None:
        """Refuse unsupported models. The engine itself refuses unsupported settings."""
        model, config = self.model, self.model.config
        if model.gguf:
            return f"The reference engine does not run GGUF files, such as {model.name}."
        name = next(iter(config.architectures), config.model_type or "an unnamed architecture")
        if config.model_type not in FAMILIES:
            return f"The reference engine does not run {name}. It runs {', '.join(FAMILIES)}."
        if model.scheme and model.scheme.name != "fp8":
            return f"The reference engine runs quantised weights in fp8, not {model.scheme.name}."
        return None

    @property
    def random_weights(self) -> bool:
        return self.flags().given("--random-weights")

    @property
    def own_accept_length(self) -> float | None:
        return as_float(self.flags().value("--accept-length"))

    @property
    def most_step_tokens(self) -> int:
        return MAX_DRAFTS + 1  # It drafts as many as a pinned length needs.

    @property
    def kv_tokens(self) -> int:
        if self.flags().value("--kv") == "contiguous-context":
            return max(super().kv_tokens, self.slots * self.limits.context)
        return super().kv_tokens

    def loaded(self) -> LoadedModel | None:
        """Return the model as ref holds it. On a CPU, FP8 weights are stored in the full dtype."""
        precision = self.precision if self.on_gpu else replace(self.precision, weights=self.dtype)
        return as_loaded(self.model, precision)

    def space(self) -> list[Dimension]:
        tokens = (8192, (1024, 2048, 4096, 16384)) if self.on_gpu else (512, (128, 256, 1024, 2048))
        anywhere = [
            self.batch_limit("--max-num-seqs"),
            numbers("--max-num-batched-tokens", *tokens),
            either("--policy sjf"),
            either("--no-chunked-prefill"),
        ]
        on_gpu = [
            numbers("--max-stall-ms", 30, (10, 100, 1000)),
            numbers("--block-size", 16, (32, 64)),
            either("--no-small-matmul"),
        ]
        return anywhere + on_gpu if self.on_gpu else anywhere

    def launch(self, weights: Path, port: int) -> Launch:
        limits, flags = self.limits, self.vllm_style_flags(port)
        self.offer_checkpoint_kv(flags)
        if limits.kv_bytes and not self.sizes_itself:
            flags.offer("--kv-cache-bytes", limits.kv_bytes)
        if not limits.prefix_cache:
            flags.offer("--no-prefix-cache")
        if self.accept_length:
            flags.offer("--accept-length", self.accept_length)
            flags.offer("--no-adaptive-drafts")  # The other engines draft in every step too.
        if limits.profile_dir:
            flags.offer("--profile-dir", limits.profile_dir.absolute())
        return Launch(
            command=(*self.serve_command(), str(weights), *flags.words),
            port=flags.number("--port") or port,
            env={} if self.spec.command else _path_to_this_tree(),
            settings=settings(
                dtype=self.quantisation or self.dtype,
                context=flags.value("--max-model-len"),
                slots=flags.value("--max-num-seqs"),
                kv_bytes=flags.number("--kv-cache-bytes"),
                prefix_cache=not flags.has("--no-prefix-cache"),
            ),
        )


def _path_to_this_tree() -> dict[str, str]:
    """Return the PYTHONPATH that a checkout needs when it is not installed."""
    if Path(sysconfig.get_path("purelib")) == CHECKOUT:
        return {}
    folders = filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(folders)}
