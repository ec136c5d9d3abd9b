"""Defines the exit codes, which scripts and CI rely on."""

from enum import IntEnum


class ExitCode(IntEnum):
    GOOD = 0
    REGRESSION = 1
    BAD_INPUT = 2
    INCONCLUSIVE = 3
    INVALID = 4  # An invalid run, or runs that cannot be compared.
    BUG = 70  # Python's own code for a crash is 1, which would read as a regression.
    INTERRUPTED = 130
