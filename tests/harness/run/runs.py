"""Small runs against the mock server."""

import sys
from contextlib import suppress

import psutil

from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from harness.run.bench import enumerate_cells
from harness.run.journal import Setup
from harness.run.runner import run

SMALL = {
    "input_len": 11,
    "output_len": 5,
    "concurrency": 2,
    "requests": 4,
    "repeats": 1,
    "workers": 1,
    "telemetry": False,
    "agreement": False,
}


def started_mock(label, *flags):
    """A mock that the harness starts itself, as it would an engine."""
    command = [sys.executable, "-m", "harness.mock", "--port", "{port}"]
    return {"label": label, "command": command, "flags": ["--ttft-ms=2", "--itl-ms=1", *flags]}


def bench(folder, engines, watcher=lambda progress: None, resume=False, **flags):
    schedule = make_schedule(make_plan(flags=SMALL | {"engines": engines} | flags))
    return run(schedule, enumerate_cells, Setup(folder, watcher, resume=resume))[0]


def workload_requests(server):
    """What a mock served, without preflight's probes."""
    return [served for served in server.log() if served.input_tokens == SMALL["input_len"]]


def codes(cell):
    return [finding.code for finding in cell.findings]


def children_with(word):
    """List our running descendants whose command line has this word."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # It may end while we look.
            if child.status() != psutil.STATUS_ZOMBIE and word in child.cmdline():
                found.append(child)
    return found
