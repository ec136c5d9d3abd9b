"""Scrapes the server's Prometheus metrics."""

import contextlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from statistics import fmean
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from harness.engines.prometheus_names import Dialect
from harness.telemetry.rows import Row, SamplingTarget, ServerSample, UnavailableError
from harness.urls import proxy_for

TIMEOUT_S = 5.0
LARGEST_PAGE_BYTES = 16 * 2**20
SHORTEST_PERIOD_S = 0.25
# The server pays for every line that it renders, on the thread that streams tokens. At this
# rate vLLM's page of some 55 kB is read about every three seconds.
PAGE_BYTES_PER_S = 20_000
START_TIME = re.compile(r"^process_start_time_seconds\b.*", re.MULTILINE)
SERIES_NAME = re.compile(r"[\w:]+")
MODEL_NAME = re.compile(r'[{,]model_name="([^"]+)"')
KEPT_LABELS = ("le", "finished_reason")  # A series with one of these is kept as `name{value}`.


class ServerSource:
    """Reads one server's page. With `traffic`, it also reads the series about its requests."""

    def __init__(self, target: SamplingTarget, traffic: bool = False) -> None:
        address, mark, query = target.url.partition("?")
        self._url = address.rstrip("/").removesuffix("/v1") + "/metrics" + mark + query
        self._traffic = traffic
        self.models: set[str] = set()  # Those that the latest page names.
        self._headers = target.headers
        proxy = proxy_for(target.url)
        proxies = ProxyHandler({"http": proxy, "https": proxy} if proxy else {})
        self._opener = OpenerDirector()  # It has no handler for redirects, which would leak a key.
        for handler in (proxies, HTTPHandler(), HTTPSHandler()):
            self._opener.add_handler(handler)
        self._dialects = target.dialects
        self.period_s = SHORTEST_PERIOD_S

    def first(self) -> Iterator[Row]:
        yield self.scrape()

    def sample(self) -> Iterator[Row]:
        with contextlib.suppress(UnavailableError):  # An overloaded server may miss one.
            yield self.scrape()

    def last(self) -> Iterator[Row]:
        yield self.scrape()

    def scrape(self) -> ServerSample:
        page = self._fetch()
        time_ns = time.monotonic_ns()
        self.period_s = max(SHORTEST_PERIOD_S, len(page) / PAGE_BYTES_PER_S)
        text = page.decode(errors="replace")
        series = read_series(text, self._dialects, self._traffic)
        self.models = set(MODEL_NAME.findall(text))
        if not series:
            raise UnavailableError(
                "/metrics has no series that we know. vLLM has none with --disable-log-stats."
            )
        return ServerSample(time_ns=time_ns, series=series, started_s=_start_time(text))

    def _fetch(self) -> bytes:
        try:
            request = Request(self._url, headers=self._headers)
            with self._opener.open(request, timeout=TIMEOUT_S) as response:
                if response.status != 200:
                    raise UnavailableError(f"/metrics answered HTTP {response.status}.")
                return bytes(response.read(LARGEST_PAGE_BYTES))
        except (OSError, HTTPException, ValueError) as error:
            # Only its type: the text of an error about a header would hold the key.
            raise UnavailableError(f"/metrics did not answer ({type(error).__name__}).") from None


def read_series(page: str, dialects: Sequence[Dialect], traffic: bool = False) -> dict[str, float]:
    """Return one value for each series of a /metrics page that a dialect names."""
    owners = {name: dialect for dialect in dialects for name in dialect.names}
    if traffic:
        owners |= {name: dialect for dialect in dialects for name in dialect.traffic.names}
    prefixed = [dialect for dialect in dialects if dialect.counter_prefix]
    samples: dict[str, list[Sample]] = defaultdict(list)
    for line in page.splitlines():
        name = found[0] if (found := SERIES_NAME.match(line)) else ""
        if dialect := owners.get(name) or next((d for d in prefixed if d.is_counter(name)), None):
            for sample in _parse(line):
                if dialect.counts(sample.labels):
                    key = _key(name, sample) if traffic else name
                    owners[key] = dialect
                    samples[key].append(sample)
    return {name: _combine(name, parts, owners[name]) for name, parts in samples.items()}


def _key(name: str, sample: Sample) -> str:
    kept = next((sample.labels[label] for label in KEPT_LABELS if label in sample.labels), None)
    return name if kept is None else f"{name}{{{kept}}}"


def _start_time(page: str) -> float | None:
    samples = (each for line in START_TIME.findall(page) for each in _parse(line))
    return max((float(each.value) for each in samples), default=None)


def _parse(line: str) -> Iterator[Sample]:
    with contextlib.suppress(ValueError, IndexError):
        for family in text_string_to_metric_families(line):
            yield from (sample for sample in family.samples if math.isfinite(sample.value))


def _combine(name: str, samples: Sequence[Sample], dialect: Dialect) -> float:
    """Sum a series over its labels, or average it if it is a ratio."""
    replicas: dict[str | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    values = []
    for sample in samples:
        if (rank := sample.labels.get(dialect.rank_label)) is None:
            values.append(float(sample.value))
        else:
            replicas[sample.labels.get(dialect.replica_label)][rank] += sample.value
    values += (ranks[min(ranks, key=lambda rank: rank.zfill(8))] for ranks in replicas.values())
    if name in (dialect.acceptance_rate, dialect.tokens_per_step):
        return fmean([value for value in values if value] or [0.0])  # An idle replica reports 0.
    return fmean(values) if name in dialect.kv_usage else sum(values)
