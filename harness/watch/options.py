"""Reads and checks what `watch` was asked to do."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from harness.budget import parse_budget
from harness.engines.limits import Limits
from harness.engines.spec import EngineSpec, check_specs, parse_spec
from harness.keys import tag_without_keys
from harness.metrics.slo import Slo, parse_slo
from harness.watch.slo import WATCHABLE, histogram_name
from tokendyno_errors import UsageError

INTERVAL_S = 1.0
METRICS_ROUTE = re.compile(r"/metrics/?(?=\?|$)")


@dataclass(frozen=True)
class WatchOptions:
    servers: tuple[EngineSpec, ...]
    duration_s: float = math.inf
    interval_s: float = INTERVAL_S
    slo: Slo | None = None
    tags: dict[str, str] = field(default_factory=dict)


def read_options(
    urls: Sequence[str],
    *,
    duration: str | float | None = None,
    interval: str | float | None = None,
    slo: str | None = None,
    api_key_env: str | None = None,
    headers: Mapping[str, str] | None = None,
    tags: Mapping[str, str] | None = None,
) -> WatchOptions:
    if not urls:
        raise UsageError("Give the URL of a server to watch, such as http://127.0.0.1:8000.")
    servers = _labelled([_server(url, api_key_env, headers or {}) for url in urls])
    check_specs(servers, Limits())
    return WatchOptions(
        servers=servers,
        duration_s=math.inf if duration is None else _seconds("duration", duration),
        interval_s=INTERVAL_S if interval is None else _seconds("interval", interval),
        slo=None if slo is None else _slo(slo),
        tags=dict(tag_without_keys(name, str(value)) for name, value in (tags or {}).items()),
    )


def _server(text: str, api_key_env: str | None, headers: Mapping[str, str]) -> EngineSpec:
    named = parse_spec(text) if re.search(r"://|:\d", text) else None
    if named is None or named.url is None:
        raise UsageError(
            "watch takes the URLs of running servers, such as http://127.0.0.1:8000, and starts "
            "no engine."
        )
    url = METRICS_ROUTE.sub("", named.url)
    return EngineSpec(label=named.label, url=url, api_key_env=api_key_env, headers=dict(headers))


def _labelled(servers: Sequence[EngineSpec]) -> tuple[EngineSpec, ...]:
    """Refuse a server that would count twice, and number those that share a label."""
    urls = [str(server.url).rstrip("/").removesuffix("/v1") for server in servers]
    labels = [server.label for server in servers]
    for url, label in zip(urls, labels, strict=True):
        if urls.count(url) > 1:
            raise UsageError(f"{label} is given twice, so its traffic would count twice.")
    return tuple(
        replace(server, label=f"{server.label} #{at}") if labels.count(server.label) > 1 else server
        for at, server in enumerate(servers, start=1)
    )


def _seconds(what: str, given: str | float) -> float:
    try:
        return parse_budget(given)
    except UsageError as error:
        raise UsageError(str(error).replace("budget", what, 1)) from None


def _slo(text: str) -> Slo:
    slo = parse_slo(text)
    for limit in slo.limits:
        if histogram_name(limit) not in WATCHABLE:
            raise UsageError(
                f"No server's /metrics shows {limit.metric.short_name}. A watch can check "
                f"{', '.join(WATCHABLE)}."
            )
    return slo
