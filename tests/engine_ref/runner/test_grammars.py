"""Grammars on a real model, alone and beside speculation, overlap, penalties and preemption."""

import json
from pathlib import Path

import jsonschema
import llguidance
import pytest
import torch
from msgspec.structs import replace

from engine_ref import LLM, SamplingParams
from engine_ref.core.grammars import Constrained, Grammars
from engine_ref.kernels import plain, plain_masks
from engine_ref.kernels.batch import Draws
from engine_ref.serve import structured
from harness.models.resolve import resolve
from tests.engine_ref.serve.tool_models import FAMILIES, write_tool_model

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "marks": {
            "type": "array",
            "items": {"enum": ["aaaa", "abab"]},
            "minItems": 4,
            "maxItems": 6,
        },
        "done": {"type": "boolean"},
    },
    "required": ["name", "marks", "done"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
JSON = SamplingParams(response_format=FORMAT, max_tokens=700, seed=1)
KINDS = [
    replace(JSON, temperature=0, logprobs=1),
    SamplingParams(max_tokens=40, seed=1),
    replace(JSON, n=2, top_k=3, top_p=0.9),
    replace(JSON, presence_penalty=1.5),
    SamplingParams(max_tokens=40, seed=1, presence_penalty=1.5),
]
PROMPTS = [" a b c" * (3 + index) for index in range(len(KINDS))]
SMALL = {"dtype": "float32", "kv_cache_bytes": 1 << 21, "max_model_len": 800, "max_num_seqs": 8}


@pytest.fixture(scope="module", autouse=True)
def short_gaps():
    """Random weights fill every gap with all the white space that it allows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(structured.EXACT, "whitespace_pattern", " {1,2}")
        yield


@pytest.fixture(scope="module")
def tiny():
    return resolve("synthetic:tiny").folder


@pytest.fixture(scope="module")
def alone(tiny):
    with LLM(tiny, **SMALL, overlap=False) as llm:
        return [llm.generate(*pair)[0].outputs for pair in zip(PROMPTS, KINDS, strict=True)]


def test_random_weights_write_json_that_fits_the_schema(alone):
    for params, outputs in zip(KINDS, alone, strict=True):
        for output in outputs if params.response_format else ():
            jsonschema.validate(json.loads(output.text), SCHEMA)
            assert output.finish_reason == "stop"
    # Scores are the model's own, which would rather have written a word.
    assert alone[0][0].logprobs[0][alone[0][0].token_ids[0]].rank is None


@pytest.mark.parametrize("method", ["off", "ngram", "draft"])
def test_a_batch_with_overlap_and_drafts_gives_the_same_tokens(tiny, alone, method):
    settings = {"speculative": method, "draft_model": tiny if method == "draft" else None}
    with LLM(tiny, **SMALL, **settings, adaptive_drafts=False) as llm:
        llm.engine._depth = 2
        results = llm.generate(PROMPTS, KINDS)
        stats = llm.engine.stats()
    for result, expected in zip(results, alone, strict=True):
        assert [each.token_ids for each in result.outputs] == [each.token_ids for each in expected]
    if method != "off":
        assert 0 < stats.spec_decode_num_accepted_tokens < stats.spec_decode_num_draft_tokens


def test_a_grammar_does_not_advance_on_a_draft(tiny, tmp_path):
    """The drafts are words, end tokens, marker tokens and forbidden bytes."""
    folder = write_tool_model(tiny, tmp_path, *FAMILIES["qwen"])
    grammars, marker, word, brace = Grammars(str(folder), 4096, (2, 0)), 4093, 300, 93
    matcher = grammars.matcher(f'start: /[a-z ]*/ (<[{marker}]> "{{")?')
    before = grammars.start_masks([Constrained(matcher, 0, [], False)])()
    for drafts in ([word, 0, word], [word, marker, brace, 2], [marker, word], [brace], [2]):
        masks = grammars.start_masks([Constrained(matcher, 5, drafts, False)])()
        assert masks.draws[0] == 5 and masks.bits[:512] == before.bits
        assert grammars.start_masks([Constrained(matcher, 0, [], False)])() == before
    assert matcher.consume_tokens([word, marker, brace, 2])


@pytest.mark.parametrize("drafts", [[], [300, 300]])
@pytest.mark.parametrize("read", [[300, 2], [93]], ids=["ended", "failed"])
def test_a_finished_grammar_still_allows_a_token(tiny, read, drafts):
    """The next step's masks are begun before the host sees that a sequence has ended."""
    grammars = Grammars(str(tiny), 4096, (2,))
    matcher = grammars.matcher("start: /[a-z ]*/")
    matcher.consume_tokens(read)
    bits = grammars.start_masks([Constrained(matcher, 0, drafts, True)])().bits
    assert all(any(bits[first : first + 512]) for first in range(0, len(bits), 512))


@pytest.mark.parametrize("drafts", [[], [300, 93, 300]])
@pytest.mark.parametrize("read", [[300], [300, 2], [93]], ids=["going", "ended", "failed"])
def test_masks_keep_nothing_of_what_their_buffer_held(tiny, read, drafts):
    grammars = Grammars(str(tiny), 4096, (2,))
    matcher = grammars.matcher("start: /[a-z ]*/")
    matcher.consume_tokens(read)
    sequences = [Constrained(matcher, 0, drafts, False)]
    for held in (b"\x00", b"\x5a", b"\xff"):
        masks = grammars.start_masks(sequences, memoryview(bytearray(held * 4096)))()
        assert masks == grammars.start_masks(sequences)()


def test_short_slices_change_no_mask(tiny):
    grammar = f"start: %json {json.dumps(SCHEMA['properties']['name'])}"
    ours = Grammars(str(tiny), 4096, (2,)).matcher(grammar)
    unsliced = llguidance.LLTokenizer(Path(tiny, "tokenizer.json").read_text(), 4096, 2, [])
    theirs = llguidance.LLMatcher(unsliced, grammar)
    for character in '"abcdefghijkl"':
        assert ours.compute_bitmask() == theirs.compute_bitmask()
        tokens = unsliced.tokenize_str(character)
        assert ours.consume_tokens(tokens) and theirs.consume_tokens(tokens)


def test_a_pinned_length_does_not_break_a_grammar(tiny, alone):
    with LLM(tiny, **SMALL, speculative="ngram", accept_length=3, adaptive_drafts=False) as llm:
        assert llm.generate(PROMPTS[:2], KINDS[:2])[0].outputs[0].text == alone[0][0].text


@pytest.mark.parametrize("split", ["tensor_parallel", "pipeline_parallel"])
@pytest.mark.slow
def test_ranks_follow_a_grammar_too(tiny, alone, split):
    with LLM(tiny, **SMALL, device="cpu", **{split: 2}) as llm:
        results = llm.generate(PROMPTS[:2], KINDS[:2])
    assert [each.outputs[0].text for each in results] == [each[0].text for each in alone[:2]]


def test_the_mask_kernel_equals_its_twin_and_the_sampler_keeps_to_it():
    pytest.importorskip("triton")
    from engine_ref.kernels import masks, sample

    device, vocab_size = torch.device("cuda" if torch.cuda.is_available() else "cpu"), 5001
    torch.manual_seed(0)
    logits = torch.randn(4, vocab_size, device=device, dtype=torch.float16)
    bits = torch.randint(-(2**31), 2**31, (3, 157), device=device).int()
    bits[1:] = 0
    bits[1, 156], bits[2, 0] = 1 << 8, -(2**31) | 1  # Token 5,000 alone, and tokens 0 and 31.
    own = torch.tensor([2, -1, 0, 1], dtype=torch.int32, device=device)
    masked = masks.masked(logits, bits, own)
    assert torch.equal(masked, plain_masks.masked(logits, bits, own))
    assert masked[0].isfinite().nonzero().flatten().tolist() == [0, 31]
    assert torch.equal(masked[1], logits[1])

    ones, table = torch.ones(4, device=device), bits.new_zeros(4, 8)
    rows = torch.arange(4, dtype=torch.int32, device=device)
    for top_k, top_p in ((0, 1.0), (40, 0.9), (0, 0.5)):
        settings = Draws(rows, rows, rows, ones, rows * 0 + top_k, ones * top_p, ones * 0)
        tokens = sample.sample(masked, settings, table)
        assert torch.equal(tokens, plain.sample(masked, settings, table))
        assert tokens[3] == 5000
