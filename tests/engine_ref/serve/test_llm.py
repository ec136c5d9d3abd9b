import json
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from engine_ref import LLM, SamplingParams
from engine_ref.errors import ConfigError, RequestError
from engine_ref.model.decoder import Decoder
from tests.engine_ref.serve.servers import ROOT

GREEDY = SamplingParams(temperature=0, max_tokens=6)
PROMPT = " a b c"


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, dtype="float32", device="cpu", kv_cache_bytes=1 << 20) as llm:
        yield llm


def test_a_prompt_may_be_text_or_ids_alone_or_in_a_list(llm):
    [result] = llm.generate(PROMPT, GREEDY)
    ids, [output] = result.prompt_token_ids, result.outputs
    assert (result.prompt, output.text) == (PROMPT, llm.tokenizer.decode(output.token_ids))
    assert (output.finish_reason, output.logprobs, output.sampled_logits) == ("length", None, None)
    several = [PROMPT, ids, {"prompt": PROMPT}, {"prompt_token_ids": ids}]
    results = llm.generate(ids, GREEDY) + llm.generate(np.array([ids]), GREEDY)
    assert [each.outputs for each in results + llm.generate(several, GREEDY)] == [[output]] * 6
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("file", "eos_token"),
    [("tokenizer_config.json", "<|im_start|>"), ("special_tokens_map.json", {"content": "Ġa"})],
)
def test_an_end_token_that_only_the_tokenizer_names_ends_a_reply(tiny, tmp_path, file, eos_token):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(tiny / name, tmp_path)
    (tmp_path / file).write_text(json.dumps({"eos_token": eos_token}))
    with LLM(tmp_path, random_weights=True, device="cpu", kv_cache_bytes=1 << 20) as llm:
        [end] = llm.tokenizer.encode(eos_token if isinstance(eos_token, str) else " a")
        params = [SamplingParams(logit_bias={end: 100}, ignore_eos=each) for each in (False, True)]
        results = llm.generate([PROMPT] * 2, params)
    assert [len(result.outputs[0].token_ids) for result in results] == [1, 16]


def test_results_keep_the_prompts_order_whichever_ends_first(llm):
    params = [SamplingParams(max_tokens=count) for count in (9, 1, 4)]
    results = llm.generate([PROMPT] * 3, params)
    assert [len(result.outputs[0].token_ids) for result in results] == [9, 1, 4]


def test_logprobs_are_those_of_transformers(llm, tiny):
    import torch
    from transformers import AutoModelForCausalLM

    params = SamplingParams(max_tokens=4, seed=1, temperature=2, logprobs=3, prompt_logprobs=1)
    [result] = llm.generate(PROMPT, params)
    [output] = result.outputs
    tokens = result.prompt_token_ids + output.token_ids
    oracle = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    expected = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1).detach()

    unscored, *tables = result.prompt_logprobs + output.logprobs
    assert unscored is None
    for row, token, table, top in zip(
        expected[:-1], tokens[1:], tables, [1] * 2 + [3] * 4, strict=True
    ):
        likeliest = row.topk(top).indices.tolist()
        assert set(table) == {token, *likeliest}
        assert [table[each].rank for each in likeliest] == list(range(1, top + 1))
        for each, entry in table.items():
            assert entry.logprob == pytest.approx(row[each].item(), abs=1e-3)
    chosen = expected[range(2, 6), output.token_ids].sum().item()
    assert output.cumulative_logprob == pytest.approx(chosen, abs=1e-3)


def test_a_stop_string_ends_one_completion_and_not_its_sibling(llm):
    settings = {"n": 2, "seed": 3, "max_tokens": 12}
    first, second = llm.generate(PROMPT, SamplingParams(**settings))[0].outputs
    stop = first.text[5:14]
    cut, whole = llm.generate(PROMPT, SamplingParams(**settings, stop=stop))[0].outputs
    assert (cut.text, cut.stop_reason, whole) == (first.text[:5], stop, second)
    assert llm.engine.stats().blocks_used == 0


def test_cached_tokens_are_reported_until_the_cache_is_reset(llm):
    def cached(**extra):
        return llm.generate({"prompt": " z" * 40, **extra}, GREEDY)[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="mine")] == [0, 32, 0]
    llm.reset_prefix_cache()
    assert cached() == 0


def test_chat_applies_the_template(llm):
    talk = [{"role": "user", "content": "hello"}]
    [alone], both = llm.chat(talk, GREEDY), llm.chat([talk, talk], GREEDY)
    assert alone.prompt.endswith("hello<|im_end|>\n<|im_start|>assistant\n")
    assert [result.outputs for result in both] == [alone.outputs] * 2


@pytest.mark.parametrize("messages", ["hello", ["hello"], {"role": "user", "content": "hello"}])
def test_a_chat_that_is_no_list_of_messages_is_shown_one(llm, messages):
    with pytest.raises(RequestError, match="list of messages"):
        llm.chat(messages, GREEDY)


