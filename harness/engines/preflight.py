"""Learns what a server accepts before any load, and adapts to it or stops with the fix.

`preflight` finds the server's dialect, and stops only if it refuses the work. One that merely fails
at it gets the load anyway, and its failures are counted in the verdict.

`check_support` finds the features of the requests that the server refuses or ignores. It stops
nothing: the other requests are measured, and the refused ones fail under the feature's name.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from msgspec.structs import replace

from harness.engines.client import Response
from harness.engines.engine import Engine, key_advice
from harness.engines.probe import Match, Probe, compare_tokenizers, probe, probe_ignore_eos
from harness.keys import without_keys
from harness.load.encoder import Payloads
from harness.load.target import Target
from harness.protocols.base import ApiProtocol
from harness.protocols.outcome import PASSING_STATUSES, Outcome
from harness.protocols.registry import PROTOCOLS, Endpoint
from tokendyno_errors import PreflightError
from workloads.body import Json, limit_key
from workloads.generate.prompts import Prompts
from workloads.request import Request
from workloads.workload import Workload

PROBE_TOKENS = 16
MOST_CHUNKS = 4  # Of an answer of two tokens, with an opening and an ending.
COUNT_SLACK = 2  # For a BOS token, and a first word that splits differently.
MAX_FEATURES = 64  # Each takes a probe.
# A server that heeds one of these has to count more prompt tokens.
LENGTHEN_PROMPT = ("tools", "image_url parts", "input_image parts", "image parts")


async def preflight(
    engine: Engine, workload: Workload, endpoint: Endpoint, body: Json | None = None
) -> Target:
    """Probe the server, and note each adaptation in its record. `body` is the plan's extra body."""
    body = body or {}
    dropped = [key for key, value in body.items() if value is None]
    check = Preflight(engine, workload, endpoint)
    check.target = replace(check.target, body=check.target.body | dict.fromkeys(dropped))
    check.context_as_told()
    await check.tokenizers()
    first = await check.dialect()
    if first.worked:
        await check.length_field(first)
        await check.prompt_length(first)
        await check.context_by_trial()
        if check.target.protocol.generates:
            check.target = await engine.adapter.work_around(engine, workload, check.target)
            await check.temperature(body)
            await check.ignore_eos()
        await check.cache_salt()
    elif first.response.rate_limited:
        engine.note("Its rate limit outlasted preflight, so it takes the load unchecked.")
    engine.show({"prompts": "token ids" if check.target.prompt_form == "ids" else "text"})
    return check.target


