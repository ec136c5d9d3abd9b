"""All that the harness knows about a kind of engine. Nothing else tests which kind it has."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from msgspec import Struct, field

from harness.devices.host import GIB, MIB, usable_cores
from harness.engines.client import Client
from harness.engines.flags import Flags
from harness.engines.identity import Identity, Json
from harness.engines.installation import package_version
from harness.engines.limits import Limits, round_up, settle
from harness.engines.logprobs import Predictor
from harness.engines.process import HOST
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
CORES_PER_API_PROCESS = 4  # The other three are left to the engine's core and the load client.
MAX_API_PROCESSES = 8


class Launch(Struct, frozen=True, kw_only=True):
    command: tuple[str, ...]
    port: int
    served_name: str | None = None  # If it lists several models, and not the plan's name.
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Adapter:
    """The class speaks for any server of its kind, whoever started it. An instance is one engine
    that we are to start: its spec, its model, and the plan's limits settled for that model."""

    program: tuple[str, ...] = ()  # Empty: the user gives the whole command.
    package = ""  # The Python distribution that brings the program, if one does.
    how_to_install = ""
    position = 2  # In lists of kinds. Those that share one go by name.
    api_key_env: str | None = None  # Where the server itself looks for a key to demand.
    overhead_bytes = 4 * GIB  # Beside weights and KV: the runtime, activations and graphs.
    aliases: tuple[tuple[str, ...], ...] = ()
    memory_flags: tuple[str, ...] = ()  # With any of these, the user has sized the KV cache.
    speculation_flags: tuple[str, ...] = ()  # With any of these, it decodes speculatively.
    context_flag = ""  # What to raise if a request is too long.
    # What --quant can make of it: the values that its --quantization takes, and for each format of
    # the KV cache, the flags that choose it.
    weight_formats: tuple[str, ...] = ()
    kv_flags: ClassVar[dict[str, tuple[str, ...]]] = {}
    applies_checkpoint_kv = False  # With --kv-cache-dtype auto it uses the checkpoint's format.
    tuned_schemes: tuple[str, ...] = ("fp8", "kv-fp8")  # Those of them that `tune` tries.

    takes_token_ids = False
    takes_cache_salt = False
    serves_embeddings = False  # If its limits ask for that.
    predictor: type[Predictor] = Predictor  # How to ask it for logprobs.
    tokenize_route: str | None = None
    reset_route: str | None = None  # Empties the prefix cache.
    has_profile_routes = False  # /start_profile and /stop_profile. Without them, CUPTI is used.
    dialect = Dialect()
    advice = Advice()

    # Any server of this kind.

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        """None unless it is of this kind. `card` is the model's entry in /v1/models, or empty."""
        return None

    @classmethod
    async def demands_key(cls, client: Client) -> bool:
        """For a kind that lists its models to anyone, and yet wants a key for the rest."""
        return False

    @classmethod
    def adapt(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        """What its requests need, as far as that is known before any is sent."""
        return target

    @classmethod
    async def work_around(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        """Once a plain request has worked: probe for the faults of some builds, and avoid them."""
        return target

    @classmethod
    async def tokenize(cls, engine: RunningServer, text: str) -> object:
        """The server's token ids, without special ones. None if it cannot be asked."""
        if cls.tokenize_route is None:
            return None
        body = {"model": engine.served_name, "prompt": text, "add_special_tokens": False}
        return (await engine.client.post(cls.tokenize_route, body)).json.get("tokens")

    @classmethod
    async def reset_cache(cls, engine: RunningServer) -> bool:
        """Forget every cached prompt, and say whether that worked."""
        if cls.reset_route is None:
            return False
        response = await engine.client.post(cls.reset_route)
        return response.ok and response.json.get("success") is not False

    # This machine's copy of it.

    @classmethod
    def installed(cls) -> bool:
        return bool(cls.program and shutil.which(cls.program[0]))

    @classmethod
    def installed_version(cls, program: str) -> str | None:
        path = shutil.which(program)
        return package_version(cls.package, path) if cls.package and path else None

    @classmethod
    def examine(cls, kind: str) -> Check | None:
        """Its line in `doctor`. None: only a running server shows what the build can do."""
        program = str(shutil.which(cls.program[0]))
        version = cls.installed_version(program)
        return Check(kind, State.FOUND, f"{version}, at {program}") if version else None

    # One engine that we start.

    def __init__(self, spec: SpecFields, limits: Limits, model: Model, on_gpu: bool) -> None:
        self.spec = spec
        self.limits = settle(limits, model, on_gpu)
        self.model = model
        self.on_gpu = on_gpu
        self.peak_tokens = limits.kv_tokens or limits.slots * limits.context

    @classmethod
    def model_in_flags(cls, spec: SpecFields) -> Model | None:
        """The model that the user's own flags name, in place of the plan's."""
        return None

    def launch(self, weights: Path, port: int) -> Launch:
        """The command that serves `weights`. It starts nothing."""
        raise NotImplementedError(f"{type(self).__name__} must define launch.")

    async def load(self, client: Client, weights: Path) -> None:
        """For a server that comes up without its model. A UsageError says why that failed."""

    def refusal(self) -> str | None:
        """Why this engine cannot run this model, if that is known beforehand."""
        return None

    def weights(self) -> Path:
        """What `launch` is to serve. It may take minutes to fetch or write."""
        if self.random_weights:
            return self.model.folder
        return self.model.gguf or self.model.fetched().folder

    def weights_path(self) -> Path:
        """Where `weights` will be, found without fetching or writing them."""
        if self.random_weights:
            return self.model.folder
        return self.model.gguf or self.model.weights_folder

    def vllm_style_flags(self, port: int) -> Flags:
        """The user's flags, and the limits in vLLM's spelling, which ref has too."""
        flags = self.flags()
        flags.offer("--host", HOST)
        flags.offer("--port", port)
        flags.offer("--served-model-name", self.model.name)
        flags.offer("--dtype", self.limits.dtype)
        flags.offer("--max-model-len", self.limits.context)
        flags.offer("--max-num-seqs", self.slots)
        return flags

    def offer_checkpoint_kv(self, flags: Flags) -> None:
        """Pass on the KV format that the checkpoint asks for, which not every engine reads."""
        if kv_flags := self.kv_flags.get(self._checkpoint_kv):
            flags.offer(*kv_flags)

    def space(self) -> list[Dimension]:
        """The flags that `tune` searches, with values that suit this model, device and load."""
        return []

    def batch_limit(self, name: str) -> Dimension:
        others = (max(self.slots // 4, 1), max(self.slots // 2, 1), 2 * self.slots)
        return numbers(name, self.slots, others, relieves=BATCH_LIMIT)

    def front_ends(self, name: str) -> Dimension:
        """Return the numbers of API processes to try, using at most half of the cores."""
        counts = (count for count in (2, 4, 8) if 2 * count <= len(usable_cores()))
        return numbers(name, self.api_processes, (1, *counts), relieves="front_end")

    def prefill_budgets(self, name: str, values: Sequence[int]) -> Dimension:
        """Return each value as an explicit choice, with the engine's default in the middle.

        The default depends on the GPU and the engine's version, so it can stand for no value.
        """
        choices: list[tuple[str, ...]] = [(name, str(value)) for value in values]
        choices.insert(len(choices) // 2, ())
        return Dimension(tuple(choices), ordered=True)

    def handicaps(self, log: str) -> tuple[str, ...]:
        """What its log shows to be holding this build back, so that comparing it is unfair."""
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
        return any(
            self.flags().value(flag) not in (None, "none") for flag in self.speculation_flags
        )

    @property
    def sizes_itself(self) -> bool:
        return any(map(self.flags().given, self.memory_flags))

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
        allowed = len(usable_cores()) // CORES_PER_API_PROCESS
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
        """With every layer at full length, as few engines free what lies behind a window."""
        architecture, bits = self.model.architecture, self.precision.kv_bits
        return (architecture.token_bytes(bits) or None) if architecture and bits else None

    def loaded(self) -> LoadedModel | None:
        """Once a GGUF file has been made for it, by that file's own header."""
        file = self.weights_path()
        return as_loaded(resolve(str(file)) if is_gguf(file) else self.model, self.precision)

    @property
    def block_tokens(self) -> int:
        return 16

    @property
    def kv_tokens(self) -> int:
        """Enough for a paged cache never to preempt."""
        block_tokens = self.flags().number("--block-size") or self.block_tokens
        tokens = self.peak_tokens + self.slots * block_tokens  # Each may end on a new block.
        return round_up(max(tokens, self.limits.context), SPARE_TOKENS) + SPARE_TOKENS

    @property
    def cache_tokens(self) -> int:
        """Enough never to evict a prompt that comes back."""
        reused = self.limits.cache_tokens if self.limits.prefix_cache else 0
        return reused and round_up(reused + self.kv_tokens, SPARE_TOKENS)

    def flags(self) -> Flags:
        return Flags(self.spec.flags, self.aliases)


def settings(
    *, dtype: str, context: object, slots: object, kv_bytes: int | None, prefix_cache: bool
) -> dict[str, str]:
    """The limits that every engine gets, in the same words, so that a difference shows."""
    return {
        "dtype": dtype,
        "context": str(context),
        "slots": str(slots),
        "KV memory": f"{kv_bytes / MIB:,.0f} MiB" if kv_bytes else "its own choice",
        "prefix cache": "on" if prefix_cache else "off",
    }
