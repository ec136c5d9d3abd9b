import math

from hypothesis import given
from hypothesis import strategies as st

from harness.capacity.decide import MAX_PROBES, MAX_RATE, bracket, next_rate
from harness.results.run import Probe


def search(capacity, start, lowest=0.01):
    probes = []
    while rate := next_rate(probes, start, lowest):
        probes.append(Probe(rate=rate, passed=rate <= capacity, reason=""))
    return probes


@given(capacity=st.floats(0.1, 1000), start=st.floats(0.1, 1000))
def test_the_search_brackets_the_capacity_within_five_percent(capacity, start):
    passed, failed = bracket(search(capacity, start))
    assert passed <= capacity < failed <= passed * 1.05


def test_the_search_ends_for_a_server_that_always_passes_or_always_fails():
    assert bracket(search(math.inf, start=100)) == (MAX_RATE, None)
    assert bracket(search(0, start=8, lowest=1)) == (None, 1)
    assert len(search(0, start=8, lowest=0)) == MAX_PROBES
