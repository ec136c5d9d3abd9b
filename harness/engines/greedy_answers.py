"""Asks an engine for a few greedy continuations, with the logprobs behind each choice."""

import asyncio
from collections.abc import Callable
from typing import Any

from harness.answers.agreement import Answer, Answers, ChosenToken, comparable
from harness.engines.engine import Engine
from harness.engines.logprobs import BY_ID, OPENAI_TOP_TOKENS, Choice, NoAnswer
from harness.engines.probe import Match, compare_tokenizers
from harness.protocols.outcome import Outcome
from tokendyno_waits import waiting
from workloads.generate.vocabulary import load_tokenizer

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


async def sample_answers(engine: Engine) -> Answers:
    """Collect the engine's answers. A failed request gives None, and never raises."""
    body: dict[str, Any] = {
        "model": engine.served_name,
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
    }
    encode: Callable[[str], str | list[int]] = str
    spell: Callable[[str], str] = str
    if codec := await _codec(engine):
        encode, spell = codec.encode, codec.spell
        body |= engine.adapter.predictor.fields

    predictor = engine.adapter.predictor(engine, None)
    predictor.patience_s = engine.patience_s

    async def ask(prompt: str) -> Answer | None:
        plain = body | {"prompt": encode(prompt)}
        try:
            choice = await predictor.send(plain | {"logprobs": OPENAI_TOP_TOKENS})
            choice = choice or await predictor.send(plain)
        except NoAnswer:
            return None
        return _answer(choice, spell) if choice else None

    with waiting(f"{engine.spec.label} is answering {len(PROMPTS)} prompts, to check agreement"):
        answers = await asyncio.gather(*map(ask, PROMPTS))
        protocol = engine.client.protocol
        templated = protocol.templated and not any(answers)  # It may have no completions route.
        if templated:
            answers = await asyncio.gather(*(_ask_in_chat(engine, prompt) for prompt in PROMPTS))
    return Answers(
        engine=engine.spec.label,
        weights=engine.weights,
        answers=tuple(answers),
        templated=templated,
    )


async def _ask_in_chat(engine: Engine, prompt: str) -> Answer | None:
    """Ask on the plan's endpoint, which gives only text."""
    protocol = engine.client.protocol
    body = {"model": engine.served_name, "temperature": 0, "stream": True}
    body |= protocol.prompt_fields(prompt) | {protocol.limit_fields[0]: ANSWER_TOKENS}
    reply = (await engine.client.ask(protocol, body, engine.patience_s)).decoded(protocol)
    return Answer(reply.texts[0]) if reply.outcome is Outcome.OK else None


class Codec:
    """Encodes prompts as token ids, so that no engine adds a BOS token that another omits."""

    def __init__(self, engine: Engine) -> None:
        assert engine.model and engine.model.tokenizer
        self._tokenizer = load_tokenizer(engine.model.tokenizer)
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False).ids

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def spell(self, token: str) -> str:
        number = token.removeprefix(BY_ID)
        if number == token or not number.isdecimal():
            return token
        return str(self._tokenizer.decode([*self._anchor, int(number)])).partition("a")[2]


async def _codec(engine: Engine) -> Codec | None:
    path = engine.model and engine.model.tokenizer
    if not path or not engine.adapter.takes_token_ids:
        return None
    match = await compare_tokenizers(engine, path)
    return None if match is Match.OTHER_VOCABULARY else Codec(engine)


def _answer(choice: Choice, spell: Callable[[str], str]) -> Answer:
    steps = []
    for position in choice.positions():
        top = position.top_logprobs
        # The likeliest goes in last, to stand for all that have the same comparable form.
        ranked = sorted((each.logprob, each.token) for each in top if each.logprob is not None)
        best = {comparable(spell(name)): logprob for logprob, name in ranked}
        steps.append(ChosenToken(comparable(spell(position.token)), best))
    return Answer(choice.text, tuple(steps))
