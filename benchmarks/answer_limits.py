"""Measures how far sound and broken quantised engines are from 32 bits, and from each other.

The limits in harness/answers/acceptance.py come from these figures and from fidelity.py's. Each
engine is transformers with its rounding and its bug added, so that no GPU is needed.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.answers.fidelity import Prediction, fidelity
from harness.models.synthetic import SHAPES, write_checkpoint
from harness.plan.defaults import MODEL
from workloads.generate.corpus import passages

PROMPTS, TOKENS, SCORED = 12, 56, 24
# As deep as an 8B Llama, since rounding errors add up from layer to layer.
RANDOM = SHAPES["tiny"] | {
    "num_hidden_layers": 32,
    "hidden_size": 256,
    "head_dim": 64,
    "intermediate_size": 896,
    "vocab_size": 32000,
}
Change = Callable[[Any], None]


def to_fp8(values: torch.Tensor, by_row: bool) -> torch.Tensor:
    scale = (values.abs().amax(-1, keepdim=True) if by_row else values.abs().max()) / 448 + 1e-12
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


def linears(llm: Any, *names: str) -> list[Any]:
    return [each for name, each in llm.model.named_modules() if name.endswith(names or "_proj")]


def fp8(by_row: bool) -> Change:
    def change(llm: Any) -> None:
        for each in linears(llm):
            each.weight.copy_(to_fp8(each.weight, by_row))
            each.register_forward_pre_hook(lambda _, given: to_fp8(given[0], by_row))

    return change


def kv(dtype: torch.dtype) -> Change:
    def change(llm: Any) -> None:
        for each in linears(llm, "k_proj", "v_proj"):
            each.register_forward_hook(lambda _, __, out: out.to(dtype).float())

    return change


def int4(llm: Any) -> None:
    for each in linears(llm):
        groups = each.weight.view(-1, 64)
        low, high = groups.aminmax(dim=-1, keepdim=True)
        step = (high - low) / 15 + 1e-12
        groups.copy_(((groups - low) / step).round() * step + low)


def wrong_rope_base(llm: Any) -> None:
    rates = llm.model.rotary_emb.inv_freq
    rates.mul_(10 ** (torch.arange(len(rates)) / len(rates)))


def interleaved_rope(llm: Any) -> None:
    for each in linears(llm, "q_proj", "k_proj"):
        halves = each.weight.view(-1, 2, llm.config.head_dim // 2, llm.config.hidden_size)
        each.weight.copy_(halves.transpose(1, 2).reshape(each.weight.shape).clone())


def wrong_key_scale(llm: Any) -> None:
    for each in linears(llm, "k_proj"):
        each.weight.mul_(0.5)


def skipped_layer(llm: Any) -> None:
    layer = llm.model.layers[len(llm.model.layers) // 2]
    layer.self_attn.o_proj.weight.zero_()
    layer.mlp.down_proj.weight.zero_()


BY_ROW = [fp8(True), kv(torch.float8_e4m3fn)]
BY_TENSOR = [fp8(False), kv(torch.float8_e4m3fn)]
ENGINES: dict[str, list[Change]] = {
    "32 bits": [],
    "FP8 by row, FP8 KV": BY_ROW,
    "FP8 by tensor, FP8 KV": BY_TENSOR,
    "FP8 by tensor": [fp8(False)],
    "FP8 KV": [kv(torch.float8_e4m3fn)],
    "4 bits, rounded to nearest": [int4],
    "broken: rope base 10x too low": [wrong_rope_base, *BY_TENSOR],
    "broken: interleaved rope": [interleaved_rope, *BY_TENSOR],
    "broken: keys scaled by half": [wrong_key_scale, *BY_TENSOR],
    "broken: one layer skipped": [skipped_layer, *BY_TENSOR],
}


def predict(model: str, changes: list[Change]) -> list[list[Prediction]]:
    llm = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = torch.tensor([tokenizer.encode(text)[:TOKENS] for text in passages()[:PROMPTS]])
    for change in changes:
        change(llm)
    top = llm(ids, logits_to_keep=SCORED).logits.log_softmax(-1).topk(20)
    return [
        [
            Prediction(at[0], dict(zip(at, logprobs, strict=True)))
            for at, logprobs in zip(*each, strict=True)
        ]
        for each in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def compare(model: str) -> None:
    found: dict[str, list[list[Prediction]]] = {}
    for name, changes in ENGINES.items():
        found[name] = predict(model, changes)
        for reference in [each for each in list(found)[:2] if each != name]:
            both = zip(found[reference], found[name], strict=True)
            figure = fidelity(name, reference, [list(zip(*each, strict=True)) for each in both])
            assert figure and figure.kl and figure.regret
            print(
                f"{name:32} against {reference:20} KL {figure.kl.value:.3f}, same token "
                f"{figure.top1_share.value:.0%}, regret {figure.regret.value:.3f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="Or 'random', for random weights.")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if model == "random":
            write_checkpoint(RANDOM, folder := Path(scratch) / "random")
            model = str(folder)
        compare(model)


if __name__ == "__main__":
    main()
