"""A dynamometer for LLM serving engines: how fast, whether to trust it, and why."""

# ruff: noqa: E402
from tokendyno.shadowing import refuse_if_shadowed

refuse_if_shadowed()

from harness import __version__
from tokendyno.api import (
    Run,
    capacity,
    compare,
    gate,
    history,
    load,
    predict,
    recommend,
    report,
    run,
    size,
    tune,
    verify,
    watch,
)
from tokendyno_errors import UsageError

__all__ = [
    "Run",
    "UsageError",
    "__version__",
    "capacity",
    "compare",
    "gate",
    "history",
    "load",
    "predict",
    "recommend",
    "report",
    "run",
    "size",
    "tune",
    "verify",
    "watch",
]
