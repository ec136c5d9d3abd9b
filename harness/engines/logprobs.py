"""Asks a server what it expects after given tokens, on the routes that OpenAI's API and vLLM have.

An adapter names its `Predictor`, and one whose server has routes of its own defines a subclass.
"""

import functools
import heapq
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct

from harness.answers.fidelity import Prediction
from harness.engines.client import Json
from harness.engines.running import RunningServer
from harness.protocols import completions

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOP_TOKENS = 20  # The most that vLLM gives, unless it was started to give more.
OPENAI_TOP_TOKENS = 5
PATIENCE_S = 600.0  # On a CPU, a request may wait for a whole batch of prompts.
BY_ID = "token_id:"

Parsed = TypeVar("Parsed")
Tokens = Sequence[int]


class Scoring(IntEnum):
    """The ways in which a server can score tokens that it did not choose, from worst to best."""

    NONE = 0
    BY_PREFIXES = 1
    IN_ONE_PASS = 2


class NoAnswer(Exception):
    """The server is gone or hangs, so there is no use in asking again."""


class Prompt(Struct, frozen=True):
    text: str
    ids: tuple[int, ...]


class Candidate(Struct):
    token: str
    logprob: float | None = None


class Position(Candidate):
    top_logprobs: list[Candidate] = []


class Logprobs(Struct):
    """OpenAI's completions have the first two fields. llama.cpp sends chat's `content`."""

    tokens: list[str] = []
    top_logprobs: list[dict[str, float | None] | None] = []
    content: list[Position] = []


class Scored(Struct):
    logprob: float | None = None


class Choice(Struct):
    text: str = ""
    logprobs: Logprobs | None = None
    prompt_logprobs: list[dict[int, Scored] | None] | None = None

    def positions(self) -> list[Position]:
        found = self.logprobs or Logprobs()
        return found.content or [
            Position(token, top_logprobs=[Candidate(*each) for each in (top or {}).items()])
            for token, top in zip(found.tokens, found.top_logprobs, strict=False)
        ]


def parse(value: object, kind: type[Parsed]) -> Parsed | None:
    """Convert a server's JSON to this type, or give None if it does not fit."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError:
        return None


def likeliest(logprobs: Iterable[tuple[int, float | None]]) -> dict[int, float]:
    """Keep the top tokens. A server may add the given or chosen token to its list."""
    listed = [(token, logprob) for token, logprob in logprobs if logprob is not None]
    return dict(heapq.nlargest(TOP_TOKENS, listed, key=lambda each: each[1]))


def as_prediction(logprobs: dict[int, float]) -> Prediction | None:
    return Prediction(max(logprobs, key=logprobs.__getitem__), logprobs) if logprobs else None


class Predictor:
    """Asks any OpenAI-compatible server with text, and reads its answer with our tokenizer."""

    scoring = Scoring.NONE
    patience_s = PATIENCE_S
    fields: ClassVar[Mapping[str, Any]] = {}  # Added to each completion request.

    def __init__(self, engine: RunningServer, tokenizer: "Tokenizer | None") -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.failure = ""  # The last response that was no success.

    async def encode(self, text: str) -> list[int] | None:
        """Tokenise text, with any BOS token. Give None if neither we nor the server can."""
        return list(self.tokenizer.encode(text).ids) if self.tokenizer else None

    async def generate(self, prompt: Prompt, count: int, slot: int) -> list[Prediction]:
        """Generate up to `count` greedy tokens. No other request in flight has this `slot`."""
        given = list(prompt.ids) if self.engine.takes_token_ids else prompt.text
        asked: list[Json] = [{"logprobs": TOP_TOKENS}, {"logprobs": OPENAI_TOP_TOKENS}, {}]
        for logprobs in asked:
            if choice := await self.complete(prompt=given, max_tokens=count, **logprobs):
                return self.read(prompt, choice.text, choice.positions())
        return []

    async def score(self, prompt: Tokens, tokens: Tokens, slot: int) -> list[Prediction | None]:
        """Find what the model expects at each of `tokens`, given all that comes before it."""
        return []

    async def post(self, route: str, body: Json) -> Json:
        """Post a body and give the reply's JSON, which is empty if the request failed."""
        response = await self.engine.client.post(route, body, self.patience_s)
        if response.status is None:
            raise NoAnswer(str(response))
        if not response.ok:
            self.failure = str(response)
        return response.json

    async def complete(self, **fields: Any) -> Choice | None:
        body = {"model": self.engine.served_name, "temperature": 0, **self.fields, **fields}
        return await self.send(body)

    async def send(self, body: Json) -> Choice | None:
        """Send a completion request, and give its first choice."""
        response = await self.post(completions.PROTOCOL.route, body)
        return next(iter(parse(response.get("choices"), list[Choice]) or ()), None)

    def spell(self, name: str) -> str:
        """Return the text of a token that the server may have named by its id."""
        number = name.removeprefix(BY_ID)
        if self.tokenizer is None or number == name or not number.isdecimal():
            return name
        anchor = self.tokenizer.encode("a", add_special_tokens=False).ids  # Keeps a leading space.
        return str(self.tokenizer.decode([*anchor, int(number)])).partition("a")[2]

    def read(self, prompt: Prompt, text: str, positions: Sequence[Position]) -> list[Prediction]:
        """Identify the generated tokens by their names if possible, or else from the text."""
        names = "".join(position.token for position in positions)
        if positions and names.startswith((BY_ID, text)):
            return self._named(positions)
        ids = self.tokenizer.encode(prompt.text + text).ids if self.tokenizer else []
        same_prompt = tuple(ids[: len(prompt.ids)]) == prompt.ids
        return [Prediction(token) for token in ids[len(prompt.ids) :] if same_prompt]

    def _named(self, positions: Sequence[Position]) -> list[Prediction]:
        predictions = []
        for position in positions:
            if (token := self._id_of(position.token)) is None:
                break
            top = [(self._id_of(each.token), each.logprob) for each in position.top_logprobs]
            known = [(rival, logprob) for rival, logprob in top if rival is not None]
            # A list with a gap would pass the missing token off as an unlikely one.
            predictions.append(Prediction(token, likeliest(known) if known == top else {}))
        return predictions

    def _id_of(self, name: str) -> int | None:
        if name.startswith(BY_ID) and name.removeprefix(BY_ID).isdecimal():
            return int(name.removeprefix(BY_ID))
        return self._ids_by_text.get(name)

    @functools.cached_property
    def _ids_by_text(self) -> dict[str, int | None]:
        """Map each token's text to its id, or to None if several tokens have that text."""
        if self.tokenizer is None:
            return {}
        # Alone, a token may lose its leading space.
        anchor = self.tokenizer.encode("a", add_special_tokens=False).ids
        pairs = [[*anchor, token] for token in range(self.tokenizer.get_vocab_size())]
        found: dict[str, int | None] = {}
        for token, text in enumerate(self.tokenizer.decode_batch(pairs, skip_special_tokens=False)):
            name = text.partition("a")[2]
            found[name] = None if name in found else token
        return found


