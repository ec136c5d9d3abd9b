import json
import socket

import pytest

from harness.answers.structured_output import Grade, grade
from harness.load.client import MARK
from harness.load.raw_reply import RawReply
from harness.load.worker_commands import Expected
from harness.protocols.outcome import Outcome
from harness.protocols.tool_calls import Call, Message
from tests.workloads.logs import AGENT, CITY, SCHEMA, TOOLS, WEATHER

OSLO = '{"city": "Oslo"}'
CLOCK = {"type": "function", "function": {"name": "clock"}}
NAMED = TOOLS | {"tools": [WEATHER, CLOCK], "tool_choice": CLOCK}
OTHER_TOOL = {"type": "tool", "name": "clock"}
LINKED = {"$ref": "#/$defs/city", "$defs": {"city": CITY}}


def calls(*pairs, **fields):
    return Message(calls=[Call(*pair) for pair in pairs], **fields)


@pytest.mark.parametrize(
    ("asked", "message", "expected"),
    [
        (TOOLS, calls(("weather", OSLO)), Grade.VALID),
        (TOOLS, calls(("weather", OSLO), ("weather", '{"city": "Bonn"}')), Grade.OFF_SCHEMA),
        (TOOLS, calls(("weather", "{'city': 'Oslo'}")), Grade.NOT_JSON),
        (TOOLS, calls(("weather", '{"ci'), cut_off=True), Grade.CUT_OFF),
        (TOOLS, calls(("news", OSLO)), Grade.WRONG_TOOL),
        (TOOLS, Message("It rains."), Grade.NO_TOOL_CALL),
        (TOOLS | {"tool_choice": "auto"}, Message("It rains."), Grade.ANSWERED_IN_TEXT),
        (TOOLS | {"tool_choice": "none"}, calls(("weather", OSLO)), Grade.WRONG_TOOL),
        (NAMED, calls(("weather", OSLO)), Grade.WRONG_TOOL),
        (NAMED, calls(("clock", "{}")), Grade.VALID),
        (NAMED, calls(("clock", "3")), Grade.OFF_SCHEMA),
        ({"functions": [WEATHER["function"]]}, calls(("weather", "{}")), Grade.OFF_SCHEMA),
        (AGENT, calls(("weather", OSLO)), Grade.VALID),
        (AGENT, calls(("weather", "{}")), Grade.OFF_SCHEMA),
        (AGENT, Message("It rains."), Grade.NO_TOOL_CALL),
        (AGENT | {"tool_choice": {"type": "auto"}}, Message("Rain."), Grade.ANSWERED_IN_TEXT),
        (AGENT | {"tool_choice": {"type": "none"}}, calls(("weather", OSLO)), Grade.WRONG_TOOL),
        (AGENT | {"tool_choice": OTHER_TOOL}, calls(("weather", OSLO)), Grade.WRONG_TOOL),
        ({"output_config": {"format": {"schema": CITY}}}, Message("{}"), Grade.OFF_SCHEMA),
        (SCHEMA, Message(f" {OSLO}\n"), Grade.VALID),
        (SCHEMA, Message('{"city": "Oslo", "rain": true}'), Grade.OFF_SCHEMA),
        (SCHEMA, Message(f"```json\n{OSLO}\n```"), Grade.NOT_JSON),
        ({"response_format": {"type": "json_object"}}, Message("[]"), Grade.OFF_SCHEMA),
        ({"response_format": {"type": "json_object"}}, Message('{"a": NaN}'), Grade.NOT_JSON),
        ({"guided_json": json.dumps(LINKED)}, Message("{}"), Grade.OFF_SCHEMA),
        ({"json_schema": {"type": "word"}}, Message("{}"), Grade.SCHEMA_UNUSABLE),
        ({"json_schema": {"$ref": "#"}}, Message("{}"), Grade.SCHEMA_UNUSABLE),
    ],
)
def test_a_reply_is_graded_by_what_its_request_asked(asked, message, expected):
    assert grade(asked, [message]) is expected


def test_a_reply_that_used_up_its_limit_was_cut_off_whatever_the_server_says():
    asked, half = AGENT | {"max_tokens": 4}, [calls(("weather", '{"ci'))]
    assert (grade(asked, half, 4), grade(asked, half, 3)) == (Grade.CUT_OFF, Grade.NOT_JSON)


def test_a_remote_schema_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/city.json"}
        assert grade({"json_schema": schema}, [Message(OSLO)]) is Grade.SCHEMA_UNUSABLE
        with pytest.raises(BlockingIOError):
            listener.accept()


def decoded(route, events):
    """A list is a stream, and anything else a whole reply."""
    streamed = isinstance(events, list)
    trace = RawReply(0, Expected(route, streamed, 0, True), 0, 0, end_ns=100)
    reads = (
        [f"data: {json.dumps(each)}\n\n" for each in events] if streamed else [json.dumps(events)]
    )
    for time_ns, read in enumerate(reads):
        trace.body += read.encode()
        trace.marks += MARK.pack(time_ns, len(trace.body))
    return trace.result().reply


def piece(index, finish_reason=None, **function):
    delta = {"tool_calls": [{"index": index, "function": function}]}
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


TWO_CALLS = [{"name": "weather", "arguments": OSLO}, {"name": "clock", "arguments": "{}"}]
ITEMS = [{"type": "function_call"} | call for call in TWO_CALLS]
USAGE = {"input_tokens": 30, "output_tokens": 12}
MESSAGE = {"content": None, "tool_calls": [{"function": call} for call in TWO_CALLS]}


@pytest.mark.parametrize(
    ("route", "events"),
    [
        (
            "chat",
            [
                {"choices": [{"delta": {"reasoning_content": "Both."}}]},
                piece(0, name="weather", arguments=OSLO[:5]),
                piece(1, name="clock"),
                piece(0, arguments=OSLO[5:]),
                piece(1, "tool_calls", arguments="{}"),
            ],
        ),
        ("chat", {"choices": [{"message": MESSAGE, "finish_reason": "tool_calls"}]}),
        (
            "responses",
            [
                {"type": "response.output_item.added", "item": ITEMS[0] | {"arguments": ""}},
                {"type": "response.function_call_arguments.delta", "delta": OSLO},
                {"type": "response.output_item.added", "item": ITEMS[1] | {"arguments": ""}},
                {"type": "response.function_call_arguments.delta", "delta": "{}"},
                {"type": "response.completed", "response": {"output": ITEMS, "usage": USAGE}},
            ],
        ),
        ("responses", {"status": "completed", "output": ITEMS, "usage": USAGE}),
    ],
)
def test_calls_are_put_together_from_every_form_of_reply(route, events):
    reply = decoded(route, events)
    assert reply.outcome is Outcome.OK
    assert reply.messages == [calls(("weather", OSLO), ("clock", "{}"))]
    assert bool(reply.times_ns) == isinstance(events, list)


@pytest.mark.parametrize(
    ("route", "events", "outcome"),
    [
        ("chat", {"error": {"message": "Full."}}, Outcome.ERROR_EVENT),
        ("chat", "Not an object.", Outcome.MALFORMED_STREAM),
        ("responses", [{"type": "response.output_text.delta", "delta": "Hi"}], Outcome.ENDED_EARLY),
        ("responses", [{"type": "error", "message": "Full."}], Outcome.ERROR_EVENT),
        ("embeddings", {"data": [{"embedding": [None]}]}, Outcome.MALFORMED_REPLY),
    ],
)
def test_a_broken_reply_fails_in_any_form(route, events, outcome):
    assert decoded(route, events).outcome is outcome
