"""The export without llama.cpp. tests/harness/engines/test_llamacpp.py runs what it writes."""

import json
import shutil

import numpy as np
import pytest
import torch
from gguf import GGUFReader, dequantize
from safetensors.torch import load_file

from harness.models.gguf.export import export_gguf
from harness.models.resolve import resolve
from tokendyno_errors import CheckpointError


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(resolve("synthetic:tiny").folder, tmp_path / "model")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_file_holds_the_checkpoints_values_and_describes_itself(dtype):
    model = resolve("synthetic:tiny")
    path = export_gguf(model, dtype)
    stored = load_file(model.folder / "model-00002-of-00004.safetensors")
    expected = stored["model.layers.0.mlp.up_proj.weight"].to(getattr(torch, dtype)).float()
    (tensor,) = (each for each in GGUFReader(path).tensors if each.name == "blk.0.ffn_up.weight")
    assert np.array_equal(dequantize(tensor.data, tensor.tensor_type), expected.numpy())
    file = resolve(str(path))
    assert (file.dtype, file.quantisation, file.context) == (dtype, None, model.context)
    assert (file.vocab_size, file.architecture.attentions) == (4096, model.architecture.attentions)
    assert file.architecture.parameters == model.architecture.parameters


def test_the_file_is_kept_until_its_folder_changes(folder):
    first = export_gguf(resolve(str(folder)), "float16")
    written_ns = first.stat().st_mtime_ns
    assert export_gguf(resolve(str(folder)), "float16").stat().st_mtime_ns == written_ns
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert export_gguf(resolve(str(folder)), "float16") != first


def test_another_kind_of_tokenizer_is_told_how_to_bring_a_file(folder):
    raw = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(raw | {"pre_tokenizer": None}))
    with pytest.raises(CheckpointError, match=r"byte-level BPE.*-m FILE\.gguf"):
        export_gguf(resolve(str(folder)), "float16")


@pytest.mark.parametrize(("keep", "message"), [(20_000, "cut short"), (3, "not a safetensors")])
def test_a_damaged_checkpoint_is_named(keep, message, folder):
    shard = folder / "model-00002-of-00004.safetensors"
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match=message):
        export_gguf(resolve(str(folder)), "float16")
