"""What paging saves: wasted KV memory, and blocks shared between samples and between beams."""

from harness.results.run import Results
from reports.charts.chart import Chart
from reports.document import Block, Entry, Table, section
from reports.numbers import MISSING
from reports.views.bench import charts, columns, throughput
from reports.views.bench.grid import Grid
from reports.views.bench.tables import estimate_entry, figure_entry, meanings, ratio_between
from studies.study import Study, only

PLAIN = "plain"


def view(results: Results, grid: Grid) -> list[Block]:
    plain = only(grid, lambda workload: workload == PLAIN)
    evidence = [columns.KV_WASTED, columns.BATCH, columns.PREEMPTIONS]
    panels = [charts.bars(plain, plain.points, c) for c in (columns.KV_WASTED, columns.OUTPUT)]
    chart = Chart("waste", "Memory wasted, and throughput", panels, names=grid.engines)
    return [
        *section("Memory wasted", [*throughput.stacked(plain, evidence), chart]),
        *section("Blocks shared", [_sharing(only(grid, lambda workload: workload != PLAIN))]),
    ]


def _sharing(grid: Grid) -> Table:
    rows: list[list[Entry]] = []
    for workload in grid.workloads:
        points = {point.engine: point for point in grid.on(workload)}
        contiguous, paged = points.get("contiguous"), points.get("paged")
        rows.append(
            [
                workload,
                figure_entry(paged, columns.BLOCKS_SAVED) if paged else MISSING,
                estimate_entry(contiguous, columns.OUTPUT),
                estimate_entry(paged, columns.OUTPUT),
                ratio_between(grid, paged, contiguous),
            ]
        )
    return Table(
        ["each request", "blocks saved", "contiguous tok/s", "paged tok/s", "paged ÷ contiguous"],
        rows,
        caption=f"{meanings([columns.BLOCKS_SAVED])} A beam search delivers only its best beam.",
    )


STUDY = Study(
    name="paging",
    title="Paging",
    question="How much KV memory does paging save, and how much speed does that buy? The "
    "PagedAttention paper found 60 to 80% wasted without it and under 4% with it, and 38 to 66% "
    "of blocks saved in beam search.",
    method="The engines have the same small KV pool. Whole-context reserves the longest context "
    "for each sequence. Contiguous reserves exactly the prompt and the answer, which no real "
    "server knows beforehand, and loses nothing to fragmentation: it is the best that an unpaged "
    "cache could do. It cannot share, so each sample and each forked beam computes its prefix "
    "again. An engine that copied the prefix would lose less, above all in beam search. Shares "
    "are means over steps. Random weights make beams branch unlike a trained model's.",
    view=view,
)
