"""Asks an engine for greedy continuations, with the logprobs behind each choice.

`sample_answers` asks for the few that show whether engines agree. For fidelity, `continue_text` has
an engine continue real text in a full batch, and `score` has the reference engine score the result.
"""

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from msgspec.structs import replace

from harness.answers.agreement import Answer, Answers, ChosenToken, comparable
from harness.answers.fidelity import Continuation, Pair
from harness.answers.vectors import is_usable
from harness.engines.client import as_objects
from harness.engines.engine import Engine
from harness.engines.logprobs import OPENAI_TOP_TOKENS, Choice, NoAnswer, Predictor, Prompt, parse
from harness.engines.probe import Match, compare_tokenizers
from harness.load.target import Target
from harness.protocols import completions
from harness.protocols.outcome import Outcome
from tokendyno_errors import UsageError
from tokendyno_waits import waiting
from workloads.generate.corpus import text_ending_with
from workloads.generate.vocabulary import load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer

NEW_TOKENS = 16
CONTEXT = 768
# One for each passage. Most are short, to spare a CPU. The long ones come early, so that the others
# decode beside them.
PROMPT_TOKENS = (48, CONTEXT - 2 * NEW_TOKENS, 320, 64, *(48, 56, 64, 72) * 7)


ANSWER_TOKENS = 16
# Each leans on the order of earlier words, which is what a wrong rope or attention loses. All are
# short enough for the smallest context, even at a token a letter.
PROMPTS = (
    "The lighthouse keeper wrote three things in her log each night: the wind, the ships she had "
    "seen, and the oil that was left. On the night of the storm she wrote",
    "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <= "
    "right[0]:\n            result.append(left.pop(0))\n        else:\n",
    "Anna has 3 apples, Ben has 7 pears and Cleo has 12 plums. Anna gives her apples to Cleo, and "
    "Ben gives his pears to Anna. Now Cleo has",
    "Monday: soup. Tuesday: rice. Wednesday: fish. Thursday: beans.\nIn reverse order, the meals "
    "of the week were",
    "A river carries sand to the sea, where the current slows and the sand settles. Over thousands "
    "of years this builds",
    "red fox, blue whale, green frog, grey wolf, brown bear. Again: red fox, blue whale, green",
    "Question: Why does bread rise when yeast is mixed into the dough and left somewhere warm?\n"
    "Answer: The yeast",
    "Dear Mr Okafor,\n\nThank you for your letter of 4 March about the broken gate. I am sorry to "
    "say that",
)
# Each prompt, cut short in two places. These are streamed on the load's own endpoint.
OPENINGS = tuple(
    "".join(words[: round(len(words) * share)])
    for words in (re.findall(r"\s*\S+", prompt) for prompt in PROMPTS)
    for share in (0.4, 0.7)
)
OPENING_TOKENS = 8
# As a JSON value, or in the error of a Python server that could not write it.
NOT_A_NUMBER = r"[:,\[]\s*-?NaN\s*[,}\]]|not JSON compliant: nan"
TRIES = 2  # One failed request may be the network's doing.

Result = TypeVar("Result")


async def continue_text(engine: Engine) -> tuple[Continuation, ...]:
    """Return the engine's greedy continuations, or raise a UsageError if it gives none."""
    label, predictor = engine.spec.label, await _predictor(engine)
    context = engine.identity.context or (engine.model and engine.model.context) or CONTEXT
    room = max(context - 2 * NEW_TOKENS, 1)

    async def one(index: int, slot: int) -> Continuation:
        prompt = await _prompt(predictor, index, min(PROMPT_TOKENS[index], room))
        return Continuation(prompt.ids, tuple(await predictor.generate(prompt, NEW_TOKENS, slot)))

    found = await _in_a_batch(engine, one, len(PROMPT_TOKENS))
    if not any(each.predictions for each in found):
        cause = predictor.failure or "it gave no token"
        raise UsageError(f"Cannot measure the fidelity of {label}: no prompt worked ({cause}).")
    return tuple(found)