@pytest.mark.parametrize("prompts", [None, 7, iter([PROMPT])], ids=["none", "number", "iterator"])
def test_prompts_that_are_no_list_are_refused(llm, prompts):
    with pytest.raises(RequestError, match="a list of them"):
        llm.generate(prompts, GREEDY)


def test_a_bad_prompt_or_an_interrupt_leaves_the_engine_usable(llm, monkeypatch):
    expected = llm.generate(PROMPT, GREEDY)[0].outputs
    for prompts in ([PROMPT, [10**6]], [PROMPT, ""], [PROMPT, None], {"text": PROMPT}, "\ud800"):
        with pytest.raises(RequestError):
            llm.generate(prompts, GREEDY)

    def interrupted_step(step=llm.engine.step):
        step()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine, "step", interrupted_step)
        llm.generate([PROMPT] * 2, GREEDY)
    assert llm.generate(PROMPT, GREEDY)[0].outputs == expected
    assert llm.engine.stats().blocks_used == 0


def test_a_prompt_that_ctrl_c_cut_short_is_not_served_from_the_cache(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    prompt = list(range(300, 400))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "forward", interrupt)
        llm.generate(prompt, GREEDY)
    [again] = llm.generate(prompt, GREEDY)
    [alone] = llm.generate({"prompt_token_ids": prompt, "cache_salt": "other"}, GREEDY)
    assert (again.outputs, again.num_cached_tokens) == (alone.outputs, 0)


@pytest.mark.parametrize(
    "field", [{"max_tokens": 2.5}, {"temperature": None}, {"logit_bias": {"7": 1}}, {"stop": [7]}]
)
def test_a_sampling_field_of_the_wrong_type_is_named(llm, field):
    with pytest.raises(RequestError, match=next(iter(field))):
        llm.generate(PROMPT, SamplingParams(**field))


def test_numpys_numbers_and_a_null_salt_are_taken(llm):
    params = SamplingParams(
        temperature=np.float32(0),
        max_tokens=np.int64(6),
        logit_bias={np.int64(7): np.float64(100)},
        stop_token_ids=np.array([7, 8]),
    )
    [result] = llm.generate({"prompt": PROMPT, "cache_salt": None}, params)
    assert result.outputs[0].token_ids == [7]
    [result] = llm.generate(PROMPT, SamplingParams(logit_bias={7: 100}, stop_token_ids=range(9)))
    assert result.outputs[0].token_ids == [7]


def test_closing_frees_the_weights_and_the_cache_until_the_next_prompt(tiny):
    with LLM(tiny, dtype="float32", device="cpu", kv_cache_bytes=1 << 20) as llm:
        [before] = llm.generate(PROMPT, GREEDY)
        runner = llm.engine._executor
        held = [weakref.ref(each) for each in (runner.model, runner.state, runner.logits)]
        del runner
    assert [each() for each in held] == [None] * 3
    llm.close()
    assert llm.generate(PROMPT, GREEDY)[0].outputs == before.outputs


@pytest.mark.gpu
def test_closing_gives_the_memory_back_to_the_card(tiny):
    with LLM(tiny, device="cuda", max_num_seqs=2, kv_cache_bytes=1 << 30) as llm:
        [before] = llm.generate(PROMPT, GREEDY)
        held = torch.cuda.memory_reserved()
    assert held - torch.cuda.memory_reserved() >= 1 << 30
    with llm:
        assert llm.generate(PROMPT, GREEDY)[0].outputs == before.outputs


def test_a_pool_larger_than_the_machine_is_refused(tiny):
    with pytest.raises(ConfigError, match="kv-cache-bytes"):
        LLM(tiny, device="cpu", kv_cache_bytes=1 << 60)


def test_an_unknown_setting_is_named(tiny):
    with pytest.raises(ConfigError, match="enforce_eager"):
        LLM(tiny, enforce_eager=True)


def test_reading_a_models_config_imports_nothing_heavy():
    code = "import sys, engine_ref.model.config; print({'torch', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_a_stop_string_cuts_inside_a_run_of_accepted_drafts(llm, tiny):
    params = {"seed": 0, "max_tokens": 12, "logprobs": 0}
    tokens = llm.generate(PROMPT, SamplingParams(**params))[0].outputs[0].token_ids
    stopping = SamplingParams(stop=llm.tokenizer.decode(tokens[2:4]), **params)
    settings = {"dtype": "float32", "device": "cpu", "kv_cache_bytes": 1 << 20}
    drafts = {"speculative_tokens": 7, "adaptive_drafts": False}
    with LLM(tiny, speculative="draft", draft_model=tiny, **drafts, **settings) as speculating:
        [ours], [plain] = (
            each.generate(PROMPT, stopping)[0].outputs for each in (speculating, llm)
        )
        assert speculating.engine.stats().spec_decode_num_accepted_tokens == 7
        assert speculating.engine.stats().blocks_used == 0
    assert (ours.text, ours.token_ids, ours.finish_reason) == (plain.text, tokens[:4], "stop")
    assert len(ours.logprobs) == 4
