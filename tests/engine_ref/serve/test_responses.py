"""What a client sees, with a model whose every token is known."""

import socket
import threading

import pytest

from tests.engine_ref.serve.servers import CHAT, EOS, RIVAL, TEXT, events_of, next_event

HELLO = [{"role": "user", "content": "hello"}]
AWKWARD = 'a "b" \\ 100%d \r\n\r\ndata: é🦙'


def choices_of(events, index=0):
    return [each for event in events for each in event["choices"] if each["index"] == index]


def text_of(events, index=0):
    choices = choices_of(events, index)
    return "".join(
        each["delta"]["content"] if "delta" in each else each["text"] for each in choices
    )


def test_any_text_survives_both_routes_streamed_or_not(server):
    server.say(AWKWARD, then=[EOS])
    [whole] = server.ok(TEXT, prompt="x", max_tokens=99)["choices"]
    assert (whole["text"], whole["finish_reason"]) == (AWKWARD, "stop")
    [chat] = server.ok(CHAT, messages=HELLO)["choices"]
    assert chat["message"] == {"role": "assistant", "content": AWKWARD}
    assert text_of(server.stream(TEXT, prompt="x", max_tokens=99)) == AWKWARD
    assert text_of(server.stream(CHAT, messages=HELLO)) == AWKWARD


def test_each_token_is_sent_before_the_next_is_made(server):
    script = server.say(" a🦙")
    server.model.gate = threading.Semaphore(0)
    options = {"include_usage": True, "continuous_usage_stats": True}
    call = {"prompt": [5, 6], "max_tokens": 5, "return_token_ids": True, "stream_options": options}
    with server.open(TEXT, **call) as response:
        events = []
        for _ in script:
            server.model.gate.release()
            events.append(next_event(response))
        usage, done = events_of(response)
    choices = choices_of(events)
    assert [each["text"] for each in choices] == [" a", "", "", "", "🦙"]
    assert [each["token_ids"] for each in choices] == [[token] for token in script]
    assert [each["finish_reason"] for each in choices] == [None] * 4 + ["length"]
    assert [each.get("prompt_token_ids") for each in choices] == [[5, 6]] + [None] * 4
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 4, 5]
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 7, "[DONE]")


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("b c", " a ", "stop"),  # Begins inside one token, and ends in the next.
        (["zzz", "c"], " a b ", "stop"),
        (" a", "", "stop"),
        (" d!", " a b c d", "length"),  # What was held back in vain comes out at the end.
    ],
)
def test_a_stop_string_never_leaks_into_the_stream(server, stop, text, reason):
    server.say(" a b c d")
    server.model.step_s = 0.002
    call = {"prompt": "x", "max_tokens": 4, "stop": stop}
    [whole], events = server.ok(TEXT, **call)["choices"], server.stream(TEXT, **call)
    assert whole["text"] == text_of(events) == text
    assert whole["finish_reason"] == choices_of(events)[-1]["finish_reason"] == reason


def test_a_stop_string_ends_the_work_in_the_core_and_waits_for_min_tokens(server):
    server.say(" a b")
    server.model.step_s = 0.005
    reply = server.ok(TEXT, prompt="x", max_tokens=90_000, stop="b", min_tokens=2, n=2)
    assert [each["text"] for each in reply["choices"]] == [" a b a "] * 2
    assert reply["usage"]["completion_tokens"] == 8
    server.wait_until_empty()
    assert server.metrics()["aborted_total"] == 2


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({}, " a b c", None),
        ({"stop": "<|im_start|>"}, " a", "<|im_start|>"),
        ({"stop": ["zzz", "a<|im_start|> b"]}, " ", "a<|im_start|> b"),
        ({"stop": "<|im_start|> c"}, " a b c", None),
        ({"stop": "<|im_start|>", "min_tokens": 2}, " a b c", None),
        ({"skip_special_tokens": False}, " a<|im_start|> b c", None),
        ({"skip_special_tokens": False, "stop": "start"}, " a<|im_", "start"),
    ],
)
def test_a_special_token_can_stop_the_text_or_be_shown_in_it(server, fields, text, stop_reason):
    server.say(" a<|im_start|> b c")
    call = {"prompt": "x", "max_tokens": 4, "n": 2, **fields}
    events = server.stream(TEXT, **call)
    for index, whole in enumerate(server.ok(TEXT, **call)["choices"]):
        assert whole["text"] == text_of(events, index) == text
        assert whole.get("stop_reason") == stop_reason