class Preflight:
    def __init__(self, engine: Engine, workload: Workload, endpoint: Endpoint) -> None:
        self._engine = engine
        self._workload = workload
        self._label = engine.spec.label
        self._protocol = PROTOCOLS[endpoint]
        may_use_ids = self._protocol.takes_token_ids and not workload.has_bodies
        takes_ids = engine.adapter.takes_token_ids and may_use_ids
        plain = Target(
            url=engine.url,
            api_path=engine.client.api_path,
            query=engine.client.query,
            model=engine.served_name,
            endpoint=endpoint,
            length_field=self._protocol.limit_fields[0],
            prompt_form="ids" if takes_ids else "text",
            tokenizer=engine.model.tokenizer if engine.model else None,
            headers=engine.client.headers,
            api_key_env=engine.client.api_key_env,
            body=engine.spec.body,
        )
        self.target = engine.adapter.adapt(engine, workload, plain)

    def context_as_told(self) -> None:
        context = self._engine.identity.context
        if context and context < self._workload.longest_context:
            raise self._too_long(f"has a context of {context:,} tokens")

    async def tokenizers(self) -> None:
        target = self.target
        if target.tokenizer:
            match = await compare_tokenizers(self._engine, target.tokenizer)
            if match is Match.OTHER_VOCABULARY:
                self._drop_tokenizer("Its tokenizer is not the model's")
            elif match is Match.SAME_VOCABULARY and target.prompt_form == "text":
                self._engine.note("It splits some text into other tokens than the model's own.")
        if self.target.tokenizer is None and self._workload.has_own_text:
            self.target = replace(self.target, prompt_form="text")

    async def dialect(self) -> Probe:
        """Find a form of request that the server takes, giving up as little as possible."""
        wanted, refusals = self.target, []
        forms = dict.fromkeys((wanted.prompt_form, "text"))
        usages = (True, False) if self._protocol.usage_fields else (True,)
        for form, usage, length_field in product(forms, usages, self._protocol.limit_fields):
            self.target = replace(wanted, prompt_form=form, usage=usage, length_field=length_field)
            tried = await self._probe(self._prompt(PROBE_TOKENS))
            if not tried.refused:
                if form != wanted.prompt_form:
                    self._engine.note("It refuses token ids, so it was sent text.")
                return tried
            refusals += [tried.response] if length_field == wanted.length_field else []
        url = without_keys(wanted.request_url, url=wanted.request_url)
        raise PreflightError(
            f"{self._label} refuses a plain request to {url}: {refusals[-1]}. "
            f"{self._advice(refusals[-1].status)}"
        )

    async def length_field(self, first: Probe) -> None:
        """Switch to the newer field for the token limit if the server ignores the older one."""
        if len(self._protocol.limit_fields) > 1 and (first.chunks > MOST_CHUNKS or first.stopped):
            other = replace(self.target, length_field=self._protocol.limit_fields[-1])
            tried = await probe(self._engine, other, self._prompt(PROBE_TOKENS))
            if tried.worked and tried.chunks < first.chunks and not tried.stopped:
                self.target = other
        if self.target.length_field != self._protocol.limit_fields[0]:
            self._engine.note(f"It takes only {self.target.length_field}, so it was sent that.")

    async def prompt_length(self, short: Probe) -> None:
        """Measure the tokens that a template adds, by sending prompts of two lengths."""
        if short.prompt_tokens is None:
            self._engine.note("It reports no usage, so its tokens are counted from its text.")
            return
        if self.target.prompt_form == "ids":
            return
        long = await self._probe(self._prompt(3 * PROBE_TOKENS))
        added = (long.prompt_tokens or 0) - short.prompt_tokens
        if abs(added - 2 * PROBE_TOKENS) <= COUNT_SLACK:
            overhead = max(0, short.prompt_tokens - PROBE_TOKENS)
            self.target = replace(self.target, prompt_overhead=overhead)
        elif long.prompt_tokens and self.target.tokenizer:
            self._drop_tokenizer(f"It counted {added} tokens where we count {2 * PROBE_TOKENS}")

    async def context_by_trial(self) -> None:
        if self._engine.identity.context is not None:
            return
        longest = max(self._workload.requests, key=lambda request: request.total_tokens)
        answer = max(2, self._protocol.least_limit)
        length = max(1, longest.total_tokens - answer - (self.target.prompt_overhead or 0))
        tried = await self._probe(self._prompt(length))
        if tried.refused:
            raise self._too_long(f"refuses a request of that length ({tried.response})")

    async def temperature(self, body: Json) -> None:
        """Try the load's own temperature, since reasoning models refuse all but their default."""
        asked = {"temperature": self._workload.temperature} | self.target.body | body
        if (value := asked["temperature"]) is None:
            return
        target = replace(self.target, body=self.target.body | {"temperature": value})
        tried = await probe(self._engine, target, self._prompt(PROBE_TOKENS))
        if tried.refused:
            raise PreflightError(
                f"{self._label} refuses temperature={value} ({tried.response}). Leave the "
                "temperature to every engine with --body '{\"temperature\": null}'."
            )

    async def ignore_eos(self) -> None:
        if not self._workload.ignore_eos or not self.target.sends_ignore_eos:
            return
        tried = await probe_ignore_eos(self._engine, self.target)
        if not (tried.stopped or tried.refused):
            return
        how = f"refuses ignore_eos ({tried.response})" if tried.refused else "ignores ignore_eos"
        if self._protocol.has_ignore_eos:
            raise PreflightError(
                f"{self._label} {how}, so it would do less work than is asked. Let every engine "
                "stop where the model does: add ignore_eos=false to the workload, as in "
                "--workload 'fixed ignore_eos=false'."
            )
        self.target = replace(self.target, defaults=self.target.defaults | {"ignore_eos": None})
        self._engine.note(
            f"It {how} on {self._protocol.route}, so its replies may end early. A cell in which "
            "they do is invalid, unless the workload has ignore_eos=false."
        )

    async def cache_salt(self) -> None:
        if self._workload.has_own_text and self._engine.adapter.takes_cache_salt:
            tried = await self._probe(self._prompt(PROBE_TOKENS), cache_salt="preflight")
            self.target = replace(self.target, cache_salt=tried.worked)

    async def _probe(self, prompt: str | list[int], **fields: Any) -> Probe:
        return await probe(self._engine, self.target, prompt, **fields)

    def _prompt(self, length: int) -> str | list[int]:
        prompts = Prompts(self.target.tokenizer, "preflight", overhead=0)
        request = Request(input_tokens=length, output_tokens=1)
        write = prompts.ids if self.target.prompt_form == "ids" else prompts.text
        return write(request, length)

    def _drop_tokenizer(self, evidence: str) -> None:
        self.target = replace(self.target, tokenizer=None, prompt_form="text")
        self._engine.record = replace(self._engine.record, model=self.target.model)
        self._engine.note(
            f"{evidence}, so it was sent text of estimated length. Name the model that it serves."
        )

    def _too_long(self, evidence: str) -> PreflightError:
        flag = self._engine.adapter.context_flag
        where = f" ({flag})" if flag else ""
        return PreflightError(
            f"The workload {self._workload.name} has a request of "
            f"{self._workload.longest_context:,} tokens, and {self._label} {evidence}. Give it a "
            f"longer context{where}, or shorten the workload with context=N."
        )

    def _advice(self, status: int | None) -> str:
        if status == 401:
            return key_advice(replace(self._engine.client, endpoint=self._protocol.name))
        names = ", ".join(self._engine.models[:10])
        serves = f" It serves {names}." if names else ""
        if not self._protocol.generates:
            return f"Check that it was started as a server of embeddings.{serves}"
        check = f"Check the model's name ({self.target.model})"
        if self._workload.has_bodies:
            return (
                f"{check}. To send only the log's text, to any --endpoint, add bodies=text to the "
                f"workload.{serves}"
            )
        others = [p.name for p in PROTOCOLS.values() if p.generates and p is not self._protocol]
        return f"{check}, or try --endpoint {' or '.join(others)}.{serves}"


