"""Compares two servers' embeddings of the same inputs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SAME_COSINE = 0.99999

Vectors = Sequence[Sequence[float] | None]  # None where the reply had no usable vector.


def is_usable(vector: Sequence[float] | None) -> bool:
    """Return whether a vector has a direction: it is finite, and not all zeros."""
    return vector is not None and bool(np.isfinite(vector).all() and np.any(vector))


def dimensions(vectors: Vectors) -> set[int]:
    return {len(vector) for vector in vectors if vector}


def is_constant(vectors: Vectors) -> bool:
    """Return whether different inputs all got the same vector."""
    if len(dimensions(vectors)) != 1:
        return False
    rows = _directions(vectors)
    return len(rows) > 1 and bool((rows @ rows[0]).min() > SAME_COSINE)


def lowest_cosine(ours: Vectors, theirs: Vectors) -> float:
    return float((_directions(ours) * _directions(theirs)).sum(axis=1).min())


def mistaken_inputs(ours: Vectors, theirs: Vectors) -> int:
    """Count our vectors that are nearer to their vector for another input.

    Some models give all inputs a high cosine, so that alone does not show the right input.
    """
    cosines = _directions(ours) @ _directions(theirs).T
    return int((cosines.max(axis=1) - cosines.diagonal() > 1 - SAME_COSINE).sum())


def _directions(vectors: Vectors) -> NDArray[np.float64]:
    rows = np.array([vector for vector in vectors if vector], dtype=np.float64)
    rows /= np.abs(rows).max(axis=1, keepdims=True)  # The squares of huge values would overflow.
    directions: NDArray[np.float64] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return directions
