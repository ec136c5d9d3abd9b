"""Works out from a cell's telemetry what limited its speed, and gives the evidence."""

import re

from msgspec import Struct
from msgspec.structs import replace

from harness.precision import Precision
from harness.results.engines import EngineRecord
from harness.results.findings import Diagnosis, Verdict
from harness.results.run import Cell, Results
from harness.results.telemetry import GpuUse, ProcessUse, Telemetry

UNCLEAR = "unclear"
SATURATED_THREAD = 0.8  # Of a core.
WORKING_PROCESS = 0.05
BUSY_GPU = 0.8
COUNTER_ERROR_S = 0.15  # The GPU's counters can misplace about one sample of a cell's busy time.
HELD_REQUESTS = 0.85  # An engine that holds less of what is in flight is waiting for the rest.
FULL = 0.9  # Of the KV pool, of the batch limit, or of the cores.
LEVEL_BATCH = 0.8  # Of its peak, where the limit is not known.
LONG_QUEUE = 0.1  # Of the batch, and at least one request.
NEAR_PEAK = 0.5  # Of the device's bandwidth or matrix rate.
NEAR_PEAK_TOGETHER = 0.65
LIGHT_LOAD = 4  # With fewer requests in flight, an open loop often leaves the engine none.
IDLE_SESSIONS = 0.1  # Of a cell with no request in flight: more explains an idle device.
# The limits that a setting lifts, and the words for each.
SETTING_LIMITS = {
    "batch_limit": "a limit on the batch",
    "kv_capacity": "KV memory",
    "front_end": "too few API processes",
    "host": "the host's CPU",
}
NEARLY_SATURATED = "Its front end has little to spare"
PROFILE = "`tokendyno profile` shows where the time goes."


class Advice(Struct, frozen=True, kw_only=True):
    """What to try at each limit. An adapter may put it in its engine's own flags."""

    # It may hold {processes}: how many front-end processes to try.
    front_end: str = "Spread the requests over more front-end processes or replicas."
    host: str = "`tokendyno profile` shows the gaps between kernels."
    kv_capacity: str = "Give the KV cache more memory, or send fewer or shorter requests."
    batch_limit: str = "Raise the server's limit on concurrent sequences."
    prefix_cache: str = "Switch on the server's prefix cache."
    long_prompts: str = "Switch on chunked prefill, or make its chunks smaller."
    rate_limit: str = "Ask whoever runs the server or its gateway for a higher limit."
    static_batches: str = "Switch on continuous batching."
    narrow_kv: str = ""  # The flags that quantise its KV cache.
    # For a limit, a pattern of the flags that make it worse. Those in use are named.
    harmful_flags: dict[str, str] = {}

    def for_engine(self, engine: EngineRecord) -> "Advice":
        """Add the steps that depend on the engine's settings, so that none is already taken."""
        texts = {"host": self.host, "kv_capacity": self.kv_capacity}
        if self.narrow_kv and engine.precision is None:
            texts["kv_capacity"] += f" If the cache is not quantised yet, try {self.narrow_kv}."
        elif self.narrow_kv and not _has_narrow_kv(engine):
            texts["kv_capacity"] += f" Or try {self.narrow_kv}."
        for bound, pattern in self.harmful_flags.items():
            if used := re.findall(pattern, " ".join(engine.command)):
                texts[bound] = f"Leave out {' and '.join(used)}."
        return replace(self, **texts)


