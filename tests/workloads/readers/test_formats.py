import json
import tracemalloc

import pytest

from tests.workloads.samples import FILES, arrivals, lengths, load, save, summary_of
from tokendyno_errors import WorkloadError
from workloads import json_stream
from workloads.request import Message


def said(workload):
    return " ".join(workload.notes)


@pytest.mark.parametrize(
    ("name", "totals", "duration_s", "reuse"),
    [
        ("AzureLLMInferenceTrace_conv.csv", (19_366, 22_361_870, 4_088_665), 3501.722, 0),
        ("azure_2024_five_rows.csv", (5, 5_084, 151), 0.247, 0),
        ("mooncake_conversation_7000.jsonl", (7_000, 88_024_021, 2_429_281), 2166.0, 0.3534),
    ],
)
def test_public_traces_have_their_known_totals(shared, name, totals, duration_s, reuse):
    summary = summary_of(shared / "data/requests" / name)
    assert (summary.requests, summary.input_tokens, summary.output_tokens) == totals
    assert (round(summary.duration_s, 3), round(summary.reuse_share, 4)) == (duration_s, reuse)


def test_the_public_sharegpt_file_has_500_conversations(shared):
    path = shared / "data/requests/sharegpt_format.json"
    assert summary_of(path).requests == load(path, turns="all").conversations == 500


@pytest.mark.parametrize(
    ("name", "description"),
    [
        ("azure.csv", "Azure"),
        ("burstgpt.csv", "BurstGPT"),
        ("mooncake.jsonl", "Mooncake"),
        ("bailian.jsonl", "Qwen-Bailian"),
        ("sharegpt.json", "ShareGPT"),
        ("batch.jsonl", "OpenAI batch"),
        ("custom.jsonl", "Prompts"),
        ("prompts.txt", "Prompts"),
        ("mix.toml", "Support chat"),
        ("frozen-1.jsonl", "Qwen-Bailian"),
    ],
)
def test_a_format_is_recognised_by_content_alone(tmp_path, name, description):
    nameless = load(save(tmp_path, (FILES / name).read_bytes(), "download"))
    assert nameless.description.startswith(description)
    assert nameless.hash == load(name).hash


def test_azure():
    workload = load("azure.csv")
    assert lengths(workload) == [(300, 40), (1250, 100), (80, 7), (4000, 353)]
    assert (arrivals(workload), workload.notes) == ([0, 1.5, 3.75, 10], ())


def test_burstgpt_leaves_out_failed_requests_and_says_so():
    workload = load("burstgpt.csv")
    assert lengths(workload) == [(400, 20), (2300, 280), (50, 1200)]
    assert arrivals(workload) == [0, 54.75, 1200]
    assert workload.requests[1].request_class == "API log"
    assert "no tokens in or out: 1." in said(workload)


def test_mooncake_is_in_milliseconds_and_blocks_of_512():
    workload = load("mooncake.jsonl")
    assert arrivals(workload) == [0, 1.5, 3, 4.5]
    assert workload.reusable_tokens == 512 + 1024 + 700


def test_bailian_is_in_seconds_and_blocks_of_16_and_links_turns_in_any_order(tmp_path):
    backwards = "".join(reversed((FILES / "bailian.jsonl").read_text().splitlines(True)))
    for workload in (load("bailian.jsonl"), load(save(tmp_path, backwards, "trace.jsonl"))):
        assert arrivals(workload) == [0, 0.5, 8]
        assert [request.after for request in workload.requests] == [None, None, 0]
        assert workload.reusable_tokens == 32  # Block 11 after another first block is no prefix.


def test_hash_ids_of_another_block_size_are_not_misread(tmp_path):
    record = {"timestamp": 0, "input_length": 100, "output_length": 1, "hash_ids": ["a", "b"]}
    path = save(tmp_path, json.dumps(record), "trace.jsonl")
    with pytest.raises(WorkloadError, match=r"line 1: 2 hash ids do not suit.*block_size"):
        load(path)
    assert load(path, block_size=64).requests[0].block_tokens == (64, 36)


def test_sharegpt_sends_first_turns_unless_told_otherwise(smollm2):
    first, every = load("sharegpt.json"), load("sharegpt.json", tokenizer=smollm2, turns="all")
    assert len(first.requests) == 2
    assert "(turns=all sends them): 1." in said(first)
    assert "no answered question: 1." in said(first)
    assert "estimates" in said(first) and "estimates" not in said(every)
    later = every.requests[1]
    assert [message.role for message in later.messages] == ["system", "user", "assistant", "user"]
    assert (later.after, later.output_tokens) == (0, 5)
    assert every.reusable_tokens == pytest.approx(every.requests[0].input_tokens, abs=2)


