import pytest

from reports.document import words_of
from reports.views.bench import speculation
from reports.views.bench.grid import grid_of
from tests.reports.samples import engine, repeats, results, spread

PLAIN = [100, 101, 99]
FASTER, SLOWER, SAME, NOISY = [200, 202, 198], [80, 81, 79], [101, 102, 100], [60, 200, 130]
ENGINES = (
    engine("static", command=("serve", "--port", "1", "--batching", "static")),
    engine("plain", command=("serve", "--port", "2")),
    engine("ngram", command=("serve", "--port", "3", "--speculative", "ngram"), speculates=True),
)


def run(*speeds, engines=ENGINES):
    cells = [
        cell
        for streams, own in zip((1, 8, 64), speeds, strict=False)
        for each in engines
        for cell in repeats(each.label, streams, own if each.speculates else PLAIN)
    ]
    return results(cells, engines)


def said(found):
    return [note.text for note in speculation.in_brief(found, grid_of(found))]


@pytest.mark.parametrize(
    ("speeds", "ending"),
    [
        ((FASTER, FASTER, FASTER), "It still pays at 64 streams, the heaviest load measured."),
        ((FASTER, SLOWER, FASTER), "It still pays at 64 streams, the heaviest load measured."),
        ((FASTER, SLOWER, SLOWER), "It pays at 1 stream, and stops paying by 8 streams."),
        ((FASTER, FASTER, SAME), "It pays at 8 streams, and stops paying by 64 streams."),
        ((FASTER, NOISY, SLOWER), "has stopped by 64 streams. The loads between are undecided."),
        ((FASTER, NOISY, NOISY), "undecided: the repeats at 8 and 64 streams do not tell."),
        ((SLOWER, SLOWER), "It does not pay even at 1 stream, the lightest load measured."),
        ((NOISY, SLOWER), "It does not pay at 8 streams. Lighter loads are undecided."),
        (([500],), "undecided: the repeats at 1 stream do not tell."),
    ],
)
def test_the_load_at_which_speculation_stops_paying(speeds, ending):
    (text,) = said(run(*speeds))
    assert text.endswith(ending)


def test_the_gain_is_over_the_most_alike_engine_and_other_differences_are_named():
    found = run(FASTER, SLOWER)
    assert "ngram ÷ plain, is 2.00× at 1 stream and 0.80× at 8 streams." in said(found)[0]
    _, table = speculation.blocks(found, grid_of(found))
    assert [words_of(row[2])[:4] for row in table.rows] == ["2.00", "0.80"]
    assert said(run(FASTER, engines=ENGINES[::2]))[0].endswith("also differ in --batching.")


def test_another_kind_of_engine_is_no_baseline():
    assert said(run(FASTER, engines=(engine("vllm", kind="vllm"), ENGINES[2]))) == []


def test_at_a_set_rate_the_gain_is_in_latency():
    cells = [
        cell
        for label, e2e_ms in (("plain", 300), ("ngram", 100))
        for cell in repeats(label, None, PLAIN, rate=4.0, e2e_ms=spread(e2e_ms))
    ]
    assert "3.00× at 4 req/s" in said(results(cells, ENGINES[1:]))[0]
