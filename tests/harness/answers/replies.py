"""Makes engines' stored answers for tests."""

import numpy as np

from harness.answers.agreement import Answer, Answers

WORDS = [first + rest for first in "bcdfhm" for rest in ("at", "en", "og")]
TEXTS = [" ".join(WORDS[first : first + 10]) for first in range(8)]
VECTORS = np.random.default_rng(0).normal(size=(8, 64))


def saying(texts, engine="engine", templated=False):
    """Make the answers of a server that gives no logprobs."""
    return Answers(
        engine=engine,
        weights=None,
        answers=tuple(None if text is None else Answer(text) for text in texts),
        templated=templated,
        endpoint="chat",
        streamed=tuple(texts),
        streamed_again=tuple(texts),
    )


def embedding(vectors):
    rows = tuple(None if row is None else tuple(map(float, row)) for row in vectors)
    return Answers(engine="engine", weights=None, vectors=rows)
