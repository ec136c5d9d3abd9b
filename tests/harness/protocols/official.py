"""Decodes a stream with our code and with its API's official client, so that tests can compare."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from harness.protocols.outcome import Outcome
from harness.protocols.registry import PROTOCOLS

GREETING = [{"role": "user", "content": "Hi"}]


@contextmanager
def serving(stream):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(stream)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


def by_anthropic(url):
    import anthropic

    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with (
        anthropic.Anthropic(base_url=url, api_key="x", http_client=direct, max_retries=0) as client,
        client.messages.stream(model="m", max_tokens=9, messages=GREETING) as stream,
    ):
        message = stream.get_final_message()
    usage = message.usage
    cached = usage.cache_read_input_tokens
    return {
        "text": "".join(block.text for block in message.content if block.type == "text"),
        "calls": [(b.name, b.input) for b in message.content if b.type == "tool_use"],
        "input": usage.input_tokens + (cached or 0) + (usage.cache_creation_input_tokens or 0),
        "cached": cached,
        "output": usage.output_tokens,
    }


def by_openai(url):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="x", http_client=direct, max_retries=0) as client:
        *_, last = client.responses.create(model="m", input="Hi", stream=True)
    response = last.response
    calls = [item for item in response.output if item.type == "function_call"]
    return {
        "text": response.output_text,
        "calls": [(call.name, json.loads(call.arguments)) for call in calls],
        "input": response.usage.input_tokens,
        "cached": response.usage.input_tokens_details.cached_tokens,
        "output": response.usage.output_tokens,
    }


def agreed(endpoint, stream):
    """Check that both decode the stream alike, and give what they found."""
    reply = PROTOCOLS[endpoint].decode_stream([(0, stream)], graded=True)
    assert reply.outcome is Outcome.OK, reply.detail
    (message,) = reply.messages
    ours = {
        "text": message.content,
        "calls": [(call.name, json.loads(call.arguments)) for call in message.calls],
        "input": reply.input_tokens,
        "cached": reply.cached_tokens,
        "output": reply.output_tokens,
    }
    with serving(stream) as url:
        assert ours == {"messages": by_anthropic, "responses": by_openai}[endpoint](url)
    return ours


def sse(events):
    return [f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in events]
