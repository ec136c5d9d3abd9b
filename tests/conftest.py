import gc
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# On a busy machine OpenMP's threads spin waiting for each other, which is ten times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("COLUMNS", None)  # It would wrap the lines that tests look for.
# Without bytecode, each of the hundreds of processes that the tests start would compile us anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The same examples on every run, however busy the machine is.
settings.register_profile(
    "steady", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("steady")

# All that a test may skip for in CI. Whatever else it needs, .ci/run installs.
BEYOND_CI = re.compile("CUDA device|FlashAttention|needs to make .*namespaces|sample data")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """torch and transformers leave a million objects, and each full collection would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def fail_a_needless_skip(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not BEYOND_CI.search(reason):
            report.outcome, report.longrepr = "failed", f"CI may not skip this. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_a_needless_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_a_needless_skip((yield))


def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("llamacpp") and not shutil.which("llama-server"):
        pytest.skip("needs llama-server on PATH")


def remember_cpu_rates():
    """A busy machine's rates are not kept, so each benchmark would spend seconds on them again."""
    from harness.devices.nvidia import gpus
    from harness.results.telemetry import DeviceRates
    from harness.telemetry.rates import _cache_file

    rates = DeviceRates(device="CPU", is_gpu=False, bytes_per_s=1e12, flops_per_s=1e13)
    for dtype in () if gpus() else ("float32", "bfloat16", "float16"):
        _cache_file(dtype).write_bytes(msgspec.json.encode(rates))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENDYNO_CACHE", str(tmp_path_factory.mktemp("cache")))
        remember_cpu_rates()
        yield


@pytest.fixture(scope="session")
def shared():
    """Public traces and captures that are not ours to ship, in a folder beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the public sample data beside the checkout")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    files = ["*.json", "*.safetensors", "*.txt"]
    try:
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    except LocalEntryNotFoundError:
        pytest.skip("needs SmolLM2-135M-Instruct, and the Hub is out of reach")


@pytest.fixture
def undrawn(monkeypatch):
    """Write each chart as its own text. Drawing is slow, and has tests of its own."""
    monkeypatch.setattr("reports.charts.drawing.draw", lambda chart: f"<svg>{chart!r}</svg>")
