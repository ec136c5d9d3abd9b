"""Defines the built-in workloads."""

from workloads.generate.lengths import Lengths
from workloads.generate.mix import Mix, RequestClass


def _heavy_tail(median: int, sigma: float, longest: int) -> Lengths:
    return Lengths(distribution="lognormal", median=median, sigma=sigma, min=4, max=longest)


PRESETS = {
    "fixed": Mix(
        description="Every request alike, for the plain curve of throughput against batch size.",
        classes=(RequestClass(input_len=128, output_len=256),),
    ),
    "mixed": Mix(
        description="Inputs and outputs uniform in 100 to 1,024 tokens: nano-vllm's benchmark.",
        temperature=0.6,
        classes=(RequestClass(input_len="100-1024", output_len="100-1024"),),
    ),
    "parallel": Mix(
        description="Many tiny prompts with up to 100 tokens out: llama.cpp's batching test.",
        requests=128,
        classes=(RequestClass(input_len="12-20", output_len="10-100"),),
    ),
    "high-variance": Mix(
        description="512 tokens in, exponential output: Anyscale's continuous-batching test.",
        requests=1000,
        classes=(
            RequestClass(
                input_len=512, output_len=Lengths(distribution="exponential", mean=128, max=1536)
            ),
        ),
    ),
    "chat": Mix(
        description="Heavy-tailed prompts and answers, as a chat assistant sees them.",
        classes=(
            RequestClass(
                input_len=_heavy_tail(800, 1.0, 3072), output_len=_heavy_tail(150, 0.9, 1024)
            ),
        ),
    ),
    "code": Mix(
        description="Long heavy-tailed prompts and a few tokens out, as in code completion.",
        classes=(
            RequestClass(
                input_len=_heavy_tail(1500, 1.0, 7680), output_len=_heavy_tail(13, 1.1, 512)
            ),
        ),
    ),
    "long-context": Mix(
        description="Documents of 8,000 to 30,000 tokens, to stress prefill and KV memory.",
        requests=32,
        classes=(RequestClass(input_len="8000-30000", output_len="128-512"),),
    ),
    "shared-prefix": Mix(
        description="Short questions after four long system prompts, to price the prefix cache.",
        classes=(RequestClass(prefix_len=2048, prefixes=4, input_len="32-224", output_len=128),),
    ),
    "multi-turn": Mix(
        description="Conversations of four turns on a fixed history; each waits for the last.",
        classes=(RequestClass(prefix_len=128, turns=4, input_len="32-224", output_len="64-192"),),
    ),
    "images": Mix(
        description="Short questions about generated pictures, new ones in each request.",
        requests=64,
        images=1,
        classes=(RequestClass(input_len="16-48", output_len=64),),
    ),
    "natural": Mix(
        description="Real prose and code to continue or rewrite, for speculative decoding.",
        requests=32,
        natural_text=True,
        classes=(RequestClass(input_len="128-256", output_len=128),),
    ),
    "agent": Mix(
        description="A coding agent and two sub-agents: growing contexts, and pauses for tools.",
        requests=192,
        classes=(
            RequestClass(
                prefix_len=12_000,
                turns=16,
                subagents=2,
                input_len=_heavy_tail(2100, 1.2, 24_000),
                output_len=_heavy_tail(220, 1.3, 4800),
                think_ms=_heavy_tail(7000, 1.3, 60_000),
            ),
        ),
    ),
    "noisy-neighbour": Mix(
        description="One tenant's huge prompts among three others' tiny ones, to test fairness.",
        classes=(
            RequestClass(
                name="tiny",
                weight=7,
                tenants=("quiet-1", "quiet-2", "quiet-3"),
                input_len="16-64",
                output_len="32-96",
            ),
            RequestClass(name="huge", tenants=("noisy",), input_len="4000-8000", output_len=64),
        ),
    ),
}
