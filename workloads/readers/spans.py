"""Reads OpenTelemetry spans of calls to a model, in the current and the older conventions."""

from collections.abc import Iterator
from typing import Any

from workloads.body import Json, dig, objects
from workloads.readers.calls import (
    FAILED,
    NO_CALL,
    Call,
    chat_messages,
    decoded,
    picture_url,
    settings_of,
)
from workloads.readers.columns import Row, key_of

_TIMES = ("startTimeUnixNano", "start_time_unix_nano", "startTime", "start_time", "timestamp")
_SIGNS = ("gen_ai.", "llm.")
# The spans of agents and chains repeat the usage of the calls within them, so they are no calls.
_ROUTES = {
    **dict.fromkeys(("chat", "generate_content", "llm"), ""),
    **dict.fromkeys(("text_completion", "completion"), "completions"),
    **dict.fromkeys(("embeddings", "embedding"), "embeddings"),
}
_OPERATIONS = ("gen_ai.operation.name", "llm.request.type", "openinference.span.kind")
_TENANTS = (
    *("tenant.id", "user.id", "enduser.id", "langfuse.user.id", "llm.user", "gen_ai.user"),
    *("traceloop.association.properties.user_id", "service.name"),
)
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "langfuse.session.id"),
    "traceloop.association.properties.session_id",
)
_USAGE = ("gen_ai.usage.", "llm.usage.", "llm.token_count.")
_CONTENT = (
    *("gen_ai.input.", "gen_ai.prompt", "gen_ai.system_instructions", "gen_ai.tool.definitions"),
    *("gen_ai.request.", "llm.request.", "llm.input_messages", "llm.tools", "llm.invocation_"),
)
MAX_DEPTH = 12


def spans_in(record: Json) -> Iterator[Json] | None:
    """Unpack an export of OTLP, Jaeger or a single trace. Return None for any other record."""
    resources = objects(_field(record, "resourceSpans", "resource_spans", "batches"))
    if any("resource" in each or _scopes(each) for each in resources):
        return (
            _normalised(span, dig(resource, "resource", "attributes"))
            for resource in resources
            for scope in _scopes(resource)
            for span in objects(scope.get("spans"))
        )
    traces = objects(record.get("data")) or [record]
    spans = [span for trace in traces for span in objects(trace.get("spans"))] or [record]
    if all(_is_span(span) for span in spans):
        return (_normalised(span, dig(span, "resource", "attributes")) for span in spans)
    return None


def is_span(row: Row) -> bool:
    return "spanid" in row.names and "starttime" in row.names and "spanstatus" in row.names


def read_span(record: Json) -> Call | str:
    """Read a span that `spans_in` gave, or say why it is left out."""
    attributes = record.get("attributes") or {}
    usage = {name: value for name, value in attributes.items() if name.startswith(_USAGE)}
    operation = _field(attributes, *_OPERATIONS)
    route = _ROUTES.get(str(operation).lower())
    if route is None and (operation or not any(name.startswith(_SIGNS) for name in attributes)):
        return NO_CALL
    if record["spanstatus"] == "error" or attributes.get("error.type"):
        return FAILED
    tree = _nested(attributes)
    messages = _messages(tree, objects(record.get("events")))
    if route is None and not usage and not messages:
        return NO_CALL
    used = (*_USAGE, *_CONTENT, *_OPERATIONS, *_TENANTS, *_SESSIONS)
    response_id = attributes.get("gen_ai.response.id")
    return Call(
        route=route or "",
        body=_settings(tree) | {"messages": chat_messages(messages)},
        usage=usage,
        tenant=_field(attributes, *_TENANTS),
        session=_field(attributes, *_SESSIONS),
        identity=response_id and f"{record.get('traceid')}/{response_id}",
        unused=[name for name in attributes if not name.startswith(used)] + _unread(messages),
    )


def _unread(messages: list[Json]) -> list[str]:
    parts = (part for message in messages for part in objects(message.get("parts")))
    known = ("text", "tool_call", "tool_call_response", None)
    others = (part for part in parts if part.get("type") not in known and not picture_url(part))
    return [f"{part['type']} parts" for part in others]


def _field(holder: Json, *names: str) -> Any:
    return next((holder[name] for name in names if holder.get(name) not in (None, "")), None)


def _scopes(resource: Json) -> list[Json]:
    return objects(_field(resource, "scopeSpans", "scope_spans", "instrumentationLibrarySpans"))


def _is_span(record: Json) -> bool:
    if "attributes" not in record and "tags" not in record:
        return False
    has_id = dig(record, "context", "span_id") or "spanid" in map(key_of, record)
    is_of_gen_ai = any(name.startswith(_SIGNS) for name in _attributes(record.get("attributes")))
    is_traced = "name" in record or "operationName" in record
    return bool(is_of_gen_ai or (has_id and is_traced and _field(record, *_TIMES)))


