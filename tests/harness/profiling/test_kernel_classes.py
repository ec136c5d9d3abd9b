import ast
from pathlib import Path

import pytest

import engine_ref
from harness.profiling.kernel_classes import (
    classify,
    is_flash_attention,
    short_name,
    uses_tensor_cores,
)

NAMES = {
    "matmul": [
        "matvec_kernel",
        "void mul_mat_vec_f<__nv_bfloat16, float, 1, 256, true>(ggml_cuda_mm_fusion_args_device)",
        "void mul_mat_q<(ggml_type)12, 64, false>(char const*, int const*)",
        "quantize_q8_1(float const*, void*, long)",
        "ampere_fp16_s16816gemm_fp16_128x128_ldg8_relu_f2f_tn",
        "aten::addmm",
    ],
    "attention": [
        "paged_decode_attention",
        "paged_prefill_attention",
        "void flash_attn_ext_f16<128, 128, 2, 4, false, false>(char const*)",
        "_Z27flash_attn_stream_k_fixupILi128ELi2ELi4EEvPfPK6float2iiii",
        "void soft_max_f32<true, 256, 256, __half>(float const*, soft_max_params)",
        "fmha_cutlassF_bf16_aligned_64x64_rf_sm80",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
    ],
    "norm": ["add_rms_norm_kernel", "void rms_norm_f32<1024, true, false>(float const*, float*)"],
    "rope": [
        "rope_store_kv_kernel",
        "void rope_norm<true, false, float, __half>(float const*, rope_corr_dims)",
    ],
    "activation": [
        "silu_mul_kernel",
        "void unary_gated_op_kernel<&(op_silu(float)), float>(float*)",
    ],
    "kv_write": [
        "void k_set_rows<float, long, __half>(float const*)",
        "void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>(long)",
    ],
    "sampling": ["sample_partial_kernel", "sample_final_kernel", "argmax_f32(float const*, int*)"],
    "moe": [
        "moe_route_kernel",
        "moe_matmul_kernel",
        "moe_sum_kernel",
        "void topk_moe_cuda<8>(int)",
    ],
    "copy": [
        "embed_tokens_kernel",
        "void convert_unary<float, __nv_bfloat16>(void const*)",
        "void cpy_scalar<&(void cpy_1_scalar<float, __half>(char const*, char*))>(char const*)",
        "void k_get_rows_float<float, float>(float const*)",
    ],
    "communication": ["ncclDevKernel_AllGather_RING_LL", "void vllm::cross_device_reduce_1stage<>"],
    "compiler_fused": ["triton_poi_fused_3", "triton_poi_fused__to_copy_1"],
    "other": ["void k_bin_bcast<&(op_add(float, float)), float>(float const*)", "property_kernel"],
}


@pytest.mark.parametrize("expected", NAMES)
def test_classes(expected):
    assert {name: classify(name) for name in NAMES[expected]} == dict.fromkeys(
        NAMES[expected], expected
    )


def test_every_kernel_that_the_reference_engine_launches_has_a_class():
    sources = Path(engine_ref.__file__).with_name("kernels").rglob("*.py")
    launched = {
        node.func.value.id
        for source in sources
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Subscript)
        and isinstance(node.func.value, ast.Name)
    }
    assert launched
    assert [name for name in launched if classify(name) == "other"] == []


def test_flash_attention_and_tensor_cores_are_told_from_what_only_sounds_like_them():
    assert is_flash_attention("void flash_attn_ext_vec<128, 1>(char const*)")
    assert not is_flash_attention("void vllm::reshape_and_cache_flash_kernel<half>(long)")
    assert not is_flash_attention("void soft_max_f32<true>(float const*)")
    assert uses_tensor_cores("nvjet_sm90_tst_128x8_64x12_2x1_v_bz_TNT")
    assert all(map(uses_tensor_cores, ["matmul_kernel", "prefill_attention_kernel"]))
    assert not uses_tensor_cores("matvec_kernel")
    assert not uses_tensor_cores("sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize32x32x8_ffma")
    assert not uses_tensor_cores("void mul_mat_vec_f<half, float, 1>(half const*)")


def test_a_short_name_keeps_what_tells_kernels_apart():
    name = (
        "void at::native::reduce_kernel<512, at::native::ArgMaxOps<float> >(at::native::ReduceOp)"
    )
    assert short_name(name) == "reduce_kernel<512, ArgMaxOps<float> >"


@pytest.mark.parametrize(
    ("name", "kernel_class", "tensor_cores"),
    [
        ("bmm_E4m3_E2m1E4m3_Fp32_t128x8x512_m128x8x32_swiGlu_dynBatch_sm100f", "moe", True),
        ("bmm_Bfloat16_E4m3E4m3_Fp32_t128x8x128_m64x8x32_geGlu_sm100a", "matmul", True),
        ("cutlass3x_sm100_bstensorop_s256x256x64_ue4m3xf4_bias_gelu", "matmul", True),
        ("Custom_Alik_Bljk_BBS_BH_Bias_Gelu_MT256x128x64_MI16x16x1_SN", "matmul", True),
        ("void ck::kernel_silu_mul<ck::GridwiseMultiD_xdl_cshuffle_v3<half>>(int)", "matmul", True),
        ("fused_qkv_gemm_rope_kernel", "matmul", False),
        ("_rmsnorm_mm_swiglu_kernel", "matmul", False),
        ("void swiglu_kernel<cute::SM100_UMMA_F16BF16_SS>(Params)", "matmul", True),
        ("triton_tem_fused_mm_silu_3", "matmul", True),
        ("triton_poi_fused_addmm_silu_3", "activation", False),
        ("void swiglu_kernel<bf16>(int)", "activation", False),
        ("void rms_norm_with_gamma_kernel<half>(int)", "norm", False),
    ],
)
def test_a_fused_kernel_belongs_to_its_product(name, kernel_class, tensor_cores):
    assert (classify(name), uses_tensor_cores(name)) == (kernel_class, tensor_cores)
