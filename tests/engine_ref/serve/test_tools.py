"""Tools and structured output, through the official client.

The model says its script wherever the grammar allows that, and the lowest allowed token elsewhere.
"""

import json
import threading

import openai
import pydantic
import pytest

from engine_ref.serve.inputs import InputProcessor
from tests.engine_ref.serve.servers import CHAT, EOS, TEXT, ScriptedServer, eventually
from tests.engine_ref.serve.tool_models import FAMILIES, write_tool_model

HELLO = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "weather_now"}},
]
AWKWARD = {"city": 'Zürich }{ "old" \\ 東京', "days": 2}
CALLS = [("weather", AWKWARD), ("weather_now", {})]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    started = {}

    def server_of(family):
        if family not in started:
            folder = write_tool_model(tiny, tmp_path_factory.mktemp("model"), *FAMILIES[family])
            started[family] = ScriptedServer(InputProcessor(folder))
        return started[family]

    yield server_of
    for server in started.values():
        server.close()


def client_of(server):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-", max_retries=0)


def written(server, calls, content=""):
    """The calls as the model's own template writes them."""
    calls = [{"id": "123456789", "function": {"name": n, "arguments": a}} for n, a in calls]
    text = server.api.inputs._template.render(
        [{"role": "", "content": content, "tool_calls": calls}]
    )
    text = text.removeprefix("<|im_start|>").removeprefix("<|end_header_id|>")
    return text.partition("<|im_end|>")[0].lstrip("\n")


def ask(server, script, **fields):
    """The reply's content, calls and finish reason, which must be the same when it is streamed."""
    server.say(script, then=[EOS])
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 200} | fields
    with client_of(server) as client:
        [whole] = client.chat.completions.create(**request).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
    [streamed] = state.current_completion_snapshot.choices

    def summary(choice):
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        assert all(call.type == "function" and call.id for call in calls)
        functions = [(call.function.name, call.function.arguments) for call in calls]
        return choice.message.content, functions, choice.finish_reason

    assert summary(streamed) == summary(whole)
    return summary(whole)


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("skip", [True, False], ids=["specials skipped", "specials shown"])
def test_calls_in_the_templates_own_format_come_back_as_calls(servers, family, choice, skip):
    server, calls = servers(family), CALLS[: 1 if family == "llama" else 2]
    fields = {"tools": TOOLS, "tool_choice": choice, "extra_body": {"skip_special_tokens": skip}}
    content, found, reason = ask(server, written(server, calls), **fields)
    assert (content, parsed(found), reason) == (None, calls, "tool_calls")


@pytest.mark.parametrize("family", FAMILIES)
def test_with_auto_a_reply_may_be_text(servers, family):
    for text in ('Use a <tool> or [TOOL] to see {"name": "x"}. \n', '{"answer": 1}', "<tool_c", ""):
        assert ask(servers(family), text, tools=TOOLS) == (text, [], "stop")


@pytest.mark.parametrize("family", ["qwen", "qwen, spelt out", "mistral with args"])
def test_text_before_a_call_is_content_and_nothing_of_the_call_is(servers, family):
    server, thought = servers(family), "<think>a < b</think> Let me look."
    content, found, _ = ask(server, written(server, CALLS, thought), tools=TOOLS)
    assert (content, parsed(found)) == (thought, CALLS)


@pytest.mark.parametrize("start", ['<|python_tag|>{"name": "', '{"type": "function", "name": "'])
def test_llama_has_two_more_ways_to_begin_a_call(servers, start):
    script = start + 'weather_now", "parameters": {}}'
    assert ask(servers("llama"), script, tools=TOOLS)[:2] == (None, [("weather_now", "{}")])


@pytest.mark.parametrize("family", FAMILIES)
def test_tool_choice_overrules_the_model(servers, family):
    server = servers(family)
    script = written(server, CALLS)
    named = {"type": "function", "function": {"name": "weather_now"}}
    content, found, _ = ask(server, script, tools=TOOLS, tool_choice=named, max_tokens=500)
    assert (content, parsed(found)) == (None, [("weather_now", {})])
    assert ask(server, "No.", tools=TOOLS[1:], tool_choice="required")[1][0][0] == "weather_now"
    assert len(ask(server, script, tools=TOOLS, parallel_tool_calls=False)[1]) == 1
    content, found, _ = ask(server, script, tools=TOOLS, tool_choice="none")
    assert not found and not content.startswith(("<tool_call>", "[TOOL_CALLS]", '{"name": "'))


@pytest.mark.parametrize("family", FAMILIES)
def test_with_tools_and_a_format_a_reply_is_a_call_or_json(servers, family):
    server, both = servers(family), {"tools": TOOLS, "response_format": {"type": "json_object"}}
    answer = '{"name": "<tool_c"}'
    assert ask(server, answer, **both) == (answer, [], "stop")
    call = "<|python_tag|>" * (family == "llama") + written(server, CALLS[:1])
    assert parsed(ask(server, call, **both)[1]) == CALLS[:1]


def test_a_call_that_is_cut_off_says_so(servers):
    server = servers("qwen")
    content, [(name, arguments)], reason = ask(
        server, written(server, CALLS), tools=TOOLS, max_tokens=45
    )
    assert (content, name, reason) == (None, "weather", "length")
    assert arguments and json.dumps(AWKWARD, ensure_ascii=False).startswith(arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_and_its_result_can_be_sent_back(servers, family):
    server = servers(family)
    server.say(written(server, CALLS[:1], "" if family == "llama" else "Wait."), then=[EOS])
    with client_of(server) as client:
        reply = client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS)
    message = reply.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "name": "weather"}
    chat = [*HELLO, message.model_dump(), result | {"content": "Sunny"}]
    prompt = server.tokenizer.decode(server.ok("/tokenize", messages=chat, tools=TOOLS)["tokens"])
    assert json.dumps(AWKWARD, ensure_ascii=False) in prompt
    assert "Sunny" in prompt and "weather_now" in prompt


