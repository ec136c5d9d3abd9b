"""Reads logs of request bodies: OpenAI batch lines, bare bodies, or a gateway's records."""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from workloads.body import (
    LIMIT_KEYS,
    PROMPT_KEYS,
    Body,
    Json,
    as_object,
    dig,
    inputs_of,
    is_structured,
    limit_key,
    objects,
)
from workloads.readers import columns
from workloads.readers.columns import Row, RowError, key_of, quote, token_count
from workloads.readers.cut_prompts import whole
from workloads.readers.fields import DEFAULT_OUTPUT_TOKENS, Fields, valid_text
from workloads.readers.length_traces import Keyed
from workloads.request import Request

# How the URL in a log ends, and the protocol that such a record is written in.
ROUTE_ENDS = {
    "chat/completions": "chat",
    "completions": "completions",
    "embeddings": "embeddings",
    "responses": "responses",
    "v1/messages": "messages",
}
WRAPPERS = ("body", "request", "requestbody", "payload", "proxyserverrequest")
URLS = ("url", "path", "endpoint", "route", "requesturl", "requestpath")
ANSWER_LENGTHS = (*columns.OUTPUT, "responseusagecompletiontokens", "responseusageoutputtokens")
# What a gateway writes beside a body's own fields.
LOG_KEYS = {
    *("id", "requestid", "customid", "method", "response", "status", "statuscode"),
    *("usage", "usagemetadata", "usagedetails"),
}
# Some gateways take these in a body. A workload is stored, and they were meant for another server.
CREDENTIALS = {"apikey", "authorization", "headers", "extraheaders"}
# With any of these the model must be left to end its reply.
ENDING_KEYS = (
    "stop",
    "stop_sequences",
    "grammar",
    "structured_outputs",
    "guided_choice",
    "guided_regex",
)
# No table of prompts has these.
BODY_KEYS = {
    *ENDING_KEYS,
    *("tools", "tool_choice", "functions", "response_format", "json_schema", "guided_json"),
    *("stream", "temperature", "top_p", "logit_bias", "encoding_format"),
    *("presence_penalty", "frequency_penalty", "max_output_tokens"),
}
RESPONSES_KEYS = {*BODY_KEYS, "instructions", "text", "reasoning"} - {"encoding_format"}
# All that a request to complete or embed, with no limit and no sampling, is likely to hold.
MODEST_KEYS = {
    *("model", "prompt", "input", "user", "seed", "n", "dimensions", *URLS),
    *(*columns.TIME, *columns.TENANT, *LOG_KEYS - {"response"}),
}
# Beside `messages`, only Anthropic's API has these fields and these kinds of content block.
ANTHROPIC_KEYS = {"system", "stop_sequences", "anthropic_version", "output_config"}
ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")
# The fields that OpenAI's chat and Anthropic's API have in common.
SHARED_KEYS = {
    *("model", "messages", "max_tokens", "stream", "temperature", "top_p", "top_k"),
    *("metadata", "thinking"),
}
OWN_END_NOTE = (
    "Engines may generate different amounts, because the model's own end token stops {:,} of "
    "the requests."
)
_BODY_AS_TEXT = re.compile(r'\{.*"(messages|prompt|input)"\s*:', re.DOTALL)


def is_body(row: Row) -> bool:
    """Say whether a row is a request body. A `model` is not enough, as datasets have one too."""
    if {"customid", "paramsmessages"} <= row.keys():  # A line of an Anthropic batch.
        return True
    paths = [name.split(".") for name in row.names.values()]
    if any(key_of(path[0]) in WRAPPERS and path[-1] in PROMPT_KEYS for path in paths):
        return True
    if any(_BODY_AS_TEXT.match(str(row[key])) for key in WRAPPERS if key in row):
        return True
    keys, messages = set(row.record or ()), objects(row.get("messages"))
    if keys.isdisjoint(PROMPT_KEYS):
        return False
    if not keys.isdisjoint(BODY_KEYS) or any(map(_is_rich, messages)):
        return True
    if "model" not in keys or any(key_of(key) in columns.OUTPUT for key in keys):
        return False
    if not keys.isdisjoint(LIMIT_KEYS):
        return True
    if messages:
        return messages[-1].get("role") != "assistant"
    return all(key_of(key) in MODEST_KEYS for key in keys)


