"""An engine's conditions, and how two sets differ. Nothing else decides what "the same" means."""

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
    """All that is not known to be alike, of the settings, loads and workloads that both have."""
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
    """A model has the user's name for it, and the server's own, which counts for more."""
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
    """The same folder of weights may lie at another path in another CI job."""

    def alike(*names: str) -> bool:
        if all(map(HUB_ID.fullmatch, names)):
            return len({name.removesuffix(":latest") for name in names}) == 1
        return len({PurePath(name).name.removesuffix(":latest") for name in names}) == 1

    return any(alike(one, other) for one in ours for other in theirs if UNKNOWN not in (one, other))


def conditions_of(results: Results, label: str) -> Conditions:
    """From what the results hold in any case, so that a run of any release has them."""
    environment = results.environment
    records = (record for record in environment.engines if record.label == label)
    record = next(records, EngineRecord(label=label, kind=UNKNOWN))
    attached = bool(record.url) and not record.command
    cells = [cell for cell in results.cells if cell.engine == label]
    precision, kv_quantisation = _precision(record)
    settings = {"kind": record.kind, "version": record.version or UNKNOWN} | record.settings
    settings |= {"body": record.body} if record.body else {}
    model = record.model or environment.model or UNKNOWN
    return Conditions(
        model=model,
        revision=record.revision or UNKNOWN,
        served_as=(record.served_as if attached else model) or UNKNOWN,
        served_from=(record.served_from if attached else None) or UNKNOWN,
        precision=precision,
        kv_quantisation=kv_quantisation,
        hardware=_told(record.device) if attached else _host(record, environment),
        settings={name: value for name, value in settings.items() if name != "dtype"},
        requests={str(cell.point): cell.workload_hash or UNKNOWN for cell in cells},
        slo=_slos(results, cells),
    )


def ran_here(results: Results, label: str) -> bool:
    """Whether an engine is known to have had the hardware of the machine that made the run."""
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
    """The environment of a run on a cluster is that of all its nodes together."""
    host = record.node or (Hardware() if "node" in record.settings else hardware_of(environment))
    return replace(host, gpus=NONE) if record.device == "cpu" else host


def _told(device: str | None) -> Hardware:
    """Even a loopback address may be a tunnel, so the client's machine says nothing of it."""
    return Hardware(gpus=NONE if device == "cpu" else device or UNKNOWN)


def _precision(record: EngineRecord) -> tuple[str, str]:
    if precision := record.precision:
        return precision.weights, precision.kv if precision.quantised_kv else NONE
    told = format_name(record.settings.get("dtype", UNKNOWN))
    # Older runs have a library's name here, such as compressed-tensors, which is no format.
    return (told if told in FORMATS or not record.command else UNKNOWN), UNKNOWN


def _slos(results: Results, cells: list[Cell]) -> dict[str, str]:
    recorded = {each.name: _spelt_out(each.slo) for each in results.workloads if each.slo}
    counted = {cell.workload for cell in cells if cell.goodput_per_s is not None}
    return {
        name: recorded.get(name) or (UNKNOWN if name in counted else NONE)
        for name in dict.fromkeys(cell.workload for cell in cells)
    }


def _spelt_out(slo: str) -> str:
    """The same limits read the same, in whatever order and units they were given."""
    return ",".join(sorted(map(str, parse_slo(slo).limits)))


def in_words(found: Sequence[Difference]) -> str:
    """The end of a sentence that refuses these differences, and how to allow them."""
    aspects = ",".join(dict.fromkeys(each.aspect for each in found))
    return f"{'; '.join(map(str, found))}. If that is meant, give --allow-different {aspects}."


def unknown_aspects(found: Iterable[Difference]) -> list[str]:
    """Those that may differ unseen. Few servers tell of their KV cache, or their version."""
    unknown = (each for each in found if not each.certain and each.part != KV_CACHE)
    return list(dict.fromkeys(each.title for each in unknown if each.aspect is not Aspect.SETTINGS))


def parse_aspects(texts: Iterable[str]) -> frozenset[Aspect]:
    """From names, lists of them with commas, or "all"."""
    names = {name.strip().lower() for text in texts for name in str(text).split(",")}
    if unknown := sorted(names - {*Aspect, "all"}):
        hint = suggest(unknown[0], (*map(str, Aspect), "all"))
        raise UsageError(f"{unknown[0]!r} is not among a run's conditions. {hint}")
    return frozenset(Aspect if "all" in names else map(Aspect, names))
