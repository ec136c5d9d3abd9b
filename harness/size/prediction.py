"""Predicted figures for a load, with the reasons to doubt them."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import asdict

from harness.plan.steps import CHOICE_FIELDS, LoadStep
from harness.results.run import Cell
from harness.results.sizing import (
    BatchingModel,
    Calibration,
    Comparison,
    Prediction,
    Routing,
    ServerModel,
)
from harness.size.demand import capacity_per_s
from harness.size.simulator.recording import figures_of, metrics_of
from harness.size.simulator.simulation import Simulation
from tokendyno_errors import UsageError
from workloads.workload import Workload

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
