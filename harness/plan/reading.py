"""Reads a plan. Flags override the plan's file, and the file overrides the defaults."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.models.resolve import at_revision
from harness.plan import defaults
from harness.plan.engine_entries import labelled, locate, read_engines, with_settings
from harness.plan.quant_variants import with_variants
from harness.plan.schedule import step_maker
from harness.plan.schema import Loads, Plan, PlanError, PlannedEngine, PlannedWorkload
from harness.plan.tables import Table, body_of, build, check_keys, read_table, tidy
from harness.results.folder import PLAN, RESULTS, frozen_file, is_of_first_release, load_results
from tokendyno_errors import WorkloadError, suggest
from workloads.build import build as build_workload
from workloads.frozen import thaw
from workloads.spec import WorkloadSpec, parse_spec

LEVELS = ("concurrency", "rate", "replay")
SIZES = ("requests", "requests_per_stream", "duration")
SHAPES = ("input_len", "output_len", "window", "speedup", "context", "overflow", "batch_size")
FOR_WORKLOADS = (*Loads.__struct_fields__, *SHAPES)
FOR_ENGINES = ("headers", "api_key_env", "tokenizer")
EXTRA_REPEATS = 3  # For a plan that does not state its repeats.

PLAN_KEYS = (*Plan.__struct_fields__, *FOR_WORKLOADS, "revision")
WORKLOAD_KEYS = (*WorkloadSpec.__struct_fields__, *Loads.__struct_fields__, "engines")


def make_plan(
    file: Path | None = None,
    flags: Table | None = None,
    repeats: int = 3,
    spread: bool = True,
    like: Path | None = None,
) -> Plan:
    """Make a plan from a file, from flags with the keys of a plan's top level, or from both.

    `repeats` is the default number of repeats. With `spread`, each grid becomes an engine per
    setting. `like` is a run to resume or gate against, by default the run that holds `file`.
    """
    plan = _read_plan(file, flags or {}, repeats, spread)
    like = like or (file.parent if file and file.name == PLAN else None)
    reads_files = not all(each.spec.is_preset for each in plan.workloads)
    if reads_files and like and (like / PLAN).exists() and (like / RESULTS).exists():
        return _with_recorded_requests(plan, like, _read_plan(like / PLAN, {}, repeats, spread))
    return plan


def _read_plan(file: Path | None, flags: Table, repeats: int, spread: bool) -> Plan:
    table = read_table(file) if file else {}
    flags = {key: value for key, value in tidy(flags).items() if value is not None}
    name, folder = (str(file), file.parent.resolve()) if file else ("This run", Path())
    check_keys(table, PLAN_KEYS, name)
    check_keys(flags, PLAN_KEYS + FOR_ENGINES, "A plan")
    if isinstance(table.get("model"), str):
        table["model"] = locate(table["model"], folder)

    for_all, overrides = _workload_keys(table), _workload_keys(flags)
    tables = [
        (where, sized)
        for where, own in _workload_tables(table, flags, name, folder)
        for sized in _for_each_batch_size(_merged(_merged(for_all, own), overrides), where)
    ]
    listed = listed_engines(file, spread)
    embeddings = all("batch_size" in own for _, own in tables)
    engines = _choose_engines(listed, _entries(flags, "engines"), spread)
    quantised = bool((table | flags).get("quant"))
    engines = engines or defaults.default_engines(embeddings, static=not quantised)
    engines = [with_settings(engine, flags) for engine in engines]
    workloads = [_planned(own, where, engines, listed or engines) for where, own in tables]
    settings = {"model": defaults.default_model(engines), "repeats": repeats} | table | flags
    if "repeats" in flags and "extra_repeats" not in flags:
        settings["extra_repeats"] = 0
    elif "repeats" not in table:
        settings.setdefault("extra_repeats", EXTRA_REPEATS)
    if revision := settings.pop("revision", None):
        settings["model"] = at_revision(str(settings["model"] or ""), str(revision))
    if isinstance(table.get("tags"), dict) and isinstance(flags.get("tags"), dict):
        settings["tags"] = table["tags"] | flags["tags"]
    if not (taken := tuple(filter(None, workloads))):
        raise PlanError("None of the chosen engines takes any of the chosen workloads.")
    plan = build(Plan, settings, name, engines=tuple(engines), workloads=taken)
    if plan.production and "context" in flags:  # It can only raise the servers' context.
        longest = max(plan.production.context, *(each.spec.context or 0 for each in taken))
        plan = replace(plan, production=replace(plan.production, context=longest))
    return _with_reference(with_variants(plan))


def _with_reference(plan: Plan) -> Plan:
    """Check the reference engine's label. Naming a reference also turns fidelity on."""
    if not plan.reference or plan.fidelity is False:
        return replace(plan, reference=None)
    labels = [engine.label for engine in plan.engines]
    if plan.reference not in labels:
        hint = suggest(plan.reference, labels)
        raise PlanError(f"The reference {plan.reference!r} is none of the engines. {hint}")
    return replace(plan, fidelity=True)


def listed_engines(file: Path | None, spread: bool = True) -> list[PlannedEngine]:
    if file is None:
        return []
    folder = file.parent.resolve()
    return [
        engine
        for number, entry in enumerate(_entries(read_table(file), "engines"), 1)
        for engine in read_engines(entry, f"Engine {number} of {file}", folder, spread)
    ]


