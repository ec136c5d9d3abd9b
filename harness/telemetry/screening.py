"""Withholds the scrapes of /metrics that do not describe one server under our load alone."""

from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from harness.load.records import Records
from harness.results.findings import Finding, Severity
from harness.telemetry.rows import Missing, Samples, ServerSample
from harness.telemetry.summary import ServerSeries

COUNTERS = ("_total", "_sum")
ROUNDING = 1e-6  # Of a counter that is printed with few digits.
START_ERROR_S = 1.0  # A start time is worked out from the boot time, in whole seconds.
# A server's gauges lag, and it may hold a few requests of its own, such as health checks.
MOST_HELD_SHARE = 1.25
SPARE_REQUESTS = 2


def screen(samples: Samples, records: Records, attached: bool) -> tuple[Samples, Finding | None]:
    """Return the samples that can be trusted, and a finding if the scrapes cannot.

    Only a server that we `attached` to can have other clients.
    """
    finding = mixed_servers(samples) or (other_traffic(samples, records) if attached else None)
    if finding is None:
        return samples, None
    kept = (row for row in samples.rows if not isinstance(row, ServerSample))
    return replace(samples, rows=(*kept, Missing(what="server", reason=finding.message))), finding


def mixed_servers(samples: Samples) -> Finding | None:
    """Flag scrapes that several processes answered. Their counters cannot be subtracted."""
    rows = samples.of(ServerSample)
    starts = [row.started_s for row in rows if row.started_s is not None]
    if starts and (len(starts) < len(rows) or max(starts) - min(starts) > START_ERROR_S):
        sign = "its start time changed"
    elif any(_went_back(*pair) for pair in pairwise(rows)):
        sign = "its counters went backwards"
    else:
        return None
    return Finding(
        code="mixed_metrics",
        severity=Severity.NOTE,
        message=f"/metrics came from several replicas or a server that restarted: {sign}. The "
        "server's own figures are left out.",
        advice="Behind a load balancer, measure one replica by its own URL to get them.",
    )


def other_traffic(samples: Samples, records: Records) -> Finding | None:
    """Flag a server that says it held far more requests than we ever had in flight."""
    if records.header.beams:
        return None  # The records do not say how many sequences a request took.
    server, ours = ServerSeries(samples).use(), _most_sequences(records)
    held = max((server.batch or 0.0) + (server.queue or 0.0), server.peak_batch or 0.0)
    if held <= MOST_HELD_SHARE * ours + SPARE_REQUESTS:
        return None
    return Finding(
        code="other_traffic",
        severity=Severity.SUSPECT,
        message=f"/metrics counts more requests than the {ours:,} that this run had in flight at "
        "most, so the server has other clients or is several replicas. Its own figures are "
        "left out.",
        advice="Other clients slow the server. Measure a replica that takes no other traffic.",
    )


def _went_back(earlier: ServerSample, later: ServerSample) -> bool:
    return any(
        later.series.get(name, value) < value * (1 - ROUNDING)
        for name, value in earlier.series.items()
        if name.endswith(COUNTERS)
    )


def _most_sequences(records: Records) -> int:
    """Count the most sequences in flight. A server may go on with a request that we gave up."""
    sent, ok = records.requests[records.requests["sent_ns"] >= 0], records.ok
    each = max(int(sent[name].max(initial=1)) for name in ("choices", "inputs"))
    starts, ends = np.sort(sent["sent_ns"]), np.sort(ok["end_ns"])
    in_flight = np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right")
    return int(in_flight.max(initial=0)) * each
