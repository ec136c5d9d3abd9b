"""Recognises the logs of gateways and tracing tools, and turns their calls into requests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from workloads.body import PROMPT_KEYS, Json, is_structured, objects
from workloads.readers import calls, spans
from workloads.readers.bodies import is_anthropic, read_body
from workloads.readers.calls import Call
from workloads.readers.columns import Row, key_of
from workloads.readers.conversations import read_prompt
from workloads.readers.cut_prompts import MADE_UP_NOTE, REDACTED
from workloads.readers.fields import Fields
from workloads.readers.length_traces import Keyed


@dataclass(frozen=True)
class CallLog:
    name: str
    has: Callable[[Row], bool]  # Whether a row is one of its records.
    call_of: Callable[[Json], Call | str]  # It gives a note for a record that is left out.

    def read(self, row: Row, fields: Fields) -> Iterator[Keyed]:
        call = self.call_of(calls.record_of(row))
        if isinstance(call, str) or fields.is_repeat(call.identity):
            repeated = "Records left out for describing the same call as an earlier one: {:,}."
            fields.tally[call if isinstance(call, str) else repeated] += 1
            row.clear()
            return
        plain = _plain_row(call, row, fields)
        row.clear()
        fields.begin(plain)
        yield from _requests(call, plain, fields)
        names = {
            key_of(name.partition(".")[0]): name.partition(".")[0] for name in row.names.values()
        }
        fields.ignore_names(names.get(name, name) for name in call.unused)


CALL_LOGS = (
    CallLog("OpenTelemetry GenAI spans", spans.is_span, spans.read_span),
    CallLog("LiteLLM log", calls.is_litellm, calls.read_litellm),
    CallLog("Langfuse observations", calls.is_langfuse, calls.read_langfuse),
)


def _plain_row(call: Call, row: Row, fields: Fields) -> Row:
    """Write a call as a record of a plain log of bodies, with any columns that the user named."""
    record = {"start_time": row.get("starttime"), "tenant": call.tenant, "session_id": call.session}
    record |= {"url": call.route} if call.route else {}
    record |= {"body": _body(call)} if _has_text(call.body) or is_structured(call.body) else {}
    named = {name: row.get(key_of(name)) for name in fields.spec.named_columns}
    return Row.of(record | call.usage | named)


def _has_text(body: Json) -> bool:
    return any(map(body.get, PROMPT_KEYS))


def _body(call: Call) -> Json:
    """Give the body in its route's own form. The logs hold nearly every prompt as messages."""
    body = dict(call.body)
    if not _has_text(body):
        body["messages"] = [{"role": "user", "content": REDACTED}]
    messages = objects(body.get("messages"))
    is_messages = call.route == "v1/messages" or (not call.route and is_anthropic(body))
    if messages and call.route in ("embeddings", "completions", "responses"):
        texts = [message.get("content") for message in body.pop("messages")]
        if call.route == "completions":
            body["prompt"] = "\n".join(map(str, texts))
        else:
            body["input"] = texts if call.route == "embeddings" else messages
    elif messages and messages[0].get("role") == "system" and is_messages:
        body |= {"system": messages[0].get("content"), "messages": messages[1:]}
    return body


def _requests(call: Call, row: Row, fields: Fields) -> Iterator[Keyed]:
    usage, as_text = fields.usage(row), fields.spec.bodies == "text"
    embeds = call.route == "embeddings"
    has_body = row.record is not None and "body" in row.record
    if has_body and not as_text and not fields.spec.input_column:
        for key, request in read_body(row, fields):
            if request.body and request.body.unlimited and usage.output and not embeds:
                request = replace(request, output_tokens=usage.output)  # The best guess.
            yield key, request
    elif _has_text(call.body) and not embeds and not fields.input_is_a_count(row):
        yield from read_prompt(row, fields)
    elif not usage.prompt and not fields.spec.input_column:
        fields.tally["Calls left out for having neither a prompt nor its length: {:,}."] += 1
    else:
        fields.tally[MADE_UP_NOTE] += not fields.spec.input_column
        tokens = fields.input_tokens(row)
        output_tokens = 0 if embeds else fields.output_tokens(row, optional=True)
        inputs = (tokens,) if embeds else ()
        yield (
            None,
            fields.request(row, input_tokens=tokens, output_tokens=output_tokens, inputs=inputs),
        )
