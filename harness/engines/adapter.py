"""What the harness must know about a kind of engine in order to start it."""

import shutil
from abc import ABC, abstractmethod
from pathlib import Path

from msgspec import Struct, field

from harness.engines.flags import Flags
from harness.engines.needs import Needs, choose_dtype, round_up, settle
from harness.engines.spec import EngineSpec
from harness.models.resolve import Model
from harness.sizes import BYTES_PER_VALUE, GIB, MIB

HOST = "127.0.0.1"
# The largest KV block of any engine here. vLLM keeps one block back.
SPARE_TOKENS = 256


class Launch(Struct, frozen=True, kw_only=True):
    command: tuple[str, ...]
    port: int
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Adapter(ABC):
    """One engine of a plan: its spec, its model, and the plan's needs settled for that model."""

    program: tuple[str, ...] = ()
    how_to_install = ""
    api_key_env: str | None = None  # Where the server itself looks for a key to demand.
    overhead_bytes = 4 * GIB  # Beside weights and KV: the runtime, activations and graphs.
    aliases: tuple[tuple[str, ...], ...] = ()
    memory_flags: tuple[str, ...] = ()  # With any of these, the user has sized the KV cache.

    def __init__(self, spec: EngineSpec, needs: Needs, model: Model, on_gpu: bool) -> None:
        self.spec = spec
        self.needs = settle(needs, model, on_gpu)
        self.model = model
        self.on_gpu = on_gpu
        self._peak_tokens = needs.kv_tokens or needs.slots * needs.context

    @classmethod
    def installed(cls) -> bool:
        return bool(cls.program and shutil.which(cls.program[0]))

    @abstractmethod
    def launch(self, weights: Path, port: int) -> Launch:
        """The command that serves `weights`. It starts nothing."""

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
        flags.offer("--dtype", self.needs.dtype)
        flags.offer("--max-model-len", self.needs.context)
        flags.offer("--max-num-seqs", self.slots)
        return flags

    def handicaps(self, log: str) -> tuple[str, ...]:
        """What its log shows to be holding this build back, so that comparing it is unfair."""
        return ()

    @property
    def random_weights(self) -> bool:
        return False

    @property
    def weights_name(self) -> str | None:
        if self.random_weights:
            return f"{self.model.name}, as {self.spec.kind} draws it"
        name = self.model.converted_from or self.model.name
        return f"{name}, {self.quantisation}" if self.quantisation else name

    @property
    def quantisation(self) -> str | None:
        return self.flags().value("--quantization") or self.model.quantisation

    @property
    def sizes_itself(self) -> bool:
        return any(map(self.flags().given, self.memory_flags))

    @property
    def dtype(self) -> str:
        asked = self.flags().value("--dtype") or self.needs.dtype
        return choose_dtype(asked, self.model.dtype, self.on_gpu)

    @property
    def slots(self) -> int:
        return self.needs.slots

    @property
    def kv_bytes_per_token(self) -> int | None:
        values = self.model.kv_values_per_token
        return values * BYTES_PER_VALUE[self.dtype] if values else None

    @property
    def block_tokens(self) -> int:
        return 16

    @property
    def kv_tokens(self) -> int:
        """Enough for a paged cache never to preempt."""
        block_tokens = self.flags().number("--block-size") or self.block_tokens
        tokens = self._peak_tokens + self.slots * block_tokens  # Each may end on a new block.
        return round_up(max(tokens, self.needs.context), SPARE_TOKENS) + SPARE_TOKENS

    @property
    def cache_tokens(self) -> int:
        """Enough never to evict a prompt that comes back."""
        reused = self.needs.cache_tokens if self.needs.prefix_cache else 0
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
