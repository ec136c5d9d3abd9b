import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# On a busy machine OpenMP's threads spin waiting for each other, which is ten times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("COLUMNS", None)  # It would wrap the lines that tests look for.
# A background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The same examples on every run, however busy the machine is.
settings.register_profile(
    "steady", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("steady")


def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("llamacpp") and not shutil.which("llama-server"):
        pytest.skip("needs llama-server on PATH")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENDYNO_CACHE", str(tmp_path_factory.mktemp("cache")))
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
        if os.environ.get("CI"):
            raise
        pytest.skip("needs SmolLM2-135M-Instruct, and the Hub is out of reach")
