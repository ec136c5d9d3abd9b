"""Keeps a run's requests the same when it is resumed, or gated against, by a later release.

The first release read some files differently. It sent only the text of a log's bodies, had no
sessions, and saw only the fields of a file's first record. Its requests are frozen in its folder.
"""

from pathlib import Path

from msgspec.structs import replace

from harness.plan.schedule import step_maker
from harness.plan.schema import Plan
from harness.results.folder import frozen_file, is_of_first_release, load_results
from tokendyno_errors import WorkloadError
from workloads.build import build
from workloads.frozen import thaw
from workloads.spec import WorkloadSpec


def with_recorded_requests(plan: Plan, folder: Path, stored: Plan) -> Plan:
    """Use the run's frozen requests where today's would differ. `stored` is that run's plan."""
    hashes = {record.name: record.hash for record in load_results(folder).workloads}
    first_release, copies = is_of_first_release(folder), {}
    for spec in (each.spec for each in stored.workloads if not each.spec.is_preset):
        copy = frozen_file(folder, hashes.get(spec.title, "")).resolve()
        is_in_use = Path(spec.name) == copy  # The run has been resumed before.
        if is_in_use or (first_release and copy.exists() and _differs(spec, stored, copy)):
            copies[spec.title] = copy
    workloads = (
        replace(each, spec=_from_copy(each.spec, copies[each.spec.title]))
        if each.spec.title in copies
        else each
        for each in plan.workloads
    )
    return replace(plan, workloads=tuple(workloads))


def _differs(spec: WorkloadSpec, plan: Plan, copy: Path) -> bool:
    sent, maker = thaw(copy), step_maker(plan)
    try:
        today = build(spec, len(sent.requests), maker.context, plan.seed, maker.tokenizer)
    except WorkloadError:
        return True
    return today.hash != sent.hash


def _from_copy(spec: WorkloadSpec, copy: Path) -> WorkloadSpec:
    return WorkloadSpec(
        name=str(copy), label=spec.title, context=spec.context, overflow=spec.overflow
    )
