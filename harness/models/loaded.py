"""Computes the size of a model as an engine holds it, at a given precision."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from harness.models.architecture import Architecture, NotUnderstood, Role, Tensor
from harness.models.config import Config
from harness.models.quantisation import Scheme, named_scheme
from harness.models.resolve import Model
from harness.models.stored import TOKEN_TABLE
from harness.models.tensors import stored_tensors
from harness.precision import FORMATS, Arithmetic, Precision
from tokendyno_errors import CheckpointError

# The first that is found in a stored tensor's name gives its role.
STORED_ROLES = {
    r"vision|visual|audio|projector|\bmtp\b": Role.IDLE,
    r"lm_head|embed_out|^output\.|output_layer": Role.HEAD,
    r"embed|\bwte\b|\bwpe\b": Role.TABLE,
    r"\bexperts\.|\bmoe\.(up|gate|down)_proj|moe\.(in|out)put_linear": Role.EXPERT,
}
BUFFERS = re.compile(r"(attn|attention)\.(masked_)?bias$|inv_freq$")  # Engines make these anew.
LAYER_INDEX = re.compile(r"\blayers\.(\d+)\.")
# Of the matrices' 16-bit size. Above it, a scheme has reached the attention and missed the experts.
MOST_KEPT_SHARE = 0.95


class Weights(Struct, frozen=True):
    role_bytes: dict[Role, float]
    exact: bool  # From the headers of the files, and not from the config.
    arithmetic: Arithmetic | None = None

    @property
    def size_bytes(self) -> int:
        return round(sum(self.role_bytes.values()))

    def bytes_of(self, *roles: Role) -> float:
        return sum(self.role_bytes.get(role, 0) for role in roles)


class LoadedModel(Struct, frozen=True):
    architecture: Architecture
    precision: Precision
    weights: Weights


def as_loaded(model: Model, precision: Precision) -> LoadedModel | None:
    """Return the model at this precision, or None if too little is known for a ceiling."""
    if not model.architecture or not model.architecture.tensors or precision.kv_bits is None:
        return None
    try:
        return LoadedModel(model.architecture, precision, weigh(model, precision))
    except NotUnderstood:
        return None


def weigh(model: Model, precision: Precision) -> Weights:
    scheme, dtype_bits = _scheme(model, precision), FORMATS[precision.dtype].bits
    arithmetic = scheme.arithmetic if scheme else None
    if scheme == model.scheme and (stored := _stored(model)):
        # An engine casts plain weights as it loads them, but takes a GGUF file as it is.
        is_cast = not scheme and not (model.gguf and precision.weights == model.dtype)
        sizes = _by_role(stored, lambda tensor: dtype_bits if is_cast else tensor.bits or 0)
        return Weights(sizes, exact=True, arithmetic=arithmetic)
    if not model.architecture or not model.architecture.tensors:
        raise NotUnderstood(model.unknown or "its config is not available")
    bits_of = (scheme or Scheme(name=precision.dtype, bits=dtype_bits)).sizer()
    sizes = _by_role(model.architecture.tensors, lambda tensor: bits_of(tensor) or dtype_bits)
    weights, matrices = (
        Weights(sizes, exact=False, arithmetic=arithmetic),
        (Role.LINEAR, Role.EXPERT),
    )
    whole_bytes = model.architecture.values(*matrices) * dtype_bits / 8
    most = MOST_KEPT_SHARE if model.architecture.experts else 1
    if scheme and weights.bytes_of(*matrices) >= most * whole_bytes > 0:
        raise NotUnderstood(
            f"its config says {scheme.name}, but as tokendyno reads the list of modules, almost "
            "none is quantised"
        )
    return weights


def _scheme(model: Model, precision: Precision) -> Scheme | None:
    """Return the model's own scheme, unless the precision names another known format."""
    own, asked = model.scheme, precision.weights
    if own and (asked == own.name or asked not in FORMATS):  # Such as a kernel's name.
        return own
    return named_scheme(asked) if precision.quantised else None


def _by_role(tensors: Iterable[Tensor], bits: Callable[[Tensor], float]) -> dict[Role, float]:
    sizes: dict[Role, float] = defaultdict(float)
    for tensor in tensors:
        sizes[tensor.role] += tensor.values * bits(tensor) / 8
    return dict(sizes)


def _stored(model: Model) -> tuple[Tensor, ...]:
    """Return the tensors in the model's files, or none if a file or a type is unknown."""
    if model.gguf:
        tensors = model.architecture.tensors if model.architecture else ()
        return tensors if all(tensor.bits for tensor in tensors) else ()
    try:
        stored = stored_tensors(model.folder) if model.config != Config() else {}
    except CheckpointError:
        return ()
    roles = {name: _role(name, model) for name in stored if not BUFFERS.search(name)}
    if model.config.tie_word_embeddings and (tables := list(filter(TOKEN_TABLE.search, roles))):
        # Some files hold a tied table twice, and an engine loads it once.
        roles = {name: role for name, role in roles.items() if role is not Role.HEAD}
        roles[tables[0]] = Role.HEAD
    return tuple(
        Tensor(name, stored[name].shape, role, bits=stored[name].bits)
        for name, role in roles.items()
    )


def _role(name: str, model: Model) -> Role:
    layer = LAYER_INDEX.search(name)
    if layer and int(layer[1]) >= model.config.num_hidden_layers > 0:
        return Role.IDLE  # It drafts tokens for speculation.
    matching = (role for words, role in STORED_ROLES.items() if re.search(words, name))
    return next(matching, Role.LINEAR)
