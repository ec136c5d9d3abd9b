"""Works out the conditions that an engine was measured under, and how two sets differ."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import PurePath

from msgspec import Struct
from msgspec.structs import replace

from harness.metrics.slo import parse_slo
from harness.precision import FORMATS, format_name
from harness.results.engines import NONE, UNKNOWN, Conditions, EngineRecord, Hardware
from harness.results.run import Cell, Environment, Results
from tokendyno_errors import UsageError, suggest

KV_CACHE = "KV cache"
HUB_ID = re.compile(r"\w[\w.-]*/[^/]+")


class Aspect(StrEnum):
    MODEL = "model"
    PRECISION = "precision"
    HARDWARE = "hardware"
    SETTINGS = "settings"
    REQUESTS = "requests"
    SLO = "slo"


# A ratio between sides that differ in these says nothing of the engines.
OF_THE_SERVER = frozenset({Aspect.MODEL, Aspect.PRECISION, Aspect.HARDWARE})


class Difference(Struct, frozen=True):
    aspect: Aspect
    part: str  # Which of the aspect's facts: a setting's name, a load or a workload, or else "".
    before: str
    after: str

    @property
    def certain(self) -> bool:
        return UNKNOWN not in (self.before, self.after)

    @property
    def title(self) -> str:
        return "SLO" if self.aspect is Aspect.SLO else self.aspect

    @property
    def name(self) -> str:
        return f"{self.title} ({self.part})" if self.part else self.title

    def __str__(self) -> str:
        return f"{self.name}: {self.before}, against {self.after}"


def differences(before: Conditions, after: Conditions) -> list[Difference]:
    """List each fact that is not known to be the same on both sides.

    Settings, loads and workloads count only if both sides have them.
    """
    facts = [
        *_model_facts(before, after),
        Difference(Aspect.PRECISION, "", before.precision, after.precision),
        Difference(Aspect.PRECISION, KV_CACHE, before.kv_quantisation, after.kv_quantisation),
        Difference(Aspect.HARDWARE, "GPU", before.hardware.gpus, after.hardware.gpus),
        Difference(Aspect.HARDWARE, "CPU", before.hardware.cpu, after.hardware.cpu),
        *_in_both(Aspect.SETTINGS, before.settings, after.settings),
        *_in_both(Aspect.REQUESTS, before.requests, after.requests),
        *_in_both(Aspect.SLO, before.slo, after.slo),
    ]
    return [fact for fact in facts if fact.before != fact.after or not fact.certain]


def _in_both(
    aspect: Aspect, before: Mapping[str, str], after: Mapping[str, str]
) -> Iterator[Difference]:
    return (Difference(aspect, key, before[key], after[key]) for key in before if key in after)


def _model_facts(before: Conditions, after: Conditions) -> Iterator[Difference]:
    """Compare the two models. The server's own name for one counts for more than the user's."""
    if UNKNOWN in (before.served_as, after.served_as):
        if not _share_a_name((before.model, before.served_as), (after.model, after.served_as)):
            yield Difference(Aspect.MODEL, "", before.model, after.model)
        return
    if not _share_a_name(*((side.served_as, side.served_from) for side in (before, after))):
        yield Difference(Aspect.MODEL, "", before.served_as, after.served_as)
        return
    both_named = before.model != before.served_as and after.model != after.served_as
    if both_named and not _share_a_name([before.model], [after.model]):
        yield Difference(Aspect.MODEL, "", before.model, after.model)
    facts = (
        Difference(Aspect.MODEL, "loaded from", before.served_from, after.served_from),
        Difference(Aspect.MODEL, "revision", before.revision, after.revision),
    )
    yield from (fact for fact in facts if fact.certain)


def _share_a_name(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Return whether any two names match. Paths match by their last part, as CI jobs move them."""

    def alike(*names: str) -> bool:
        if all(map(HUB_ID.fullmatch, names)):
            return len({name.removesuffix(":latest") for name in names}) == 1
        return len({PurePath(name).name.removesuffix(":latest") for name in names}) == 1

    return any(alike(one, other) for one in ours for other in theirs if UNKNOWN not in (one, other))


