"""Reads and writes the result files of `vllm bench serve`."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from harness.results.engines import EngineRecord
from harness.results.findings import Finding, Severity, Verdict
from harness.results.folder import ResultsError
from harness.results.run import Cell, Environment, Results, WorkloadRecord
from harness.thresholds import MAX_FAILED_SHARE
from harness.verdict.judge import verdict_of
from tokendyno_errors import UsageError

DATE = "%Y%m%d-%H%M%S"
UNNAMED = "vllm bench serve"  # The workload of a result that tokendyno did not write.
LENGTHS = "{:,} in / {:,} out"
LIKE_LENGTHS = 0.1  # Repeats draw their lengths anew, and the model may end its replies.
# vLLM's name for each field of a cell.
FIGURES = {
    "duration": "duration_s",
    "completed": "requests_ok",
    "failed": "requests_failed",
    "total_input_tokens": "input_tokens",
    "total_output_tokens": "output_tokens",
    "request_throughput": "requests_per_s",
    "request_goodput": "goodput_per_s",
    "output_throughput": "output_tokens_per_s",
    "total_token_throughput": "total_tokens_per_s",
}
LATENCIES = {"ttft_ms": "ttft_ms", "tpot_ms": "tpot_ms", "itl_ms": "itl_ms", "e2el_ms": "e2e_ms"}
STATISTICS = {"mean": "mean", "median": "p50", "std": "std", "p90": "p90", "p99": "p99"}


def render(results: Results) -> str:
    """Write one line of JSON per cell, as `--append-result` does."""
    if results.watch:
        raise UsageError("A watch has no figures in vLLM's format. Give --format csv or json.")
    return "".join(json.dumps(_entry(results, cell)) + "\n" for cell in results.cells)


def _entry(results: Results, cell: Cell) -> dict[str, object]:
    environment = results.environment
    models = {engine.label: engine.model for engine in environment.engines}
    try:
        date = datetime.fromisoformat(environment.started).strftime(DATE)
    except ValueError:
        date = environment.started
    return {
        "date": date,
        "backend": "openai",
        "label": cell.engine,
        "model_id": models.get(cell.engine) or environment.model,
        "num_prompts": cell.requests_ok + cell.requests_failed + cell.requests_cancelled,
        "request_rate": cell.rate or "inf",
        "burstiness": None,
        "max_concurrency": cell.concurrency,
        **{theirs: getattr(cell, ours) for theirs, ours in FIGURES.items()},
        **{
            f"{statistic}_{theirs}": getattr(getattr(cell, ours), our_statistic)
            for theirs, ours in LATENCIES.items()
            for statistic, our_statistic in STATISTICS.items()
        },
        "workload": cell.workload,
        "verdict": cell.verdict,
        "run_complete": results.complete,
        "tags": results.tags,
    }


def read(path: Path, text: str) -> Results:
    """Read a file that holds one result, a list of results, or several in a row."""
    try:
        entries = [
            # One release wrote "request_goodput:".
            {key.rstrip(":"): value for key, value in entry.items()}
            for found in _values(text)
            for entry in (found if isinstance(found, list) else [found])
        ]
        return _results(entries)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ResultsError(
            f"{path} is cut short or is not JSON ({error}). Copy it again, or rerun."
        ) from error
    except KeyError as error:
        raise ResultsError(f"{path} is not a result of `vllm bench serve`: no {error}.") from error
    except (msgspec.ValidationError, AttributeError, TypeError, ValueError, IndexError) as error:
        raise ResultsError(f"{path} is a damaged result of `vllm bench serve`: {error}.") from error


def _values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(parse_constant=lambda _: None)
    position = 0
    while start := re.compile(r"\S").search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield value


def _results(entries: list[dict[str, Any]]) -> Results:
    cells: list[Cell] = []
    repeats: Counter[object] = Counter()
    engines = {}
    for entry, cell in zip(entries, _told_apart(entries), strict=True):
        point = (cell.engine, cell.workload, cell.concurrency, cell.rate)
        cells.append(msgspec.structs.replace(cell, repeat=repeats[point]))
        repeats[point] += 1
        model = msgspec.convert(entry.get("model_id"), str | None)
        engines[cell.engine] = EngineRecord(label=cell.engine, kind="server", model=model)
    workloads = {cell.workload: _workload(cell) for cell in cells}
    return Results(
        complete=all(entry.get("run_complete", True) for entry in entries),
        environment=Environment(
            started=str(entries[0].get("date", "")), engines=tuple(engines.values())
        ),
        workloads=tuple(workloads.values()),
        cells=tuple(cells),
        notes=(
            "This is a result file of `vllm bench serve`, so only failed requests were checked.",
        ),
    )


def _told_apart(entries: list[dict[str, Any]]) -> list[Cell]:
    """Read the cells, so that only runs of one model on like requests count as repeats.

    vLLM appends any run to a file, and its label is optional.
    """
    cells = list(map(_cell, entries))
    models = defaultdict(set)
    for entry, cell in zip(entries, cells, strict=True):
        models[cell.engine].add(entry.get("model_id"))
    names, burstiness = _names_by_length(cells), {entry.get("burstiness") for entry in entries}
    for index, (entry, cell) in enumerate(zip(entries, cells, strict=True)):
        engine, workload = cell.engine, cell.workload
        if len(models[engine]) > 1:
            engine += f" {entry.get('model_id')}"
        if workload == UNNAMED and len(set(names)) > 1:
            workload = names[index]
        if len(burstiness - {None}) > 1:
            workload += f", burstiness {entry.get('burstiness')}"
        cells[index] = msgspec.structs.replace(cell, engine=engine, workload=workload)
    return cells


def _names_by_length(cells: list[Cell]) -> list[str]:
    """Name each cell after the first with like lengths. One that served nothing has no lengths."""
    served = [_lengths(cell) for cell in cells if cell.requests_ok]

    def name(cell: Cell) -> str:
        alike = (
            other
            for other in served
            if not cell.requests_ok or all(map(_close, other, _lengths(cell)))
        )
        return LENGTHS.format(*next(alike, (0, 0)))

    return list(map(name, cells))


def _close(one: int, other: int) -> bool:
    return math.isclose(one, other, rel_tol=LIKE_LENGTHS)


def _lengths(cell: Cell) -> list[int]:
    totals = cell.input_tokens, cell.output_tokens
    return [round((total or 0) / (cell.requests_ok or 1)) for total in totals]


def _workload(cell: Cell) -> WorkloadRecord:
    """Describe the workload by its mean lengths. The file lacks the requests, so it has no hash."""
    description = f"about {LENGTHS.format(*_lengths(cell))}"
    return WorkloadRecord(name=cell.workload, hash="", description=description)


def _cell(entry: Mapping[str, Any]) -> Cell:
    fields = {ours: entry[theirs] for theirs, ours in FIGURES.items() if theirs in entry}
    fields["output_tokens_per_s"] = entry["output_throughput"]
    done = int(entry["completed"])
    unfinished = max(int(entry.get("num_prompts") or done) - done, 0)
    failed = fields["requests_failed"] = int(entry.get("failed", unfinished))
    for theirs, ours in LATENCIES.items():
        fields[ours] = {our: entry.get(f"{name}_{theirs}") for name, our in STATISTICS.items()}
    rate = None if entry.get("request_rate") in (None, "inf") else float(entry["request_rate"])
    # With neither a rate nor a limit, every request was sent at once.
    concurrency = entry.get("max_concurrency") or (None if rate else done + failed)
    findings = _findings(done, failed, Verdict(entry.get("verdict", Verdict.VALID)))
    fields |= {
        "engine": entry.get("label") or entry.get("backend") or "server",
        "workload": entry.get("workload") or UNNAMED,
        "concurrency": concurrency,
        "rate": rate,
        "repeat": 0,
        "findings": msgspec.to_builtins(findings),
        "verdict": verdict_of(findings),
    }
    return msgspec.convert(fields, Cell, strict=False)


def _findings(done: int, failed: int, recorded: Verdict) -> list[Finding]:
    if recorded != Verdict.VALID:
        message = f"The run that wrote this file marked it {recorded}. That run's report says why."
        return [Finding(code="recorded_verdict", severity=Severity(recorded), message=message)]
    if done and not failed:
        return []
    tolerable = done and failed / (done + failed) <= MAX_FAILED_SHARE
    return [
        Finding(
            code="failed_requests",
            severity=Severity.SUSPECT if tolerable else Severity.INVALID,
            message=f"{failed:,} of {done + failed:,} requests failed.",
        )
    ]
