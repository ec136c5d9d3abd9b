"""A trained model, token for token against transformers in float32."""

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from engine_ref.core.params import SamplingParams
from tests.engine_ref.checkpoints import engine_on, generate, generate_tokens

TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "Once upon a time, in a village at the foot of a mountain, nobody",
    "1, 1, 2, 3, 5,",
]
GREEDY = SamplingParams(temperature=0, max_tokens=20)
PAD = 0
KV_BYTES_PER_TOKEN = 2 * 30 * 3 * 64 * 4


@pytest.fixture(scope="module")
def model(smollm2):
    return transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)


@pytest.fixture(scope="module")
def prompts(smollm2):
    return transformers.AutoTokenizer.from_pretrained(smollm2)(TEXTS).input_ids


def continued(model, prompt, **options):
    sequences = model.generate(torch.tensor([prompt]), do_sample=False, **options)
    return sequences[:, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def expected(model, prompts):
    """In one batch, since a step costs the reading of the weights whatever its size."""
    tokens = pad_sequence(list(map(torch.tensor, prompts)), True, PAD, padding_side="left")
    options = {"attention_mask": tokens != PAD, "do_sample": False, "max_new_tokens": 20}
    return model.generate(tokens, **options)[:, tokens.shape[1] :].tolist()


@pytest.fixture(scope="module")
def engine(smollm2):
    return engine_on(smollm2, block_size=4, max_model_len=128)


def test_greedy_tokens_alone(engine, prompts, expected):
    assert [generate_tokens(engine, [prompt], GREEDY)[0] for prompt in prompts[:2]] == expected[:2]


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.slow
def test_greedy_tokens_in_a_crowd_with_preemption_and_small_chunks(
    prefix_cache, smollm2, prompts, expected
):
    pool = {"block_size": 4, "kv_cache_bytes": 84 * KV_BYTES_PER_TOKEN}
    engine = engine_on(smollm2, max_num_batched_tokens=7, prefix_cache=prefix_cache, **pool)
    assert generate_tokens(engine, prompts, GREEDY) == expected
    assert engine.stats().preemptions > 0
    assert (engine.stats().cached_tokens > 0) == prefix_cache


@pytest.mark.parametrize(("stop_id", "length_penalty"), [(2, 1.0), (30, 1.0), (30, 0.0)])
def test_beams(stop_id, length_penalty, engine, model, prompts):
    """Token 30 is a full stop, so those beams end at different lengths."""
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": length_penalty}
    beams = continued(model, prompts[0], max_new_tokens=10, eos_token_id=stop_id, **options)
    params = SamplingParams(
        n=3,
        beam_width=3,
        max_tokens=10,
        length_penalty=length_penalty,
        stop_token_ids=[stop_id],
        ignore_eos=True,
    )
    ours = [[output.token for output in beam] for beam in generate(engine, prompts[:1], params)[0]]
    assert ours == [beam[: beam.index(stop_id) + 1] if stop_id in beam else beam for beam in beams]
