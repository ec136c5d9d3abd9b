"""Starts and recognises SGLang's server, checked against the source of 0.5.17 and 0.5.23."""

import math
import os
from pathlib import Path
from typing import ClassVar

from harness.answers.fidelity import Prediction
from harness.engines.adapter import Adapter, Launch, settings
from harness.engines.client import Client, Identity, Json, as_count, as_object, as_text
from harness.engines.flags import as_float
from harness.engines.logprobs import (
    TOP_TOKENS,
    Predictor,
    Prompt,
    Scoring,
    Tokens,
    as_prediction,
    likeliest,
    parse,
)
from harness.engines.process import HOST, unless_set
from harness.engines.prometheus_names import Dialect, Traffic
from harness.engines.search_space import Dimension, either
from harness.engines.spec_fields import expand
from harness.verdict.diagnosis import Advice

RESERVED_TOKENS = 8  # It cuts short a request that comes within a few tokens of its context.
DEFAULT_ENV = {
    "SGLANG_HOST_IP": HOST,  # Otherwise it looks for a route to a public address.
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # Otherwise /health generates a token.
    "SGLANG_TIMEOUT_KEEP_ALIVE": "3600",  # So that it closes no connection as we reuse it.
    # Otherwise it kills a tokenizer worker that takes over 10 s to import.
    "SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300",
}
ACCEPT_LENGTH = "SGLANG_SIMULATE_ACC_LEN"
DECODE_GRAPH_FLAGS = "^--cuda-graph-(config|(max-)?bs(-decode)?)(=|$)"
SINGLE_TOKENIZER_FLAGS = "^--(grpc|elastic-ep|skip-tokenizer-init)"  # These allow only one worker.


Scored = tuple[float | None, int, str | None]  # A logprob, its token's id, and that token's text.


class NativePredictor(Predictor):
    """Uses /generate, which names tokens by id and scores a whole prompt in one pass."""

    scoring = Scoring.IN_ONE_PASS

    async def generate(self, prompt: Prompt, count: int, slot: int) -> list[Prediction]:
        found = await self._generate(prompt.ids, count, "output_top_logprobs")
        return [prediction for prediction in found if prediction]

    async def score(self, prompt: Tokens, tokens: Tokens, slot: int) -> list[Prediction | None]:
        whole = [*prompt, *tokens]
        found = await self._generate(whole, 1, "input_top_logprobs", logprob_start_len=0)
        return found[len(prompt) :] if len(found) == len(whole) else []

    async def _generate(
        self, ids: Tokens, count: int, key: str, **fields: int
    ) -> list[Prediction | None]:
        body = {
            "input_ids": list(ids),
            "sampling_params": {"max_new_tokens": count, "temperature": 0},
            "return_logprob": True,
            "top_logprobs_num": TOP_TOKENS,
        }
        info = as_object((await self.post("/generate", body | fields)).get("meta_info"))
        return [
            as_prediction(likeliest((token, logprob) for logprob, token, _ in top or ()))
            for top in parse(info.get(key), list[list[Scored] | None]) or ()
        ]


