"""The stream decoder, on replies captured from real servers and on hostile ones."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.protocols import chat
from harness.protocols.outcome import Outcome
from harness.protocols.sse import MAX_EVENT_BYTES, EventParser

decode = chat.PROTOCOL.decode_stream
CAPTURES = Path(__file__).parent / "captures"
VLLM, LLAMA = "vllm-0.32.0", "llama.cpp-b9222"
BODIES = [path.read_bytes() for path in sorted(CAPTURES.glob("*/*.sse"))]
DONE = b"data: [DONE]\n\n"


def replay(server, name):
    """Each event is a read of its own, and its time is its number."""
    return decode(enumerate(events_of((CAPTURES / server / f"{name}.sse").read_bytes())))


def events_of(body):
    return [part + b"\n\n" for part in body.split(b"\n\n") if part]


def event(index=0, finish=None, **content):
    choice = {"index": index, "finish_reason": finish, **content}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


def usage(tokens):
    return b'data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":%d}}\n\n' % tokens


def at_once(body):
    return decode([(0, body)])


@pytest.mark.parametrize(
    ("server", "name", "counts", "token_events"),
    [
        (VLLM, "completions-stream-usage", (5, 3, 0), [0, 1, 2]),
        (VLLM, "completions-stream-continuous-usage", (5, 3, 0), [0, 1, 2]),
        (VLLM, "chat-stream-usage", (37, 3, 0), [1, 2, 3]),
        (VLLM, "chat-stream-continuous-usage", (37, 3, 0), [1, 2, 3]),
        (VLLM, "chat-utf8-emoji", (31, 4, 0), [1, 2, 3, 4]),
        (VLLM, "special-token-empty-text", (5, 3, 0), [0, 1, 2]),
        (VLLM, "utf8-emoji", (24, 10, 0), list(range(10))),
        (VLLM, "frontend-lag-coalescing", (5, 20, 0), list(range(12))),
        (VLLM, "prefix-2-warm", (300, 1, 256), [0]),
        (LLAMA, "completions-stream-usage", (5, 3, 4), [0, 1, 2]),
        (LLAMA, "chat-stream-usage", (37, 3, 36), [1, 2, 3]),
        (LLAMA, "chat-utf8-emoji", (31, 4, 24), [0]),
        (LLAMA, "chat-special-token-empty-text", (37, 3, 36), [1]),
        (LLAMA, "special-token-empty-text", (5, 3, 4), [0, 1, 2]),
        (LLAMA, "utf8-emoji", (24, 10, 0), [0, 1, 2]),
        (LLAMA, "chat-eos", (37, 8, 36), list(range(1, 9))),
        (LLAMA, "prefix-2-warm", (300, 1, 299), [0]),
    ],
)
def test_a_real_reply_gives_its_usage_and_the_events_with_tokens(
    server, name, counts, token_events
):
    reply = replay(server, name)
    assert reply.outcome is Outcome.OK
    assert (reply.input_tokens, reply.output_tokens, reply.cached_tokens) == counts
    assert reply.times_ns == token_events


@pytest.mark.parametrize(
    ("server", "name", "outcome", "said"),
    [
        (VLLM, "error-bad-token-id", Outcome.ERROR_EVENT, "out of vocabulary"),
        (LLAMA, "kv-pool-exhausted-0", Outcome.ERROR_EVENT, "Context size has been exceeded"),
        (LLAMA, "chat-invalid-utf8", Outcome.ERROR_EVENT, "Failed to parse input"),
        (VLLM, "completions-nonstream", Outcome.MALFORMED_STREAM, '{"id":"cmpl-'),
    ],
)
def test_a_real_failure_under_http_200_is_a_failure(server, name, outcome, said):
    reply = replay(server, name)
    assert reply.outcome is outcome
    assert said in reply.detail


@pytest.mark.parametrize("server", [VLLM, LLAMA])
def test_without_usage_the_text_is_kept_to_be_counted(server):
    reply = replay(server, "chat-stream")
    assert (reply.output_tokens, reply.texts) == (None, ["The capital of"])


def test_a_running_count_is_kept_for_each_chunk():
    assert replay(VLLM, "chat-stream-continuous-usage").running_tokens == [1, 2, 3]


def test_every_full_capture_agrees_with_its_own_last_usage(shared):
    checked = 0
    for command in shared.glob("captures/*/*.cmd"):
        head, _, body = command.with_suffix(".txt").read_bytes().partition(b"\r\n\r\n")
        if b"text/event-stream" not in head or "/v1/" not in command.read_text():
            continue
        payloads = [json.loads(part[6:]) for part in events_of(body) if part != DONE]
        counts = [each["usage"]["completion_tokens"] for each in payloads if each.get("usage")]
        failed = any("error" in each for each in payloads)
        reply = at_once(body)
        assert (reply.outcome is not Outcome.OK) == (failed or counts == [0]), command
        assert reply.output_tokens == (counts[-1] if counts else None), command
        checked += 1
    assert checked > 50


PIECES = st.sampled_from(
    [
        *(b"\n", b"\r", b"\r\n", b"data:", b": ping\n", b"event: error\n", b"\xef\xbb\xbf", DONE),
        *(event(text="🦙"), event(text="", finish="stop"), event(1, text="b"), usage(2)),
    ]
)
ANY_BODY = st.sampled_from(BODIES) | st.lists(PIECES | st.binary(max_size=8)).map(b"".join)


@given(ANY_BODY, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.data())
def test_any_split_of_the_bytes_gives_the_same_reply(body, newline, data):
    body = body.replace(b"\n", newline)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=40)))
    pieces = [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]
    assert decode((0, piece) for piece in pieces) == at_once(body)


@pytest.mark.parametrize("newline", [b"\r\n", b"\r"])
def test_other_line_ends_read_alike_even_a_byte_at_a_time(newline):
    body = (CAPTURES / LLAMA / "utf8-emoji.sse").read_bytes()
    other = body.replace(b"\n", newline)
    assert decode((0, bytes([byte])) for byte in other) == at_once(body)


def test_an_event_has_the_time_of_the_read_that_completed_it():
    first = event(text="a")
    reads = [(10, first[:20]), (20, first[20:] + event(text="b")), (30, event(0, "stop", text="c"))]
    assert decode(reads).times_ns == [20, 20, 30]


def test_comments_pings_stray_lines_and_multi_line_data_are_coped_with():
    body = (
        b"\xef\xbb\xbf: hello\n\nevent: ping\ndata: 12:00\n\nid: 7\nretry: 5\n\x00\xff junk\n\n"
        b'data:{"choices":\n: between\ndata: [{"text": "a\xf0\x9f"}]}\n\n'
    )
    reply = at_once(body + event(0, "stop", text="b").rstrip())
    assert (reply.outcome, reply.texts) == (Outcome.OK, ["a\ufffdb"])


def test_data_lines_are_joined_by_a_newline():
    assert EventParser().feed(b"event: e\ndata: a\ndata:  b\ndata\n\n") == [(b"e", b"a\n b\n")]


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning_content": "Hm"},
        {"reasoning": "Hm"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": ""}}]},
    ],
)
def test_the_first_token_may_come_on_any_channel_but_a_role_is_none(delta):
    chunks = [event(delta={"role": "assistant"}), event(delta=delta), event(0, "stop", delta={})]
    assert decode(enumerate(chunks)).times_ns == [1]


def test_empty_chunks_before_the_first_token_are_not_tokens_if_usage_leaves_no_room():
    chunks = [event(text=""), event(text="a"), event(0, "length", text="b"), usage(2)]
    assert decode(enumerate(chunks)).times_ns == [1, 2]


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        (b"", Outcome.NO_TOKENS),
        (DONE, Outcome.NO_TOKENS),
        (event(0, "length", text="") + usage(0) + DONE, Outcome.NO_TOKENS),
        (event(text="a") + DONE, Outcome.ENDED_EARLY),
        (event(text="a") + b'data: {"choi', Outcome.ENDED_EARLY),
        (event(0, "stop", text="a") + event(1, text="b") + DONE, Outcome.ENDED_EARLY),
        (event(0, "abort", text="a") + DONE, Outcome.ERROR_EVENT),
        (event(0, "stop", text="a") + b"event: error\ndata: oom\n\n", Outcome.ERROR_EVENT),
        (event(text="a") + b'error: {"code":500}\n\n', Outcome.ERROR_EVENT),
        (b"data: [1]\n\n" + event(0, "stop", text="a"), Outcome.MALFORMED_STREAM),
        (b'data: {"error":' + b"[" * 100_000 + b"\n\n", Outcome.MALFORMED_STREAM),
        (event(-1, "stop", text="a"), Outcome.MALFORMED_STREAM),
        (b"<html>Please log in</html>", Outcome.MALFORMED_STREAM),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_stream_that_does_not_end_properly_fails(body, outcome):
    assert at_once(body).outcome is outcome


@pytest.mark.parametrize("piece", [b"x" * 65_536, b"data: " + b"x" * 65_536 + b"\n"], ids=len)
def test_an_endless_line_or_event_is_cut_off_at_the_limit(piece):
    reads = iter([(0, piece)] * 1_000)
    assert decode(reads).outcome is Outcome.OVER_SIZE_LIMIT
    assert 1_000 - len(list(reads)) <= MAX_EVENT_BYTES // 65_536 + 1
