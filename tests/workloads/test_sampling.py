from collections import Counter

from workloads.request import Request
from workloads.sampling import sample
from workloads.sessions import sessions_of
from workloads.workload import Workload


def test_a_sample_has_its_share_of_the_long_prompts_at_a_traces_end():
    rows = [Request(input_tokens=2000 if at >= 900 else 32, output_tokens=1) for at in range(1000)]
    trace = Workload(name="sorted", requests=tuple(rows))
    for count in (300, 1300):
        lengths = Counter(each.input_tokens for each in sample(trace, count).requests)
        assert lengths.total() == count
        assert abs(lengths[2000] - count / 10) < 15
    assert sample(trace, 300, seed=1) == sample(trace, 300, seed=1) != sample(trace, 300, seed=2)


def test_sessions_are_drawn_whole_and_in_order():
    turns = [
        Request(input_tokens=1 + at % 3, output_tokens=1, after=at - 1 if at % 3 else None)
        for at in range(300)
    ]
    drawn = sample(Workload(name="chats", requests=tuple(turns)), 330).requests
    assert {tuple(drawn[at].input_tokens for at in each) for each in sessions_of(drawn)} == {
        (1, 2, 3)
    }
