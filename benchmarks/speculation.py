"""Output speed with speculation against the same engine without it.

    python -m benchmarks.speculation
    python -m benchmarks.speculation --model synthetic:qwen3-8b --fp8 --accept-lengths 2.5 1

The first asks SmolLM2-360M to copy and edit text, and checks that the tokens stay the same. The
second runs random prompts with each pinned accepted length. A length of 1 accepts nothing, and so
shows what speculation costs. The sides take turns, and each figure is the best of its repeats.
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from engine_ref import LLM, SamplingParams
from engine_ref.core.loop import Engine
from engine_ref.core.messages import Request
from harness.models.resolve import resolve

REPEATING = [
    """Copy this notice, and change Monday to Friday.

The library on Mill Street will be closed on Monday while the heating is repaired. Books that are
due on that day can be returned to the box beside the main door, and no fines will be charged. The
reading group will meet in the town hall instead, at the usual time.""",
    """Rename the variable `total` to `amount` in this function, and print the whole function.

def order_price(items, discount, tax_rate):
    total = 0
    for item in items:
        if item.in_stock:
            total += item.price * item.quantity
    if discount is not None:
        total -= total * discount.share
    return round(total * (1 + tax_rate), 2)""",
    """Print this JSON again with every "open" changed to "closed".

[{"id": 101, "title": "Login page is slow", "state": "open"},
 {"id": 102, "title": "Export loses the last row", "state": "open"},
 {"id": 103, "title": "Dark theme hides the cursor", "state": "open"}]""",
]
IDS = itertools.count()


class Run(NamedTuple):
    tokens_per_s: float
    accepted_length: float  # Of the decodes that had drafts. 1 if none had.
    drafted_share: float  # Of the decodes.
    tokens: list[list[int]]


def run(engine: Engine, requests: Iterator[Request], streams: int, enough: float) -> Run:
    """Keep `streams` requests running until they run out, or `enough` tokens have been timed.

    Timing starts once the first `streams` have each given a token.
    """
    replies: dict[int, list[int]] = {}

    def add(count: int) -> None:
        for request in itertools.islice(requests, count):
            replies[request.id] = []
            engine.add(request)

    def step() -> int:
        outputs = engine.step()
        for output in outputs:
            replies[output.request_id].append(output.token)
        add(sum(output.finish_reason is not None for output in outputs))
        return len(outputs)

    engine.reset_prefix_cache()
    add(streams)
    while not all(itertools.islice(replies.values(), streams)):
        step()
    before, began, tokens = engine.stats(), time.perf_counter(), 0
    while engine.busy and tokens < enough:
        tokens += step()
    seconds, after = time.perf_counter() - began, engine.stats()
    for request_id in replies:
        engine.abort(request_id)
    while engine.busy:
        engine.step()
    drafts = after.spec_decode_num_drafts - before.spec_decode_num_drafts
    accepted = after.spec_decode_num_accepted_tokens - before.spec_decode_num_accepted_tokens
    share = drafts / (after.batch_sum - before.batch_sum)
    return Run(tokens / seconds, 1 + accepted / max(1, drafts), share, list(replies.values()))


def run_text(llm: LLM, streams: int) -> Run:
    chats = [llm.template.render([{"role": "user", "content": text}]) for text in REPEATING]
    prompts = [llm.tokenizer.encode(chat, add_special_tokens=False) for chat in chats]
    params = SamplingParams(temperature=0, max_tokens=96)
    requests = (Request(next(IDS), prompt, params) for prompt in prompts * streams)
    return run(llm.engine, requests, streams, float("inf"))


def run_random(llm: LLM, streams: int) -> Run:
    """Run a steady load of 600 to 1,400 tokens in and 150 to 350 out."""
    draw, vocabulary = random.Random(0), range(llm.engine.limits.vocab_size)

    def request(index: int) -> Request:
        # The first requests are already part done, so that they do not all end together.
        tokens = draw.randint(1 if index < streams else 150, 350)
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return Request(next(IDS), draw.choices(vocabulary, k=draw.randint(600, 1400)), params)

    # The prompts are drawn beforehand, so that drawing them is not timed.
    requests = [request(index) for index in range(4 * streams + 8)]
    return run(llm.engine, iter(requests), streams, 250 * max(4, streams))


def compare(
    sides: dict[str, LLM], load: Callable[[LLM, int], Run], streams: int, repeats: int
) -> None:
    rounds = [[load(llm, streams) for llm in sides.values()] for _ in range(repeats)]
    plain, *others = (max(runs) for runs in zip(*rounds, strict=True))
    for name, best in zip(list(sides)[1:], others, strict=True):
        same = "-" if load is run_random else "yes" if best.tokens == plain.tokens else "NO"
        print(
            f"| {streams} | {name} | {plain.tokens_per_s:,.1f} | {best.tokens_per_s:,.1f} | "
            f"{best.tokens_per_s / plain.tokens_per_s:.2f} | {best.accepted_length:.2f} | "
            f"{best.drafted_share:.0%} | {same} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", help="Without it, drafts are n-grams.")
    parser.add_argument("--fp8", action="store_true", help="FP8 weights and KV cache.")
    parser.add_argument("--accept-lengths", type=float, nargs="+", metavar="L")
    parser.add_argument("--speculative-tokens", type=int, default=3)
    parser.add_argument("--streams", type=int, nargs="+", help="1, or 1 8 32 128 when pinned.")
    parser.add_argument("--kv-gib", type=float, help="For each engine. 2, or 14 when pinned.")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()

    pinned = bool(options.accept_lengths)
    folder = resolve(options.model, weights=not pinned).folder
    settings: dict[str, Any] = {
        "random_weights": pinned,
        "max_model_len": 2048,
        "kv_cache_bytes": int((options.kv_gib or (14 if pinned else 2)) * 2**30),
    }
    if options.fp8:
        settings |= {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    sides = {"plain": LLM(folder, **settings)}
    settings |= {"speculative": "ngram", "speculative_tokens": options.speculative_tokens}
    if options.draft_model:
        draft = resolve(options.draft_model, weights=not pinned).folder
        settings |= {"speculative": "draft", "draft_model": str(draft)}
    for length in options.accept_lengths or [None]:
        name = settings["speculative"] + (f", L = {length:g}" if length else "")
        sides[name] = LLM(folder, accept_length=length, **settings)

    info = sides[name].engine.info
    print(f"{options.model} on {info['device']} in {info['dtype']}")
    print(f"Steps in ms, by tokens: {info['step_ms']}\n")
    print(
        "| Streams | Drafts | Plain tok/s | Speculative tok/s | Gain | Accepted length | "
        "Decodes with drafts | Same tokens |\n|--:|---|--:|--:|--:|--:|--:|---|"
    )
    for streams in options.streams or ([1, 8, 32, 128] if pinned else [1]):
        compare(sides, run_random if pinned else run_text, streams, options.repeats)


if __name__ == "__main__":
    main()
