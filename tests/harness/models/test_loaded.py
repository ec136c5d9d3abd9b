import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from harness.models.architecture import NotUnderstood, Role
from harness.models.gguf.merge import in_one_file
from harness.models.loaded import weigh
from harness.models.resolve import resolve
from harness.precision import Precision
from tests.harness.models.configs import SMALL, described, real_model
from tokendyno_errors import CheckpointError

# In each of SMALL's four layers.
ATTENTION, MLP = 128 * (128 + 64 + 64 + 128), 3 * 128 * 384
UNTOUCHED_BYTES = 2 * (2 * 512 * 128 + 9 * 128)  # The embedding, the head and the norms.


def size_bytes(model, weights=None, dtype="bfloat16"):
    return weigh(model, Precision.of(dtype, weights or model.quantisation)).size_bytes


def group(bits, kind, targets, inputs=None, **more):
    weights = {"num_bits": bits, "type": kind} | more
    return {"weights": weights, "targets": targets, "input_activations": inputs}


def compressed(*groups, **more):
    groups = {f"group_{at}": each for at, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | more


@pytest.mark.parametrize(
    ("stated", "attention_bits", "mlp_bits", "arithmetic"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "lm_head"]}, 8, 8, "fp8"),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 4.625, 4.625, None),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 8, None),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5, 4.5, None),
        ({"quant_method": "mxfp4", "ignore": ["model.layers.*.self_attn"]}, 16, 4.25, "fp4"),
        ({"quant_algo": "NVFP4", "ignore": [f"*.mixer.{p}_proj" for p in "qkvo"]}, 16, 4.5, "fp4"),
        (compressed(group(8, "int", ["Linear"], {"num_bits": 8})), 8, 8, "int8"),
        (
            compressed(group(4, "int", ["Linear"], group_size=128), ignore=["re:.*self_attn.*"]),
            16,
            4.125,
            None,
        ),
        (
            compressed(
                group(8, "float", [r"re:.*\.[qkvo]_proj$"]),
                group(4, "float", [r"re:model\.layers\.\d+\.mlp"], {"num_bits": 4}, group_size=16),
            ),
            8,
            4.5,
            "fp4",
        ),
    ],
)
def test_a_scheme_sizes_the_matrices_that_it_names(
    tmp_path, stated, attention_bits, mlp_bits, arithmetic
):
    model = described(tmp_path, SMALL | {"quantization_config": stated})
    layers_bytes = 4 * (ATTENTION * attention_bits + MLP * mlp_bits) / 8
    assert size_bytes(model) == layers_bytes + UNTOUCHED_BYTES
    assert model.scheme.arithmetic == arithmetic


def test_a_side_file_may_give_each_module_its_own_format(tmp_path):
    layers = {"model.language_model.layers.1.mlp.up_proj": {"quant_algo": "W4A16_NVFP4"}}
    layers["lm_head"] = {"quant_algo": "FP8"}
    stated = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}
    side = {"quantization": stated | {"quantized_layers": layers}}
    plain_bytes = size_bytes(described(tmp_path, SMALL))
    model = described(tmp_path, SMALL, hf_quant_config=side)
    assert plain_bytes - size_bytes(model) == MLP / 3 * (16 - 4.5) / 8 + 512 * 128
    assert model.scheme.kv == "fp8"


def test_a_scheme_is_found_under_its_other_keys(tmp_path):
    older = described(tmp_path, SMALL | {"compression_config": {"quant_method": "fp8"}})
    assert size_bytes(older) == 4 * (ATTENTION + MLP) + UNTOUCHED_BYTES
    with pytest.raises(NotUnderstood):
        size_bytes(described(tmp_path, SMALL | {"quantization": {"group_size": 64, "bits": 4}}))


def test_gptq_may_take_in_the_head(tmp_path):
    stated = {"quant_method": "gptq", "bits": 8, "group_size": -1, "lm_head": True}
    model = described(tmp_path, SMALL | {"quantization_config": stated})
    assert size_bytes(model) == 4 * (ATTENTION + MLP) + UNTOUCHED_BYTES - 512 * 128


def test_a_kernels_name_leaves_the_checkpoints_scheme_and_a_format_replaces_it(tmp_path):
    model = described(tmp_path, SMALL | {"quantization_config": {"quant_method": "awq"}})
    assert size_bytes(model, "awq_marlin") == size_bytes(model)
    assert size_bytes(model, "fp8") == 4 * (ATTENTION + MLP) + UNTOUCHED_BYTES


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "aqlm"},
        {"quant_method": "fp8", "ignore": ["re:("]},
        {"quant_method": "fp8", "sparsity_config": {"format": "sparse-24-bitmask"}},
        {"quant_method": "gptq", "dynamic": {"-:.*mlp.*": {}}},
        {"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 8}}},
    ],
)
def test_a_scheme_that_is_not_understood_has_no_size(tmp_path, stated):
    model = described(tmp_path, SMALL | {"quantization_config": stated})
    with pytest.raises(NotUnderstood, match=stated["quant_method"]):
        size_bytes(model)