def diagnose(
    cell: Cell, engine: EngineRecord | None, advice: Advice | None = None
) -> tuple[Diagnosis, ...]:
    """List what limited a cell, likeliest first. An invalid cell gets no diagnosis."""
    if cell.verdict == Verdict.INVALID:
        return ()
    engine = engine or EngineRecord(label=cell.engine, kind="")
    advice = (advice or Advice()).for_engine(engine)
    if (telemetry := cell.telemetry) is None:
        return tuple(filter(None, [_waves(cell, engine, advice)]))
    front_end = _front_end(cell, telemetry, advice)
    limits = [
        front_end,
        _kv_capacity(cell, telemetry, advice)
        or _batch_limit(cell, telemetry, engine, advice)
        or (_waves(cell, engine, advice) if telemetry.server.batch is None else None),
        None if front_end else _host(cell, telemetry, advice) or _device(cell, telemetry, engine),
    ]
    found = [limit for limit in limits if limit]
    if not found and cell.inputs_per_s is None:  # Embeddings have no ceiling to be judged by.
        found.append(_cpu(cell, telemetry) or _unclear(cell, telemetry))
    if not front_end and (process := _saturated_front_end(telemetry)):
        found.append(_front_end_next(process, telemetry, advice))
    return tuple(found)


def up_to_date(cell: Cell) -> tuple[Diagnosis, ...]:
    """Return a stored cell's diagnosis, applying the current rules again where it was unclear."""
    telemetry = cell.telemetry
    return tuple(
        _cpu(cell, telemetry) or _unclear(cell, telemetry)
        if telemetry and limit.bound == UNCLEAR
        else limit
        for limit in cell.diagnosis
    )


def with_current_advice(results: Results) -> Results:
    """Write the advice on a device's limits anew. Stored advice may suggest what was already on."""
    engines = {engine.label: engine for engine in results.environment.engines}

    def advised(cell: Cell, limit: Diagnosis) -> Diagnosis:
        engine = engines.get(cell.engine)
        if engine and limit.bound == "compute":
            return replace(limit, advice=_less_compute(engine))
        if engine and limit.bound == "memory_bandwidth":
            return replace(limit, advice=_fewer_bytes(cell, engine))
        return limit

    cells = (
        replace(cell, diagnosis=tuple(advised(cell, limit) for limit in cell.diagnosis))
        for cell in results.cells
    )
    return replace(results, cells=tuple(cells))


def bound_by_setting(cell: Cell) -> Diagnosis | None:
    """Return the limit on a cell that one of its engine's settings would lift, if there is one."""
    for limit in cell.diagnosis:
        # A slow host is a matter of settings only where the advice names a flag.
        fixed = limit.bound == "host" and "--" not in limit.advice
        spare = limit.message.startswith(NEARLY_SATURATED)
        if limit.bound in SETTING_LIMITS and not fixed and not spare:
            return limit
    return None


def _saturated_front_end(telemetry: Telemetry) -> ProcessUse | None:
    """Find an API process with a saturated thread.

    It must be separate from the model's process, where a thread spins while it waits for the GPU.
    """
    if not any(p.cpu_cores > WORKING_PROCESS and not p.front_end for p in telemetry.processes):
        return None
    front_ends = [process for process in telemetry.processes if process.front_end]
    busiest = max(front_ends, key=lambda process: process.busiest_thread_cores, default=None)
    return busiest if busiest and busiest.busiest_thread_cores >= SATURATED_THREAD else None


def _front_end(cell: Cell, telemetry: Telemetry, advice: Advice) -> Diagnosis | None:
    """Blame a saturated API thread if requests queue there or, with no such data, the GPU idles."""
    process = _saturated_front_end(telemetry)
    if process is None:
        return None
    busy, server = telemetry.gpu.utilisation, telemetry.server
    signs = []
    if busy is not None and busy < BUSY_GPU:
        signs.append(f"the GPU idled {1 - busy:.0%} of the time")
    if server.batch is not None and (in_flight := cell.achieved_concurrency):
        held = server.batch + (server.queue or 0.0)
        if held >= HELD_REQUESTS * in_flight:
            return None  # The model had nearly every request, so any idling was its own.
        signs.append(f"the engine held only {held:,.0f} of the {in_flight:,.0f} requests in flight")
    if not signs:
        return None
    return Diagnosis(
        bound="front_end",
        message=f"Bound by its front end: the API process's busiest thread used "
        f"{process.busiest_thread_cores:.0%} of a core while {' and '.join(signs)}.",
        advice=_front_end_advice(telemetry, advice),
    )


