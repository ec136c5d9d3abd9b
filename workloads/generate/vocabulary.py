"""Chooses the words for generated prompts. Each word is one token in any position."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from tokendyno_errors import WorkloadError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_WORDS = 4096
ENOUGH_WORDS = 256
MIN_WORDS = 24
# Past the byte and control tokens that most vocabularies open with, and inside any real one.
BLIND_IDS = range(1000, 2000)
_WORD_TOKEN = re.compile("[Ġ▁ ]?([a-z]+)")

# For a server whose tokenizer is unknown: so common that they are one token nearly everywhere.
_COMMON = """
    about act add after air all also and any are area art ask back bad bank base bed best big
    bit black blue board body book box break bus but call can car card care case cat change check
    child city class close code cold color come control cost count cover cut dark data date day
    deep design do dog door down draw drive drop each early end even event ever eye face fact
    fall family far fast field file fill find fire first fish fit five flow food foot for form
    four free from front full game get go gold good great green ground group hand hard has have
    head heart help here high hold home hot hour house how image is it job just keep key kind
    know land large last late law lead learn left less let level life light like line link list
    live load long look low made main make man map mark market match mean men mind model month
    more most move music name near need net never new next night not note now number off old one
    only open order other our out over own page paper part pass path pay people person place plan
    play point port post power press print public put question rate read real red report rest
    right road rock room round rule run safe same say school sea second see self send set
    shape ship shop short show side sign site size small soft some sort sound space stand star
    start state step stop store story study sun system table take team term test text that the
    then there they thing think this three time top town track train tree true try turn two type
    under unit use value very view walk wall war was watch water way week well what when where
    which white who will wind with wood word work world write year yes you your
"""


@dataclass(frozen=True)
class Vocabulary:
    ids: tuple[int, ...]
    words: tuple[str, ...]
    separator: str = " "
    opening: str = ""  # What must stand before the first word for it to be one token too.
    exact: bool = True  # Whether n words are known to tokenise as n tokens.

    def write(self, words: Iterable[str]) -> str:
        return self.opening + self.separator.join(words)


@lru_cache(maxsize=4)
def load_tokenizer(path: Path) -> "Tokenizer":
    """Load a tokenizer.json, or the one in a model's folder."""
    from tokenizers import Tokenizer

    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing narrower.
        raise WorkloadError(f"Cannot load the tokenizer {file}: {error}.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@lru_cache(maxsize=4)
def vocabulary_of(path: Path | None) -> Vocabulary:
    """Find words that the tokenizer encodes as one token each, or else use common English ones."""
    common = tuple(_COMMON.split())
    if path is None:
        return Vocabulary(tuple(BLIND_IDS), common, exact=False)
    tokenizer = load_tokenizer(path)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    added = tokenizer.get_added_tokens_decoder()
    tokens = {id_: token for token, id_ in tokenizer.get_vocab().items() if id_ not in added}
    matches = (_WORD_TOKEN.fullmatch(tokens[id_]) for id_ in sorted(tokens))
    candidates = list(dict.fromkeys(islice((m[1] for m in matches if m), 3 * MAX_WORDS)))
    usable = []
    # Words with no space in front come first, because some chat templates trim one away.
    for opening, separator in (("", " "), (" ", " "), ("", "")):
        found = dict(islice(_single_tokens(candidates, opening, separator, encode), MAX_WORDS))
        vocabulary = Vocabulary(tuple(found), tuple(found.values()), separator, opening)
        if len(found) >= MIN_WORDS and _stay_apart(vocabulary, encode):
            usable.append(vocabulary)
            if len(found) >= ENOUGH_WORDS:
                break
    inexact = Vocabulary(tuple(sorted(tokens)[:MAX_WORDS]), common, exact=False)
    return max(usable, key=lambda each: len(each.words), default=inexact)


def _single_tokens(
    words: list[str], opening: str, separator: str, encode: Callable[[str], list[int]]
) -> Iterator[tuple[int, str]]:
    for word in words:
        ids = encode(opening + word + separator + word)
        if len(ids) == 2:
            yield ids[1], word


def _stay_apart(vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> bool:
    """Check that no token spans two words, on all words in a row and on all common pairs."""
    common = vocabulary.words[:32]
    pairs = (word for first in common for second in common for word in (first, second))
    words = [*vocabulary.words, *pairs]
    return len(encode(vocabulary.write(words))) == len(words)
