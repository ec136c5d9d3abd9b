"""Finds the model of a server whose simulated probes come closest to the measured ones.

Costs are fitted by least squares, and limits are chosen among candidates, turn and turn about.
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
from harness.size.simulator.recording import records_of
from harness.size.simulator.simulation import Simulation

Model = TypeVar("Model", BatchingModel, SlotModel)
Changes = dict[str, Any]
Scales = dict[str | int, float]  # By a cost's field, or by the batch size of a decoding step.

WEIGHTS = np.array([0.6, 0.4, 1.0, 1.0, 1.0, 0.3])  # Of the figures in `_signature`.
JITTER_MS = 1.0  # Added to each latency, so that those too short to time well count for little.
OUTLIER = 0.05  # An error past this counts by its size, and no longer by its square.
CLOSE_FIT = 1e-3  # Slots that fit this well leave nothing for batching to explain.
CLEAR_GAIN = 0.97  # A limit is taken on only for a loss this much lower,
STRONG_GAIN = 0.7  # or this much, where a false one would mislead far from the probes.
SLOTS_FAVOUR = 1.3  # Batching has more costs to fit to noise.
UNMOVED = 1e-6  # A figure that changes by less has not changed.
NUDGE = 0.05
STEPS = 4  # On one set of slopes.
SLOT_ROUNDS = 5  # Their first guess can be far off.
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
    """`slots` is the batch limit, if the server tells it."""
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
        self._measured = np.array([_signature(each.records) for each in self._fitted])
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
        model = SlotModel(
            batch_limit=self._batch_limits()[0],
            first_ms=self._idle_ttft_ms,
            token_ms=float(_gaps_ms(self._idle.records).mean()),
            caches_prefixes=self._caches_prefixes(),
        )
        for _ in range(SLOT_ROUNDS):
            model = self.fit_costs(self._choose(model, self._batch_candidates()))
        return model

    def batching(self) -> BatchingModel:
        """Costs bend to make up for a wrong budget, so each kind gets costs of its own."""
        start = self._choose(self._plain_batching(), self._batch_candidates())
        start = self._choose(start, PREFIX_HANDLING)
        # A false KV limit of the size that was seen does little harm, and a missed one bends
        # every cost. So one is assumed, and must earn its place at the end.
        start = self._choose(start, self._kv_candidates())
        timed = self._improve(self._settle(self._choose(start, _time_budgets(start))))
        chunked = self._settle(self._choose(start, TOKEN_BUDGETS))
        roomy = self.fit_costs(replace(timed, **UNTIMED, token_budget=ROOMY_TOKENS))
        untimed = self._improve(min(chunked, roomy, key=self.loss))
        is_timed = self._crowded_loss(timed) < STRONG_GAIN * self._crowded_loss(untimed)
        model = timed if is_timed else untimed
        return self.fit_costs(self._choose(model, [{"kv_tokens": None}, {}], STRONG_GAIN))

    def _settle(self, model: BatchingModel) -> BatchingModel:
        planning = (replace(model, lookahead_steps=steps) for steps in (0, 1))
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
        """The likeliest first."""
        for wave in self._of(Purpose.WAVE)[-1:]:
            seen, surely = wave.most_at_once(self._idle_ttft_ms / 2)[0], wave.most_at_once()[0]
            # What the server tells and a wave bears out is not given up for a closer fit.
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

    def _improve(self, model: BatchingModel) -> BatchingModel:
        model = self._choose(model, self._batch_candidates())
        model = self._choose(model, self._kv_candidates())
        model = self._choose(model, PREFIX_HANDLING)
        model = self._choose(model, [{"lookahead_steps": steps} for steps in (0, 1, 2)])
        model = self._choose(model, TOKEN_BUDGETS)
        if model.stall_ms:
            model = self._choose(model, [{}, *_time_budgets(model)])
            untimed = self._choose(replace(model, **UNTIMED), TOKEN_BUDGETS)
            model = model if self.loss(model) < CLEAR_GAIN * self.loss(untimed) else untimed
        return self.fit_costs(model)

    def loss(self, model: ServerModel) -> float:
        return float(np.mean(_losses(self._errors(model))))

    def _crowded_loss(self, model: BatchingModel) -> float:
        """On the probes in which long prompts meet streams. Only those show a step's budget."""
        crowded = [each.probe.purpose in (Purpose.FILL, Purpose.MIXED) for each in self._fitted]
        return float(_losses(self._errors(model))[np.repeat(crowded, len(WEIGHTS))].sum())

    def _simulate_errors(self, model: ServerModel) -> Floats:
        simulations = (Simulation(model, e.probe.workload, e.probe.load) for e in self._fitted)
        simulated = [_signature(records_of(each, each.jobs)) for each in simulations]
        errors: Floats = ((np.array(simulated) - self._measured) * WEIGHTS).ravel()
        return errors

    def _choose(
        self, model: Model, candidates: Sequence[Changes], gain: float = CLEAR_GAIN
    ) -> Model:
        """The first candidate is the plainest, and the others must earn their place."""
        models = list(dict.fromkeys(replace(model, **changes) for changes in candidates))
        if len(models) == 1:
            return models[0]
        errors = np.array([self._errors(each) for each in models])
        # A limit may show in one probe of twenty, so those that it leaves alone have no say.
        losses = _losses(errors[:, np.ptp(errors, axis=0) > UNMOVED]).sum(axis=1)
        losses[0] *= gain
        return models[np.argmin(losses)]

    def _batch_candidates(self) -> list[Changes]:
        return [{"batch_limit": limit} for limit in self._batch_limits()]

    def _kv_candidates(self) -> list[Changes]:
        """A preempted stream still counts as held. Long prompts are preempted the least."""
        seen = [self._most_held, *(each.most_at_once()[1] for each in self._of(Purpose.FILL))]
        near = [tokens for held in seen for tokens in (held + SHORT, round(held * 1.05))]
        return [{"kv_tokens": tokens} for tokens in near]

    def fit_costs(self, model: Model) -> Model:
        """Levenberg and Marquardt's method, with no cost below zero.

        The slopes take most of the simulations and change little, so they are found only once.
        """
        scales: Scales = self._scales(model)
        costs: Floats = _costs(model, scales)
        units = np.maximum(costs, list(scales.values()))
        least, most = np.transpose([BOUNDS.get(name, (0, np.inf)) for name in scales])
        nudged = [_with_costs(model, scales, costs + each) for each in np.diag(NUDGE * units)]
        slopes = np.array([self._errors(each) - self._errors(model) for each in nudged]) / NUDGE
        for _ in range(STEPS):
            costs = _costs(model, scales)
            moves = _moves(slopes, self._errors(model), at_least=costs == least)
            trials = [(costs + units * each).clip(least, most) for each in moves]
            best = min((_with_costs(model, scales, each) for each in trials), key=self.loss)
            if self.loss(best) >= self.loss(model):
                break
            model = best
        return model

    def _scales(self, model: ServerModel) -> Scales:
        """The costs to fit, each with a size at which it would begin to matter."""
        request_ms = self._idle.duration_s * 1e3 / len(self._idle.records.requests)
        prompt_token_ms = self._long_ttft_ms / self._longest
        if isinstance(model, SlotModel):
            return {
                **dict.fromkeys(("first_ms", "span_ms", "closing_ms"), request_ms / 10),
                **dict.fromkeys(("token_ms", "held_token_ms"), request_ms / 300),
                "latency_ms": JITTER_MS,
                "prompt_token_ms": prompt_token_ms,
            }
        scales: Scales = {batch: 0.01 for batch, _ in model.decode_ms}
        if model.stall_ms:
            scales |= {"stall_ms": model.stall_ms, "streams_per_prompt": 8.0}
        if model.caches_prefixes and not model.copies_prefixes:
            scales["shared_saving"] = 1.0
        return scales | {
            "context_token_ms": model.decode_ms[-1][1] / max(self._most_held, 1),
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
    """From a bold one to a timid one."""
    weighted = slopes * _weights(errors)
    free = ~(at_least & (weighted @ errors > 0))[:, None]  # The others can go no lower.
    normal, downhill = (weighted * free) @ (slopes * free).T, -(weighted * free) @ errors
    return [np.linalg.solve(normal + each * np.eye(len(normal)), downhill) for each in DAMPINGS]


def _time_budgets(model: BatchingModel) -> list[Changes]:
    """An engine that has one can afford a roomy budget in tokens."""
    roomy = {"token_budget": ROOMY_TOKENS}
    return [
        roomy | {"stall_ms": model.prompt_token_ms * tokens, "streams_per_prompt": streams}
        for tokens in (320, 800, 1400, 2500)
        for streams in (0.0, 12.0)
    ]


def _costs(model: ServerModel, scales: Scales) -> Floats:
    steps_ms = dict(model.decode_ms) if isinstance(model, BatchingModel) else {}
    return np.array([steps_ms[n] if isinstance(n, int) else getattr(model, n) for n in scales])


def _with_costs(model: Model, scales: Scales, costs: Floats) -> Model:
    named = list(zip(scales, costs.tolist(), strict=True))
    changes: Changes = {name: cost for name, cost in named if isinstance(name, str)}
    if steps_ms := tuple((batch, cost) for batch, cost in named if isinstance(batch, int)):
        changes["decode_ms"] = steps_ms
    return replace(model, **changes)


def _signature(records: Records) -> Floats:
    """A probe's figures, as logarithms. They are means, which move smoothly with the costs."""
    ok = records.ok
    first_ns, starts_ns = answered_ns(ok), records.starts_ns(ok)
    ttft_ms = (first_ns - starts_ns) / NS_PER_MS + JITTER_MS
    answer_ms = (ok["last_token_ns"] - first_ns).clip(min=0) / NS_PER_MS + 5 * JITTER_MS
    e2e_ms = (ok["end_ns"] - starts_ns) / NS_PER_MS + JITTER_MS
    gaps_ms = _gaps_ms(records)
    # The gap that a stream is in at a random moment, which tells a few long stalls from many short.
    felt_gap_ms = gaps_ms @ gaps_ms / (gaps_ms.sum() + JITTER_MS) + 2 * JITTER_MS
    duration_ms = (records.end_ns - records.start_ns) / NS_PER_MS + JITTER_MS
    typical = [np.log(each).mean() for each in (ttft_ms, answer_ms, e2e_ms)]
    others = np.log([ttft_ms.mean(), duration_ms, felt_gap_ms])
    return np.array([typical[0], others[0], typical[1], typical[2], others[1], others[2]])


def _gaps_ms(records: Records) -> Floats:
    """For each token. Never empty."""
    chunks = records.chunks
    same = chunks["request"][1:] == chunks["request"][:-1]
    gaps_ms: Floats = np.diff(chunks["time_ns"])[same] / NS_PER_MS
    return gaps_ms if len(gaps_ms) else np.zeros(1)
