import csv
import json

import pytest

from tests.workloads.logs import AGENT, CALL, CITY, TOOLS, WEATHER
from tests.workloads.samples import arrivals, lengths, load, save, save_lines
from tokendyno_errors import WorkloadError

QUESTION = [{"role": "user", "content": "Is it raining in Oslo, and in Rome?"}]
EXCHANGE = [
    *QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "It rains in Oslo."},
]
BODY = {"model": "gpt", "messages": EXCHANGE, "tools": [WEATHER], "max_tokens": 50}


def litellm(second, **changes):
    return {
        "id": f"c{second}",
        "trace_id": "s",
        "call_type": "acompletion",
        "status": "success",
        "startTime": 1767000000.5 + second,
        "endTime": 1767000009.5,
        "model": "gpt",
        "prompt_tokens": 60,
        "completion_tokens": 7,
        "total_tokens": 67,
        "metadata": {"user_api_key_hash": "88dc", "user_api_key_team_alias": "acme"},
        "messages": EXCHANGE,
        "model_parameters": {"tools": [WEATHER], "max_tokens": 50, "max_retries": 2, "n": None},
    } | changes


def spend_row(second, body=BODY, **changes):
    sent = body | {"metadata": {"endpoint": "http://gateway"}, "litellm_call_id": "7"}
    stored = {"messages": {}, "model_parameters": None, "proxy_server_request": sent}
    return litellm(second, **stored | changes)


def langfuse(second, **changes):
    return {
        "id": f"o{second}",
        "trace_id": "t",
        "type": "GENERATION",
        "start_time": f"2026-07-01 10:00:0{second}.000000",
        "level": "DEFAULT",
        "user_id": "acme",
        "session_id": "s",
        "input": json.dumps({"messages": EXCHANGE, "tools": [WEATHER]}),
        "model_parameters": json.dumps({"model": "gpt", "max_tokens": "50", "top_p": None}),
        "usage_details": {"input": 20, "input_cached_tokens": 40, "output": 7, "total": 67},
    } | changes