def conditions_of(results: Results, label: str) -> Conditions:
    """Work out an engine's conditions from keys that the results of every release have."""
    environment = results.environment
    records = (record for record in environment.engines if record.label == label)
    record = next(records, EngineRecord(label=label, kind=UNKNOWN))
    attached = bool(record.url) and not record.command
    cells = [cell for cell in results.cells if cell.engine == label]
    precision, kv_quantisation = _precision(record)
    settings = {"kind": record.kind, "version": record.version or UNKNOWN} | record.settings
    settings |= {"body": record.body} if record.body else {}
    if record.speculates:
        settings["accepted length"] = f"{record.accept_length or 'not pinned'}"
    model = record.model or environment.model or UNKNOWN
    return Conditions(
        model=model,
        revision=record.revision or UNKNOWN,
        served_as=(record.served_as if attached else model) or UNKNOWN,
        served_from=(record.served_from if attached else None) or UNKNOWN,
        precision=precision,
        kv_quantisation=kv_quantisation,
        hardware=_reported_hardware(record.device) if attached else _host(record, environment),
        settings={name: value for name, value in settings.items() if name != "dtype"},
        requests={str(cell.point): cell.workload_hash or UNKNOWN for cell in cells},
        slo=_slos(results, cells),
    )


def ran_here(results: Results, label: str) -> bool:
    """Return whether an engine is known to have run on the machine that made the run."""
    here = Conditions(hardware=hardware_of(results.environment))
    found = differences(here, conditions_of(results, label))
    return all(each.aspect is not Aspect.HARDWARE for each in found)


def hardware_of(machine: Environment) -> Hardware:
    if not machine.cpu and not machine.gpus:
        return Hardware()
    counts = Counter(machine.gpus).items()
    gpus = [name if count == 1 else f"{count} × {name}" for name, count in counts]
    cpu = f"{machine.cpu_count} × {machine.cpu}" if machine.cpu_count else machine.cpu
    return Hardware(gpus=", ".join(gpus) or NONE, cpu=cpu or UNKNOWN)


def _host(record: EngineRecord, environment: Environment) -> Hardware:
    """Return the hardware of an engine that we started: its cluster node's, or this machine's."""
    host = record.node or (Hardware() if "node" in record.settings else hardware_of(environment))
    return replace(host, gpus=NONE) if record.device == "cpu" else host


def _reported_hardware(device: str | None) -> Hardware:
    """Return the hardware that a server reports. Even a loopback address may be a tunnel."""
    return Hardware(gpus=NONE if device == "cpu" else device or UNKNOWN)


def _precision(record: EngineRecord) -> tuple[str, str]:
    if precision := record.precision:
        return precision.weights, precision.kv if precision.quantised_kv else NONE
    told = format_name(record.settings.get("dtype", UNKNOWN))
    # Older runs have a library's name here, such as compressed-tensors, which is no format.
    return (told if told in FORMATS or not record.command else UNKNOWN), UNKNOWN


def _slos(results: Results, cells: list[Cell]) -> dict[str, str]:
    recorded = {each.name: _normalised_slo(each.slo) for each in results.workloads if each.slo}
    counted = {cell.workload for cell in cells if cell.goodput_per_s is not None}
    return {
        name: recorded.get(name) or (UNKNOWN if name in counted else NONE)
        for name in dict.fromkeys(cell.workload for cell in cells)
    }


def _normalised_slo(slo: str) -> str:
    """Normalise an SLO, so that the order and units of its limits do not matter."""
    return ",".join(sorted(map(str, parse_slo(slo).limits)))


def in_words(found: Sequence[Difference]) -> str:
    """Describe these differences and how to allow them, to end a sentence that refuses them."""
    aspects = ",".join(dict.fromkeys(each.aspect for each in found))
    return f"{'; '.join(map(str, found))}. If that is meant, give --allow-different {aspects}."


def unknown_aspects(found: Iterable[Difference]) -> list[str]:
    """List the aspects that may differ unseen, except settings and the KV cache's precision."""
    unknown = (each for each in found if not each.certain and each.part != KV_CACHE)
    return list(dict.fromkeys(each.title for each in unknown if each.aspect is not Aspect.SETTINGS))


def parse_aspects(texts: Iterable[str]) -> frozenset[Aspect]:
    """Read names of aspects, lists of them with commas, or "all"."""
    names = {name.strip().lower() for text in texts for name in str(text).split(",")}
    if unknown := sorted(names - {*Aspect, "all"}):
        hint = suggest(unknown[0], (*map(str, Aspect), "all"))
        raise UsageError(f"{unknown[0]!r} is not among a run's conditions. {hint}")
    return frozenset(Aspect if "all" in names else map(Aspect, names))
