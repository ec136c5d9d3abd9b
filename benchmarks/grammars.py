"""Output speed when some streams follow a JSON schema, against the same streams unconstrained.

    python -m benchmarks.grammars --model synthetic:qwen3-8b --fp8

Weights are random. The schema asks for a long list of records, so every reply runs to its token
limit and both sides do the same work. The sides take turns, and each figure is the best of its
repeats. It needs a GPU, since a CPU's steps are so slow that masks cost nothing beside them.
"""

import argparse
import random
from typing import Any

from benchmarks.speculation import IDS, Run, run
from engine_ref import LLM, SamplingParams
from engine_ref.core.messages import Request
from engine_ref.serve.structured import json_grammar
from harness.models.resolve import resolve

RECORD = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "maxLength": 60},
        "state": {"enum": ["open", "closed"]},
        "urgent": {"type": "boolean"},
        "votes": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["title", "state", "urgent", "votes"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 100}
GRAMMAR = json_grammar({"type": "json_schema", "json_schema": {"schema": SCHEMA}})


def run_share(llm: LLM, streams: int, share: float) -> Run:
    """Run a steady load of 200 to 400 tokens in and out, with this share of it constrained."""
    draw, vocabulary = random.Random(0), range(llm.engine.limits.vocab_size)

    def request(index: int) -> Request:
        # The first requests are already part done, so that they do not all end together.
        tokens = draw.randint(1 if index < streams else 200, 400)
        params = SamplingParams(max_tokens=tokens, ignore_eos=True)
        prompt = draw.choices(vocabulary, k=draw.randint(200, 400))
        is_constrained = int((index + 1) * share) > int(index * share)
        return Request(next(IDS), prompt, params, grammar=GRAMMAR if is_constrained else "")

    requests = [request(index) for index in range(4 * streams)]
    return run(llm.engine, iter(requests), streams, 300 * streams)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--model", default="synthetic:qwen3-8b")
    parser.add_argument("--fp8", action="store_true", help="FP8 weights and KV cache.")
    parser.add_argument("--streams", type=int, nargs="+", default=[256, 8])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 1])
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()

    settings: dict[str, Any] = {"max_model_len": 1024, "max_num_seqs": max(options.streams)}
    if options.fp8:
        settings |= {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    llm = LLM(resolve(options.model, weights=False).folder, random_weights=True, **settings)
    llm.engine.grammars.matcher(GRAMMAR)  # A server builds its table of tokens as it starts.

    print(f"{options.model} on {llm.engine.info['device']}\n")
    print("| Streams | Constrained | tok/s | Of unconstrained |\n|--:|--:|--:|--:|")
    shares = [0, *options.shares]
    for streams in options.streams:
        rounds = [
            [run_share(llm, streams, each) for each in shares] for _ in range(options.repeats)
        ]
        speeds = [max(runs).tokens_per_s for runs in zip(*rounds, strict=True)]
        for share, speed in zip(shares, speeds, strict=True):
            print(
                f"| {streams} | {share:.0%} | {speed:,.0f} | {speed / speeds[0]:.1%} |", flush=True
            )


if __name__ == "__main__":
    main()
