import json

import pytest

from harness.protocols import chat
from tests.workloads.samples import lengths, load, save, save_lines
from workloads.usage import read_usage

# Each describes one call: 1,000 tokens in, of which 800 were cached, and 160 out, of which 120
# were reasoning.
OPENAI = {"prompt_tokens": 1000, "completion_tokens": 160, "total_tokens": 1160}
CACHED = {"prompt_tokens_details": {"cached_tokens": 800}}
THOUGHT = {"completion_tokens_details": {"reasoning_tokens": 120}}
ANTHROPIC = {"input_tokens": 150, "cache_read_input_tokens": 800, "output_tokens": 160}
ANTHROPIC["cache_creation_input_tokens"] = 50
GEMINI = {"promptTokenCount": 1000, "cachedContentTokenCount": 800, "candidatesTokenCount": 40}
GEMINI["thoughtsTokenCount"] = 120
USAGES = {
    "OpenAI": OPENAI | CACHED | THOUGHT,
    "Responses": {
        "input_tokens": 1000,
        "input_tokens_details": {"cached_tokens": 800},
        "output_tokens": 160,
        "output_tokens_details": {"reasoning_tokens": 120},
    },
    "Anthropic": ANTHROPIC,
    "Anthropic with a total of its own input": ANTHROPIC | {"total_tokens": 310},
    "Anthropic's names on a whole prompt": ANTHROPIC | {"input_tokens": 1000, "total_tokens": 1160},
    "Bedrock": {
        "inputTokens": 150,
        "cacheReadInputTokens": 800,
        "cacheWriteInputTokens": 50,
        "outputTokens": 160,
        "totalTokens": 1160,
    },
    "Gemini": GEMINI | {"totalTokenCount": 1160},
    "Gemini with no total": GEMINI,
    "Gemini with tools": GEMINI
    | {"promptTokenCount": 900, "toolUsePromptTokenCount": 100, "totalTokenCount": 1160},
    "Gemini's OpenAI route": OPENAI | CACHED | {"completion_tokens": 40},
    "xAI": OPENAI | CACHED | THOUGHT | {"completion_tokens": 40},
    "DeepSeek": OPENAI | {"prompt_cache_hit_tokens": 800, "prompt_cache_miss_tokens": 200},
    "Mistral": OPENAI | {"num_cached_tokens": 800},
    "Cohere": {
        "billed_units": {"input_tokens": 930, "output_tokens": 158},
        "tokens": {"input_tokens": 1000.0, "output_tokens": 160.0},
        "cached_tokens": 800,
    },
    "LiteLLM": OPENAI | CACHED | {"cache_read_input_tokens": 800},
    "a gateway that leaves the cache out": OPENAI | CACHED | {"prompt_tokens": 200},
    "Langfuse": {
        "input": 200,
        "input_cached_tokens": 800,
        "output": 40,
        "output_reasoning_tokens": 120,
        "total": 1160,
    },
}


@pytest.mark.parametrize("usage", USAGES.values(), ids=USAGES)
def test_replies_and_logs_of_every_provider_give_the_same_counts(tmp_path, usage):
    read = read_usage(usage)
    assert (read.prompt, read.cached, read.output) == (1000, 800, 160)
    records = [{"usage": usage}, {"response": {"usageMetadata": usage}}, {"type": "user"}]
    workload = load(save_lines(tmp_path, records))
    assert lengths(workload) == [(1000, 160)] * 2
    assert "Records left out for having no token counts: 1." in workload.notes


@pytest.mark.parametrize(
    "record",
    [
        {"model": "m", "response": "Hi", "prompt_eval_count": 1000, "eval_count": 160},
        {
            "data": {
                "tokens_prompt": 9,
                "native_tokens_prompt": 1000,
                "native_tokens_completion": 160,
            }
        },
        {"input": {"inputTokenCount": 200, "cacheReadInputTokenCount": 800}}
        | {"output": {"outputTokenCount": 160}},
        {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.cache_read.input_tokens": 800}
        | {"gen_ai.usage.output_tokens": 160, "gen_ai.usage.reasoning.output_tokens": 120},
    ],
)
def test_counts_outside_a_usage_object_are_found(tmp_path, record):
    assert lengths(load(save_lines(tmp_path, [record]))) == [(1000, 160)]


def test_a_table_is_checked_against_its_totals(tmp_path):
    workload = load(save(tmp_path, "prompt_tokens,completion_tokens,total_tokens\n9,4,33\n9,4,7\n"))
    assert lengths(workload) == [(9, 24), (9, 4)]
    assert "logged total is under their input plus output" in " ".join(workload.notes)


@pytest.mark.parametrize(("total", "hidden"), [(22, 0), (23, 0), (0, 0), (142, 120)])
def test_thinking_that_only_the_total_counts_is_hidden_reasoning(total, hidden):
    usage = {"prompt_tokens": 20, "completion_tokens": 2, "total_tokens": total}
    choice = {"delta": {"content": " the end"}, "finish_reason": "stop"}
    event = f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n".encode()
    reply = chat.ChoicesDecoder().decode_stream([(1, event)])
    assert (reply.output_tokens, reply.hidden_tokens) == (2 + hidden, hidden)
