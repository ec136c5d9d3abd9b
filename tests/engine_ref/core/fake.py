"""An executor without a model, and the answers that a right scheduler gets from it.

The fake stores (token, position) in its blocks, and "samples" a hash of what it reads back through
the block table. One wrong block id, position or copy changes every later token.
"""

import copy
import math
import random
import zlib

from engine_ref.config import EngineConfig
from engine_ref.core.loop import Engine
from engine_ref.core.messages import Scores
from engine_ref.core.plan import Capacity, Masks, Paused, Result

VOCAB, EOS = 12, 0


def digest(*values):
    return zlib.crc32(repr(values).encode())


def next_token(context, seed):
    return digest(context, seed) % VOCAB


def ranked_tokens(context):
    weights = [1 + digest(context, token) for token in range(VOCAB)]
    logprobs = [(token, math.log(weight / sum(weights))) for token, weight in enumerate(weights)]
    return sorted(logprobs, key=lambda pair: -pair[1])


def context_of(tokens):
    return [(token, position) for position, token in enumerate(tokens)]


def obeying(token, generated):
    """The fake grammar allows one of two tokens, by a hash of all that was generated before."""
    return (digest(generated) + token % 2) % VOCAB


class FakeMatcher:
    def __init__(self):
        self.read = []

    def deep_copy(self):
        return copy.deepcopy(self)

    def consume_token(self, token):
        self.read.append(token)
        return True

    def is_error(self):
        return False


class FakeGrammars:
    """In place of bits, each of its masks holds the tokens that the grammar has read."""

    def matcher(self, grammar):
        return FakeMatcher()

    def start_masks(self, sequences, buffer):
        seen = {
            each.first_draw + place: each.matcher.read + each.drafts[:place]
            for each in sequences
            for place in range(1 + len(each.drafts))
        }
        return lambda: Masks(list(seen), list(seen.values()))


