import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.mock import formats
from harness.protocols.messages import PROTOCOL
from harness.protocols.outcome import Outcome
from harness.protocols.tool_calls import Call, Message
from tests.harness.protocols.official import agreed, sse
from tests.workloads.logs import CITY, IMAGE, SCHEMA, TOOLS

USAGE = {"input_tokens": 7, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 3}
START = {"type": "message_start", "message": {"content": [], "usage": USAGE | {"output_tokens": 1}}}
STOP = {"type": "message_stop"}


def block(index, content, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": content},
        *({"type": "content_block_delta", "index": index, "delta": each} for each in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def text(index, *pieces):
    deltas = ({"type": "text_delta", "text": piece} for piece in pieces)
    return block(index, {"type": "text", "text": ""}, *deltas)


def thinking(*pieces):
    deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces]
    signature = {"type": "signature_delta", "signature": "c2ln"}
    return block(0, {"type": "thinking", "thinking": "", "signature": ""}, *deltas, signature)


def call(index, name, *pieces, kind="tool_use"):
    deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces)
    return block(index, {"type": kind, "id": name, "name": name, "input": {}}, *deltas)


def ending(reason="end_turn", **usage):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}


def decode(*events):
    """Each event is a read of its own, and its time is its number."""
    return PROTOCOL.decode_stream(enumerate(sse(events)), graded=True)


AGENT_TURN = [
    START,
    {"type": "ping"},
    *thinking("Ask", " twice."),
    *text(1, "Så", " here:"),
    *call(2, "search", '{"q": 1}', kind="server_tool_use"),
    *call(3, "weather", "", '{"city', '": "Oslo"}'),
    *call(4, "clock", ""),
    ending("tool_use", output_tokens=20),
    STOP,
]


def test_thinking_text_calls_and_cache_usage_decode_as_in_the_official_client():
    assert agreed("messages", b"".join(sse(AGENT_TURN))) == {
        "text": "Så here:",
        "calls": [("weather", {"city": "Oslo"}), ("clock", {})],
        "input": 100,
        "cached": 90,
        "output": 20,
    }


def test_the_official_client_reads_the_mock():
    mock, counts = formats.Messages({}, "m", "1"), formats.Counts(10, 4, 2)
    found = agreed("messages", mock.opening(counts) + mock.tokens(2) + mock.ending(2, counts))
    assert found == {"text": " the the", "calls": [], "input": 10, "cached": 4, "output": 2}


@given(st.lists(st.integers(0, 3000), max_size=9))
def test_it_does_not_matter_where_the_network_cuts(cuts):
    body, cuts = b"".join(sse(AGENT_TURN)), [0, *sorted(cuts), None]
    reads = [(0, body[start:end]) for start, end in pairwise(cuts)]
    assert PROTOCOL.decode_stream(reads, True) == PROTOCOL.decode_stream([(0, body)], True)


def test_only_generated_text_is_timed():
    reply = decode(START, *thinking("Hm"), *text(1, "Yes"), ending(output_tokens=2), STOP)
    assert (reply.times_ns, reply.finished_ns, reply.hidden_tokens) == ([2, 6], 6, 0)


def test_thinking_that_is_counted_and_not_shown_is_hidden():
    usage = {"output_tokens": 51, "output_tokens_details": {"thinking_tokens": 50}}
    reply = decode(START, *thinking(""), *text(1, "Yes"), ending(**usage), STOP)
    assert (reply.times_ns, reply.hidden_tokens) == ([6], 50)


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        ({}, (100, None)),
        ({"input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 1}, (100, 1)),
        ({"input_tokens": 17, "output_tokens": 1}, (110, 1)),
    ],
)
def test_the_last_real_count_stands(usage, counts):
    reply = decode(START, *text(0, "Hi"), ending(**usage), STOP)
    assert (reply.input_tokens, reply.output_tokens) == counts


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        ([START, *text(0, "Hi")], Outcome.ENDED_EARLY),
        ([START, *text(0, "Hi"), STOP], Outcome.ENDED_EARLY),
        ([START, *text(0, "Hi"), {"type": "error", "error": {}}], Outcome.ERROR_EVENT),
        ([START, ending(), STOP], Outcome.NO_TOKENS),
        ([START, *text(0, 7), ending(), STOP], Outcome.MALFORMED_STREAM),
        ([START, *text(0, "Hi"), {"type": "new_event"}, ending()], Outcome.OK),
    ],
)
def test_a_stream_succeeds_only_with_tokens_and_a_stop_reason(events, outcome):
    assert decode(*events).outcome is outcome


