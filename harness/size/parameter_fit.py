"""Fits the simulator's parameters, so that its probes come closest to the measured ones.

It alternates between fitting costs by least squares and choosing limits among candidates.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.load.records import Records
from harness.metrics.timing import NS_PER_MS, Floats, answered_ns
from harness.results.sizing import BatchingModel, ServerModel, SlotModel
from harness.size.probes import SHORT, Purpose, Reading, most_held
from harness.size.simulator.simulation import Simulation, records_of

Server = TypeVar("Server", BatchingModel, SlotModel)
Changes = dict[str, Any]
Scales = dict[str | int, float]  # The key is a cost's field name, or a decoding step's batch size.

WEIGHTS = np.array([0.6, 0.4, 1.0, 1.0, 1.0, 0.3])  # One per figure of `_summary`.
JITTER_MS = 1.0  # Added to each latency, so that those too short to time well count for little.
OUTLIER = 0.05  # A larger error counts linearly in the loss, and a smaller one by its square.
CLOSE_FIT = 1e-3  # If independent slots fit this well, batching is not tried.
CLEAR_GAIN = 0.97  # A limit is adopted only if it cuts the loss to this share.
STRONG_GAIN = 0.7  # The same, for a limit that would mislead badly if it were false.
SLOTS_FAVOUR = 1.3  # Batching has more parameters, so it must fit this much better.
UNMOVED = 1e-6  # A figure that changes by less has not changed.
NUDGE = 0.05
STEPS = 4  # Least-squares steps per set of slopes.
SLOT_ROUNDS = 5  # The first guess for slots can be far off, so it is refitted this often.
DAMPINGS = (3e-4, 0.02, 1.0)
ROOMY_TOKENS = 8192
BOUNDS: dict[str | int, tuple[float, float]] = {"overlap": (1.0, 8.0), "shared_saving": (0.0, 1.0)}
PREFIX_HANDLING: list[Changes] = [
    {"copies_prefixes": False},
    {"copies_prefixes": True, "shared_saving": 0.0},
]
UNTIMED: Changes = {"stall_ms": None, "streams_per_prompt": 0.0}
TOKEN_BUDGETS = [{"token_budget": count} for count in (None, *(2**k for k in range(14, 5, -1)))]


def fit(readings: Sequence[Reading], slots: int | None = None) -> ServerModel:
    """Fit independent slots and a batching server, and return the better of the two.

    `slots` is the batch limit, if the server reports it.
    """
    fitter = Fitter(readings, slots)
    independent = fitter.slots()
    if (loss := fitter.loss(independent)) < CLOSE_FIT:
        return independent
    batching = fitter.batching()
    return batching if fitter.loss(batching) * SLOTS_FAVOUR < loss else independent


class Fitter:
    def __init__(self, readings: Sequence[Reading], slots: int | None) -> None:
        self._all = [each for each in readings if each.probe.purpose is not Purpose.HELD_OUT]
        # Refusals show a limit, but a simulated server refuses nothing.
        whole = [each for each in self._all if len(each.records.ok) == len(each.records.requests)]
        self._fitted = whole or self._all[:1]
        self._measured = np.array([_summary(each.records) for each in self._fitted])
        self._slots = slots
        self._most_held = most_held(self._all)
        self._errors = cache(self._simulate_errors)
        self._idle, self._long = self._of(Purpose.ALONE)[0], self._of(Purpose.ALONE)[-1]
        self._idle_ttft_ms = float(np.median(self._idle.ttft_ms))
        self._longest = self._long.probe.workload.requests[0].input_tokens
        self._long_ttft_ms = float(np.median(self._long.ttft_ms))

    def _of(self, purpose: Purpose) -> list[Reading]:
        return [each for each in self._all if each.probe.purpose is purpose]

    def slots(self) -> SlotModel:
        server = SlotModel(
            batch_limit=self._batch_limits()[0],
            first_ms=self._idle_ttft_ms,
            token_ms=float(_gaps_ms(self._idle.records).mean()),
            caches_prefixes=self._caches_prefixes(),
        )
        for _ in range(SLOT_ROUNDS):
            server = self.fit_costs(self._choose(server, self._batch_candidates()))
        return server

    def batching(self) -> BatchingModel:
        """Fit a batching server. Costs can hide a wrong step budget, so refit them for each."""
        start = self._choose(self._plain_batching(), self._batch_candidates())
        start = self._choose(start, PREFIX_HANDLING)
        # Missing a KV limit distorts every cost, while a false one does little harm. So assume
        # one now, and drop it at the end unless it clearly improves the fit.
        start = self._choose(start, self._kv_limits())
        timed = self._improve(self._settle(self._choose(start, _time_budgets(start))))
        chunked = self._settle(self._choose(start, TOKEN_BUDGETS))
        roomy = self.fit_costs(replace(timed, **UNTIMED, token_budget=ROOMY_TOKENS))
        untimed = self._improve(min(chunked, roomy, key=self.loss))
        is_timed = self._crowded_loss(timed) < STRONG_GAIN * self._crowded_loss(untimed)
        server = timed if is_timed else untimed
        return self.fit_costs(self._choose(server, [{"kv_tokens": None}, {}], STRONG_GAIN))

    def _settle(self, server: BatchingModel) -> BatchingModel:
        planning = (replace(server, lookahead_steps=steps) for steps in (0, 1))
        return self._improve(min(map(self.fit_costs, planning), key=self.loss))

    def _plain_batching(self) -> BatchingModel:
        waves = [self._idle, *self._of(Purpose.WAVE)]
        steps_ms = {
            max(each.most_at_once()[0], 1): max(float(np.median(_gaps_ms(each.records))), 0.01)
            for each in waves
        }
        spare_ms = max(self._idle_ttft_ms - steps_ms[min(steps_ms)], 0.0)
        return BatchingModel(
            decode_ms=tuple(sorted(steps_ms.items())),
            prompt_step_ms=spare_ms / 4,
            prompt_token_ms=max(self._long_ttft_ms - self._idle_ttft_ms / 2, 0) / self._longest,
            latency_ms=spare_ms / 4,
            batch_limit=self._batch_limits()[0],
            caches_prefixes=self._caches_prefixes(),
        )

    def _batch_limits(self) -> list[int | None]:
        """Return the batch limits that the largest wave allows, likeliest first."""
        for wave in self._of(Purpose.WAVE)[-1:]:
            seen, surely = wave.most_at_once(self._idle_ttft_ms / 2)[0], wave.most_at_once()[0]
            # If the wave confirms the limit that the server reports, no other is tried.
            if seen < len(wave.records.requests) and surely != self._slots:
                told = [self._slots] if self._slots else []
                near = (seen, surely, seen - 1, seen - 2)
                queued = len(wave.records.ok) == len(wave.records.requests)
                return [*told, *(count for count in near if count > 0), *[None] * queued]
        return [self._slots]

    def _caches_prefixes(self) -> bool:
        for reading in self._of(Purpose.PREFIX):
            cold_ms, *later_ms = reading.ttft_ms
            later = reading.records.ok[1:]
            if (later["cached_tokens"] >= 0).any():
                return bool((later["cached_tokens"] > later["input_tokens"] / 2).any())
            saved_ms = cold_ms - max(float(np.median(later_ms or cold_ms)), self._idle_ttft_ms)
            return bool(saved_ms > max(cold_ms - self._idle_ttft_ms, cold_ms / 2) / 2)
        return False

    def _improve(self, server: BatchingModel) -> BatchingModel:
        server = self._choose(server, self._batch_candidates())
        server = self._choose(server, self._kv_limits())
        server = self._choose(server, PREFIX_HANDLING)
        server = self._choose(server, [{"lookahead_steps": steps} for steps in (0, 1, 2)])
        server = self._choose(server, TOKEN_BUDGETS)
        if server.stall_ms:
            server = self._choose(server, [{}, *_time_budgets(server)])
            untimed = self._choose(replace(server, **UNTIMED), TOKEN_BUDGETS)
            server = server if self.loss(server) < CLEAR_GAIN * self.loss(untimed) else untimed
        return self.fit_costs(server)

    def loss(self, server: ServerModel) -> float:
        return float(np.mean(_losses(self._errors(server))))

    def _crowded_loss(self, server: BatchingModel) -> float:
        """Return the loss on the probes that show a step's budget: long prompts amid decoding."""
        crowded = [each.probe.purpose in (Purpose.FILL, Purpose.MIXED) for each in self._fitted]
        return float(_losses(self._errors(server))[np.repeat(crowded, len(WEIGHTS))].sum())

    def _simulate_errors(self, server: ServerModel) -> Floats:
        simulations = (Simulation(server, e.probe.workload, e.probe.load) for e in self._fitted)
        simulated = [_summary(records_of(each, each.jobs)) for each in simulations]
        errors: Floats = ((np.array(simulated) - self._measured) * WEIGHTS).ravel()
        return errors

    def _choose(
        self, server: Server, candidates: Sequence[Changes], gain: float = CLEAR_GAIN
    ) -> Server:
        """Apply the candidate that fits best. The first and simplest wins unless clearly worse."""
        servers = list(dict.fromkeys(replace(server, **changes) for changes in candidates))
        if len(servers) == 1:
            return servers[0]
        errors = np.array([self._errors(each) for each in servers])
        # A limit may show in only one probe, so ignore the figures that no candidate changes.
        losses = _losses(errors[:, np.ptp(errors, axis=0) > UNMOVED]).sum(axis=1)
        losses[0] *= gain
        return servers[np.argmin(losses)]

    def _batch_candidates(self) -> list[Changes]:
        return [{"batch_limit": limit} for limit in self._batch_limits()]

    def _kv_limits(self) -> list[Changes]:
        """List KV limits near each peak seen. Preempted streams may have inflated a peak."""
        seen = [self._most_held, *(each.most_at_once()[1] for each in self._of(Purpose.FILL))]
        near = [tokens for held in seen for tokens in (held + SHORT, round(held * 1.05))]
        return [{"kv_tokens": tokens} for tokens in near]

    def fit_costs(self, server: Server) -> Server:
        """Fit the costs by the Levenberg-Marquardt method, keeping each at zero or above.

        The slopes take most of the simulations and change little, so they are found only once.
        """
        scales: Scales = self._scales(server)
        costs: Floats = _costs(server, scales)
        units = np.maximum(costs, list(scales.values()))
        least, most = np.transpose([BOUNDS.get(name, (0, np.inf)) for name in scales])
        nudged = [_with_costs(server, scales, costs + each) for each in np.diag(NUDGE * units)]
        slopes = np.array([self._errors(each) - self._errors(server) for each in nudged]) / NUDGE
        for _ in range(STEPS):
            costs = _costs(server, scales)
            moves = _moves(slopes, self._errors(server), at_least=costs == least)
            trials = [(costs + units * each).clip(least, most) for each in moves]
            best = min((_with_costs(server, scales, each) for each in trials), key=self.loss)
            if self.loss(best) >= self.loss(server):
                break
            server = best
        return server

    def _scales(self, server: ServerModel) -> Scales:
        """Return the costs to fit, each with the size at which it begins to matter."""
        request_ms = self._idle.duration_s * 1e3 / len(self._idle.records.requests)
        prompt_token_ms = self._long_ttft_ms / self._longest
        if isinstance(server, SlotModel):
            return {
                **dict.fromkeys(("first_ms", "span_ms", "closing_ms"), request_ms / 10),
                **dict.fromkeys(("token_ms", "held_token_ms"), request_ms / 300),
                "latency_ms": JITTER_MS,
                "prompt_token_ms": prompt_token_ms,
            }
        scales: Scales = {batch: 0.01 for batch, _ in server.decode_ms}
        if server.stall_ms:
            scales |= {"stall_ms": server.stall_ms, "streams_per_prompt": 8.0}
        if server.caches_prefixes and not server.copies_prefixes:
            scales["shared_saving"] = 1.0
        return scales | {
            "context_token_ms": server.decode_ms[-1][1] / max(self._most_held, 1),
            "prompt_step_ms": self._idle_ttft_ms,
            "prompt_token_ms": prompt_token_ms / 4,
            "prompt_pair_ms": prompt_token_ms / self._longest,
            "overlap": 2.0,
            "latency_ms": self._idle_ttft_ms,
            "intake_ms": self._idle_ttft_ms / 4,
            "intake_token_ms": prompt_token_ms / 4,
        }


