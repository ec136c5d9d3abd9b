"""Gathers what a plug-in needs in order to add a kind of engine. See docs/engines.md."""

from harness.engines.adapter import Adapter, Launch, settings
from harness.engines.client import Client, Identity
from harness.engines.process import HOST
from harness.engines.prometheus_names import Dialect
from harness.engines.running import RunningServer as Engine
from harness.engines.search_space import Dimension, either, numbers
from harness.load.target import Target
from harness.verdict.diagnosis import Advice

__all__ = [
    "HOST",
    "Adapter",
    "Advice",
    "Client",
    "Dialect",
    "Dimension",
    "Engine",
    "Identity",
    "Launch",
    "Target",
    "either",
    "numbers",
    "settings",
]