async def score(
    reference: Engine, continuations: Mapping[str, Sequence[Continuation]]
) -> dict[str, list[list[Pair]]]:
    """Score every continuation on the reference, and return the pairs by label and prompt.

    The continuations of one prompt are scored in a row, while that prompt is cached.
    """
    predictor = await _predictor(reference)

    async def pairs(ours: Continuation, slot: int) -> list[Pair]:
        scored = await predictor.score(ours.prompt, ours.tokens, slot) if ours.tokens else []
        both = zip(scored, ours.predictions, strict=False)
        return [(theirs, our) for theirs, our in both if theirs]

    async def one(index: int, slot: int) -> dict[str, list[Pair]]:
        return {label: await pairs(each[index], slot) for label, each in continuations.items()}

    found = await _in_a_batch(reference, one, min(map(len, continuations.values())))
    return {label: [prompt[label] for prompt in found] for label in continuations}


async def _predictor(engine: Engine) -> Predictor:
    return engine.adapter.predictor(engine, await _shared_tokenizer(engine))


async def _shared_tokenizer(engine: Engine) -> "Tokenizer | None":
    """Load the model's tokenizer, unless there is none or the server has another vocabulary."""
    path = engine.model and engine.model.tokenizer
    if path and await compare_tokenizers(engine, path) is not Match.OTHER_VOCABULARY:
        return load_tokenizer(path)
    return None


