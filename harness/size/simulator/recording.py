"""Turns a simulation into raw records, so that the code for measured cells gives its figures."""

import math
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from harness.load.records import CHUNK, REQUEST, UNKNOWN, Header, Records, Table
from harness.metrics.compute import measure
from harness.metrics.slo import Slo
from harness.metrics.timing import NS_PER_MS
from harness.protocols.outcome import Outcome
from harness.results.metrics import Metrics
from harness.results.sizing import Figures
from harness.size.simulator.jobs import Job
from harness.size.simulator.simulation import Simulation

MOST_CHUNKS = 300_000  # Past this, the gaps between tokens come from a sample of the requests.

_COLUMNS = {
    "request": "index",
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cached_tokens",
    "due_ns": "sent_ms",
    "sent_ns": "sent_ms",
    "first_token_ns": "first_ms",
    "last_token_ns": "last_ms",
    "end_ns": "end_ms",
}


def metrics_of(simulation: Simulation, slo: Slo | None = None) -> Metrics:
    jobs = simulation.jobs
    every = math.ceil(sum(job.output_tokens for job in jobs) / MOST_CHUNKS)
    if every == 1:
        return measure(records_of(simulation, jobs), slo)
    picked = np.random.default_rng(0).choice(len(jobs), math.ceil(len(jobs) / every), replace=False)
    sample = measure(records_of(simulation, [jobs[place] for place in picked]), slo)
    whole = measure(outline_of(simulation), slo)
    if slo and any(limit.name.startswith(("itl_ms", "stall_ms")) for limit in slo.limits):
        scale = (whole.requests_per_s or 0) / (sample.requests_per_s or math.inf)
        whole = replace(whole, goodput_per_s=sample.goodput_per_s and sample.goodput_per_s * scale)
    return replace(whole, itl_ms=sample.itl_ms, stall_ms=sample.stall_ms)


def figures_of(metrics: Metrics) -> Figures:
    return Figures(**{name: getattr(metrics, name) for name in Figures.__struct_fields__})


def records_of(simulation: Simulation, jobs: Sequence[Job]) -> Records:
    """Make records of these jobs, with one chunk per token."""
    by_replica: dict[int, list[Job]] = {}
    for job in jobs:
        by_replica.setdefault(job.replica, []).append(job)
    rows = _rows([job for own in by_replica.values() for job in own])
    times_ms = [
        simulation.replicas[number].token_times_ms(own) for number, own in by_replica.items()
    ]
    chunks = np.zeros(rows["output_tokens"].sum(), CHUNK)
    chunks["request"] = np.repeat(rows["request"], rows["output_tokens"])
    chunks["tokens"] = 1
    chunks["time_ns"] = np.concatenate(times_ms) * NS_PER_MS
    return _records(simulation, rows, chunks)


def outline_of(simulation: Simulation) -> Records:
    """Make cheap records of all jobs, with one chunk for the first token and one for the rest."""
    rows = _rows(simulation.jobs)
    chunks = np.zeros((len(rows), 2), CHUNK)
    chunks["request"] = rows["request"][:, None]
    chunks["tokens"] = np.column_stack([np.ones(len(rows)), rows["output_tokens"] - 1])
    chunks["time_ns"] = np.column_stack([rows["first_token_ns"], rows["last_token_ns"]])
    return _records(simulation, rows, chunks[chunks["tokens"] > 0])


def _rows(jobs: Sequence[Job]) -> Table:
    rows = np.full(len(jobs), UNKNOWN, REQUEST)
    rows["outcome"], rows["choices"] = Outcome.OK, 1
    for column, name in _COLUMNS.items():
        values = np.fromiter(map(attrgetter(name), jobs), float, len(jobs))
        rows[column] = values * NS_PER_MS if column.endswith("_ns") else values
    return rows


def _records(simulation: Simulation, rows: Table, chunks: Table) -> Records:
    header = Header(load=simulation.load, start_ns=0, end_ns=max(int(rows["end_ns"].max()), 1))
    return Records(header, rows[np.argsort(rows["request"])], chunks)