def _weights(errors: Floats) -> Floats:
    weights: Floats = (1 + (errors / OUTLIER) ** 2) ** -0.5
    return weights


def _losses(errors: Floats) -> Floats:
    return _weights(errors) * errors**2


def _moves(slopes: Floats, errors: Floats, at_least: NDArray[np.bool_]) -> list[NDArray[Any]]:
    """Return one Levenberg-Marquardt step per damping factor, from largest to smallest."""
    weighted = slopes * _weights(errors)
    free = ~(at_least & (weighted @ errors > 0))[:, None]  # Hold costs at their bound.
    normal, downhill = (weighted * free) @ (slopes * free).T, -(weighted * free) @ errors
    return [np.linalg.solve(normal + each * np.eye(len(normal)), downhill) for each in DAMPINGS]


def _time_budgets(server: BatchingModel) -> list[Changes]:
    """List candidate limits on a step's prefill time, each with a large token budget."""
    roomy = {"token_budget": ROOMY_TOKENS}
    return [
        roomy | {"stall_ms": server.prompt_token_ms * tokens, "streams_per_prompt": streams}
        for tokens in (320, 800, 1400, 2500)
        for streams in (0.0, 12.0)
    ]


def _costs(server: ServerModel, scales: Scales) -> Floats:
    steps_ms = dict(server.decode_ms) if isinstance(server, BatchingModel) else {}
    return np.array([steps_ms[n] if isinstance(n, int) else getattr(server, n) for n in scales])


