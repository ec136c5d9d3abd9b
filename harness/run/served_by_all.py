"""Narrows a load to the requests that no engine refused, so that all can be compared on them."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from harness.load.encoder import Payloads
from harness.load.target import Target
from harness.plan.steps import LoadStep
from harness.results.findings import SERVED_BY_ALL
from harness.results.run import Cell
from workloads.fitting import from_zero, keep


def served_by_all(step: LoadStep, cells: Sequence[Cell]) -> LoadStep | None:
    """Return the step without its refused requests, or None if that leaves all of them or none.

    Its workload's note says what was left out.
    """
    workload = step.workload
    causes = {
        (cell.engine, failure.cause)
        for cell in cells
        if cell.workload == workload.name
        for failure in cell.failures
    }
    if not causes or not workload.has_bodies:
        return None
    target = Target(url="", model="", endpoint=step.endpoint, prompt_form="text")
    payloads = Payloads(target, workload, nonce="")
    refusals: set[str] = set()
    served = []
    for index, request in enumerate(workload.requests):
        features = payloads.protocol(request).features(payloads.fields(request, index))
        refused = {
            f"{engine} refuses {feature}"
            for feature, _ in features
            for engine, cause in causes
            if cause.endswith(f" for {feature}")
        }
        refusals |= refused
        if not refused:
            served.append((index, request))
    if not served or not refusals:
        return None
    name, total = workload.name + SERVED_BY_ALL, len(workload.requests)
    note = (
        f"The workload {name} leaves out {total - len(served):,} of {total:,} requests, "
        f"because {' and '.join(sorted(refusals))}."
    )
    requests = tuple(from_zero(keep(served)))
    return dataclasses.replace(
        step,
        workload=replace(workload, name=name, requests=requests, notes=(note,)),
        load=replace(step.load, requests=step.load.requests and len(requests)),
    )
