"""What the mock's own log shows to have arrived, and what is measured without a stream."""

from harness.load.encoder import Payloads
from harness.load.spec import Load
from harness.load.target import Target
from tests.workloads.logs import COMPLETION, EMBEDDING, IMAGE, PLAIN, SCHEMA, TOOLS, write_log
from tests.workloads.samples import load

LOG = [IMAGE, TOOLS, PLAIN, COMPLETION, EMBEDDING]
STREAMED = {"model": "mock", "stream": True, "stream_options": {"include_usage": True}}
ONE_BY_ONE = Load(concurrency=1)


def arrived(loadgen, workload, load=ONE_BY_ONE, **target):
    cell = loadgen.run(load, workload, target=target, log_bodies=True)
    assert cell.metrics.requests_failed == 0
    return [served.body for served in cell.log], cell


def test_bodies_arrive_field_for_field_at_their_own_routes(loadgen, tmp_path):
    bodies, cell = arrived(loadgen, load(write_log(tmp_path, LOG)))
    assert bodies == [
        IMAGE | STREAMED | {"ignore_eos": True},
        TOOLS | STREAMED,
        PLAIN | STREAMED | {"ignore_eos": True},
        COMPLETION | STREAMED,
        EMBEDDING | {"model": "mock"},
    ]
    routes = [served.route for served in cell.log]
    assert routes == ["/v1/chat/completions"] * 3 + ["/v1/completions", "/v1/embeddings"]
    assert cell.metrics.input_tokens == sum(served.input_tokens for served in cell.log)
    assert cell.metrics.inputs_per_s is None and "short_output" not in cell.findings


def test_a_log_overrides_an_engines_defaults_and_the_user_overrides_the_log(loadgen, tmp_path):
    workload = load(write_log(tmp_path, [IMAGE, SCHEMA]), output_cap=3, temperature=0)
    target = {"defaults": {"top_p": 1}, "body": {"ignore_eos": None}, "cache_salt": True}
    bodies, _ = arrived(loadgen, workload, **target)
    ours = STREAMED | {"temperature": 0, "cache_salt": "nonce"}
    assert bodies == [
        IMAGE | ours | {"max_tokens": 3},
        SCHEMA | ours | {"max_completion_tokens": 3, "top_p": 1},
    ]


def test_a_salt_in_the_prompt_keeps_cells_apart_and_prefixes_shared(tmp_path):
    workload = load(write_log(tmp_path, [TOOLS, TOOLS]))
    target = Target(url="http://127.0.0.1", model="m", cache_salt=True, salt_in_prompt=True)
    first, second, later = (
        Payloads(target, workload, nonce).fields(workload.requests[index], index)
        for nonce, index in (("a", 0), ("a", 1), ("b", 0))
    )
    assert first == second and "cache_salt" not in first
    assert first["tools"] != later["tools"] and first["messages"][0] != later["messages"][0]
    assert first["messages"][0]["content"].endswith(TOOLS["messages"][0]["content"])


def test_verbatim_bodies_get_nothing_added_even_when_they_come_round_again(loadgen, tmp_path):
    workload = load(write_log(tmp_path, LOG), bodies="verbatim")
    target = {"defaults": {"top_k": 0}, "cache_salt": True, "pinned_slots": 1}
    bodies, cell = arrived(loadgen, workload, Load(concurrency=1, requests=10), **target)
    assert bodies == LOG * 2
    metrics = cell.metrics
    assert metrics.output_tokens == sum(served.output_tokens for served in cell.log)
    assert (metrics.e2e_ms.count, metrics.ttft_ms.count, metrics.tpot_ms.count) == (10, 0, 0)
    assert metrics.steady_output_tokens_per_s is None
    assert not {"buffered_stream", "cold_start", "short_output"} & set(cell.findings)


def test_a_plain_body_that_stops_short_still_spoils_a_log_with_tools(loadgen, tmp_path):
    cell = loadgen.run(ONE_BY_ONE, load(write_log(tmp_path, [PLAIN, TOOLS])), fault="short-output")
    assert "1 of 1 replies were short" in cell.findings["short_output"].message


def test_embeddings_have_inputs_tokens_and_latency_and_nothing_of_output(loadgen):
    workload = load("fixed", 4, input_len=10, batch_size=3)
    _, cell = arrived(loadgen, workload, endpoint="embeddings", prompt_form="text")
    metrics = cell.metrics
    assert metrics.inputs_per_s == 12 / metrics.duration_s
    assert metrics.input_tokens_per_s == 120 / metrics.duration_s
    assert metrics.e2e_ms.p50 >= 5 and metrics.ttft_ms.count == metrics.itl_ms.count == 0
    assert (
        metrics.output_tokens is metrics.output_tokens_per_s is metrics.total_tokens_per_s is None
    )


def test_too_few_vectors_are_a_failure(loadgen):
    workload, target = load("fixed", 2, batch_size=4), {"endpoint": "embeddings"}
    (failure,) = loadgen.run(None, workload, target=target, fault="short-output").metrics.failures
    assert (failure.cause, failure.sample) == ("malformed reply", "2 vectors for 4 inputs.")
