"""What each precision gains in speed and memory, and what it costs in fidelity."""

from harness.results.run import Results
from reports.document import Block, section
from reports.views.bench import columns, fidelity
from reports.views.bench.grid import Grid
from reports.views.bench.tables import point_table
from studies.study import Study


def view(results: Results, grid: Grid) -> list[Block]:
    speeds = point_table(grid, [columns.OUTPUT, columns.TTFT_P50, columns.TPOT_P50], "Times in ms.")
    return [
        *section("Speed, memory and fidelity", fidelity.blocks(results, grid)),
        *section("At each load", speeds),
    ]


STUDY = Study(
    name="quantisation",
    title="What does quantisation cost?",
    question="Fewer bits for the weights or the KV cache save memory, and may save time. How much, "
    "and how far does the model's output move?",
    method="Every variant is made from the same checkpoint, and is sent the same requests. Apart "
    "from those, each continues real text greedily in a full batch, and the most precise engine "
    "scores the very same tokens. Fidelity is closeness to that engine, not success at any task. "
    "A small model moves further than a large one at the same precision. A format is fast only "
    "where an engine has kernels for it on that hardware: on a CPU, the reference engine widens "
    "fp8 weights as it loads them, so only their fidelity differs.",
    view=view,
)
