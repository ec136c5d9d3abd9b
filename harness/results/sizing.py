"""Holds the answers of `size` and `predict`: a calibration, predicted figures and replicas."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from harness.results.engines import Conditions
from harness.results.metrics import Distribution

CALIBRATION_VERSION = 1
POOR_FIT = {"tok/s": 0.1, "TPOT": 0.2, "TTFT": 0.4, "E2E": 0.25}  # Of a held-out probe.

Routing = Literal["round-robin", "least-loaded", "prefix-aware"]
Ms = Annotated[float, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Delays(Struct, frozen=True, kw_only=True):
    """The requests that took far longer than the simulator's costs explain."""

    requests: int = 0  # How many were looked at.
    late: int = 0
    ms: tuple[Ms, ...] = ()  # Evenly spaced quantiles of the late ones' extra time.


class Tails(Struct, frozen=True, kw_only=True):
    first_token: Delays = Delays()
    later_tokens: Delays = Delays()


class BatchingModel(Struct, frozen=True, kw_only=True, tag="batching", tag_field="kind"):
    """A server that works in steps, which all of its requests share. None: no limit was met."""

    # A step that only decodes, at each of these batch sizes. Straight lines join them.
    decode_ms: Annotated[tuple[tuple[Count, Ms], ...], Meta(min_length=1)]
    context_token_ms: Ms = 0.0  # For each token of context that the streams read.
    shared_saving: Share = 0.0  # Of that, where another stream reads the same tokens.
    prompt_step_ms: Ms = 0.0  # More for a step that has any prompt in it,
    prompt_token_ms: Ms = 0.0  # for each of those tokens,
    prompt_pair_ms: Ms = 0.0  # and for each position that one of them sees.
    # How a step's prompts combine with the rest: 1 adds them, and more tends to the larger alone.
    overlap: Annotated[float, Meta(ge=1, le=16)] = 1.0
    latency_ms: Ms = 0.0  # On the way in, for each request by itself.
    intake_ms: Ms = 0.0  # Then in the front end, which takes one request at a time,
    intake_token_ms: Ms = 0.0  # and for each token of its prompt.
    lookahead_steps: Annotated[int, Meta(ge=0)] = 0  # Planned already when a request comes.
    batch_limit: Count | None = None
    token_budget: Count | None = None
    stall_ms: Ms | None = None  # A budget in time: what prompts may add to a step with streams.
    streams_per_prompt: Ms = 0.0  # That budget grows once prompts queue more thickly than this.
    kv_tokens: Count | None = None
    caches_prefixes: bool = False
    copies_prefixes: bool = False  # Requests that run together each need a copy of their own.
    tails: Tails = Tails()


class SlotModel(Struct, frozen=True, kw_only=True, tag="slots", tag_field="kind"):
    """A server whose requests each hold a slot, and do not slow each other."""

    batch_limit: Count | None = None
    latency_ms: Ms = 0.0  # Outside the slot.
    first_ms: Ms = 0.0  # To the first token,
    prompt_token_ms: Ms = 0.0  # and more for each token of the prompt,
    held_token_ms: Ms = 0.0  # and of the answer, where that is made before any of it is sent.
    span_ms: Ms = 0.0  # From the first token to the last,
    token_ms: Ms = 0.0  # and more for each token after the first.
    closing_ms: Ms = 0.0  # From the last token to the end.
    caches_prefixes: bool = False
    tails: Tails = Tails()


ServerModel = BatchingModel | SlotModel


class Figures(Struct, frozen=True, kw_only=True):
    """The keys of a cell that can be predicted."""

    requests_per_s: float | None = None
    goodput_per_s: float | None = None
    output_tokens_per_s: float | None = None
    ttft_ms: Distribution = Distribution()
    tpot_ms: Distribution = Distribution()
    itl_ms: Distribution = Distribution()
    e2e_ms: Distribution = Distribution()
    stall_ms: Distribution = Distribution()


