"""Rules that check that the client sent the load that was asked for, and timed it correctly."""

from harness import thresholds
from harness.load.records import Records
from harness.metrics.timing import NS_PER_MS
from harness.results.findings import Finding, Severity
from harness.results.metrics import Metrics

FELL_BEHIND = ("send_lag", "low_concurrency")
MORE_CLIENT = "Give the client more cores: raise --workers, free the machine, or use --ray."


def worker_lost(records: Records, metrics: Metrics) -> Finding | None:
    workers = records.header.workers
    lost = [worker for worker in workers if worker.lost]
    if not lost:
        return None
    return Finding(
        code="worker_lost",
        severity=Severity.INVALID,
        message=f"{len(lost)} of {len(workers)} load workers were lost, so the server got only "
        f"part of its load. On {lost[0].host or 'one host'}: {lost[0].lost}.",
        advice="Check that host's memory, disk and network, and run the cell again.",
    )


def client_saturated(records: Records, metrics: Metrics) -> Finding | None:
    """Flag a load worker with no CPU to spare, since it may have limited the speed."""
    shares = [
        worker.cpu_s / worker.wall_s
        for worker in records.header.workers
        if worker.wall_s >= thresholds.MIN_CPU_WINDOW_S
    ]
    if max(shares, default=0) <= thresholds.MAX_WORKER_CPU:
        return None
    return Finding(
        code="client_saturated",
        severity=Severity.SUSPECT,
        message=f"A load worker used {max(shares):.0%} of a core, so it may have been the limit.",
        advice=MORE_CLIENT,
    )


def loop_lag(records: Records, metrics: Metrics) -> Finding | None:
    """Flag a worker that read its sockets late, which gives tokens late timestamps."""
    worst = max(records.header.workers, key=lambda worker: worker.loop_lag_ms, default=None)
    if worst is None or worst.loop_lag_ms <= _tolerable_lag_ms(metrics):
        return None
    return Finding(
        code="loop_lag",
        severity=Severity.SUSPECT,
        message=f"A load worker read its sockets {worst.loop_lag_ms:,.0f} ms late on average, and "
        f"{worst.max_loop_lag_ms:,.0f} ms at worst. The latencies include that.",
        advice=MORE_CLIENT,
    )


def send_lag(records: Records, metrics: Metrics) -> Finding | None:
    """Flag an open loop that fell behind its schedule, and so offered a lower rate."""
    sent = records.sent
    if records.header.load.concurrency or not len(sent):
        return None
    lag_ms = (sent["sent_ns"] - sent["due_ns"]) / NS_PER_MS
    if lag_ms.mean() <= _tolerable_lag_ms(metrics):
        return None
    planned_ms = (sent["due_ns"].max() - records.start_ns) / NS_PER_MS
    taken_ms = (sent["sent_ns"].max() - records.start_ns) / NS_PER_MS
    fell_behind = taken_ms - planned_ms > max(
        thresholds.INVALID_SHORTFALL * taken_ms, thresholds.MIN_STALL_MS
    )
    return Finding(
        code="send_lag",
        severity=Severity.INVALID if fell_behind else Severity.SUSPECT,
        message=f"Requests left the client {lag_ms.mean():,.0f} ms late on average and "
        f"{lag_ms.max():,.0f} ms at worst, over {taken_ms / 1e3:,.1f} s for a schedule of "
        f"{planned_ms / 1e3:,.1f} s. The latencies include that wait.",
        advice=MORE_CLIENT,
    )


def rate_not_offered(records: Records, metrics: Metrics) -> Finding | None:
    """Flag a rate that was not reached because turns had to wait for their sessions."""
    rate, sent = records.header.load.rate, records.sent
    if rate is None or metrics.sessions is None:
        return None
    offered = len(sent) / max((sent["due_ns"].max() - records.start_ns) / 1e9, 1e-9)
    if offered >= (1 - thresholds.INVALID_SHORTFALL) * rate:
        return None
    return Finding(
        code="rate_not_offered",
        severity=Severity.SUSPECT,
        message=f"Turns waited for earlier ones and for their think time, so the server was "
        f"offered {offered:,.3g} req/s and not {rate:g}.",
        advice="Give a number of sessions with --concurrency, or shorten pauses with think_cap.",
    )


def low_concurrency(records: Records, metrics: Metrics) -> Finding | None:
    """Flag a closed loop that kept too few requests in flight while it had some to send."""
    asked, sent = records.header.load.concurrency, records.sent
    if not asked or not len(sent) or metrics.requests_failed > metrics.requests_ok:
        return None
    if records.header.streams < asked:
        return Finding(
            code="low_concurrency",
            severity=Severity.SUSPECT,
            message=f"There was work for only {records.header.streams:,} of the {asked:,} streams.",
            advice=f"A session's turns take one stream. Add sessions={asked} to the workload."
            if metrics.sessions
            else "Send more requests.",
        )
    idle_ns = sent["sent_ns"] - sent["due_ns"]
    shortfall = idle_ns.sum() / (sent["end_ns"] - sent["due_ns"]).sum()
    slight = idle_ns.mean() / NS_PER_MS <= thresholds.LAG_FLOOR_MS
    if slight or shortfall <= thresholds.SUSPECT_SHORTFALL:
        return None
    grave = shortfall > thresholds.INVALID_SHORTFALL
    return Finding(
        code="low_concurrency",
        severity=Severity.INVALID if grave else Severity.SUSPECT,
        message=f"The client was slow to send, and kept {asked * (1 - shortfall):,.1f} of "
        f"{asked:,} requests in flight.",
        advice=MORE_CLIENT,
    )


def clock_uncertain(records: Records, metrics: Metrics) -> Finding | None:
    """Flag workers' clocks that differ enough to distort the cell's duration."""
    workers = records.header.workers
    worst_ms = max((worker.clock_uncertainty_ns for worker in workers), default=0) / NS_PER_MS
    duration_ms = (records.end_ns - records.start_ns) / NS_PER_MS
    if worst_ms <= thresholds.MAX_CLOCK_SHARE * duration_ms:
        return None
    return Finding(
        code="clock_uncertain",
        severity=Severity.SUSPECT,
        message=f"A worker's clock is known only to ±{worst_ms:,.1f} ms, in a cell of "
        f"{duration_ms:,.0f} ms.",
        advice="Run for longer, or run the harness closer to the cluster.",
    )


def _tolerable_lag_ms(metrics: Metrics) -> float:
    latency_ms = metrics.ttft_ms.mean or metrics.e2e_ms.mean or 0
    return max(thresholds.LAG_FLOOR_MS, thresholds.LAG_SHARE_OF_TTFT * latency_ms)