@dataclass(frozen=True)
class Support:
    refused: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass
class _Survey:
    """Collects the features of the requests, and the fields that we change in them."""

    # For each feature: the fields that add it to a plain request, and a request that has it.
    examples: dict[str, tuple[Json, Request]] = field(default_factory=dict)
    changed: Counter[str] = field(default_factory=Counter)  # In how many bodies, for each field.
    rewritten: Counter[str] = field(default_factory=Counter)  # How many bodies, for each route.

    def add(self, request: Request, protocol: ApiProtocol, sent: Json, extra: Json) -> None:
        logged = request.body.fields() if request.body else sent
        if request.body and request.body.route != protocol.name:
            self.rewritten[protocol.route] += 1
            logged = protocol.from_chat(PROTOCOLS[request.body.route].as_chat(logged) or logged)
        self.changed.update(key for key in sent | logged if logged.get(key) != sent.get(key))
        asked = {key: sent[key] for key in sent if key in logged or key in extra or key == "model"}
        for name, fields in protocol.features(asked):
            if len(self.examples) < MAX_FEATURES:
                self.examples.setdefault(name, (fields, request))


async def check_support(engine: Engine, workload: Workload, target: Target) -> Support:
    """Try each feature alone, so that one refusal does not hide another."""
    payloads, survey = Payloads(target, workload, "preflight"), _Survey()
    # Generated requests differ in nothing but their pictures.
    pictured = [request for request in workload.requests[:1] if request.images]
    for request in workload.requests if workload.has_bodies else pictured:
        survey.add(request, payloads.protocol(request), payloads.fields(request, 0), target.body)
    if workload.has_bodies:
        engine.note(_changes(workload, survey.changed))
    for route, count in survey.rewritten.items():
        engine.note(f"Bodies of {workload.name} that were rewritten for {route}: {count:,}.")

    async def refuses_whole(protocol: ApiProtocol, request: Request) -> bool:
        """Send a real request as if on a later lap, so that it leaves nothing useful in a cache."""
        fields = payloads.fields(replace(request, lap=request.lap + 1), 0)
        return _is_refusal(await engine.client.ask(protocol, fields, engine.patience_s), protocol)

    async def adds_no_tokens(protocol: ApiProtocol, response: Response) -> bool:
        """Say whether the prompt behind this response was no longer than a plain one."""
        tokens = response.decoded(protocol).input_tokens
        plain = (await _ask_plain(engine, target, protocol, {})).decoded(protocol).input_tokens
        return tokens is not None and plain is not None and tokens <= plain

    refused, warnings = list[str](), list[str]()
    for name, (fields, request) in survey.examples.items():
        protocol = payloads.protocol(request)
        if any(other in refused for other, _ in protocol.features(fields)):
            continue  # It needs what is refused already.
        alone = await _ask_plain(engine, target, protocol, fields)
        if _is_refusal(alone, protocol) and await refuses_whole(protocol, request):
            refused.append(name)
            warnings.append(f"It refuses {name}, so such requests in {workload.name} fail: {alone}")
        elif name in LENGTHEN_PROMPT and await adds_no_tokens(protocol, alone):
            warnings.append(
                f"It leaves {name} out of the prompt, and so does less work than {workload.name} "
                "asks for. Check its chat template."
            )
    engine.note(*warnings)
    return Support(tuple(refused), tuple(warnings))


async def _ask_plain(
    engine: Engine, target: Target, protocol: ApiProtocol, fields: Json
) -> Response:
    """Send a short, plain request with these fields added."""
    body = protocol.prompt_fields("Hi") | fields
    if protocol.generates:
        # A server may refuse two limits that differ, so use the one that is there.
        limit = {limit_key(body) or target.limit_field(protocol): protocol.least_limit}
        body = target.stream_fields(protocol) | body | limit
    return await engine.client.ask(protocol, {"model": target.model} | body, engine.patience_s)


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