def is_anthropic_log(sample: list[Row]) -> bool:
    """Say whether some chats in the sample are Anthropic's, and none is clearly OpenAI's."""
    chats = [chat for row in sample if (chat := _sampled_chat(row))]
    own = [is_anthropic(chat) for chat in chats]
    return any(own) and all(a or _suits_both_apis(chat) for a, chat in zip(own, chats, strict=True))


def _sampled_chat(row: Row) -> Json:
    """Rebuild the top level of a chat body from a sample's row, which has only dotted names."""
    for key in WRAPPERS:
        if isinstance(text := row.get(key), str):
            body = as_object(valid_text(text).encode())
            return body if "messages" in body else {}
    name = next((name for name in row.names.values() if name.split(".")[-1] == "messages"), None)
    if name is None:
        return {}
    prefix = name.removesuffix("messages")
    inner = {
        name.removeprefix(prefix).partition(".")[0]: row.get(key)
        for key, name in row.names.items()
        if name.startswith(prefix)
    }
    about = LOG_KEYS | {*URLS, *columns.TIME, *columns.TENANT, *columns.CLASS, *columns.SESSION}
    return {name: value for name, value in inner.items() if key_of(name) not in about}


def read_body(row: Row, fields: Fields, plain_chat: str = "chat") -> Iterator[Keyed]:
    """Read one record. `plain_chat` is the protocol of a chat that would suit either API."""
    url = row.take(URLS)
    if url is not None and _named_route(url) is None:
        fields.tally[
            "Records left out because their route neither generates nor embeds: {:,}."
        ] += 1
        row.clear()
        return
    request = fields.request(row, input_tokens=0, output_tokens=0)
    logged_tokens = fields.logged_input(row)
    logged = _without_credentials(_take_body(row), fields)
    route = _named_route(url) or _implied_route(logged, plain_chat)
    body = Body(
        route=route, json=_encoded(logged, fields), verbatim=fields.spec.bodies == "verbatim"
    )
    if route == "embeddings":
        inputs = _input_lengths(logged, fields)
        body = replace(body, open_ended=True, unlimited=True)
        request = replace(request, body=body, input_tokens=sum(inputs), inputs=inputs)
    elif route == "completions":
        request = replace(request, input_tokens=sum(_input_lengths(logged, fields)))
        request = _with_output(request, body, logged, row, fields)
    else:
        request = fields.counter.measure(_with_output(request, body, logged, row, fields))
    yield None, whole(request, logged_tokens, fields)


def _is_rich(message: Json) -> bool:
    parts = objects(message.get("content"))
    calls = "tool_calls" in message or message.get("role") in ("tool", "function")
    return calls or any(part.get("type") not in ("text", None) for part in parts)


def _take_body(row: Row) -> Json:
    """Remove the body from the row. What remains describes the request, and is not sent."""
    record, path = row.record or {name: row.get(key) for key, name in row.names.items()}, []
    while wrapper := _wrapper(record):
        record = _unwrapped(record[wrapper], wrapper)
        path.append(wrapper.casefold())
    if path:
        row.discard(path[0] if key_of(path[0]) in row else ".".join(path))
        return record
    used = {name for key, name in row.names.items() if key not in row}
    about = LOG_KEYS | {*columns.INPUT, *columns.OUTPUT}
    body = {
        name: part
        for name, part in record.items()
        if name not in used and key_of(name) not in about
    }
    for key, name in row.names.items():
        if name.partition(".")[0] in body:
            row.pop(key, None)
    return body


def _wrapper(record: Json) -> str | None:
    """Find the field that holds the body. A gateway may also repeat the prompt beside it."""
    names = [name for name in record if key_of(name) in WRAPPERS]
    if "custom_id" in record and _has_prompt(record.get("params")):
        names.append("params")
    if _has_prompt(record):
        return next((name for name in names if _has_prompt(record[name])), None)
    if not names:
        raise RowError("it has no request body with messages, a prompt or an input.")
    return names[0]


def _has_prompt(value: object) -> bool:
    return isinstance(value, dict) and any(key in value for key in PROMPT_KEYS)


def _without_credentials(logged: Json, fields: Fields) -> Json:
    kept = {name: part for name, part in logged.items() if key_of(name) not in CREDENTIALS}
    note = "Bodies whose API key or headers are neither sent nor stored: {:,}."
    fields.tally[note] += len(kept) < len(logged)
    return kept


