"""Why llama.cpp falls behind vLLM as the batch grows."""

from harness.results.run import Results
from reports.document import Block, section
from reports.views.bench import bottlenecks, charts, columns, profiles, throughput
from reports.views.bench.grid import Grid
from studies.study import Study, only

CLOSE_UP = "close-up"
EVIDENCE = (columns.TOTAL, columns.BATCH, columns.GPU_BUSY, columns.SM_ACTIVE, columns.CORES)


def view(results: Results, grid: Grid) -> list[Block]:
    sweep = only(grid, lambda workload: workload != CLOSE_UP)
    close_up = only(grid, lambda workload: workload == CLOSE_UP)
    return [
        *section("As the batch grows", [*charts.throughput(sweep), *throughput.tables(sweep)]),
        *section("One load, close up", throughput.stacked(close_up, EVIDENCE)),
        *section("Where the time goes", profiles.blocks(results.profiles)),
        *section("What limits each engine", bottlenecks.blocks(close_up)),
    ]


STUDY = Study(
    name="batch-scaling",
    title="Batch scaling",
    question="Why does llama.cpp fall behind vLLM as the batch grows? In 2023, on an A100, "
    "llama.cpp gave 108 total tok/s at 1 stream and 490 at 60, against a reported 46 and 1,800 "
    "for vLLM. But it ran OpenLLaMA, with 32 KV heads, and vLLM ran Mistral, with 8.",
    method="Each stream sends two requests shaped like llama.cpp's own test: about 16 tokens in, "
    "and up to 100 out. One load is then run again and profiled. On a GPU, llamacpp has one KV "
    "cache for all its slots, which is its best setting here, and llamacpp-split has one for each "
    "slot. llamacpp-openllama runs OpenLLaMA's shapes, to show how much of the gap the model "
    "explains.",
    view=view,
)
