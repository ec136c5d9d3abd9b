"""Chooses a checkup's next load, and draws its conclusion. Both need no server and no clock."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from harness.checkup import faults, probes
from harness.checkup.faults import Evidence
from harness.checkup.probes import Outcome, Pace
from harness.checkup.ramp import streams_of
from harness.engines.adapter import Adapter
from harness.results.checkup import Checkup
from harness.results.engines import EngineRecord
from harness.results.findings import Diagnosis
from harness.verdict.diagnosis import SETTING_LIMITS, UNCLEAR, slots_of
from workloads.workload import Workload

EARLY_STREAMS = 4  # The ramp gets this far before the probes, which is enough to see one slot.
CELL_OVERHEAD_S = 0.5
SAFETY = 1.15  # On an estimate of a load's time.
QUICK_CELL_SHARE = 0.03  # Of the budget. A level this quick gets a third round.
MANY_STREAMS = 32
ASSUMED_CONTEXT = 4096
TEMPLATE_TOKENS = 64

REPEATED_SHARE = 0.1  # Of the budget.
REPEATED_LENGTHS = (128, 2048)
LONG_SHARE = 0.3
CHUNKS_WANTED, CHUNKS_NEEDED = 3, 1.75  # The long prompt's length, in the engine's usual chunks.
LONGEST_PROMPT = 16_384  # Unless the chunks need more.
LONG_PREFILL_S = 1.0
LEAST_PROBE_ROOM = 64

OUT_OF_TIME, OUT_OF_TOKENS = "the budget was spent", "the token limit was reached"
NO_FLAG = "No flag is known that would give it that page."
RATE_LIMITED = "the server answered HTTP 429"
HEADINGS = {
    "rate_limit": "A rate limit",
    "kv_capacity": "The KV cache is too small",
    "batch_limit": "The batch limit",
    "prefix_cache": "The prefix cache is off",
    "long_prompts": "Long prompts stall the other streams",
}


class Ask(NamedTuple):
    """One load to send, as a closed loop."""

    workload: Workload
    streams: int = 1
    repeat: int = 0
    is_probe: bool = True


@dataclass(frozen=True)
class Allowance:
    """What a checkup may still use."""

    budget_s: float  # The whole of it.
    left_s: float
    tokens: int

    def lacks(self, seconds: float, tokens: int) -> str | None:
        if tokens > self.tokens:
            return OUT_OF_TOKENS
        return OUT_OF_TIME if SAFETY * seconds + CELL_OVERHEAD_S > self.left_s else None


def room_of(engine: EngineRecord) -> int:
    """Return the tokens that a request may have. Text has only an estimated length."""
    told = engine.settings.get("context", "")
    context = int(told) if told.isdigit() else ASSUMED_CONTEXT
    exact = engine.settings.get("prompts") == "token ids"
    return context - 8 if exact else int(0.9 * context) - TEMPLATE_TOKENS


@dataclass(frozen=True)
class Planner:
    seen: Evidence
    pace: Pace
    workload: Workload  # The ramp's.
    allowance: Allowance
    prefill_chunk: int | None

    def next(self) -> Ask | None:
        """Choose the next load: the ramp's first levels, then the probes, then its other levels."""
        if faults.rate_limit(self.seen).found:
            return None
        level = self.level()
        early = isinstance(level, Ask) and level.streams <= EARLY_STREAMS
        options = [level] if early else [*self.probes().values(), level]
        return next((each for each in options if isinstance(each, Ask)), None)

    def level(self) -> Ask | str:
        """Return the ramp's next level, or why there is none."""
        ramp = self.seen.ramp
        if ramp.end:
            return ramp.end
        streams, repeat = ramp.next_level
        turns = math.ceil(len(self.workload.requests) / self.workload.conversations)
        quick = self._level_s(self.workload.take(3 * streams * turns))
        third = streams <= MANY_STREAMS and quick < QUICK_CELL_SHARE * self.allowance.budget_s
        for rounds in range(2 + third, 0, -1):
            workload = self.workload.take(rounds * streams * turns)
            lack = self.allowance.lacks(self._level_s(workload), self.pace.tokens(workload))
            # One user's speed is worth trying for, however little time is left.
            if not lack or (lack == OUT_OF_TIME and rounds == streams == 1):
                return Ask(workload, streams, repeat, is_probe=False)
        return lack or OUT_OF_TIME

    def _level_s(self, workload: Workload) -> float:
        """Estimate a level's time as if it had no more throughput than the one before."""
        levels = self.seen.ramp.levels
        rate = levels[-1].requests_per_s if levels else None
        return len(workload.requests) / rate if rate else self.pace.seconds(workload)

    def probes(self) -> dict[str, Ask | str]:
        """Map each probe that is still wanted to its load, or to why it cannot be sent."""
        if not self.seen.ramp.levels:
            return {}
        wanted = {
            probes.SHORT: self._short(),
            probes.FILLING: self._filling(),
            probes.REPEATED: self._repeated(),
            probes.LONG: self._long(),
        }
        return {name: self._if_allowed(ask) for name, ask in wanted.items() if ask}

    def _if_allowed(self, ask: Ask | str) -> Ask | str:
        if isinstance(ask, str):
            return ask
        seconds = self.pace.seconds(ask.workload, ask.streams)
        return self.allowance.lacks(seconds, self.pace.tokens(ask.workload)) or ask

    def _short(self) -> Ask | None:
        """Tell a batch limit from KV memory, where neither slots nor counters do."""
        seen, limit = self.seen, self.seen.running_limit
        if not limit or seen.last(probes.SHORT) or seen.pool_tokens:
            return None
        if limit == slots_of(seen.engine):
            return None
        return Ask(probes.short_requests(2 * limit), 2 * limit)

    def _filling(self) -> Ask | None:
        seen, pool = self.seen, self.seen.pool_tokens
        if not pool or pool >= faults.SMALL_POOL or seen.last(probes.FILLING):
            return None
        if any(faults.bound_by(cell, "kv_capacity") for cell in seen.cells):
            return None  # The ramp has filled it.
        return Ask(probes.filling(pool, room_of(seen.engine)), probes.FILLING_STREAMS)

    def _repeated(self) -> Ask | str | None:
        if self.seen.last(probes.REPEATED):
            return None
        if (room := room_of(self.seen.engine) - 2) < LEAST_PROBE_ROOM:
            return "its context is too short"
        least, most = REPEATED_LENGTHS
        seconds = REPEATED_SHARE * self.allowance.budget_s / len(probes.PREFIXES)
        length = min(max(round(seconds / self.pace.prefill_s), least), most, room)
        return Ask(probes.repeated_prompts(length))

    def _long(self) -> Ask | str | None:
        seen, trials = self.seen, self.seen.trials.get(probes.LONG, ())
        outcome = faults.long_prompts(seen)
        if len(trials) > 1 or (outcome and outcome.found is False):
            return None
        if self.prefill_chunk is None:
            return "this engine puts prompts first by design"
        if seen.running_limit == 1:
            return "it runs one request at a time"
        if faults.kv_capacity(seen).found:
            return "its KV cache is too small"
        needed, room = round(CHUNKS_NEEDED * self.prefill_chunk), room_of(seen.engine) - 2
        if room < needed:
            return f"that takes a prompt of {needed:,} tokens, which its context does not hold"
        affordable = LONG_SHARE * self.allowance.budget_s / self.pace.prefill_s
        if affordable < needed:
            return f"that takes a prompt of {needed:,} tokens, and so a longer --budget"
        noticeable = min(LONG_PREFILL_S / self.pace.prefill_s, LONGEST_PROMPT)
        wanted = min(max(CHUNKS_WANTED * self.prefill_chunk, noticeable), affordable / 3)
        length = min(max(round(wanted), needed), room)
        return Ask(probes.long_prompt(length, self.pace), 2, repeat=len(trials))


