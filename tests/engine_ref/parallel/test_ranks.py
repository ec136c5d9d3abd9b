"""Real ranks on gloo, against the same engine in one process."""

import threading
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch

from engine_ref.config import EngineConfig
from engine_ref.core.messages import Request
from engine_ref.core.params import SamplingParams
from engine_ref.errors import ConfigError, EngineError
from engine_ref.model.config import read_config
from engine_ref.model.shard import Shard
from engine_ref.runner.build import load_model
from tests.engine_ref.checkpoints import (
    engine_on,
    generate,
    generate_tokens,
    random_tokens,
    write_checkpoint,
)

# Tensor ranks, stages, and a model with what that split could get wrong.
LAYOUTS = {
    "tensor": (2, 1, "qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "pipeline": (1, 2, "qwen2", {"num_hidden_layers": 3, "tie_word_embeddings": True}),
    "2x2": (2, 2, "llama", {"attention_bias": True, "intermediate_size": 97}),
}
SMALL = {"device": "cpu", "block_size": 4, "max_num_batched_tokens": 24}
POOL_TOKENS = 96
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


class Split:
    def __init__(self, folder, ranks, stages):
        model = read_config(folder)
        self.whole = engine_on(folder, **SMALL)
        # The bytes are each rank's, so the rank with the most layers sets the size of the pool.
        layer_bytes = POOL_TOKENS * model.kv_bytes_per_token(4) // model.num_layers // ranks
        before = set(psutil.Process().children())
        self.engine = engine_on(
            folder,
            tensor_parallel=ranks,
            pipeline_parallel=stages,
            kv_cache_bytes=layer_bytes * -(-model.num_layers // stages),
            **SMALL,
        )
        self.processes = sorted(set(psutil.Process().children()) - before, key=rank_of)
        assert len(self.processes) == ranks * stages

    def both(self, prompts, params):
        return [generate(engine, prompts, params) for engine in (self.engine, self.whole)]


def rank_of(process):
    return int(process.cmdline()[-3])


def tokens_of(results):
    return [[[output.token for output in stream] for stream in request] for request in results]


@pytest.fixture(scope="module", params=LAYOUTS)
def split(request, tmp_path_factory):
    ranks, stages, family, settings = LAYOUTS[request.param]
    folder = tmp_path_factory.mktemp(family)
    write_checkpoint(folder, family, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        split = Split(folder, ranks, stages)
    with closing(split.engine):
        yield split


def test_all_ranks_take_the_smallest_pool(split):
    assert split.engine.info["kv_tokens"] == str(POOL_TOKENS)


def test_greedy_tokens_survive_prefix_hits_forks_and_preemption(split):
    [stem] = random_tokens(1, 26)
    prompts = [stem + tail for tail in random_tokens(6, 5)]
    params = [GREEDY, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, n=3)] * 3
    ours, expected = map(tokens_of, split.both(prompts, params))
    assert ours == expected
    assert len({tuple(request[0]) for request in expected}) > 1
    stats = split.engine.stats()
    assert min(stats.cached_tokens, stats.forks, stats.block_copies, stats.preemptions) > 0


def test_sampling_penalties_and_beams_give_the_same_tokens(split):
    params = [
        SamplingParams(seed=1, n=2, max_tokens=np.int64(12)),
        SamplingParams(seed=2, top_p=0.8, frequency_penalty=1, logit_bias={7: 2}, min_tokens=4),
        SamplingParams(beam_width=3, n=2, max_tokens=6),
    ]
    ours, expected = map(tokens_of, split.both(random_tokens(3, 9), params))
    assert ours == expected


def test_logprobs_are_the_same(split):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1, prompt_logprobs=1)
    ours, expected = (
        [scores.logprob for scores in stream[0].prompt_scores + [each.scores for each in stream]]
        for [[stream]] in split.both(random_tokens(1, 40), params)
    )
    assert len(ours) == 39 + 4
    assert ours == pytest.approx(expected, abs=1e-4)


def test_a_result_that_ctrl_c_left_unread_is_passed_over(split, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    split.engine.add(Request(99, [5, 6, 7], GREEDY))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(split.engine._ranks, "receive", interrupt)
        split.engine.step()
    split.engine.abort(99)
    ours, expected = map(tokens_of, split.both(random_tokens(2, 7), GREEDY))
    assert ours == expected


def test_everything_listens_on_loopback(split):
    sockets = [each for process in split.processes for each in process.net_connections()]
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"}


def test_a_dead_rank_fails_the_step_and_ends_the_others(split):
    """The last on each start-up. The others are left waiting for it inside a collective."""
    victim = len(split.processes) // 2 - 1
    split.processes[victim].suspend()
    threading.Timer(0.3, split.processes[victim].kill).start()
    with pytest.raises(EngineError, match=f"Rank {victim} or its host has died"):
        generate(split.engine, [[5, 6, 7]], GREEDY)
    assert not any(process.is_running() for process in split.processes)
    with pytest.raises(EngineError, match="has died"):
        split.engine.step()


@pytest.mark.slow
def test_a_pipeline_of_smollm2_gives_the_single_processs_tokens(smollm2, monkeypatch):
    from tokenizers import Tokenizer

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    story = "Once upon a time, in a village at the foot of a mountain, "
    texts = [story + "there lived", story + "nobody", "def fibonacci(n):\n"]
    prompts = [Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(t).ids for t in texts]
    params = SamplingParams(temperature=0, max_tokens=12, n=2)
    expected = generate_tokens(engine_on(smollm2, **SMALL), prompts, params)
    forty_tokens = 40 * read_config(smollm2).kv_bytes_per_token(4) // 2
    engine = engine_on(smollm2, pipeline_parallel=2, kv_cache_bytes=forty_tokens, **SMALL)
    with closing(engine):
        results = tokens_of(generate(engine, prompts, params))
    assert results == [[tokens, tokens] for tokens in expected]
    stats = engine.stats()
    assert min(stats.cached_tokens, stats.forks, stats.preemptions) > 0


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_checkpoint(folder, "llama")
    return folder


def test_each_rank_holds_only_its_shard(llama):
    def weights(shard):
        config, cpu = EngineConfig(model=""), torch.device("cpu")
        # Not float32, whose packed weights show no storage.
        return load_model(config, read_config(llama), llama, shard, cpu, torch.float16).weights

    def held_bytes(layers):
        linears = [(each.qkv, each.out, each.mlp.gate_up, each.mlp.down) for each in layers]
        return sum(one.weight.untyped_storage().nbytes() for each in linears for one in each)

    shards = [weights(Shard(rank, 2, stage, 2)) for stage in range(2) for rank in range(2)]
    assert {held_bytes(each.layers) for each in shards} == {held_bytes(weights(Shard()).layers) / 4}
    assert [each.embedding is not None for each in shards] == [True, False, False, False]
    assert [each.head is not None for each in shards] == [False, False, True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 3}, "3 must divide the model's 4 query heads and its 2 KV heads"),
        ({"tensor_parallel": 4}, "4 must divide the model's 4 query heads and its 2 KV heads"),
        ({"pipeline_parallel": 3}, "3 exceeds the model's 2 layers"),
    ],
)
def test_a_split_that_does_not_fit_is_refused_before_any_rank_starts(
    llama, monkeypatch, settings, message
):
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(ConfigError, match=message):
        engine_on(llama, **settings)
