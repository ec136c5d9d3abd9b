"""`predict`: any loads, answered from the calibrations in a stored run. Nothing is started."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from msgspec.structs import asdict

from harness.plan.reading import LEVELS, make_plan
from harness.plan.schedule import step_maker
from harness.plan.schema import PlannedWorkload
from harness.plan.steps import CHOICE_FIELDS, LoadStep, LoadStepMaker
from harness.plan.tables import Table, tidy
from harness.results.folder import PLAN, load_results
from harness.results.run import Cell
from harness.results.sizing import (
    CALIBRATION_VERSION,
    BatchingModel,
    Calibration,
    Comparison,
    Prediction,
    Routing,
    ServerModel,
)
from harness.size.demand import capacity_per_s
from harness.size.simulator.recording import figures_of, metrics_of
from harness.size.simulator.simulation import Simulation, parse_routing
from tokendyno_errors import UsageError, suggest
from tokendyno_waits import waiting
from workloads.workload import Workload

MOST_REPLICAS = 10_000
# Keys of a plan that would make it another server.
FIXED = ("model", "revision", "dtype", "quant", "slots", "kv_cache_gb", "prefix_cache", "endpoint")


def predictions(run: Path, flags: Table, replicas: int, routing: str) -> list[Prediction]:
    """`flags` are keys of a plan, laid over the run's own. Its `engines` pick by label."""
    if type(replicas) is not int or not 1 <= replicas <= MOST_REPLICAS:
        raise UsageError(f"The replicas can be from 1 to {MOST_REPLICAS:,}, not {replicas!r}.")
    if fixed := [key for key in tidy(flags) if key in FIXED]:
        raise UsageError(f"A prediction cannot change {fixed[0]}. Calibrate again with `size`.")
    router = parse_routing(routing)
    labels = flags.get("engines") or []
    calibrations = _calibrations(run, [labels] if isinstance(labels, str) else labels)
    steps = _steps((run if run.is_dir() else run.parent) / PLAN, flags | {"engines": None})
    refuse_embeddings(steps)
    loads, done = list(product(calibrations, steps)), list[Prediction]()
    with waiting("simulating", lambda: f"load {len(done) + 1} of {len(loads)}"):
        for calibration, step in loads:
            done.append(predict(calibration, step, replicas, router))
    return done


def _calibrations(run: Path, labels: list[str]) -> list[Calibration]:
    stored = {each.engine: each for each in load_results(run).calibration}
    if not stored:
        raise UsageError(f"{run} has no calibration. Give a run that `tokendyno size` wrote.")
    for label in labels:
        if label not in stored:
            raise UsageError(f"{run} has no calibration of {label!r}. {suggest(label, [*stored])}")
    if (version := max(each.version for each in stored.values())) > CALIBRATION_VERSION:
        raise UsageError(
            f"The calibration in {run} has version {version}, and this tokendyno reads up to "
            f"{CALIBRATION_VERSION}. Upgrade tokendyno."
        )
    return [stored[label] for label in dict.fromkeys(labels or stored)]


def _steps(file: Path, flags: Table) -> list[LoadStep]:
    if not file.exists():  # A results file by itself.
        plan = make_plan(None, flags)
        maker = LoadStepMaker(plan, context=None, tokenizer=None)
    else:
        plan = make_plan(file, _with_inherited(flags, make_plan(file).workloads))
        try:
            maker = step_maker(plan)
        except UsageError:  # The model need not be on this machine.
            maker = LoadStepMaker(plan, context=None, tokenizer=None)
    return [maker.make(each, load) for each in plan.workloads for load in each.levels()]


def _with_inherited(flags: Table, own: Sequence[PlannedWorkload]) -> Table:
    """Two lengths make a new workload, and a new workload is sent as the run's first was."""
    if not flags.get("workloads") and flags.get("input_len") and flags.get("output_len"):
        flags = flags | {"workloads": [{"name": "fixed"}]}
    labels = [each.spec.label or each.spec.name for each in own]
    if all(entry in labels for entry in flags.get("workloads") or ()):
        return flags
    inherited: Table = {"slo": own[0].slo}
    if not any(map(flags.get, LEVELS)):
        inherited |= {"rate": own[0].rate or None, "concurrency": own[0].concurrency or None}
    return inherited | flags


MOST_REQUESTS = 5_000_000
MARGIN = 1.25  # So far past the probes, a cost is still taken as known.
NEAR_CAPACITY = 0.9
HELD_DOWN = 0.8  # Of the rate.


