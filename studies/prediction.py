"""How well a few minutes of calibration predict loads that were not part of it."""

from collections.abc import Sequence

from harness.metrics.catalog import THROUGHPUT, find_metric
from harness.results.run import Results
from harness.results.sizing import Comparison
from reports.charts.chart import Chart, Line, Lines
from reports.document import Block, section
from reports.views import size
from reports.views.bench import columns
from reports.views.bench.grid import Grid
from reports.views.bench.tables import point_table
from reports.views.predict import side_by_side
from studies.study import Study

PLOTTED = (THROUGHPUT, "tpot.p50", "ttft.p50")


def view(results: Results, grid: Grid) -> list[Block]:
    checks = results.prediction_checks
    measured = point_table(
        grid, [columns.OUTPUT, columns.TTFT_P50, columns.TPOT_P50], "Times in ms."
    )
    panels = [_panel(checks, name) for name in PLOTTED]
    chart = Chart("errors", "Predicted against measured", panels, "Each dot is one load.")
    return [
        *section("The errors", [*size.answer(results), *([chart] if checks else [])]),
        *section("Every load", side_by_side(checks) or measured),
        *section("The calibrations", size.models(results.calibration)),
    ]


def _panel(checks: Sequence[Comparison], name: str) -> Lines:
    figure, label = find_metric(name).read, columns.metric(name).heading_with_unit
    dots = [
        Line(each.engine, [measured], [figure(each.predicted)], joined=False)
        for each in checks
        if (measured := figure(each.measured))
    ]
    ends = [0.0, max((dot.x[0] for dot in dots), default=1.0)]
    exact = Line("no error", ends, ends, estimate=True)
    return Lines(f"measured {label}", f"predicted {label}", [*dots, exact])


STUDY = Study(
    name="prediction",
    title="How well do minutes of calibration predict?",
    question="A few short loads over HTTP calibrate a simulator of an engine. How far off is the "
    "simulator on loads that were not used to calibrate it?",
    method="Each engine is calibrated as for sizing. Then it runs four workloads: short, long, "
    "mixed, and with shared prefixes. Each runs at a fixed concurrency, and at a request rate "
    "below the predicted capacity. The simulator is given the same requests and arrival "
    "times. Every load is shown. Each is measured once, so an error includes that cell's noise.",
    view=view,
    command=("size", "--check"),
)
