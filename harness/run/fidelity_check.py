"""Measures a run's fidelity.

Each engine continues real text while it is loaded, and the reference scores that afterwards, so the
engines never need to be loaded together.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from harness.answers.acceptance import may_be_quantised
from harness.answers.fidelity import (
    Continuation,
    Pair,
    differ,
    fidelity,
    precision_of,
    precision_rank,
    until_they_part,
)
from harness.engines.adapter import Adapter
from harness.engines.continuations import continue_text, score
from harness.engines.logprobs import Scoring
from harness.engines.registry import adapters
from harness.plan.schedule import Schedule
from harness.plan.schema import PlannedEngine
from harness.progress import Progress
from harness.results.engines import EngineRecord, Fidelity
from harness.results.folder import engine_files, write_atomically
from harness.results.run import Command
from harness.run.journal import Journal
from harness.run.server import Server
from tokendyno_errors import UsageError

SUFFIX = ".continuations.json"
SAME_ENDING_TOKENS = 4

Loader = Callable[[PlannedEngine], Awaitable[Server]]


class EngineContinuations(Struct, frozen=True):
    """What one engine wrote after each prompt. The run folder keeps it."""

    engine: str
    continuations: Annotated[tuple[Continuation, ...], Meta(min_length=1)]

    @property
    def has_logprobs(self) -> bool:
        return any(step.logprobs for each in self.continuations for step in each.predictions)

    def shares_vocabulary(self, other: "EngineContinuations") -> bool:
        """Compare how the first prompt's tokens end, since only one side may add a BOS token."""
        ours, theirs = (side.continuations[0].prompt for side in (self, other))
        return ours[-SAME_ENDING_TOKENS:] == theirs[-SAME_ENDING_TOKENS:]

    def against(self, reference: "EngineContinuations") -> Fidelity | None:
        """Compute fidelity from fewer tokens, for when the reference cannot score."""
        prompts = list(map(until_they_part, reference.continuations, self.continuations))
        return self.with_unusable(fidelity(self.engine, reference.engine, prompts), reference)

    def with_unusable(
        self, found: Fidelity | None, reference: "EngineContinuations"
    ) -> Fidelity | None:
        """Add the share of prompts that the averages lack, though the reference answered them."""

        def usable(each: Continuation) -> bool:
            return any(step.logprobs or not (found and found.kl) for step in each.predictions)

        pairs = list(zip(self.continuations, reference.continuations, strict=False))
        lacking = sum(usable(theirs) and not usable(ours) for ours, theirs in pairs)
        return found and replace(found, unusable_share=lacking / len(pairs))


def stored_continuations(folder: Path) -> dict[str, EngineContinuations]:
    """Read each engine's continuations, by label. A published run has none."""
    return {
        written.engine: written for written in engine_files(folder, SUFFIX, EngineContinuations)
    }


