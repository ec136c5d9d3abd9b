"""Who waits under each scheduling policy."""

from harness.results.run import Cell, Results
from reports.charts.chart import Chart
from reports.document import Block, section
from reports.views.bench import charts, columns
from reports.views.bench.columns import Column
from reports.views.bench.grid import Grid
from reports.views.bench.tables import point_table
from studies.study import Study


def _wait(request_class: str, statistic: str) -> Column:
    def figure(cell: Cell) -> float | None:
        waits = (group.ttft_ms for group in cell.classes if group.name == request_class)
        return next((getattr(wait, statistic) for wait in waits), None)

    return Column(f"{request_class} TTFT {statistic}", figure)


def view(results: Results, grid: Grid) -> list[Block]:
    waits = [_wait(name, statistic) for name in ("tiny", "huge") for statistic in ("p50", "max")]
    figures = [*waits, columns.ITL_P99, columns.STALL, columns.OUTPUT]
    drawn = (_wait("tiny", "p50"), _wait("huge", "max"), columns.ITL_P99)
    panels = [charts.bars(grid, grid.points, column) for column in drawn]
    chart = Chart("waits", "Waiting, in ms", panels, names=grid.engines)
    return section("Who waits", [chart, *point_table(grid, figures, "Times in ms.")])


STUDY = Study(
    name="fairness",
    title="Tails and fairness",
    question="One tenant sends huge prompts among three others' tiny ones. Who starves under each "
    "policy, and what do aging and chunked prefill change?",
    method="Several requests are in flight for each of the engine's slots, so there is always a "
    "queue for the policy to order. One request in eight is huge, and has the lower priority. "
    "Aging applies to sjf (shortest job first) and priority; fcfs and fair, which evens out the "
    "tokens served to each tenant, need none. A request that starves waits until the others run "
    "out, so its wait grows with the length of the run.",
    view=view,
)
