"""The small requests that show how a server behaves: shaped like the load's, but untimed."""

import re
from enum import Enum, auto
from pathlib import Path
from typing import Any

from msgspec import Struct

from harness.engines.client import Response
from harness.engines.engine import Engine
from harness.engines.identity import as_count, as_object, as_objects
from harness.engines.running import RunningServer
from harness.load.target import ROUTES, Target
from harness.protocols.outcome import PASSING_STATUSES
from workloads.generate.vocabulary import load_tokenizer

SHORT_QUESTION = "Reply with the single word OK."
PLAIN = "the quick brown fox ran over the hill and far away"
AWKWARD = "It's 12345.67 km, isn't it?\n\n\tdef f(x):  return x**2  # naïve 你好 🦙"
END_NAME = re.compile(r"</s>|<.*(end_?of_?t|im_end|\|end\||eo[stm]|fim_pad|repo_name|file_sep).*>")
CERTAIN = 100  # As a logit bias.


class Probe(Struct, frozen=True, kw_only=True):
    response: Response
    finish_reason: str | None
    prompt_tokens: int | None  # By the server's own count.
    chunks: int  # With a choice in them.
    embedded: bool = False

    @property
    def worked(self) -> bool:
        return self.finish_reason is not None or self.embedded

    @property
    def stopped(self) -> bool:
        """At an end token."""
        return self.finish_reason in ("stop", "eos_token")

    @property
    def refused(self) -> bool:
        """The server understood and said no. Other failures are the verdict's to count."""
        status = self.response.status or 0
        return (400 <= status < 500 and status not in PASSING_STATUSES) or status == 501


class Match(Enum):
    """How a server's tokenizer compares with ours."""

    SAME = auto()
    SAME_VOCABULARY = auto()  # Ids mean the same, but some text is split differently.
    OTHER_VOCABULARY = auto()
    UNKNOWN = auto()


async def probe(
    engine: RunningServer,
    target: Target,
    prompt: str | list[int],
    max_tokens: int = 2,
    **fields: Any,
) -> Probe:
    if target.endpoint == "embeddings":
        return await _probe_embeddings(engine, target, {"input": [prompt]} | fields)
    body: dict[str, Any] = {"model": target.model, target.length_field: max_tokens, "stream": True}
    if target.endpoint == "chat":
        body["messages"] = [{"role": "user", "content": prompt}]
    else:
        body["prompt"] = prompt
    if target.usage:
        body["stream_options"] = {"include_usage": True}
    body |= fields | target.defaults | target.body
    sent = {key: value for key, value in body.items() if value is not None}
    response = await engine.client.post(ROUTES[target.endpoint], sent, engine.patience_s)
    finish_reason = prompt_tokens = None
    chunks = 0
    for event in response.events:
        for choice in as_objects(event.get("choices"))[:1]:
            finish_reason = choice.get("finish_reason") or finish_reason
            chunks += 1
        if isinstance(count := as_object(event.get("usage")).get("prompt_tokens"), int):
            prompt_tokens = count
    return Probe(
        response=response, finish_reason=finish_reason, prompt_tokens=prompt_tokens, chunks=chunks
    )


async def _probe_embeddings(engine: RunningServer, target: Target, fields: dict[str, Any]) -> Probe:
    body = {"model": target.model} | fields | target.body
    sent = {key: value for key, value in body.items() if value is not None}
    response = await engine.client.post(ROUTES["embeddings"], sent, engine.patience_s)
    return Probe(
        response=response,
        finish_reason=None,
        prompt_tokens=as_count(as_object(response.json.get("usage")).get("prompt_tokens")),
        chunks=0,
        embedded=bool(as_objects(response.json.get("data"))),
    )


async def probe_ignore_eos(engine: RunningServer, target: Target) -> Probe:
    """Tempt the server to stop early."""
    fields: dict[str, Any] = {"ignore_eos": True, "max_tokens": 8, "temperature": 0}
    if end_ids := end_token_ids(engine, target):
        bias = {str(end_ids[0]): CERTAIN}
        tried = await probe(engine, target, SHORT_QUESTION, logit_bias=bias, **fields)
        if not tried.refused:
            return tried
    return await probe(engine, target, SHORT_QUESTION, **fields)


def end_token_ids(engine: RunningServer, target: Target) -> list[int]:
    """The model's own first. llama.cpp also ends at special tokens that it knows by name."""
    model, path = engine.model, target.tokenizer
    if model is None or path is None:
        return []
    added = load_tokenizer(path).get_added_tokens_decoder()
    named = [at for at, token in added.items() if END_NAME.fullmatch(token.content)]
    return [*(model.config.eos_token_ids if model.config else ()), *named]


async def compare_tokenizers(engine: Engine, path: Path) -> Match:
    tokenizer = load_tokenizer(path)
    for text, mismatch in ((PLAIN, Match.OTHER_VOCABULARY), (AWKWARD, Match.SAME_VOCABULARY)):
        theirs = await engine.adapter.tokenize(engine, text)
        if not theirs:
            return Match.UNKNOWN
        if theirs != tokenizer.encode(text, add_special_tokens=False).ids:
            return mismatch
    return Match.SAME
