"""The report's table, chart and sentences on precision."""

from harness.precision import Precision
from harness.results.engines import Fidelity
from harness.results.metrics import Estimate
from reports.charts.drawing import draw
from reports.document import charts_in
from reports.render import markdown
from reports.views.report import run_document
from tests.reports.samples import engine, repeats, results

ENGINES = {  # Kind, weights and their bytes, speed, KL and the share of the same token.
    "ref": ("ref", None, 400e6, 50, 0.0, 1.0),
    "cpp": ("llamacpp", None, 400e6, 100, 2e-6, 0.9996),
    "cpp Q8_0": ("llamacpp", "Q8_0", 200e6, 160, 0.002, 0.98),
    "cpp Q4_K_M": ("llamacpp", "Q4_K_M", 100e6, 140, 0.079, 0.87),
    "plain": ("openai", None, None, 70, None, 0.9),
}


def document(model="org/model"):
    cells, records, found = [], [], []
    for label, (kind, weights, size, speed, kl, same) in ENGINES.items():
        cells += repeats(label, 8, [speed * 0.99, speed, speed * 1.01])
        precision = size and Precision.of("float32", weights)
        records.append(
            engine(
                label, kind=kind, model=model, precision=precision, weight_bytes=size, settings={}
            )
        )
        found.append(
            Fidelity(
                engine=label,
                reference="ref",
                kl=None if kl is None else Estimate(kl, kl * 0.9, kl * 1.1),
                top1_share=Estimate(same, same, same),
                tokens=640,
                regret=Estimate(0.05, 0.04, 0.06),
            )
        )
    return run_document(results(cells, records, fidelity=tuple(found)))


def text_of(document):
    return markdown.render(document).replace("\\", "").replace("\u2007", "").replace("\xa0", "")


def test_a_variant_is_set_against_its_own_engine_for_speed_and_the_reference_for_fidelity():
    text = text_of(document())
    assert (
        "cpp Q8_0 is 1.60× as fast as cpp at 8 streams, takes 50% of the memory for its weights, "
        "and picks the same token as ref 98% of the time (KL 0.0020)."
    ) in text
    assert "cpp picks the same token as ref 99.9% of the time (KL under 0.0001)." in text
    assert "plain is 1.40× as fast as ref at 8 streams, and picks the same token as ref 90%" in text
    (row,) = [line for line in text.splitlines() if "0.079 (0.071–0.087)" in line]
    assert all(part in row for part in ("cpp Q4_K_M", "140 ±", "1.40", "100 MB", "87%"))
    assert "ref (noise floor)" in text and "broken kernel" not in text


def test_the_frontier_is_what_nothing_beats_on_both_counts():
    (chart,) = [chart for chart in charts_in(document().blocks) if chart.name == "fidelity"]
    frontier = {dot.name: dot.on_frontier for dot in chart.panels[0].dots}
    assert frontier == {"ref": False, "cpp": True, "cpp Q8_0": True, "cpp Q4_K_M": False}
    assert ">frontier<" in draw(chart)


def test_random_weights_are_said_to_show_only_a_broken_kernel():
    assert "can reveal a broken kernel, but not" in text_of(document("synthetic:tiny"))
