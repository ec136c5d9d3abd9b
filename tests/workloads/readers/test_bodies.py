import json
import tracemalloc

import pytest

from harness.protocols import chat
from tests.workloads.logs import (
    AGENT,
    COMPLETION,
    EMBEDDING,
    IMAGE,
    PLAIN,
    RESPONSE,
    SCHEMA,
    TOOLS,
    write_log,
)
from tests.workloads.samples import arrivals, load, save
from tokendyno_errors import WorkloadError
from workloads import json_stream, reuse
from workloads.frozen import freeze
from workloads.spec import WorkloadSpec
from workloads.summary import inspect

EVERY_KIND = [PLAIN, TOOLS, SCHEMA, IMAGE, COMPLETION, EMBEDDING, RESPONSE]
ROUTES = ["chat"] * 4 + ["completions", "embeddings", "responses"]


def bodies(workload):
    return [request.body.fields() for request in workload.requests]


@pytest.mark.parametrize(
    "record",
    [
        lambda body: body,
        lambda body: body | {"request_id": "r", "status": 200},
        lambda body: {"body": body},
        lambda body: {"request": {"headers": {"host": "h"}, "body": body}, "status": 200},
        lambda body: {"messages": PLAIN["messages"], "proxy_server_request": body},
        lambda body: {"Request_Body": json.dumps(body, indent=1)},
    ],
)
def test_bodies_are_kept_whole_however_a_gateway_wraps_them(tmp_path, record):
    workload = load(write_log(tmp_path, map(record, EVERY_KIND)))
    assert bodies(workload) == EVERY_KIND
    assert [request.body.route for request in workload.requests] == ROUTES


def test_a_named_route_wins_and_other_routes_are_counted(tmp_path):
    urls = ["https://h/openai/v1/responses?api-version=1", "/v1/moderations", "/v1/embeddings/"]
    lines = [{"custom_id": url, "url": url, "body": {"input": "Hello"}} for url in urls]
    workload = load(write_log(tmp_path, lines))
    assert [request.body.route for request in workload.requests] == ["responses", "embeddings"]
    assert "their route neither generates nor embeds: 1." in " ".join(workload.notes)


def test_a_key_in_a_logged_body_is_left_out_and_counted(tmp_path):
    keyed = [TOOLS | {"api_key": "sk-1"}, TOOLS | {"extra_headers": {"X-Key": "sk-2"}}, TOOLS]
    workload = load(write_log(tmp_path, [{"body": body} for body in keyed]))
    assert bodies(workload) == [TOOLS] * 3
    assert "neither sent nor stored: 2." in " ".join(workload.notes)


def test_what_a_gateway_adds_is_used_or_named_and_never_sent(tmp_path):
    about = {"tenant": "acme", "id": "r1", "usage": {"completion_tokens": 3}}
    lines = [PLAIN | about | {"timestamp": 1_700_000_000 + s} for s in (0, 2)]
    workload = load(write_log(tmp_path, lines))
    assert bodies(workload) == [PLAIN, PLAIN] and arrivals(workload) == [0, 2]
    assert (workload.requests[0].tenant, workload.requests[0].output_tokens) == ("acme", 3)
    assert "Fields that are ignored: 'id'." in workload.notes


@pytest.mark.parametrize(
    "record",
    [
        {"messages": PLAIN["messages"], "max_tokens": 6},
        {"model": "gpt", "prompt": "Hello", "output_tokens": 6},
        {"model": "gpt", "prompt": "Hello", "response": "Hi", "rating": 5},
        {"model": "gpt", "instruction": "Translate.", "input": "Hej", "output": "Hi"},
        {"model": "gpt", "messages": [*PLAIN["messages"], {"role": "assistant", "content": "Hej"}]},
    ],
)
def test_a_dataset_of_prompts_is_no_log(tmp_path, record):
    assert not load(write_log(tmp_path, [record])).has_bodies


def test_a_table_holds_bodies_only_as_json_in_a_cell(tmp_path):
    assert not load(save(tmp_path, "prompt,model,temperature\nHello there,gpt,0.7\n")).has_bodies
    cell = json.dumps(TOOLS).replace('"', '""')
    assert bodies(load(save(tmp_path, f'timestamp,request_body\n0,"{cell}"\n'))) == [TOOLS]


@pytest.mark.parametrize("body", EVERY_KIND)
def test_one_body_is_enough_to_tell_a_log(tmp_path, body):
    assert bodies(load(write_log(tmp_path, [body]))) == [body]


def test_the_text_of_a_batch_keeps_the_hash_that_it_had_in_the_first_release():
    assert load("batch.jsonl", bodies="text").hash == "17c7432b5bfe2ac7"


def test_each_feature_of_a_body_can_be_tried_alone():
    named = {"role": "user", "name": "Ann", "content": "A secret."}
    alone = dict(chat.PROTOCOL.features(TOOLS | {"messages": [*TOOLS["messages"], named]}))
    assert list(alone)[2:] == [
        "tools",
        "tool_choice=required",
        "seed",
        "tool results",
        "name in messages",
    ]
    assert alone["tool_choice=required"] == {"tools": TOOLS["tools"], "tool_choice": "required"}
    assert alone["name in messages"] == {"messages": [named | {"content": "Hi"}]}


def test_the_model_ends_tool_calls_json_and_text_with_stop_strings(tmp_path):
    def open_ended(records, **settings):
        workload = load(write_log(tmp_path, records), **settings)
        return [request.body.open_ended for request in workload.requests], workload.ignore_eos

    assert open_ended([PLAIN, TOOLS, SCHEMA, COMPLETION]) == ([False, True, True, True], True)
    assert open_ended([TOOLS]) == open_ended([PLAIN], ignore_eos=False) == ([True], False)
    assert open_ended([TOOLS], ignore_eos=True) == ([False], True)