async def _prompt(predictor: Predictor, passage: int, most_tokens: int) -> Prompt:
    """Build a prompt of whole words that starts at a passage and fits in `most_tokens`."""
    words = re.findall(r"\s*\S+", text_ending_with(passage - 1))[:most_tokens]
    while ids := await predictor.encode("".join(words)):
        if len(ids) <= most_tokens or len(words) == 1:
            return Prompt("".join(words), tuple(ids))
        del words[max(len(words) * most_tokens // len(ids), 1) :]
    raise UsageError(
        f"Cannot measure the fidelity of {predictor.engine.spec.label}: its tokenizer is unknown. "
        "Name its model with --tokenizer."
    )


async def _in_a_batch(
    engine: Engine, work: Callable[[int, int], Awaitable[Result]], count: int
) -> list[Result]:
    """Run `work(index, slot)` for each index, as many at once as the engine has slots."""
    pending, results = iter(range(count)), dict[int, Result]()

    async def worker(slot: int) -> None:
        for index in pending:
            results[index] = await work(index, slot)

    slots = range(min(engine.identity.slots or count, count))
    workers = [asyncio.create_task(worker(slot)) for slot in slots]
    try:
        doing = f"{engine.spec.label} is reading the prompts for fidelity"
        with waiting(doing, lambda: f"{len(results)} of {count} done"):
            await asyncio.gather(*workers)
    except NoAnswer as error:
        raise UsageError(
            f"{engine.spec.label} stopped answering while fidelity was measured: {error}."
        ) from None
    finally:
        for task in workers:
            task.cancel()
        await asyncio.wait(workers)
    return [results[index] for index in range(count)]


async def sample_answers(engine: Engine, targets: Collection[Target] = ()) -> Answers:
    """Collect the engine's answers for loads on these targets. A failed request gives None."""
    model = engine.weights and engine.weights.partition(", ")[0]
    found = Answers(
        engine=engine.spec.label,
        weights=engine.weights,
        model=engine.weights if engine.random_weights else model,  # Each kind draws its own.
    )
    generating = next((each for each in targets if each.protocol.generates), None)
    with waiting(f"{engine.spec.label} is answering a few prompts, to check agreement"):
        if generating or not targets:
            found = replace(found, answers=await _completions(engine))
        if generating:
            found = await _with_streamed(found, engine, generating)
        if embedding := next((each for each in targets if not each.protocol.generates), None):
            vectors = await _ask_each(PROMPTS, lambda prompt: _embed(engine, embedding, prompt))
            found = replace(found, vectors=vectors)
    return found


async def _with_streamed(found: Answers, engine: Engine, target: Target) -> Answers:
    async def stream(prompts: Sequence[str], tokens: int) -> tuple[str | None, ...]:
        return await _ask_each(prompts, lambda prompt: _stream(engine, target, prompt, tokens))

    answers, protocol = found.answers, target.protocol
    templated = protocol.templated and not any(answers)  # It may have no completions route.
    if templated:
        texts = await stream(PROMPTS, ANSWER_TOKENS)
        answers = tuple(None if text is None else Answer(text) for text in texts)
    streamed = await stream(OPENINGS, OPENING_TOKENS)
    has_logprobs = any(answer and answer.steps for answer in answers)
    return replace(
        found,
        answers=answers,
        templated=templated,
        endpoint=protocol.name,
        streamed=streamed,
        streamed_again=() if has_logprobs else await stream(OPENINGS, OPENING_TOKENS),
    )


async def _ask_each(
    prompts: Sequence[str], ask: Callable[[str], Awaitable[Result | None]]
) -> tuple[Result | None, ...]:
    """Send the prompts at once. If only some fail, send those again one at a time."""
    found = await asyncio.gather(*map(ask, prompts))
    for at in [at for at, each in enumerate(found) if each is None] * TRIES:
        if found[at] is None and any(each is not None for each in found):
            found[at] = await ask(prompts[at])
    return tuple(found)


async def _completions(engine: Engine) -> tuple[Answer | None, ...]:
    """Ask for greedy completions, with logprobs if the server gives them."""
    body: dict[str, Any] = {
        "model": engine.served_name,
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
    }
    # Prompts go as token ids if possible, so that no engine adds a BOS token that another omits.
    tokenizer = await _shared_tokenizer(engine) if engine.takes_token_ids else None
    if tokenizer:
        body |= engine.adapter.predictor.fields
    predictor = engine.adapter.predictor(engine, tokenizer)
    predictor.patience_s = engine.patience_s

    async def ask(prompt: str) -> Answer | None:
        plain = body | {"prompt": tokenizer.encode(prompt).ids if tokenizer else prompt}
        try:
            choice = await predictor.send(plain | {"logprobs": OPENAI_TOP_TOKENS})
            if choice is None and await _gives_nan(engine, plain):
                return Answer("", not_finite=True)
            choice = choice or await predictor.send(plain)
        except NoAnswer:
            return None
        return _answer(choice, predictor.spell) if choice else None

    return await _ask_each(PROMPTS, ask)


async def _gives_nan(engine: Engine, body: Mapping[str, Any]) -> bool:
    """Return whether a request for logprobs fails because of NaN, which JSON does not allow."""
    asked = {**body, "logprobs": OPENAI_TOP_TOKENS}
    response = await engine.client.post(completions.PROTOCOL.route, asked, engine.patience_s)
    return bool(re.search(NOT_A_NUMBER, response.text))


async def _stream(engine: Engine, target: Target, prompt: str, tokens: int) -> str | None:
    protocol = target.protocol
    body = {"model": target.model, **engine.spec.body, "temperature": 0, "stream": True}
    body |= protocol.prompt_fields(prompt)
    body[target.length_field] = max(tokens, protocol.least_limit)
    reply = (await engine.client.ask(protocol, body, engine.patience_s)).decoded(protocol)
    answered = reply.outcome in (Outcome.OK, Outcome.NO_TOKENS)  # The model may end at once.
    return "".join(reply.texts[:1]) if answered else None


async def _embed(engine: Engine, target: Target, prompt: str) -> tuple[float, ...] | None:
    body = {"model": target.model, **engine.spec.body, **target.protocol.prompt_fields(prompt)}
    response = await engine.client.ask(target.protocol, body, engine.patience_s)
    given = next((each.get("embedding") for each in as_objects(response.json.get("data"))), None)
    if isinstance(given, str):
        with suppress(ValueError):
            given = np.frombuffer(base64.b64decode(given), "<f4").tolist()
    vector = parse(given, tuple[float, ...])
    return vector if is_usable(vector) else None


def _answer(choice: Choice, spell: Callable[[str], str]) -> Answer:
    steps, not_finite = [], False
    for position in choice.positions():
        top = position.top_logprobs
        not_finite |= bool(top) and all(each.logprob is None for each in top)
        # The likeliest goes in last, to stand for all that have the same comparable form.
        ranked = sorted((each.logprob, each.token) for each in top if each.logprob is not None)
        best = {comparable(spell(name)): logprob for logprob, name in ranked}
        steps.append(ChosenToken(comparable(spell(position.token)), best))
    return Answer(choice.text, tuple(steps), not_finite)