def _with_costs(server: Server, scales: Scales, costs: Floats) -> Server:
    named = list(zip(scales, costs.tolist(), strict=True))
    changes: Changes = {name: cost for name, cost in named if isinstance(name, str)}
    if steps_ms := tuple((batch, cost) for batch, cost in named if isinstance(batch, int)):
        changes["decode_ms"] = steps_ms
    return replace(server, **changes)


def _summary(records: Records) -> Floats:
    """Return the logarithms of a probe's mean times. Means change smoothly with the costs."""
    ok = records.ok
    first_ns, starts_ns = answered_ns(ok), records.starts_ns(ok)
    ttft_ms = (first_ns - starts_ns) / NS_PER_MS + JITTER_MS
    answer_ms = (ok["last_token_ns"] - first_ns).clip(min=0) / NS_PER_MS + 5 * JITTER_MS
    e2e_ms = (ok["end_ns"] - starts_ns) / NS_PER_MS + JITTER_MS
    gaps_ms = _gaps_ms(records)
    # Weighting gaps by their length separates a few long stalls from many short ones.
    felt_gap_ms = gaps_ms @ gaps_ms / (gaps_ms.sum() + JITTER_MS) + 2 * JITTER_MS
    duration_ms = (records.end_ns - records.start_ns) / NS_PER_MS + JITTER_MS
    typical = [np.log(each).mean() for each in (ttft_ms, answer_ms, e2e_ms)]
    others = np.log([ttft_ms.mean(), duration_ms, felt_gap_ms])
    return np.array([typical[0], others[0], typical[1], typical[2], others[1], others[2]])


def _gaps_ms(records: Records) -> Floats:
    """Return the gaps between each request's chunks, or one zero if there are none."""
    chunks = records.chunks
    same = chunks["request"][1:] == chunks["request"][:-1]
    gaps_ms: Floats = np.diff(chunks["time_ns"])[same] / NS_PER_MS
    return gaps_ms if len(gaps_ms) else np.zeros(1)