def test_a_frozen_log_keeps_its_bodies_and_any_field_changes_its_hash(tmp_path):
    workload = load(write_log(tmp_path, EVERY_KIND))
    freeze(workload, tmp_path / "frozen.jsonl")
    assert load(tmp_path / "frozen.jsonl") == workload
    other = [TOOLS | {"seed": 8} if body is TOOLS else body for body in EVERY_KIND]
    assert load(write_log(tmp_path, other)).hash != workload.hash


def test_the_tools_that_bodies_share_count_as_reusable(tmp_path):
    lines = [TOOLS | {"messages": [{"role": "user", "content": word}]} for word in ("a", "b")]
    summary = inspect(WorkloadSpec(name=str(write_log(tmp_path, lines))), None, 0, None)
    assert summary.reuse_share == pytest.approx(0.5, abs=0.02)


def test_clipping_a_body_cuts_its_texts_and_keeps_its_calls(tmp_path):
    long = TOOLS | {"max_tokens": 8}
    long["messages"] = [*TOOLS["messages"], {"role": "user", "content": "Go on. " * 200}]
    (request,) = load(write_log(tmp_path, [long]), context=128, overflow="clip").requests
    messages = request.body.fields()["messages"]
    assert request.total_tokens <= 128 and request.body.fields()["tools"] == TOOLS["tools"]
    assert messages[1] == TOOLS["messages"][1] and messages[3]["content"].startswith("Go on.")


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        (PLAIN | {"temperature": float("nan")}, {}, "line 2: its body has NaN"),
        (PLAIN | {"max_tokens": "many"}, {}, "line 2: max_tokens"),
        ({"body": "{cut off"}, {}, "line 2: its body is .* not a JSON object"),
        ({"model": "gpt"}, {}, "line 2: it has no request body"),
        ({"model": "gpt", "input": 3}, {}, "line 2: its route takes text or token ids"),
        (PLAIN, {"bodies": "verbatim", "output_cap": 2}, "changes nothing in a body"),
        (PLAIN, {"bodies": "verbatim", "scale": 0.5}, "cannot be scaled"),
        (PLAIN, {"batch_size": 2}, "bodies=text"),
        (PLAIN, {"images": 1}, "has its own pictures"),
    ],
)
def test_a_mistake_is_named(tmp_path, record, settings, message):
    with pytest.raises(WorkloadError, match=message):
        load(write_log(tmp_path, [PLAIN, record]), **settings)


@pytest.mark.parametrize("when", [lambda n: {}, lambda n: {"timestamp": n}])
def test_memory_does_not_grow_with_a_log(tmp_path, monkeypatch, when):
    monkeypatch.setattr(reuse, "TEXT_BLOCKS_KEPT", 256)
    monkeypatch.setattr(json_stream, "CHUNK_CHARS", 4096)

    def peak_bytes(count):
        lines = (
            PLAIN | {"messages": [{"role": "user", "content": f"{n} " * 300}]} | when(n)
            for n in range(count)
        )
        path = write_log(tmp_path, lines)
        tracemalloc.start()
        try:
            assert inspect(WorkloadSpec(name=str(path)), 8, 0, None).fitted.requests == 8
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(600) - peak_bytes(300) < 300 * 400  # A body has 1,200 bytes.


@pytest.mark.parametrize(
    "record",
    [
        lambda body: body,
        lambda body: {"url": "https://api.anthropic.com/v1/messages?beta=true", "body": body},
        lambda body: {"path": "/messages", "request": json.dumps(body)},
        lambda body: {"custom_id": "1", "params": body},
        lambda body: {"timestamp": 1, "request": json.dumps(body)},
        lambda body: {"timestamp": 1, "usage": {"output_tokens": 3}} | body,
    ],
)
def test_a_log_of_messages_requests_stays_on_that_route(tmp_path, record):
    workload = load(write_log(tmp_path, [record(PLAIN), record(AGENT)]))
    assert bodies(workload) == [PLAIN, AGENT]
    assert [request.body.route for request in workload.requests] == ["messages"] * 2
    text = workload.requests[1].own_text
    assert all(part in text for part in ("Be brief.", "input_schema", "It rains.", '"city":"Oslo"'))


def test_other_routes_and_chats_are_not_taken_for_messages(tmp_path):
    urls = ["/v1/messages/count_tokens", "/v1/threads/7/messages"]
    others = [{"url": url, "body": AGENT} for url in urls]
    workload = load(write_log(tmp_path, [*others, AGENT, TOOLS, PLAIN]))
    assert [request.body.route for request in workload.requests] == ["messages", "chat", "chat"]


def test_a_request_with_a_thinking_budget_keeps_its_limit(tmp_path):
    thinks = PLAIN | {"system": "Think.", "max_tokens": 2000, "usage": {"output_tokens": 9}}
    budget = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    workload = load(write_log(tmp_path, [thinks, thinks | budget]))
    assert [request.output_tokens for request in workload.requests] == [9, 2000]


def test_a_log_of_usage_counts_the_cached_tokens_once(tmp_path):
    cache = {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 30}
    usages = [
        {"input_tokens": 70} | cache,
        {"input_tokens": 0} | cache,
        {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900}} | cache,
    ]
    log = write_log(tmp_path, [{"usage": usage | {"output_tokens": 5}} for usage in usages])
    assert [request.input_tokens for request in load(log).requests] == [1000, 930, 1000]


@pytest.mark.parametrize("record", [AGENT, {"url": "/v1/messages", "body": AGENT}])
def test_the_text_of_a_messages_log_can_go_to_any_endpoint(tmp_path, record):
    (request,) = load(write_log(tmp_path, [record]), bodies="text").requests
    assert request.body is None and "Is it raining" in request.own_text
