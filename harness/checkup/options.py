"""Reads what `bench` was given, and tells a checkup from a benchmark of a stated load."""

import os
import re
from dataclasses import dataclass

from harness.budget import Budget
from harness.plan.reading import LEVELS
from harness.plan.schema import PlanError
from harness.results.checkup import Checkup
from harness.results.folder import RESULTS, load_results
from harness.run.destination import Invocation

BUDGET = "5m"
TOKEN_LIMIT = 1_000_000
LEAST_TOKEN_LIMIT = 5_000
URL = re.compile(r"([^=/]*=)?(\w+://|[\w.\[\]:-]+:\d+([/?]|$))")
# These say how to reach a server and what to report. Any other key states the work.
NEUTRAL_KEYS = {
    *("engines", "model", "revision", "tokenizer", "api_key_env", "headers", "endpoint", "body"),
    *("timeout", "workers", "seed", "slo", "agreement", "telemetry", "gpu_price"),
}
WORKLOAD_KEYS = {"workloads", "input_len", "output_len", "window", "context", "overflow"}


@dataclass(frozen=True)
class BenchOptions:
    asked: Invocation
    budget: Budget
    checkup: Checkup | None = None  # Where a checkup starts from. None: the load is stated.


def is_url(target: object) -> bool:
    """Tell a server's URL, with or without a label, from the path of a plan."""
    return isinstance(target, str) and bool(URL.match(target)) and not os.path.exists(target)


def bench_options(
    asked: Invocation, by_url: bool, budget: str | float | None, token_limit: int | None
) -> BenchOptions:
    """Start the budget, and choose the kind of run. `by_url`: a URL stood in place of a plan."""
    keys = {key for key, value in asked.flags.items() if value is not None}
    stored = None
    if resumes := asked.resume and (asked.folder / RESULTS).exists():
        stored = load_results(asked.folder).checkup
    if (resumes and not stored) or not _is_checkup(asked, keys, bool(by_url or budget or stored)):
        if token_limit is not None:
            raise PlanError("A token limit is only for a URL with no load, as in `bench URL`.")
        unloaded = by_url and keys.isdisjoint(LEVELS)
        return BenchOptions(asked, Budget.of(BUDGET if budget is None and unloaded else budget))

    if token_limit is None:
        token_limit = stored.token_limit if stored else TOKEN_LIMIT
    if not isinstance(token_limit, int) or token_limit < LEAST_TOKEN_LIMIT:
        raise PlanError(f"The token limit must be a whole number from {LEAST_TOKEN_LIMIT:,}.")
    if budget is None:
        budget = stored.budget_s if stored else BUDGET
    clock = Budget.of(budget)
    checkup = Checkup(
        engine=asked.plan().engines[0].label,
        budget_s=clock.total_s,
        token_limit=token_limit,
        tokens_sent=stored.tokens_sent if stored else 0,
        own_workload=stored.own_workload if stored else not keys.isdisjoint(WORKLOAD_KEYS),
        input_len=stored.input_len if stored else None,
        output_len=stored.output_len if stored else None,
    )
    return BenchOptions(asked, clock, checkup)


def _is_checkup(asked: Invocation, keys: set[str], explicit: bool) -> bool:
    """Return whether this is one running server with no load.

    `--engine URL` with a workload or a tag keeps the fixed default loads, since such runs are
    made to be compared with each other.
    """
    allowed = NEUTRAL_KEYS | (WORKLOAD_KEYS | {"tags"} if explicit else set())
    if asked.given_plan or not keys <= allowed:
        return False
    if not asked.resume and "engines" not in keys:
        return False
    plan = asked.plan()
    alone = len(plan.engines) == len(plan.workloads) == 1
    return alone and bool(plan.engines[0].url) and not plan.workloads[0].spec.batch_size