class Comparison(Struct, frozen=True, kw_only=True):
    """Predicted and measured figures for a load on one replica that calibration did not use."""

    engine: str
    workload: str
    concurrency: int | None
    rate: float | None
    predicted: Figures
    measured: Figures
    capacity_share: float | None = None  # Of an open loop: its rate ÷ the predicted capacity.

    @property
    def errors(self) -> dict[str, float | None]:
        """The relative error of the predicted throughput and of each predicted median."""
        ours, real = self.predicted, self.measured
        pairs = {
            "tok/s": (ours.output_tokens_per_s, real.output_tokens_per_s),
            "TTFT": (ours.ttft_ms.p50, real.ttft_ms.p50),
            "TPOT": (ours.tpot_ms.p50, real.tpot_ms.p50),
            "E2E": (ours.e2e_ms.p50, real.e2e_ms.p50),
        }
        return {name: a / b - 1 if a and b else None for name, (a, b) in pairs.items()}


class Probed(Struct, frozen=True, kw_only=True):
    """The largest values that any probe reached. Beyond them, a prediction extrapolates."""

    input_tokens: int
    context_tokens: int
    streams: int
    kv_tokens: int


class Calibration(Struct, frozen=True, kw_only=True):
    version: int = CALIBRATION_VERSION
    engine: str
    conditions: Conditions | None = None
    server: ServerModel
    probed: Probed
    probing_s: float  # Under load.
    held_out: tuple[Comparison, ...] = ()

    @property
    def misfit(self) -> tuple[str, ...]:
        """The reasons not to trust this calibration's predictions, if there are any."""
        if not self.held_out:
            return ("No probe was left to check the simulator, so its error is not known.",)
        errors = [check.errors for check in self.held_out]
        worst = {name: max(abs(each[name] or 0) for each in errors) for name in POOR_FIT}
        off = [f"{name} by {error:.0%}" for name, error in worst.items() if error > POOR_FIT[name]]
        missed = f"on held-out probes it missed {', '.join(off)}"
        text = f"The simulator does not match this server well: {missed}."
        return (text,) if off else ()


class Prediction(Figures, frozen=True, kw_only=True):
    basis: Literal["predicted"] = "predicted"
    engine: str
    workload: str
    concurrency: int | None  # Both are for all the replicas together.
    rate: float | None
    replicas: int = 1
    routing: Routing = "round-robin"
    caveats: tuple[str, ...] = ()


class Fleet(Struct, frozen=True, kw_only=True):
    """The prediction for a number of replicas behind one router."""

    routing: Routing
    replicas: int
    predicted: Figures
    meets_slo: bool | None  # None: a figure that the SLO limits cannot be predicted.


class Trial(Struct, frozen=True, kw_only=True):
    """One replica, measured at its share of the load."""

    replicas: int | None  # None: it was idle, with one request at a time.
    comparison: Comparison
    meets_slo: bool | None  # None: it is too short to tell, suspect, or hides a limited figure.
    reason: str
    confirming: bool = False  # The others only search.
    requests: int | None = None
    duration_s: float | None = None


class SizeOptions(Struct, frozen=True, kw_only=True):
    """The options of `size` that are not in its plan. A resumed run keeps them."""

    routing: Routing = "round-robin"
    check: bool = False  # Only compare predictions with measurements of the plan's loads.


class Sizing(Struct, frozen=True, kw_only=True):
    engine: str
    workload: str
    rate: float  # Asked for, or that of a trace's peak.
    peak_s: tuple[float, float] | None = None  # Where that peak lies in the trace.
    slo: str
    routing: Routing
    replicas: int | None  # None: no number of them was found to meet the SLO.
    predicted_replicas: int | None  # Before any measurement could overrule it.
    basis: Literal["measured", "predicted"] = "predicted"  # Whether a trial confirmed `replicas`.
    replica_range: tuple[int, int | None] | None = None  # Fewest not ruled out, and that passed.
    unconfirmed: str = ""  # Why no trial confirmed the answer.
    confirming_s: float | None = None  # The shortest trial that could.
    limit: str = ""  # The limiting metric, or why there is no number.
    predicted_headroom: float | None = None  # The load can grow by this share.
    cost_per_hour: float | None = None
    cost_per_million_tokens: float | None = None  # Output tokens, at this rate.
    fleets: tuple[Fleet, ...] = ()
    trials: tuple[Trial, ...] = ()
    tails: Tails = Tails()  # Seen in the trials. `predict` adds them to the calibration's.
    caveats: tuple[str, ...] = ()
