"""Counts how often `size` confirms a wrong or a right fleet, on servers whose truth is known.

    python -m benchmarks.size_simulation [--runs 100] [--budget 15m] [--only TEXT]

The trials, their verdicts and the answer come from the code of `size`. Only the server is made up,
and no clock is used. The calibration is blind to every fault, and its times are up to 10% off.
"""

import argparse
import asyncio
import heapq
import math
from collections import deque
from dataclasses import dataclass
from functools import cache

import numpy as np
from msgspec.structs import replace

from harness.budget import parse_budget
from harness.load.records import CHUNK, REQUEST, UNKNOWN, Header, Records
from harness.load.schedule import Schedule
from harness.metrics.timing import Floats
from harness.plan.reading import make_plan
from harness.plan.schedule import PlannedCell
from harness.plan.steps import LoadStep
from harness.protocols.outcome import Outcome
from harness.results.run import Cell
from harness.results.sizing import Calibration, Probed, Sizing, SlotModel
from harness.run import cells
from harness.size.decide import conclude
from harness.size.fleets import FleetSearch
from harness.size.options import sizing_schedule
from harness.size.run import hardest_demand, run_trials
from harness.size.trials import TrialPlanner

SLO, LIMIT_S, ALLOWED = "ttft.p99=500ms", 0.5, 0.01
SLOTS, FIRST_S, REST_S = 2, 0.05, 0.2  # A replica serves 8 requests per second.
PROBING_SHARE, MOST_PROBING_S = 1 / 3, 90.0
BIASES = (0.9, 1.0, 1.1)
TRUTH_REQUESTS = 200_000
HEADROOM, NEEDED = 1.2, 3  # With headroom, this many replicas could take this much more load.


@dataclass(frozen=True)
class Server:
    slow_share: float = 0.0  # These requests wait 1.5 s more, at any load.
    stall_s: float = 0.0  # The whole replica stops for this long,
    stall_every_s: float = math.inf  # at random, this often on average.
    per_minute: float = math.inf  # It refuses the requests beyond this.

    def first_tokens_s(self, due_s: Floats, streams: int, rng: np.random.Generator) -> Floats:
        """Serve requests, and return when each gets its first token. NaN is a refusal.

        With `streams`, each request is sent when the last has ended, and `due_s` is filled in.
        """
        free_s, admitted = [0.0] * SLOTS, deque[float]()
        late_s = 1.5 * (rng.random(len(due_s)) < self.slow_share)
        stall_at_s, firsts_s = self._gap_s(rng), np.full(len(due_s), np.nan)
        ended_s = 0.0
        for index in range(len(due_s)):
            now_s = due_s[index] = ended_s if streams else due_s[index]
            while admitted and admitted[0] < now_s - 60:
                admitted.popleft()
            if len(admitted) >= self.per_minute:
                continue
            admitted.append(now_s)
            start_s = max(now_s, heapq.heappop(free_s))
            while stall_at_s <= start_s:
                start_s = max(start_s, stall_at_s + self.stall_s)
                free_s = [max(each, stall_at_s + self.stall_s) for each in free_s]
                stall_at_s += self.stall_s + self._gap_s(rng)
            heapq.heappush(free_s, start_s + FIRST_S + REST_S)
            firsts_s[index] = start_s + FIRST_S + late_s[index]
            ended_s = firsts_s[index] + REST_S
        return firsts_s

    def _gap_s(self, rng: np.random.Generator) -> float:
        return float(rng.exponential(self.stall_every_s)) if self.stall_s else math.inf


WRONG = {
    "3% of requests wait 1.5 s": Server(slow_share=0.03),
    "1.2% of requests wait 1.5 s": Server(slow_share=0.012),
    "A stall of 1 s about every 30 s": Server(stall_s=1, stall_every_s=30),
    "A stall of 2 s about every 60 s": Server(stall_s=2, stall_every_s=60),
    "A stall of 2 s about every 100 s": Server(stall_s=2, stall_every_s=100),
    "A stall of 10 s about every 10 min": Server(stall_s=10, stall_every_s=600),
    "A limit of 200 requests per minute": Server(per_minute=200),
    "A limit of 290 requests per minute": Server(per_minute=290),
}
WRONG_RATE = 15.0
RIGHT = {
    "No fault": Server(),
    "0.3% of requests wait 1.5 s": Server(slow_share=0.003),
    "A stall of 0.5 s about every 60 s": Server(stall_s=0.5, stall_every_s=60),
    "A limit of 300 requests per minute": Server(per_minute=300),
}


@cache
def truly_meets(server: Server, rate: float, replicas: int) -> bool:
    """Send one replica hours of its round-robin share of a Poisson stream."""
    rng = np.random.default_rng(0)
    due_s = rng.gamma(replicas, 1 / rate, TRUTH_REQUESTS).cumsum()
    waits_s = server.first_tokens_s(due_s, 0, rng) - due_s
    return bool(np.mean(~(waits_s <= LIMIT_S)) <= ALLOWED)


