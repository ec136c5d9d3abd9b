"""Writes probes: real text with a random code in it, which ends where the code must be repeated."""

import random
import re
import string
from dataclasses import dataclass, replace
from functools import cache

from workloads.generate.corpus import SEPARATOR, passages

SHALLOWEST_TOKENS = 96
DEEPER_LEVELS = 4
LEAST_FILLER_PIECES = 24
GROUP = re.compile(r"\d{4}", re.ASCII)
# Most tokenizers give each of these about one token, whatever the text.
PIECE = re.compile(r"\s*(?:[^\W\d]+|\S)")
TOKENS_PER_PIECE = 1.25  # On the high side. It is used until the server has counted a prompt.
# A tokenizer that spells words out gives counts that depend on each passage's word lengths.
SPELLING_MARGIN = 1.1
FIELD = "ticket_id"
NAMES = ("ALDER", "BIRCH", "CEDAR", "HAZEL", "MAPLE", "ROWAN")
# A probe's last lines. A base model continues the first, and a chat model obeys the second.
CONTINUE = "{opening}"
INSTRUCT = "Copy the line of {record} from above, word for word.\n{opening}"


@dataclass(frozen=True)
class Depth:
    tokens: int  # The prompt's length.
    midway: bool = False  # The code is in its middle, and not at its start.


@dataclass(frozen=True)
class Probe:
    depth: Depth
    salt: str  # Its first line, which keeps it out of the prefix cache.
    before: str
    record: str
    code: str
    after: str

    def text(self, wording: str) -> str:
        opening = f'{self.record}: {FIELD}="'
        question = wording.format(record=self.record, opening=opening)
        parts = (self.salt, self.before, f'{opening}{self.code}"', self.after, question)
        return SEPARATOR.join(filter(None, parts))


def depths_up_to(longest: int) -> list[Depth]:
    """List the depths to probe, shallowest first. They halve from the longest."""
    halves = (longest >> level for level in range(DEEPER_LEVELS))
    deeper = [tokens for tokens in halves if tokens >= 1.5 * SHALLOWEST_TOKENS]
    lengths = [SHALLOWEST_TOKENS, *reversed(deeper)]
    return [*map(Depth, lengths), Depth(max(longest, SHALLOWEST_TOKENS), midway=True)]


class ProbeWriter:
    """Writes probes from a seed, and remembers every code so as to know it in any reply."""

    def __init__(self, seed: str, groups: int) -> None:
        self.tokens_per_piece = TOKENS_PER_PIECE
        self.code_characters = 5 * groups - 1
        self._random = random.Random(seed)
        self._groups = groups
        self._owners: dict[tuple[str, ...], str] = {}  # Each run of two or three groups.

    def fresh(self, depth: Depth) -> Probe:
        pieces = self._filler_pieces(depth)
        record = f"Record {self._random.choice('KMRTX')}{self._random.randrange(2, 10)}"
        record += f"-{self._random.choice(NAMES)}"
        before = self._filler(pieces // 2) if depth.midway else ""
        after = self._filler(pieces // 2 if depth.midway else pieces)
        return Probe(depth, self._salt(), before, record, self._code(), after)

    def sibling(self, probe: Probe) -> Probe:
        """Write a probe that is the same up to its code, so that the two share a prefix."""
        return replace(probe, code=self._code(), after=self.fresh(probe.depth).after)

    def twin(self, probe: Probe) -> Probe:
        """Write the same probe with another first line, so that nothing of it is cached."""
        return replace(probe, salt=self._salt())

    def calibrate(self, text: str, counted_tokens: int) -> None:
        """Size later probes by the server's count of this one."""
        code = self.code_characters  # It takes about a token per character, whatever words take.
        counted = min(max((counted_tokens - code) / (len(PIECE.findall(text)) - code), 0.8), 8.0)
        self.tokens_per_piece = counted * SPELLING_MARGIN if counted > 2 else counted

    def foreign_code(self, text: str, own: str, groups: int) -> str | None:
        """Find another probe's code of which the text holds this many groups in a row."""
        ours = set(runs_in(own, groups))
        found = (self._owners.get(run) for run in runs_in(text, groups) if run not in ours)
        return next(filter(None, found), None)

    def _filler_pieces(self, depth: Depth) -> int:
        pieces = round((depth.tokens - self.code_characters) / self.tokens_per_piece)
        others = 32  # The salt, the record's line and the question.
        return max(pieces - others, LEAST_FILLER_PIECES)

    def _code(self) -> str:
        code = "-".join(map(str, self._random.sample(range(1000, 10_000), self._groups)))
        self._owners |= dict.fromkeys((*runs_in(code, 2), *runs_in(code, 3)), code)
        return code

    def _salt(self) -> str:
        return "".join(self._random.choices(string.ascii_uppercase, k=6))

    def _filler(self, count: int) -> str:
        pieces: list[str] = []
        while len(pieces) < count:
            for passage in self._random.sample(_prose(), len(_prose())):
                pieces += passage
        return "".join(pieces[:count]).strip()


def runs_in(text: str, length: int) -> list[tuple[str, ...]]:
    """List each run of `length` groups of four digits. What separates them does not matter."""
    groups = GROUP.findall(text)
    return [tuple(groups[at : at + length]) for at in range(len(groups) - length + 1)]


def holds(text: str, code: str) -> bool:
    return code.replace("-", "") in re.sub(r"[\W_]", "", text)


@cache
def _prose() -> list[list[str]]:
    """Split the corpus's English prose into pieces. Other text has more tokens per piece."""
    prose = (text for text in passages() if text.isascii() and not re.search(r"[{}=_|<>]|  ", text))
    return [PIECE.findall(SEPARATOR + text) for text in prose]
