"""Gives the engines of another command a small dose of probes, apart from its timed cells.

So few probes can find a fault, but rarely pass. `judge_answers` counts only what they find.
"""

from collections.abc import Sequence

from harness.plan.schema import PlannedEngine
from harness.results.run import Cell
from harness.run.runner import Runner
from harness.verify.decide import decide
from harness.verify.dose import no_evidence, take_dose
from harness.verify.run import highest_loads, record_verification

SHARE = 0.1  # Of the time that the run has taken so far.
LEAST_S = 0.5  # In less, not one probe would be sent under load.
# A dose gets about this many output tokens, one at a time, before its first probe under load ends.
LEAST_TOKENS = 190
MOST_S = 120.0
PROBES = 300
REASONING_SHARE = 0.25  # Of a dose. A model that reasons for longer would leave none for the load.


async def probe_briefly(runner: Runner, engines: Sequence[PlannedEngine], seconds: float) -> None:
    """Probe each of these that is loaded, under each workload's highest load, within `seconds`."""
    if not runner.schedule.plan.agreement:
        return
    journal = runner.journal
    faulty = {each.engine for each in journal.results.verification if each.faults}
    pending = [
        planned
        for planned in highest_loads(runner.schedule, engines)
        if runner.servers.has(planned.engine) and not planned.step.workload.embeds
        if not journal.record_of(planned.engine.label).accept_length
        if planned.engine.label not in faulty
    ]
    each_s = min(seconds / max(len(pending), 1), MOST_S)
    for planned in pending if each_s >= LEAST_S else ():
        if each_s < _least_dose_s(journal.results.cells, planned.engine.label):
            record_verification(journal, decide(no_evidence(runner, planned)))
            continue
        with journal.aside(f"Probing {planned.engine.label}"):
            reasoning_s = REASONING_SHARE * each_s
            found = await take_dose(runner, planned, each_s, PROBES, reasoning_s=reasoning_s)
            record_verification(journal, found)


def _least_dose_s(cells: Sequence[Cell], engine: str) -> float:
    """Estimate when the first probe under load would end, or 0 if no stream has run alone."""
    lone = [cell.tpot_ms.p50 for cell in cells if cell.engine == engine and cell.concurrency == 1]
    return LEAST_TOKENS * min(filter(None, lone), default=0) / 1000
