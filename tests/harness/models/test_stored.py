"""config.json against the stored tensors."""

import json

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from harness.models.gguf.export import export_gguf
from harness.models.loaded import weigh
from harness.models.resolve import resolve
from harness.models.tensors import stored_tensors
from harness.precision import Precision
from tests.harness.models.configs import SMALL, described
from tokendyno_errors import CheckpointError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MATRIX = "model.layers.0.mlp.up_proj.weight"


def stored(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors")
    return described(folder, SMALL | config)


@pytest.mark.parametrize(("last_value", "tied"), [(1, True), (2, False)])
def test_a_head_that_differs_anywhere_from_the_embedding_is_not_tied(tmp_path, last_value, tied):
    table, head = np.ones((2, 5000, 4), bfloat16)
    head[-1, -1] = last_value
    model = stored(tmp_path, {EMBEDDING: table, HEAD: head}, tie_word_embeddings=True)
    assert model.config.tie_word_embeddings == tied
    assert weigh(model, Precision.of("bfloat16")).size_bytes == (1 if tied else 2) * table.nbytes


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_the_export_has_the_stored_head_although_the_config_ties_it(tmp_path, keeps_embedding):
    tiny = resolve("synthetic:tiny").folder
    tensors = {name: each.read() for name, each in stored_tensors(tiny).items()}
    if not keeps_embedding:
        del tensors[EMBEDDING]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").symlink_to(tiny / "tokenizer.json")
    config = json.loads((tiny / "config.json").read_text()) | {"tie_word_embeddings": True}
    file = gguf.GGUFReader(export_gguf(described(tmp_path, config), "float32"))
    written = {each.name: each.data for each in file.tensors}
    head = written["output.weight" if keeps_embedding else "token_embd.weight"]
    assert np.array_equal(head, tensors[HEAD].astype(np.float32))


def test_a_config_without_a_dtype_takes_that_of_the_weights(tmp_path):
    tensors = {MATRIX: np.ones((4, 4), np.float16)}
    assert stored(tmp_path, tensors, dtype=None, torch_dtype=None).dtype == "float16"
    assert stored(tmp_path, tensors, dtype="bfloat16").dtype == "bfloat16"


def test_quantised_tensors_keep_their_size_when_the_config_does_not_mention_them(tmp_path):
    model = stored(tmp_path, {MATRIX: np.ones((10, 10), np.int8)})
    assert weigh(model, Precision.of("bfloat16", model.quantisation)).size_bytes == 100


def test_a_config_that_calls_plain_weights_quantised_is_refused(tmp_path):
    tensors = {MATRIX: np.ones((4, 4), np.float16)}
    with pytest.raises(CheckpointError, match="fp8, but no stored tensor is quantised"):
        stored(tmp_path, tensors, quantization_config={"quant_method": "fp8"})
