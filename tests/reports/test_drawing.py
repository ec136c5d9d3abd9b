from reports.chart import Chart, Spread, Spreads
from reports.drawing import draw


def panel(*labels):
    return Spreads("ms", [Spread(label, label, 1, 2, 3, 4) for label in labels])


def test_rows_that_the_first_panel_names_are_not_named_again():
    lacking_one = draw(Chart("c", "", [panel("prefill", "decode"), panel("decode")]))
    with_another = draw(Chart("c", "", [panel("prefill", "decode"), panel("decode", "both")]))
    assert (lacking_one.count(">decode<"), with_another.count(">decode<")) == (1, 2)
