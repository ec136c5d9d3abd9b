"""Finds out, before the load, which features of the requests a server refuses or ignores.

A refusal stops nothing. The other requests are measured, and the refused ones fail under its name.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from harness.engines.client import Response
from harness.engines.engine import Engine
from harness.load.payloads import Payloads
from harness.load.target import Target
from harness.protocols.base import ApiProtocol
from harness.protocols.outcome import PASSING_STATUSES, Outcome
from harness.protocols.registry import PROTOCOLS
from workloads.body import Json, limit_key
from workloads.request import Request
from workloads.workload import Workload

MAX_FEATURES = 64  # Each takes a probe.
# A server that heeds one of these has to count more prompt tokens.
LENGTHEN_PROMPT = ("tools", "image_url parts", "input_image parts", "image parts")


@dataclass(frozen=True)
class Support:
    refused: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass
class _Survey:
    """Collects the features of the requests, and the fields that we change in them."""

    # For each feature: the fields that add it to a plain request, and a request that has it.
    examples: dict[str, tuple[Json, Request]] = field(default_factory=dict)
    changed: dict[str, int] = field(default_factory=dict)  # In how many bodies, for each field.
    rewritten: Counter[str] = field(default_factory=Counter)  # How many bodies, for each route.

    def add(self, request: Request, protocol: ApiProtocol, sent: Json, extra: Json) -> None:
        logged = request.body.fields() if request.body else sent
        if request.body and request.body.route != protocol.name:
            self.rewritten[protocol.route] += 1
            logged = protocol.from_chat(PROTOCOLS[request.body.route].as_chat(logged) or logged)
        for key in sent | logged:
            if logged.get(key) != sent.get(key):
                self.changed[key] = self.changed.get(key, 0) + 1
        asked = {key: sent[key] for key in sent if key in logged or key in extra or key == "model"}
        for name, fields in protocol.features(asked):
            if len(self.examples) < MAX_FEATURES:
                self.examples.setdefault(name, (fields, request))


async def check_support(engine: Engine, workload: Workload, target: Target) -> Support:
    """Try each feature alone, so that one refusal does not hide another."""
    payloads, survey = Payloads(target, workload, "preflight"), _Survey()
    for request in _worth_surveying(workload):
        survey.add(request, payloads.protocol(request), payloads.fields(request, 0), target.body)
    if workload.has_bodies:
        engine.note(_changes(workload, survey.changed))
    for route, count in survey.rewritten.items():
        engine.note(f"Bodies of {workload.name} that were rewritten for {route}: {count:,}.")
    prober, refused, warnings = _Prober(engine, target, payloads), list[str](), list[str]()
    for name, (fields, request) in survey.examples.items():
        protocol = payloads.protocol(request)
        if any(other in refused for other, _ in protocol.features(fields)):
            continue  # It needs what is refused already.
        alone = await prober.plain_with(protocol, fields)
        if _is_refusal(alone, protocol) and _is_refusal(await prober.whole(request), protocol):
            refused.append(name)
            warnings.append(f"It refuses {name}, so such requests in {workload.name} fail: {alone}")
        elif name in LENGTHEN_PROMPT and await prober.adds_no_tokens(protocol, alone):
            warnings.append(
                f"It leaves {name} out of the prompt, and so does less work than {workload.name} "
                "asks for. Check its chat template."
            )
    engine.note(*warnings)
    return Support(tuple(refused), tuple(warnings))


@dataclass(frozen=True)
class _Prober:
    engine: Engine
    target: Target
    payloads: Payloads

    async def plain_with(self, protocol: ApiProtocol, fields: Json) -> Response:
        """Send a short, plain request with these fields added."""
        target, body = self.target, protocol.prompt_fields("Hi") | fields
        if protocol.generates:
            # A server may refuse two limits that differ, so use the one that is there.
            limit = {limit_key(body) or target.limit_field(protocol): protocol.least_limit}
            body = target.stream_fields(protocol) | body | limit
        return await self._post(protocol, {"model": target.model} | body)

    async def adds_no_tokens(self, protocol: ApiProtocol, response: Response) -> bool:
        """Say whether the prompt behind this response was no longer than a plain one."""
        tokens = response.decoded(protocol).input_tokens
        plain = (await self.plain_with(protocol, {})).decoded(protocol).input_tokens
        return tokens is not None and plain is not None and tokens <= plain

    async def whole(self, request: Request) -> Response:
        """Send a real request as if on a later lap, so that it leaves nothing useful in a cache."""
        fields = self.payloads.fields(replace(request, lap=request.lap + 1), 0)
        return await self._post(self.payloads.protocol(request), fields)

    async def _post(self, protocol: ApiProtocol, fields: Json) -> Response:
        return await self.engine.client.ask(protocol, fields, self.engine.patience_s)


def _worth_surveying(workload: Workload) -> Iterator[Request]:
    """Choose the requests to survey. Generated ones differ in nothing but their pictures."""
    if workload.has_bodies:
        return iter(workload.requests)
    return (request for request in workload.requests[:1] if request.images)


def _changes(workload: Workload, changed: dict[str, int]) -> str:
    if not changed:
        return f"The bodies of {workload.name} were sent with nothing changed."
    total = len(workload.requests)
    names = [key if n == total else f"{key} ({n:,} of {total:,})" for key, n in changed.items()]
    return f"Fields that were set in the bodies of {workload.name}: {', '.join(names)}."


def _is_refusal(response: Response, protocol: ApiProtocol) -> bool:
    """Recognise a refusal. llama-server may use HTTP 500, and vLLM an error in the stream."""
    if response.decoded(protocol).outcome is Outcome.ERROR_EVENT:
        return True
    return response.status is not None and response.status not in (200, *PASSING_STATUSES)