def _front_end_next(process: ProcessUse, telemetry: Telemetry, advice: Advice) -> Diagnosis:
    return Diagnosis(
        bound="front_end",
        message=f"{NEARLY_SATURATED}: the API process's busiest thread used "
        f"{process.busiest_thread_cores:.0%} of a core.",
        advice=_front_end_advice(telemetry, advice),
    )


def _front_end_advice(telemetry: Telemetry, advice: Advice) -> str:
    working = sum(p.front_end and p.cpu_cores > WORKING_PROCESS for p in telemetry.processes)
    return advice.front_end.replace("{processes}", str(max(4, 2 * working)))


def _kv_capacity(cell: Cell, telemetry: Telemetry, advice: Advice) -> Diagnosis | None:
    server = telemetry.server
    full = (server.peak_kv_usage or 0.0) >= FULL
    all_fitted = cell.concurrency is not None and server.peak_batch == cell.concurrency
    signs = []
    if server.preemptions:
        signs.append(f"its preemption count rose by {server.preemptions:,}")
    if full and _has_queue(telemetry) and not all_fitted:
        signs.append(_waited(telemetry))
    if not signs:
        return None
    if full:
        signs.insert(0, f"the pool reached {server.peak_kv_usage:.0%}")
    return Diagnosis(
        bound="kv_capacity",
        message=f"Bound by KV capacity: {' and '.join(signs)}.",
        advice=advice.kv_capacity,
    )


def _batch_limit(
    cell: Cell, telemetry: Telemetry, engine: EngineRecord, advice: Advice
) -> Diagnosis | None:
    """Blame the batch limit if requests queued while the batch was at that limit.

    A queue alone is not enough, since a burst of prompts leaves one too.
    """
    server = telemetry.server
    slots, in_flight = slots_of(engine), cell.achieved_concurrency
    if server.batch is None and slots and (in_flight or 0) * FULL > slots:
        return Diagnosis(  # It has no counters, but its settings say enough.
            bound="batch_limit",
            message=f"Bound by its own batch limit: it runs {slots:,} at once, and "
            f"{in_flight:,.1f} requests were in flight on average.",
            advice=advice.batch_limit,
        )
    if not _has_queue(telemetry) or server.batch is None:
        return None
    waited = _waited(telemetry)
    peak = max(server.peak_batch or 0.0, server.batch)
    if re.search(r"--batching[= ]static\b", " ".join(engine.command)):
        return Diagnosis(
            bound="batch_limit",
            message=f"Bound by static batching: {waited} for a whole batch to end, "
            f"while {server.batch:,.1f} ran.",
            advice="Use --batching continuous.",
        )
    if cell.concurrency and peak <= cell.concurrency <= (slots or peak):
        return None  # Every stream had a slot.
    if slots and peak >= FULL * slots:
        evidence = f"its batch reached the limit of {slots:,}"
    elif not slots and server.peak_batch and server.batch >= LEVEL_BATCH * peak:
        evidence = f"its batch stayed at {peak:,.0f} or just under"
    else:
        return None
    return Diagnosis(
        bound="batch_limit",
        message=f"Bound by its own batch limit: {evidence} while {waited}.",
        advice=advice.batch_limit,
    )


def _waves(cell: Cell, engine: EngineRecord, advice: Advice) -> Diagnosis | None:
    """Blame the batch limit if first tokens came in waves, or KV memory if slots stayed free."""
    if not (running := cell.running_limit):
        return None
    evidence = f"it ran {running:,} at once, and the others waited for one of those to end"
    if running < (slots := slots_of(engine) or 0):
        message = f"Bound by KV capacity, probably: it has {slots:,} slots, yet {evidence}."
        return Diagnosis(bound="kv_capacity", message=message, advice=advice.kv_capacity)
    message = f"Bound by its own batch limit: {evidence}."
    return Diagnosis(bound="batch_limit", message=message, advice=advice.batch_limit)


