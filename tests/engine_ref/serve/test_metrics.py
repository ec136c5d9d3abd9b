"""The metrics from which a watcher learns a server's load."""

from engine_ref.core.messages import Request
from engine_ref.core.params import SamplingParams
from tests.engine_ref.core.fake import FakeClock, fake_engine
from tests.engine_ref.serve.servers import EOS, TEXT

TIMES = ("request_queue_time", "time_to_first_token", "e2e_request_latency")


def test_each_finished_completion_is_counted_with_its_lengths_and_times(server):
    tokens = server.say(" a b c d", then=[EOS])
    server.model.step_s = 0.002
    server.ok(TEXT, prompt=[7] * 30, max_tokens=3, n=2)
    server.stream(TEXT, prompt=[7] * 5)
    server.ok(TEXT, prompt=[7] * 5, stop=" b")
    metrics = server.metrics()
    assert (metrics["request_success_total length"], metrics["request_success_total stop"]) == (
        2,
        2,
    )
    assert metrics["request_prompt_tokens_sum"] == 70
    bounds = ("2.0", "5.0", "20.0", "50.0", "+Inf")
    assert [metrics[f"request_prompt_tokens_bucket {each}"] for each in bounds] == [0, 2, 2, 4, 4]
    assert metrics["request_generation_tokens_sum"] == 3 + 3 + len(tokens) + 2
    assert [metrics[f"{name}_seconds_count"] for name in TIMES] == [4, 4, 4]
    queue, ttft, e2e = (metrics[f"{name}_seconds_sum"] for name in TIMES)
    assert 0 < queue < ttft <= e2e
    assert abs(ttft + metrics["inter_token_latency_seconds_sum"] - e2e) < 1e-6
    assert metrics["request_time_per_output_token_seconds_count"] == 4
    assert 0 < metrics["request_time_per_output_token_seconds_sum"] < e2e - ttft
    assert metrics["request_unfinished_total"] == 0  # A stop string is a proper end.
    assert not any(name.startswith("spec_decode") for name in metrics)


def test_queue_time_runs_until_a_request_first_joins_the_batch():
    clock = FakeClock()
    engine, _ = fake_engine(rows=1, depth=1, clock=clock)
    for index in range(2):
        engine.add(Request(index, [1, 2], SamplingParams(max_tokens=3, ignore_eos=True)))
    waits = []
    while engine.busy:
        clock.now += 1
        waits += [output.queued_s for output in engine.step()]
    assert waits == [1, None, None, 4, None, None]
