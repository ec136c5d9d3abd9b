"""What each optimisation of the reference engine is worth."""

from harness.results.run import Results
from reports.charts.chart import Chart
from reports.document import Block, section
from reports.views.bench import charts, columns, throughput
from reports.views.bench.grid import Grid
from studies.study import Study, only

EVIDENCE = (columns.TTFT_P50, columns.TPOT_P50, columns.ITL_P99)


def view(results: Results, grid: Grid) -> list[Block]:
    blocks: list[Block] = []
    for workload in grid.workloads:
        part = only(grid, workload.__eq__)
        panel = charts.bars(part, part.points, columns.OUTPUT)
        chart = Chart(workload, f"Throughput: {workload}", [panel], names=grid.engines)
        blocks += section(workload.capitalize(), [chart, *throughput.stacked(part, EVIDENCE)])
    return blocks


STUDY = Study(
    name="optimisations",
    title="What each optimisation is worth",
    question="The reference engine has a switch for each of its optimisations. What does turning "
    "each one off cost?",
    method="Each engine has one switch off, and takes the loads on which that switch can matter. "
    "The exception is fp8, which is off by default and is switched on. The batched load samples "
    "with top-k and top-p. "
    "A ratio of 0.5 means that the optimisation doubles throughput. The gains overlap, so they "
    "do not multiply: graphs, for one, hide most of the launches that fusion would save. Times "
    "are in ms.",
    view=view,
)