def slots_of(engine: EngineRecord) -> int | None:
    """Return the batch limit that the engine was given, or that the server told us."""
    slots = engine.settings.get("slots", "").replace(",", "")
    return int(slots) if slots.isdigit() else None


def _host(cell: Cell, telemetry: Telemetry, advice: Advice) -> Diagnosis | None:
    busy = telemetry.gpu.utilisation
    if busy is None or busy >= BUSY_GPU or _lightly_loaded(cell) or _too_short(cell, telemetry):
        return None
    message = f"Bound by the host between steps: the GPU idled {1 - busy:.0%} of the time"
    if batch := telemetry.server.batch:
        message += f" with a batch of {batch:,.0f} to work on"
    if telemetry.processes:
        thread = max(process.busiest_thread_cores for process in telemetry.processes)
        message += f", and the engine's busiest thread used {thread:.0%} of a core"
    return Diagnosis(bound="host", message=f"{message}.", advice=advice.host)


def _device(cell: Cell, telemetry: Telemetry, engine: EngineRecord) -> Diagnosis | None:
    """Blame memory bandwidth or compute if either, or the two together, are near the peak."""
    shares = _device_shares(cell, telemetry)
    if shares is None:
        return None
    memory, compute, evidence = shares
    if max(memory, compute) < NEAR_PEAK and memory + compute < NEAR_PEAK_TOGETHER:
        return None
    mostly = "Bound" if max(memory, compute) >= NEAR_PEAK else "Mostly bound"
    if memory >= compute:
        return Diagnosis(
            bound="memory_bandwidth",
            message=f"{mostly} by memory bandwidth: {evidence}.",
            advice=_fewer_bytes(cell, engine),
        )
    return Diagnosis(
        bound="compute",
        message=f"{mostly} by compute: {evidence}.",
        advice=_less_compute(engine),
    )


def _has_narrow_weights(engine: EngineRecord) -> bool:
    if engine.precision:
        return engine.precision.quantised
    told = engine.settings.get("dtype", "")
    return Precision.of(told).weight_bits is not None and Precision.of(told).quantised


def _has_narrow_kv(engine: EngineRecord) -> bool:
    return engine.precision is not None and engine.precision.quantised_kv


def _less_compute(engine: EngineRecord) -> str:
    steps = ["A wider batch will add little."]
    if engine.settings.get("prefix cache") == "off":
        steps.append("Prefix caching leaves less to do.")
    if not _has_narrow_weights(engine):
        unless = "" if engine.precision else ", if it does not use them yet"
        steps.append(f"Narrower matrix products, such as FP8, are faster{unless}.")
    return " ".join(steps if steps[1:] else [*steps, "It needs a faster device, or more of them."])


def _fewer_bytes(cell: Cell, engine: EngineRecord) -> str:
    cache = cell.ceiling.cache_read_share if cell.ceiling else None
    wide_weights, wide_kv = not _has_narrow_weights(engine), not _has_narrow_kv(engine)
    if cache is None:
        parts = [name for name, wide in (("weights", wide_weights), ("KV values", wide_kv)) if wide]
        narrower = f", and narrower {' or '.join(parts)} mean fewer bytes" if parts else ""
        return f"A wider batch shares each read of the weights{narrower}."
    if cache > 0.5:
        steps = "Narrower KV values or shorter contexts" if wide_kv else "Shorter contexts"
        return (
            f"The requests' caches are an estimated {cache:.0%} of those bytes, so a wider batch "
            f"will add little. {steps} mean fewer."
        )
    narrower = ", and narrower weights mean fewer" if wide_weights else ""
    return (
        f"The weights are an estimated {1 - cache:.0%} of those bytes. A wider batch shares each "
        f"read of them{narrower}."
    )