def _unwrapped(value: Any, name: str) -> Json:
    """Give the body as an object. Some gateways log it as a string."""
    try:
        inner = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        inner = None
    if not isinstance(inner, dict):
        raise RowError(f"its {name} is {quote(value)}, which is not a JSON object.")
    return inner


def _encoded(logged: Json, fields: Fields) -> str:
    try:
        text = json.dumps(logged, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, RecursionError):
        raise RowError("its body has NaN or an infinite number, or is nested too deep.") from None
    valid = valid_text(text)
    fields.tally["Bodies with half of a surrogate pair, sent as '?': {:,}."] += valid != text
    return valid


def _named_route(url: object) -> str | None:
    path = str(url).partition("?")[0].strip().rstrip("/").lower()
    path = "v1/" + path.lstrip("/")  # Other APIs have routes that end in /messages too.
    return next((route for end, route in ROUTE_ENDS.items() if path.endswith(end)), None)


def _implied_route(logged: Json, plain_chat: str) -> str:
    if "messages" in logged:
        if is_anthropic(logged):
            return "messages"
        return plain_chat if _suits_both_apis(logged) else "chat"
    if "prompt" in logged:
        return "completions"
    generates = objects(logged.get("input")) or not RESPONSES_KEYS.isdisjoint(logged)
    return "responses" if generates else "embeddings"


def is_anthropic(logged: Json) -> bool:
    blocks = [b for turn in objects(logged.get("messages")) for b in objects(turn.get("content"))]
    return (
        not ANTHROPIC_KEYS.isdisjoint(logged)
        or any("input_schema" in tool for tool in objects(logged.get("tools")))
        or any(
            b.get("type") in ANTHROPIC_BLOCKS or "source" in b or "signature" in b for b in blocks
        )
    )


def _suits_both_apis(logged: Json) -> bool:
    turns = objects(logged["messages"])
    plain = all(turn.get("role") in ("user", "assistant") and not _is_rich(turn) for turn in turns)
    return plain and "max_tokens" in logged and SHARED_KEYS.issuperset(logged)


def _input_lengths(logged: Json, fields: Fields) -> tuple[int, ...]:
    inputs = inputs_of(logged)
    if not all(isinstance(each, str | list) for each in inputs):
        raise RowError(f"its route takes text or token ids, and it has {quote(inputs[0])}.")
    return tuple(
        fields.counter.count(valid_text(each)) if isinstance(each, str) else len(each)
        for each in inputs
    )


def _with_output(request: Request, body: Body, logged: Json, row: Row, fields: Fields) -> Request:
    """Set the output length. A plain request runs as long as its logged answer, or to its limit."""
    key = limit_key(logged)
    limit = None if key is None or logged[key] == -1 else token_count(logged[key], key, ".")
    if body.verbatim or _ends_itself(logged, body.route, fields.spec.ignore_eos):
        fields.tally[OWN_END_NOTE] += 1
        body = replace(body, open_ended=True, unlimited=limit is None)
    elif (answered := _logged_answer(row, fields)) is not None:
        fields.tally["Requests that run as long as their logged answer: {:,}."] += 1
        limit = token_count(answered, "the output length", ".")
    elif fields.spec.output_len is None:
        length = "their limit" if limit else f"{DEFAULT_OUTPUT_TOKENS} tokens, having no limit"
        fields.tally[
            f"Requests that run to {length} (ignore_eos=false lets the model end them): {{:,}}."
        ] += 1
    output_tokens = DEFAULT_OUTPUT_TOKENS if limit is None else limit
    return replace(request, body=body, output_tokens=output_tokens)


def _logged_answer(row: Row, fields: Fields) -> object:
    tokens = fields.logged_output(row)
    return row.take(ANSWER_LENGTHS) if tokens is None else tokens


def _ends_itself(logged: Json, route: str, ignore_eos: bool | None) -> bool:
    """Say whether the model must end the reply. More tokens would spoil a tool call or JSON."""
    wanted = logged.get("ignore_eos", ignore_eos)
    if wanted is not None:
        return not wanted
    # A limit under the thinking budget would be refused.
    thinks = route == "messages" and dig(logged, "thinking", "budget_tokens") is not None
    return thinks or is_structured(logged) or any(map(logged.get, ENDING_KEYS))
