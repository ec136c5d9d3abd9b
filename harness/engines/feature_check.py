"""Before the load: which features of the requests a server refuses or ignores, and what we change.

A refusal stops nothing. The other requests are measured, and the refused ones fail under its name.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from harness.engines.client import Response
from harness.engines.engine import Engine
from harness.load.payloads import Payloads
from harness.load.target import ROUTES, Target
from harness.protocols.outcome import PASSING_STATUSES
from workloads.body import Json, Route, dig, limit_key
from workloads.features import GREETING, features, lengthens_prompt
from workloads.request import Request
from workloads.workload import Workload

MAX_FEATURES = 64  # Each takes a probe.
LEAST_RESPONSE_TOKENS = 16  # The lowest limit that the Responses API takes.


@dataclass(frozen=True)
class Support:
    refused: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass
class _Survey:
    """One walk over the requests as they will be sent."""

    # For each feature: the fields that add it to a plain request, and a request that has it.
    examples: dict[str, tuple[Json, Request]] = field(default_factory=dict)
    changed: dict[str, int] = field(default_factory=dict)  # In how many bodies, for each field.

    def add(self, request: Request, route: Route, sent: Json, extra: Json) -> None:
        logged = request.body.fields() if request.body else sent
        for key in sent | logged:
            if logged.get(key) != sent.get(key):
                self.changed[key] = self.changed.get(key, 0) + 1
        asked = {key: sent[key] for key in sent if key in logged or key in extra or key == "model"}
        for name, fields in features(route, asked):
            if len(self.examples) < MAX_FEATURES:
                self.examples.setdefault(name, (fields, request))


async def check_support(engine: Engine, workload: Workload, target: Target) -> Support:
    """Each feature is tried alone, so that one refusal does not hide another."""
    payloads, survey = Payloads(target, workload, "preflight"), _Survey()
    for request in _worth_surveying(workload):
        survey.add(request, payloads.route(request), payloads.fields(request, 0), target.body)
    if workload.has_bodies:
        engine.note(_changes(workload, survey.changed))
    prober, refused, warnings = _Prober(engine, target, payloads), list[str](), list[str]()
    for name, (fields, request) in survey.examples.items():
        route = payloads.route(request)
        if any(other in refused for other, _ in features(route, fields)):
            continue  # It needs what is refused already.
        alone = await prober.plain_with(route, fields)
        if _is_refusal(alone) and _is_refusal(await prober.whole(request)):
            refused.append(name)
            warnings.append(f"It refuses {name}, so such requests in {workload.name} fail: {alone}")
        elif lengthens_prompt(name) and _no_longer(alone, await prober.plain_with(route, {})):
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

    async def plain_with(self, route: Route, fields: Json) -> Response:
        target = self.target
        limit = limit_key(fields)  # A server may refuse two limits that differ.
        fields = fields | {limit: LEAST_RESPONSE_TOKENS} if limit else fields
        streamed: Json = {"stream": True, limit or target.length_field: 1}
        streamed |= {"stream_options": {"include_usage": True}} if target.usage else {}
        plain: dict[Route, Json] = {
            "chat": {"messages": [GREETING], **streamed},
            "completions": {"prompt": "Hi", **streamed},
            "embeddings": {"input": "Hi"},
            "responses": {"input": "Hi", "max_output_tokens": LEAST_RESPONSE_TOKENS},
        }
        return await self._post(route, {"model": target.model} | plain[route] | fields)

    async def whole(self, request: Request) -> Response:
        """As if on another lap, so that it leaves nothing useful in a cache."""
        fields = self.payloads.fields(replace(request, lap=request.lap + 1), 0)
        return await self._post(self.payloads.route(request), fields)

    async def _post(self, route: Route, fields: Json) -> Response:
        return await self.engine.client.post(ROUTES[route], fields, self.engine.patience_s)


def _worth_surveying(workload: Workload) -> Iterator[Request]:
    """Made-up requests differ in nothing but their pictures."""
    if workload.has_bodies:
        return iter(workload.requests)
    return (request for request in workload.requests[:1] if request.images)


def _changes(workload: Workload, changed: dict[str, int]) -> str:
    if not changed:
        return f"The bodies of {workload.name} were sent with nothing changed."
    total = len(workload.requests)
    names = [key if n == total else f"{key} ({n:,} of {total:,})" for key, n in changed.items()]
    return f"Fields that were set in the bodies of {workload.name}: {', '.join(names)}."


def _is_refusal(response: Response) -> bool:
    """llama-server refuses some features with HTTP 500, and vLLM some inside the stream."""
    if any(event.get("error") for event in response.events):
        return True
    return response.status is not None and response.status not in (200, *PASSING_STATUSES)


def _no_longer(response: Response, plain: Response) -> bool:
    tokens, plain_tokens = _prompt_tokens(response), _prompt_tokens(plain)
    return tokens is not None and plain_tokens is not None and tokens <= plain_tokens


def _prompt_tokens(response: Response) -> int | None:
    counts = [dig(event, "usage", "prompt_tokens") for event in response.events]
    counts.append(dig(response.json, "usage", "input_tokens"))
    return next((count for count in counts if isinstance(count, int) and count > 0), None)
