"""Kernels for Hopper cards, in Gluon: Triton with explicit layouts and shared memory.

Each does the job of a portable kernel in the folder above, and has the same plain-torch twin.
"""

from importlib.metadata import version

TRITON_RELEASES = ("3.6.", "3.7.")  # Gluon is experimental, and changes with each release.


def runs_on(capability: tuple[int, int]) -> bool:
    """Say whether these kernels run on a card, with the Triton that is installed."""
    return capability[0] == 9 and version("triton").startswith(TRITON_RELEASES)
