"""Sends each kind of request that verifying needs, and adds its graded reply to the evidence."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

import msgspec
from msgspec.structs import replace

from harness.answers.structured_output import Grade, grade
from harness.load.encoder import Payloads, laid_over
from harness.plan.steps import LoadStep
from harness.protocols.outcome import Outcome
from harness.results.verification import Condition
from harness.run.server import Server
from harness.verify.evidence import (
    Evidence,
    Graded,
    Pair,
    Reply,
    Symptom,
    neighbour_symptom,
    probe_symptom,
)
from harness.verify.probes import (
    CONTINUE,
    INSTRUCT,
    SHALLOWEST_TOKENS,
    Depth,
    Probe,
    ProbeWriter,
    depths_up_to,
)
from harness.verify.sender import Exchange, Received, Sender
from workloads.body import Json, is_structured
from workloads.request import Request
from workloads.workload import Workload

CODE_GROUPS = (4, 8)  # The code is about as long as the workload's replies, within these limits.
LEAST_DEEPEST_TOKENS = 192  # Enough for two probes to share some KV blocks.
ESTIMATE_MARGIN = 0.92  # A probe's length is estimated, and must not overflow the context.
PREAMBLE_TOKENS = 28  # A chat model writes the record's name, or a few words, before the code.
REASONING_TOKENS = 2048
LEAST_REASONING_TOKENS = 512
PILOT_PROBES = 3
CALIBRATION_TOKENS = 1024
TWINS = 3
KV_BLOCK_TOKENS = 16
EARLY_HANG_UP_S = 0.02
KEPT_CHARACTERS = 2000
OPEN_PROMPT = "Invent a name for a fishing boat, and a story about it.\n"
OPEN_TOKENS = 16
OPEN_TRIES = 5
LOGPROB_FIELDS: dict[str, Json] = {"completions": {"logprobs": 1}, "chat": {"logprobs": True}}
NEVER_RECHECKED = (None, Symptom.CROSSTALK, Symptom.NOT_FINITE, Symptom.UNANSWERED)


@dataclass(frozen=True)
class Form:
    """How probes are put to one model."""

    wording: str
    limit: int  # Of the reply's tokens.


REASONING = Form(INSTRUCT, REASONING_TOKENS)


@dataclass(frozen=True)
class Control:
    probe: Probe
    text: str  # Its reply alone.


class Examiner:
    def __init__(
        self, server: Server, step: LoadStep, evidence: Evidence, seed: str, rate: float | None
    ) -> None:
        target, workload = server.target(step), step.workload
        self.sender = Sender(
            target, target.request_headers(step.protocols), step.load.timeout_s, rate
        )
        self.depths: list[Depth] = []
        self._engine, self._target, self._workload = server.up, target, workload
        self._evidence = evidence
        self._payloads = Payloads(target, workload, seed)
        greedy = Workload(name="probes", requests=(_request("", 1),), ignore_eos=False)
        self._probe_payloads = Payloads(
            replace(target, prompt_form="text", cache_salt=False, salt_in_prompt=False),
            greedy,
            seed,
        )
        groups = round(median(request.output_tokens for request in workload.requests) / 5)
        self._writer = ProbeWriter(seed, min(max(groups, CODE_GROUPS[0]), CODE_GROUPS[1]))
        self._code_tokens = self._writer.code_characters + 3  # At a token per digit.
        self._form = Form(CONTINUE, self._code_tokens)
        self._asks_logprobs = False
        self._indexes, self._cancels = itertools.count(), itertools.count()
        self._misses: list[tuple[Reply, Probe | int]] = []  # An int is a workload's index.
        self._structured: list[tuple[int, bool, str]] = []  # Index, whether valid, and reply.

    async def aclose(self) -> None:
        await self.sender.aclose()

    async def get_to_know(self, reasoning_s: float | None) -> None:
        """Find the wording and limit that suit the model, the depths, and what the server gives.

        If trial replies with room to reason take over `reasoning_s`, probes get no such room.
        """
        if not self._engine.is_untrained:
            await self._choose_form(reasoning_s)
        reasons = self._form is REASONING
        self._evidence.repeatable = not reasons and await self._repeats_itself()
        if fields := LOGPROB_FIELDS.get(self._target.endpoint):
            got = await self._ask(self._body(OPEN_PROMPT, 2, fields))
            self._asks_logprobs = (got.has_logprobs and got.outcome is Outcome.OK) or got.not_finite
            self._evidence.logprobs = self._asks_logprobs

        self.depths = depths_up_to(await self._longest_probe())

    async def control(self, depth: Depth) -> Control:
        probe = self._writer.fresh(depth)
        return Control(probe, (await self._probe(probe, loaded=False))[1].text)

    async def fresh(self, depth: Depth) -> list[Reply]:
        return [(await self._probe(self._writer.fresh(depth)))[0]]

    async def repeat(self, control: Control) -> list[Reply]:
        """Send a probe that was sent alone, so that its code may come from the prefix cache."""
        reply, got = await self._probe(control.probe, shares_prefix=True)
        if reply.symptom and got.outcome is Outcome.OK and control.text:
            self._evidence.pairs.append(Pair(reply.request, _kept(control.text), reply.text))
        return [reply]

    async def siblings(self) -> list[Reply]:
        """Send a probe, and then one that differs from it only from its code on."""
        first = self._writer.fresh(self.depths[-1])
        earlier, _ = await self._probe(first)
        later, _ = await self._probe(self._writer.sibling(first), shares_prefix=True)
        return [earlier, later]

    def neighbouring_siblings(self) -> list[Callable[[], Awaitable[list[Reply]]]]:
        """Make jobs for two siblings that run together, so that no eviction comes between them."""

        async def send(probe: Probe, shares_prefix: bool) -> list[Reply]:
            return [(await self._probe(probe, shares_prefix=shares_prefix))[0]]

        first = self._writer.fresh(self.depths[-1])
        return [partial(send, first, False), partial(send, self._writer.sibling(first), True)]

    async def after_cancel(self, depth: Depth) -> list[Reply]:
        """Hang up on a probe during its reply and send another, or before it and retry."""
        probe = self._writer.fresh(depth)
        exchange = Exchange(self._target.protocol, self._probe_body(probe))
        early = next(self._cancels) % 3 == 2
        with suppress(TimeoutError):
            async with asyncio.timeout(self.sender.wait_s + EARLY_HANG_UP_S if early else None):
                await self.sender.send(exchange, hang_up=True)
        got = self.sender.received(exchange)
        if self._writer.foreign_code(got.text, probe.code, groups=3):
            self._add(Reply(loaded=True, symptom=Symptom.CROSSTALK), exchange, got, probe.code)
        following = probe if early else self._writer.fresh(depth)
        return [(await self._probe(following, shares_prefix=early))[0]]

    async def neighbour(self) -> None:
        """Send the workload's next request. Its reply is read even if it is cancelled."""
        index = next(self._indexes)
        exchange = self._workload_exchange(index)
        try:
            await self.sender.send(exchange)
        finally:
            got = self.sender.received(exchange)
            if symptom := neighbour_symptom(got, self._due_tokens(index, exchange), self._writer):
                reply = Reply(loaded=True, symptom=symptom)
                self._add(reply, exchange, got, "A whole reply, with no probe's code in it.")
                self._misses.append((reply, index))
            elif (valid := _is_valid(exchange, got)) is not None:
                self._structured.append((index, valid, _kept(got.text)))
        if got.outcome > Outcome.CANCELLED:
            await asyncio.sleep(0.1)  # A server that refuses at once must not be flooded.

    async def send_again_alone(self, can_recall: bool, most_structured: int) -> None:
        """Send again each request that went wrong, and some of those with tools or a schema."""
        misses, self._misses = self._misses, []
        for reply, sent in sorted(misses, key=lambda miss: miss[0].symptom is Symptom.WRONG_CODE):
            telling = self._evidence.repeatable or reply.symptom is not Symptom.WRONG_CODE
            if reply.symptom in NEVER_RECHECKED or not telling:
                continue
            if isinstance(sent, int):
                reply.right_alone = await self._is_whole_alone(sent)
            elif can_recall:
                reply.right_alone = await self._is_right_alone(sent)
        structured, self._structured = self._structured, []
        for index, valid_loaded, text in structured[:most_structured]:
            await self.sender.send(exchange := self._workload_exchange(index))
            got = self.sender.received(exchange)
            if (valid := _is_valid(exchange, got)) is not None:
                worse = valid and not valid_loaded
                pair = Pair(_json(exchange.body), _kept(got.text), text) if worse else None
                self._evidence.graded.append(Graded(valid, valid_loaded, pair))

    async def _is_right_alone(self, probe: Probe) -> bool:
        """Say whether the probe and its twins are all right. A near tie fails some of them."""
        # A salt keeps the first from KV that the wrong reply left in the cache.
        salt = (
            {"cache_salt": f"again-{probe.salt}"} if self._engine.adapter.takes_cache_salt else {}
        )
        for each in (probe, *(self._writer.twin(probe) for _ in range(TWINS))):
            if self._symptom(await self._ask(self._probe_body(each, salt)), each):
                return False
        return True

    async def _is_whole_alone(self, index: int) -> bool:
        await self.sender.send(exchange := self._workload_exchange(index))
        got = self.sender.received(exchange)
        symptom = neighbour_symptom(got, self._due_tokens(index, exchange), self._writer)
        return got.outcome is Outcome.OK and not symptom

    async def _probe(
        self, probe: Probe, loaded: bool = True, shares_prefix: bool = False
    ) -> tuple[Reply, Received]:
        # Engines take another path for logprobs, so only half of the probes ask for them.
        asks = self._asks_logprobs and int(probe.code[-1]) % 2
        body = self._probe_body(probe, LOGPROB_FIELDS[self._target.endpoint] if asks else None)
        exchange = Exchange(self._target.protocol, body)
        reply = Reply(loaded=loaded, depth=probe.depth, symptom=Symptom.UNANSWERED)
        try:
            await self.sender.send(exchange)
        except asyncio.CancelledError:
            late = Received(Outcome.TIMEOUT, detail="The --budget ended first.")
            self._add(reply, exchange, late, probe.code)
            raise
        got = self.sender.received(exchange)
        reply.symptom, reply.prompt_tokens = self._symptom(got, probe), got.prompt_tokens
        if got.cached_tokens is not None:
            shares_prefix = (
                got.cached_tokens >= (self._target.prompt_overhead or 0) + KV_BLOCK_TOKENS
            )
            self._evidence.cache_hits = (self._evidence.cache_hits or 0) + shares_prefix
        if shares_prefix:
            reply.conditions.add(Condition.CACHE_HIT)
        self._add(reply, exchange, got, probe.code)
        if reply.symptom:
            self._misses.append((reply, probe))
        return reply, got

    def _add(self, reply: Reply, exchange: Exchange, got: Received, expected: str) -> None:
        if exchange.had_company:
            reply.conditions.add(Condition.BATCH)
        if exchange.near_cancel:
            reply.conditions.add(Condition.CANCEL)
        if reply.symptom:
            reply.request, reply.expected = _json(exchange.body), expected
            reply.text = _kept(" ".join(filter(None, (got.text, got.detail))))
        evidence = self._evidence
        evidence.replies.append(reply)
        evidence.peak_batch = max(evidence.peak_batch, self.sender.peak_streaming)
        evidence.cancelled += self.sender.hang_ups
        self.sender.hang_ups = 0

    async def _choose_form(self, reasoning_s: float | None) -> None:
        """Try each way of asking on a few short probes, and keep the one that recalls most."""
        bare, chatty = self._form, Form(INSTRUCT, self._form.limit + PREAMBLE_TOKENS)
        # A server may put a chat template around a plain prompt too.
        forms = (
            [chatty, Form(CONTINUE, chatty.limit)]
            if self._target.protocol.templated
            else [bare, chatty]
        )
        scores: dict[Form, float] = {}
        while forms and PILOT_PROBES not in scores.values():
            form = forms.pop(0)
            try:
                async with asyncio.timeout(reasoning_s if form is REASONING else None):
                    scores[form], cut_short = await self._try_form(form)
            except TimeoutError:
                self._evidence.hurried = True
                break
            if form is chatty and cut_short:
                forms.insert(0, REASONING)
        self._form = max(scores, key=scores.__getitem__)

    async def _try_form(self, form: Form) -> tuple[float, bool]:
        """Count the codes that come back, and say whether the limit may have cut a reply short."""
        self._form, score, cut_short = form, 0.0, False
        for tried in range(PILOT_PROBES):
            if tried > 1 and not score:
                break
            probe = self._writer.fresh(Depth(SHALLOWEST_TOKENS))
            got = await self._ask(self._probe_body(probe))
            right = self._symptom(got, probe) is None
            cut = not got.stopped and got.outcome in (Outcome.OK, Outcome.NO_TOKENS)
            cut_short |= cut and (got.reasoned or not right)
            score += right - (right and cut and got.reasoned) / 2
        return score, cut_short

    async def _repeats_itself(self) -> bool:
        """Say whether an open question gets one reply twice. A cache hit may change it once."""
        texts = set()
        for tried in range(1, OPEN_TRIES + 1):
            texts.add((await self._ask(self._body(OPEN_PROMPT, OPEN_TOKENS))).text)
            if len(texts) < tried:
                return True
        return False

    async def _longest_probe(self) -> int:
        """Return the tokens of the longest probe's text: the workload's, if the context allows."""
        overhead = self._target.prompt_overhead or 0
        context = max(self._workload.longest_context, LEAST_DEEPEST_TOKENS + self._code_tokens)
        wanted = context - self._code_tokens
        if wanted <= self._workload.longest_context:  # Its lengths include the template.
            wanted = max(wanted - overhead, LEAST_DEEPEST_TOKENS)
        sample = min(3 * wanted // 4, CALIBRATION_TOKENS)
        if not await self._calibrate(sample):
            # The model may take far more tokens per word than was assumed. A short probe shows
            # that, but only roughly, so a longer one follows.
            await self._calibrate(SHALLOWEST_TOKENS)
            await self._calibrate(2 * sample // 3)
        answer = min(self._form.limit, LEAST_REASONING_TOKENS)
        if not (told := self._engine.identity.context):
            needed = int(wanted / ESTIMATE_MARGIN) + answer
            _, counted = await self._count(needed)
            if counted == 0 or (counted or 0) >= ESTIMATE_MARGIN * needed:
                return wanted
        room = int(ESTIMATE_MARGIN * ((told or context) - answer)) - overhead
        return max(min(wanted, room), SHALLOWEST_TOKENS)

    async def _calibrate(self, tokens: int) -> bool:
        """Size later probes by the server's count of one. Say whether the server took it."""
        text, counted = await self._count(tokens)
        if counted:
            self._writer.calibrate(text, counted - (self._target.prompt_overhead or 0))
        return counted is not None

    async def _count(self, tokens: int) -> tuple[str, int | None]:
        """Have the server count a probe. It gives 0 without usage, and None if it refuses."""
        text = self._writer.fresh(Depth(tokens)).text(self._form.wording)
        got = await self._ask(self._body(text, self._target.protocol.least_limit))
        taken = got.outcome in (Outcome.OK, Outcome.NO_TOKENS)
        return text, (got.prompt_tokens or 0) if taken else None

    async def _ask(self, body: Json) -> Received:
        await self.sender.send(exchange := Exchange(self._target.protocol, body))
        return self.sender.received(exchange)

    def _symptom(self, got: Received, probe: Probe) -> Symptom | None:
        bare = self._form.wording == CONTINUE and not self._target.protocol.templated
        return probe_symptom(got, probe.code, self._writer, bare and self._evidence.repeatable)

    def _probe_body(self, probe: Probe, fields: Json | None = None) -> Json:
        limit = self._form.limit
        if context := self._engine.identity.context:
            prompt = probe.depth.tokens / ESTIMATE_MARGIN + (self._target.prompt_overhead or 0)
            limit = min(limit, max(int(context - prompt), self._code_tokens))
        return self._body(probe.text(self._form.wording), limit, fields)

    def _body(self, prompt: str, limit: int, fields: Json | None = None) -> Json:
        body = self._probe_payloads.fields(_request(prompt, limit), 0) | (fields or {})
        return laid_over(body, self._target.body)

    def _workload_exchange(self, index: int) -> Exchange:
        request = self._workload.at(index)
        return Exchange(self._payloads.protocol(request), self._payloads.fields(request, index))

    def _due_tokens(self, index: int, exchange: Exchange) -> int | None:
        """Return the tokens that a whole reply has, if the server was told to ignore its end."""
        request = self._workload.at(index)
        exact = exchange.body.get("ignore_eos") is True and request.body is None
        return exchange.body.get(self._target.limit_field(exchange.protocol)) if exact else None


def _is_valid(exchange: Exchange, got: Received) -> bool | None:
    """Grade a reply that had to be a tool call or JSON. Return None for any other."""
    if got.outcome is not Outcome.OK or not got.messages or not is_structured(exchange.body):
        return None
    return grade(exchange.body, got.messages, got.output_tokens) <= Grade.VALID


def _request(text: str, limit: int) -> Request:
    return Request(input_tokens=1, output_tokens=limit, text=text)


def _json(body: Json) -> str:
    return msgspec.json.encode(body).decode()


def _kept(text: str) -> str:
    half = KEPT_CHARACTERS // 2
    return text if len(text) <= KEPT_CHARACTERS else f"{text[:half]} … {text[-half:]}"
