"""The view of `bench --dry-run`: the engines and cells that a run would have."""

import shlex

from harness.results.preview import Preview, StepPreview
from reports.document import (
    CELL_DEFINITION,
    Block,
    Code,
    Document,
    Heading,
    Note,
    Paragraph,
    Table,
    note_list,
)
from reports.numbers import counted, whole


def preview_document(preview: Preview) -> Document:
    blocks: list[Block] = [Heading("Engines")]
    for engine in preview.engines:
        if engine.url:
            blocks.append(Paragraph(f"{engine.label} is already running at {engine.url}"))
        else:
            blocks += [Paragraph(f"{engine.label}:"), Code(shlex.join(engine.command))]
    columns = ("workload and load", "requests", "tokens in", "tokens out", "engines")
    blocks += [
        Heading("Cells"),
        Table(
            columns,
            [_row(step, preview) for step in preview.steps],
            prose=[4],
            caption=CELL_DEFINITION,
        ),
        *note_list([Note(text) for text in preview.notes]),
    ]
    cells = sum(len(step.engines) for step in preview.steps) * preview.repeats
    facts = (preview.model, counted(preview.repeats, "repeat"), counted(cells, "cell"))
    return Document("Dry run", blocks, " · ".join(filter(None, facts)))


def _row(step: StepPreview, preview: Preview) -> list[str]:
    return [
        str(step.point),
        f"for {step.duration_s:g} s" if step.duration_s else whole(step.requests),
        whole(step.input_tokens),
        whole(step.output_tokens),
        "all" if len(step.engines) == len(preview.engines) else ", ".join(step.engines),
    ]
