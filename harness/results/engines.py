"""Records which engines ran, under what conditions, and how alike their answers were."""

from msgspec import Struct, field

from harness.precision import Precision
from harness.results.metrics import Estimate

UNKNOWN = "unknown"  # The server does not tell.
NONE = "none"
LOG_ENDS = " Its log ends:\n"  # In an engine's error, between the cause and the end of its log.


class Hardware(Struct, frozen=True, kw_only=True):
    """The server's, which need not be the client's."""

    gpus: str = UNKNOWN
    cpu: str = UNKNOWN


class Conditions(Struct, frozen=True, kw_only=True):
    """What an engine's figures were measured under."""

    model: str = UNKNOWN
    revision: str = UNKNOWN
    served_as: str = UNKNOWN  # The name that the server lists,
    served_from: str = UNKNOWN  # and what it says that it loaded under that name.
    precision: str = UNKNOWN  # Of the weights.
    kv_quantisation: str = UNKNOWN
    hardware: Hardware = Hardware()
    settings: dict[str, str] = field(default_factory=dict)
    requests: dict[str, str] = field(default_factory=dict)  # A hash for each load.
    slo: dict[str, str] = field(default_factory=dict)  # By workload.


class EngineRecord(Struct, frozen=True, kw_only=True):
    label: str
    kind: str
    version: str | None = None
    command: tuple[str, ...] = ()  # Empty for a server that we attached to.
    url: str | None = None
    model: str | None = None
    revision: str | None = None  # The model's commit on the Hub.
    served_as: str | None = None  # The name that the server lists,
    served_from: str | None = None  # and what it says that it loaded under that name.
    device: str | None = None  # As the server names it: a GPU, or "cpu".
    node: Hardware | None = None  # Where it was placed on a cluster.
    # What shapes the work: dtype, context, slots, KV memory, prefix cache, prompt form.
    settings: dict[str, str] = field(default_factory=dict)
    body: str | None = None  # The fields that it adds to each request, as JSON. None: not recorded.
    precision: Precision | None = None  # Of an engine that we started, as are the next two.
    weight_bytes: int | None = None
    kv_bytes_per_token: int | None = None
    speculates: bool = False  # As far as the flags of an engine that we started tell.
    accept_length: float | None = None  # Pinned tokens per step. Its output is not the model's.
    ready_s: float | None = None
    first_token_s: float | None = None  # From the start of the process.
    notes: tuple[str, ...] = ()
    handicaps: tuple[str, ...] = ()  # Why this build is slower than the engine can be.
    error: str | None = None  # Why it did not start, or died, with the end of its log.
    conditions: Conditions | None = None  # Worked out from the run by `conditions_of`.


class Agreement(Struct, frozen=True, kw_only=True):
    """One engine's output against another's. Against itself, it is a defect of its own."""

    engine: str
    reference: str
    agrees: bool | None  # None: it could not be judged.
    matching_share: float | None
    logprob_gap: float | None
    message: str
    word_share: float | None = None  # How often they pick the same word, judging by the text.
    cosine: float | None = None  # The lowest, between their embeddings of one input.
    excusable: bool = True  # A lower precision could explain what was found.
    same_model: bool = True  # As far as is known, and whatever its precision.


class Fidelity(Struct, frozen=True, kw_only=True):
    """One engine's distance from the reference. For the reference itself, it is the noise floor."""

    engine: str
    reference: str
    kl: Estimate | None  # KL(reference ‖ engine) in nats per token. None without logprobs.
    top1_share: Estimate  # How often the two would pick the same token.
    tokens: int
    # The reference's logprob of its own choice minus that of the engine's, in nats per token.
    regret: Estimate | None = None
    unusable_share: float = 0.0  # Of the prompts: those with no answer, or no finite logprobs.
