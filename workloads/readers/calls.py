"""Defines a logged call to a model, and reads the calls that LiteLLM and Langfuse log.

These logs keep a request in pieces among their own bookkeeping. A reader puts the body together.
"""

import json
import math
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from workloads.body import PROMPT_KEYS, Json, dig, objects
from workloads.readers.columns import Row, RowError, key_of, quote

NO_CALL = "Records left out for not being calls that generate or embed: {:,}."
FAILED = "Calls left out because they failed: {:,}."
FROM_CACHE = "Calls left out because the gateway answered them from its own cache: {:,}."

# The keys of LiteLLM's kinds of call, without the "a" of the asynchronous ones.
_LITELLM_ROUTES = {
    "completion": "chat/completions",
    "textcompletion": "completions",
    "embedding": "embeddings",
    "responses": "responses",
    "anthropicmessages": "v1/messages",
    "generatecontent": "",
    "generatecontentstream": "",
}
# These steer LiteLLM or its client, and so do names that start with "litellm".
_LITELLM_OWN = {
    *("metadata", "proxy_server_request", "secret_fields", "extra_body", "extra_query", "cache"),
    *("timeout", "request_timeout", "stream_timeout", "max_retries", "num_retries", "fallbacks"),
    *("api_base", "api_version", "custom_llm_provider", "guardrails", "tags", "drop_params"),
    *("caching", "no-log", "mock_response", "provider_specific_header", "model_info"),
}
_LITELLM_TENANTS = (
    *("user_api_key_team_alias", "user_api_key_team_id", "team_id", "end_user"),
    *("user_api_key_alias", "user_api_key_user_id", "user"),
)
_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
# The settings of a body, by the keys of the names that tracing libraries give them.
_SETTINGS = {
    key_of(name): name
    for name in (
        *("max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "seed", "stop"),
        *("frequency_penalty", "presence_penalty", "response_format", "reasoning_effort", "n"),
        *("tools", "tool_choice", "parallel_tool_calls", "model"),
    )
} | {"stopsequences": "stop", "maxoutputtokens": "max_tokens"}
_ROLES = {"model": "assistant", "ai": "assistant", "human": "user"}


@dataclass(frozen=True, kw_only=True)
class Call:
    route: str  # How its URL ends, or "" where the body must show that.
    body: Json  # Its prompt is empty where the log has none.
    usage: Json  # Counts, by names that `workloads.usage` knows.
    tenant: object = None
    session: object = None
    identity: str | None = None  # Two records with the same one describe the same call.
    unused: Collection[str] = ()  # The names of the record's other fields.


def record_of(row: Row) -> Json:
    """Give a record's own fields by their keys, whether it is a JSON object or a table's row."""
    named = row.record or {row.names[key]: value for key, value in row.items()}
    record = {key_of(name): value for name, value in named.items() if value not in (None, "")}
    for key in ("modelparameters", "usagedetails"):
        if not isinstance(decoded(value := record.get(key)), dict | None):
            raise RowError(f"its {row.names[key]} is {quote(value)}, which is not a JSON object.")
    return record


def decoded(value: object) -> Any:
    """Parse a value that a log holds as JSON text. Any other value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def is_litellm(row: Row) -> bool:
    keys = row.names.keys()
    return "calltype" in keys and not keys.isdisjoint(("starttime", "prompttokens"))


def read_litellm(record: Json) -> Call | str:
    """Read a standard logging payload or a row of the spend log, or say why it is left out."""
    kind = _word(record.get("calltype"))
    route = _LITELLM_ROUTES.get(kind, _LITELLM_ROUTES.get(kind.removeprefix("a")))
    metadata = _object(record.get("metadata"))
    if "failure" in (_word(record.get("status")), _word(metadata.get("status"))):
        return FAILED
    if route is None:
        return NO_CALL
    if _word(record.get("cachehit")) == "true":
        return FROM_CACHE
    request = _object(record.get("proxyserverrequest"))
    request = _object(request.get("body")) or request
    if not any(map(request.get, PROMPT_KEYS)):
        request = _object(record.get("modelparameters")) | _prompt(record.get("messages"), route)
    request = {"model": record.get("model")} | request | _object(request.get("extra_body"))
    about = {key_of(name): value for name, value in metadata.items() if value} | record
    detailed = metadata.get("usage_object") or dig(decoded(record.get("response")), "usage")
    counts = {name: record[key_of(name)] for name in _COUNTS if key_of(name) in record}
    used = ("calltype", "status", "cachehit", "messages", "modelparameters", "proxyserverrequest")
    return Call(
        route=route,
        body={
            name: value
            for name, value in request.items()
            if value is not None and name not in _LITELLM_OWN and not name.startswith("litellm")
        },
        usage={"usage": _object(detailed) | counts},
        tenant=next(filter(None, (about.get(key_of(name)) for name in _LITELLM_TENANTS)), None),
        # Older releases write the session's id as the trace's.
        session=record.get("sessionid") or record.get("traceid"),
        unused=_unused(
            record, *used, "model", *_COUNTS, *_LITELLM_TENANTS, "session_id", "trace_id"
        ),
    )


def is_langfuse(row: Row) -> bool:
    kinds = ("GENERATION", "EMBEDDING", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER")
    return row.get("type") in kinds and "starttime" in row.names


def read_langfuse(record: Json) -> Call | str:
    """Read an observation from an export or from the API, or say why it is left out."""
    kind = _word(record.get("type")).upper()
    if kind not in ("GENERATION", "EMBEDDING"):
        return NO_CALL
    if _word(record.get("level")) == "error":
        return FAILED
    # Langfuse derives the later ones from the first.
    holders = ("usagedetails", "providedusagedetails", "usage")
    usage = next(filter(None, (_object(record.get(key)) for key in holders)), {})
    counts = ("inputusage", "outputusage", "totalusage")
    if not usage:
        usage = {key.removesuffix("usage"): record[key] for key in counts if key in record}
        usage |= {name: record[key_of(name)] for name in _COUNTS if key_of(name) in record}
    route, given = "embeddings" if kind == "EMBEDDING" else "", record.get("input")
    body = settings_of(record.get("modelparameters"))
    if whole := _object(given):
        given = next(
            filter(None, map(whole.get, ("messages", "contents", "input", "prompt"))), given
        )
        body |= settings_of(whole)
        body |= {name: whole[name] for name in ("system", "functions") if whole.get(name)}
    body |= _prompt(given, route)
    # Its handler for LangChain logs each tool as one more message.
    turns = objects(body.get("messages"))
    if tools := [turn["content"] for turn in turns if dig(turn, "content", "function")]:
        body |= {"tools": tools, "messages": [t for t in turns if t.get("content") not in tools]}
    used = ("type", "level", "input", "modelparameters", "userid", "sessionid")
    return Call(
        route=route,
        body=body,
        usage={"usage": usage},
        tenant=record.get("userid"),
        session=record.get("sessionid"),
        identity=record.get("id") and f"{record.get('traceid')}/{record['id']}",
        unused=_unused(record, *used, *holders, *counts, *_COUNTS),
    )


def settings_of(given: object) -> Json:
    """Pick a body's settings from traced ones, where numbers may be text and no limit is inf."""
    settings = {}
    for name, logged in _object(given).items():
        setting = _SETTINGS.get(key_of(name))
        value = logged if setting == "model" else decoded(logged)
        if setting == "stop" and not isinstance(value, list | None):
            value = logged
        is_endless = value in ("inf", "None") or (
            isinstance(value, float) and not math.isfinite(value)
        )
        if setting and value not in (None, "", []) and not is_endless:
            settings[setting] = value
    return settings


def chat_messages(messages: Sequence[Json]) -> list[Json]:
    """Rewrite messages with `parts`, as OpenTelemetry and Gemini have them, for OpenAI's chat."""
    chat = []
    for given in messages:
        role = str(given.get("role") or "user")
        message = {name: value for name, value in given.items() if name != "parts"}
        message["role"] = _ROLES.get(role, role)
        texts, calls, results, pictures = [], objects(message.pop("tool_calls", None)), [], []
        for part in objects(given.get("parts")):
            kind = part.get("type")
            if kind == "tool_call" or "functionCall" in part:
                calls.append(_object(part.get("functionCall")) or part)
            elif kind == "tool_call_response" or "functionResponse" in part:
                result = _object(part.get("functionResponse")) or part
                content = _text(result.get("response", result.get("result")))
                results.append({"role": "tool", "tool_call_id": _id(result), "content": content})
            elif url := picture_url(part):
                pictures.append({"type": "image_url", "image_url": {"url": url}})
            elif kind in ("text", None):
                texts.append(_text(part.get("content") or part.get("text") or ""))
        if pictures:
            message["content"] = [*({"type": "text", "text": text} for text in texts), *pictures]
        elif texts:
            message["content"] = "\n".join(texts)
        if calls:
            message["tool_calls"] = list(map(_tool_call, calls))
        chat += results
        if texts or pictures or calls or not results:
            chat.append({"content": ""} | message)
    return chat


def picture_url(part: Json) -> str | None:
    if part.get("modality") != "image" or part.get("type") not in ("uri", "blob"):
        return None
    inline = f"data:{part.get('mime_type') or 'image/png'};base64,{part.get('content')}"
    return str(part.get("uri") or inline)


def _tool_call(call: Json) -> Json:
    function = _object(call.get("function")) or call
    arguments = _text(function.get("arguments") or function.get("args") or {})
    named = {"name": function.get("name"), "arguments": arguments}
    return {"id": _id(call), "type": "function", "function": named}


def _id(call: Json) -> str:
    return str(call.get("id") or call.get("name") or "call")


def _text(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise RowError("its messages are nested too deep.") from None


def _prompt(given: object, route: str) -> Json:
    """Put a logged prompt, which is text or a list, under the name that its route has for it."""
    parsed = decoded(given)
    items = parsed if isinstance(parsed, list) else [parsed] if dig(parsed, "role") else None
    if not parsed or route == "responses":
        return {"input": items or given} if parsed else {}
    if items and all(dig(item, "role") or dig(item, "parts") for item in items):
        return {"messages": chat_messages(items)}
    if route == "embeddings":
        return {"input": items or _text(given)}
    if items and any(dig(item, "type") == "function_call_output" for item in items):
        return {"input": items}  # Only the Responses API has such items.
    return {"messages": [{"role": "user", "content": _text(given)}]}


def _word(value: object) -> str:
    return key_of(unicodedata.normalize("NFKC", str(value)))


def _object(value: object) -> Json:
    parsed = decoded(value)
    return parsed if isinstance(parsed, dict) else {}


def _unused(record: Json, *used: str) -> list[str]:
    known = {"starttime", *map(key_of, used)}
    return [key for key, value in record.items() if key not in known and value not in ({}, [])]