class FidelityCheck:
    def __init__(self, schedule: Schedule, journal: Journal) -> None:
        self._schedule = schedule
        self._journal = journal
        self._asked = {found.engine for found in journal.results.fidelity}
        self._judged = False

    async def record(self, servers: Iterable[Server]) -> None:
        """Have each engine continue the text, one at a time, unless it has done so already."""
        for server in servers if self._wanted() else ():
            await self._record(server)

    async def _record(self, server: Server) -> None:
        label = server.spec.label
        if label in self._asked or server.down or not server.targets:
            return
        if server.up.record.accept_length:
            return  # Its output is not the model's.
        self._journal.tell(Progress(stage=f"{label} · continuing real text, for fidelity"))
        path = self._journal.engine_file(label, SUFFIX)
        path.unlink(missing_ok=True)
        with self._journal.aside("Measuring fidelity"):
            written = EngineContinuations(label, await continue_text(server.up))
            write_atomically(path, msgspec.json.encode(written))
        self._asked.add(label)

    async def compare(self, engine: PlannedEngine, reference: PlannedEngine, load: Loader) -> None:
        """Measure one engine's fidelity now, even if the plan does not ask for it."""
        for each in (engine, reference):
            await self._record(await load(each))
        stored = stored_continuations(self._journal.folder)
        if (ours := stored.get(engine.label)) and (theirs := stored.get(reference.label)):
            able = _scoring(self._journal.record_of(reference.label), theirs)
            scored = await self._scored(await load(reference), [ours]) if able else {}
            self._add(ours, theirs, scored.get(ours.engine, []))

    async def judge(self, load: Loader | None) -> None:
        """Compute each engine's fidelity. `load` starts an engine, and is None on a cluster."""
        if self._judged or not self._wanted():
            return
        self._judged = True
        journal, engines = self._journal, {each.label: each for each in self._schedule.engines}
        failed = {
            record.label for record in self._records() if record.error or record.accept_length
        }
        done = {*self._asked, *failed, *stored_continuations(journal.folder)}
        for label, engine in engines.items():
            if load and label not in done:  # A resumed run may have begun without fidelity.
                await load(engine)
        stored = stored_continuations(journal.folder)
        written = {label: stored[label] for label in engines if label in stored}
        with journal.aside("Measuring fidelity"):
            if record := self._choose(written):
                reference = written[record.label]
                pending = self._pending(written, reference)
                scored = {}
                if load and pending and _scoring(record, reference):
                    scored = await self._scored(await load(engines[record.label]), pending)
                for ours in pending:
                    self._add(ours, reference, scored.get(ours.engine, []))

    def forgo(self) -> None:
        if not self._judged and self._wanted():
            self._journal.note("The budget ended before fidelity had been measured.")
        self._judged = True

    def _wanted(self) -> bool:
        """Return whether to measure fidelity.

        Two reasons show only once the engines are up: a running server's precision, and answers
        that differ by more than the agreement check can judge.
        """
        if self._schedule.measures_fidelity or self._schedule.plan.fidelity is False:
            return self._schedule.measures_fidelity
        records = self._records()
        record_of = self._journal.record_of
        parted = any(
            may_be_quantised(record_of(check.engine), record_of(check.reference))
            for check in self._journal.results.agreement
            if not check.agrees and check.excusable and check.same_model
            if check.logprob_gap is not None
        )
        attached = any(engine.url for engine in self._schedule.engines)
        if self._journal.results.made_by is Command.TUNE:  # Its trials measure what they need.
            return False
        return parted or (attached and differ(map(precision_of, records)))

    def _records(self) -> tuple[EngineRecord, ...]:
        return self._journal.results.environment.engines

    def _choose(self, written: Mapping[str, EngineContinuations]) -> EngineRecord | None:
        """Pick the plan's reference, or else the most precise engine that can score."""
        records = [record for record in self._records() if record.label in written]
        if (named := self._schedule.plan.reference) is not None:
            if named not in written:
                raise UsageError(
                    f"Fidelity was not measured: its reference, {named}, gave no text."
                )
            return next(record for record in records if record.label == named)

        def merit(record: EngineRecord) -> tuple[object, ...]:
            scoring = _scoring(record, written[record.label])
            return bool(scoring) and not record.error, precision_rank(record), scoring

        return max(records, key=merit, default=None)

    def _pending(
        self, written: Mapping[str, EngineContinuations], reference: EngineContinuations
    ) -> list[EngineContinuations]:
        """List the engines that can be scored against this reference and have not been yet."""
        journal, label = self._journal, reference.engine
        journal.change(fidelity=tuple(f for f in journal.results.fidelity if f.reference == label))
        done = {found.engine for found in journal.results.fidelity}
        pending = []
        for ours in written.values():
            if not ours.shares_vocabulary(reference):
                journal.note(f"{ours.engine} has no fidelity: its tokenizer is not {label}'s.")
            elif ours.engine not in done:
                pending.append(ours)
        return pending

    async def _scored(
        self, reference: Server, pending: Sequence[EngineContinuations]
    ) -> dict[str, list[list[Pair]]]:
        if not reference.down:
            self._journal.tell(Progress(stage=f"{reference.spec.label} · scoring, for fidelity"))
            with self._journal.aside("Scoring for fidelity"):
                return await score(reference.up, {w.engine: w.continuations for w in pending})
        return {}

    def _add(
        self, ours: EngineContinuations, reference: EngineContinuations, scored: list[list[Pair]]
    ) -> None:
        figure = ours.with_unusable(fidelity(ours.engine, reference.engine, scored), reference)
        if figure is None and ours is not reference:
            figure = ours.against(reference)
            self._journal.note(_unscored(ours.engine, reference.engine, figure))
        if figure:
            self._journal.change(fidelity=(*self._journal.results.fidelity, figure))


def _scoring(record: EngineRecord, written: EngineContinuations) -> Scoring:
    predictor = adapters().get(record.kind, Adapter).predictor
    return predictor.scoring if written.has_logprobs else Scoring.NONE


def _unscored(label: str, reference: str, figure: Fidelity | None) -> str:
    if figure is None:
        return (
            f"{label} has no fidelity: too few of its answers can be compared with {reference}'s."
        )
    return (
        f"{reference} could not score {label}'s tokens, so that fidelity counts only the "
        f"{figure.tokens} tokens up to where their answers part."
    )
