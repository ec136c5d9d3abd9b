"""Has an engine continue real text in a full batch, and a reference engine score the result."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from harness.answers.fidelity import Continuation, Pair
from harness.engines.engine import Engine
from harness.engines.logprobs import NoAnswer, Predictor, Prompt
from harness.engines.probe import Match, compare_tokenizers
from tokendyno_errors import UsageError
from tokendyno_waits import waiting
from workloads.generate.corpus import text_ending_with
from workloads.generate.vocabulary import load_tokenizer

NEW_TOKENS = 16
CONTEXT = 768
# One for each passage. Most are short, to spare a CPU. The long ones come early, so that the others
# decode beside them.
PROMPT_TOKENS = (48, CONTEXT - 2 * NEW_TOKENS, 320, 64, *(48, 56, 64, 72) * 7)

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
    path = engine.model and engine.model.tokenizer
    if path and await compare_tokenizers(engine, path) is not Match.OTHER_VOCABULARY:
        return engine.adapter.predictor(engine, load_tokenizer(path))
    return engine.adapter.predictor(engine, None)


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