def _normalised(span: Json, resource: object) -> Json:
    """Give a span the same fields whichever exporter wrote it."""
    attributes = _attributes(resource) | _attributes(span.get("attributes") or span.get("tags"))
    code = dig(span, "status", "code") or dig(span, "status", "status_code")
    failed = code == 2 or "ERROR" in str(code or attributes.get("otel.status_code")).upper()
    ids = {key_of(name): value for name, value in span.items()}
    return {
        "trace_id": ids.get("traceid") or dig(span, "context", "trace_id"),
        "span_id": ids.get("spanid") or dig(span, "context", "span_id"),
        "start_time": _field(span, *_TIMES),
        "span_status": "error" if failed else "ok",
        "attributes": attributes,
        "events": span.get("events"),
    }


def _attributes(given: object, depth: int = 0) -> Json:
    """Give attributes by their dotted names, from OTLP's list of pairs or from an object."""
    if isinstance(given, dict):
        return given
    return {str(pair.get("key")): _plain(pair.get("value"), depth) for pair in objects(given)}


def _plain(value: object, depth: int) -> Any:
    """Remove OTLP's wrapping, such as {"intValue": "5"}."""
    if not isinstance(value, dict) or depth > MAX_DEPTH:
        return value
    kind, inner = next(iter(value.items()), ("", None))
    if key_of(kind) == "arrayvalue":
        return [_plain(each, depth + 1) for each in objects(dig(inner, "values"))]
    if key_of(kind) == "kvlistvalue":
        return _attributes(dig(inner, "values"), depth + 1)
    return decoded(inner) if key_of(kind) == "intvalue" else inner


def _nested(attributes: Json) -> Json:
    """Turn dotted names into nested objects. Older conventions number their messages that way."""
    tree: Json = {}
    for name, value in attributes.items():
        *path, last = name.split(".", MAX_DEPTH)
        holder = tree
        for step in path:
            holder = holder.setdefault(step, {})
            if not isinstance(holder, dict):
                break
        else:
            holder[last] = value
    return tree


def _listed(value: object, inner: str = "") -> list[Any]:
    """List the items of a list, of its JSON text, or of an object with the keys 0, 1 and so on."""
    value = decoded(value)
    if isinstance(value, dict):
        numbers = sorted(filter(str.isdecimal, value), key=lambda number: (len(number), number))
        value = [value[number] for number in numbers]
    items = value if isinstance(value, list) else []
    return [dig(item, inner) or item for item in items]


def _messages(tree: Json, events: list[Json]) -> list[Json]:
    given = dig(tree, "gen_ai", "input", "messages") or dig(tree, "gen_ai", "prompt")
    given = given or dig(tree, "llm", "input_messages")
    from_events = []
    for event in events:
        name, attributes = str(event.get("name")), _attributes(event.get("attributes"))
        given = given or _field(attributes, "gen_ai.input.messages", "gen_ai.prompt")
        if name.startswith("gen_ai.") and name.endswith(".message"):
            content = decoded(attributes.get("gen_ai.event.content"))
            said = content if isinstance(content, dict) else attributes
            from_events.append({"role": name.split(".")[1]} | said)
    messages = objects(_listed(given, "message")) or from_events
    if not messages and isinstance(given, str):  # Plain text, or JSON that a length limit cut.
        messages = [{"role": "user", "content": given}]
    system = dig(tree, "gen_ai", "system_instructions")
    if messages and system:
        parts = _listed(system) or [{"type": "text", "content": str(system)}]
        messages.insert(0, {"role": "system", "parts": parts})
    return [_with_lists(message) for message in messages]


def _with_lists(message: Json) -> Json:
    """Rebuild the lists of a message whose calls and parts were numbered attributes."""
    listed = {name: message.get(name) for name in ("role", "content", "parts")}
    listed["tool_call_id"] = _field(message, "tool_call_id", "id")
    listed["tool_calls"] = _listed(message.get("tool_calls"), "tool_call")
    listed["parts"] = listed["parts"] or _listed(message.get("contents"), "message_content")
    parts = decoded(message.get("content"))
    if isinstance(parts, list) and parts and all(dig(part, "type") for part in parts):
        listed["content"] = parts
    return {name: value for name, value in listed.items() if value}


def _settings(tree: Json) -> Json:
    body = settings_of(dig(tree, "llm", "invocation_parameters"))
    body |= settings_of(dig(tree, "gen_ai", "request"))
    given = dig(tree, "gen_ai", "tool", "definitions") or dig(tree, "llm", "request", "functions")
    tools = _listed(given or dig(tree, "llm", "tools"), "tool")
    tools = objects([decoded(dig(tool, "json_schema")) or decoded(tool) for tool in tools])
    return body | {"tools": list(map(_as_tool, tools))} if tools else body


def _as_tool(definition: Json) -> Json:
    function = dig(definition, "function") or definition
    schema = decoded(dig(function, "parameters") or dig(function, "input_schema"))
    known = {name: dig(function, name) for name in ("name", "description")}
    known["parameters"] = schema if isinstance(schema, dict) else {"type": "object"}
    return {"type": "function", "function": {name: part for name, part in known.items() if part}}