def test_a_stop_token_is_counted_but_not_shown(server):
    first, second = server.say(" a b")
    reply = server.ok(TEXT, prompt="x", stop_token_ids=[second], return_token_ids=True)
    [choice] = reply["choices"]
    assert (choice["text"], choice["stop_reason"]) == (" a", second)
    assert choice["token_ids"] == [first, second]


def test_invalid_utf8_from_the_model_becomes_a_replacement_character(server):
    half_a_llama = server.tokenizer.encode("🦙")[:2]
    server.model.script = [*half_a_llama, *server.tokenizer.encode(" a")]
    assert text_of(server.stream(TEXT, prompt="x", max_tokens=5)) == "\ufffd a\ufffd"


def test_several_prompts_number_their_choices_in_order(server):
    server.say(" a b")
    call = {"prompt": [" c", " d e"], "n": 2, "max_tokens": 2, "echo": True}
    expected = [" c a b", " c a b", " d e a b", " d e a b"]
    reply, events = server.ok(TEXT, **call), server.stream(TEXT, **call)
    assert [(each["index"], each["text"]) for each in reply["choices"]] == list(enumerate(expected))
    assert [text_of(events, index) for index in range(4)] == expected
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 8)


def test_logprobs_take_openais_two_shapes(server):
    server.say(" aé b")
    rival = server.tokenizer.decode([RIVAL])
    text = server.ok(TEXT, prompt="x", max_tokens=4, logprobs=2)["choices"][0]["logprobs"]
    assert text["tokens"] == [" a", "bytes:\\xc3", "bytes:\\xa9", " b"]
    assert text["text_offset"] == [0, 2, 3, 3]
    assert text["token_logprobs"] == [-0.5] * 4
    assert text["top_logprobs"][0] == {" a": -0.5, rival: -1.5}

    events = server.stream(CHAT, messages=HELLO, max_tokens=4, logprobs=True, top_logprobs=2)
    content = [entry for each in choices_of(events)[1:] for entry in each["logprobs"]["content"]]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == " aé b"
    assert [entry["token"] for entry in content[0]["top_logprobs"]] == [" a", rival]


def test_the_prefix_cache_is_reported_salted_and_reset(server):
    def cached(**fields):
        usage = server.ok(TEXT, prompt=list(range(300, 340)), max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="mine"), cached(cache_salt="mine")] == [
        0,
        32,
        0,
        32,
    ]
    server.ok("/reset_prefix_cache")
    assert cached() == 0


def test_the_core_hears_of_tenant_priority_and_sampling(server, monkeypatch):
    heard, add = [], server.engine.add
    monkeypatch.setattr(server.engine, "add", lambda *given: (heard.append(given[0]), add(*given)))
    fields = {"user": "team-a", "priority": -3, "logit_bias": {"7": 2}, "presence_penalty": 1}
    server.ok(
        CHAT, messages=HELLO, max_completion_tokens=2, seed=None, tools=[], store=True, **fields
    )
    [request] = heard
    assert (request.tenant, request.priority) == ("team-a", -3)
    params = request.params
    assert (params.logit_bias, params.presence_penalty, params.max_tokens) == ({7: 2}, 1, 2)


def test_tokenize_gives_the_ids_that_a_request_would_run(server):
    long_text = " a b" * 3000
    assert server.ok("/tokenize", prompt=long_text)["tokens"] == server.tokenizer.encode(long_text)
    ran = server.ok(CHAT, messages=HELLO, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert server.ok("/tokenize", messages=HELLO)["tokens"] == ran


def test_a_connection_is_reused_after_a_stream(server):
    connection = server.send(TEXT, {"prompt": "x", "stream": True})
    first_socket = connection.sock
    assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")
    connection.request("GET", "/health")
    assert (connection.getresponse().status, connection.sock) == (200, first_socket)
    connection.close()


def test_an_http_10_proxy_gets_a_stream_without_chunks(server):
    body = b'{"prompt": "x", "stream": true}'
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as proxy:
        proxy.sendall(
            b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        _, _, stream = proxy.makefile("rb").read().partition(b"\r\n\r\n")
    assert all(line.startswith(b"data: ") for line in stream.splitlines() if line)
    assert stream.endswith(b"data: [DONE]\n\n")
