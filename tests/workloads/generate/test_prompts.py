import string
import tracemalloc
from itertools import combinations, takewhile
from operator import eq

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tests.workloads.samples import load
from workloads.generate.prompts import Prompts
from workloads.request import Request

WORDS = [a + b + c for a in "bdkmst" for b in "aeiou" for c in string.ascii_lowercase]


def shared_length(one, other):
    return len(list(takewhile(bool, map(eq, one, other))))


def cached_tokens(prompts):
    """What a server with an unlimited cache would find, by comparing the prompts themselves."""
    return sum(
        max((shared_length(prompt, earlier) for earlier in prompts[:index]), default=0)
        for index, prompt in enumerate(prompts)
    )


def sentencepiece_like():
    """As Llama 2's and Mistral's: no splitting into words, and a start token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator(WORDS, trainer)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def byte_level(words):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" " + word for word in words], trainer)
    return tokenizer


@pytest.fixture(scope="module", params=["smollm2", "sentencepiece", "spaced words", "bytes"])
def tokenizer(request, tmp_path_factory):
    if request.param == "smollm2":
        path = request.getfixturevalue("smollm2") / "tokenizer.json"
    else:
        path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
        words = WORDS if request.param == "spaced words" else []
        made = sentencepiece_like() if request.param == "sentencepiece" else byte_level(words)
        made.save(str(path))
    return path, Tokenizer.from_file(str(path))


@given(length=st.integers(2, 1500), index=st.integers(0, 10**7))
def test_prompts_have_exactly_their_length_as_ids_and_as_text(tokenizer, length, index):
    path, oracle = tokenizer
    request = Request(
        input_tokens=length, output_tokens=1, blocks=(7,), block_tokens=(length // 2,)
    )
    prompts = Prompts(path, "nonce")
    ids = prompts.ids(request, index)
    assert prompts.exact_text
    assert len(ids) == len(oracle.encode(prompts.text(request, index))) == length
    assert max(ids) < oracle.get_vocab_size()
    assert not set(ids) & set(oracle.get_added_tokens_decoder())


def test_without_a_tokenizer_text_is_still_right_for_a_real_one(smollm2):
    oracle = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    prompts = Prompts(None, "nonce")
    assert not prompts.exact_text
    assert len(oracle.encode(prompts.text(Request(input_tokens=5000, output_tokens=1), 0))) == 5000


def test_text_leaves_room_for_a_chat_template():
    [message] = Prompts(None, 1, overhead=30).messages(
        Request(input_tokens=100, output_tokens=1), 0
    )
    assert (message["role"], len(message["content"].split())) == ("user", 70)


@pytest.mark.parametrize(
    ("name", "count", "settings"),
    [
        ("mooncake.jsonl", 4, {}),
        ("mooncake.jsonl", 10, {}),
        ("mooncake.jsonl", 4, {"context": 300, "overflow": "scale"}),
        ("mooncake.jsonl", 4, {"context": 600, "overflow": "clip"}),
        ("bailian.jsonl", 3, {}),
        ("shared-prefix", 24, {"scale": 0.1}),
        ("multi-turn", 12, {}),
        ("fixed", 64, {}),
    ],
)
def test_the_prompts_share_exactly_what_the_workload_says(name, count, settings):
    workload = load(name, count, **settings)
    prompts = Prompts(None, "nonce")
    ids = [prompts.ids(request, index) for index, request in enumerate(workload.requests)]
    assert cached_tokens(ids) == workload.reusable_tokens


def test_equal_hash_ids_give_equal_tokens_wherever_they_stand():
    first, second, _ = load("bailian.jsonl").requests  # Blocks 10, 11, 12 and 20, 11.
    one, other = Prompts(None, 1).ids(first, 0), Prompts(None, 1).ids(second, 1)
    assert one[16:32] == other[16:32]
    assert one[0] != other[0]


def test_a_prompt_depends_on_the_nonce_and_on_nothing_that_came_before():
    request = load("shared-prefix", 1).requests[0]
    used = Prompts(None, "a")
    used.ids(request, 0)
    assert used.ids(request, 5) == Prompts(None, "a").ids(request, 5)
    assert shared_length(used.ids(request, 5), Prompts(None, "b").ids(request, 5)) <= 1


@pytest.mark.parametrize("name", ["mooncake.jsonl", "multi-turn", "prompts.txt", "batch.jsonl"])
def test_starting_over_gives_fresh_prefixes(name):
    workload, prompts = load(name, 3), Prompts(None, "nonce")
    laps = [prompts.messages(workload.at(at), at)[0]["content"].split() for at in (0, 3, 6, 9)]
    assert max(shared_length(one, other) for one, other in combinations(laps, 2)) <= 1


def test_starting_over_keeps_the_arrival_rate_and_the_order_of_turns():
    twice = load("bailian.jsonl").take(6).requests
    assert [request.arrival_s for request in twice] == [0, 0.5, 8, 12, 12.5, 20]
    assert [request.after for request in twice] == [None, None, 0, None, None, 3]


def test_the_users_own_text_is_sent_as_it_is(smollm2):
    request = load("custom.jsonl", tokenizer=smollm2).requests[0]
    oracle = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    prompts = Prompts(smollm2, "nonce")
    assert prompts.text(request, 0) == "List three rivers."
    assert prompts.ids(request, 0) == oracle.encode("List three rivers.").ids
    assert request.input_tokens == len(prompts.ids(request, 0))


def test_memory_does_not_grow_with_the_prompts_of_agents():
    prompts, requests = Prompts(None, "nonce"), load("agent").requests[:48]
    tracemalloc.start()
    try:
        for index, request in enumerate(requests):
            prompts.text(request, index)
        assert tracemalloc.get_traced_memory()[0] < 1e6
    finally:
        tracemalloc.stop()
