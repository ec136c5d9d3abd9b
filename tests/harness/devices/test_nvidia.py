import ctypes

import psutil
import pynvml
import pytest

from harness.devices.nvidia import gpus
from tests.harness.telemetry.fakes import FAKE_NVML, build_library

NOT_SUPPORTED, NO_PERMISSION = "3", "4"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libfake.so"  # No other test must find it by name.
    build_library(FAKE_NVML, path)
    return ctypes.CDLL(path)


@pytest.fixture(autouse=True)
def fake_nvml(library, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


def chosen(setting):
    return gpus({} if setting is None else {"CUDA_VISIBLE_DEVICES": setting})


@pytest.mark.parametrize(
    ("setting", "indexes"),
    [(None, [0, 1]), ("", []), ("-1", []), ("1, 0", [1, 0]), ("1,7,0", [1]), ("GPU-2", [1])],
)
def test_cuda_visible_devices(setting, indexes):
    assert [gpu.index for gpu in chosen(setting)] == indexes


@pytest.mark.parametrize(
    ("setting", "uuid"),
    [("MIG-12000", "MIG-12000"), ("1", "MIG-10000"), ("MIG-GPU-2000/1/0", "MIG-10000")],
)
def test_a_mig_instance_is_a_gpu_with_its_own_memory(monkeypatch, setting, uuid):
    monkeypatch.setenv("FAKE_MIG", "1")
    monkeypatch.setenv("FAKE_MEMORY_ERROR", NO_PERMISSION)
    (gpu,) = chosen(setting)
    assert (gpu.index, gpu.uuid, gpu.total_bytes) == (1, uuid, 10 * 10**9)
    assert not chosen("MIG-99")


def test_an_instance_that_nvml_does_not_list_is_still_a_gpu():
    assert len(chosen("MIG-12000")) == 1


def test_a_gpu_without_memory_of_its_own_has_the_hosts(monkeypatch):
    monkeypatch.setenv("FAKE_MEMORY_ERROR", NOT_SUPPORTED)
    assert [gpu.total_bytes for gpu in chosen("0")] == [psutil.virtual_memory().total]


def test_a_gpu_that_hides_its_memory_has_an_unknown_amount(monkeypatch):
    monkeypatch.setenv("FAKE_MEMORY_ERROR", NO_PERMISSION)
    assert [(gpu.total_bytes, gpu.free_bytes) for gpu in chosen("0")] == [(None, None)]
