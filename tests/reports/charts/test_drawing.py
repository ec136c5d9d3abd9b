from reports.charts.chart import Chart, Line, Lines, Spread, Spreads
from reports.charts.drawing import draw


def panel(*labels):
    return Spreads("ms", [Spread(label, label, 1, 2, 3, 4) for label in labels])


def test_rows_that_the_first_panel_names_are_not_named_again():
    lacking_one = draw(Chart("c", "", [panel("prefill", "decode"), panel("decode")]))
    with_another = draw(Chart("c", "", [panel("prefill", "decode"), panel("decode", "both")]))
    assert (lacking_one.count(">decode<"), with_another.count(">decode<")) == (1, 2)


def test_on_a_narrow_page_each_panel_names_its_rows():
    panels = [panel("prefill", "decode"), panel("decode")]
    assert draw(Chart("c", "", panels, narrow=True)).count(">decode<") == 2


def test_a_logarithmic_axis_says_so():
    far_apart = Spreads("ms", [Spread("a", "a", 1, 2, 3, 400)])
    assert ">ms, log scale<" in draw(Chart("c", "", [far_apart]))


def test_no_point_has_its_label_on_that_of_another():
    lines = [
        Line("a", [10, 50], [100, 20], labels=["a-near", "a-far"]),
        Line("b", [10.2, 30], [101, 60], labels=["b-near", "b-far"]),
    ]
    drawn = draw(Chart("c", "", [Lines("x", "y", lines)]))
    assert [">a-near<" in drawn, ">b-near<" in drawn, drawn.count("-far<")] == [True, False, 2]
