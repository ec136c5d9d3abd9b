"""How often the reference engine's greedy token is the one that transformers picks in float32.

    python -m benchmarks.right_tokens

The engine continues real text on a GPU, at several loads. transformers then reads each prompt with
its continuation, so every token is judged after the same text. A near tie can go either way in 16
or 8 bits, but a broken kernel loses most tokens.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import workloads
from engine_ref import LLM, SamplingParams
from harness.models.resolve import resolve

NEW_TOKENS = 32
FP8_WEIGHTS, FP8_KV = {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}
SETTINGS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8-kv": FP8_KV,
    "fp8-weights": FP8_WEIGHTS,
    "fp8": FP8_WEIGHTS | FP8_KV,
    "ngram": {"speculative": "ngram", "adaptive_drafts": False},
}


def loads(text: list[int]) -> dict[str, list[list[list[int]]]]:
    """Give each load's batches of prompts."""

    def cut(index: int, length: int) -> list[int]:
        start = index * 97 % (len(text) - length)
        return text[start : start + length]

    return {
        "1 stream": [[cut(index, 300)] for index in range(6)],
        "24 streams": [[cut(index, 100 + 50 * index) for index in range(24)]],
        "90 streams": [[cut(index, 50 + 7 * index) for index in range(90)]],
        "Up to 7,000 tokens": [[cut(index, 2000 + 1000 * index) for index in range(6)]],
        "Shared prefix": [[text[:1500] + cut(index + 20, 40) for index in range(24)]],
    }


@torch.inference_mode()
def same_tokens(judge: Any, prompt: list[int], tokens: list[int]) -> int:
    read = torch.tensor([prompt + tokens[:-1]], device=judge.device)
    picked = judge(read, logits_to_keep=len(tokens)).logits[0].argmax(-1).tolist()
    return sum(ours == theirs for ours, theirs in zip(tokens, picked, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    options = parser.parse_args()

    folder = resolve(options.model).folder
    judge: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    judge.cuda()
    corpus = Path(workloads.__file__).with_name("generate") / "corpus.txt"
    text = transformers.AutoTokenizer.from_pretrained(folder)(corpus.read_text("utf-8")).input_ids
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    print("| Settings | " + " | ".join(loads(text)) + " |\n|---|" + "--:|" * len(loads(text)))
    for name in options.settings:
        llm = LLM(folder, max_num_seqs=96, kv_cache_bytes=2**31, **SETTINGS[name])
        shares = []
        for batches in loads(text).values():
            same = [
                same_tokens(judge, prompt, reply.outputs[0].token_ids)
                for prompts in batches
                for prompt, reply in zip(prompts, llm.generate(prompts, params), strict=True)
            ]
            shares.append(f"{sum(same) / (len(same) * NEW_TOKENS):.1%}")
        print(f"| {name} | " + " | ".join(shares) + " |", flush=True)


if __name__ == "__main__":
    main()