def test_a_whole_reply_has_counts_and_calls_but_no_times():
    use = {"type": "tool_use", "name": "clock", "input": {"zone": 1}}
    content = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "So"}, use]
    body = {"content": content, "stop_reason": "max_tokens", "usage": USAGE | {"output_tokens": 6}}
    reply = PROTOCOL.decode_whole(json.dumps(body).encode(), graded=True)
    assert reply.messages == [Message("So", [Call("clock", '{"zone":1}')], cut_off=True)]
    assert (reply.input_tokens, reply.output_tokens, reply.times_ns) == (100, 6, [])
    failed = PROTOCOL.decode_whole(b'{"type": "error", "error": {"message": "Full."}}')
    assert failed.outcome is Outcome.ERROR_EVENT


def test_a_chat_is_rewritten_with_its_system_prompt_tools_and_results():
    result = TOOLS["messages"][-1]
    turns = [{"role": "system", "content": "Be brief."}, *TOOLS["messages"], result]
    chat = TOOLS | {"messages": turns, "stop": "\n", "user": "ann", "parallel_tool_calls": False}
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    answer = {"type": "tool_result", "tool_use_id": "c1", "content": "It rains in Oslo."}
    assert PROTOCOL.from_chat(chat) == {
        "model": "gpt",
        "system": "Be brief.",
        "messages": [
            TOOLS["messages"][0],
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [answer, answer]},
        ],
        "tools": [{"name": "weather", "input_schema": CITY}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "max_tokens": 1024,
        "stop_sequences": ["\n"],
        "metadata": {"user_id": "ann"},
        "temperature": 0.3,
        "seed": 7,
    }


def test_pictures_and_schemas_are_rewritten():
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert PROTOCOL.from_chat(IMAGE)["messages"][0]["content"][1]["source"] == source
    body = PROTOCOL.from_chat(SCHEMA)
    assert body["output_config"] == {"format": {"type": "json_schema", "schema": CITY}}
    assert body["max_tokens"] == 200 and "max_completion_tokens" not in body


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://api.anthropic.com/v1", True),
        ("https://gateway.example:443/other", True),
        ("http://127.0.0.1:8000", True),
        ("http://localhost:8000", True),
        ("http://[::1]:8000", True),
        ("http://api.anthropic.com", False),
        ("https://api.anthropic.com.example", False),
        ("https://gateway.example:8443", False),
        ("http://127.0.0.1.example", False),
        ("http://192.0.2.1", False),
    ],
)
def test_the_usual_key_may_go_only_to_trusted_origins(monkeypatch, url, allowed):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://gateway.example/anthropic")
    assert PROTOCOL.may_send_key(url) is allowed


def test_the_key_goes_in_anthropics_header_and_the_users_headers_win(monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    usual = {"anthropic-version": "2023-06-01", "x-api-key": "secret"}
    assert PROTOCOL.headers("https://api.anthropic.com", "MY_KEY", {}) == usual
    assert PROTOCOL.headers("http://localhost", "MY_KEY", {"Anthropic-Version": "2"}) == {
        "x-api-key": "secret",
        "Authorization": "Bearer secret",
        "Anthropic-Version": "2",
    }
