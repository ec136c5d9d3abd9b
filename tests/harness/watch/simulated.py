"""A server with ref's own metrics and no clock."""

from benchmarks.watch import series_of
from engine_ref.core.messages import Stats
from engine_ref.serve.metrics import RequestMetrics, exposition
from harness.engines.adapters.ref import Ref
from harness.metrics.slo import parse_slo
from harness.results.engines import EngineRecord
from harness.telemetry.rows import ServerSample
from harness.watch.decide import summarise
from harness.watch.tracker import Tracker

RECORD = EngineRecord(label="a", kind="ref")


class Replica:
    def __init__(self, served=0):
        self.stats, self.metrics = Stats(blocks_total=100), RequestMetrics()
        self.serve(served)

    def serve(self, count, input_len=120, output_len=30, ttft_s=0.08, tpot_s=0.012, cached=0):
        for _ in range(count):
            self.stats.prompt_tokens += input_len
            self.stats.cached_tokens += cached
            self.stats.generated_tokens += output_len
            self.metrics.ttft_s.observe(ttft_s)
            self.metrics.tpot_s.observe(tpot_s)
            self.metrics.finished("stop", input_len, output_len, ttft_s + tpot_s * (output_len - 1))
        return self

    def page(self):
        return exposition(self.stats, self.metrics, speculates=False)


class Watcher:
    """Scrapes whichever replica it is shown, at simulated times."""

    def __init__(self, replica, slo=None):
        self.time_s = 0
        self.tracker = Tracker(Ref.dialect, self._sample(replica), slo and parse_slo(slo))

    def _sample(self, replica):
        return ServerSample(time_ns=round(self.time_s * 1e9), series=series_of(replica.page()))

    def see(self, replica, after_s=1):
        self.time_s += after_s
        self.tracker.take(self._sample(replica))

    def miss(self, seconds):
        for _ in range(seconds):
            self.time_s += 1
            self.tracker.miss(self.time_s * 10**9, "/metrics did not answer.")

    def follow(self, replica, seconds, rate, step_s=1, **request):
        for _ in range(seconds // step_s):
            self.see(replica.serve(rate * step_s, **request), step_s)

    def result(self, record=RECORD):
        return summarise(self.tracker.settled(), record)
