"""Without a GPU, stand-ins check what we pass to FlashAttention.

Each has the parameter list of the real `flash_attn_varlen_func`, makes the checks that the real one
makes, and computes attention from its arguments alone, as its documentation defines them.
"""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from engine_ref.errors import ConfigError
from engine_ref.kernels.attention import TritonAttention
from engine_ref.kernels.flash import FlashAttention, find_flash
from engine_ref.kernels.plain_attention import PlainAttention
from engine_ref.runner.inputs import Shape
from engine_ref.runner.trials import made_up_step
from tests.engine_ref.kernels.dense import poison_unwritten

AMPERE, HOPPER = (8, 0), (9, 0)
OURS = TritonAttention(group=3, vector_bytes=64, shared_bytes=99 << 10, early=False)
STEPS = {
    "decodes": [(0, 1), (255, 1), (256, 1), (600, 1)],
    "prompts": [(0, 2), (0, 270), (0, 33)],
    "mixed": [(300, 1), (3, 1), (250, 45), (0, 9)],
}


# fmt: off
def package_varlen(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    min_seqlen_k=None, seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None,
    softmax_scale=None, causal=False, window_size=(None, None),
):
    """The first parameters of flash-attn-4 4.0.0b43, which returns a log-sum too."""
    assert cu_seqlens_k is None
    layout = cu_seqlens_q, seqused_k, max_seqlen_q, max_seqlen_k, page_table
    window = [-1 if side is None else side for side in window_size]
    return attention(q, k, v, *layout, softmax_scale, causal, window), None


def bundled_varlen(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=None, softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False, block_table=None,
    return_softmax_lse=False, out=None, scheduler_metadata=None, q_descale=None, k_descale=None,
    v_descale=None, num_splits=0, output_scale=None, fa_version=2, s_aux=None, cp_world_size=1,
    cp_rank=0, cp_tot_seqused_k=None, mask_mod=None, aux_tensors=None, dynamic_causal=None,
):
    """vLLM 0.26.0's."""
    assert fa_version == 3 and cu_seqlens_k is None
    layout = cu_seqlens_q, seqused_k, max_seqlen_q, max_seqlen_k, block_table
    return attention(q, k, v, *layout, softmax_scale, causal, window_size or (-1, -1))
# fmt: on


def attention(q, k, v, starts, lengths, most_queries, most_keys, table, scale, causal, window):
    for indices in (starts, lengths, table):
        assert indices.dtype == torch.int32 and indices.stride(-1) == 1
    assert len(starts) - 1 == len(lengths) == len(table)
    assert starts.diff().max() <= most_queries and lengths.max() <= most_keys
    out, (left, right) = torch.full_like(q, torch.nan), window
    for first, end, length, blocks in zip(starts[:-1], starts[1:], lengths, table, strict=True):
        keys, values = (
            part[blocks].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // k.shape[2], 1)
            for part in (k, v)
        )
        # The last query lines up with the last key.
        span = torch.arange(length, device=q.device)
        ahead = span - span[length - (end - first) :, None]
        hidden = (causal & (ahead > 0)) | ((left >= 0) & (ahead < -left))
        hidden |= (right >= 0) & (ahead > right)
        scores = torch.einsum("qhd,khd->hqk", q[first:end], keys) * (scale or q.shape[2] ** -0.5)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        out[first:end] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


def install(monkeypatch, package, module, varlen):
    for name in (package, f"{package}.{module}"):
        stand_in = SimpleNamespace(__spec__=ModuleSpec(name, None), flash_attn_varlen_func=varlen)
        monkeypatch.setitem(sys.modules, name, stand_in)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("window", "padding"), [(0, 0), (0, 3), (37, 3)])
@pytest.mark.parametrize("varlen", [package_varlen, bundled_varlen])
def test_flash_is_asked_for_what_the_twin_computes(
    name, window, padding, varlen, device, monkeypatch
):
    install(monkeypatch, "vllm", "vllm_flash_attn", bundled_varlen)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    if varlen is package_varlen:
        install(monkeypatch, "flash_attn", "cute", package_varlen)
    build, spans, block_size = find_flash(torch.bfloat16, HOPPER), STEPS[name], 16
    assert build.varlen is varlen
    real = sum(count for _, count in spans)
    shape = Shape(real + padding, len(spans) + padding, mixed=name != "decodes")
    block_shape = (block_size, 2, 32)
    batch, cache = made_up_step(spans, block_shape, OURS, device, torch.float32, shape)
    poison_unwritten(cache, batch, spans)
    queries = torch.randn(len(batch.rows), 6, 32, device=device)
    flash = FlashAttention(build, OURS, decodes=True, prefills=True)
    actual = flash.bind(batch)(queries, cache, window)
    expected = PlainAttention(block_size).bind(batch)(queries, cache, window)
    torch.testing.assert_close(actual[:real], expected[:real], atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 37])
def test_the_real_build_equals_the_twin(window, device):
    try:
        build = find_flash(torch.bfloat16, torch.cuda.get_device_capability())
    except ConfigError:
        pytest.skip("needs FlashAttention")
    for name, spans in STEPS.items():
        real = sum(count for _, count in spans)
        shape = Shape(real + 3, len(spans) + 3, mixed=name != "decodes")
        batch, cache = made_up_step(spans, (16, 2, 128), OURS, device, torch.bfloat16, shape)
        queries = torch.randn(len(batch.rows), 6, 128, device=device, dtype=torch.bfloat16)
        actual = FlashAttention(build, OURS, True, True).bind(batch)(queries, cache, window)
        expected = PlainAttention(16).bind(batch)(queries, cache, window)
        torch.testing.assert_close(actual[:real], expected[:real], atol=3e-2, rtol=2e-2)


@pytest.mark.parametrize(
    ("dtype", "card", "cause"),
    [(torch.float32, HOPPER, "bfloat16 or float16"), (torch.float16, AMPERE, "Hopper")],
)
def test_what_flash_cannot_run_is_refused_before_it_is_called(dtype, card, cause):
    with pytest.raises(ConfigError, match=cause):
        find_flash(dtype, card)
