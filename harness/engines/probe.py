"""Sends small, untimed requests, shaped like the load's, that show how a server behaves."""

from enum import Enum, auto
from pathlib import Path
from typing import Any

from msgspec import Struct

from harness.engines.client import Response
from harness.engines.engine import Engine
from harness.engines.running import RunningServer
from harness.load.encoder import laid_over
from harness.load.target import Target
from harness.models.gguf.header import END_TOKEN
from harness.protocols.base import least_limit_of
from harness.protocols.outcome import PASSING_STATUSES, Outcome
from workloads.generate.vocabulary import load_tokenizer

SHORT_QUESTION = "Reply with the single word OK."
PLAIN = "the quick brown fox ran over the hill and far away"
AWKWARD = "It's 12345.67 km, isn't it?\n\n\tdef f(x):  return x**2  # naïve 你好 🦙"
CERTAIN = 100  # As a logit bias.


class Probe(Struct, frozen=True, kw_only=True):
    response: Response
    worked: bool
    stopped: bool  # The reply ended at an end token, before its limit.
    prompt_tokens: int | None  # By the server's own count.
    chunks: int  # How many chunks may have held tokens.

    @property
    def refused(self) -> bool:
        """Say whether the server rejected the request. The verdict counts other failures."""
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
    """Send one short request on the target's protocol, and decode the reply."""
    protocol = target.protocol
    limit = max(max_tokens, protocol.least_limit, least_limit_of(target.body))
    body = {"model": target.model} | protocol.prompt_fields(prompt)
    if protocol.generates:
        body |= {target.limit_field(protocol): limit} | target.stream_fields(protocol)
        fields |= target.defaults
    sent = laid_over(body, fields | target.body)
    response = await engine.client.ask(protocol, sent, engine.patience_s)
    reply = response.decoded(protocol)
    # Some servers report a natural end for a reply that ran into the limit.
    at_limit = reply.output_tokens == limit
    return Probe(
        response=response,
        worked=reply.finish_reason not in (None, "error") or reply.outcome is Outcome.OK,
        stopped=reply.finish_reason in ("stop", "eos_token") and not at_limit,
        prompt_tokens=reply.input_tokens,
        chunks=sum(map(bool, reply.sizes)) + reply.empty_chunks,
    )


async def probe_ignore_eos(engine: RunningServer, target: Target) -> Probe:
    """Send ignore_eos with a prompt that invites the server to stop early."""
    fields: dict[str, Any] = {"ignore_eos": True, "max_tokens": 8, "temperature": 0}
    if end_ids := end_token_ids(engine, target):
        bias = {str(end_ids[0]): CERTAIN}
        tried = await probe(engine, target, SHORT_QUESTION, logit_bias=bias, **fields)
        if not tried.refused:
            return tried
    tried = await probe(engine, target, SHORT_QUESTION, **fields)
    if tried.refused:  # It may be the temperature that is refused.
        del fields["temperature"]
        tried = await probe(engine, target, SHORT_QUESTION, **fields)
    return tried


def end_token_ids(engine: RunningServer, target: Target) -> list[int]:
    """List the model's end tokens, then the special tokens at which llama.cpp also ends."""
    model, path = engine.model, target.tokenizer
    if model is None or path is None:
        return []
    added = load_tokenizer(path).get_added_tokens_decoder()
    named = [at for at, token in added.items() if END_TOKEN.fullmatch(token.content)]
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