class Sglang(Adapter):
    program = ("sglang",)
    package = "sglang"
    how_to_install = "pip install sglang, in an environment of its own, and put its bin/ on PATH."
    aliases = (
        ("--model-path", "--model"),
        ("--tensor-parallel-size", "--tp-size", "--tp"),
        ("--pipeline-parallel-size", "--pp-size", "--pp"),
        ("--data-parallel-size", "--dp-size", "--dp"),
        ("--speculative-algorithm", "--speculative-algo"),
    )
    memory_flags = ("--max-total-tokens", "--mem-fraction-static")
    speculation_flags = ("--speculative-algorithm",)
    pins_acceptance = True
    context_flag = "--context-length"
    weight_formats = ("fp8",)
    kv_flags: ClassVar = {"fp8": ("--kv-cache-dtype", "fp8_e4m3")}

    takes_token_ids = takes_cache_salt = serves_embeddings = True
    predictor = NativePredictor
    tokenize_route = "/tokenize"
    reset_route = "/flush_cache?timeout=10"
    dialect = Dialect(
        running="sglang:num_running_reqs",
        waiting="sglang:num_queue_reqs",
        kv_usage=("sglang:token_usage",),
        preemptions="sglang:num_retracted_requests_total",
        cached_tokens="sglang:cached_tokens_total",
        prompt_tokens="sglang:prompt_tokens_total",
        acceptance_rate="sglang:spec_accept_rate",
        tokens_per_step="sglang:spec_accept_length",
        lazy_counters=True,
        # Each rank of a replica reports the same requests, in total and again by priority.
        count_only={"pp_rank": "0", "priority": ""},
        replica_label="dp_rank",
        rank_label="tp_rank",
        traffic=Traffic(
            input_tokens="sglang:prompt_tokens_total",
            output_tokens="sglang:generation_tokens_total",
            # Its num_aborted_requests_total also counts streams that ended well.
            input_len="sglang:prompt_tokens_histogram",
            output_len="sglang:generation_tokens_histogram",
            ttft="sglang:time_to_first_token_seconds",
            itl="sglang:inter_token_latency_seconds",
            e2e="sglang:e2e_request_latency_seconds",
        ),
        how_to_enable="Start SGLang with --enable-metrics.",
    )
    advice = Advice(
        front_end="Try 'sglang --tokenizer-worker-num {processes}'.",
        host="Give it CUDA graphs for its whole batch with --cuda-graph-max-bs-decode. If it has "
        "them and its overlap scheduler is on, only a faster CPU helps.",
        kv_capacity="Raise --max-total-tokens.",
        narrow_kv="--kv-cache-dtype fp8_e4m3",
        batch_limit="Raise --max-running-requests.",
        prefix_cache="Start it without --disable-radix-cache.",
    )
    cores_per_api_process = 2  # Its API processes take over twice vLLM's CPU time per token.
    prefill_chunk = None  # By default it runs all of a prompt's chunks before any stream.

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        if card.get("owned_by") != "sglang":
            return None
        info = (await client.get("/server_info")).json
        info = info or (await client.get("/get_server_info")).json
        return Identity(
            version=as_text(info.get("version")),
            context=as_count(card.get("max_model_len")),
            slots=as_count(info.get("max_running_requests")),
            dtype=as_text(info.get("quantization")),
            source=as_text(info.get("model_path")),
        )

    @property
    def random_weights(self) -> bool:
        return self.flags().value("--load-format") == "dummy"

    @property
    def api_processes(self) -> int:
        return 1 if self.flags().mention(SINGLE_TOKENIZER_FLAGS) else super().api_processes

    @property
    def own_accept_length(self) -> float | None:
        length = as_float((os.environ | expand(self.spec.env)).get(ACCEPT_LENGTH))
        return length if length and length > 0 else None

    @property
    def most_step_tokens(self) -> int | None:
        """The depth of its tree of drafts, to which it would cut a pinned length in silence."""
        flags = self.flags()
        if (flags.value("--speculative-algorithm") or "").upper() == "NGRAM":
            return flags.number("--speculative-num-draft-tokens")
        steps = flags.number("--speculative-num-steps")
        return steps and steps + 1

    def space(self) -> list[Dimension]:
        found = [
            self.batch_limit("--max-running-requests"),
            self.prefill_budgets("--chunked-prefill-size", (2048, 4096, 8192, 16384)),
            self.front_ends("--tokenizer-worker-num"),
            either("--enable-mixed-chunk"),
        ]
        if self.cache_tokens:
            found.append(either("--schedule-policy lpm"))
        return found

    def launch(self, weights: Path, port: int) -> Launch:
        limits, flags, per_token = self.limits, self.flags(), self._kv_bytes_per_token_and_gpu
        context = limits.context + RESERVED_TOKENS
        flags.offer("--model-path", weights)
        flags.offer("--host", HOST)
        flags.offer("--port", port)
        flags.offer("--served-model-name", self.served_name)
        self.offer_dtype(flags)
        flags.offer("--context-length", min(context, self.model.context or context))
        flags.offer("--max-running-requests", self.slots)
        flags.offer("--sampling-defaults", "openai")  # Not the model's own top-k and top-p.
        flags.offer("--enable-metrics")
        flags.offer("--enable-cache-report")
        flags.offer("--log-level-http", "warning")
        self.offer_checkpoint_kv(flags)
        if self.on_gpu and not flags.mention(DECODE_GRAPH_FLAGS):
            # Its default goes by the GPU's memory, and larger batches decode without a graph.
            flags.offer("--cuda-graph-max-bs-decode", flags.value("--max-running-requests"))
        if self.api_processes > 1:
            flags.offer("--tokenizer-worker-num", self.api_processes)
        if flags.given("--enable-priority-scheduling"):
            flags.offer("--schedule-low-priority-values-first")  # As vLLM and ref do.
        if not limits.prefix_cache:
            flags.offer("--disable-radix-cache")
        if limits.embeddings:
            flags.offer("--is-embedding")
        if limits.kv_bytes and per_token and not self.sizes_itself:
            flags.offer("--max-total-tokens", limits.kv_bytes // per_token)
        pinned = {ACCEPT_LENGTH: str(self.accept_length)} if self.accept_length else {}
        if pinned:
            pinned["SGLANG_SIMULATE_ACC_METHOD"] = "match-expected"
        verb = ("serve",) if Path(self.command[-1]).name == "sglang" else ()
        return Launch(
            command=(*self.command, *verb, *flags.words),
            port=flags.number("--port") or port,
            env=unless_set(DEFAULT_ENV) | pinned,
            settings=settings(
                dtype=self.quantisation or self.dtype,
                context=flags.value("--context-length"),
                slots=flags.value("--max-running-requests"),
                kv_bytes=(flags.number("--max-total-tokens") or 0) * (per_token or 0),
                prefix_cache=not flags.has("--disable-radix-cache"),
            ),
        )

    @property
    def _kv_bytes_per_token_and_gpu(self) -> int | None:
        """The KV bytes that one GPU holds per token. The memory budget is also per GPU."""
        architecture, bits, flags = self.model.architecture, self.precision.kv_bits, self.flags()
        if not architecture or not bits:
            return None
        ranks = self.tensor_parallel
        if flags.given("--enable-dp-attention"):  # Each replica's attention gets a share of them.
            ranks = max(ranks // (flags.number("--data-parallel-size") or 1), 1)
        # With more ranks than KV heads, the heads are copied.
        layers = architecture.attentions
        total = sum(layer.token_bytes(bits) / min(ranks, layer.kv_heads) for layer in layers)
        return math.ceil(total / self.pipeline_parallel)

    @property
    def served_name(self) -> str:
        """The model's name without colons, since SGLang reads a LoRA adapter's name after one."""
        return self.model.name.replace(":", "-")
