import pynvml

from harness.telemetry import gpu


def test_a_driver_without_the_newer_call_still_gives_the_clock_reasons(monkeypatch):
    def missing(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", missing)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda handle: 64)
    assert gpu._clock_reasons(None) == 64
