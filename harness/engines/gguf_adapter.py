"""Holds what engines built on llama.cpp share: a GGUF file, and a KV cache split into slots."""

from pathlib import Path

import psutil

from harness.devices.cgroup import core_count
from harness.devices.host import GIB
from harness.engines.adapter import Adapter
from harness.engines.limits import CONTEXT_STEP, round_up
from harness.engines.spec_fields import expand
from harness.models.gguf.export import (
    export_gguf,
    export_refusal,
    find_quantiser,
    gguf_path,
    quantise,
    quantise_refusal,
    quantised_path,
)
from harness.precision import GGML_BITS, Precision

MAX_SLOTS = 256
GPU_BATCH_TOKENS = 2048


class GgufAdapter(Adapter):
    overhead_bytes = 3 * GIB
    fills_memory = picks_dtype = False  # The slots size its cache, and the file has the dtype.
    weight_formats = tuple(GGML_BITS)
    tuned_schemes = ("Q8_0", "Q4_K_M", "Q4_0", "kv-q8_0", "kv-q4_0")

    def refusal(self) -> str | None:
        if not self.brings_gguf and (refusal := export_refusal(self.model)):
            return refusal
        if self.limits.production and (window := self._ignored_window):
            return (
                f"tokendyno's GGUF file ignores the model's sliding window of {window:,} tokens, "
                f"so longer requests would get other answers. Give --context {window}, or your "
                "own file, as in 'llamacpp -m FILE.gguf'."
            )
        if self.wanted_type is None:
            return None
        if self.brings_gguf and (self.model.quantisation or not self.model.gguf):
            return f"{self.wanted_type} can be made only from an unquantised file on this machine."
        return quantise_refusal(self._quantiser, self.wanted_type, self.weights_path())

    def weights(self) -> Path:
        def original() -> Path:
            if self.brings_gguf:
                return self._original
            return export_gguf(self.model, self.dtype, self.limits.production)

        if self.wanted_type is None:
            return original()
        return quantise(self._quantiser, original, self.wanted_type, self.weights_path())

    def weights_path(self) -> Path:
        wanted = self.wanted_type
        return quantised_path(self._original, wanted) if wanted else self._original

    @property
    def brings_gguf(self) -> bool:
        """True if the user gave a GGUF file, so that none is exported."""
        return bool(self.model.gguf)

    @property
    def _original(self) -> Path:
        """The GGUF file before tokendyno quantises it."""
        if self.brings_gguf:
            return self.model.gguf or self.model.folder
        return gguf_path(self.model, self.dtype, self.limits.production)

    @property
    def wanted_type(self) -> str | None:
        """The type that --quantization names. tokendyno, not the engine, handles that flag."""
        wanted = self.flags().value("--quantization")
        return None if wanted is None else wanted.upper()

    @property
    def _quantiser(self) -> str:
        return find_quantiser(self.command[0], expand(self.spec.env).get("PATH"))

    @property
    def stored_type(self) -> str:
        stored = (self.model.dtype or "as in its GGUF file") if self.brings_gguf else self.dtype
        return self.wanted_type or self.model.quantisation or stored

    @property
    def kv_types(self) -> tuple[str, str]:
        """The cache types of keys and of values."""
        return "f16", "f16"

    @property
    def precision(self) -> Precision:
        dtype = (self.model.dtype if self.brings_gguf else None) or self.dtype
        return Precision.of(dtype, self.quantisation, "/".join(self.kv_types))

    @property
    def thread_limit(self) -> int | None:
        """The cores that we may use, if fewer than the host's, from which llama.cpp counts."""
        cores = core_count()
        return cores if cores < (psutil.cpu_count(logical=False) or 0) else None

    @property
    def own_slots(self) -> int | None:
        """The number of slots that the user set for this engine, if any."""
        return None

    @property
    def slots(self) -> int:
        return self.own_slots or min(self.limits.slots, MAX_SLOTS)

    @property
    def slots_that_fit(self) -> int:
        budget, per_token = self.limits.kv_bytes, self.kv_bytes_per_token
        if not budget or not per_token or self.own_slots:
            return self.slots
        return max(1, min(self.slots, budget // (per_token * self.slot_tokens)))

    @property
    def slot_tokens(self) -> int:
        return round_up(self.limits.context, CONTEXT_STEP)

    @property
    def kv_tokens(self) -> int:
        """The size of the KV cache in tokens. Without paging, each slot owns a whole context."""
        return self.slots * self.slot_tokens

    @property
    def _ignored_window(self) -> int:
        """The model's sliding window, if the context is longer and our export leaves it out."""
        layers = self.model.architecture.attentions if self.model.architecture else ()
        window = 0 if self.brings_gguf else max((layer.window for layer in layers), default=0)
        return window if window < self.limits.context else 0

    def notes(self) -> tuple[str, ...]:
        """Describe where this engine's settings have to differ from the others'."""
        notes, slots, wanted = [], self.slots_that_fit, self.limits.slots
        if slots < wanted and not self.own_slots:
            limit = "that is its maximum" if slots == MAX_SLOTS else "the KV memory holds no more"
            notes.append(f"It runs {slots} requests at a time, not {wanted}: {limit}.")
        if self.stored_type == "float32" and self.kv_types[0] == "f16":
            notes.append("Its KV cache is float16, which is its default and its fastest.")
        if window := self._ignored_window:
            notes.append(f"It ignores the model's sliding window of {window:,} tokens.")
        return tuple(notes)
