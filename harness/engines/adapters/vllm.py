"""Starts and recognises vLLM's OpenAI-compatible server."""

import json
import os
import re
import shutil
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from harness.engines.adapter import Adapter, Launch, settings
from harness.engines.client import Client, Identity, Json, as_count, as_object, as_text
from harness.engines.flags import Flags, as_float
from harness.engines.logprobs import PromptLogprobs
from harness.engines.process import HOST, output_of, unless_set
from harness.engines.prometheus_names import Dialect, Traffic
from harness.engines.running import RunningServer
from harness.engines.search_space import Dimension, either, numbers
from harness.load.target import Target
from harness.paths import cache_dir
from harness.results.doctor import Check, State
from harness.verdict.diagnosis import Advice
from workloads.workload import Workload

# With a KV size in bytes vLLM skips its memory profiling, which a neighbour that loads at the same
# moment would upset. This share is then only what it wants to see free before it starts.
STARTING_SHARE = 0.02
# The token counts that get a CUDA graph. A larger step launches its kernels one by one, which
# leaves the GPU waiting for the CPU. vLLM's own list ends at 512, and drops the sizes above its
# --max-num-batched-tokens from ours.
GRAPH_SIZES = (
    *(1, 2, 4, 8, 16, 24, 32, 48, 64, 96),
    *(
        start + start // 4 * step
        for start in (128, 256, 512, 1024, 2048, 4096)
        for step in range(4)
    ),
    8192,
)
DECODE_GRAPH_SIZES = (*range(8, 256, 8), *range(256, 513, 16))  # Its own, finer steps.
GRAPH_FLAGS = "cudagraph|compilation|eager|^-cc|^--performance-mode"
# With these, vLLM chooses the number of API servers itself, or allows only one.
API_SERVER_FLAGS = "^--data-parallel|^-dp|^--headless|^--grpc"
SPECULATIVE_CONFIG = "--speculative-config"
SPECULATIVE_KEY = re.compile(r"(?:--speculative[-_]config|-sc)\.([\w-]+)(?:=(.*))?", re.DOTALL)
REPEATED_TOKEN = 64  # One printable ASCII character in the usual vocabularies.

DEFAULT_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,  # Otherwise it looks for a route to a public address, and listens there.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",  # So that it closes no connection as we reuse it.
}


