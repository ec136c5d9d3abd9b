import pytest

from harness.mock import formats
from harness.protocols.outcome import Outcome
from harness.protocols.responses import PROTOCOL
from tests.harness.protocols.official import agreed, sse
from tests.workloads.logs import CITY, IMAGE, PICTURE, SCHEMA, TOOLS

CALL = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city":"Oslo"}'}
SAID = {"type": "message", "content": [{"type": "output_text", "text": "So:"}]}
USAGE = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90}, "output_tokens": 4}
TURN = [
    {"type": "response.created", "response": {"status": "in_progress"}},
    {"type": "response.reasoning_text.delta", "delta": "Hm"},
    {"type": "response.output_text.delta", "delta": "So:"},
    {"type": "response.output_item.added", "item": CALL | {"arguments": ""}},
    {"type": "response.function_call_arguments.delta", "delta": CALL["arguments"]},
    {"type": "response.output_item.done", "item": CALL},
    {"type": "response.completed", "response": {"output": [SAID, CALL], "usage": USAGE}},
]


def test_text_calls_and_cache_usage_decode_as_in_the_official_client():
    assert agreed("responses", b"".join(sse(TURN))) == {
        "text": "So:",
        "calls": [("weather", {"city": "Oslo"})],
        "input": 100,
        "cached": 90,
        "output": 4,
    }
    assert PROTOCOL.decode_stream(enumerate(sse(TURN))).times_ns == [1, 2, 3, 4]


def test_the_official_client_reads_the_mock():
    mock, counts = formats.Responses({}, "m", "1"), formats.Counts(10, 4, 2)
    found = agreed("responses", mock.opening(counts) + mock.tokens(2) + mock.ending(2, counts))
    assert found == {"text": " the the", "calls": [], "input": 10, "cached": 4, "output": 2}


@pytest.mark.parametrize(("cut", "outcome"), [(2, Outcome.OK), (9, Outcome.ENDED_EARLY)])
def test_the_last_event_need_not_be_closed_but_must_be_whole(cut, outcome):
    assert PROTOCOL.decode_stream([(0, b"".join(sse(TURN))[:-cut])]).outcome is outcome


def test_a_failed_response_is_an_error_although_it_has_text():
    failed = {"type": "response.failed", "response": {"status": "failed"}}
    assert (
        PROTOCOL.decode_stream(enumerate(sse([*TURN[:3], failed]))).outcome is Outcome.ERROR_EVENT
    )


def test_a_chat_is_rewritten_with_its_tools_pictures_and_schema():
    body = PROTOCOL.from_chat(TOOLS)
    assert body["input"] == [
        {"type": "message"} | TOOLS["messages"][0],
        CALL,
        {"type": "function_call_output", "call_id": "c1", "output": "It rains in Oslo."},
    ]
    assert body["tools"] == [{"type": "function", "name": "weather", "parameters": CITY}]
    assert PROTOCOL.from_chat(IMAGE)["input"][0]["content"] == [
        {"type": "input_text", "text": "What is it?"},
        {"type": "input_image", "image_url": PICTURE["image_url"]["url"], "detail": "low"},
    ]
    body = PROTOCOL.from_chat(SCHEMA)
    assert body["text"] == {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    assert body.keys() == {"model", "input", "text", "max_output_tokens"}
