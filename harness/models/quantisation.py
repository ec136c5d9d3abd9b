"""Reads a checkpoint's quantisation config, which gives the format of each matrix."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from harness.models.architecture import NotUnderstood, Role, Tensor
from harness.models.config import BAD_VALUE, Config, Json, read_json
from harness.precision import FORMATS, GGML_BITS, Arithmetic

SIDE_FILE = "hf_quant_config.json"
EXCLUSIONS = (
    "modules_to_not_convert",
    "exclude_modules",
    "ignore",
    "ignored_layers",
    "llm_int8_skip_modules",
)
# These give some modules a size of their own, in ways that we do not read.
UNREAD = ("dynamic", "extra_config", "sparsity_config")
# For the words of ModelOpt's quant_algo. The first that it holds counts.
ALGORITHMS = {
    "NVFP4": "nvfp4",
    "MXFP4": "mxfp4",
    "MXFP8": "mxfp8",
    "AWQ": "awq",
    "FP8": "fp8",
    "INT8": "int8",
}
PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.")
# From the names that families give their modules, to those of layers.py.
RENAMES = {
    r"^((model|language_model|backbone)\.)+": "",
    r"\b(block_sparse_moe|feed_forward|moe)\b": "mlp",
    r"\b(shared_expert|shared_mlp|share_expert)\b": "shared_experts",
    r"\bexperts\..*": "experts",
    r"\bmixer\b": "*",
    r"_qkvz$": "_*",
}
# The other way round, for a regular expression, which cannot be renamed.
MLP_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "moe")
EXPERT_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Scheme(Struct, frozen=True, kw_only=True):
    name: str  # A key of FORMATS where one fits, and else the checkpoint's own word.
    bits: float | None = None  # Of its linear layers. None: we do not understand the scheme.
    arithmetic: Arithmetic | None = None
    # The modules that differ from that, with their bits. 0: they are not quantised.
    modules: dict[str, float] = field(default_factory=dict)
    kv: str | None = None  # The format that it asks an engine to keep its KV cache in.

    def sizer(self) -> Callable[[Tensor], float]:
        """Return a function that gives a tensor's bits per value, or 0 if it is not quantised."""
        if (default := self.bits) is None:
            raise NotUnderstood(f"tokendyno does not understand the quantisation {self.name!r}")
        if self.name in GGML_BITS:  # llama-quantize takes in the embedding and the head.
            return lambda tensor: 32 if tensor.role is Role.SMALL else default
        by_bits = defaultdict(list)
        for module, bits in self.modules.items():
            by_bits[bits].append(module)
        rules = [(_matcher(modules), bits) for bits, modules in sorted(by_bits.items())]

        def bits_of(tensor: Tensor) -> float:
            module = tensor.name.removeprefix("model.").removesuffix(".weight")
            named = next((bits for matches, bits in rules if matches(module)), None)
            if tensor.role in (Role.LINEAR, Role.EXPERT):
                return default if named is None else named
            return (named or 0) if tensor.role is Role.HEAD else 0

        return bits_of


def named_scheme(name: str) -> Scheme:
    if name not in FORMATS:
        return Scheme(name=name)
    return Scheme(name=name, bits=FORMATS[name].bits, arithmetic=FORMATS[name].arithmetic)


def read_scheme(folder: Path, config: Config) -> Scheme | None:
    side = folder / SIDE_FILE
    stated = read_json(side) if side.exists() else config.quantization_config
    if not stated:
        return None
    try:
        return _scheme(stated.get("quantization") or stated)
    except (*BAD_VALUE, re.error):  # An engine may still run it, so this only leaves it unsized.
        return Scheme(name=str(stated.get("quant_method") or "quantised"))


def _scheme(stated: Json) -> Scheme | None:
    if layers := stated.get("quantized_layers"):
        weights = _mixture({module: _algorithm(own) for module, own in layers.items()})
    elif stated.get("quant_algo"):
        weights = _algorithm(stated)
    elif groups := stated.get("config_groups"):
        weights = _mixture(
            {target: _group(own) for own in groups.values() for target in own["targets"]}
        )
    elif "quant_algo" in stated or stated.get("kv_cache_scheme"):
        return None  # Only its KV cache is quantised.
    else:
        weights = _method(stated)
    excluded = {module: 0.0 for key in EXCLUSIONS for module in stated.get(key) or ()}
    if unread := [key for key in UNREAD if _changes_sizes(stated.get(key))]:
        return Scheme(name=f"{weights.name} with {unread[0]}", kv=_kv_format(stated))
    _matcher([*excluded, *weights.modules])  # A bad pattern fails here, and not at its use.
    return replace(weights, modules=weights.modules | excluded, kv=_kv_format(stated))


