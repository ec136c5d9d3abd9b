"""A server that holds: bad requests, full queues, slow readers and clients that leave."""

import http.client
import json
import socket
import threading
from contextlib import closing

import pytest

from engine_ref.errors import RequestError
from engine_ref.serve import responses
from engine_ref.serve.protocol import MAX_BODY_BYTES
from tests.engine_ref.serve.servers import CHAT, CONTEXT, TEXT, events_of, eventually, next_event

ENDLESS = {"prompt": "x", "max_tokens": CONTEXT - 1}
HELLO = [{"role": "user", "content": "hello"}]
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]

BAD_REQUESTS = [
    (TEXT, b"", 400, "JSON"),
    (TEXT, b'{"prompt": ', 400, "JSON"),
    (TEXT, b"[1]", 400, "JSON object"),
    (TEXT, b'{"prompt": "caf\xe9"}', 400, "JSON"),
    (TEXT, b'{"prompt": "\\ud83e"}', 400, "JSON"),
    (TEXT, b'{"prompt": "x", "temperature": NaN}', 400, "JSON"),
    (TEXT, b'{"prompt": ' + b"[" * 100_000, 400, "JSON"),
    (TEXT, b" " * (MAX_BODY_BYTES + 1), 413, "4 MiB"),
    (TEXT, {}, 400, "prompt"),
    (TEXT, {"prompt": ""}, 400, "empty"),
    (TEXT, {"prompt": []}, 400, "empty"),
    (TEXT, {"prompt": ["x", 5]}, 400, "one or the other"),
    (TEXT, {"prompt": [1.5]}, 400, "prompt[0]"),
    (TEXT, {"prompt": [4096], "stream": True}, 400, "vocabulary"),
    (TEXT, {"prompt": [[5], [-1]]}, 400, "vocabulary"),
    (TEXT, {"prompt": [10**30]}, 400, "vocabulary"),
    (TEXT, {"prompt": ["x"] * 1025}, 400, "1,024"),
    (TEXT, {"prompt": "x", "max_tokens": CONTEXT, "stream": True}, 400, "context"),
    (TEXT, {"prompt": "x", "max_tokens": 0}, 400, "max_tokens"),
    (TEXT, {"prompt": "x", "temperature": -1}, 400, "temperature"),
    (TEXT, {"prompt": "x", "temperature": "hot"}, 400, "temperature"),
    (TEXT, {"prompt": "x", "seed": 2**64}, 400, "seed"),
    (TEXT, {"prompt": "x", "n": 9}, 400, "max_num_seqs"),
    (TEXT, {"prompt": "x", "n": 10**9}, 400, "sequences"),
    (TEXT, {"prompt": "x", "beam_width": 9}, 400, "max_num_seqs"),
    (TEXT, {"prompt": "x", "logit_bias": {"word": 1}}, 400, "logit_bias"),
    (TEXT, {"prompt": "x", "logit_bias": {"4096": 1}}, 400, "vocabulary"),
    (TEXT, {"prompt": "x", "logit_bias": dict.fromkeys(range(1025), 1)}, 400, "1,024"),
    (TEXT, {"prompt": "x", "stop_token_ids": list(range(257))}, 400, "256"),
    (TEXT, {"prompt": "x", "stop": ["a"] * 33}, 400, "stop"),
    (TEXT, {"prompt": "x", "max_tokens": 999, "sample_logits": 4096}, 400, "sample_logits"),
    (TEXT, {"prompt": "x", "length_penalty": 2}, 400, "length_penalty"),
    (TEXT, {"prompt": "x", "beam_width": 2, "temperature": 0.7}, 400, "temperature"),
    (TEXT, {"prompt": "x", "stream_options": {"usage": True}}, 400, "`usage`"),
    ("/v1/models/other", None, 404, "'tiny'"),
    (TEXT, {"prompt": "x", "best_of": 2}, 400, "best_of"),
    (TEXT, {"prompt": "x", "temprature": 0}, 400, "temprature"),
    (TEXT, {"prompt": "x", "model": "other"}, 404, "'tiny'"),
    (TEXT, {"messages": HELLO}, 400, "/v1/chat/completions"),
    (CHAT, {"prompt": "x"}, 400, "/v1/completions"),
    (CHAT, {"messages": []}, 400, "empty"),
    (CHAT, {"messages": [{"content": "x"}]}, 400, "role"),
    (CHAT, {"messages": PICTURE}, 400, "text, and no 'image_url'"),
    (CHAT, {"messages": [{**HELLO[0], "name": "Ada"}]}, 400, "'name'"),
    (CHAT, {"messages": HELLO * 10_001}, 400, "10,000"),
    (CHAT, {"messages": HELLO, "chat_template_kwargs": {"think": True}}, 400, "'think'"),
    (CHAT, {"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2}, 400, "differ"),
    (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "logprobs"),
    (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools"),
    (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, 400, "no place for tools"),
    (CHAT, {"messages": HELLO, "guided_regex": "a"}, 400, "guided_regex"),
    ("/v1/embeddings", {}, 404, "/v1/embeddings"),
    (TEXT, None, 405, "GET"),
    ("/start_profile", {}, 404, "--profile-dir"),
]


def test_a_bad_request_is_told_why_and_harms_no_other(server):
    server.say(" a")
    server.model.gate = threading.Semaphore(0)
    with server.open(TEXT, prompt="x", max_tokens=3) as bystander:
        for path, body, expected, cause in BAD_REQUESTS:
            status, reply = server.call(path, body)
            assert status == expected, reply
            assert reply["error"]["code"] in (None, "model_not_found")
            assert cause in reply["error"]["message"]
        server.model.open_gate()
        assert (
            "".join(event["choices"][0]["text"] for event in events_of(bystander)[:-1]) == " a" * 3
        )
    server.wait_until_empty()


def test_a_body_of_unstated_length_meets_the_same_limit(server):
    assert server.call(TEXT, iter([b" " * MAX_BODY_BYTES, b"{}"]))[0] == 413


HUGE = "a b " * 1_000_000


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (TEXT, {"prompt": HUGE}, "exceed the context"),
        (TEXT, {"prompt": [HUGE[:400_000]] * 10}, "exceed the context"),
        (CHAT, {"messages": [{"role": "user", "content": HUGE}]}, "exceed the context"),
        ("/tokenize", {"prompt": HUGE}, "at most 131,072"),
    ],
)
def test_a_huge_prompt_is_refused_after_reading_little_of_it(
    server, monkeypatch, path, body, cause
):
    read, encode = [], server.tokenizer.encode
    monkeypatch.setattr(
        server.tokenizer,
        "encode",
        lambda text, *rest: read.append(len(text)) or encode(text, *rest),
    )
    status, reply = server.call(path, body)
    assert status == 400 and cause in reply["error"]["message"]
    assert max(read) < 20_000 and sum(read) < 300_000


def test_a_long_prompt_that_just_fits_is_not_refused(server):
    word = server.tokenizer.decode([4000])  # Pieces end inside it, and so count too many tokens.
    reply = server.ok(TEXT, prompt=word * (CONTEXT - 1), max_tokens=1)
    assert reply["usage"]["prompt_tokens"] == CONTEXT - 1


def test_what_only_the_core_can_refuse_reaches_the_client(server, monkeypatch):
    def refuse(request, matcher):
        raise RequestError("No room.")

    monkeypatch.setattr(server.engine, "add", refuse)
    assert server.call(TEXT, {"prompt": "x"})[0] == 400
    assert server.stream(TEXT, prompt="x")[0]["error"]["message"] == "No room."


def test_the_key_covers_every_route_but_health(start_server):
    server = start_server(api_key="sésame")
    routes = {
        (route.method, route.resource.canonical) for route in server.runner.app.router.routes()
    }
    assert len(routes) >= 10
    for method, path in routes | {("GET", "/unknown")}:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            with closing(server.send(path, headers=headers, method=method)) as connection:
                assert connection.getresponse().status == (200 if path == "/health" else 401)
    assert server.call(TEXT, {"prompt": "x"}, {"Authorization": "bearer sésame".encode()})[0] == 200


def test_a_full_queue_answers_429_until_there_is_room(start_server):
    server = start_server(max_num_seqs=2, max_queue=1)
    server.model.step_s = 0.005
    with server.open(TEXT, **ENDLESS, n=2), server.open(TEXT, **ENDLESS):
        assert server.call(TEXT, {"prompt": "x"})[0] == 429
    server.wait_until_empty()
    server.ok(TEXT, prompt="x")
    assert server.metrics()["rejected_total"] == 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_the_blocks(server, stream):
    server.model.step_s = 0.005
    with closing(server.send(TEXT, {**ENDLESS, "n": 2, "stream": stream})):
        eventually(lambda: server.metrics()["running"] == 2)
    server.wait_until_empty()
    assert server.metrics()["aborted_total"] == 2
    server.engine.check()


def test_a_client_that_leaves_before_the_headers_is_no_error(server, caplog, monkeypatch):
    requests = server.api.inputs.requests

    async def leave_meanwhile(*arguments):
        [handler] = server.runner.server.connections
        handler.transport.close()  # As the event loop does when it reads the client's goodbye.
        return await requests(*arguments)

    monkeypatch.setattr(server.api.inputs, "requests", leave_meanwhile)
    with pytest.raises(ConnectionError):
        server.call(TEXT, {"prompt": "x", "stream": True})
    server.wait_until_empty()
    assert not caplog.records


def test_a_slow_reader_stalls_nobody_and_its_tokens_merge(server):
    server.say(" a")
    server.model.step_s = 0.0001
    with closing(http.client.HTTPConnection("127.0.0.1")) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", server.port))
        connection.request("POST", TEXT, json.dumps({**ENDLESS, "stream": True}))
        slow = connection.getresponse()
        [handler] = [each for each in server.runner.server.connections if each.transport]
        unsent = handler.transport.get_write_buffer_size
        eventually(lambda: unsent() > responses.SLOW_READER_BYTES)
        stalled_at = unsent()

        assert server.ok(TEXT, prompt="x", max_tokens=1000)["choices"][0]["text"] == " a" * 1000
        assert unsent() < stalled_at + responses.SLOW_READER_BYTES
        texts = (next_event(slow)["choices"][0]["text"] for _ in range(10_000))
        assert any(len(text) > 1000 for text in texts)


def test_a_reader_that_never_reads_is_dropped(server, monkeypatch):
    monkeypatch.setattr(responses, "SLOW_READER_TIMEOUT_S", 0.1)
    with server.open(TEXT, prompt="x", max_tokens=2000, n=8, logprobs=2) as response:
        server.wait_until_empty()
        assert server.metrics()["finished_total"] == 8
        with pytest.raises((OSError, http.client.IncompleteRead)):
            response.read()


def test_requests_wait_outside_until_the_model_has_loaded(start_server):
    server = start_server(loaded=False)
    for status, reply in (server.call("/health"), server.call(TEXT, {"prompt": "x"})):
        assert (status, reply["error"]["message"]) == (503, "The model is still loading.")
    server.core_thread.start()
    eventually(lambda: server.call("/health")[0] == 200)
