import json
import os
import re
import subprocess
import sys

import pytest

from harness.models.resolve import resolve
from harness.models.synthetic import SHAPES
from tokendyno_errors import CheckpointError


def test_a_hub_id_is_fetched(smollm2):
    model = resolve("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (model.folder, model.context, model.config.num_hidden_layers) == (smollm2, 8192, 30)


def test_a_hub_model_is_found_at_its_revision_and_records_its_commit(smollm2):
    commit = resolve("HuggingFaceTB/SmolLM2-135M-Instruct@main", weights=False).revision
    assert re.fullmatch("[0-9a-f]{40}", commit)
    assert resolve(f"HuggingFaceTB/SmolLM2-135M-Instruct@{commit}").folder == smollm2


def test_without_a_network_it_says_so_and_points_to_synthetic_models(tmp_path):
    code = "from harness.models.resolve import resolve; resolve('some/model')"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True)
    message = done.stderr.splitlines()[-1]
    assert "CheckpointError" in message and "network" in message and "synthetic:" in message


def test_a_model_that_ref_cannot_run_is_still_described(tmp_path):
    config = SHAPES["mistral-7b"] | {"quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(config))
    model = resolve(str(tmp_path))
    assert (model.quantisation, model.context) == ("awq", 32768)
    assert model.architecture.token_bytes(kv_bits=16) == 131_072


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("synthetic:qwen3-0.6", None, "Did you mean 'qwen3-0.6b'"),
        ("not a model", None, "not a folder, a Hub id"),
        ("{}/absent", None, "does not exist"),
        ("{}", None, "no config.json"),
        ("{}", "{", "not valid JSON"),
        ("{}", "[]", "JSON object"),
        ("{}", '{"max_position_embeddings": "long"}', "max_position_embeddings"),
        ("{}/config.json", "{}", "is a file"),
        ("{}/config.json", "GGUF and no more", "damaged"),
    ],
)
def test_a_bad_model_names_its_fault(name, content, message, tmp_path):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(CheckpointError, match=message):
        resolve(name.format(tmp_path))
