"""Calibrates the simulator to one engine: measures each probe, and fits to the records."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from harness.load.records import read_records
from harness.plan.schema import PlannedEngine
from harness.plan.steps import LoadStep
from harness.progress import Progress
from harness.results.engines import EngineRecord
from harness.results.run import Cell
from harness.results.sizing import Calibration, Probed
from harness.run.runner import Runner
from harness.run.slo_trials import place_of
from harness.size.parameter_fit import fit
from harness.size.predict import compare
from harness.size.probes import Probe, Prober, Purpose, Reading, first_probe, most_held
from harness.size.tails import pooled, tails_in

RUNNING_SERVER_CONTEXT = 2048  # A running server needs no more memory for longer probes.


async def calibrate(runner: Runner, engine: PlannedEngine, budget_s: float) -> Calibration | None:
    """Calibrate an engine, or reuse the run's calibration. None means the first probe failed."""
    journal = runner.journal
    if stored := [each for each in journal.results.calibration if each.engine == engine.label]:
        return stored[0]
    taken = await _take_probes(runner, engine, budget_s)
    if not taken:
        return None
    readings, record = [reading for reading, _ in taken], journal.record_of(engine.label)
    journal.tell(Progress(stage=f"fitting the simulator to {engine.label}"))
    server = await asyncio.to_thread(fit, readings, _reported(record, "slots"))
    tails = pooled([tails_in(server, each.probe.workload, each.records) for each in readings])
    requests = [each for reading in readings for each in reading.probe.workload.requests]
    calibration = Calibration(
        engine=engine.label,
        conditions=record.conditions,
        server=replace(server, tails=tails),
        probed=Probed(
            input_tokens=max(request.input_tokens for request in requests),
            context_tokens=max(request.total_tokens for request in requests),
            streams=max(reading.probe.load.concurrency or 1 for reading in readings),
            kv_tokens=most_held(readings),
        ),
        probing_s=sum(reading.duration_s for reading in readings),
        held_out=tuple(
            compare(server, _step(runner, engine, reading.probe), cell)
            for reading, cell in taken
            if reading.probe.purpose is Purpose.HELD_OUT
        ),
    )
    journal.change(calibration=(*journal.results.calibration, calibration))
    return calibration


async def _take_probes(
    runner: Runner, engine: PlannedEngine, budget_s: float
) -> list[tuple[Reading, Cell]]:
    taken: list[tuple[Reading, Cell]] = []

    async def take(probe: Probe) -> Reading | None:
        step = _step(runner, engine, probe)
        cell = await runner.measure(place_of(runner, engine, step))
        if not cell.folder or not cell.requests_ok:
            return None
        taken.append((Reading(probe, read_records(runner.journal.folder / cell.folder)), cell))
        return taken[-1][0]

    if first := await take(first_probe()):
        record = runner.journal.record_of(engine.label)
        context = max(runner.schedule.limits.context, RUNNING_SERVER_CONTEXT if engine.url else 0)
        context = min(context, _reported(record, "context") or context)
        probes = Prober(first, context, _reported(record, "slots"), budget_s).probes()
        with suppress(StopIteration):
            probe = next(probes)
            # Count the cells' own times, so that a resumed run stops where the first would have.
            while sum(reading.duration_s for reading, _ in taken) < budget_s:
                probe = probes.send(await take(probe))
            runner.journal.note(f"The budget ran out before {engine.label} finished its probes.")
    return taken


def _step(runner: Runner, engine: PlannedEngine, probe: Probe) -> LoadStep:
    """Make a probe's load step, with the endpoint, body and sampling of the user's workload."""
    like = runner.schedule.steps_of(engine)[0]
    # A new batch size may need compiling. After the waves, no size is new.
    warm = (probe.purpose is Purpose.WAVE or probe == first_probe()) and like.planned.warmup != 0
    planned = replace(like.planned, slo=None, endpoint=like.endpoint, warmup=None if warm else 0)
    workload = replace(probe.workload, temperature=like.workload.temperature or 0.0)
    own = like.load
    load = replace(probe.load, timeout_s=own.timeout_s, workers=own.workers, ray=own.ray)
    return LoadStep(planned, workload, load)


def _reported(record: EngineRecord, setting: str) -> int | None:
    """Return a positive number that the server reports for a setting, or None."""
    text = record.settings.get(setting, "")
    return int(text) if text.isdecimal() and int(text) else None
