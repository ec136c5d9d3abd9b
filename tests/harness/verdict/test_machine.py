import pytest

from harness.results.telemetry import GpuUse, HostUse, Telemetry
from harness.verdict.rules.machine import machine_findings


def host(cores, busy, others):
    return Telemetry(host=HostUse(cores=cores, busy_cores=busy, others_cores=others))


@pytest.mark.parametrize(
    ("telemetry", "found"),
    [
        (None, {}),
        (Telemetry(), {}),
        (host(2, busy=2.0, others=0.1), {}),
        (host(16, busy=9.0, others=5.0), {}),
        (host(2, busy=1.9, others=0.9), {"cpu_contention": "suspect"}),
        (host(16, busy=15.0, others=10.0), {"cpu_contention": "suspect"}),
        (Telemetry(gpu=GpuUse(power_capped_share=1.0, throttled_share=0.15)), {}),
        (Telemetry(gpu=GpuUse(throttled_share=0.5)), {"gpu_throttled": "suspect"}),
        (Telemetry(gpu=GpuUse(others_activity=0.3)), {"gpu_shared": "suspect"}),
        (Telemetry(profiler="nsys"), {"profiler_on": "invalid"}),
    ],
)
def test_findings(telemetry, found):
    assert {finding.code: finding.severity for finding in machine_findings(telemetry)} == found
