"""Maps the figures that the harness reads to the names of a server's Prometheus metrics."""

from collections.abc import Mapping

from msgspec import Struct, field

NOT_SERIES = ("counter_prefix", "replica_label", "rank_label", "how_to_enable")


class Traffic(Struct, frozen=True, kw_only=True):
    """Names the series that describe the requests. Only `watch` reads them."""

    input_tokens: str = ""
    output_tokens: str = ""
    decode_s: str = ""  # The time that requests spent on those output tokens.
    # Requests that failed, were refused or were given up. `name{value}` picks a finished_reason.
    unfinished: tuple[str, ...] = ()

    # Histograms, without their suffixes.
    input_len: str = ""
    output_len: str = ""  # Its count is the number of requests.
    ttft: str = ""
    tpot: str = ""
    itl: str = ""
    e2e: str = ""

    @property
    def names(self) -> frozenset[str]:
        histograms = self.input_len, self.output_len, self.ttft, self.tpot, self.itl, self.e2e
        parts = (name + suffix for name in histograms if name for suffix in ("_bucket", "_sum"))
        unfinished = (name.partition("{")[0] for name in self.unfinished)
        counters = filter(None, (self.input_tokens, self.output_tokens, self.decode_s))
        return frozenset((*counters, *unfinished, *parts))


class Dialect(Struct, frozen=True, kw_only=True):
    """Each field is the name of a series, and is empty where the server has none."""

    running: str = ""  # Requests in the batch.
    waiting: str = ""
    kv_usage: tuple[str, ...] = ()  # A share, under each name that its versions have used.
    kv_blocks_used: str = ""
    kv_blocks: str = ""
    preemptions: str = ""
    cached_tokens: str = ""  # The prompt tokens found in the prefix cache.
    prompt_tokens: str = ""  # The prompt tokens looked up in it.
    profiling: str = ""  # Not 0 while its profiler runs.

    # Sums give an exact mean from two scrapes, which can both lie outside the timed load.
    running_s: str = ""
    waiting_s: str = ""
    steps: str = ""
    batch_sum: str = ""  # The sum of the batch sizes of those steps.
    batch_mean: str = ""  # The mean batch size since the server started.

    # Speculative decoding is reported in three counters, or else in two gauges.
    drafts: str = ""
    drafted_tokens: str = ""
    accepted_tokens: str = ""
    acceptance_rate: str = ""
    tokens_per_step: str = ""

    counter_prefix: str = ""  # Every series with this prefix is reported under its own name.
    # A series that has the first of these labels is repeated. These values select one copy.
    count_only: dict[str, str] = field(default_factory=dict)
    # Where every rank of a replica may report the same value, only the lowest rank counts.
    replica_label: str = ""
    rank_label: str = ""
    lazy_counters: bool = False  # A counter is absent until its first increment.
    traffic: Traffic = Traffic()
    how_to_enable: str = ""  # What to do if the server has no such page.

    @property
    def names(self) -> frozenset[str]:
        named = (getattr(self, name) for name in self.__struct_fields__ if name not in NOT_SERIES)
        return frozenset(filter(None, (*self.kv_usage, *(n for n in named if isinstance(n, str)))))

    def counts(self, labels: Mapping[str, str]) -> bool:
        if next(iter(self.count_only), None) not in labels:
            return True
        return all(labels.get(name, only) == only for name, only in self.count_only.items())

    def is_counter(self, name: str) -> bool:
        """Return whether the series has `counter_prefix` and is not part of a histogram."""
        parts = ("_bucket", "_sum", "_count", "_created")
        prefix = self.counter_prefix
        return bool(prefix) and name.startswith(prefix) and not name.endswith(parts)
