"""Predicts a load's figures from a calibration, with the reasons to doubt them."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from harness.plan.steps import CHOICE_FIELDS, LoadStep
from harness.plan.tables import Table, tidy
from harness.results.folder import PLAN, load_results
from harness.results.run import Cell, Results
from harness.results.sizing import (
    CALIBRATION_VERSION,
    BatchingModel,
    Calibration,
    Comparison,
    Prediction,
    Routing,
    ServerModel,
)
from harness.size.fleets import can_predict, capacity_per_s
from harness.size.measured import Measurement, held_to, measurements_of
from harness.size.options import parse_routing, prediction_steps
from harness.size.simulator.simulation import Simulation, figures_of, metrics_of, predicted_figures
from harness.size.tails import pooled
from tokendyno_errors import UsageError, suggest
from tokendyno_waits import waiting
from workloads.workload import Workload

MOST_REPLICAS = 10_000
MOST_REQUESTS = 5_000_000
MARGIN = 1.25  # Costs are trusted up to this many times the largest size that was probed.
NEAR_CAPACITY = 0.9
MIN_SENT_SHARE = 0.8  # A load that sends less of its rate than this gets a caveat.
# Changing one of these plan keys would change the server, and so need a new calibration.
FIXED = (
    "model",
    "revision",
    "dtype",
    "quant",
    "slots",
    "kv_cache_gb",
    "prefix_cache",
    "accept_length",
    "endpoint",
)


def predictions(run: Path, flags: Table, replicas: int, routing: str) -> list[Prediction]:
    """Predict from a stored run. `flags` override its plan, and `engines` picks by label."""
    if type(replicas) is not int or not 1 <= replicas <= MOST_REPLICAS:
        raise UsageError(
            f"The number of replicas must be from 1 to {MOST_REPLICAS:,}, not {replicas!r}."
        )
    if fixed := [key for key in tidy(flags) if key in FIXED]:
        raise UsageError(f"A prediction cannot change {fixed[0]}. Calibrate again with `size`.")
    router = parse_routing(routing)
    labels = flags.get("engines") or []
    results = load_results(run)
    calibrations = _calibrations(run, results, [labels] if isinstance(labels, str) else labels)
    steps = prediction_steps(
        (run if run.is_dir() else run.parent) / PLAN, flags | {"engines": None}
    )
    loads, done = list(product(calibrations, steps)), list[Prediction]()
    with waiting("simulating", lambda: f"load {len(done) + 1} of {len(loads)}"):
        for calibration, step in loads:
            measured = measurements_of(results, calibration.engine, step.workload.name)
            done.append(predict(calibration, step, replicas, router, measured))
    return done


def _calibrations(run: Path, results: Results, labels: list[str]) -> list[Calibration]:
    stored = {each.engine: _with_trials_tails(each, results) for each in results.calibration}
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


def _with_trials_tails(calibration: Calibration, results: Results) -> Calibration:
    seen = [each.tails for each in results.sizing if each.engine == calibration.engine]
    server = replace(calibration.server, tails=pooled([calibration.server.tails, *seen]))
    return replace(calibration, server=server)


def predict(
    calibration: Calibration,
    step: LoadStep,
    replicas: int = 1,
    routing: Routing = "round-robin",
    measured: Sequence[Measurement] = (),
) -> Prediction:
    """Simulate a load, and hold its figures to what was measured on the same workload."""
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
        held = (metrics.requests_per_s or 0) < MIN_SENT_SHARE * min(load.rate, capacity)
        if held and workload.conversations < len(workload.requests):
            doubts += ("Turns wait for each other, so the load stays below the requested rate.",)
    figures, changes = held_to(measured, predicted_figures(metrics, step.slo), load, replicas)
    return Prediction(
        **asdict(figures),
        engine=calibration.engine,
        workload=workload.name,
        concurrency=load.concurrency,
        rate=load.rate,
        replicas=replicas,
        routing=routing,
        caveats=(*doubts, *changes),
    )


def compare(server: ServerModel, step: LoadStep, cell: Cell) -> Comparison:
    """Simulate the requests and arrival times of a measured cell, and pair the figures."""
    predicted = metrics_of(Simulation(server, step.workload, step.load), step.slo)
    return Comparison(
        engine=cell.engine,
        workload=cell.workload,
        concurrency=cell.concurrency,
        rate=cell.rate,
        predicted=predicted_figures(predicted, step.slo),
        measured=figures_of(cell),
    )


def saturation(share: float) -> tuple[str, ...]:
    if share >= 1:
        return (
            f"The rate is {share:.0%} of the predicted capacity, so the queue grows for as long "
            "as the load lasts.",
        )
    near = f"The rate is {share:.0%} of the predicted capacity, where TTFT is hard to predict."
    return (near,) if share > NEAR_CAPACITY else ()


def caveats(calibration: Calibration, step: LoadStep, streams: float) -> tuple[str, ...]:
    """List reasons to doubt a prediction at `streams` requests in flight per replica."""
    beyond = list(_beyond_probes(calibration, step.workload, streams))
    outside = [f"This lies outside what was probed: {'; '.join(beyond)}."] if beyond else []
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
        yield "The cost of images is not simulated."
    if any(body.get(key) not in (None, 1) for key in CHOICE_FIELDS):
        yield "Each request is simulated with one choice."
    if step.slo and not can_predict(step.slo):
        yield "Stalls and the tail of ITL are not predicted, so only a measurement checks them."
    if step.load.cancel_share:
        yield "Cancelled requests are not simulated."