class PrefixPredictor(Predictor):
    """Sends each prefix in turn, for a server that cannot score a prompt."""

    scoring = Scoring.BY_PREFIXES

    def __init__(self, engine: RunningServer, tokenizer: "Tokenizer | None") -> None:
        super().__init__(engine, tokenizer)
        self._known: dict[tuple[int, ...], Prediction | None] = {}  # Engines often write alike.

    async def score(self, prompt: Tokens, tokens: Tokens, slot: int) -> list[Prediction | None]:
        prefixes = [(*prompt, *tokens[:count]) for count in range(len(tokens))]
        for prefix in prefixes:
            if prefix not in self._known:
                self._known[prefix] = await self.after(prefix, slot)
        return [self._known[prefix] for prefix in prefixes]

    async def after(self, prefix: Tokens, slot: int) -> Prediction | None:
        """Find what the model expects after this prefix."""
        raise NotImplementedError


class PromptLogprobs(Predictor):
    """Scores a prompt in one pass with vLLM's extensions, which the reference engine has too."""

    scoring = Scoring.IN_ONE_PASS
    fields: ClassVar[Mapping[str, Any]] = {
        "return_tokens_as_token_ids": True,  # vLLM's token texts can lose their leading space.
        "repetition_penalty": 1,  # A model's generation_config.json may set another.
    }

    async def encode(self, text: str) -> list[int] | None:
        if ids := await super().encode(text):
            return ids
        response = await self.post("/tokenize", {"model": self.engine.served_name, "prompt": text})
        return parse(response.get("tokens"), list[int])

    async def score(self, prompt: Tokens, tokens: Tokens, slot: int) -> list[Prediction | None]:
        whole = [*prompt, *tokens]
        choice = await self.complete(prompt=whole, max_tokens=1, prompt_logprobs=TOP_TOKENS)
        tables = (choice and choice.prompt_logprobs) or []
        return [
            as_prediction(likeliest((token, each.logprob) for token, each in (table or {}).items()))
            for table in (tables[len(prompt) :] if len(tables) == len(whole) else ())
        ]