def _device_shares(cell: Cell, telemetry: Telemetry) -> tuple[float, float, str] | None:
    """Return the shares of bandwidth and compute in use, from GPU counters or the ceiling."""
    gpu = telemetry.gpu
    if gpu.dram_activity and gpu.tensor_activity is not None:
        evidence = (
            f"the GPU's memory ran at {gpu.dram_activity:.0%} of its peak, "
            f"and its tensor cores were active {gpu.tensor_activity:.0%} of the time"
        )
        return gpu.dram_activity, gpu.tensor_activity, evidence
    if cell.ceiling is None:
        return None
    memory, compute = cell.ceiling.bandwidth_utilisation, cell.ceiling.flop_utilisation
    evidence = (
        f"the work needs an estimated {memory:.0%} of the device's bandwidth "
        f"and {compute:.0%} of its matrix rate"
    )
    return memory, compute, evidence


def _cpu(cell: Cell, telemetry: Telemetry) -> Diagnosis | None:
    """Blame the CPU if there is no GPU and the cores were busy, even if only with spinning."""
    used, host = sum(process.cpu_cores for process in telemetry.processes), telemetry.host
    cores = min(host.cores, host.quota_cores or host.cores) if host else None
    if telemetry.gpu != GpuUse() or cores is None or used < FULL * cores:
        return None
    message = f"Bound by the CPU: it kept {used:.1f} of {cores:,g} cores busy"
    if cell.ceiling:
        message += f", at {cell.ceiling.share:.0%} of their estimated ceiling"
    return Diagnosis(bound="cpu", message=f"{message}.", advice=PROFILE)


def _unclear(cell: Cell, telemetry: Telemetry) -> Diagnosis:
    shares = _device_shares(cell, telemetry)
    advice = PROFILE
    if cell.sessions and _sessions_idled(cell):
        reason = f"its sessions were all thinking for {cell.sessions.idle_share:.0%} of the time"
        advice = "Run more sessions at once, or shorten their pauses with think_cap."
    elif _lightly_loaded(cell):
        reason = (
            f"with {cell.achieved_concurrency or 0:.1f} requests in flight on average, "
            "the arrivals set the pace"
        )
        advice = "Offer a higher rate, or find the highest with `tokendyno capacity`."
    elif _too_short(cell, telemetry):
        reason = (
            "the cell was too short for the GPU's counters to tell idle time from their own lag"
        )
        advice = "Send more requests, so that a cell lasts a few seconds."
    elif shares and telemetry.gpu.utilisation is not None:
        reason = f"kernels ran {telemetry.gpu.utilisation:.0%} of the time, yet {shares[2]}"
    elif shares:
        reason = shares[2]
    else:
        reason = "there are neither GPU counters nor a ceiling for this engine"
        advice = "Let tokendyno start the engine, on the machine that it runs on."
    return Diagnosis(bound=UNCLEAR, message=f"No limit was found: {reason}.", advice=advice)


def _has_queue(telemetry: Telemetry) -> bool:
    server = telemetry.server
    return (server.queue or 0.0) >= max(LONG_QUEUE * (server.batch or 0.0), 1.0)


def _waited(telemetry: Telemetry) -> str:
    count = round(telemetry.server.queue or 0.0)
    return f"{count:,} request{'' if count == 1 else 's'} waited on average"


def _sessions_idled(cell: Cell) -> bool:
    return cell.sessions is not None and cell.sessions.idle_share > IDLE_SESSIONS


def _lightly_loaded(cell: Cell) -> bool:
    if _sessions_idled(cell):
        return True
    return cell.concurrency is None and (cell.achieved_concurrency or 0.0) < LIGHT_LOAD


def _too_short(cell: Cell, telemetry: Telemetry) -> bool:
    """Return whether the GPU's apparent idle time is within the error of its counters."""
    busy = telemetry.gpu.utilisation
    if busy is None or busy >= BUSY_GPU or not cell.duration_s:
        return False
    return (1 - busy) * cell.duration_s <= COUNTER_ERROR_S
