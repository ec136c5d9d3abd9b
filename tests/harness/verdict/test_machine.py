import pytest

from harness.results.telemetry import GpuUse, HostUse, Telemetry
from harness.verdict.rules.machine import machine_findings


def host(cores, busy, others, **quota):
    return Telemetry(host=HostUse(cores=cores, busy_cores=busy, others_cores=others, **quota))


@pytest.mark.parametrize(
    ("telemetry", "found"),
    [
        (None, {}),
        (Telemetry(), {}),
        (host(2, busy=2.0, others=0.1), {}),
        (host(16, busy=9.0, others=5.0), {}),
        (host(2, busy=1.9, others=0.9), {"cpu_contention": "suspect"}),
        (host(16, busy=15.0, others=10.0), {"cpu_contention": "suspect"}),
        (host(64, busy=30.0, others=28.0, quota_cores=4, throttled_share=0.01), {}),
        (host(64, 4.0, 0.0, quota_cores=4, throttled_share=0.6), {"cpu_throttled": "suspect"}),
        (Telemetry(gpu=GpuUse(power_capped_share=1.0, throttled_share=0.15)), {}),
        (Telemetry(gpu=GpuUse(throttled_share=0.5)), {"gpu_throttled": "suspect"}),
        (Telemetry(gpu=GpuUse(others_activity=0.3)), {"gpu_shared": "suspect"}),
        (Telemetry(profiler="nsys"), {"profiler_on": "invalid"}),
    ],
)
def test_findings(telemetry, found):
    assert {finding.code: finding.severity for finding in machine_findings(telemetry)} == found