def refuse_embeddings(steps: Iterable[LoadStep]) -> None:
    if any(step.workload.embeds for step in steps):
        raise UsageError("The model is of generation. For embeddings, use `tokendyno capacity`.")


def predict(
    calibration: Calibration, step: LoadStep, replicas: int = 1, routing: Routing = "round-robin"
) -> Prediction:
    workload, load = step.workload, step.load
    capacity = replicas * capacity_per_s(calibration, workload)
    rate = capacity if load.concurrency else load.rate or 0
    if (load.requests or rate * (load.duration_s or 0)) > MOST_REQUESTS:
        raise UsageError(
            f"A simulation takes at most {MOST_REQUESTS:,} requests. Shorten the load."
        )
    metrics = metrics_of(
        Simulation(calibration.server, workload, load, replicas, routing), step.slo
    )
    doubts = caveats(calibration, step, (metrics.achieved_concurrency or 0) / replicas)
    if load.rate:
        doubts += saturation(load.rate / capacity)
        held = (metrics.requests_per_s or 0) < HELD_DOWN * min(load.rate, capacity)
        if held and workload.conversations < len(workload.requests):
            doubts += ("Turns wait for each other, so fewer are sent than the rate asks.",)
    return Prediction(
        **asdict(figures_of(metrics)),
        engine=calibration.engine,
        workload=workload.name,
        concurrency=load.concurrency,
        rate=load.rate,
        replicas=replicas,
        routing=routing,
        caveats=doubts,
    )


def compare(server: ServerModel, step: LoadStep, cell: Cell) -> Comparison:
    """The simulator is given the very requests and times that the cell was."""
    predicted = metrics_of(Simulation(server, step.workload, step.load), step.slo)
    return Comparison(
        engine=cell.engine,
        workload=cell.workload,
        concurrency=cell.concurrency,
        rate=cell.rate,
        predicted=figures_of(predicted),
        measured=figures_of(cell),
    )


def saturation(share: float) -> tuple[str, ...]:
    if share >= 1:
        return (
            f"The rate is {share:.0%} of the predicted capacity, so the queue grows for as long "
            "as the load lasts.",
        )
    near = f"At {share:.0%} of the predicted capacity, a small error in it is a large one in TTFT."
    return (near,) if share > NEAR_CAPACITY else ()


def caveats(calibration: Calibration, step: LoadStep, streams: float) -> tuple[str, ...]:
    """`streams` is how many requests one replica has in flight, on average."""
    beyond = list(_beyond_probes(calibration, step.workload, streams))
    outside = [f"This lies outside what was probed: {'; '.join(beyond)}."] * bool(beyond)
    return (*calibration.misfit, *outside, *_not_modelled(step))


def _beyond_probes(calibration: Calibration, workload: Workload, streams: float) -> Iterator[str]:
    server, probed = calibration.server, calibration.probed
    inputs, outputs = np.array([(r.input_tokens, r.output_tokens) for r in workload.requests]).T
    if inputs.max() > MARGIN * probed.input_tokens:
        yield f"prompts of {inputs.max():,} tokens, against {probed.input_tokens:,}"
    elif workload.longest_context > MARGIN * probed.context_tokens:
        yield f"contexts of {workload.longest_context:,} tokens, against {probed.context_tokens:,}"
    batch = min(streams, server.batch_limit or streams)
    if batch > MARGIN * probed.streams:
        yield f"{batch:,.0f} requests at once, against {probed.streams:,}"
    held = batch * np.average(inputs + outputs / 2, weights=outputs.clip(min=1))
    if isinstance(server, BatchingModel) and not server.kv_tokens and held > probed.kv_tokens:
        yield f"{held:,.0f} tokens in the KV cache, which is known to hold {probed.kv_tokens:,}"


def _not_modelled(step: LoadStep) -> Iterator[str]:
    workload, body = step.workload, step.planned.body
    if not workload.ignore_eos:
        yield "Every answer is simulated at its full length, though the model may stop sooner."
    if any(each.images or (each.body and each.body.pictures) for each in workload.requests):
        yield "What pictures cost is not modelled."
    if any(body.get(key) not in (None, 1) for key in CHOICE_FIELDS):
        yield "Each request is simulated with one choice."
    if step.load.cancel_share:
        yield "No request hangs up in the simulation."
