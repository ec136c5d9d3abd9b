"""SGLang, which has no CPU kernels. `make test-sglang` checks us against its real package."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.answers.fidelity import Prediction
from harness.engines.adapters.sglang import DEFAULT_ENV, Sglang
from harness.engines.limits import Limits
from harness.engines.registry import dialects
from harness.engines.spec import EngineSpec, adapter_for
from harness.telemetry.scrape import read_series
from tests.harness.engines.fakes import FakeServer, attached

LIMITS = Limits(model="synthetic:tiny", dtype="bfloat16", context=256, slots=4, kv_bytes=1 << 20)
PARSE = """
import argparse
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
given = parser.parse_args()
print(given.context_length, given.max_running_requests, given.max_total_tokens)
print(*parser._option_string_actions)
"""


def command(limits=LIMITS, flags=()):
    return (
        adapter_for(EngineSpec(kind="sglang", flags=flags), limits)
        .launch(Path("weights"), 8000)
        .command
    )


def test_it_is_served_under_a_name_without_a_colon_and_with_room_to_spare():
    words = " ".join(command())
    assert words.startswith("sglang serve --model-path weights --host 127.0.0.1 --port 8000")
    assert "--served-model-name synthetic-tiny " in words and "--context-length 264 " in words


def test_a_request_is_counted_once_however_many_ranks_report_it():
    page = "".join(
        f'sglang:num_queue_reqs{{dp_rank="{dp}",pp_rank="{pp}",tp_rank="{tp}",priority="{p}"}} 3\n'
        for dp in "01"
        for pp in "01"
        for tp in "01"
        for p in ("", "5")
    )
    page += 'sglang:prompt_tokens_total{priority="1"} 7\nsglang:prompt_tokens_total{priority="5"} 2'
    assert read_series(page, dialects()) == {
        "sglang:num_queue_reqs": 6,
        "sglang:prompt_tokens_total": 9,
    }


def test_each_replica_of_data_parallel_attention_is_counted_and_its_rates_are_averaged():
    def lines(name, by_rank):
        return "".join(
            f'sglang:{name}{{dp_rank="{rank // 2}",pp_rank="0",tp_rank="{rank}"}} {value}\n'
            for rank, value in by_rank.items()
        )

    page = lines("num_running_reqs", {0: 3, 1: 3, 2: 5, 3: 5, 4: 0})
    page += lines("spec_accept_rate", {0: 0.6, 2: 0.8, 4: 0})
    page += lines("spec_accept_length", {0: 2, 2: 3, 4: 0})
    assert read_series(page, dialects()) == pytest.approx(
        {
            "sglang:num_running_reqs": 8,
            "sglang:spec_accept_rate": 0.7,
            "sglang:spec_accept_length": 2.5,
        }
    )


def test_each_token_is_scored_by_the_logprobs_at_its_own_position():
    tops = [None, [[-0.1, 7, None]], [[-2.0, 5, None], [-0.2, 9, None]]]
    server = FakeServer({"/generate": {"meta_info": {"input_top_logprobs": tops}}})
    scored = attached(server, lambda engine: Sglang.predictor(engine, None).score([1, 7], [5], 0))
    assert scored == [Prediction(9, {9: -0.2, 5: -2.0})]


@pytest.mark.sglang
def test_its_own_parser_takes_our_command_line():
    quantised = ("--quantization", *Sglang.weight_formats, *Sglang.kv_flags["fp8"])
    words = command(
        replace(LIMITS, prefix_cache=False, embeddings=True),
        (*quantised, "--enable-priority-scheduling"),
    )[2:]
    words += ("--cuda-graph-max-bs-decode", "4", "--tokenizer-worker-num", "2")
    environment = os.environ | {"PYTHONPATH": os.environ["SGLANG_SITE"]}
    output = subprocess.check_output([sys.executable, "-c", PARSE, *words], env=environment)
    limits, flags = output.decode().splitlines()[-2:]
    assert limits == "264 4 4096"
    space = adapter_for(EngineSpec(kind="sglang"), replace(LIMITS, cache_tokens=1)).space()
    named = (*Sglang.memory_flags, *Sglang.speculation_flags, str(Sglang.advice), str(space))
    assert set(re.findall(r"--[\w-]+", " ".join(named))) <= set(flags.split())


@pytest.mark.sglang
def test_its_source_has_the_routes_metrics_and_variables_that_we_use():
    root = Path(os.environ["SGLANG_SITE"], "sglang/srt")
    routes = ("/health", "/server_info", Sglang.tokenize_route, Sglang.reset_route.split("?")[0])
    labels = (*Sglang.dialect.count_only, Sglang.dialect.replica_label, Sglang.dialect.rank_label)
    for file, names in {
        "entrypoints/http_server.py": routes,
        "managers/tokenizer_manager.py": ("input_top_logprobs", "output_top_logprobs"),
        "observability/metrics_collector.py": (*Sglang.dialect.names, *labels),
    }.items():
        source = (root / file).read_text()
        assert [name for name in names if f'"{name}"' not in source] == []
    source = (root / "environ.py").read_text() + (root / "utils/network.py").read_text()
    assert all(name in source for name in DEFAULT_ENV if name.startswith("SGLANG"))
