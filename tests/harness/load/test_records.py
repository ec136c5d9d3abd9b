import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.load.records import read_records
from harness.metrics.compute import measure
from harness.verdict.judge import judge
from tokendyno_errors import UsageError

# 120 requests of 16 tokens in and 8 out, 8 at a time, against the mock at 50 ms and 10 ms a token.
CLEAN_RUN = Path(__file__).parent / "clean-run"


def test_a_recorded_clean_run_has_the_mocks_timing_and_draws_no_finding():
    records = read_records(CLEAN_RUN)
    metrics = measure(records)
    assert records.header.format == 1
    assert (metrics.requests_ok, metrics.input_tokens, metrics.output_tokens) == (120, 1_920, 960)
    assert metrics.ttft_ms.p50 == pytest.approx(50, abs=5)
    assert metrics.tpot_ms.p50 == pytest.approx(10, abs=0.5)
    assert metrics.steady_output_tokens_per_s == pytest.approx(8 * 8 / 0.120, rel=0.05)
    assert judge(records, metrics) == ()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("load.json", b'{"format": 2}', "format 2"),
        ("load.json", b'{"format": 1, "lo', "cannot be read"),
        ("requests.npy", b"", "cannot be read"),
        ("chunks.npy", (CLEAN_RUN / "chunks.npy").read_bytes()[:999], "cannot be read"),
    ],
    ids=["newer", "cut header", "empty requests", "cut chunks"],
)
def test_damaged_or_newer_records_get_a_clear_message(tmp_path, name, content, message):
    shutil.copytree(CLEAN_RUN, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_records(tmp_path)


def test_a_worker_loads_neither_numpy_nor_a_tokenizer():
    script = "import sys, harness.load.worker; print({'numpy', 'tokenizers'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=CLEAN_RUN.parents[3])
    assert printed.strip() == b"set()"
