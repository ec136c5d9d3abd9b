"""Static against continuous batching, with the gain split into scheduling and memory."""

from harness.results.run import Results
from reports.charts.chart import Chart
from reports.document import Block, Entry, Table, section
from reports.views.bench import charts, columns
from reports.views.bench.grid import Grid
from reports.views.bench.tables import estimate_entry, point_table, ratio_between
from studies.study import Study

GAINS = {
    "scheduling": ("continuous", "static"),
    "memory": ("paged", "continuous"),
    "both": ("paged", "static"),
}
EVIDENCE = (
    columns.BATCH,
    columns.KV_WASTED,
    columns.GPU_BUSY,
    columns.SM_ACTIVE,
    columns.DRAM_ACTIVE,
    columns.CEILING,
)


def view(results: Results, grid: Grid) -> list[Block]:
    rows: list[list[Entry]] = []
    for workload in grid.workloads:
        points = {point.engine: point for point in grid.on(workload)}
        speeds = [estimate_entry(points.get(engine), columns.OUTPUT) for engine in grid.engines]
        gains = [ratio_between(grid, points.get(a), points.get(b)) for a, b in GAINS.values()]
        rows.append([workload, *speeds, *gains])
    table = Table(
        [
            "output",
            *(f"{engine} tok/s" for engine in grid.engines),
            *(f"{gain} ×" for gain in GAINS),
        ],
        rows,
        caption=" ".join(f"{name.title()}: {a} ÷ {b}." for name, (a, b) in GAINS.items()),
    )
    panels = [charts.bars(grid, grid.points, column) for column in (columns.OUTPUT, columns.BATCH)]
    chart = Chart("speed", "Throughput, and the batch behind it", panels, names=grid.engines)
    return [
        *section("Scheduling and memory", [table, chart]),
        *section("How busy the device was", point_table(grid, EVIDENCE)),
    ]


STUDY = Study(
    name="static-batching",
    title="Static against continuous batching",
    question="Anyscale reported 23× the throughput from continuous batching. How much of such a "
    "gain is scheduling, how much is memory, and how busy was the GPU before?",
    method="One engine runs in three ways, with the same small KV pool. Static holds a batch "
    "until its longest member ends, and reserves a whole context for each request, whatever the "
    "cap. Continuous refills the batch at every step, and reserves as much. Paged also hands out "
    "memory a block at a time. All three share their kernels, so nothing else differs. Output "
    "lengths are exponential up to a cap, and all requests are sent at once: the last long "
    "answers run almost alone, which holds the ratios below those of an endless queue.",
    view=view,
)
