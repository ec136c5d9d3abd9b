"""Starts and recognises llama.cpp's llama-server."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import psutil
from msgspec import Struct
from msgspec.structs import replace

from harness.answers.fidelity import Prediction
from harness.devices.cgroup import core_count, host_memory
from harness.devices.host import GIB, MIB, cpu_has_avx
from harness.engines.adapter import Launch, settings
from harness.engines.client import Client, Identity, Json, as_count, as_object, as_text
from harness.engines.flags import Flags
from harness.engines.gguf_adapter import GPU_BATCH_TOKENS, GgufAdapter
from harness.engines.logprobs import TOP_TOKENS, PrefixPredictor, Prompt, Tokens, likeliest, parse
from harness.engines.probe import CERTAIN, SHORT_QUESTION, end_token_ids, probe, probe_ignore_eos
from harness.engines.process import HOST, output_of, unless_set
from harness.engines.prometheus_names import Dialect, Traffic
from harness.engines.running import RunningServer
from harness.engines.search_space import Dimension, either, numbers
from harness.engines.spec_fields import SpecFields, expand
from harness.load.target import Target
from harness.models.gguf.export import partial_tokens, read_byte_level_bpe
from harness.models.resolve import Model, resolve
from harness.protocols.registry import PROTOCOLS
from harness.verdict.diagnosis import Advice
from workloads.workload import Workload

SPARE_HTTP_THREADS = 16  # A stream holds a thread to its end, and /metrics needs one too.
CPU_BATCH_TOKENS = 512  # Its own default.
# In a unified KV cache, each token's attention spans every slot's cells, so its cost grows with the
# cache. These are the longest context and the largest cache at which we have measured it to win.
UNIFIED_MAX_CONTEXT = 1280
UNIFIED_MAX_TOKENS = 64 * UNIFIED_MAX_CONTEXT
HOST_CACHE_BYTES = 8 * GIB  # Its own default.
# For a build without code for this GPU: let the driver keep all that it compiles.
DEFAULT_ENV = {"CUDA_CACHE_MAXSIZE": str(4 * GIB)}
# A device, such as CUDA0, or a back end in the system_info line.
GPU_NAMED = re.compile(r"\b(CUDA|ROCm|HIP|MUSA|Metal|MTL|Vulkan|SYCL)(\d+\b| ?:)")
NO_GPU_FOUND = re.compile(r"no usable GPU found|failed to initialize (CUDA|ROCm|MUSA)")
KV_TYPES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


class Token(Struct):
    id: int
    logprob: float | None = None
    top_logprobs: list["Token"] = []


class NativePredictor(PrefixPredictor):
    """Uses /completion, which names tokens by id."""

    async def encode(self, text: str) -> list[int] | None:
        if ids := await super().encode(text):
            return ids
        response = await self.post("/tokenize", {"content": text, "add_special": True})
        return parse(response.get("tokens"), list[int])

    async def generate(self, prompt: Prompt, count: int, slot: int) -> list[Prediction]:
        native = await self._predict(prompt.ids, count, slot)
        return native or await super().generate(prompt, count, slot)

    async def after(self, prefix: Tokens, slot: int) -> Prediction | None:
        return next(iter(await self._predict(prefix, 1, slot)), None)

    async def _predict(self, prompt: Tokens, count: int, slot: int) -> list[Prediction]:
        body = {
            "prompt": list(prompt),
            "n_predict": count,
            "n_probs": TOP_TOKENS,
            "temperature": 0,
            "return_tokens": True,
            "cache_prompt": True,
            "id_slot": slot if self.engine.process else -1,  # A URL may have other users.
        }
        response = await self.post("/completion", body)
        tokens = parse(response.get("tokens"), list[int]) or []
        listed = parse(response.get("completion_probabilities"), list[Token]) or []
        predictions = [Prediction(token) for token in tokens]
        for at, (token, entry) in enumerate(zip(tokens, listed, strict=False)):
            if entry.id != token:  # It skips a token that ends inside a character.
                break
            top = likeliest((rival.id, rival.logprob) for rival in entry.top_logprobs)
            predictions[at] = Prediction(token, top)
        return predictions


class Llamacpp(GgufAdapter):
    program = ("llama-server",)
    how_to_install = (
        "Put llama-server on PATH: a release from github.com/ggml-org/llama.cpp, "
        "`brew install llama.cpp`, or conda-forge's llama.cpp."
    )
    api_key_env = "LLAMA_API_KEY"
    aliases = (
        ("--model", "-m"),
        ("--alias", "-a"),
        ("--parallel", "-np"),
        ("--ctx-size", "-c"),
        ("--n-gpu-layers", "--gpu-layers", "-ngl"),
        ("--flash-attn", "-fa"),
        ("--threads", "-t"),
        ("--threads-batch", "-tb"),
        ("--batch-size", "-b"),
        ("--ubatch-size", "-ub"),
        ("--embeddings", "--embedding"),
        ("--model-draft", "--spec-draft-model", "-md"),
        ("--cache-ram", "-cram"),
        ("--cache-type-k", "-ctk"),
        ("--cache-type-v", "-ctv"),
        ("--kv-unified", "-kvu"),
        ("--no-kv-unified", "-no-kvu"),
        ("--fit", "-fit"),
        ("--timeout", "-to"),
        ("--hf-repo", "-hf", "-hfr"),
        ("--hf-repo-draft", "--spec-draft-hf", "-hfd", "-hfrd"),
    )
    memory_flags = ("--ctx-size", "--hf-repo")
    speculation_flags = ("--spec-type", "--spec-default", "--model-draft", "--hf-repo-draft")
    context_flag = "--ctx-size ÷ --parallel"
    kv_flags: ClassVar = {kv: ("--cache-type-k", kv, "--cache-type-v", kv) for kv in KV_TYPES}

    takes_token_ids = serves_embeddings = True
    predictor = NativePredictor
    dialect = Dialect(
        running="llamacpp:requests_processing",
        waiting="llamacpp:requests_deferred",
        kv_usage=("llamacpp:kv_cache_usage_ratio",),
        steps="llamacpp:n_decode_total",
        batch_mean="llamacpp:n_busy_slots_per_decode",
        traffic=Traffic(
            input_tokens="llamacpp:prompt_tokens_total",
            output_tokens="llamacpp:tokens_predicted_total",
            decode_s="llamacpp:tokens_predicted_seconds_total",
        ),
        how_to_enable="Start llama-server with --metrics.",
    )
    advice = Advice(
        host="llama-server samples and streams each slot on the CPU between steps. "
        "llama-batched-bench shows what its kernels alone can do.",
        kv_capacity="Raise --ctx-size.",
        narrow_kv="--cache-type-k q8_0 --cache-type-v q8_0",
        batch_limit="Raise --parallel, and --ctx-size with it.",
        prefix_cache="Start it with --cache-prompt, in place of --no-cache-prompt.",
        long_prompts="Lower --batch-size.",
        static_batches="Start it without --no-cont-batching.",
    )
    prefill_chunk = 2048

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        props = (await client.get("/props")).json
        if card.get("owned_by") != "llamacpp" and "total_slots" not in props:
            return None
        return Identity(
            version=as_text(props.get("build_info")),
            context=as_count(as_object(props.get("default_generation_settings")).get("n_ctx")),
            slots=as_count(props.get("total_slots")),
            source=as_text(props.get("model_path")),
        )

    @classmethod
    async def demands_key(cls, client: Client) -> bool:
        return (await client.get("/props")).status == 401

    @classmethod
    def adapt(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        # By default it samples with top-k, top-p and min-p, which the others leave off. Its greedy
        # choice is fastest as a top-k of 1, which spares it a softmax over the vocabulary.
        fields: dict[str, Any] = {"top_k": int(workload.temperature == 0), "top_p": 1, "min_p": 0}
        # It has no cache salt. Where no reuse is meant, its cache could only hold an earlier cell.
        reuses = workload.reusable_tokens
        if not engine.limits.prefix_cache or (workload.has_own_text and not reuses):
            fields["cache_prompt"] = False
        # A pass takes only consecutive slots, and its own choice scatters the streams. But that
        # choice is also how it finds a cached prefix, and how it serves other users.
        pinned = 0 if engine.process is None or reuses else engine.identity.slots or 0
        # Its host cache cannot be emptied, so each cell's prompts must differ from earlier ones.
        if cls._has_host_cache(engine) and workload.has_own_text and reuses:
            salted = not workload.is_verbatim
            target = replace(target, cache_salt=salted, salt_in_prompt=salted)
        return replace(target, defaults=fields, keep_alive=False, pinned_slots=pinned)

    @classmethod
    def _has_host_cache(cls, engine: RunningServer) -> bool:
        return Flags(engine.record.command, cls.aliases).value("--cache-ram") not in (None, "0")

    @classmethod
    async def work_around(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        """Ban tokens for builds that ignore ignore_eos (b7700) or fail on invalid UTF-8."""
        # A route that drops ignore_eos drops logit_bias too.
        if "logit_bias" in target.body or not target.protocol.has_ignore_eos:
            return target
        banned = await _fatal_partial_tokens(engine, target)
        if workload.ignore_eos and target.sends_ignore_eos:
            banned += await _end_tokens_to_ban(engine, target)
        bans = {"logit_bias": [[token_id, False] for token_id in sorted(set(banned))]}
        return replace(target, defaults=target.defaults | bans) if banned else target

    @classmethod
    async def tokenize(cls, engine: RunningServer, text: str) -> object:
        return (await engine.client.post("/tokenize", {"content": text})).json.get("tokens")

    @classmethod
    async def reset_cache(cls, engine: RunningServer) -> bool:
        """Overwrite each slot's cached prompt with a short one. The host cache stays."""
        slots = range(engine.identity.slots or 0)
        replaced = all([await engine.complete_one(id_slot=slot) for slot in slots])
        return replaced and not cls._has_host_cache(engine)

    @classmethod
    def model_in_flags(cls, spec: SpecFields) -> Model | None:
        flags = Flags(spec.flags, cls.aliases)
        file = flags.value("--model")
        if repository := flags.value("--hf-repo"):
            return Model(name=repository, folder=Path())
        if file and spec.command and not Path(file).exists():  # Inside a container, perhaps.
            return Model(name=file, folder=Path())
        return resolve(file, weights=False) if file else None

    @property
    def brings_gguf(self) -> bool:
        return super().brings_gguf or any(map(self.flags().given, ("--model", "--hf-repo")))

    @property
    def kv_types(self) -> tuple[str, str]:
        flags = self.flags()
        return flags.value("--cache-type-k") or "f16", flags.value("--cache-type-v") or "f16"

    @property
    def own_slots(self) -> int | None:
        return self.flags().number("--parallel")

    def launch(self, weights: Path, port: int) -> Launch:
        flags, slots, usage = self.flags(), self.slots_that_fit, self._usage
        if self.wanted_type:
            flags.take("--quantization")
            flags.take("--model")
        if not flags.given("--hf-repo"):
            flags.offer("--model", weights)
        flags.offer("--host", HOST)
        flags.offer("--port", port)
        flags.offer("--alias", self.model.name)
        flags.offer("--parallel", slots)
        can_ask = all(PROTOCOLS[name].has_ignore_eos for name in self.limits.endpoints)
        if self.limits.ignore_eos and not can_ask:
            flags.offer("--ignore-eos")
        flags.offer("--ctx-size", slots * self.slot_tokens)
        for flag in (*self._embedding_settings(), *self._best_settings(usage, slots)):
            if not usage or re.search(rf"{flag[0]}[\s,]", usage):
                flags.offer(*flag)
        if usage and "--no-kv-unified" not in usage:
            flags.drop("--no-kv-unified")  # Such a build splits its cache unless told otherwise.
        return Launch(
            command=(*self.command, *flags.words),
            port=flags.number("--port") or port,
            env=unless_set(DEFAULT_ENV),
            settings=self._settings(flags),
            notes=(*self.notes(), *self._host_cache_notes(), *self._cache_notes(flags)),
        )

    def space(self) -> list[Dimension]:
        unified = self.on_gpu and self._unifying_wins(self.slots_that_fit)
        found = [
            self.batch_limit("--parallel"),
            either("--no-kv-unified" if unified else "--kv-unified"),
            either("--flash-attn off"),
        ]
        if not self.limits.embeddings:  # Whose inputs have to fit one pass.
            usual = GPU_BATCH_TOKENS if self.on_gpu else CPU_BATCH_TOKENS
            found.append(numbers("--ubatch-size", usual, (128, 256, 512, 1024, 2048)))
        if self.on_gpu:
            found.append(either("--backend-sampling", relieves="host"))
        else:
            cores = core_count()
            counts = {max(count, 1) for count in (cores // 4, cores // 2, cores - 1, cores)}
            usual = self.thread_limit or psutil.cpu_count(logical=False) or cores
            found.append(numbers("--threads", usual, counts))
        usage = self._usage
        return [each for each in found if not usage or all(name in usage for name in each.names)]

    def handicaps(self, log: str) -> tuple[str, ...]:
        if self._uses_gpu(log):
            return ()
        notes = []
        if self.on_gpu:
            notes.append("This llama.cpp build does not use the GPU. Install a CUDA build.")
        features = re.search(r"^.*system_info: .*$", log, re.MULTILINE)
        if features and "AVX" not in features[0].replace("AVX = 0", "") and cpu_has_avx():
            notes.append(
                "This llama.cpp build lacks AVX, which this CPU has, so its figures are unfairly "
                "low. Use a release from github.com/ggml-org/llama.cpp, or build it here."
            )
        return tuple(notes)

    def _uses_gpu(self, log: str) -> bool:
        """Check the log for a GPU. Not every build logs one, so fall back on --list-devices."""
        if NO_GPU_FOUND.search(log):
            return False
        if GPU_NAMED.search(log):
            return True
        can_ask = self.on_gpu and "--list-devices" in self._usage
        return can_ask and bool(GPU_NAMED.search(self._output("--list-devices")))

    def _best_settings(self, usage: str, slots: int) -> list[tuple[str, ...]]:
        flags: list[tuple[str, ...]] = [
            ("--metrics",),
            ("--threads-http", str(self.limits.slots + SPARE_HTTP_THREADS)),
            ("--timeout", "3600"),
            ("--fit", "off"),  # It would size itself by what its neighbours have loaded so far.
            ("--cache-ram", str(self._host_cache_mib)),
        ]
        if not self.limits.prefix_cache:
            flags.append(("--no-cache-prompt",))
        if threads := self.thread_limit:
            flags.append(("--threads", str(threads)))
        if self.on_gpu:
            # "auto" is "on" unless the GPU has no kernel for these heads. Old builds take no value.
            value = () if usage and "--flash-attn [" not in usage else ("auto",)
            flags += [("--n-gpu-layers", "999"), ("--flash-attn", *value)]
            if not self.limits.embeddings:
                flags.append(("--ubatch-size", str(GPU_BATCH_TOKENS)))
            if self._unifying_wins(slots):
                flags.append(("--kv-unified",))
        return flags

    def _embedding_settings(self) -> list[tuple[str, ...]]:
        if not self.limits.embeddings:
            return []
        # An input is pooled in one pass, so it has to fit one.
        tokens = str(max(self.slot_tokens, GPU_BATCH_TOKENS if self.on_gpu else CPU_BATCH_TOKENS))
        flags: list[tuple[str, ...]] = [("--batch-size", tokens), ("--ubatch-size", tokens)]
        # A generator has no pooling of its own, and the mean costs what any other does.
        return [("--embeddings",), ("--pooling", "mean"), *flags]

    def _unifying_wins(self, slots: int) -> bool:
        if self.flags().given("--ctx-size"):
            return False  # That cache might fill up, and a full unified one fails every stream.
        small = self.slot_tokens <= min(UNIFIED_MAX_CONTEXT, UNIFIED_MAX_TOKENS // slots)
        return self.limits.uneven and small

    @cached_property
    def _usage(self) -> str:
        """This build's --help, or "" if it gives none. The flags differ between builds."""
        return self._output("--help")

    def _output(self, flag: str) -> str:
        return output_of(*self.command, flag, env=expand(self.spec.env))

    def _settings(self, flags: Flags) -> dict[str, str]:
        used_bytes = (flags.number("--ctx-size") or 0) * (self.kv_bytes_per_token or 0)
        # The budget is its limit too. It takes less when its slots need less.
        budget = self.limits.kv_bytes or 0
        return settings(
            dtype=self.stored_type,
            context=self.limits.context,
            slots=flags.value("--parallel"),
            kv_bytes=used_bytes if self.sizes_itself else max(budget, used_bytes),
            prefix_cache=self.limits.prefix_cache and not flags.has("--no-cache-prompt"),
        )

    def _host_cache_notes(self) -> tuple[str, ...]:
        if self.cache_tokens and self.limits.verbatim and not self.flags().given("--cache-ram"):
            return (
                "It reuses only each slot's last prompt: its larger cache (--cache-ram) is off, "
                "because it cannot be emptied between cells, and verbatim bodies cannot be varied.",
            )
        return ()

    def _cache_notes(self, flags: Flags) -> tuple[str, ...]:
        if flags.has("--kv-unified"):
            return ("Its slots share one KV cache (--kv-unified), so its context is all of that.",)
        if self.on_gpu and self.limits.uneven and not self.flags().given("--no-kv-unified"):
            return (
                "Each slot has its own KV cache, so answers of different lengths split its steps. "
                "Compare 'llamacpp --kv-unified', which may be faster.",
            )
        return ()

    @property
    def _host_cache_mib(self) -> int:
        """The size of the prompt cache in host memory, or 0 where it would do harm.

        Filling that cache stalls the server, and it cannot be emptied between cells.
        """
        if not self.cache_tokens or self.limits.verbatim:
            return 0
        # It stores each prompt whole, shared prefix and all, so it may outgrow the others' pools.
        memory = host_memory()
        room_bytes = memory.total_bytes if self.limits.production else memory.free_bytes
        return min(HOST_CACHE_BYTES, room_bytes // 4) // MIB


async def _end_tokens_to_ban(engine: RunningServer, target: Target) -> list[int]:
    """Return the end tokens if this build stops at them despite ignore_eos."""
    end_ids = end_token_ids(engine, target)
    if not end_ids or not (await probe_ignore_eos(engine, target)).stopped:
        return []
    engine.note("This build ignores ignore_eos, so requests ban its end tokens.")
    return end_ids


async def _fatal_partial_tokens(engine: RunningServer, target: Target) -> list[int]:
    """Return the tokens that hold part of a character, if they fail a request."""
    raw = read_byte_level_bpe(target.tokenizer) if target.tokenizer else None
    partial = partial_tokens(raw) if raw else []
    if not partial:
        engine.note(
            "Some of its builds fail a request whose output is not valid UTF-8. If "
            "requests fail so, give --model, so that such tokens can be banned."
        )
        return []
    bias = {str(partial[0]): CERTAIN}
    if (await probe(engine, target, SHORT_QUESTION, logit_bias=bias, max_tokens=4)).worked:
        return []
    engine.note(
        f"It fails on invalid UTF-8, so each request bans {len(partial):,} tokens that hold part "
        "of a character. That may slow its sampler; for the price, run it beside an engine whose "
        "body sets logit_bias = []."
    )
    return list(partial)
