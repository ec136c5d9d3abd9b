"""`tokendyno serve` with several ranks: on one host, and under torchrun on two."""

import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_ref import LLM, SamplingParams
from engine_ref.config import EngineConfig
from engine_ref.errors import ConfigError
from engine_ref.runner.parallel.leader import _check_alike
from engine_ref.runner.parallel.link import Hello
from engine_ref.runner.parallel.rank import _settings
from harness.models.resolve import resolve
from tests.engine_ref.parallel.two_hosts import CALL
from tests.engine_ref.serve.servers import ROOT, TEXT, Command, eventually
from tokendyno.cli import main

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture(scope="module")
def tiny():
    return resolve("synthetic:tiny").folder


@pytest.fixture(scope="module")
def expected(tiny):
    with LLM(tiny, device="cpu", dtype="float32") as llm:
        return llm.generate(CALL["prompt"], SamplingParams(temperature=0))[0].outputs[0].token_ids


@pytest.mark.slow
def test_a_rank_that_dies_while_idle_shows_in_health(tmp_path, tiny, expected):
    flags = ["--tensor-parallel", 2, "--device", "cpu", "--dtype", "float32"]
    with Command(tmp_path / "log", tiny, *flags) as server:
        assert server.ok(TEXT, **CALL)["choices"][0]["token_ids"] == expected
        [core] = psutil.Process(server.process.pid).children()
        assert not core.net_connections()
        ranks = core.children()
        ranks[1].kill()
        eventually(lambda: server.call("/health")[0] == 503)
        assert "or its host has died" in str(server.call(TEXT, CALL))
        assert not any(rank.is_running() for rank in ranks)
        assert "or its host has died" in server.log.read_text()


def can_make_hosts():
    veth = "ip link add near type veth peer name far"
    return subprocess.run([*ISOLATED, *veth.split()], capture_output=True).returncode == 0


@pytest.mark.slow
def test_a_pipeline_works_across_two_hosts_until_the_cable_is_pulled(tmp_path, tiny, expected):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs util-linux and iproute2")
    if not can_make_hosts():
        pytest.skip("needs to make network namespaces")
    script = [sys.executable, "-m", "tests.engine_ref.parallel.two_hosts", tmp_path, tiny]
    done = subprocess.run([*ISOLATED, *script], cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"})
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*.log")}
    assert done.returncode == 0, logs
    seen = json.loads((tmp_path / "seen.json").read_text())

    assert seen["version"]["ranks"] == "1 tensor × 2 pipeline, on gloo"
    assert len(seen["ranks_before"]) == 1
    streamed = [token for event in seen["streamed"] for token in event["choices"][0]["token_ids"]]
    assert streamed == seen["again"]["choices"][0]["token_ids"] == expected
    assert seen["again"]["usage"]["prompt_tokens_details"]["cached_tokens"] == 32

    failure, end = seen["last_events"]
    assert (failure["error"]["message"], end) == ("Rank 1 or its host has died.", "[DONE]")
    assert (seen["health"], seen["far_exit"]) == (503, 1)
    assert "Error: The scheduler's process or its host has died." in logs["far"]


def test_torchrun_must_start_as_many_ranks_as_the_flags_need(tiny, monkeypatch, capsys):
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "3")
    with pytest.raises(SystemExit, match="2"):
        main(["serve", str(tiny), "--tensor-parallel", "2"])
    assert "torchrun started 3 ranks" in capsys.readouterr().err


def test_hosts_with_other_weights_of_the_same_shapes_are_refused(tiny, tmp_path):
    def hello(rank, folder):
        return Hello(rank, _settings(EngineConfig(model=str(folder)), torch.device("cpu")))

    copy = shutil.copytree(tiny, tmp_path / "copy")
    _check_alike(hello(0, tiny), hello(1, copy))
    file = next(copy.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[next(name for name in tensors if "q_proj.weight" in name)] *= 1.01
    save_file(tensors, file)
    with pytest.raises(ConfigError, match="differ in the model's weights"):
        _check_alike(hello(0, tiny), hello(1, copy))


def test_hosts_that_differ_are_told_in_what():
    one, other = Hello(0, {"--dtype": "bfloat16"}), Hello(1, {"--dtype": "float32"})
    with pytest.raises(ConfigError, match="--dtype: bfloat16 on rank 0, and float32 on rank 1"):
        _check_alike(one, other)
