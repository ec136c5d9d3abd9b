import importlib.util
import json
import sys

import pytest

from harness.telemetry import rates
from harness.telemetry.rates import RatesError, cached_rates, device_rates


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENDYNO_CACHE", str(tmp_path))


def probe_runs(monkeypatch, code):
    monkeypatch.setattr(rates, "module_command", lambda _: [sys.executable, "-c", code])


def test_measures_rates_that_a_real_device_could_have():
    measured = device_rates("float32")
    assert 1e7 < measured.bytes_per_s < 2e13
    assert 1e8 < measured.flops_per_s < 1e16


@pytest.mark.parametrize("undisturbed", [True, False])
def test_only_an_undisturbed_measurement_is_kept(monkeypatch, undisturbed):
    found = {"device": "CPU", "is_gpu": False, "bytes_per_s": 1.0, "flops_per_s": 2.0}
    probe_runs(monkeypatch, f"print({json.dumps({'rates': found, 'undisturbed': undisturbed})!r})")
    measured = device_rates("float16")
    assert cached_rates("float16") == (measured if undisturbed else None)
    assert cached_rates("bfloat16") is None


def test_a_failure_gives_its_cause(monkeypatch):
    probe_runs(monkeypatch, "raise SystemExit('CUDA out of memory')")
    with pytest.raises(RatesError, match="out of memory"):
        device_rates("float32")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(RatesError, match=r"pip install .*\[engine\]"):
        device_rates("float32")


def test_a_crash_while_measuring_fp8_loses_only_that_rate(monkeypatch):
    found = {"device": "GPU", "is_gpu": True, "bytes_per_s": 1.0, "flops_per_s": 2.0}
    line = json.dumps({"rates": found, "undisturbed": True})
    probe_runs(monkeypatch, f"import os; print({line!r}, flush=True); os._exit(139)")
    measured = device_rates("bfloat16")
    assert (measured.flops_per_s, measured.narrow_flops_per_s) == (2.0, {})