def conclude(
    checkup: Checkup, seen: Evidence, adapter: type[Adapter], planner: Planner | None
) -> Checkup:
    """Fill in the figures and the faults. There is no planner until the server has answered."""
    ramp, advice = seen.ramp, adapter.advice.for_engine(seen.engine)
    unsent = planner.probes() if planner else {}
    level = planner.level() if planner else "its first requests did not succeed in time"
    ended = level if isinstance(level, str) else OUT_OF_TIME
    if (rate_limit := faults.rate_limit(seen)).found:
        ended = RATE_LIMITED

    def unsent_because(probe: str) -> Outcome:
        why = unsent.get(probe)
        return Outcome(None, why if isinstance(why, str) else ended)

    outcomes = {
        "rate_limit": rate_limit,
        "kv_capacity": faults.kv_capacity(seen),
        "batch_limit": faults.batch_limit(seen),
        "prefix_cache": faults.prefix_cache(seen) or unsent_because(probes.REPEATED),
        "long_prompts": faults.long_prompts(seen) or unsent_because(probes.LONG),
    }
    if seen.batches_are_static:
        advice = replace(advice, batch_limit=advice.static_batches)
    found = [
        Diagnosis(bound=bound, message=f"{HEADINGS[bound]}: {text}.", advice=getattr(advice, bound))
        for bound, (is_there, text) in outcomes.items()
        if is_there
    ]
    alone = next((cell for cell in ramp.levels if streams_of(cell) == 1), None)
    tpot_ms = alone.tpot_ms.p50 if alone else None
    blind = any(c.telemetry and c.telemetry.server.batch is None for c in ramp.levels[-1:])
    return replace(
        checkup,
        one_user_tokens_per_s=1000 / tpot_ms if tpot_ms else None,
        peak_tokens_per_s=max(ramp.rates) if ramp.peak and ramp.peak.output_tokens_per_s else None,
        peak_streams=ramp.peak.concurrency if ramp.peak else None,
        take_off_streams=ramp.take_off.concurrency if ramp.take_off else None,
        ended=ended,
        diagnosis=tuple(found),
        limit=next(_limits(seen, outcomes), None),
        ruled_out=tuple(bound for bound, each in outcomes.items() if each.found is False),
        unchecked={bound: each.text for bound, each in outcomes.items() if each.found is None},
        see_more=(adapter.dialect.how_to_enable or NO_FLAG) if blind else "",
    )


def _limits(seen: Evidence, outcomes: dict[str, Outcome]) -> Iterator[Diagnosis]:
    """Yield what may have ended the growth of throughput, if no fault did, likeliest first."""
    causes = (outcomes[bound].found for bound in ("rate_limit", "kv_capacity", "batch_limit"))
    if any(causes) or not seen.ramp.has_levelled_off:
        return
    if limit := seen.running_limit:
        yield Diagnosis(
            bound="device",
            message=f"It runs {limit:,} requests at once, and more wait. Throughput had nearly "
            "stopped growing by then, so running more at once would add little.",
        )
    for each in seen.ramp.levels[-1].diagnosis:
        if each.bound == "front_end" or each.bound not in (UNCLEAR, *SETTING_LIMITS):
            yield replace(each, advice=each.advice if each.bound != "cpu" else "")
    if outcomes["batch_limit"].found is False:
        yield Diagnosis(
            bound="device",
            message="More streams only slow each other down, and none waits for a place, so the "
            "hardware is the likely limit.",
        )
