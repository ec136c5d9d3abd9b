"""Writes the mock's replies in each API's format.

It shares no code with the client's decoders, so that a test of one against the other can fail.
"""

import time
from typing import Any, NamedTuple

import msgspec

Json = dict[str, Any]

WORD = " the"


class Counts(NamedTuple):
    prompt: int
    cached: int
    output: int


def event(payload: Json) -> bytes:
    name = f"event: {payload['type']}\n".encode() if "type" in payload else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(payload))


class Completions:
    last_event = b"data: [DONE]\n\n"
    kind = "text_completion"

    def __init__(self, body: Json, model: str, reply_id: str) -> None:
        self.body, self.model, self.id = body, model, reply_id
        self.choices = int(body.get("n") or body.get("beam_width") or 1)

    def opening(self, counts: Counts | None) -> bytes:
        return b""

    def tokens(self, count: int) -> bytes:
        return self._events(count, None)

    def ending(self, length: int, counts: Counts | None) -> bytes:
        wanted = counts and (self.body.get("stream_options") or {}).get("include_usage")
        usage = event(self._envelope([]) | self.usage(counts)) if wanted else b""
        return self._events(0, "length") + usage + self.last_event

    def error(self, message: str) -> bytes:
        return event({"error": {"message": message, "code": 500}}) + self.last_event

    def whole(self, length: int, counts: Counts | None) -> Json:
        choices = [self._choice(i, length, "length", "message") for i in range(self.choices)]
        return self._envelope(choices) | self.usage(counts)

    def usage(self, counts: Counts | None) -> Json:
        if counts is None:
            return {}
        usage = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.output,
            "total_tokens": counts.prompt + counts.output,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
        }
        return {"usage": usage}

    def content(self, text: str, key: str) -> Json:
        return {"text": text}

    def _events(self, tokens: int, reason: str | None) -> bytes:
        choices = (self._choice(i, tokens, reason, "delta") for i in range(self.choices))
        return b"".join(event(self._envelope([choice])) for choice in choices)

    def _choice(self, index: int, tokens: int, reason: str | None, key: str) -> Json:
        content = self.content(WORD * tokens, key)
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _envelope(self, choices: list[Json]) -> Json:
        head = {"id": f"cmpl-{self.id}", "object": self.kind, "created": int(time.time())}
        return head | {"model": self.model, "choices": choices}


class Chat(Completions):
    kind = "chat.completion.chunk"

    def content(self, text: str, key: str) -> Json:
        return {key: {"content": text}}


class Messages(Completions):
    last_event = event({"type": "message_stop"})

    def opening(self, counts: Counts | None) -> bytes:
        message: Json = self.whole(0, counts) | {"content": [], "stop_reason": None}
        block = {"index": 0, "content_block": {"type": "text", "text": ""}}
        start = event({"type": "message_start", "message": message})
        return start + event({"type": "content_block_start"} | block)

    def tokens(self, count: int) -> bytes:
        delta = {"type": "text_delta", "text": WORD * count}
        return event({"type": "content_block_delta", "index": 0, "delta": delta})

    def ending(self, length: int, counts: Counts | None) -> bytes:
        usage = {"usage": {"output_tokens": counts.output}} if counts else {}
        stop = event({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}} | usage)
        return event({"type": "content_block_stop", "index": 0}) + stop + self.last_event

    def error(self, message: str) -> bytes:
        return event({"type": "error", "error": {"type": "api_error", "message": message}})

    def whole(self, length: int, counts: Counts | None) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        content = [{"type": "text", "text": WORD * length}]
        return head | {"content": content, "stop_reason": "max_tokens"} | self.usage(counts)

    def usage(self, counts: Counts | None) -> Json:
        if counts is None:
            return {}
        usage = {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "output_tokens": counts.output,
        }
        return {"usage": usage}


class Responses(Completions):
    last_event = b""

    def opening(self, counts: Counts | None) -> bytes:
        response = self.whole(0, None) | {"status": "in_progress", "output": []}
        part = {"type": "output_text", "text": "", "annotations": []}
        events: list[Json] = [
            {"type": "response.created", "response": response},
            {"type": "response.in_progress", "response": response},
            {"type": "response.output_item.added", "output_index": 0, "item": self._item([])},
            {"type": "response.content_part.added", **self._place(), "part": part},
        ]
        return b"".join(map(event, events))

    def tokens(self, count: int) -> bytes:
        return event({"type": "response.output_text.delta", **self._place(), "delta": WORD * count})

    def ending(self, length: int, counts: Counts | None) -> bytes:
        return event({"type": "response.incomplete", "response": self.whole(length, counts)})

    def error(self, message: str) -> bytes:
        return event({"type": "error", "code": "server_error", "message": message})

    def whole(self, length: int, counts: Counts | None) -> Json:
        part = {"type": "output_text", "text": WORD * length, "annotations": []}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "model": self.model,
            "status": "incomplete",
            "output": [self._item([part])],
        } | self.usage(counts)

    def usage(self, counts: Counts | None) -> Json:
        if counts is None:
            return {}
        usage = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached},
            "output_tokens": counts.output,
            "total_tokens": counts.prompt + counts.output,
        }
        return {"usage": usage}

    def _item(self, parts: list[Json]) -> Json:
        return {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "content": parts}

    def _place(self) -> Json:
        return {"item_id": f"msg_{self.id}", "output_index": 0, "content_index": 0}


EMBEDDINGS_ROUTE = "/v1/embeddings"
FORMATS = {
    "/v1/completions": Completions,
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    EMBEDDINGS_ROUTE: Completions,  # Only for its usage.
}
