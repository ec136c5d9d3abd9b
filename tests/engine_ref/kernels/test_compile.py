"""The interpreter accepts code that the compiler refuses, and knows nothing of shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("capability", "shared_kib", "precision"), [(90, 227, "bfloat16 fp8"), (86, 99, "float16")]
)
def test_every_kernel_compiles_and_fits_the_card(capability, shared_kib, precision):
    module = "tests.engine_ref.kernels.compile_for"
    command = [sys.executable, "-m", module, str(capability), str(shared_kib), *precision.split()]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    files = (ROOT / "engine_ref/kernels").glob("**/*.py" if capability == 90 else "*.py")
    source = "".join(path.read_text() for path in files)
    kernels = set(re.findall(r"@jit.*\ndef (\w+_kernel)", source))
    fused = {"fused_decode_attention_kernel", "fused_verify_attention_kernel"}
    too_large = fused if shared_kib < 227 else set()
    assert set(shared) == kernels - too_large
    assert max(shared.values()) <= shared_kib << 10
