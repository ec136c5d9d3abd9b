"""Servers whose every cost is known, and their probes, with no clock."""

from contextlib import suppress

from harness.results.sizing import BatchingModel, Calibration, Probed, SlotModel
from harness.size.probes import Prober, Reading, first_probe
from harness.size.simulator.simulation import Simulation, records_of
from workloads.request import Request
from workloads.workload import Workload

SIX_SLOTS = SlotModel(batch_limit=6, first_ms=50, span_ms=150)
GPU = BatchingModel(
    decode_ms=((1, 4.0), (16, 4.6), (64, 5.5)),
    context_token_ms=3e-5,
    prompt_token_ms=0.025,
    prompt_pair_ms=1e-6,
    latency_ms=2,
    batch_limit=64,
    token_budget=2048,
    caches_prefixes=True,
)


def workload(requests):
    """Of requests, or of their (input, output) lengths."""
    made = (
        each if isinstance(each, Request) else Request(input_tokens=each[0], output_tokens=each[1])
        for each in requests
    )
    return Workload(name="made up", requests=tuple(made))


def calibration(server):
    probed = Probed(input_tokens=4000, context_tokens=4096, streams=64, kv_tokens=200_000)
    return Calibration(engine="a", server=server, probed=probed, probing_s=60)


def readings(server, budget_s=180, context=2048):
    def read(probe):
        simulation = Simulation(server, probe.workload, probe.load)
        records = records_of(simulation, simulation.jobs)
        records.requests["asked_input_tokens"] = records.requests["input_tokens"]
        records.requests["cached_tokens"] = -1  # As from a server that does not tell.
        return Reading(probe, records)

    taken = [read(first_probe())]
    probes = Prober(taken[0], context, None, budget_s).probes()
    with suppress(StopIteration):
        taken.append(read(next(probes)))
        while True:
            taken.append(read(probes.send(taken[-1])))
    return taken