class Vllm(Adapter):
    program = ("vllm",)
    package = "vllm"
    how_to_install = "pip install vllm, in an environment of its own, and put its bin/ on PATH."
    position = 1
    api_key_env = "VLLM_API_KEY"
    aliases = (
        ("--quantization", "-q"),
        ("--speculative-config", "-sc"),
        ("--tensor-parallel-size", "-tp"),
        ("--pipeline-parallel-size", "-pp"),
        ("--api-server-count", "-asc"),
    )
    memory_flags = (
        "--kv-cache-memory-bytes",
        "--kv-cache-memory",
        "--gpu-memory-utilization",
        "--num-gpu-blocks-override",
    )
    speculation_flags = ("--speculative-config", "--spec-method", "--spec-model")
    pins_acceptance = True
    context_flag = "--max-model-len"
    weight_formats = ("fp8",)
    kv_flags: ClassVar = {"fp8": ("--kv-cache-dtype", "fp8")}
    applies_checkpoint_kv = True

    takes_token_ids = takes_cache_salt = has_profile_routes = serves_embeddings = True
    predictor = PromptLogprobs
    tokenize_route = "/tokenize"
    reset_route = "/reset_prefix_cache"
    dialect = Dialect(
        running="vllm:num_requests_running",
        waiting="vllm:num_requests_waiting",
        kv_usage=("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        preemptions="vllm:num_preemptions_total",
        cached_tokens="vllm:prefix_cache_hits_total",
        prompt_tokens="vllm:prefix_cache_queries_total",
        running_s="vllm:request_inference_time_seconds_sum",
        waiting_s="vllm:request_queue_time_seconds_sum",
        drafts="vllm:spec_decode_num_drafts_total",
        drafted_tokens="vllm:spec_decode_num_draft_tokens_total",
        accepted_tokens="vllm:spec_decode_num_accepted_tokens_total",
        traffic=Traffic(
            input_tokens="vllm:prompt_tokens_total",
            output_tokens="vllm:generation_tokens_total",
            unfinished=(
                "vllm:request_success_total{abort}",
                "vllm:request_success_total{error}",
                "vllm:admission_rejections_total",
            ),
            input_len="vllm:request_prompt_tokens",
            output_len="vllm:request_generation_tokens",
            ttft="vllm:time_to_first_token_seconds",
            tpot="vllm:request_time_per_output_token_seconds",
            itl="vllm:inter_token_latency_seconds",
            e2e="vllm:e2e_request_latency_seconds",
        ),
        how_to_enable="Start vLLM without --disable-log-stats.",
    )
    advice = Advice(
        front_end="Try 'vllm --api-server-count {processes}'.",
        host="Give it CUDA graphs for its largest steps with --cudagraph-capture-sizes. "
        "If it has them, only a faster CPU helps.",
        kv_capacity="Raise --kv-cache-memory-bytes.",
        narrow_kv="--kv-cache-dtype fp8",
        batch_limit="Raise --max-num-seqs.",
        prefix_cache="Start it with --enable-prefix-caching, in place of "
        "--no-enable-prefix-caching.",
        long_prompts="Start it with --enable-chunked-prefill, in place of "
        "--no-enable-chunked-prefill, or else lower --max-num-batched-tokens.",
        harmful_flags={"host": "--enforce-eager"},
    )
    prefill_chunk = 8192

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        if card.get("owned_by") != "vllm":
            return None
        version = (await client.get("/version")).json.get("version")
        return Identity(
            version=as_text(version),
            context=as_count(card.get("max_model_len")),
            source=as_text(card.get("root")),
        )

    @classmethod
    def adapt(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        """Make pinned n-gram speculation draft in every step, as ref's and SGLang's do.

        vLLM drafts only where the last tokens came before, so we let it write only one token.
        """
        if not engine.record.accept_length or "ngram" not in " ".join(engine.spec.flags):
            return target
        engine.note("It may write only one token, so that it finds an n-gram draft in every step.")
        return replace(target, defaults={"allowed_token_ids": [REPEATED_TOKEN]})

    @classmethod
    def examine(cls, kind: str) -> Check:
        if found := super().examine(kind):
            return found
        program = str(shutil.which("vllm"))
        if words := output_of(program, "--version", env=DEFAULT_ENV).split():
            return Check(kind, State.FOUND, f"{words[-1]}, at {program}")
        return Check(kind, State.WEAK, f"{program} --version fails", "Run that to see why.")

    @property
    def random_weights(self) -> bool:
        return self.flags().value("--load-format") == "dummy"

    @property
    def own_accept_length(self) -> float | None:
        config = self._speculative_config
        if isinstance(rates := config.get("synthetic_acceptance_rates"), list):
            return 1 + sum(as_float(rate) or 0.0 for rate in rates)
        return as_float(config.get("synthetic_acceptance_length"))

    @property
    def most_step_tokens(self) -> int | None:
        stated = as_count(self._speculative_config.get("num_speculative_tokens"))
        drafts = stated or self.flags().number("--spec-tokens")
        return drafts and drafts + 1

    @property
    def _speculative_config(self) -> Json:
        """The user's --speculative-config. In vLLM, keys given one by one replace the JSON."""
        words, config = self.spec.flags, {}
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if found := SPECULATIVE_KEY.fullmatch(word):
                config[found[1]] = _json_or_text(following if found[2] is None else found[2])
        config = config or as_object(_json_or_text(self.flags().value(SPECULATIVE_CONFIG) or ""))
        return {key.replace("-", "_"): value for key, value in config.items()}

    def _pin_acceptance(self, flags: Flags) -> None:
        if self.accept_length and not self.own_accept_length:
            config = self._speculative_config | {
                "rejection_sample_method": "synthetic",
                "synthetic_acceptance_length": self.accept_length,
            }
            flags.take(SPECULATIVE_CONFIG)
            flags.offer(SPECULATIVE_CONFIG, json.dumps(config))

    @property
    def block_tokens(self) -> int:
        return 16 if self.on_gpu else 128

    @property
    def api_processes(self) -> int:
        starts_several = _up_to_model(self.command)[-1] == "serve"
        updates_loras = "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in os.environ | self.spec.env
        if not starts_several or updates_loras or self.flags().mention(API_SERVER_FLAGS):
            return 1
        return super().api_processes

    @property
    def graph_sizes(self) -> list[int]:
        """The CUDA graph sizes, up to the first that holds every token that can be in flight."""
        needed = max(self.peak_tokens, DECODE_GRAPH_SIZES[-1])
        largest = next((size for size in GRAPH_SIZES if size >= needed), GRAPH_SIZES[-1])
        decode = {size for size in DECODE_GRAPH_SIZES if size < self.slots} | {self.slots}
        return sorted(size for size in decode.union(GRAPH_SIZES) if size <= largest)

    def space(self) -> list[Dimension]:
        tokens = (2048, 4096, 8192, 16384, 32768) if self.on_gpu else (512, 1024, 2048, 4096)
        found = [
            self.batch_limit("--max-num-seqs"),
            self.prefill_budgets("--max-num-batched-tokens", tokens),
            self.front_ends("--api-server-count"),
            either("--no-async-scheduling"),
        ]
        if self.on_gpu:
            found.append(numbers("--block-size", self.block_tokens, (32, 64)))
            found.append(either("--max-cudagraph-capture-size 512"))  # No padding of prefills.
        return found

    def launch(self, weights: Path, port: int) -> Launch:
        limits, flags = self.limits, self.vllm_style_flags(port)
        self.offer_checkpoint_kv(flags)
        self._pin_acceptance(flags)
        flags.offer(f"--{'' if limits.prefix_cache else 'no-'}enable-prefix-caching")
        flags.offer("--enable-prompt-tokens-details")
        flags.offer("--generation-config", "vllm")  # Not the model's own top-k and top-p.
        flags.offer("--disable-uvicorn-access-log")
        if self.on_gpu and not flags.mention(GRAPH_FLAGS):
            flags.offer("--cudagraph-capture-sizes", *self.graph_sizes)
        if self.api_processes > 1:
            flags.offer("--api-server-count", self.api_processes)
        if limits.kv_bytes and not self.sizes_itself:
            flags.offer("--kv-cache-memory-bytes", limits.kv_bytes)
            flags.offer("--gpu-memory-utilization", STARTING_SHARE)
        if limits.embeddings:
            flags.offer("--runner", "pooling")  # It converts a generator by itself.
        if limits.profile_dir:
            flags.offer("--profiler-config", _profiler_config(limits.profile_dir))
        return Launch(
            command=(*_up_to_model(self.command), str(weights), *flags.words),
            port=flags.number("--port") or port,
            env=self._environment(),
            settings=settings(
                dtype=self.quantisation or self.dtype,
                context=flags.value("--max-model-len"),
                slots=flags.value("--max-num-seqs"),
                kv_bytes=flags.number("--kv-cache-memory-bytes"),
                prefix_cache=not flags.has("--no-enable-prefix-caching"),
            ),
        )

    def _environment(self) -> dict[str, str]:
        if self.limits.production:
            return unless_set(DEFAULT_ENV)
        # Two that start together would write the same files of compiled code.
        own_cache = cache_dir() / "vllm" / f"{zlib.crc32(self.spec.label.encode()):08x}"
        return unless_set(DEFAULT_ENV | {"VLLM_CACHE_ROOT": str(own_cache)})


def _json_or_text(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _up_to_model(program: tuple[str, ...]) -> tuple[str, ...]:
    """Return the words before the model: `vllm serve`, or else a command and --model."""
    if Path(program[-1]).name == "vllm":
        return (*program, "serve")
    return program if program[-1] == "serve" else (*program, "--model")


def _profiler_config(folder: Path) -> str:
    return json.dumps(
        {
            "profiler": "torch",
            "torch_profiler_dir": str(folder.absolute()),
            "torch_profiler_with_stack": False,
            "torch_profiler_dump_cuda_time_total": False,  # That table takes minutes.
            "ignore_frontend": True,
        }
    )