class FakeExecutor:
    """Each of its drafts is right with the chance `accuracy`, if those before it were."""

    def __init__(self, block_size, capacity, has_draft_model=False, accuracy=0.6):
        self.block_size, self.budget, self.stages = (
            block_size,
            capacity.token_budget,
            capacity.stages,
        )
        self.max_draws, self.accuracy, self.random = capacity.max_draws, accuracy, random.Random(0)
        self.heads = {}  # Each row's true position after its last step that speculated.
        self.draft_blocks = {} if has_draft_model else None
        self.blocks, self.tokens, self.tables, self.sampling = {}, {}, {}, {}
        self.plans, self.is_paused = [], False
        self.pool = None

    def submit(self, plan):
        assert not plan.constrained
        return self.submit_paused(plan).resume(Masks([], []))

    def submit_paused(self, plan):
        assert not self.is_paused
        self.is_paused = True
        self.plans.append(plan)
        self.update(plan)
        spans = self.draft(plan)
        spans += [(chunk.row, chunk.start, chunk.count, chunk.samples) for chunk in plan.chunks]
        assert sum(span[2] for span in spans) <= self.budget
        assert all(span[2] for span in spans), "a token is sampled with no logits"
        assert len({span[0] for span in spans}) == len(spans)
        assert plan.decode_tokens + len(plan.chunks) <= self.max_draws
        self.write(spans, len(plan.decode_rows))
        decodes = spans[: len(plan.decode_rows)] if any(plan.drafts) else []
        fed = [
            self.tokens[row][start + at] for row, start, count, _ in decodes for at in range(count)
        ]

        def resume(masks):
            self.is_paused = False
            self.masks = dict(zip(masks.draws, masks.bits, strict=True))
            result = self.sample(spans, plan)
            return lambda: result

        return Paused(resume, lambda: fed)

    def close(self):
        pass

    def update(self, plan):
        places = [
            (update.row, index)
            for update in plan.updates
            for index, _ in enumerate(update.blocks, update.first_block)
        ]
        assert len(set(places)) == len(places)
        for update in plan.updates:
            if update.sampling:
                self.sampling[update.row] = update.sampling
                self.tokens[update.row], self.tables[update.row] = {}, {}
            self.tokens[update.row].update(enumerate(update.tokens, update.first_token))
            self.tables[update.row].update(enumerate(update.blocks, update.first_block))
        copied = {target: dict(self.blocks.get(source, {})) for source, target in plan.copies}
        self.blocks.update(copied)

    def draft(self, plan):
        """Put drafts in the rows, and give each decode's span at its true position."""
        assert sum(chunk.count for chunk in plan.catch_up) <= self.budget
        for chunk in plan.catch_up:
            self.feed_draft_model(chunk.row, chunk.start, chunk.start + chunk.count)
        spans, none = [], [0] * len(plan.decode_rows)
        columns = plan.decode_rows, plan.decode_positions, plan.drafts or none, plan.slack or none
        for row, planned, drafts, slack in zip(*columns, strict=True):
            start, tokens = self.heads[row] if slack else planned, self.tokens[row]
            assert planned <= start <= planned + slack
            for end in range(start + 1, start + 1 + drafts):
                self.feed_draft_model(row, start - 1, end)
                right = next_token([(tokens[at], at) for at in range(end)], self.sampling[row].seed)
                is_right = self.random.random() < self.accuracy
                tokens[end] = right if is_right else (right + 1) % VOCAB
            spans.append((row, start, 1 + drafts, True))
        return spans

    def feed_draft_model(self, row, start, end):
        """Write its KV from `start` to `end`, and check all that it would attend to."""
        if self.draft_blocks is None:
            return
        size, table, tokens = self.block_size, self.tables[row], self.tokens[row]
        for at in range(start, end):
            self.draft_blocks[table[at // size], at % size] = (tokens[at], at)
        seen = [self.draft_blocks[table[at // size], at % size] for at in range(end)]
        assert seen == [(tokens[at], at) for at in range(end)]

    def write(self, spans, decodes):
        writers = {}
        for index, (row, start, count, samples) in enumerate(spans):
            sampling = self.sampling[row]
            for position in range(start, start + count):
                block = self.tables[row][position // self.block_size]
                assert writers.setdefault(block, row) == row, "two rows wrote to one block"
                # A prompt's blocks can be shared from the moment that their writing is planned.
                if count == 1 and samples and position >= sampling.prompt_len:
                    fills = (position + 1) % self.block_size == 0
                    assert fills or self.pool.holders[block] == 1, "a shared block was written"
                if index < decodes and position > start:
                    assert self.pool.holders[block] == 1, "a draft went into a shared block"
                    assert block not in self.pool._hash_of, "a draft went into the prefix cache"
                entry = (self.tokens[row][position], position)
                self.blocks.setdefault(block, {})[position % self.block_size] = entry

    def read(self, row, length):
        size, table = self.block_size, self.tables[row]
        return [self.blocks[table[position // size]][position % size] for position in range(length)]

    def sample(self, spans, plan):
        result = Result([])
        for index, (row, start, count, samples) in enumerate(spans):
            sampling, context = self.sampling[row], self.read(row, start + count)
            if sampling.params.scores_prompt:
                scored = range(start + 1, min(start + count + 1, sampling.prompt_len))
                result.prompt_scores[row] = [Scores(digest(context[:n]), [], []) for n in scored]
            if samples and sampling.params.penalises:
                assert context == [(self.tokens[row][at], at) for at in range(start + count)]
            if not samples:
                continue
            drafts = plan.drafts[index] if index < len(plan.drafts) else 0
            first = start + count - drafts
            run = [
                self.draw(context[:end], sampling, result)
                for end in range(first, first + drafts + 1)
            ]
            wrong = (at for at in range(drafts) if run[at] != self.tokens[row][first + at])
            accepted = next(wrong, drafts)
            # A pipeline's first stage does not see what the last one sampled.
            self.tokens[row][first + accepted] = run[accepted] if self.stages == 1 else None
            if index < len(plan.drafts):
                self.heads[row] = first + accepted
                result.accepted.append(accepted)
        return result

    def draw(self, context, sampling, result):
        if sampling.top:
            top = ranked_tokens(context)[: sampling.top]
            result.scores[len(result.tokens)] = Scores(digest(context), top, [])
        token, generated = next_token(context, sampling.seed), self.masks.get(len(result.tokens))
        result.tokens.append(token if generated is None else obeying(token, generated))
        return result.tokens[-1]


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def fake_engine(
    *,
    num_blocks=64,
    rows=8,
    budget=64,
    depth=2,
    context=None,
    clock=None,
    cost=None,
    step_cost=None,
    draft_cost=None,
    accuracy=0.6,
    **settings,
):
    config = EngineConfig(model="fake", **{"block_size": 4} | settings)
    context = context or num_blocks * config.block_size
    budget = max(budget, rows) if config.chunked_prefill else max(budget, context + rows)
    capacity = Capacity(
        vocab_size=VOCAB,
        eos_ids=(EOS,),
        max_model_len=context,
        max_num_seqs=rows,
        token_budget=budget,
        num_blocks=num_blocks,
        depth=max(depth, config.pipeline_parallel),
        stages=config.pipeline_parallel,
        prompt_cost=cost,
        max_drafts=config.max_drafts,
        step_cost=step_cost,
        draft_cost=draft_cost,
    )
    executor = FakeExecutor(config.block_size, capacity, config.speculative == "draft", accuracy)
    engine = Engine(config, executor, capacity, clock or FakeClock())
    engine.grammars = FakeGrammars()
    executor.pool = engine._batch.kv.pool
    return engine, executor


def drain(engine, limit=5_000):
    outputs = []
    for _ in range(limit):
        if not engine.busy:
            return outputs
        outputs += engine.step()
        engine.check()
    raise AssertionError("the engine never finished")