def _changes_sizes(section: object) -> bool:
    return isinstance(section, dict) and bool(section) and section.get("format") != "dense"


def _method(stated: Json) -> Scheme:
    method = str(stated.get("quant_method") or "quantised").lower()
    if method == "bitsandbytes" and stated.get("load_in_4bit"):
        # A float32 scale for 64 weights, which may be quantised to 8 bits in its turn.
        return Scheme(name=method, bits=4.127 if stated.get("bnb_4bit_use_double_quant") else 4.5)
    if method == "bitsandbytes":
        return Scheme(name=method, bits=8, arithmetic="int8")
    if method in ("awq", "gptq", "auto-round"):
        bits = int(stated.get("bits") or stated.get("w_bit") or 4)
        group = stated.get("group_size") or stated.get("q_group_size") or 128
        scaled = bits + ((16 + bits) / group if group > 0 else 0)
        head = {"lm_head": scaled} if stated.get("lm_head") else {}
        return Scheme(name=method, bits=scaled, modules=head)
    return named_scheme(method.removeprefix("fbgemm_"))


def _algorithm(stated: Json) -> Scheme:
    algorithm = stated["quant_algo"].upper()
    name = next((name for word, name in ALGORITHMS.items() if word in algorithm), algorithm)
    scheme = named_scheme(name)
    return replace(scheme, arithmetic=None) if "A16" in algorithm else scheme


def _group(stated: Json) -> Scheme:
    """Read one of compressed-tensors' config_groups."""
    weights, inputs = stated["weights"], stated.get("input_activations")
    bits, group = int(weights["num_bits"]), max(weights.get("group_size") or 0, 0)
    if weights.get("type") == "float":
        name = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}.get((bits, group))
        scheme = named_scheme(name or f"fp{bits}")
        return scheme if inputs else replace(scheme, arithmetic=None)
    scale_bits = 16 + (0 if weights.get("symmetric", True) else bits)
    return Scheme(
        name=f"int{bits}",
        bits=bits + (scale_bits / group if group else 0),
        arithmetic="int8" if inputs else None,
    )


def _mixture(targets: dict[str, Scheme]) -> Scheme:
    """Combine several schemes under the name and the arithmetic of the narrowest."""
    narrowest = min(targets.values(), key=lambda scheme: scheme.bits or 0)
    if narrowest.bits is None:
        return narrowest
    modules = {target: scheme.bits or 0 for target, scheme in targets.items()}
    bits = modules.pop("Linear", 0)
    return replace(narrowest, bits=bits, modules=modules)


def _kv_format(stated: Json) -> str | None:
    asked = stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")
    if isinstance(asked, dict):
        return f"{'fp' if asked.get('type') == 'float' else 'int'}{asked['num_bits']}"
    return str(asked).lower() if asked and asked != "none" else None


def _matcher(modules: Sequence[str]) -> Callable[[str], bool]:
    """Return a test for module names. Each pattern has wildcards, or is "re:" and a regex."""
    names = dict.fromkeys(_renamed(each) for each in modules if not each.startswith("re:"))
    wildcards = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
    literal = re.compile(rf"(^|\.)({wildcards or '(?!)'})(\.|$)")
    expressions = [re.compile(each[3:]) for each in modules if each.startswith("re:")]

    def matches(module: str) -> bool:
        names = _spellings(module) if expressions else ()
        whole = (prefix + name for name in names for prefix in ("", *PREFIXES))
        return bool(literal.search(module)) or any(
            expression.match(name) for name in whole for expression in expressions
        )

    return matches


def _spellings(module: str) -> set[str]:
    """Return the names that families give this module, if it is an expert's."""
    if ".experts." not in module:
        return {module}
    path, _, last = module.rpartition(".")
    lasts = (last, EXPERT_NAMES.get(last, last))
    return {f"{path.replace('mlp', mlp)}.{each}" for mlp in MLP_NAMES for each in lasts}


def _renamed(module: str) -> str:
    for pattern, ours in RENAMES.items():
        module = re.sub(pattern, ours, module)
    return module
