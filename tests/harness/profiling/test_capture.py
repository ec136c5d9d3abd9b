"""`tokendyno profile` from end to end. A mock server with a fake CUPTI stands in for llama.cpp."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.profiling import cupti
from harness.profiling.trace_summary import summarise_trace
from harness.results.folder import load_results
from tests.harness.telemetry.fakes import build_driver, build_library
from tokendyno_errors import ProfileError

ROOT = Path(__file__).parents[3]
TENSORBOARD_NAME = re.compile(r"[\w-]+\.\d+\.pt\.trace\.json\.gz")
# It does what the CUDA driver does when a program first calls it.
CUDA_SERVER = (
    "import ctypes, os; ctypes.CDLL(os.environ['CUDA_INJECTION64_PATH']).InitializeInjection(); "
    "from harness.mock.__main__ import main; main()"
)


def tokendyno(*arguments, **environment):
    command = [sys.executable, "-m", "tokendyno", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def triton_cuda():
    """Triton ships CUPTI's real headers and library."""
    spec = importlib.util.find_spec("triton")
    folder = spec and Path(spec.origin).parent / "backends/nvidia"
    if not folder or not (folder / "include/cupti_activity.h").exists():
        pytest.skip("needs CUPTI's headers, which come with Triton")
    return folder


@pytest.fixture(scope="module")
def fake_cuda(triton_cuda, tmp_path_factory):
    home = tmp_path_factory.mktemp("cuda")
    (home / "include").symlink_to(triton_cuda / "include")
    source = Path(__file__).with_name("fake_cupti.c")
    build_library(source, home / "lib64/libcupti.so.12", f"-I{home}/include")
    return {"CUDA_HOME": str(home), "LD_LIBRARY_PATH": str(build_driver(home / "driver"))}


@pytest.mark.slow
def test_a_cuda_program_is_recorded_again_and_again_and_a_refusal_costs_one_profile(
    fake_cuda, tmp_path
):
    server = [sys.executable, "-c", CUDA_SERVER, "--port", "{port}", "--ttft-ms", "5"]
    done = tokendyno(
        *("profile", "--engine", f"a/b=openai {shlex.join(server)}"),
        *("--engine", f"held=openai env FAKE_REFUSAL=1 {shlex.join(server)}"),
        *("--model", "synthetic:tiny", "--input-len", 8, "--output-len", 8, "--concurrency", "1,2"),
        *("--profile-window", 0.3, "--no-telemetry", "--no-agreement", "--out", tmp_path / "run"),
        **fake_cuda,
    )
    assert done.returncode == 4, done.stderr
    results = load_results(tmp_path / "run")
    assert [(each.engine, each.concurrency) for each in results.profiles] == [
        ("a/b", 1),
        ("a/b", 2),
    ]
    assert sum("MULTIPLE_SUBSCRIBERS" in note for note in results.notes) == 2
    assert not results.cells
    for profile in results.profiles:
        summary, trace = profile.summary, tmp_path / "run" / profile.trace
        assert summary.class_time_us == {"matmul": 30.5, "copy": 10, "norm": 9.5}
        assert (summary.span_us, summary.graph_share) == (100, 30.5 / 40)
        assert summary.kernels[0].name == "void mul_mat_f<2>(float const*)"
        assert profile.output_tokens > 0
        assert TENSORBOARD_NAME.fullmatch(trace.name)
        assert summarise_trace(trace) == summary


def test_the_library_builds_against_the_real_cupti(triton_cuda, tmp_path):
    library = next(triton_cuda.glob("lib/cupti/libcupti.so.[0-9][0-9]"))
    cupti.build(cupti.Cupti((triton_cuda / "include",), library), tmp_path / "ours.so")
    load = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).InitializeInjection() != 1)"
    subprocess.run([sys.executable, "-c", load, tmp_path / "ours.so"], check=True)


@pytest.mark.parametrize(("wheel", "runtime"), [("cu13", "cu13"), ("cuda_cupti", "cuda_runtime")])
def test_cupti_is_found_in_either_layout_of_its_wheels(tmp_path, monkeypatch, wheel, runtime):
    names = ["lib/libcupti.so.13", "include/cupti_activity.h", f"../{runtime}/include/cuda.h"]
    for name in names:
        path = Path(os.path.normpath(tmp_path / "nvidia" / wheel / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert next(cupti.find_cupti()).library == tmp_path / "nvidia" / wheel / names[0]


def test_without_cupti_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(cupti, "find_cupti", list)
    with pytest.raises(ProfileError, match="pip install nvidia-cuda-cupti"):
        cupti.built_library()


@pytest.mark.slow
def test_the_reference_engine_is_profiled_after_its_timed_cell(tmp_path):
    done = tokendyno(
        *("bench", "--engine", "ref", "--model", "synthetic:tiny", "--profile"),
        *("--input-len", 8, "--output-len", 8, "--concurrency", 2, "--repeats", 1),
        *("--profile-window", 0.5, "--no-agreement", "--out", tmp_path / "run"),
        OMP_NUM_THREADS="1",
    )
    results = load_results(tmp_path / "run")
    (cell,), (profile,) = results.cells, results.profiles
    assert "profiler_on" not in [finding.code for finding in cell.findings]
    assert [process.front_end for process in cell.telemetry.processes] == [True, False]
    assert cell.telemetry.server.counters["generated_tokens"] == cell.output_tokens
    assert cell.ceiling.share > 0
    assert {"matmul", "attention"} <= set(profile.summary.class_time_us)
    assert "the most time goes to" in done.stdout
    again = json.loads(tokendyno("trace", tmp_path / "run" / profile.trace, "--json").stdout)
    assert again["output_tokens"] == profile.output_tokens > 0