@pytest.mark.parametrize(
    ("name", "bits", "kept"),
    [
        ("Qwen3-32B-FP8", 8, 2 * 151_936 * 5120),
        ("Llama-3.1-70B-Instruct-FP8", 8, 2 * 128_256 * 8192),
        ("Qwen3-235B-A22B-NVFP4", 4.5, 2 * 151_936 * 4096 + 94 * 128 * 4096),
        ("gpt-oss-20b", 4.25, 20.908e9 - 24 * 32 * 3 * 2880 * 2880),
    ],
)
def test_real_quantised_models_keep_their_tables_and_routers_whole(
    shared, tmp_path, name, bits, kept
):
    model = real_model(shared, name, tmp_path)
    expected = (model.architecture.parameters - kept) * bits / 8 + 2 * kept
    assert size_bytes(model) == pytest.approx(expected, rel=0.001)


def test_safetensors_headers_give_the_exact_size(tmp_path):
    table = np.zeros((512, 128), np.float16)
    tensors = {
        "model.embed_tokens.weight": table,
        "lm_head.weight": table,  # A second copy of the tied table.
        "model.layers.0.mlp.experts.1.up_proj.qweight": np.zeros((100, 10), np.int32),
        "model.layers.4.eh_proj.weight": np.zeros(50, np.float16),
        "visual.blocks.0.weight": np.zeros(70, np.float16),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    config = SMALL | {"tie_word_embeddings": True, "quantization_config": {"quant_method": "aqlm"}}
    weights = weigh(described(tmp_path, config), Precision.of("float16", "aqlm"))
    assert weights.exact
    assert weights.role_bytes == {Role.HEAD: table.nbytes, Role.EXPERT: 4000, Role.IDLE: 240}


def test_plain_weights_take_the_size_of_the_dtype_that_they_are_loaded_in():
    model = resolve("synthetic:tiny")
    assert size_bytes(model, dtype="float32") == 4 * model.architecture.parameters
    assert weigh(model, Precision.of("float32")).exact


def write_gguf(path, architecture, metadata, tensors, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    sizes = {"block_count": 2, "embedding_length": 64, "attention.head_count": 4}
    for key, value in (sizes | metadata).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    for name in tensors:
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, gguf.quantize(np.ones((8, 64), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


ATTENDING = ["token_embd.weight", "blk.0.attn_output.weight", "blk.1.attn_output.weight"]
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16, "ssm.group_count": 1}
LATENT = {"attention.kv_lora_rank": 32, "rope.dimension_count": 8, "attention.key_length": 40}


@pytest.mark.parametrize(
    ("architecture", "metadata", "last", "layers", "state_bytes"),
    [
        ("llama", {"attention.head_count_kv": [1, 2]}, "attn_output", [(32, 0), (64, 0)], 0),
        ("gemma2", {"attention.sliding_window": 9}, "attn_output", [(2048, 9), (2048, 0)], 0),
        ("deepseek2", LATENT | {"attention.value_length": 16}, "attn_output", [(40, 0)] * 2, 0),
        ("granitehybrid", SSM, "ssm_out", [(128, 0)], 128 * 16 * 4 + 160 * 3 * 2),
    ],
)
def test_a_gguf_header_describes_its_layers(
    tmp_path, architecture, metadata, last, layers, state_bytes
):
    write_gguf(
        tmp_path / "m.gguf", architecture, metadata, [*ATTENDING[:2], f"blk.1.{last}.weight"]
    )
    found = resolve(str(tmp_path / "m.gguf")).architecture
    assert [(layer.kv_values, layer.window) for layer in found.attentions] == layers
    assert found.state_bytes("float16") == state_bytes


def test_a_gguf_model_weighs_what_all_its_shards_hold(tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama", {}, ATTENDING, split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    model = resolve(str(first))
    assert (model.quantisation, size_bytes(model)) == ("Q8_0", 3 * 8 * 64 * 34 / 32)
    second.unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00002\.gguf is missing"):
        resolve(str(first))


def test_any_shard_stands_for_the_model_and_a_renamed_one_is_refused(tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama", {}, ATTENDING, split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    assert resolve(str(second)).gguf == first
    with pytest.raises(CheckpointError, match="one of 2 shards"):
        resolve(str(first.rename(tmp_path / "renamed.gguf")))


def test_merged_shards_are_the_file_that_was_split(tmp_path):
    metadata = {"attention.head_count_kv": [1, 2]}
    write_gguf(whole := tmp_path / "m.gguf", "llama", metadata, ATTENDING)
    write_gguf(whole, "llama", metadata, ATTENDING, split_max_tensors=2, small_first_shard=True)
    assert in_one_file(whole) == whole
    assert in_one_file(tmp_path / "m-00001-of-00003.gguf").read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "fp8", "ignore": ["*"]},
        compressed(group(4, "int", ["SomeBlockClass"])),
        compressed(group(8, "float", ["re:.*unheard_of$", "lm_head"])),
    ],
)
def test_a_quantised_model_is_never_given_its_16_bit_size(tmp_path, stated):
    with pytest.raises(NotUnderstood, match="almost none is quantised"):
        size_bytes(described(tmp_path, SMALL | {"quantization_config": stated}))


def test_experts_are_matched_under_their_familys_names(tmp_path):
    stated = compressed(group(8, "float", [r"re:.*block_sparse_moe\.experts\.\d+\.w[123]$"]))
    config = SMALL | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    plain_bytes = size_bytes(described(tmp_path, config))
    model = described(tmp_path, config | {"quantization_config": stated})
    assert plain_bytes - size_bytes(model) == 4 * 4 * MLP
