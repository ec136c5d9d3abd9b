"""The commands that `tune` and `recommend` print, started in a shell and used as a client would."""

import asyncio
import json
import re
import shutil
import urllib.request

import openai
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from harness.engines.engine import whole_command
from harness.engines.spec import adapter_for
from harness.paths import private
from harness.plan.production import for_production
from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from reports.views.bench.setup import shell_line
from tests.harness.engines.fakes import in_a_shell, running, transformers_greedy

SCRIPTS = (
    "😀 日本 😀 日本 😀 日本",
    "Привет, мир! Привет, мир! Привет,",
    "안녕하세요 안녕하세요",
    "مرحبا بالعالم مرحبا بالعالم",
    "नमस्ते दुनिया, naïve café №12345\n\tx = 1",
)
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]


def post(url, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def deployed(kind, model):
    """The load would make a benchmark's server ignore the end token."""
    load = {"input_len": 16, "output_len": 8, "concurrency": 1, "endpoint": "messages"}
    tried = make_schedule(make_plan(flags={"model": str(model), "engines": [kind]} | load))
    schedule = for_production(tried.plan, tried.steps)
    (engine,), limits = schedule.engines, schedule.limits
    return engine, limits, shell_line([private(word) for word in whole_command(engine, limits)])


@pytest.mark.llamacpp
def test_llamacpp_serves_the_original_tokenizer_text_template_and_end_token(smollm2, tmp_path):
    engine, limits, printed = deployed("llamacpp", smollm2)
    adapter_for(engine, limits).weights()
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    prompts = [tokenizer.encode(text).ids for text in SCRIPTS]
    template = AutoTokenizer.from_pretrained(smollm2).apply_chat_template
    chat = template(QUESTION, add_generation_prompt=True, tokenize=False)
    # The last token may end inside a character.
    expected = [
        tokenizer.decode(ids).rstrip("\ufffd")
        for ids in transformers_greedy(smollm2, prompts[:3], 8)
    ]
    assert not any(text.isascii() for text in expected)

    with in_a_shell(printed, tmp_path / "log") as url:
        for text, ids in zip(SCRIPTS, prompts, strict=True):
            assert post(f"{url}/tokenize", {"content": text})["tokens"] == ids
            assert post(f"{url}/detokenize", {"tokens": ids})["content"] == text
        assert post(f"{url}/apply-template", {"messages": QUESTION})["prompt"] == chat
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        greedy = {"model": str(smollm2), "temperature": 0}
        for text, continued in zip(SCRIPTS, expected, strict=False):
            chunks = client.completions.create(prompt=text, max_tokens=8, stream=True, **greedy)
            assert "".join(c.choices[0].text for c in chunks if c.choices).startswith(continued)
        (reply,) = client.chat.completions.create(
            messages=QUESTION, max_tokens=99, **greedy
        ).choices
        assert "Paris" in reply.message.content and reply.finish_reason == "stop"


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")
def test_ollama_keeps_the_measured_model_and_says_what_to_ask_for(smollm2, tmp_path):
    engine, limits, printed = deployed("ollama", smollm2)

    async def measured():
        async with running(replace(engine, label="a trial"), limits, tmp_path) as server:
            return " ".join(server.record.notes)

    name = re.search(r"\S+:chat", asyncio.run(measured()))[0]
    with in_a_shell(printed, tmp_path / "log") as url:
        chats = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
        (reply,) = chats.create(model=name, messages=QUESTION, max_tokens=99, temperature=0).choices
        assert "Paris" in reply.message.content and reply.finish_reason == "stop"
