"""Defines the base class that holds everything specific to one kind of engine."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from msgspec import Struct, field

from harness.devices.cgroup import core_count
from harness.devices.host import GIB, MIB
from harness.engines.client import Client, Identity, Json
from harness.engines.flags import Flags
from harness.engines.limits import Limits, round_up, settle
from harness.engines.logprobs import Predictor
from harness.engines.process import HOST, package_version
from harness.engines.prometheus_names import Dialect
from harness.engines.running import RunningServer
from harness.engines.search_space import BATCH_LIMIT, Dimension, numbers
from harness.engines.spec_fields import SpecFields
from harness.load.target import Target
from harness.models.gguf.header import is_gguf
from harness.models.loaded import LoadedModel, as_loaded
from harness.models.resolve import Model, resolve
from harness.precision import Precision, choose_dtype
from harness.results.doctor import Check, State
from harness.verdict.diagnosis import Advice
from workloads.workload import Workload

# The largest KV block of any engine here. vLLM keeps one block back.
SPARE_TOKENS = 256
# One Python process streams only some thousands of tokens per second, far fewer than a GPU makes.
STREAMS_PER_API_PROCESS = 16
MAX_API_PROCESSES = 8


class Launch(Struct, frozen=True, kw_only=True):
    command: tuple[str, ...]
    port: int
    served_name: str | None = None  # The model to ask for, if it is not the plan's name.
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Adapter:
    """Describes a kind of engine, so that no other code has to test which kind it has.

    The class attributes and class methods apply to any server of the kind, whoever started it. An
    instance is one engine that we start, with its spec, its model and the plan's limits.
    """

    program: tuple[str, ...] = ()  # Empty: the user gives the whole command.
    package = ""  # The Python distribution that brings the program, if one does.
    how_to_install = ""
    position = 2  # Its place in lists of kinds. Ties are sorted by name.
    api_key_env: str | None = None  # The variable from which the server reads its API key.
    overhead_bytes = 4 * GIB  # Beside weights and KV: the runtime, activations and graphs.
    uses_other_devices = True  # Some builds run on accelerators that are not NVIDIA's.
    fills_memory = True  # Without a KV budget, it takes most of the device's memory.
    aliases: tuple[tuple[str, ...], ...] = ()
    memory_flags: tuple[str, ...] = ()  # With any of these, the user has sized the KV cache.
    speculation_flags: tuple[str, ...] = ()  # With any of these, it decodes speculatively.
    pins_acceptance = False  # `launch` applies `accept_length`.
    context_flag = ""  # What to raise if a request is too long.
    # For --quant: the values that its --quantization takes, and the flags for each KV format.
    weight_formats: tuple[str, ...] = ()
    kv_flags: ClassVar[dict[str, tuple[str, ...]]] = {}
    applies_checkpoint_kv = False  # With --kv-cache-dtype auto it uses the checkpoint's format.
    tuned_schemes: tuple[str, ...] = ("fp8", "kv-fp8")  # The formats that `tune` tries.

    takes_token_ids = False
    takes_cache_salt = False
    takes_ignore_eos = True
    serves_embeddings = False  # When `limits.embeddings` is set.
    predictor: type[Predictor] = Predictor  # How to ask it for logprobs.
    tokenize_route: str | None = None
    reset_route: str | None = None  # Empties the prefix cache.
    has_profile_routes = False  # /start_profile and /stop_profile. Without them, CUPTI is used.
    dialect = Dialect()
    advice = Advice()
    # The prompt tokens that it computes in one step by default. Only a longer prompt shows whether
    # it chunks its prefill. None: even its defaults let a prompt hold up the streams.
    prefill_chunk: int | None = 1024
    cores_per_api_process = 4  # The others are left to the engine's core and the load client.

    # These apply to any server of this kind.

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        """Return the server's identity, or None if it is not of this kind.

        `card` is the model's entry in the server's list of models, or empty.
        """
        return None

    @classmethod
    async def demands_key(cls, client: Client) -> bool:
        """Return whether the server wants an API key although it lists its models to anyone."""
        return False

    @classmethod
    def adapt(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        """Return the target with the changes that this kind's requests are known to need."""
        return target

    @classmethod
    async def work_around(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        """Probe for the faults of some builds, and return a target that avoids them."""
        return target

    @classmethod
    async def tokenize(cls, engine: RunningServer, text: str) -> object:
        """Return the server's token ids without special tokens, or None if it cannot be asked."""
        if cls.tokenize_route is None:
            return None
        body = {"model": engine.served_name, "prompt": text, "add_special_tokens": False}
        return (await engine.client.post(cls.tokenize_route, body)).json.get("tokens")

    @classmethod
    async def reset_cache(cls, engine: RunningServer) -> bool:
        """Empty the prefix cache, and return whether that worked."""
        if cls.reset_route is None:
            return False
        response = await engine.client.post(cls.reset_route)
        return response.ok and response.json.get("success") is not False

    # These describe the program that is installed on this machine.

    @classmethod
    def installed(cls) -> bool:
        return bool(cls.program and shutil.which(cls.program[0]))

    @classmethod
    def installed_version(cls, program: str) -> str | None:
        path = shutil.which(program)
        return package_version(cls.package, path) if cls.package and path else None

    @classmethod
    def examine(cls, kind: str) -> Check | None:
        """Return this kind's line in `doctor`, or None if it must be started to find out."""
        program = str(shutil.which(cls.program[0]))
        version = cls.installed_version(program)
        return Check(kind, State.FOUND, f"{version}, at {program}") if version else None

    # These apply to one engine that we start.

    def __init__(self, spec: SpecFields, limits: Limits, model: Model, on_gpu: bool) -> None:
        self.spec = spec
        self.limits = settle(limits, model, on_gpu)
        self._leaves_dtype = limits.other_device and limits.dtype.lower() == "auto"
        self.command = spec.command or self.program
        self.model = model
        self.on_gpu = on_gpu
        self.peak_tokens = limits.kv_tokens or limits.slots * limits.context

    @classmethod
    def model_in_flags(cls, spec: SpecFields) -> Model | None:
        """Return the model that the user's flags name in place of the plan's, if any."""
        return None

    def launch(self, weights: Path, port: int) -> Launch:
        """Return the command that serves `weights`, without starting it."""
        raise NotImplementedError(f"{type(self).__name__} must define launch.")

    async def load(self, client: Client, weights: Path) -> None:
        """Load the model into a server that starts without one, or raise a UsageError."""

    def refusal(self) -> str | None:
        """Return why this engine cannot run this model, if that is known before it starts."""
        return None

    def weights(self) -> Path:
        """Return the path for `launch` to serve. Fetching or writing it may take minutes."""
        if self.flags().given("--trust-remote-code"):
            self.model.fetch_code()
        if self.random_weights:
            return self.model.folder
        return self.model.gguf or self.model.fetched().folder

    def weights_path(self) -> Path:
        """Return where `weights` will be, without fetching or writing anything."""
        if self.random_weights:
            return self.model.folder
        return self.model.gguf or self.model.weights_folder

    def vllm_style_flags(self, port: int) -> Flags:
        """Return the user's flags and the limits in vLLM's spelling, which ref shares."""
        flags = self.flags()
        flags.offer("--host", HOST)
        flags.offer("--port", port)
        flags.offer("--served-model-name", self.model.name)
        self.offer_dtype(flags)
        flags.offer("--max-model-len", self.limits.context)
        flags.offer("--max-num-seqs", self.slots)
        return flags

    def offer_dtype(self, flags: Flags) -> None:
        if not self.picks_dtype:
            flags.offer("--dtype", self.limits.dtype)

    def offer_checkpoint_kv(self, flags: Flags) -> None:
        """Pass on the KV format that the checkpoint asks for, which not every engine reads."""
        if kv_flags := self.kv_flags.get(self._checkpoint_kv):
            flags.offer(*kv_flags)

    def space(self) -> list[Dimension]:
        """Return the flags that `tune` searches, with values that suit the model and the load."""
        return []

    def batch_limit(self, name: str) -> Dimension:
        others = (max(self.slots // 4, 1), max(self.slots // 2, 1), 2 * self.slots)
        return numbers(name, self.slots, others, relieves=BATCH_LIMIT)

    def front_ends(self, name: str) -> Dimension:
        """Return the numbers of API processes to try, using at most half of the cores."""
        counts = (count for count in (2, 4, 8) if 2 * count <= core_count())
        return numbers(name, self.api_processes, (1, *counts), relieves="front_end")

    def prefill_budgets(self, name: str, values: Sequence[int]) -> Dimension:
        """Return each value as an explicit choice, with the engine's default in the middle.

        The default depends on the GPU and the engine's version, so it can stand for no value.
        """
        choices: list[tuple[str, ...]] = [(name, str(value)) for value in values]
        choices.insert(len(choices) // 2, ())
        return Dimension(tuple(choices), ordered=True)

    def handicaps(self, log: str) -> tuple[str, ...]:
        """Return what the log shows to be slowing this build, making a comparison unfair."""
        return ()

    @property
    def random_weights(self) -> bool:
        return False

    @property
    def weights_name(self) -> str | None:
        name = self.model.converted_from or self.model.name
        if self.random_weights:
            name = f"{self.model.name}, as {self.spec.kind} draws it"
        kv = f"{self.precision.kv} KV" if self.precision.quantised_kv else None
        return ", ".join(filter(None, (name, self.quantisation, kv)))

    @property
    def quantisation(self) -> str | None:
        return self.flags().value("--quantization") or self.model.quantisation

    @property
    def speculates(self) -> bool:
        values = (self.flags().value(flag) for flag in self.speculation_flags)
        return any(value is not None and value.lower() not in ("none", "off") for value in values)

    @property
    def accept_length(self) -> float | None:
        """The tokens per step that its speculation is pinned to. Its own settings win."""
        return (self.own_accept_length or self.limits.accept_length) if self.speculates else None

    @property
    def own_accept_length(self) -> float | None:
        return None

    @property
    def most_step_tokens(self) -> int | None:
        """The drafts that one step can accept, plus the model's own token, if that is known."""
        return None

    @property
    def sizes_itself(self) -> bool:
        return any(map(self.flags().given, self.memory_flags))

    @property
    def picks_dtype(self) -> bool:
        """True if the dtype is left to the engine, since we do not know its device."""
        return self._leaves_dtype and not self.flags().given("--dtype")

    @property
    def dtype(self) -> str:
        asked = self.flags().value("--dtype") or self.limits.dtype
        return choose_dtype(asked, self.model.dtype, self.on_gpu)

    @property
    def precision(self) -> Precision:
        kv = self.flags().value("--kv-cache-dtype")
        offered = kv is None and self._checkpoint_kv in self.kv_flags
        if offered or (self.applies_checkpoint_kv and kv in (None, "auto")):
            kv = self._checkpoint_kv
        return Precision.of(self.dtype, self.quantisation, kv)

    @property
    def _checkpoint_kv(self) -> str:
        return (self.model.scheme and self.model.scheme.kv) or "auto"

    @property
    def slots(self) -> int:
        return self.limits.slots

    @property
    def api_processes(self) -> int:
        """The number of HTTP and tokenizer processes that the load needs and the cores allow."""
        if not self.on_gpu:
            return 1  # The model needs every core, and is too slow to saturate one process.
        needed = math.ceil(self.slots / STREAMS_PER_API_PROCESS)
        allowed = core_count() // self.cores_per_api_process
        return max(1, min(needed, allowed, MAX_API_PROCESSES))

    @property
    def tensor_parallel(self) -> int:
        return self._largest_number("--tensor-parallel-size", "--tensor-parallel")

    @property
    def pipeline_parallel(self) -> int:
        return self._largest_number("--pipeline-parallel-size", "--pipeline-parallel")

    def _largest_number(self, *names: str) -> int:
        return max(self.flags().number(name) or 1 for name in names)

    @property
    def kv_bytes_per_token(self) -> int | None:
        """The KV bytes per token, ignoring sliding windows, as most engines do."""
        architecture, bits = self.model.architecture, self.precision.kv_bits
        return (architecture.token_bytes(bits) or None) if architecture and bits else None

    def loaded(self) -> LoadedModel | None:
        """Return the model as this engine holds it, by the GGUF file's header if there is one."""
        file = self.weights_path()
        return as_loaded(resolve(str(file)) if is_gguf(file) else self.model, self.precision)

    @property
    def block_tokens(self) -> int:
        return 16

    @property
    def kv_tokens(self) -> int:
        """The size of a paged KV cache that never has to preempt a request, in tokens."""
        block_tokens = self.flags().number("--block-size") or self.block_tokens
        tokens = self.peak_tokens + self.slots * block_tokens  # Each may end on a new block.
        return round_up(max(tokens, self.limits.context), SPARE_TOKENS) + SPARE_TOKENS

    @property
    def cache_tokens(self) -> int:
        """The size of a KV cache that never evicts a reused prompt, in tokens."""
        reused = self.limits.cache_tokens if self.limits.prefix_cache else 0
        return reused and round_up(reused + self.kv_tokens, SPARE_TOKENS)

    def serve_command(self) -> tuple[str, ...]:
        """Return the program followed by `serve`, unless the user's command already has that."""
        return self.command if "serve" in self.command else (*self.command, "serve")

    def flags(self) -> Flags:
        return Flags(self.spec.flags, self.aliases)


def settings(
    *, dtype: str, context: object, slots: object, kv_bytes: int | None, prefix_cache: bool
) -> dict[str, str]:
    """Return the limits under the same names for every engine, so that a difference shows."""
    return {
        "dtype": dtype,
        "context": str(context),
        "slots": str(slots),
        "KV memory": f"{kv_bytes / MIB:,.0f} MiB" if kv_bytes else "its own choice",
        "prefix cache": "on" if prefix_cache else "off",
    }