def test_the_clients_own_parser_gets_an_object_of_its_class(server):
    class Trip(pydantic.BaseModel):
        city: str
        days: list[int]

    server.say('{"city": "Oslo", "days": [1, 2]}', then=[EOS])
    with client_of(server) as client:
        reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Trip)
    assert reply.choices[0].message.parsed == Trip(city="Oslo", days=[1, 2])


def test_a_format_overrules_the_model_on_both_routes(server):
    wanted = schema_format({"enum": ["red"]})
    assert ask(server, "Blue, I think.", response_format=wanted) == ('"red"', [], "stop")
    reply = server.ok(TEXT, prompt="a", n=2, response_format=wanted, ignore_eos=True)
    assert [choice["text"] for choice in reply["choices"]] == ['"red"'] * 2


def test_ignore_eos_keeps_text_going_beside_tools(servers):
    fields = {"tools": TOOLS, "max_tokens": 9, "extra_body": {"ignore_eos": True}}
    assert ask(servers("qwen"), "Hi", **fields)[2] == "length"


def chained(length):
    links = {f"a{index}": {"$ref": f"#/$defs/a{index + 1}"} for index in range(length)}
    return {"$defs": links | {f"a{length}": {"type": "string"}}, "$ref": "#/$defs/a0"}


def tool_with(parameters, **fields):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters} | fields}]


UNIQUE = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
SLOW = {
    "properties": {
        f"p{n}": {"properties": {f"{n}_{m}": {} for m in range(2000)}} for n in range(17)
    }
}
REFUSALS = [
    ({"response_format": {"type": "yaml"}}, "Bad response_format"),
    ({"response_format": {"type": "json_schema"}}, "json_schema"),
    ({"response_format": schema_format({"type": "strin"})}, "response_format cannot be used"),
    ({"response_format": schema_format(UNIQUE)}, "uniqueItems"),
    ({"response_format": schema_format({"pattern": "(?!a)b"})}, "(?!a)b, look-around"),
    ({"response_format": schema_format({"$ref": "other.json"})}, "other.json"),
    ({"response_format": schema_format({"enum": ["x" * 600_000]})}, "limit is 512 KiB"),
    ({"response_format": schema_format(chained(7000))}, "too deeply nested"),
    ({"response_format": schema_format(SLOW)}, "over 1 s to compile"),
    ({"response_format": {"type": "json_object"}, "min_tokens": 5}, "min_tokens"),
    ({"tools": tool_with(UNIQUE, strict=True)}, "the tool 'f' cannot be used"),
    ({"tools": tool_with({"type": "string"})}, "must be an object"),
    ({"tools": tool_with({}, name='a"b')}, "Bad tools"),
    ({"tools": [{"type": "web_search"}]}, "Bad tools"),
    ({"tools": TOOLS * 2}, "same name"),
    ({"tools": TOOLS, "tool_choice": tool_with({})[0]}, "not among the tools"),
    ({"tool_choice": "required"}, "no tools"),
]


@pytest.mark.parametrize(("fields", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_bad_request_gets_400_before_its_stream_begins(servers, fields, cause):
    server = servers("qwen")
    status, reply = server.call(CHAT, {"messages": HELLO, "stream": True, **fields})
    assert status == 400 and cause in reply["error"]["message"], reply
    fresh = schema_format({"const": cause})
    assert json.loads(ask(server, "", response_format=fresh)[0]) == cause


def test_a_tool_that_is_not_strict_may_use_any_keyword(servers):
    server, calls = servers("qwen"), [("f", {"tags": [1], "mail": "a@b"})]
    schema = {"properties": UNIQUE["properties"] | {"mail": {"pattern": r"^(?!\.).+@.+$"}}}
    assert parsed(ask(server, written(server, calls), tools=tool_with(schema))[1]) == calls


def test_a_schema_with_a_dead_end_fails_its_own_request_only(server):
    endless = {"properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "type": "object"}
    endless["$defs"] = {"a": {"$ref": "#/$defs/a"}}
    status, reply = server.call(
        CHAT, {"messages": HELLO, "response_format": schema_format(endless)}
    )
    assert status == 400 and "schema" in reply["error"]["message"]
    server.ok(TEXT, prompt="a")
    assert server.metrics()["blocks_used"] == 0


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("{{ message.content }}<function=f><parameter=x>", "Qwen3-Coder's XML"),
        ("{{ message.content }}{{ message.tool_calls }}", "its own format"),
    ],
)
def test_other_formats_are_refused_by_name(tiny, tmp_path, start_server, body, named):
    server = start_server(inputs=InputProcessor(write_tool_model(tiny, tmp_path, body)))
    status, reply = server.call(CHAT, {"messages": HELLO, "tools": TOOLS})
    assert status == 400 and named in reply["error"]["message"]


def test_streams_go_on_while_a_grammar_compiles(server, monkeypatch):
    grammars, began, may_end = server.engine.grammars, threading.Event(), threading.Event()

    def slowly(grammar, compile=grammars.matcher):
        began.set()
        may_end.wait()
        return compile(grammar)

    monkeypatch.setattr(grammars, "matcher", slowly)
    try:
        with server.open(CHAT, messages=HELLO, response_format={"type": "json_object"}):
            assert began.wait(120)
            assert server.ok(TEXT, prompt="a")["usage"]["completion_tokens"] == 16
        eventually(lambda: server.metrics()["open_sequences"] == 0)
    finally:
        may_end.set()
    assert server.ok(TEXT, prompt="a") and server.metrics()["finished_total"] == 2
