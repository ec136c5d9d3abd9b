"""How many experts a step touches as the batch grows, and what that costs."""

from dataclasses import replace

from harness.models.resolve import resolve
from harness.results.run import Results
from reports.charts.chart import Chart, Line
from reports.document import Block, section
from reports.views.bench import charts, columns
from reports.views.bench.columns import Column
from reports.views.bench.grid import Grid
from reports.views.bench.tables import point_table
from studies.study import Study


def view(results: Results, grid: Grid) -> list[Block]:
    architecture = resolve(results.environment.model or "", weights=False).architecture
    assert architecture is not None
    even = Column(
        "if routed evenly",
        lambda cell: architecture.experts_touched(cell.concurrency or 0),
        columns.EXPERTS.write,
    )
    figures = [
        columns.EXPERTS,
        even,
        columns.OUTPUT,
        columns.TPOT_P50,
        columns.CEILING,
        columns.DRAM_ACTIVE,
    ]
    levels = [point.level.value for point in grid.points]
    expected = Line(
        "estimate", levels, [point.mean(even.figure) for point in grid.points], estimate=True
    )
    ceiling = [replace(line, name="estimate") for line in charts.ceiling(grid.points)]
    panels = [
        charts.against_load(grid.points, columns.EXPERTS, [expected]),
        charts.against_load(grid.points, columns.OUTPUT, ceiling),
    ]
    caption = "Dashed: even routing on the left, and the device's ceiling on the right."
    chart = Chart("experts", "Experts touched, and throughput", panels, caption)
    return section("As the batch grows", [*point_table(grid, figures, "TPOT is in ms."), chart])


STUDY = Study(
    name="moe",
    title="A mixture of experts under load",
    question="A token uses few of a model's experts, but a batch uses many. How fast does the "
    "count grow, and what does it do to throughput?",
    method="Each stream sends one short prompt and samples its answer, so nearly every step "
    "decodes one token for each stream. The engine counts the distinct experts of each layer and "
    "step. The weights are random, and route tokens unlike trained ones: a trained router has "
    "favourites that depend on the text.",
    view=view,
)