def _entries(table: Table, key: str) -> list[Any]:
    entries = table.get(key, [])
    return list(entries) if isinstance(entries, list | tuple) else [entries]


def _choose_engines(
    listed: list[PlannedEngine], asked: list[Any], spread: bool
) -> list[PlannedEngine]:
    """Choose the engines that the flags ask for, by spec or by label, or else the plan's."""
    chosen = [
        engine
        for entry in asked
        for engine in labelled(listed, entry) or read_engines(entry, "An engine", Path(), spread)
    ]
    return chosen or listed


def _workload_tables(
    table: Table, flags: Table, name: str, folder: Path
) -> list[tuple[str, Table]]:
    """List the chosen workloads' tables, each with the name that messages use for it."""
    listed = []
    for number, entry in enumerate(_entries(table, "workloads"), 1):
        where = f"Workload {number} of {name}"
        listed.append((where, _workload_table(entry, where, folder)))
    chosen = []
    for entry in _entries(flags, "workloads"):
        named = [pair for pair in listed if entry == pair[1].get("label", pair[1]["name"])]
        chosen += named or [(name, _workload_table(entry, "A workload", Path()))]
    return chosen or listed or [(name, {})]


def _workload_table(entry: Any, where: str, folder: Path) -> Table:
    if isinstance(entry, str | Path):
        entry = msgspec.to_builtins(parse_spec(str(entry)))
    if not isinstance(entry, dict):
        raise PlanError(f"{where} must be a table, or the name of a preset or a file.")
    table = tidy(entry)
    check_keys(table, WORKLOAD_KEYS, where)
    spec = build(WorkloadSpec, table | {"batch_size": None}, where)  # It may still be a list.
    return table | {"name": spec.relative_to(folder).name}


def _workload_keys(table: Table) -> Table:
    return {key: value for key, value in table.items() if key in FOR_WORKLOADS}


def _merged(under: Table, top: Table) -> Table:
    """Merge two tables of a workload's keys. A new load or size replaces any earlier one."""
    replaced = {key for rivals in (LEVELS, SIZES) if any(map(top.get, rivals)) for key in rivals}
    if top.get("rate") or top.get("replay"):
        replaced.add("requests_per_stream")
    merged = {key: value for key, value in under.items() if key not in replaced} | top
    below, above = body_of(under.get("body")), body_of(top.get("body"))
    if isinstance(below, dict) and isinstance(above, dict):
        merged["body"] = below | above
    return merged


def _for_each_batch_size(table: Table, where: str) -> list[Table]:
    """Make a table per batch size. A batch size and the embeddings endpoint imply each other."""
    endpoint = str(table.get("endpoint", "")).strip().lower()
    if "batch_size" not in table and endpoint != "embeddings":
        return [table]
    if endpoint not in ("", "embeddings"):
        raise PlanError(f"{where} has a batch size, which is only for the endpoint embeddings.")
    sizes = table.get("batch_size", 1)
    sizes = sizes if isinstance(sizes, list | tuple) and sizes else str(sizes).split(",")
    lengths = {} if "name" in table else {"name": "fixed"}
    embedding = table | lengths | {"endpoint": "embeddings"}
    return [embedding | {"batch_size": str(size).strip()} for size in sizes]


def _planned(
    table: Table, where: str, engines: list[PlannedEngine], listed: list[PlannedEngine]
) -> PlannedWorkload | None:
    """Build a workload with its defaults, or None if the flags left out all of its engines."""
    if not table.keys() & {"name", "input_len", "output_len"}:
        table = defaults.default_workload(engines) | table
        if not table.keys() & {*SIZES, "rate", "replay"}:
            table["requests_per_stream"] = defaults.default_requests_per_stream(engines)
    if all(table.get(key, False) is False for key in LEVELS):
        table = table | {"concurrency": defaults.default_concurrency(engines)}
    if any(table.get(key) in ([], ()) for key in LEVELS):
        raise PlanError(f"{where} has an empty list of loads.")
    spec = build(WorkloadSpec, table, where)
    workload = build(PlannedWorkload, table, where, spec=spec)
    for label in workload.engines:
        if not labelled(listed, label):
            hint = suggest(label, [engine.label for engine in listed])
            raise PlanError(f"{where} names an engine {label!r} that the plan lacks. {hint}")
    takers = [engine.label for label in workload.engines for engine in labelled(engines, label)]
    if not workload.engines:
        return workload
    # An engine that only the flags name is not one that the plan meant to leave out.
    known = {engine.label for engine in listed}
    takers += [engine.label for engine in engines if engine.label not in known]
    return replace(workload, engines=tuple(dict.fromkeys(takers))) if takers else None


def _with_recorded_requests(plan: Plan, folder: Path, stored: Plan) -> Plan:
    """Use the run's frozen requests where today's would differ. `stored` is that run's plan.

    The first release read some files differently. It sent only the text of a log's bodies, had no
    sessions, and saw only the fields of a file's first record.
    """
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
        today = build_workload(spec, len(sent.requests), maker.context, plan.seed, maker.tokenizer)
    except WorkloadError:
        return True
    return today.hash != sent.hash


def _from_copy(spec: WorkloadSpec, copy: Path) -> WorkloadSpec:
    return WorkloadSpec(
        name=str(copy), label=spec.title, context=spec.context, overflow=spec.overflow
    )
