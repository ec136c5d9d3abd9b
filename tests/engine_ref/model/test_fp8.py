"""FP8 on a CPU: published checkpoints, quantising at load, and the KV cache."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_ref.core.params import SamplingParams
from engine_ref.errors import ConfigError, ModelError
from engine_ref.model.checkpoint import SafetensorsCheckpoint
from engine_ref.runner.backends import check_fp8
from tests.engine_ref.checkpoints import (
    engine_on,
    forced_logits,
    generate,
    random_tokens,
    reference_logits,
    write_checkpoint,
)

FP8 = torch.float8_e4m3fn
SEQUENCES = random_tokens(2, 24)
FLOAT8 = {"num_bits": 8, "type": "float"}


def compressed(inputs=FLOAT8, **weights):
    group = {"weights": FLOAT8 | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


# Each with what config.json states, its scales' name, and the rows and columns that share one.
SCHEMES = {
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", None),
    "block": ({"quant_method": "fp8", "weight_block_size": [24, 64]}, "weight_scale_inv", (24, 64)),
    "channel": (compressed(strategy="channel"), "weight_scale", (1, 1000)),
    "modelopt": (None, "weight_scale", None),
    "weights alone": (compressed(None, block_structure=[32, 32]), "weight_scale", (32, 32)),
}


def publish(folder, scheme, model_type="qwen2", skipped="o_proj", **settings):
    """Stores a checkpoint in FP8. Gives transformers' model with the same, rounded weights."""
    stated, scale_name, block = SCHEMES[scheme]
    model = write_checkpoint(folder, model_type, **settings)
    stored, rounded = load_file(folder / "model.safetensors"), {}
    for name, weight in list(stored.items()):
        rounded[name] = weight
        if name.endswith("proj.weight") and skipped not in name:
            height, width = block or weight.shape
            shape = -(-len(weight) // height), -(-weight.shape[1] // width)
            scales = (torch.rand(shape) + 1) * weight.abs().max() / 448
            each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
            each = each[: len(weight), : weight.shape[1]]
            stored[name] = (weight / each).to(FP8)
            stored[name.replace("weight", scale_name)] = scales if block else scales.reshape(())
            rounded[name] = stored[name].float() * each
    save_file(rounded, folder / "model.safetensors")
    model = type(model).from_pretrained(folder)
    model.load_state_dict(
        {name: each.clone() for name, each in model.state_dict().items()}, assign=True
    )
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors")
    state(folder, stated)
    return model


def state(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def error(engine, model):
    actual = forced_logits(engine, SEQUENCES, prompt_len=20, chunk_size=12)
    expected = reference_logits(model, SEQUENCES, prompt_len=20)
    return ((actual - expected).norm() / expected.norm()).item()


def round_inputs(module, inputs):
    scales = inputs[0].abs().amax(-1, keepdim=True) / 448
    return (inputs[0] / scales).to(FP8).float() * scales


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_published_checkpoint_gives_the_logits_of_its_rounded_weights(scheme, tmp_path):
    model = publish(tmp_path, scheme)
    for name, module in model.named_modules():
        if name.endswith("proj") and "o_proj" not in name and scheme != "weights alone":
            module.register_forward_pre_hook(round_inputs)
    engine = engine_on(tmp_path)
    assert engine.info["quantization"] == "fp8"
    assert error(engine, model) < 5e-3  # Without the inputs' rounding it is ten times this.


def test_experts_run_in_fp8(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    model = publish(tmp_path, "weights alone", "qwen3_moe", head_dim=16, **experts)
    assert error(engine_on(tmp_path), model) < 1e-4


@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
def test_rounding_to_fp8_moves_the_logits_a_little(setting, tmp_path):
    model = write_checkpoint(tmp_path, "llama")
    assert 0.01 < error(engine_on(tmp_path, **{setting: "fp8"}), model) < 0.15


def test_an_fp8_cache_holds_more_tokens_and_its_blocks_can_be_copied(tmp_path):
    write_checkpoint(tmp_path, "llama")
    wide, narrow = (
        engine_on(tmp_path, dtype="bfloat16", kv_cache_bytes=1 << 18, kv_cache_dtype=dtype)
        for dtype in ("auto", "fp8")
    )
    assert (wide.info["kv_tokens"], narrow.info["kv_tokens"]) == ("1024", "2048")
    [forks] = generate(narrow, SEQUENCES[:1], SamplingParams(n=2, top_k=1, ignore_eos=True))
    assert narrow.stats().block_copies
    assert [output.token for output in forks[0]] == [output.token for output in forks[1]]


def test_a_rank_takes_the_scales_of_its_own_blocks(tmp_path):
    model = publish(tmp_path, "weights alone")
    checkpoint = SafetensorsCheckpoint(tmp_path, torch.device("cpu"), torch.float32, (32, 32))
    name, whole = "model.layers.1.mlp.down_proj", model.model.layers[1].mlp.down_proj.weight
    part = slice(8, 50), slice(32, 96)
    assert torch.equal(checkpoint.read_matrix(name, (64, 96), part).widen(), whole[part])
    with pytest.raises(ConfigError, match="inside its FP8 blocks of 32"):
        checkpoint.read_matrix(name, (64, 96), (slice(None), slice(48, 96)))


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "16 wide"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        (compressed(type="int"), "int8"),
        (compressed(num_bits=4), "float4"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fits neither"),
    ],
)
def test_a_scheme_that_cannot_run_is_named(stated, cause, tmp_path):
    publish(tmp_path, "block")
    state(tmp_path, stated)
    with pytest.raises(ModelError, match=cause):
        engine_on(tmp_path)


def test_a_projection_cannot_be_left_out_of_its_merged_product(tmp_path):
    publish(tmp_path, "channel", skipped="k_proj")
    with pytest.raises(ModelError, match="only some of the projections"):
        engine_on(tmp_path)


def test_a_card_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(ConfigError, match="A100 cannot run FP8 weights"):
        check_fp8(torch.device("cuda"), torch.bfloat16, "FP8 weights")


def test_mxfp8_scales_are_exponents_biased_by_127(tmp_path):
    def read(scales):
        weights = {"layer.weight": torch.full((1, 96), 3.0).to(FP8), "layer.weight_scale": scales}
        save_file(weights, tmp_path / "model.safetensors")
        checkpoint = SafetensorsCheckpoint(tmp_path, torch.device("cpu"), torch.float32, (1, 32))
        return checkpoint.read_matrix("layer", (1, 96), (slice(None), slice(None))).widen()

    exponents = torch.tensor([[127, 125, 130]])
    assert read(exponents.byte())[0, ::32].tolist() == [3, 0.75, 24]
    with pytest.raises(ModelError, match="no format of FP8 scales"):
        read(exponents.int())
