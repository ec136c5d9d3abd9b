"""Lists a schedule's commands and cells for a dry run, which fetches and starts nothing."""

from harness.engines.engine import command_line
from harness.plan.schedule import Schedule
from harness.plan.steps import LoadStep
from harness.results.engines import EngineRecord
from harness.results.preview import Preview, StepPreview


def preview(schedule: Schedule) -> Preview:
    engines = tuple(
        EngineRecord(
            label=engine.label,
            kind=engine.kind,
            url=engine.url,
            command=command_line(engine, schedule.limits_of(engine)),
        )
        for engine in schedule.engines
    )
    notes = [f"{s.workload.name}: {note}" for s in schedule.steps for note in s.workload.notes]
    return Preview(
        model=schedule.plan.model,
        repeats=schedule.plan.repeats,
        engines=engines,
        steps=tuple(_step(schedule, step) for step in schedule.steps),
        notes=tuple(dict.fromkeys((*schedule.notes, *notes))),
    )


def _step(schedule: Schedule, step: LoadStep) -> StepPreview:
    counted = step.load.requests is not None
    return StepPreview(
        point=step.point,
        engines=tuple(engine.label for engine in schedule.engines if step.takes(engine)),
        requests=step.load.requests,
        duration_s=step.load.duration_s,
        input_tokens=step.workload.input_tokens if counted else None,
        output_tokens=step.workload.output_tokens if counted else None,
    )