ABOUT = {"gen_ai.request.model": "gpt", "gen_ai.request.max_tokens": 50, "user.id": "acme"}
ARGUMENTS = CALL["function"]["arguments"]
CURRENT = ABOUT | {
    "gen_ai.operation.name": "chat",
    "gen_ai.conversation.id": "s",
    "gen_ai.usage.input_tokens": 60,
    "gen_ai.usage.cache_read.input_tokens": 40,
    "gen_ai.usage.output_tokens": 7,
    "gen_ai.tool.definitions": json.dumps([{"type": "function"} | WEATHER["function"]]),
    "gen_ai.input.messages": json.dumps(
        [
            {"role": "user", "parts": [{"type": "text", "content": QUESTION[0]["content"]}]},
            {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1"} | CALL["function"]]},
            {
                "role": "tool",
                "parts": [
                    {"type": "tool_call_response", "id": "c1", "response": "It rains in Oslo."}
                ],
            },
        ]
    ),
}
NUMBERED = ABOUT | {
    "llm.request.type": "chat",
    "session.id": "s",
    "gen_ai.usage.prompt_tokens": 60,
    "gen_ai.usage.completion_tokens": 7,
    "llm.request.functions.0.name": "weather",
    "llm.request.functions.0.parameters": json.dumps(CITY),
    "gen_ai.prompt.0.role": "user",
    "gen_ai.prompt.0.content": QUESTION[0]["content"],
    "gen_ai.prompt.1.role": "assistant",
    "gen_ai.prompt.1.tool_calls.0.id": "c1",
    "gen_ai.prompt.1.tool_calls.0.name": "weather",
    "gen_ai.prompt.1.tool_calls.0.arguments": ARGUMENTS,
    **{f"gen_ai.prompt.2.{name}": value for name, value in EXCHANGE[2].items()},
}
AGENT_SPAN = {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 120}


def console(second, attributes, **changes):
    return {
        "name": "chat gpt",
        "context": {"trace_id": "0x1", "span_id": f"0x{second}"},
        "start_time": f"2026-07-01T10:00:0{second}.000000Z",
        "status": {"status_code": "UNSET"},
        "attributes": attributes,
    } | changes


def otlp(*spans):
    def pair(key, value):
        kind = "intValue" if isinstance(value, int) else "stringValue"
        return {"key": key, "value": {kind: str(value)}}

    listed = [
        {
            "spanId": f"{second}",
            "startTimeUnixNano": f"{1767000000 + second}000000000",
            "attributes": [pair(*each) for each in attributes.items()],
        }
        for second, attributes in spans
    ]
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": listed}]}]}


def in_event(second):
    attributes = {name: part for name, part in NUMBERED.items() if "prompt." not in name}
    event = {"name": "gen_ai.content.prompt", "attributes": {"gen_ai.prompt": json.dumps(EXCHANGE)}}
    return console(second, attributes, events=[event])


LOGS = {
    "LiteLLM's payload": [litellm(2), litellm(1, status="failure"), litellm(0)],
    "LiteLLM's spend log": [spend_row(0), spend_row(1, cache_hit="True"), spend_row(2)],
    "Langfuse's export": [langfuse(1, type="SPAN"), langfuse(0), langfuse(2)],
    "Langfuse's API": [{"data": [langfuse(0), langfuse(0), langfuse(2)], "meta": {"page": 1}}],
    "OTLP": [otlp((0, CURRENT), (1, AGENT_SPAN)), otlp((2, NUMBERED))],
    "the console": [console(1, {"http.method": "GET"}), console(0, CURRENT), in_event(2)],
    "one trace": [{"spans": [in_event(0), console(1, CURRENT, status={"code": 2}), in_event(2)]}],
}


@pytest.mark.parametrize("records", LOGS.values(), ids=LOGS)
def test_every_log_gives_its_calls_and_none_of_its_bookkeeping(tmp_path, records):
    path = save(tmp_path, "\n".join(json.dumps(each, indent=2) for each in records), "log.json")
    workload = load(path)
    assert [each.body.fields() for each in workload.requests] == [BODY, BODY]
    assert [(each.tenant, each.after) for each in workload.requests] == [
        ("acme", None),
        ("acme", 0),
    ]
    assert arrivals(workload) == [0, 2]
    assert sum(" left out " in note and note.endswith(": 1.") for note in workload.notes) == 1
    assert [each.after for each in load(path, session_column="none").requests] == [None, None]
    assert "Is it raining" in load(path, bodies="text").requests[0].own_text


@pytest.mark.parametrize("make", [spend_row, langfuse])
def test_a_table_reads_like_the_json_that_it_was_made_from(tmp_path, make):
    records = [make(0), make(2)]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([["Exported on Monday"], records[0]])
        for record in records:
            writer.writerow(json.dumps(v) if isinstance(v, dict) else v for v in record.values())
    assert load(tmp_path / "log.csv").hash == load(save_lines(tmp_path, records)).hash


def test_a_spans_pictures_are_sent_and_its_unread_parts_are_named(tmp_path):
    parts = [{"type": "blob", "modality": "image", "content": "AAAA"}, {"type": "file"}]
    said = {"gen_ai.input.messages": [{"role": "user", "parts": parts}]}
    workload = load(save_lines(tmp_path, [console(0, said | {"gen_ai.usage.output_tokens": 4})]))
    (request,) = workload.requests
    assert (request.body.pictures, request.output_tokens) == (1, 4)
    assert "Fields that are ignored: 'file parts'." in workload.notes


def test_settings_that_cannot_be_read_are_refused(tmp_path):
    with pytest.raises(
        WorkloadError, match=r"line 1: its model_parameters is .* not a JSON object"
    ):
        load(save_lines(tmp_path, [langfuse(0, model_parameters='{"max_tok')]))


def test_litellms_other_routes_get_their_own_form_back(tmp_path):
    system = {"role": "system", "content": AGENT["system"]}
    records = [
        litellm(0, call_type="anthropic_messages", messages=[system, *AGENT["messages"]]),
        litellm(1, call_type="aembedding", messages=QUESTION, model_parameters={}),
        litellm(2, call_type="aimage_generation"),
    ]
    first, second = (each.body for each in load(save_lines(tmp_path, records)).requests)
    assert (first.route, first.fields()["system"]) == ("messages", AGENT["system"])
    assert (second.route, second.fields()["input"]) == ("embeddings", [QUESTION[0]["content"]])


def asking(*texts, **more):
    return {
        "model": "gpt",
        "messages": [{"role": "user", "content": text} for text in texts],
    } | more


def logged(body, tokens=8000):
    return spend_row(0, body, prompt_tokens=tokens, total_tokens=tokens + 7, trace_id=None)


@pytest.mark.parametrize(
    "record",
    [
        logged(asking("Start... (litellm_truncated skipped 90 chars) ...end.", "Why?")),
        logged(asking("Start... (litellm_truncated skipped 900000 chars. See the docs.) ...end.")),
        logged(asking("redacted-by-litellm")),
        logged({}),
        logged(asking("Nothing marks where this was c")),
        langfuse(0, input=None, id=None, usage_details={"input": 8000, "output": 7}),
        console(0, {"gen_ai.usage.input_tokens": 8000, "gen_ai.usage.output_tokens": 7}),
        {"prompt": "Only a previ", "prompt_tokens": 8000, "completion_tokens": 7},
    ],
)
def test_a_prompt_that_is_not_whole_is_sent_at_its_logged_length(tmp_path, record):
    workload = load(save_lines(tmp_path, [record]))
    assert lengths(workload) == [(pytest.approx(8000, abs=1), 7)]
    assert "the log cut or left out" in " ".join(workload.notes)
    assert "litellm" not in (workload.requests[0].own_text or "")


def test_cut_texts_that_were_equal_stay_shared_and_hidden_ones_do_not(tmp_path):
    cut = "You are... (litellm_truncated skipped 28000 chars) ...kind."
    shared = load(save_lines(tmp_path, [logged(asking(cut, word), 7010) for word in "ab"]))
    assert shared.reuse_share == pytest.approx(0.5, abs=0.01)
    hidden = asking("redacted-by-litellm", tools=TOOLS["tools"])
    apart = load(save_lines(tmp_path, [logged(hidden)] * 2))
    assert apart.reuse_share < 0.01 and apart.requests[0].body.fields()["tools"] == TOOLS["tools"]


def test_cut_arguments_and_pictures_become_what_a_server_takes(tmp_path):
    gap = "... (litellm_truncated skipped 400 chars) ..."
    call = CALL | {"function": {"name": "weather", "arguments": '{"a": [1' + gap + '"}'}}
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,AA{gap}AA"}}
    body = asking([picture])
    body["messages"].append({"role": "assistant", "tool_calls": [call]})
    (request,) = load(save_lines(tmp_path, [logged(body, 900)])).requests
    said, called = request.body.fields()["messages"]
    assert said["content"][0]["type"] == "text" and request.input_tokens == pytest.approx(
        900, abs=1
    )
    assert json.loads(called["tool_calls"][0]["function"]["arguments"])


def test_a_whole_prompt_and_a_verbatim_one_are_left_alone(tmp_path):
    picture = asking([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])
    for body, tokens in ((asking("Hi"), 400), (picture, 8000)):
        assert load(save_lines(tmp_path, [logged(body, tokens)])).requests[0].body.fields() == body
    workload = load(save_lines(tmp_path, [logged(asking("Cut"))]), bodies="verbatim")
    assert "sent shorter than they were: 1." in " ".join(workload.notes)
