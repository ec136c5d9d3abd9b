"""OpenAI's Embeddings API. It generates nothing, and its replies are never streamed."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from harness.protocols.base import ApiProtocol
from harness.protocols.outcome import Outcome
from harness.protocols.stream import UNREADABLE, DecodedStream, sample
from workloads.body import Json
from workloads.usage import read_usage


class _Vector(Struct, gc=False):
    embedding: list[float] | str  # A string is base64.


class _Reply(Struct, gc=False):
    data: list[_Vector]
    usage: Json | None = None


class Embeddings(ApiProtocol):
    name = "embeddings"
    route = "/v1/embeddings"
    generates = templated = rewrites_logs = False

    def prompt_fields(self, prompt: str | list[int]) -> Json:
        return {"input": [prompt]}

    def batch_fields(self, inputs: Iterable[str]) -> Json:
        return {"input": list(inputs)}

    def decode_whole(self, body: bytes, graded: bool = False, inputs: int = 1) -> DecodedStream:
        try:
            reply = msgspec.json.decode(body, type=_Reply, strict=False)
        except UNREADABLE:
            return DecodedStream(Outcome.MALFORMED_REPLY, sample(body) or "The body was empty.")
        # A vector of zeros has no direction, so no client can use it.
        if (vectors := sum(any(each.embedding) for each in reply.data)) != inputs:
            zeros = ", and others empty or all zeros" if vectors < len(reply.data) else ""
            return DecodedStream(
                Outcome.MALFORMED_REPLY, f"{vectors} vectors for {inputs} inputs{zeros}."
            )
        tokens = read_usage(reply.usage).prompt
        return DecodedStream(Outcome.OK, input_tokens=tokens, output_tokens=0)


PROTOCOL = Embeddings()
