import pytest

from harness.results.telemetry import Ceiling
from harness.verdict.stored_ceilings import with_sound_ceilings
from tests.reports.samples import repeats, results

# As stored by the first release.
GUESS = (
    "The engine does not say how many experts a step read, so the ceiling takes the fewest "
    "possible, 8 a layer, and is far too high for a wide batch."
)


@pytest.mark.parametrize(
    ("streams", "tokens_per_step", "stored", "kept"),
    [
        (16, None, {}, True),
        (16, 2.5, {}, False),
        (16, 2.5, {"tokens_per_step": 2.5}, True),
        (16, None, {"note": GUESS}, False),
        (1, None, {"note": GUESS}, True),
    ],
)
def test_a_stored_ceiling_is_shown_only_if_it_describes_the_work(
    streams, tokens_per_step, stored, kept
):
    shares = {"share": 0.5, "bandwidth_utilisation": 0.5, "flop_utilisation": 0.1}
    ceiling = Ceiling(output_tokens_per_s=800, **shares, **stored)
    cells = repeats("a", streams, [400], ceiling=ceiling, tokens_per_step=tokens_per_step)
    assert with_sound_ceilings(results(cells)).cells[0].ceiling == (ceiling if kept else None)
