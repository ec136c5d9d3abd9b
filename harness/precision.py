"""Defines the number formats in which an engine keeps its weights and its KV cache."""

from typing import Literal, Self

from msgspec import Struct

from tokendyno_errors import SpecError

BYTES_PER_VALUE = {"float32": 4, "float16": 2, "bfloat16": 2}

Arithmetic = Literal["fp8", "int8", "fp4"]


class Format(Struct, frozen=True):
    bits: float  # For each value, with its share of the scales.
    arithmetic: Arithmetic | None = None  # None: values are widened before they are multiplied.


INT4 = Format(4 + 20 / 128)  # A 16-bit scale and a 4-bit zero for each group of 128.
GGML_BITS = {
    "Q8_0": 8.5,
    "Q6_K": 6.5625,
    "Q5_1": 6.0,
    "Q5_0": 5.5,
    "Q4_1": 5.0,
    "Q4_0": 4.5,
    "IQ4_NL": 4.5,
    "IQ4_XS": 4.25,
    # llama-quantize picks a type for each tensor of these. The figures are those of an 8B Llama.
    "Q5_K_M": 5.70,
    "Q5_K_S": 5.57,
    "Q4_K_M": 4.89,
    "Q4_K_S": 4.67,
    "Q3_K_L": 4.30,
    "Q3_K_M": 4.00,
    "Q3_K_S": 3.64,
    "Q2_K": 3.16,
}
FORMATS = {
    **{dtype: Format(8 * size) for dtype, size in BYTES_PER_VALUE.items()},
    "fp8": Format(8, "fp8"),
    "fp8_e5m2": Format(8, "fp8"),
    "mxfp8": Format(8.25, "fp8"),
    "int8": Format(8, "int8"),
    "nvfp4": Format(4.5, "fp4"),
    "mxfp4": Format(4.25, "fp4"),
    "int4": INT4,
    "awq": INT4,
    "gptq": INT4,
    **{name: Format(bits, "int8") for name, bits in GGML_BITS.items()},
}
SPELLINGS = {name.lower(): name for name in FORMATS} | {
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "fp8",
    "float8_e4m3fn": "fp8",
    "fp4": "nvfp4",
    "w8a8": "int8",
    "w4a16": "int4",
}


class Precision(Struct, frozen=True, kw_only=True):
    """An engine's formats. Each is a key of FORMATS, or else the engine's own name for it."""

    dtype: str  # Of activations, and of the weights that are not quantised.
    weights: str
    kv: str  # Such as "Q8_0/float16" where keys and values differ.

    @classmethod
    def of(cls, dtype: str, weights: str | None = None, kv: str | None = None) -> Self:
        """Build a precision from any spellings. A missing or "auto" format becomes `dtype`."""
        dtype = format_name(dtype)

        def named(text: str | None) -> str:
            return dtype if not text or text.lower() == "auto" else format_name(text)

        keys_and_values = dict.fromkeys(map(named, (kv or "").split("/")))
        return cls(dtype=dtype, weights=named(weights), kv="/".join(keys_and_values))

    @property
    def quantised(self) -> bool:
        return self.weights not in BYTES_PER_VALUE

    @property
    def quantised_kv(self) -> bool:
        """True if the KV cache has fewer than 16 bits per value."""
        return not all(name in BYTES_PER_VALUE for name in self.kv.split("/"))

    @property
    def weight_bits(self) -> float | None:
        return FORMATS[self.weights].bits if self.weights in FORMATS else None

    @property
    def kv_bits(self) -> float | None:
        names = self.kv.split("/")
        if not all(name in FORMATS for name in names):
            return None
        return sum(FORMATS[name].bits for name in names) / len(names)

    def __str__(self) -> str:
        return self.weights if self.kv == self.dtype else f"{self.weights}, {self.kv} KV"


def format_name(text: str) -> str:
    return SPELLINGS.get(text.strip().lower(), text)


def choose_dtype(asked: str, stored: str | None, on_gpu: bool) -> str:
    if (dtype := format_name(asked)) in BYTES_PER_VALUE:
        return dtype
    if asked.lower() != "auto":
        raise SpecError(f"There is no dtype {asked!r}. Give auto, {', '.join(BYTES_PER_VALUE)}.")
    if not on_gpu:
        return "float32"
    return "float16" if stored == "float16" else "bfloat16"
