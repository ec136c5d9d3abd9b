"""`predict`: any loads, answered from the calibrations in a stored run. Nothing is started."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from harness.plan.reading import LEVELS, make_plan
from harness.plan.schedule import step_maker
from harness.plan.schema import PlannedWorkload
from harness.plan.steps import LoadStep, LoadStepMaker
from harness.plan.tables import Table, tidy
from harness.results.folder import PLAN, load_results
from harness.results.sizing import CALIBRATION_VERSION, Calibration, Prediction
from harness.size.prediction import predict, refuse_embeddings
from harness.size.simulator.simulation import parse_routing
from tokendyno_errors import UsageError
from tokendyno_waits import waiting
from workloads.text import suggest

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
