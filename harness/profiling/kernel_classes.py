"""Classifies a kernel or an operator by its name."""

import re

# Generated kernels name their matrix instruction or its tile, as in m128x16x32 or MT256x128x64.
_MATRIX_INSTRUCTIONS = (
    r"[xwhigqu]mma|mfma|tensorop|tcgen05|[shi](884|1688|16816)|_(m|MI)\d+x\d+x\d+|m\d+n\d+k\d+"
    r"|xdl|(?<![a-z])dpas"
)
_PRODUCTS = (
    r"gemm|gemv|matmul|matvec|mul_mat|nvjet|cijk_|splitk_?reduce|cublas|marlin|machete|wvsplitk"
    r"|triton_tem_|flatmm|(?<![a-z\d])(b|g|q|add|badd?b)?mm(?![a-z])|_MT\d+x\d+"
)
# The first match wins, and the order matters: reshape_and_cache_flash is no attention, and ggml's
# rope_norm is no norm. A fused kernel belongs to its product, whatever else its name holds.
_PATTERNS = {
    "communication": r"nccl|rccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"
    r"|cross_device_reduce|nvshmem|deep_?ep|c10d::|gloo",
    "moe": r"moe|expert|matmul_ogs|finalize_matmul|_routing_|bitmatrix|topk_?softmax|topk_?gating"
    r"|_topk_forward|mm_ids_helper|mul_mat_f_ids|add_id_kernel|group(ed)?_?gemm"
    r"|^bmm_.*_dynBatch",  # TensorRT-LLM's products over experts' batches of any size.
    "rope": r"rotary|(?<!p)rope",
    "kv_write": r"reshape_and_cache|concat_and_cache|store_kv|kv_?cache_?(write|update)|set_rows"
    r"|append_?paged_?kv|copy_blocks",
    "attention": r"attention|attn|flash::|flash_fwd|flash_bwd|fmha|sdpa|reduce_segments"
    r"|merge_?states|withpagedkvcache|withraggedkvcache|mla_|soft_max_f32|diag_mask_inf",
    "matmul": rf"{_PRODUCTS}|{_MATRIX_INSTRUCTIONS}|quantize_(mmq|q8_1)|dequantize"
    r"|k_compute_batched_ptrs|^aten::(mv|addmv|linear)$|_linear",
    "norm": r"norm(?!al)|meanops|rsqrt|pow_tensor_scalar|^aten::(pow|mean)$",
    "activation": r"silu|gelu|relu|swiglu|geglu|act_and_mul|sigmoid|unary_gated_op|unary_op_kernel"
    r"|activat(e|ion)_kernel",
    "sampling": r"sampl|argmax|top_?k|top_?p|gumbel|multinomial|softmax|penalt|logprob|logit"
    r"|sort|exponential|temperature|_drafts_kernel",
    "compiler_fused": r"^triton_|^(cpp_)?fused_|^(loop|input)_\w*fusion|compiledfxgraph",
    "copy": r"memcpy|memset|copy|cpy_|convert_unary|concat_|get_rows|gather|scatter|embed"
    r"|index_?(select|elementwise|put|kernel)|fillfunctor|transpose"
    r"|^aten::(cat|clone|contiguous|index|fill_|zero_|to)$",
}
CLASSES = {
    "matmul": "matrix product",
    "attention": "attention",
    "norm": "norm",
    "rope": "rope",
    "activation": "activation",
    "kv_write": "KV write",
    "sampling": "sampling",
    "moe": "MoE",
    "copy": "copy",
    "communication": "communication",
    "compiler_fused": "compiler-fused",
    "other": "other",
}

_RULES = {name: re.compile(pattern, re.IGNORECASE) for name, pattern in _PATTERNS.items()}
# Attention that never writes its scores to memory, whoever built it.
_FLASH = re.compile(
    r"flash|fmha|paged_\w*attention|unified_attention|attention_kernel|kvcache", re.IGNORECASE
)
_TENSOR_CORES = re.compile(
    rf"(?i:{_MATRIX_INSTRUCTIONS})|nvjet|marlin|machete|deep_?gemm|flatmm"
    r"|flash_(fwd|bwd)\w*kernel|FlashAttn(Fwd|Bwd)Sm|flash_attn_ext_f16|fmha|unified_attention"
    r"|mul_mat_[qf](?!\w*fixup)|matmul_ogs|moe_(matmul_)?kernel|paged_(decode|prefill)_attention"
    r"|triton_tem_|^(matmul|((fused_)?decode|prefill|shared_prefix)_attention)_kernel"
)
_PRODUCT = re.compile(f"{_PRODUCTS}|{_MATRIX_INSTRUCTIONS}", re.IGNORECASE)
_LIGHT_WORK = ("rope", "kv_write", "norm", "activation")  # Often fused into a product.
# Inductor names a pointwise or reducing kernel after the operators around it, products included.
_WITHOUT_PRODUCT = re.compile(r"triton_(poi|red|per)_")
_PLAIN_CORES = re.compile(r"ffma|simt")
_LONGEST_NAME = 4096


def classify(name: str) -> str:
    """Classify a kernel by its function's name, or else by its template arguments."""
    name = name[:_LONGEST_NAME]
    found = (
        kernel_class
        for text in (_function(name), name)
        for kernel_class, rule in _RULES.items()
        if rule.search(text) and not (kernel_class == "matmul" and _WITHOUT_PRODUCT.match(name))
    )
    first = next(found, "other")
    if first in _LIGHT_WORK and _PRODUCT.search(name) and not _WITHOUT_PRODUCT.match(name):
        return "attention" if _RULES["attention"].search(name) else "matmul"
    return first


def is_flash_attention(name: str) -> bool:
    return classify(name) == "attention" and bool(_FLASH.search(name))


def uses_tensor_cores(name: str) -> bool:
    return bool(_TENSOR_CORES.search(name)) and not _PLAIN_CORES.search(name)


def short_name(name: str, width: int = 60) -> str:
    """Shorten a kernel's name by removing its parameters and the commonest namespaces."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::|c10::|std::", "", name)
    name = re.sub(
        r"gpu_kernel_impl\w*<|cutlass::(device_kernel|Kernel2?)<|\w+::enable_sm\w+<", "", name
    )
    if not name.startswith(("Memcpy", "Memset")):
        name = re.split(r"(?<=[\w>])\(", name, maxsplit=1)[0]
    return name if len(name) <= width else name[: width - 1] + "…"


def _function(name: str) -> str:
    return re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