def rate_with_headroom(server: Server) -> float:
    low, high = 1.0, NEEDED * SLOTS / (FIRST_S + REST_S)
    while high > 1.02 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if truly_meets(server, middle, NEEDED) else (low, middle)
    return round(low / HEADROOM, 1)


def records_of(server: Server, step: LoadStep, rng: np.random.Generator) -> Records:
    schedule = Schedule(step.workload, step.load)
    due_s = np.array([schedule.offset_ns(index) for index in range(schedule.count)]) / 1e9
    firsts_s = server.first_tokens_s(due_s, step.load.concurrency or 0, rng)
    ok = ~np.isnan(firsts_s)
    rows = np.full(len(due_s), UNKNOWN, REQUEST)
    rows["request"], rows["choices"] = np.arange(len(rows)), 1
    rows["retokenised"] = False
    rows["outcome"] = np.where(ok, Outcome.OK, Outcome.HTTP_ERROR)
    rows["status"] = np.where(ok, 200, 429)
    rows["input_tokens"] = rows["asked_input_tokens"] = 8
    rows["output_tokens"] = rows["asked_output_tokens"] = 2
    rows["due_ns"] = rows["sent_ns"] = rows["end_ns"] = due_s * 1e9
    rows["first_token_ns"][ok] = firsts_s[ok] * 1e9
    rows["last_token_ns"][ok] = rows["end_ns"][ok] = (firsts_s[ok] + REST_S) * 1e9
    chunks = np.zeros((ok.sum(), 2), CHUNK)
    chunks["request"], chunks["tokens"] = rows["request"][ok, None], 1
    chunks["time_ns"] = np.column_stack([rows["first_token_ns"][ok], rows["last_token_ns"][ok]])
    streams, end_ns = step.load.concurrency or 0, int(rows["end_ns"].max())
    header = Header(load=step.load, start_ns=0, end_ns=end_ns, streams=streams)
    return Records(header, rows, chunks.ravel())


@cache
def _question(rate: float, bias: float) -> tuple[PlannedCell, Calibration, FleetSearch, int | None]:
    flags = {"engines": ["http://127.0.0.1:1"], "input_len": 8, "output_len": 2}
    schedule = sizing_schedule(make_plan(None, flags | {"rate": rate, "slo": SLO}), check=False)
    (engine,), (step,) = schedule.engines, schedule.steps
    server = SlotModel(
        batch_limit=SLOTS, first_ms=1e3 * bias * FIRST_S, span_ms=1e3 * bias * REST_S
    )
    probed = Probed(input_tokens=8, context_tokens=10, streams=SLOTS, kv_tokens=20)
    calibration = Calibration(engine=engine.label, server=server, probed=probed, probing_s=0)
    found = hardest_demand(calibration, step, "round-robin")
    return PlannedCell(engine, step), calibration, *found


def sized(server: Server, rate: float, budget_s: float, seed: int) -> Sizing:
    """Run the trials of `size` against a made-up server, and return its answer."""
    planned, calibration, search, predicted = _question(rate, BIASES[seed % len(BIASES)])
    step, rng = planned.step, np.random.default_rng(seed)

    async def measure(trial: LoadStep) -> tuple[Cell, Records]:
        own = LoadStep(
            trial.planned, trial.workload, replace(trial.load, seed=int(rng.integers(10**9)))
        )
        records, blank = records_of(server, own, rng), cells.blank(PlannedCell(planned.engine, own))
        return cells.assess(blank, records, None, cells.Circumstances(slo=step.slo)).cell, records

    trials_s = budget_s - min(PROBING_SHARE * budget_s, MOST_PROBING_S)
    planner = TrialPlanner(search, "round-robin", predicted, step.planned, trials_s)
    return conclude(planner, asyncio.run(run_trials(planner, calibration, step, measure)))


def outcome(server: Server, rate: float, sizing: Sizing) -> str:
    if sizing.basis != "measured":
        return "unconfirmed"
    if sizing.replicas is None:
        return "wrong" if truly_meets(server, rate, 64) else "no fleet"
    if not truly_meets(server, rate, sizing.replicas):
        return "wrong"
    is_fewest = sizing.replicas == 1 or not truly_meets(server, rate, sizing.replicas - 1)
    return "fewest" if is_fewest else "more"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--budget", default="15m")
    parser.add_argument("--only", default="", help="Only the servers whose name holds this text.")
    asked = parser.parse_args()
    budget_s = parse_budget(asked.budget)
    print("| Server | req/s | Wrongly confirmed | Fewest that meet it | More than needed ", end="")
    print("| No fleet, rightly | Unconfirmed |\n|---|--:|--:|--:|--:|--:|--:|")
    for name, server in (WRONG | RIGHT).items():
        if asked.only not in name:
            continue
        rate = WRONG_RATE if name in WRONG else rate_with_headroom(server)
        found = [outcome(server, rate, sized(server, rate, budget_s, n)) for n in range(asked.runs)]
        counts = (
            found.count(each) for each in ("wrong", "fewest", "more", "no fleet", "unconfirmed")
        )
        print(f"| {name} | {rate:g} | {' | '.join(map(str, counts))} |", flush=True)


if __name__ == "__main__":
    main()
