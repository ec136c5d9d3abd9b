"""Gives the engines of another command a small dose of probes, apart from its timed cells.

So few probes can find a fault, but rarely pass. `judge_answers` counts only what they find.
"""

from collections.abc import Sequence

from harness.plan.schema import PlannedEngine
from harness.run.runner import Runner
from harness.verify.dose import take_dose
from harness.verify.run import highest_loads, record_verification

SHARE = 0.1  # Of the time that the run has taken so far.
LEAST_S = 0.5  # In less, not one probe would be sent under load.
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
        with journal.aside(f"Probing {planned.engine.label}"):
            reasoning_s = REASONING_SHARE * each_s
            found = await take_dose(runner, planned, each_s, PROBES, reasoning_s=reasoning_s)
            record_verification(journal, found)
