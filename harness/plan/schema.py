"""Defines a plan as it is after reading: grids are expanded, and each workload has its loads."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field, json
from msgspec.structs import force_setattr

from harness.engines.spec import EngineSpec
from harness.keys import secret_in, tag_without_keys
from harness.load.spec import Arrival, Load
from harness.metrics.slo import parse_slo
from harness.protocols.registry import DEFAULT_ENDPOINT, Endpoint
from tokendyno_errors import UsageError
from workloads.spec import WorkloadSpec

FORMAT = 1
MAX_REPEATS = 1000

Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class PlanError(UsageError):
    """A plan, or the flags that stand for one, cannot be carried out."""


class PlannedEngine(EngineSpec, frozen=True, kw_only=True):
    max_concurrency: Count | None = None  # It skips the loads above this.
    telemetry: bool = True
    node: str | None = None  # The address or host name of a node of the plan's Ray cluster.
    grid: dict[str, list[Any]] = field(default_factory=dict)  # Empty once it is expanded.


class Loads(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The settings for sending a workload. At the top of a plan, they apply to all workloads."""

    concurrency: tuple[int, ...] = ()
    rate: tuple[float, ...] = ()
    replay: bool = False
    requests: Count | None = None
    requests_per_stream: Count | None = None
    duration: float | None = None
    warmup: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    arrival: Arrival = "poisson"
    burstiness: float = 1.0
    timeout: float = 600.0
    cancel: float = 0.0
    endpoint: Endpoint = DEFAULT_ENDPOINT
    slo: str | None = None
    body: dict[str, Any] = field(default_factory=dict)
    profile: bool = False  # After the timed cells, in a pass of its own.

    def __post_init__(self) -> None:
        if bool(self.concurrency) + bool(self.rate) + self.replay > 1:
            raise PlanError("Give one of concurrency, rate and replay.")
        if sum(n is not None for n in (self.requests, self.requests_per_stream, self.duration)) > 1:
            raise PlanError("Give one of requests, requests_per_stream and duration.")
        if self.requests_per_stream and not self.concurrency:
            raise PlanError("requests_per_stream needs a concurrency. Give requests or duration.")
        if secret := secret_in(json.encode(self.body).decode()):
            raise PlanError(
                f"{secret} would be stored with the results. Put an API key in OPENAI_API_KEY."
            )
        if self.slo is not None:
            parse_slo(self.slo)
        self.levels()

    def at(self, concurrency: int | None = None, rate: float | None = None) -> Load:
        bursty = self.arrival == "poisson" and self.burstiness != 1
        return Load(
            concurrency=concurrency,
            rate=rate,
            arrival="gamma" if bursty else self.arrival,
            burstiness=self.burstiness,
            requests=self.requests,
            duration_s=self.duration,
            timeout_s=self.timeout,
            cancel_share=self.cancel,
        )

    def levels(self) -> list[Load]:
        closed = [self.at(concurrency=count) for count in dict.fromkeys(self.concurrency)]
        return closed or [self.at(rate=rate) for rate in dict.fromkeys(self.rate)] or [self.at()]


class PlannedWorkload(Loads, frozen=True, kw_only=True):
    spec: WorkloadSpec  # In a file, its keys stand beside the others.
    engines: tuple[str, ...] = ()  # The labels of the engines that take it. Empty means all.


class Production(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The limits of servers to deploy. With these, an engine's command ignores the load."""

    context: Annotated[int, Meta(ge=2)]
    slots: Count
    kv_bytes: Annotated[int, Meta(ge=1)] | None = None
    reuses_prompts: bool = False  # The traffic gains from a large prefix cache.


class Plan(Struct, frozen=True, kw_only=True):
    model: str | None = None
    dtype: str = "auto"
    repeats: Annotated[int, Meta(ge=1, le=MAX_REPEATS)]
    extra_repeats: Annotated[int, Meta(ge=0, le=MAX_REPEATS)] = 0  # At a load left undecided.
    seed: Annotated[int, Meta(ge=0)] = 0
    slots: Count | None = None  # None: the highest concurrency.
    kv_cache_gb: Annotated[float, Meta(gt=0, le=1e6)] | None = None  # For each engine.
    prefix_cache: bool = True
    production: Production | None = None  # None: the servers are sized for the plan's loads.
    accept_length: Annotated[float, Meta(ge=1, le=64)] | None = None  # Pins speculation.
    quant: tuple[str, ...] = ()  # Schemes. Their variants are among `engines`.
    agreement: bool = True
    fidelity: bool | None = None  # None: if the engines differ in precision.
    reference: str | None = None  # Its label. None: the most precise engine that can score.
    telemetry: bool = True
    gpu_price: Annotated[float, Meta(ge=0, le=1e9)] | None = None  # Per GPU per hour.
    profile_window: Annotated[float, Meta(gt=0, le=60)] | None = None
    workers: Annotated[int, Meta(ge=1, le=1024)] | None = None
    ray: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    engines: tuple[PlannedEngine, ...]
    workloads: tuple[PlannedWorkload, ...]

    def __post_init__(self) -> None:
        force_setattr(self, "tags", dict(tag_without_keys(*tag) for tag in self.tags.items()))
        labels = [engine.label for engine in self.engines]
        if twice := _repeated(labels):
            raise PlanError(
                f"Two engines are called {twice!r}. Label one, as in 'tuned=vllm --its-flags'."
            )
        if twice := _repeated([workload.spec.title for workload in self.workloads]):
            raise PlanError(f"Two workloads are called {twice!r}. Give one of them a label.")
        if not all(key.strip() for key in self.tags):
            raise PlanError("A tag needs a name, as in --tag commit=abc123.")
        if self.placed and not self.ray:
            raise PlanError("An engine has a node, so give the cluster's address with --ray.")
        if self.placed and (local := [each.label for each in self.engines if not each.node]):
            raise PlanError(f"Other engines have a node, so {local[0]} needs one too.")

    @property
    def placed(self) -> bool:
        """Whether the engines run on a cluster's nodes, and not on this machine."""
        return any(engine.node for engine in self.engines)


def _repeated(names: list[str]) -> str | None:
    return next((name for index, name in enumerate(names) if name in names[:index]), None)