def test_the_text_of_an_openai_batch():
    workload = load("batch.jsonl", bodies="text")
    assert [request.output_tokens for request in workload.requests] == [30, 12, 256]
    assert workload.requests[1].messages == (Message("user", "What is this?"),)
    assert workload.requests[2].text == "Once upon a time"
    for note in ("not being text: 1.", "'body.temperature'", "sets another): 1.", "end them): 2."):
        assert note in said(workload)


def test_prompts_take_their_output_length_from_the_file_or_the_user():
    assert [each.output_tokens for each in load("custom.jsonl").requests] == [24, 256]
    workload = load("prompts.txt", output_len=9)
    assert [(each.text[:6], each.output_tokens) for each in workload.requests] == [
        ("Write ", 9),
        ("[INST]", 9),
        ("Où est", 9),
    ]


def test_prompts_in_a_table_may_span_lines(tmp_path):
    workload = load(save(tmp_path, 'prompt,max_tokens\n"Add:\n1,2\n3,4",5\n2+2,6\n'))
    assert [each.text for each in workload.requests] == ["Add:\n1,2\n3,4", "2+2"]


@pytest.mark.parametrize(
    "content",
    [
        "arrived_at,num_prefill_tokens,num_decode_tokens\n1.0,10,2\n3.5,30,4\n",
        "Time (ms),Prompt Tokens,Completion Tokens\n1000,10,2\n3500,30,4\n",
        "ts,isl,osl\n1700000000000,10,2\n1700000002500,30,4\n",
        '{"created": 1700000000, "usage": {"prompt_tokens": 10, "completion_tokens": 2}}\n'
        '{"created": 1700000002.5, "usage": {"prompt_tokens": 30, "completion_tokens": 4}}\n',
    ],
)
def test_other_tables_are_read_by_their_columns_names(tmp_path, content):
    workload = load(save(tmp_path, content, "log"))
    assert (lengths(workload), arrivals(workload)) == ([(10, 2), (30, 4)], [0, 2.5])


def test_unknown_columns_are_never_taken_for_prompts_and_can_be_named(tmp_path):
    path = save(tmp_path, "when,a,b\n0,10,2\n2500,30,4\n", "log.txt")
    with pytest.raises(WorkloadError, match=r"It has 'when', 'a', 'b'. Add input_column"):
        load(path)
    workload = load(path, input_column="a", output_column="B", time_column="when", time_unit="ms")
    assert (lengths(workload), arrivals(workload)) == ([(10, 2), (30, 4)], [0, 2.5])
    with pytest.raises(WorkloadError, match="no column 'c'"):
        load(path, input_column="a", output_column="c")


@pytest.mark.parametrize("chunk", [1, 7, 64])
@pytest.mark.parametrize("name", ["sharegpt.json", "batch.jsonl"])
def test_json_reads_the_same_wherever_its_chunks_are_cut(monkeypatch, name, chunk):
    whole = load(name)
    monkeypatch.setattr(json_stream, "CHUNK_CHARS", chunk)
    assert load(name) == whole


@pytest.mark.parametrize("chunk", [1, 2, 5, 2**18])
@pytest.mark.parametrize("comment", ["# sizes in [1, 9)", "// see [", "# ]]", "```json ["])
def test_brackets_in_comment_lines_are_not_json(tmp_path, monkeypatch, comment, chunk):
    monkeypatch.setattr(json_stream, "CHUNK_CHARS", chunk)
    first, second = '{"isl": 10, "osl": 2}', '{"isl": 30, "osl": 4}'
    lines = f"{comment}\n{first}\n{comment}\n{second}\n{comment}"
    assert lengths(load(save(tmp_path, lines, "log"))) == [(10, 2), (30, 4)]
    with pytest.raises(WorkloadError, match=r"line 5: .*the file is cut off"):
        load(save(tmp_path, f"[\n{first},\n{comment}\n{second}\n", "log"))


def test_a_summary_holds_a_few_bytes_for_each_row(tmp_path):
    # The first summary also pays for imports.
    summary_of(save(tmp_path, "timestamp,isl,osl\n1,1000,100\n"))

    def peak_bytes(rows):
        path = save(tmp_path, "timestamp,isl,osl\n" + "1700000000.000001,1000,100\n" * rows)
        tracemalloc.start()
        try:
            assert summary_of(path).requests == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(30_000) - peak_bytes(10_000) < 20_000 * 60
